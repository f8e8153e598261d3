"""Adapters and weights that change while a model runs."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.options import LoadOptions
from tests.backends.support import needs
from tests.support.adapters import write_adapter
from tests.support.local_cluster import LocalCluster, pipeline, tensor
from tests.support.models import write_folder
from tests.support.platforms import needs_posix
from tests.support.serving import serving, wait_until
from tests.support.tiny_models.families import write_family
from tests.support.tiny_models.recorded import write_safetensors

TOKENS = list(range(40, 110))
SCORED = shoal.Sampling(max_tokens=0, prompt_logprobs=True)
LONG = shoal.Sampling(max_tokens=40, ignore_eos=True, seed=1, logprobs=True)
SMALL = {"ctx_size": 256, "drafts": False}
BACKENDS = ["cpu", pytest.param("torch", marks=needs("torch")), pytest.param("mlx", marks=needs("mlx"))]


def scores(engine, adapter=None):
    return [each.logprob for each in engine.generate(TOKENS, SCORED, adapter=adapter)[0].prompt_logprobs]


def fresh(folder, adapter=None, **options):
    with shoal.Engine(folder, adapters={"a": adapter} if adapter else None, **SMALL | options) as engine:
        return scores(engine, "a" if adapter else None)


def perturbed(base, folder, names=None, seed=0):
    """A copy of a model with some weights changed, and those weights."""
    shutil.copytree(base, folder)
    weights, rng = load_file(base / "model.safetensors"), np.random.default_rng(seed)
    changed = {
        name: weights[name] * rng.uniform(0.7, 1.3, weights[name].shape).astype("f") for name in names or weights
    }
    save_file(weights | changed, folder / "model.safetensors")
    return changed


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("adapter"), tiny, seed=seed, rank=8 + 12 * seed) for seed in range(2)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_added_adapter_equals_one_that_was_loaded_whatever_becomes_of_the_files(tiny, adapters, tmp_path, backend):
    expected = [fresh(tiny, each, backend=backend) for each in (None, *adapters)]
    base, own = shutil.copytree(tiny, tmp_path / "base"), tmp_path / "adapter"
    with shoal.Engine(base, backend=backend, **SMALL) as engine:
        (base / "model.safetensors").unlink()
        for name, adapter in zip("ab", adapters, strict=True):
            engine.add_adapter(name, shutil.copytree(adapter, own, dirs_exist_ok=True))
        found = [scores(engine, each) for each in (None, "a", "b")]
        engine.remove_adapter("a")
        np.testing.assert_allclose(
            [*found, scores(engine, "b")], [*expected, expected[2]], atol=1e-4 * (backend != "cpu"), rtol=0
        )
        with pytest.raises(shoal.ShoalError, match="no adapter is named 'a'"):
            scores(engine, "a")
        with pytest.raises(shoal.ShoalError, match="already"):
            engine.add_adapter("b", own)


def test_requests_in_flight_end_on_the_adapter_that_they_began_with(tiny, adapters):
    with shoal.Engine(tiny, adapters=dict(zip("xy", adapters, strict=True)), **SMALL) as engine:
        expected = [engine.generate(TOKENS, LONG, adapter=each)[0].logprobs for each in "xy"]
    with shoal.Engine(tiny, parallel=1, **SMALL) as engine:
        engine.add_adapter("a", adapters[0])
        first = engine.stream([TOKENS] * 30, LONG, adapter="a")
        engine.add_adapter("a", adapters[1], replace=True)
        second = engine.stream(TOKENS, LONG, adapter="a")
        engine.remove_adapter("a")
        engine.add_adapter("other", adapters[1])
        assert engine._runner.stats.active
        assert [each.logprobs for each in (*join(first), *join(second))] == expected[:1] * 30 + expected[1:]
        for _ in range(5):
            engine.add_adapter("other", adapters[0], replace=True)
        assert sum(bool(name.strip()) for name in engine._runner._plan.model.adapters) <= 2


def test_an_adapter_that_cannot_load_changes_nothing(tiny, adapters, tmp_path):
    broken = shutil.copytree(adapters[0], tmp_path / "nan")
    tensors = load_file(broken / "adapter_model.safetensors")
    tensors[max(tensors)][0, 0] = np.inf
    save_file(tensors, broken / "adapter_model.safetensors")
    with shoal.Engine(tiny, adapters={"a": adapters[1]}, **SMALL) as engine:
        with pytest.raises(shoal.ShoalError, match="infinity"):
            engine.add_adapter("a", broken, replace=True)
        assert scores(engine, "a") == fresh(tiny, adapters[1])


def write_whole_adapter(folder, base):
    """An adapter with a product on the embedding and some modules whole, and the model that it should equal."""
    adapter, weights = (
        write_adapter(folder / "adapter", base, modules="layers.0.*o_proj"),
        load_file(base / "model.safetensors"),
    )
    ends = ("lm_head.weight", "model.norm.weight", "1.post_attention_layernorm.weight", "1.self_attn.q_proj.weight")
    whole = perturbed(base, folder / "merged", [name for name in weights if name.endswith(ends)])
    tensors, rng, table = (
        load_file(adapter / "adapter_model.safetensors"),
        np.random.default_rng(0),
        "model.embed_tokens",
    )
    stem = "model.layers.0.self_attn.o_proj"
    a, b = (tensors[f"base_model.model.{stem}.lora_{half}.weight"] for half in "AB")
    merged = weights | whole | {f"{stem}.weight": weights[f"{stem}.weight"] + 2 * b @ a}
    a, b = (
        rng.normal(0, 0.1, shape).astype("f")
        for shape in ((8, len(weights[f"{table}.weight"])), (weights[f"{table}.weight"].shape[1], 8))
    )
    merged[f"{table}.weight"] = weights[f"{table}.weight"] + 2 * np.ascontiguousarray((b @ a).T)
    more = whole | {f"{table}.lora_embedding_A": a, f"{table}.lora_embedding_B": b}
    save_file(
        tensors | {f"base_model.model.{name}": each for name, each in more.items()},
        adapter / "adapter_model.safetensors",
    )
    save_file(merged, folder / "merged/model.safetensors")
    return adapter, folder / "merged"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["qwen3 moe", "qwen2"])
def test_an_embeddings_product_and_whole_modules_equal_the_merged_model(tmp_path, family, backend):
    base = write_family(tmp_path / "base", family, tie_word_embeddings=False)
    adapter, merged = write_whole_adapter(tmp_path, base)
    plain, expected = (fresh(each, quant="none", backend=backend) for each in (base, merged))
    with shoal.Engine(base, quant="none", backend=backend, **SMALL) as engine:
        engine.add_adapter("a", adapter)
        streams = [engine.stream(TOKENS, SCORED, adapter=each) for each in ("a", None)]
        own, other = ([each.logprob for each in join(stream)[0].prompt_logprobs] for stream in streams)
    assert np.median(np.abs(np.subtract(own, expected))) < 0.003 < 0.05 < np.median(np.abs(np.subtract(own, plain)))
    assert np.median(np.abs(np.subtract(other, plain))) <= 1e-3 * (backend != "cpu")


@pytest.mark.parametrize("split", [pipeline(1), tensor(1, 1)], ids=["pipeline", "tensor"])
def test_a_cluster_takes_an_adapter_in_the_middle_of_an_answer(tiny, tmp_path, split):
    adapter, _ = write_whole_adapter(tmp_path, tiny)
    with shoal.Engine(tiny, adapters={"a": adapter}, **SMALL) as engine:
        expected = [engine.generate(TOKENS, LONG, adapter=each)[0].logprobs for each in (None, "a")]
    with LocalCluster(split).running(tiny, LoadOptions(threads=1, **SMALL)) as runner:
        handles = [runner.submit(GenerateRequest([TOKENS], LONG, streamed=False))]
        runner.add_adapter("a", adapter)
        handles.append(runner.submit(GenerateRequest([TOKENS], LONG, streamed=False, adapter="a")))
        assert [join(each.mailbox.take())[0].logprobs for each in handles] == expected


@needs_posix
def test_a_server_loads_adapters_for_admins_and_from_its_folder_alone(tiny, adapters, tmp_path):
    folder = tmp_path / "adapters"
    shutil.copytree(adapters[0], folder / "one")
    (folder / "link").symlink_to(adapters[1])
    access = {"adapter_dir": folder, "api_keys": ["ann=" + "a" * 24, "bob=" + "b" * 24], "admin_keys": ["ann"]}
    with serving(tiny, access=access, **SMALL) as served:

        def post(path, key="a", **body):
            return served.http.post(f"/v1/{path}", json=body, headers={"x-api-key": key * 24})

        def answer(model):
            return post("completions", model=model, prompt=TOKENS, echo=True, logprobs=0, max_tokens=0).json()

        assert post("load_lora_adapter", "b", lora_name="sql", lora_path="one").status_code == 403
        for path in (str(adapters[1]), "link", "../adapters/../..", "absent", "a\0"):
            assert "inside --adapter-dir" in post("load_lora_adapter", lora_name="sql", lora_path=path).text
        assert post("load_lora_adapter", lora_name=served.name, lora_path="one").status_code == 400
        assert post("load_lora_adapter", lora_name="sql", lora_path=str(folder / "one")).is_success
        assert "load_inplace" in post("load_lora_adapter", lora_name="sql", lora_path="one").text
        assert post("load_lora_adapter", lora_name="sql", lora_path="one", load_inplace=True).is_success
        listed = served.http.get("/v1/models", headers={"x-api-key": "b" * 24}).json()["data"]
        prints = {each["id"]: each["meta"]["system_fingerprint"] for each in listed[:2]}
        assert prints == {name: answer(name)["system_fingerprint"] for name in (served.name, "sql")}
        assert len(set(prints.values())) == 2 and "-q8_0-" in prints["sql"]
        served.registry.set_unloading(served.name, True)  # it comes back with its model
        assert answer("sql")["choices"][0]["logprobs"]["token_logprobs"][1:] == fresh(tiny, adapters[0])
        assert post("unload_lora_adapter", "b", lora_name="sql").status_code == 403
        assert post("unload_lora_adapter", lora_name="sql").is_success
        assert "error" in answer("sql") and post("unload_lora_adapter", lora_name="sql").status_code == 404


def test_a_server_with_no_folder_loads_no_adapter(tiny_server, adapters):
    response = tiny_server.post("/v1/load_lora_adapter", lora_name="a", lora_path=str(adapters[0]))
    assert response.status_code == 403 and "--adapter-dir" in response.text


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quant": "none"},
        {"quant": "q4_0", "kv_type": "q8_0"},
        pytest.param({"backend": "torch"}, marks=needs("torch")),
    ],
)
def test_new_weights_give_a_fresh_loads_bits(tiny, adapters, tmp_path, options):
    weights = perturbed(tiny, tmp_path / "all")
    some = perturbed(
        tmp_path / "all", tmp_path / "some", ["model.layers.1.self_attn.v_proj.weight", "model.norm.weight"], 1
    )
    with shoal.Engine(tiny, **SMALL | options) as engine:
        engine.add_adapter("a", adapters[0])
        prints = {engine.system_fingerprint}
        assert scores(engine) == fresh(tiny, **options)
        for given, folder in ((iter(weights.items()), "all"), (some, "some"), (tmp_path / "all", "all")):
            engine.update_weights(given)
            for each in weights.values():  # as a trainer goes on
                each *= 0
            assert scores(engine) == fresh(tmp_path / folder, **options)
            assert scores(engine, "a") == fresh(tmp_path / folder, adapters[0], **options)
            prints.add(engine.system_fingerprint)
        engine.add_adapter("b", adapters[1])
        assert len(prints) == 4 and scores(engine, "b") == fresh(tmp_path / "all", adapters[1], **options)


def test_a_recurrent_model_with_an_mtp_head_takes_new_weights(tmp_path):
    base = write_safetensors(tmp_path / "base", "qwen3_5")
    weights = {name: each for name, each in perturbed(base, tmp_path / "new").items() if not name.startswith("mtp")}
    with shoal.Engine(base, ctx_size=256) as engine, shoal.Engine(tmp_path / "new", **SMALL) as expected:
        engine.generate(TOKENS, LONG)
        engine.update_weights(weights)
        assert engine.generate(TOKENS, LONG)[0].logprobs == expected.generate(TOKENS, LONG)[0].logprobs


def test_bad_weights_leave_the_old_ones_answering(tiny, tmp_path):
    good, name = perturbed(tiny, tmp_path / "new"), "model.layers.1.mlp.up_proj.weight"
    with shoal.Engine(tiny, **SMALL) as engine:
        before = scores(engine)
        for bad, words in [
            (good | {"model.layers.1.mlp.upproj.weight": good[name]}, f"the nearest is {name}"),
            (good | {name: good[name].T}, "has the shape"),
            (good | {name: good[name] * np.nan}, "NaN"),
            (good | {name: good[name].astype(int)}, "holds int"),
            (iter(()), "empty"),
            (list(good), "a pair"),
            (tmp_path / "absent", "not a folder"),
            (write_folder(tmp_path / "other", num_hidden_layers=1), "another configuration"),
        ]:
            with pytest.raises(shoal.ShoalError, match=words):
                engine.update_weights(bad)
            engine.reset_prefix_cache()
            assert scores(engine) == before


def test_an_update_comes_between_requests(tiny, tmp_path, steps):
    weights = perturbed(tiny, tmp_path / "new")
    with shoal.Engine(tiny, **SMALL) as engine, ThreadPoolExecutor(2) as pool:
        old = engine.generate(TOKENS, LONG)[0].logprobs
        steps.hold()
        early, update = engine.stream(TOKENS, LONG), pool.submit(engine.update_weights, weights)
        wait_until(lambda: not engine._runner._accepting.is_set())
        late = pool.submit(engine.generate, TOKENS, LONG)
        steps.resume()
        update.result()
        assert join(early)[0].logprobs == old != late.result()[0].logprobs
    with shoal.Engine(tmp_path / "new", **SMALL) as expected:
        assert late.result()[0].logprobs == expected.generate(TOKENS, LONG)[0].logprobs
    assert not late.result()[0].usage.cached_tokens


def test_a_job_does_not_resume_on_other_weights_and_a_reset_cache_has_no_hits(tiny, tmp_path):
    with shoal.Engine(tiny, **SMALL) as engine:
        assert [bool(engine.generate(TOKENS, LONG)[0].usage.cached_tokens) for _ in range(2)] == [False, True]
        engine.reset_prefix_cache()
        assert not engine.generate(TOKENS, LONG)[0].usage.cached_tokens
        job = {"output": tmp_path / "out.jsonl", "sampling": shoal.Sampling(max_tokens=2), "progress": False}
        engine.batch(["a", "b"], limit=1, **job)
        engine.update_weights(perturbed(tiny, tmp_path / "new"))
        with pytest.raises(shoal.ShoalError, match="restart"):
            engine.batch(["a", "b"], **job)
