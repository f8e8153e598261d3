"""A model that is divided among cards and the CPU. PyTorch's CPU device stands in for each card."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import shoal
from shoal.backends import select
from shoal.backends.divided import DeviceLayers, DividedStage
from shoal.catalog.downloads import ModelFiles
from shoal.checkpoints.tensor import FileTensor
from shoal.engine.plan import plan_load
from shoal.models.parts import Attention, Experts, Heads, Linear, Mlp, TopKRouting
from shoal.models.spec import Layer, Model, ModelSpec
from shoal.options import ComputeOptions, LoadOptions
from tests.backends.support import CAPACITY, HAS_GPU, TOKENS, assert_close, load, logits, reference, row_errors, span
from tests.support.serving import serving
from tests.support.tiny_models import recorded

torch = pytest.importorskip("torch")
pytest.importorskip("triton")


from shoal.backends.torch import cuda, graphs, runtime  # noqa: E402
from tests.backends.torch.interpreter import StandInRecorder  # noqa: E402

DENSE, MIXTURE, RECURRENT = "ministral3", "glm4_moe_lite", "qwen3_5_moe_text"
OPTIONS = {"device": "cuda", "quant": "none", "threads": 1, "ctx_size": 128, "kv_tokens": 160, "parallel": 4}
GREEDY = shoal.Sampling(max_tokens=40, temperature=0, ignore_eos=True, logprobs=True)
PLENTY = 10**10


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: recorded.write_safetensors(tmp_path_factory.mktemp("family"), name))


@pytest.fixture
def cards(monkeypatch):
    """Gives the machine a card with each number of free bytes."""

    def install(*sizes, triton=False):
        class Card(runtime.TritonRuntime if triton else runtime.TorchRuntime):
            def device_memory(self):
                size = sizes[int(self.device[-1])]
                return min(size() if callable(size) else size, self.memory_cap or PLENTY)

            def _place(self):
                return torch.device("cuda" if HAS_GPU else "cpu"), torch.float32

            def requirements(self, model):
                return runtime.requirements(model, "cpu", has_kernels=triton)

        first, *others = (f"cuda:{index}" for index in range(len(sizes)))
        monkeypatch.setattr(
            runtime, "start", lambda _, threads: Card("torch", first, threads, other_devices=tuple(others))
        )
        if not HAS_GPU:
            monkeypatch.setattr(graphs, "CudaRecorder", StandInRecorder)

    return install


def plan(folder, **options):
    return plan_load("it", ModelFiles(folder), LoadOptions(**OPTIONS | options), memory=PLENTY)


def on_card(plan, device="cuda:0"):
    return sum(each.size for each in plan.placed_parts() if each.device == device)


def shape(plan):
    return [(each.runtime.device, len(each.layers), len(each.host_experts)) for each in plan.division.places]


def shrinking(cards, folder, *others, triton=False):
    """The plans as the first card gets smaller, each with the card's size."""
    size = PLENTY
    while cards(size, *others, triton=triton) or (current := plan(folder)).capacity:
        assert on_card(current) <= size
        yield size, current
        size = on_card(current) - 1


def test_a_smaller_card_gives_up_experts_first_and_then_layers(cards, folders):
    plans = [each for _, each in shrinking(cards, folders(RECURRENT))]
    shapes = [shape(each) for each in plans if each.capacity == plans[0].capacity]  # a smaller cache starts again
    assert shapes[:5] == [[("cuda:0", 4, count)] for count in range(5)]
    assert shapes[5:] == [[("cpu", 2, 0), ("cuda:0", 2, 2)], [("cpu", 3, 0), ("cuda:0", 1, 1)]]
    with pytest.raises(shoal.ShoalError, match=r"is free on cuda:0, and no division with the CPU fits") as refusal:
        plan(folders(RECURRENT)).check_fits()
    assert refusal.value.code == "out_of_memory"


def test_layers_that_share_a_cache_stay_together(cards, folders):
    for _, each in shrinking(cards, folders("gemma4_e2b")):
        assert all(each.model.can_split_before(place.layers.start) for place in each.division.places)


