"""Every back end against the reference."""

import random
import subprocess
import sys
from dataclasses import replace
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest

from shoal._errors import CheckpointError
from shoal.backends.contract import ImageRows, SampleReadout, SamplingParams, Span, StateUse
from shoal.backends.eager import attention
from shoal.checkpoints.tensor import constant
from shoal.models.forward import input_width
from shoal.models.parts import Attention, experts_of
from tests.backends.support import (
    BACKENDS,
    IN_BFLOAT16,
    ONE_STREAM,
    TOKENS,
    assert_close,
    load,
    logits,
    open_stage,
    reference,
    row_errors,
    span,
)
from tests.support.models import write_folder, write_gguf
from tests.support.tiny_models import families, recorded
from tests.support.tiny_models.families import write_bert, write_family, write_llava

each_backend = pytest.mark.parametrize("backend", BACKENDS)

# Between them these have every kind of part, and the other recorded cases are `slow`.
DISTINCT_CASES = [
    "gemma2",
    "gemma4_e2b",
    "glm4_moe_lite",
    "gpt_oss_mxfp4",
    "granite_hybrid",
    "laguna",
    "lfm2",
    "ministral3",
    "mistral4",
    "nemotron_h_latent",
    "qwen3_5_moe_text",
    "qwen4_exp",
]
# Triton's interpreter and static graphs take long, and differ from their back end's other path only in attention
# and experts.
ATTENTION_CASES = {"torch with triton": ["gpt_oss_mxfp4", "glm4_moe_lite"], "openvino static": ["qwen2 with a window"]}


def runs(*products):
    """Each argument is (names, back ends), and gives all their pairs."""

    def is_quick(name, backend):
        return name in ATTENTION_CASES.get(backend, [*families.FAMILIES, *DISTINCT_CASES])

    pairs = [pair for names, backends in products for pair in product(names, backends)]
    cases = [pytest.param(*pair, marks=[] if is_quick(*pair) else pytest.mark.slow) for pair in pairs]
    return pytest.mark.parametrize(("name", "backend"), cases)


BRANCH, OTHER = [*TOKENS[:192], *TOKENS[:10]], TOKENS[::-1]
DRAFTS = [*TOKENS[:198], 1, 2, 3]
# For each step: (tokens, start, stop, pages, the state's slot, its saves). A span with no tokens is one of NaN.
# Those use the pages and slots first that others get later, and one runs beside the others throughout.
STEPS = [
    [(None, 0, 40, [9, 8], None, [(9, 1), (20, 2), (32, 3), (40, 4)]), (None, 0, 2, [12], None, [(2, 7)])],
    [
        (TOKENS, 0, 70, [5, 0, 3], None, [(32, 4), (70, 0)]),
        (None, 2, 5, [12], 7, [(3, 7)]),
        (OTHER, 0, 3, [9], None, [(3, 1)]),
    ],
    [
        (TOKENS, 32, 45, [5, 10], 4, [(13, 5)]),  # from the first snapshot
        (OTHER, 3, 4, [9], 1, [(1, 1)]),
        (None, 5, 6, [12], 7, [(1, 7)]),
        (TOKENS, 70, 197, [5, 0, 3, 7, 1, 2, 6], 0, [(122, 2), (122, 6), (127, 0)]),
    ],
    [
        (DRAFTS, 197, 201, [5, 0, 3, 7, 1, 2, 6], 0, [(1, 0)]),
        (BRANCH, 192, 194, [5, 0, 3, 7, 1, 2, 8], 2, [(2, 3)]),  # from the second
        (TOKENS, 192, 193, [5, 0, 3, 7, 1, 2, 11], 6, []),
        (None, 6, 10, [12], 7, [(4, 7)]),
        (OTHER, 4, 8, [9], 1, [(4, 1)]),
    ],
    [
        (None, 10, 11, [12], 7, [(1, 7)]),
        (BRANCH, 194, 195, [5, 0, 3, 7, 1, 2, 8], 3, [(1, 3)]),
        (TOKENS, 45, 46, [5, 10], 5, [(1, 5)]),
        (OTHER, 8, 9, [9], 1, [(1, 1)]),
        (TOKENS, 198, 199, [5, 0, 3, 7, 1, 2, 6], 0, [(1, 0)]),  # the drafts were rejected
    ],
]


