"""The CPU back end against the reference, and against itself. Needs no download, so it also runs under qemu."""

import random
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.contract import CacheLayout, Readout, SamplingParams, Span
from shoal.backends.cpu.formats import FORMATS
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.jit import lowerings, target
from shoal.backends.jit.code import I32
from shoal.backends.jit.target import host_targets
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from tests.support.families import write_family
from tests.support.models import write_folder, write_gguf

TOKENS = random.Random(0).choices(range(260), k=150)  # past a 128-position segment and two groups of rows
SHAPES = "Q4_0", "Q8_0", "Q5_K", "IQ4_XS", "BF16"  # between them, every path of a lowering
MIXED = {"attn_v": "Q6_K", "attn_k": "Q5_0", "ffn_up": "F16", "ffn_down": "Q8_0", "token_embd": "Q5_K"}


@pytest.fixture(scope="module")
def model_in(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    folder = write_folder(root / "source", hidden_size=256, intermediate_size=512)

    @cache
    def build(format):
        choose = (lambda name: MIXED.get(name.split(".")[-2], "Q4_K")) if format == "mixed" else format
        return build_model(open_checkpoint(write_gguf(root / f"{format}.gguf", folder, choose)))

    return build


def cpu(model, layers=None, threads=2, **options):
    layers = layers or range(model.spec.layers)
    return CpuStage(model, layers, pages=128, context=512, step_tokens=320, threads=threads, **options)


def span(tokens, start, stop, pages):
    return Span(start, tokens[start:stop], pages, Readout(SamplingParams(), samples=stop - start))


def logits(stage, spans, hidden=None):
    rows = stage.forward(spans, hidden)
    return np.concatenate([stage.logits(rows[start : start + 64]).copy() for start in range(0, len(rows), 64)])


def whole(stage, tokens=TOKENS):
    try:
        return logits(stage, [span(tokens, 0, len(tokens), range(40))])
    finally:
        stage.close()


def assert_close_to_reference(model, actual, tolerance):
    expected = whole(ReferenceStage(model, range(model.spec.layers), CacheLayout(16, 128)), TOKENS[: len(actual)])
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("format", [*FORMATS, "mixed"])
def test_every_format_matches_the_reference(model_in, format):
    # An int8 activation is off by about 0.5% of its block's typical value, and a float16 key by 0.03%;
    # about ten such errors lie between a token and its logits.
    tolerance = 0.002 if format in ("F16", "BF16", "F32") else 0.03
    assert_close_to_reference(model_in(format), whole(cpu(model_in(format))), tolerance)


@pytest.mark.parametrize("format", [*FORMATS, "mixed"])
def test_logits_have_the_same_bits_in_any_chunks_and_company(model_in, format):
    model, rng = model_in(format), random.Random(1)
    expected, stage = whole(cpu(model, threads=1)), cpu(model, threads=3)
    pages = rng.sample(range(128), 128)
    for sizes in ([1] * 20 + [107, 1, 1, 21], [*range(2, 17), 15], [65, 63, 22]):
        start = 0
        for size in sizes:
            strangers = [rng.choice([1, 1, 2, 5, 17]) for _ in range(rng.choice([0, 0, 1, 3]))]
            spans = [span(rng.choices(range(260), k=n), 0, n, pages[20 + 2 * i :]) for i, n in enumerate(strangers)]
            place = rng.randint(0, len(spans))
            spans.insert(place, span(TOKENS, start, start + size, pages[:10]))
            first = sum(strangers[:place])
            assert np.array_equal(logits(stage, spans)[first : first + size], expected[start : start + size])
            start += size
        assert start == len(TOKENS)
    stage.close()


def narrowed(chosen):
    """A target for a processor that has nothing better. Given AVX-512, LLVM would encode these lowerings with it."""
    if chosen.lowering not in ("AVX2", "AVX-VNNI"):
        return chosen
    needed = sorted(target.LOWERINGS[chosen.lowering][1])
    return replace(chosen, cpu="haswell", features=",".join(f"+{name}" for name in needed))


@pytest.mark.parametrize(
    "format", [name if name in SHAPES else pytest.param(name, marks=pytest.mark.slow) for name in [*FORMATS, "mixed"]]
)
def test_every_lowering_that_this_processor_runs_gives_the_same_bits(model_in, format):
    results = [whole(cpu(model_in(format), target=narrowed(each)), TOKENS[:37]) for each in host_targets()]
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 64), (3, 1, 80), (7, 1, 16), (8, 2, 128), (50, 1, 6)])
def test_attention_holds_for_any_grouping_and_head_size(tmp_path, heads, kv_heads, size):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    model = build_model(open_checkpoint(write_folder(tmp_path, hidden_size=40, intermediate_size=50, **sizes)), "none")
    expected, stage = whole(cpu(model)), cpu(model)
    assert_close_to_reference(model, expected, 0.002)
    cuts = [0, 1, 3, 15, 16, 17, 20, 125, 127, 128, 129, 134, 150]
    pieces = [logits(stage, [span(TOKENS, a, b, range(10))]) for a, b in pairwise(cuts)]
    assert np.array_equal(np.concatenate(pieces), expected)
    stage.close()