def test_a_real_mixture_fills_a_small_card_and_gets_a_long_context(cards, folders):
    cards(PLENTY, triton=True)
    small = plan(folders(MIXTURE), ctx_size=None, kv_tokens=None, gpu_memory="8GB")

    def matrix(rows, columns):
        return Linear(FileTensor("", "Q4_0", (rows, columns), folders(MIXTURE), 0))

    def layer():  # of Qwen3-30B-A3B
        heads = Heads(count=32, kv_count=4, size=128, scale=1)
        mixer = Attention(
            heads=heads,
            query=matrix(4096, 2048),
            key=matrix(512, 2048),
            value=matrix(512, 2048),
            output=matrix(2048, 4096),
        )
        mlps = tuple(Mlp(matrix(768, 2048), matrix(2048, 768), matrix(768, 2048), "silu") for _ in range(128))
        return Layer(mixer=mixer, mlp=Experts(router=matrix(128, 2048), routing=TopKRouting(active=8), experts=mlps))

    spec = ModelSpec("qwen3moe", 48, 2048, 768, 32, 4, 151936, 40960)
    model = Model(
        spec=spec,
        embedding=matrix(151936, 2048).weight,
        layers=tuple(layer() for _ in range(48)),
        head=matrix(151936, 2048),
    )
    large = replace(small, model=model).fitted(32 * 10**9)
    assert shape(large) == [("cuda:0", 48, 36)] and 7.6e9 < on_card(large) <= 8e9
    assert large.capacity.context > 8192 and large.full_step == 2048  # in float32; a real card gets twice that
    assert not replace(small, model=model).fitted(8 * 10**9).capacity  # the host must hold the rest


WAYS = {
    "experts on the CPU": lambda shape: len(shape) == 1 and shape[0][2],
    "layers on the CPU": lambda shape: shape[0][0] == "cpu",
    "two cards": lambda shape: len(shape) == 2,
}


@pytest.mark.parametrize(
    ("name", "way"),
    [(name, way) for name in (DENSE, MIXTURE, RECURRENT) for way in WAYS if name != DENSE or "experts" not in way],
)
def test_each_division_matches_the_reference_with_prefix_hits_and_preemption(name, way, cards, folders):
    folder, prompts = folders(name), [[*TOKENS[:40], *TOKENS[n:][:n]] for n in range(1, 5)]
    others = [PLENTY] * (way == "two cards")
    next(each for _, each in shrinking(cards, folder, *others) if WAYS[way](shape(each)))
    with shoal.Engine(folder, **OPTIONS) as engine, ThreadPoolExecutor(4) as pool:
        results = [*engine.generate(prompts[0], GREEDY), *engine.generate(prompts[1:], replace(GREEDY, max_tokens=70))]
        results += pool.map(lambda prompt: engine.generate(prompt, GREEDY)[0], prompts)
        stats = engine._runner.stats
        assert isinstance(engine._runner._loop.replicas[0].executor.stage, DividedStage)
    assert stats.preemptions and stats.cached_tokens and not stats.failed_steps
    expected = reference(load(folder))
    for prompt, result in zip(prompts * 2, results, strict=True):
        text = [*prompt, *result.tokens]
        rows = logits(expected, [span(0, len(text) - 1, tokens=text)])[len(prompt) - 1 :]
        wanted = (rows - np.logaddexp.reduce(rows, 1, keepdims=True))[np.arange(len(rows)), result.tokens]
        # The CPU's 16-bit cache can tip a near tie between experts.
        assert np.quantile(abs(wanted - [each.logprob for each in result.logprobs]), 0.9) < 0.01


