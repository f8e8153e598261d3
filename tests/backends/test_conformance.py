"""Every back end against the reference."""

import os
import random
from contextlib import closing
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from shoal._errors import CheckpointError
from shoal.backends import select
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import CacheLayout, ImageRows, Readout, SamplingParams, Span
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.reference import ReferenceStage
from shoal.backends.sampling.readout import read_out
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from shoal.models.experts import Experts
from tests.support import families
from tests.support.families import write_bert, write_family, write_llava
from tests.support.models import write_folder, write_gguf

os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

TOKENS = random.Random(0).choices(range(260), k=150)
CAPACITY = Capacity(pages=128, context=512, step_tokens=320, page_size=32)
BACKENDS = ["cpu", "openvino", "openvino static", "mlx", "torch", "torch with triton"]
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def open_stage(backend, model, layers=None, capacity=CAPACITY):
    """The paths of devices that a test machine lacks run on its CPU."""
    name, layers = backend.split()[0], layers or range(model.spec.layers)
    if name not in select.installed_backends():
        pytest.skip(f"needs the {name} extra")
    runtime = select.choose(select.ComputeOptions(backend=name, device="cpu"))
    if backend == "openvino static" and not runtime.needs(model).refusal:
        from shoal.backends.openvino.stage import Device, SpanStage

        return closing(SpanStage(model, layers, capacity, Device("CPU", 2), is_static=True))
    if backend == "torch with triton" and model.spec.causal:
        pytest.importorskip("triton")
        from shoal.backends.torch.cuda import CudaStage, torch

        return closing(CudaStage(model, layers, capacity, torch.device("cpu"), torch.float32))
    if backend.endswith("bf16"):
        from importlib import import_module

        module = import_module(f"shoal.backends.{name}.stage")
        if name == "mlx":
            return closing(
                module.MlxStage(model, layers, capacity, module.mx.Device(module.mx.cpu), module.mx.bfloat16)
            )
        return closing(module.TorchStage(model, layers, capacity, module.torch.device("cpu"), module.torch.bfloat16))
    return closing(runtime.open(model, layers, capacity))


def reference(model):
    return ReferenceStage(model, range(model.spec.layers), CacheLayout(32, 64))


def span(start, stop, pages=range(5), tokens=TOKENS):
    return Span(start, tokens[start:stop], pages, Readout(SamplingParams(), samples=stop - start))


def logits(stage, spans, hidden=None):
    rows = stage.forward(spans, hidden)
    return np.concatenate([stage.logits(rows[at : at + 64]).copy() for at in range(0, len(rows), 64)])


def assert_close(actual, expected, tolerance=0.003):
    """Row by row. The default allows for keys and values in float16."""
    assert actual.shape == expected.shape
    assert (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max() < tolerance


def load(path, quant="none"):
    return build_model(open_checkpoint(path), quant)


@pytest.fixture(scope="module")
def llama(tiny):
    return load(tiny)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name: load(write_family(tmp_path_factory.mktemp("family"), name)))


@pytest.fixture(scope="module")
def formatted(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=256, num_hidden_layers=1)

    def build(format):
        mixed = (lambda name: "Q6_K" if "attn_v" in name else "Q4_K") if format == "mixed" else format
        return load(write_gguf(folder / f"{format}.gguf", folder, mixed))

    return cache(build)


@each_backend
@pytest.mark.parametrize("name", families.FAMILIES)
def test_each_family_matches_or_is_refused_by_name(backend, name, family):
    model = family(name)
    if backend.startswith("openvino") and any(isinstance(layer.mlp, Experts) for layer in model.layers):
        with pytest.raises(CheckpointError, match=f"{model.spec.architecture}'s mixture of experts; use --backend cpu"):
            open_stage(backend, model)
        return
    # One size for each of the static graphs would only add compiling time.
    cuts = [0, 14, 30, 44] if "static" in backend else [0, 35, 36, 44]
    with open_stage(backend, model) as stage:
        actual = np.concatenate([logits(stage, [span(a, b)]) for a, b in pairwise(cuts)])
    assert_close(actual, logits(reference(model), [span(0, 44)]))


@each_backend
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu"])
@pytest.mark.parametrize("gated", [True, False])
def test_each_activation_matches(backend, activation, gated, llama):
    mlp = replace(llama.layers[0].mlp, activation=activation, **({} if gated else {"gate": None}))
    model = replace(llama, spec=replace(llama.spec, layers=1), layers=(replace(llama.layers[0], mlp=mlp),))
    with open_stage(backend, model) as stage:
        assert_close(logits(stage, [span(0, 1)]), logits(reference(model), [span(0, 1)]), 0.001)


@pytest.mark.parametrize("backend", ["openvino", "mlx", "torch"])
@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q4_K", "Q8_0", "Q5_0", "IQ4_XS", "F16", "BF16", "mixed"])
def test_each_format_matches(backend, format, formatted):
    model = formatted(format)
    with open_stage(backend, model) as stage:
        # OpenVINO rounds activations to 8 bits, and a format with no affine form is rounded to Q8_0.
        assert_close(logits(stage, [span(0, 20)]), logits(reference(model), [span(0, 20)]), 0.04)