def errors_over_steps(stage, model, expected):
    """Of each row of `STEPS` that is not meant to be NaN."""
    errors, size = [], stage.layout.page_size
    for step in STEPS:
        spans = []
        for tokens, start, stop, pages, source, saves in step:
            gone = [group.first_page(start, size) for group in stage.layout.groups]
            tables = [[-1] * count + [page + index for page in pages[count:]] for index, count in enumerate(gone)]
            own = replace(span(start, stop, tokens=tokens or TOKENS), pages=tables, state=StateUse(source, saves))
            poison = [ImageRows(0, np.full((stop - start, model.spec.width), np.nan, np.float32))]
            spans.append(own if tokens else replace(own, readout=None, images=poison))
        if wanted := [expected(tuple(tokens))[start:stop] for tokens, start, stop, *_ in step if tokens]:
            errors += [*row_errors(logits(stage, spans), np.concatenate(wanted))]
        else:
            assert not len(stage.forward(spans, None))
    return np.array(errors)


@pytest.fixture(scope="module")
def llama(tiny):
    return load(tiny)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """A model that takes pictures' rows, and a function from tokens to the reference's logits."""

    def build(name):
        write = write_family if name in families.FAMILIES else recorded.write_safetensors
        model = load(write(tmp_path_factory.mktemp("family"), name))
        return with_logits(replace(model, spec=replace(model.spec, pictures=object())))

    return cache(build)


def with_logits(model):
    ends = {tuple(tokens): stop for step in STEPS for tokens, _, stop, *_ in step if tokens}
    return model, cache(lambda tokens: logits(reference(model), [span(0, ends[tokens], tokens=tokens)]))


@pytest.fixture(scope="module")
def formatted(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("wide"), hidden_size=256, intermediate_size=256, num_hidden_layers=1)

    def build(format):
        mixed = (lambda name: "Q6_K" if "attn_v" in name else "Q4_K") if format == "mixed" else format
        return load(write_gguf(folder / f"{format}.gguf", folder, mixed))

    return cache(build)


@runs(([*families.FAMILIES, *recorded.CASES], BACKENDS))
def test_each_family_matches_or_is_refused_by_name(name, backend, family):
    model, expected = family(name)
    has_experts = any(experts_of(layer.mlp) for layer in model.layers) or name == "qwen4"  # or an indexer
    is_plain = all(isinstance(layer.mixer, Attention | None) for layer in model.layers) and not model.layer_embeddings
    is_plain = is_plain and name not in ("gemma2", "laguna")
    if (backend.startswith("openvino") and not is_plain) or (model.spec.streams > 1 and backend != "cpu"):
        parts = "(layers|convolutions|attention|embeddings|each head).*"
        with pytest.raises(CheckpointError, match=f"{model.spec.architecture}'s .*{parts}.*; use `backend='cpu'`"):
            open_stage(backend, model)
        return
    with open_stage(backend, model) as stage:
        errors = errors_over_steps(stage, model, expected)
    if backend.startswith(("mlx", "torch")):  # all in float32
        assert errors.max() < 2e-4
    else:  # keys and values in float16, whose rounding can tip a near tie between experts
        assert np.quantile(errors, 0.95 if has_experts else 1) < 0.005


@runs((ONE_STREAM, IN_BFLOAT16))
def test_each_family_stays_close_in_the_precision_of_gpus(name, backend, family):
    model, expected = family(name)
    with open_stage(backend, model) as stage:
        spans = [span(a, b, groups=len(stage.layout.groups)) for a, b in pairwise([0, 20, 21])]
        actual = np.concatenate([logits(stage, [each]) for each in spans])
    # Random weights amplify rounding: the reference moves by up to 0.06 if only its weights are in bfloat16.
    assert np.median(row_errors(actual, expected(tuple(TOKENS))[:21])) < 0.12