def test_the_cpus_experts_run_between_graphs_and_are_copied_for_a_long_prompt(cards, folders, monkeypatch):
    cards(PLENTY, triton=True)
    model, copies, copy = load(folders("gpt_oss_mxfp4")), [], cuda.CardExperts
    monkeypatch.setattr(cuda, "CardExperts", lambda *arguments: copies.append(1) or copy(*arguments))
    layers, card = range(model.spec.layers), select.choose(ComputeOptions(device="cuda", threads=1))
    stage = DividedStage(model, [DeviceLayers(card, layers, (0, 1))], replace(CAPACITY, page_size=16))
    steps = [span(*ends, pages=range(14), groups=2) for ends in [(0, 140), (140, 144), (144, 147)]]
    actual = np.concatenate([logits(stage, [each]) for each in steps])
    assert len(copies) == 2 and len(stage._stages[0]._graphs[4, 1024]._actions) == 5
    stage.close()
    errors = row_errors(actual, logits(reference(model), [span(0, 147)]))
    assert errors[:140].max() < 2e-4 and np.median(errors[140:]) < 0.03  # the CPU rounds activations to 8 bits


def test_a_divided_model_copies_its_pages_and_states_for_the_disk_cache(cards, folders):
    cards(PLENTY, triton=True)
    model, card = load(folders(RECURRENT)), select.choose(ComputeOptions(device="cuda", threads=1))
    places = [DeviceLayers(select.choose(ComputeOptions(backend="cpu")), range(1)), DeviceLayers(card, range(1, 4))]
    first, second = (DividedStage(model, places, replace(CAPACITY, page_size=16)) for _ in range(2))
    first.forward([span(0, 16)], None)
    for pool, size in enumerate(first.cache_copier.entry_bytes):
        first.cache_copier.copy_out(pool, 0, data := np.empty(size, np.uint8))
        second.cache_copier.copy_in(pool, 0, data)
    assert_close(logits(second, [span(16, 18)]), logits(reference(model), [span(0, 18)])[16:])
    first.close()
    second.close()


def test_show_prints_where_each_part_goes(cards, folders, capsys):
    from shoal.cli.show import _needs, _plan
    from shoal.engine.preview import previews

    size = next(size for size, each in shrinking(cards, folders(RECURRENT)) if shape(each) == [("cuda:0", 4, 2)])
    cards(PLENTY)
    (preview,) = previews([folders(RECURRENT)], LoadOptions(**OPTIONS, gpu_memory=size))
    text = "\n".join(line for _, line in [*_needs(preview), *_plan(preview)])
    for words in [
        "partly on the CPU",
        "weights, on cuda:0",
        "KV cache of 160 tokens, on cuda:0",
        "experts of layers 0 to 1, on the CPU",
    ]:
        assert words in text


def test_a_full_card_fails_a_load_or_a_request_by_name_and_the_next_one_works(cards, folders, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    cards(PLENTY)
    with shoal.Engine(folders(DENSE), **OPTIONS) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(runtime.TorchFramework, "attend", full)
            for attempt in (lambda: engine.generate("a", GREEDY), lambda: shoal.Engine(folders(DENSE), **OPTIONS)):
                with pytest.raises(shoal.ShoalError, match=r"ran out of memory; .*gpu_memory") as failure:
                    attempt()
                assert (failure.value.code, failure.value.setting) == ("out_of_memory", "gpu_memory")
        assert len(engine.generate("a", GREEDY)[0].tokens) == 40


def test_a_server_unloads_an_idle_model_before_it_gives_part_of_another_to_the_cpu(cards, folders):
    def free():
        return size - taken * any(runner.is_ready for runner in served.registry.runners()) if ready else size

    cards(PLENTY)
    ready, size, taken = False, on_card(plan(folders(MIXTURE))), 1000
    cards(free)
    with serving(folders(DENSE), **OPTIONS) as served:
        ready = True
        assert served.post("/v1/completions", prompt="a", max_tokens=1).status_code == 200
        served.registry.names.served["other"] = replace(
            served.registry.names.served[served.name], source=str(folders(MIXTURE))
        )
        assert served.post("/v1/completions", model="other", prompt="a", max_tokens=1).status_code == 200
        (runner,) = served.registry.runners()
        assert runner.name == "other" and not isinstance(runner._loop.replicas[0].executor.stage, DividedStage)