@pytest.mark.parametrize("backend", ["mlx bf16", "torch bf16"])
@pytest.mark.parametrize("quant", ["none", "q4_0"])
def test_the_precision_of_gpus_stays_close(backend, quant, tiny):
    model = load(tiny, quant)
    with open_stage(backend, model) as stage:
        assert_close(logits(stage, [span(0, 40)]), logits(reference(model), [span(0, 40)]), 0.05)


@each_backend
def test_ragged_batches_over_scattered_shared_and_reused_pages_match(backend, llama):
    rng, other = random.Random(1), [*TOKENS[:64], *TOKENS[:63:-1]]
    expected, others = (logits(reference(llama), [span(0, 150, tokens=each)]) for each in (TOKENS, other))
    pages = rng.sample(range(64), 64)
    with open_stage(backend, llama) as stage:
        assert not len(stage.forward([Span(0, TOKENS[:70], pages[:5], None)], None))
        for a, b in pairwise([70, 71, 72, 96, 97, 150]):
            # A prefix hit, a stranger that starts again in used pages as after a preemption, and one left unread.
            spans = [
                span(64, 65 + a % 9, pages[:2] + pages[10:], other),
                span(a, b, pages[:5]),
                Span(0, other[-5:], pages[30:], None),
                span(0, 1 + a % 40, pages[20:]),
            ]
            wanted = [others[64 : 65 + a % 9], expected[a:b], expected[: 1 + a % 40]]
            assert_close(logits(stage, spans), np.concatenate(wanted))


@each_backend
def test_numbers_that_are_not_numbers_stay_with_their_own_sequence(backend, llama):
    spec = replace(llama.spec, pictures=object())
    poison = [ImageRows(0, np.full((40, 64), np.nan, np.float32))]
    with open_stage(backend, replace(llama, spec=spec)) as stage:
        stage.forward([Span(0, TOKENS[:40], pages, None, poison) for pages in ([0, 1], [2, 3])], None)
        actual = [
            logits(stage, [span(a, b, [2, 3]), span(40, 41, [0, 1])])[:-1] for a, b in pairwise([0, 5, 6, 33, 34])
        ]
    assert_close(np.concatenate(actual), logits(reference(llama), [span(0, 34)]))


@pytest.mark.parametrize(("first", "second"), list(pairwise([*BACKENDS, "cpu"])))
def test_layer_ranges_on_different_back_ends_form_one_model(first, second, llama):
    spans = [span(0, 12), span(0, 3, [7])]
    with open_stage(first, llama, range(1)) as early, open_stage(second, llama, range(1, 2)) as late:
        assert_close(logits(late, spans, early.forward(spans, None)), logits(reference(llama), spans))


@each_backend
def test_an_encoder_matches(backend, tmp_path):
    model = load(write_bert(tmp_path, "mean_tokens", True))
    spans = [Span(0, [n % model.spec.vocabulary for n in TOKENS[:size]], [size], None) for size in (7, 20, 7, 1)]
    spans[2] = replace(spans[2], pages=[40], tokens=spans[2].tokens[::-1])
    with open_stage(backend, model) as stage:
        assert_close(stage.forward(spans, None), reference(model).forward(spans, None))


@each_backend
def test_a_tower_and_its_rows_in_a_prompt_match(backend, tmp_path):
    model = load(write_llava(tmp_path, "clip"))
    count, columns = model.vision.spec.context, model.vision.embedding.weight.columns
    patches, tile = (
        np.random.default_rng(0).normal(size=(count, columns)).astype(np.float32),
        Span(0, [0] * count, range(9), None),
    )
    with open_stage(backend, model.vision) as tower, open_stage(backend, model) as stage:
        rows = logits(tower, [tile], patches)
        assert_close(rows, logits(reference(model.vision), [tile], patches))
        spans = [replace(span(0, 12), images=[ImageRows(2, rows[:8])])]
        assert_close(logits(stage, spans), logits(reference(model), spans))


@each_backend
def test_nothing_out_of_range_reaches_a_kernel(backend, llama):
    with open_stage(backend, llama) as stage:
        for bad in [
            Span(0, [260], [0], None),
            Span(0, [-1], [0], None),
            Span(0, [1], [64], None),
            Span(0, [1], [-1], None),
            Span(32, [1], [0], None),
            Span(512, [1], [0] * 40, None),
            Span(0, [], [0], None),
            Span(0, [1] * 321, [0] * 40, None),
            Span(0, [1], [0], Readout(SamplingParams(), samples=2)),
        ]:
            with pytest.raises(ValueError, match=r"outside|rows"):
                stage.forward([bad], None)
    with open_stage(backend, llama, range(1, 2)) as stage:
        for hidden in (None, np.zeros((2, 64), np.float32), np.zeros((1, 65), np.float32)):
            with pytest.raises(ValueError, match="previous stage's row"):
                stage.forward([span(0, 1)], hidden)


def test_a_stage_with_smaller_pages_than_its_pipeline_still_samples_on_its_device(llama, monkeypatch):
    monkeypatch.setattr(CpuStage, "sample", lambda self, rows, params, quantiles: [7] * len(rows), raising=False)
    spans = [Span(0, TOKENS[:40], [3, 1], Readout(SamplingParams()))]
    with open_stage("cpu", llama) as stage:
        assert not isinstance(stage, CpuStage)
        assert read_out(stage, None, spans, stage.forward(spans, None))[0].tokens == [7]