@runs((recorded.CASES, ["cpu"]), (ONE_STREAM, ["mlx", "torch"]))
def test_each_family_can_be_cut_in_two(name, backend, family):
    model, expected = family(name)
    count = model.spec.layers
    cut = next(filter(model.can_split_before, range(count // 2, 0, -1)))
    with open_stage(backend, model, range(cut)) as early, open_stage(backend, model, range(cut, count)) as late:
        spans = [span(0, 5, groups=len(late.layout.groups))]
        hidden = early.forward(spans, None)
        assert hidden.shape == (5, input_width(model, range(cut, count)))
        assert_close(logits(late, spans, hidden), expected(tuple(TOKENS))[:5], 0.005)


@each_backend
def test_scales_caps_gates_and_layers_that_differ_match(backend, llama):
    """Each is taken from a family that not every back end runs."""
    first, second = llama.layers
    growing = replace(first.heads.rope, frequencies=first.heads.rope.frequencies[:4], growth=(0.5, 4))
    gated = replace(first.mixer, heads=replace(first.heads, rope=growing), gate=second.mixer.query)
    norm = replace(first.mlp_norm, weight=constant(1.0, 32))
    wide = replace(second.heads, count=2, kv_count=1, size=32, value_norm=norm, window=5)
    layers = (
        replace(first, mixer=gated, mlp=replace(first.mlp, clamp=0.5), output_scale=constant(0.7, 1)),
        replace(second, mixer=replace(second.mixer, heads=wide, value=second.mixer.key), mlp=None),
        replace(second, mixer=None),
    )
    spec = replace(llama.spec, layers=3, residual_scale=0.6, logit_scale=2.0, logit_cap=3.0)
    model = replace(llama, spec=spec, layers=layers)
    with open_stage(backend, model) as stage:
        spans = [span(a, b, groups=len(stage.layout.groups)) for a, b in pairwise([0, 9, 14])]
        assert_close(np.concatenate([logits(stage, [each]) for each in spans]), logits(reference(model), [span(0, 14)]))


@pytest.mark.parametrize("backend", ["mlx", "torch"])
def test_attention_with_too_many_scores_for_one_call_matches(backend, llama, monkeypatch):
    monkeypatch.setattr(attention, "_MAX_SCORES", 1000)
    spans = [span(0, 20), span(0, 20, [7], OTHER)]
    with open_stage(backend, llama) as stage:
        assert_close(logits(stage, spans), logits(reference(llama), spans))


@pytest.mark.parametrize("backend", ["mlx", "torch"])
def test_the_delta_rule_stays_accurate_when_every_key_is_the_same(backend, family):
    model, spans = family("qwen3_5_moe_text")[0], [span(0, 128, tokens=[7] * 128)]
    with open_stage(backend, model) as stage:
        assert_close(logits(stage, spans), logits(reference(model), spans), 2e-4)


def test_any_back_end_gives_its_requirements_without_its_framework_or_the_weights(tmp_path):
    program = """
import pathlib, sys
from shoal.backends import select
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
folder = pathlib.Path(sys.argv[1])
model = build_model(open_checkpoint(folder), "q4_0")
(folder / "model.safetensors").unlink()
devices = {"cpu": "cpu", "mlx": "gpu", "torch": "cuda", "openvino": "GPU"}
sizes = [select.requirements(*pair, model).weights for pair in devices.items()]
assert sizes[0] == model.size and abs(sizes[2] / model.size - 1) < 0.02 and sizes[3] == 2 * sizes[1], sizes
assert not {"mlx", "torch", "openvino"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, write_folder(tmp_path)], check=True)


@each_backend
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "quick_gelu", "relu2"])
@pytest.mark.parametrize("gated", [True, False])
def test_each_activation_matches(backend, activation, gated, llama):
    mlp = replace(llama.layers[0].mlp, activation=activation, **({} if gated else {"gate": None}))
    model = replace(llama, spec=replace(llama.spec, layers=1), layers=(replace(llama.layers[0], mlp=mlp),))
    with open_stage(backend, model) as stage:
        assert_close(logits(stage, [span(0, 1)]), logits(reference(model), [span(0, 1)]), 0.001)


@pytest.mark.parametrize("backend", ["openvino", "mlx", "torch", "torch with triton"])
@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q4_K", "Q8_0", "Q5_0", "IQ4_XS", "MXFP4", "F16", "BF16", "mixed"])
def test_each_format_matches(backend, format, formatted):
    model = formatted(format)
    with open_stage(backend, model) as stage:
        # OpenVINO rounds activations to 8 bits, and a format with no affine form is rounded to Q8_0.
        assert_close(logits(stage, [span(0, 20)]), logits(reference(model), [span(0, 20)]), 0.04)


@pytest.mark.parametrize("backend", IN_BFLOAT16)
@pytest.mark.parametrize("quant", ["none", "q4_0"])
def test_the_precision_of_gpus_stays_close(backend, quant, tiny):
    model = load(tiny, quant)
    with open_stage(backend, model) as stage:
        assert_close(logits(stage, [span(0, 40)]), logits(reference(model), [span(0, 40)]), 0.05)


@each_backend
def test_ragged_batches_over_scattered_shared_and_reused_pages_match(backend, llama):
    rng, other = random.Random(1), [*TOKENS[:64], *TOKENS[149:63:-1]]
    expected, others = (logits(reference(llama), [span(0, 150, tokens=each)]) for each in (TOKENS, other))
    pages = rng.sample(range(64), 64)
    with open_stage(backend, llama) as stage:
        assert not len(stage.forward([Span(0, TOKENS[:70], [pages[:5]], None)], None))
        for a, b in pairwise([70, 71, 72, 96, 97, 150]):
            # A prefix hit, a stranger that starts again in used pages as after a preemption, and one left unread.
            spans = [
                span(64, 65 + a % 9, pages[:2] + pages[10:], other),
                span(a, b, pages[:5]),
                Span(0, other[-5:], [pages[30:]], None),
                span(0, 1 + a % 40, pages[20:]),
            ]
            wanted = [others[64 : 65 + a % 9], expected[a:b], expected[: 1 + a % 40]]
            assert_close(logits(stage, spans), np.concatenate(wanted))


@pytest.mark.parametrize(("first", "second"), list(pairwise([*BACKENDS, "cpu"])))
def test_layer_ranges_on_different_back_ends_form_one_model(first, second, llama):
    spans = [span(0, 12), span(0, 3, [7])]
    with open_stage(first, llama, range(1)) as early, open_stage(second, llama, range(1, 2)) as late:
        assert_close(logits(late, spans, early.forward(spans, None)), logits(reference(llama), spans))


@each_backend
def test_an_encoder_matches(backend, tmp_path):
    model = load(write_bert(tmp_path, "mean_tokens", True))
    spans = [Span(0, [n % model.spec.vocabulary for n in TOKENS[:size]], [[size]], None) for size in (7, 20, 7, 1)]
    spans[2] = replace(spans[2], pages=[[40]], tokens=spans[2].tokens[::-1])
    with open_stage(backend, model) as stage:
        assert_close(stage.forward(spans, None), reference(model).forward(spans, None))


@each_backend
def test_a_tower_and_its_rows_in_a_prompt_match(backend, tmp_path):
    model = load(write_llava(tmp_path, "clip"))
    count, columns = model.vision.spec.context, model.vision.embedding.weight.columns
    patches, tile = (
        np.random.default_rng(0).normal(size=(count, columns)).astype(np.float32),
        Span(0, [0] * count, [range(9)], None),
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
            Span(0, [260], [[0]], None),
            Span(0, [-1], [[0]], None),
            Span(0, [1], [[64]], None),
            Span(0, [1], [[-1]], None),
            Span(32, [1], [[0]], None),
            Span(512, [1], [[0] * 40], None),
            Span(0, [1], [[0], [0]], None),
            Span(0, [], [[0]], None),
            Span(0, [1] * 321, [[0] * 40], None),
            Span(0, [1], [[0]], SampleReadout(SamplingParams(), samples=2)),
        ]:
            with pytest.raises(ValueError, match=r"outside|rows"):
                stage.forward([bad], None)
    with open_stage(backend, llama, range(1, 2)) as stage:
        for hidden in (None, np.zeros((2, 64), np.float32), np.zeros((1, 65), np.float32)):
            with pytest.raises(ValueError, match="previous stage's row"):
                stage.forward([span(0, 1)], hidden)


@pytest.mark.parametrize("backend", ["cpu", "mlx", "torch"])
def test_no_state_out_of_range_reaches_a_kernel(backend, family):
    with open_stage(backend, family("qwen3_5_moe_text")[0]) as stage:
        for state in (None, StateUse(None, []), StateUse(8, []), StateUse(0, [(1, -1)]), StateUse(0, [(3, 0)])):
            with pytest.raises(ValueError, match="state"):
                stage.forward([replace(span(1, 3), state=state)], None)