@pytest.mark.parametrize(
    "name", ["gemma 3", "qwen3 moe", "qwen3 moe with a dense layer", "mixtral", "phi-4 mini", "qwen2 with a window"]
)
def test_families_keep_their_bits_in_any_chunks_company_and_stages(tmp_path, name):
    model, tokens = build_model(open_checkpoint(write_family(tmp_path, name)), "q8_0"), TOKENS * 2
    expected, first, second = (
        whole(cpu(model, threads=1), tokens),
        cpu(model, range(1)),
        cpu(model, range(1, model.spec.layers)),
    )
    pieces = []
    for a, b in pairwise([0, 1, 3, 23, 24, 25, 127, 128, 150, 151, 152, 153, 240, 300]):
        spans = [span(tokens, a, b, range(20)), span(TOKENS[a % 7 :], 0, 1 + a % 90, range(20, 30))]
        pieces.append(logits(second, spans, first.forward(spans, None))[: b - a])
    assert np.array_equal(np.concatenate(pieces), expected)
    first.close(), second.close()


def test_stages_in_a_chain_give_the_bits_of_one(model_in):
    model, spans = model_in("Q4_0"), [span(TOKENS, 0, 150, range(10))]
    first, second = cpu(model, range(1)), cpu(model, range(1, 2))
    assert np.array_equal(logits(second, spans, first.forward(spans, None)), whole(cpu(model)))
    first.close(), second.close()


def test_what_a_page_held_before_never_shows(model_in):
    stage = cpu(model_in("Q4_0"))
    stage._batch._pages[:] = 0xFF  # NaN
    assert np.array_equal(whole(stage, TOKENS[:21]), whole(cpu(model_in("Q4_0")), TOKENS[:21]))


@pytest.mark.parametrize(
    "bad",
    [
        Span(0, [260], [0], None),
        Span(0, [-1], [0], None),
        Span(0, [1], [128], None),
        Span(0, [1], [-1], None),
        Span(16, [1], [0], None),
        Span(512, [1], [0] * 40, None),
        Span(0, [], [0], None),
        Span(0, [1] * 321, [0] * 40, None),
        Span(0, [1], [0], Readout(SamplingParams(), samples=2)),
    ],
)
def test_nothing_out_of_range_reaches_a_kernel(model_in, bad):
    stage = cpu(model_in("Q4_0"))
    with pytest.raises(ValueError, match=r"outside|rows"):
        stage.forward([bad], None)
    stage.close()


x86 = pytest.mark.skipif(not host_targets()[0].triple.startswith("x86"), reason="needs x86-64")


@x86
@pytest.mark.parametrize("format", ["Q4_0", "IQ4_XS", "F16"])
def test_a_processor_with_nothing_beyond_sse2_works(model_in, format):
    oldest = replace(host_targets()[-1], cpu="x86-64", features="")
    assert_close_to_reference(model_in(format), whole(cpu(model_in(format), target=oldest), TOKENS[:21]), 0.03)


@pytest.mark.parametrize("lowering", [lowerings.AvxVnni, lowerings.Avx512Vnni])
@pytest.mark.parametrize("format", ["Q6_K", "Q8_0"])
@x86
def test_vnni_lowerings_give_the_same_bits_with_the_instruction_spelled_out(model_in, monkeypatch, lowering, format):
    class Spelled(lowering):
        integer_tile = 2  # quicker to compile

        def by_register(self, name, result, total, unsigned, signed):
            products = unsigned.to(I32, signed=False) * signed.to(I32)
            return sum((products.pick(range(first, products.lanes, 4)) for first in range(4)), total)

    if host_targets()[0].lowering == "portable":
        pytest.skip("needs float16 conversions in hardware")
    monkeypatch.setitem(target.LOWERINGS, lowering.__name__, (Spelled, frozenset()))
    spelled = replace(host_targets()[0], lowering=lowering.__name__)
    actual = whole(cpu(model_in(format), target=spelled), TOKENS[:37])
    assert np.array_equal(actual, whole(cpu(model_in(format)), TOKENS[:37]))
