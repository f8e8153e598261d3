"""Whole engines on each back end."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal.checkpoints.locate import open_checkpoint
from tests.backends.support import assert_close, load, logits, needs, open_stage, reference, span
from tests.support.expected import FAMILIES, SMOLLM2
from tests.support.models import write_folder
from tests.support.pictures import draw, question
from tests.support.serving import serving, wait_until
from tests.support.tiny_models import recorded
from tests.support.tiny_models.families import TOKENS, write_bert, write_family, write_llava

GREEDY = shoal.Sampling(max_tokens=24, temperature=0, ignore_eos=True)


@pytest.fixture(params=[pytest.param(name, marks=needs(name)) for name in ("openvino", "mlx", "torch")])
def options(request):
    # On a busy machine, PyTorch's threads spend most of a tiny model's time waiting for each other.
    threads = 1 if request.param == "torch" else None
    return {"backend": request.param, "device": "cpu", "quant": "none", "threads": threads}


@pytest.mark.parametrize("count", [10, pytest.param(32, marks=pytest.mark.slow)])
def test_unquantised_135m_gives_transformers_greedy_tokens_under_concurrent_requests(smol, options, count):
    cases = SMOLLM2["greedy"]
    with shoal.Engine(smol, **options) as engine, ThreadPoolExecutor(len(cases)) as pool:
        results = pool.map(
            lambda case: engine.generate(case["prompt"], replace(GREEDY, max_tokens=count, ignore_eos=False))[0], cases
        )
        assert [result.tokens for result in results] == [case["tokens"][:count] for case in cases]


@needs("torch")
def test_a_loaded_model_counts_the_memory_that_its_back_end_holds(tiny):
    with (
        shoal.Engine(tiny, backend="cpu", quant="none") as half,
        shoal.Engine(tiny, backend="torch", device="cpu") as single,
    ):
        half, single = half._runner.model, single._runner.model
    assert single.cache_bytes([1]) == 4 * half.cache_bytes([1])  # two copies in float32, against one in 16 bits
    assert single.weight_bytes == 4 * single.card.parameters


def test_many_threads_with_prefix_hits_preemptions_and_cancellations_get_their_own_answers(tiny, options):
    prompts = ["ab" * 35 + "xyz"[n % 3] * n for n in range(12)]
    sampling = replace(GREEDY, max_tokens=70)
    with shoal.Engine(tiny, parallel=1, **options) as engine:
        expected = [result.tokens for result in engine.generate(prompts, sampling)]
    with shoal.Engine(tiny, kv_tokens=256, **options) as engine, ThreadPoolExecutor(12) as pool:

        def ask(prompt):
            next(iter(engine.stream(prompt[::-1], GREEDY)))
            return engine.generate(prompt, sampling)[0].tokens

        assert list(pool.map(ask, prompts)) == expected
        stats = engine._runner.stats
        wait_until(lambda: not stats.pages_held)
        assert stats.preemptions and stats.cached_tokens and not stats.failed_steps


@pytest.mark.parametrize("case", ["qwen3_5_text", pytest.param("gemma4_e2b", marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", [pytest.param(name, marks=needs(name)) for name in ("mlx", "torch")])
def test_states_and_windows_give_a_batch_and_a_next_turn_the_answers_of_the_cpu(backend, case, tmp_path):
    def answers(backend):
        threads = None if backend == "mlx" else 1
        with shoal.Engine(folder, backend=backend, device="cpu", quant="none", threads=threads) as engine:
            first = engine.generate(prompts, sampling)
            second = engine.generate([*prompts[0], *first[0].tokens, 1, 2], sampling)
            assert engine._runner.stats.cached_tokens >= 176
            return [result.tokens for result in [*first, *second]]

    folder, sampling = recorded.write_safetensors(tmp_path, case), replace(GREEDY, max_tokens=8)
    prompts = [recorded.TOKENS[:180], recorded.TOKENS[200:220]]
    assert answers(backend) == answers("cpu")


def test_pictures_and_embeddings_match_transformers(tmp_path, options):
    with shoal.Engine(write_llava(tmp_path / "llava", "siglip"), **options) as engine:
        chat = question("Well?", draw("page"), draw("squares"))
        result = engine.chat(chat, shoal.Sampling(max_tokens=0, prompt_logprobs=True))
    np.testing.assert_allclose([each.logprob for each in result.prompt_logprobs], FAMILIES["llava siglip"], atol=0.01)
    with serving(write_bert(tmp_path / "bert", "mean_tokens", True), **options) as served:
        data = served.openai.embeddings.create(model="default", input=FAMILIES["sentences"]).data
        assert served.http.get("/cluster").json()["nodes"][0]["backend"] == options["backend"]
    np.testing.assert_allclose([each.embedding for each in data], FAMILIES["bert mean_tokens"], atol=0.005)


def test_health_answers_while_a_model_loads_and_while_it_computes(tiny, options, monkeypatch):
    from shoal.backends.common.step_tables import StepTables

    permits, waiting, start = threading.Semaphore(0), [], StepTables.__init__

    def held(*arguments):
        waiting.append(threading.current_thread().name)
        permits.acquire()
        start(*arguments)

    monkeypatch.setattr(StepTables, "__init__", held)
    with serving(tiny, wait=False, **options) as served, ThreadPoolExecutor(1) as pool:
        wait_until(lambda: waiting)
        assert served.http.get("/health").status_code == 503
        permits.release()
        answer = pool.submit(served.post, "/completion", prompt="a", n_predict=1)
        wait_until(lambda: len(waiting) == 2)
        wait_until(lambda: served.http.get("/health").status_code == 200)
        permits.release()
        assert answer.result().status_code == 200
    assert waiting == ["shoal-model"] * 2


@needs("openvino")
def test_a_graph_is_compiled_once_for_all_who_ask_and_holds_up_no_other_model(tiny, tmp_path, monkeypatch):
    from shoal.backends.openvino.graph import Graph

    slow, go_on, built, finish = (
        write_folder(tmp_path / "slow", num_hidden_layers=1),
        threading.Event(),
        [],
        Graph.finish,
    )

    def watched(self, result):
        built.append(self._spec.layers)
        assert self._spec.layers > 1 or go_on.wait(60)
        return finish(self, result)

    def answer(model):
        with shoal.Engine(model, backend="openvino", device="CPU") as engine:
            return engine.generate("a", GREEDY)[0].tokens

    monkeypatch.setenv("SHOAL_HOME", str(tmp_path))
    monkeypatch.setattr(Graph, "finish", watched)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(answer, slow) for _ in range(3)]
        wait_until(lambda: built)
        assert len(answer(tiny)) == 24
        go_on.set()
        first, *others = (each.result() for each in waiting)
    assert others == [first, first] and built.count(1) == 2  # the layers and the head
    assert answer(slow) == first and built.count(1) == 2  # from the disk
    for path in tmp_path.glob("graphs/1/*/graph.bin"):
        path.write_bytes(path.read_bytes()[:-100])
    assert answer(slow) == first and built.count(1) == 4
    assert answer(write_folder(slow, num_hidden_layers=1, seed=1)) != first
    assert sys.modules["openvino_telemetry"] is None


@needs("mlx")
@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 64), (4, 64), (5, 32), (6, 32), (8, 64)])
def test_an_mlx_checkpoint_has_the_values_that_mlx_reads(bits, group, tmp_path):
    import mlx.core as mx

    folder = write_family(tmp_path, "qwen3 moe", intermediate_size=128, moe_intermediate_size=64)
    plain, stored, expected = load_file(folder / "model.safetensors"), {}, {}
    for name, values in plain.items():
        if values.ndim == 1:
            stored[name] = values
        elif ".experts.0." in name or ".experts." not in name:
            names = [name.replace(".experts.0.", f".experts.{n}.") for n in range(6)] if ".experts." in name else [name]
            stack = mx.array(np.stack([plain[each] for each in names]).astype(np.float16))
            parts, stem = mx.quantize(stack, group, bits), name.replace("experts.0", "switch_mlp")[: -len("weight")]
            for ending, part in zip(("weight", "scales", "biases"), parts, strict=True):
                stored[stem + ending] = np.array(part if len(names) > 1 else part[0])
            expected |= dict(zip(names, np.array(mx.dequantize(*parts, group, bits)), strict=True))
    save_file(stored, folder / "model.safetensors")
    config, settings = json.loads((folder / "config.json").read_text()), {"group_size": group, "bits": bits}
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization": settings, "quantization_config": settings})
    )
    tensors = open_checkpoint(folder).tensors
    for name, values in expected.items():
        np.testing.assert_allclose(tensors[name].dense(), values, atol=0.0005 if bits <= 4 else 0.002)
    with shoal.Engine(folder, backend="mlx", device="cpu") as engine:
        assert len(engine.generate(TOKENS[:5], GREEDY)[0].tokens) == 24
    with open_stage("mlx", model := load(folder, None)) as stage:  # it multiplies with the file's own codes
        expert = model.layers[0].mlp.experts[3].down
        matrix = stage._framework.load_matrix([expert])
        wanted = expected["model.layers.0.mlp.experts.3.down_proj.weight"]
        assert matrix._weights.nbytes == wanted.size * bits // 8
        np.testing.assert_allclose(matrix.take(mx.arange(len(wanted))), wanted, atol=2e-4)  # float16
        assert_close(logits(stage, [span(0, 9)]), logits(reference(model), [span(0, 9)]), 0.05)
    with pytest.raises(shoal.ShoalError, match="quantised already"):
        shoal.Engine(folder, quant="q4_0")
    (folder / "config.json").write_text(json.dumps(config | {"quantization": settings | {"mode": "mxfp8"}}))
    with pytest.raises(shoal.ShoalError, match="quantised as 'mxfp8'"):
        shoal.Engine(folder)
