"""A token's logits don't depend on the batch, the chunking, the threads, the stages or the lowering."""

import random
from contextlib import closing
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest

from shoal.backends.packing.formats import FORMATS
from shoal.checkpoints.locate import open_checkpoint
from shoal.jit.code import I8, I32
from shoal.jit.lowerings import Avx512Vnni, AvxVnni
from shoal.jit.target import LOWERINGS, host_targets
from shoal.models.build import build_model
from tests.backends.cpu.support import (
    COVERING_FORMATS,
    MODEL_FORMATS,
    TARGETS,
    TOKENS,
    cpu_stage,
    logits,
    needs_x86,
    one_step_logits,
    span,
)
from tests.support.tiny_models.families import write_family


@pytest.mark.parametrize("format", [*MODEL_FORMATS, "mixed", "low bits"])
def test_logits_have_the_same_bits_in_any_chunks_and_batch(model_in, format):
    model, rng = model_in(format), random.Random(1)
    expected, stage = one_step_logits(cpu_stage(model, threads=1)), cpu_stage(model, threads=3)
    pages = rng.sample(range(128), 128)
    for sizes in ([1] * 20 + [107, 1, 1, 21], [*range(2, 17), 15], [65, 63, 22]):
        start = 0
        for size in sizes:
            others = [rng.choice([1, 1, 2, 5, 17]) for _ in range(rng.choice([0, 0, 1, 3]))]
            spans = [span(rng.choices(range(260), k=n), 0, n, pages[20 + 2 * i :]) for i, n in enumerate(others)]
            index = rng.randint(0, len(spans))
            spans.insert(index, span(TOKENS, start, start + size, pages[:10]))
            first = sum(others[:index])
            assert np.array_equal(logits(stage, spans)[first : first + size], expected[start : start + size])
            start += size
        assert start == len(TOKENS)
    stage.close()


@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_logits_have_the_same_bits_on_any_number_of_threads(model_in, tmp_path, kind):
    if kind == "dense":
        model = model_in("Q4_0")
    else:  # wide enough that even one token's matmuls are split among threads
        sizes = {"hidden_size": 256, "moe_intermediate_size": 256}
        model = build_model(open_checkpoint(write_family(tmp_path, "qwen3 moe", **sizes)), "q8_0")

    def prefill_and_decode(threads):
        with closing(cpu_stage(model, threads=threads)) as stage:
            steps = [[span(TOKENS, a, b, range(10))] for a, b in pairwise([0, 140, 147, 148, 149, 150])]
            return np.concatenate([logits(stage, spans) for spans in steps])

    expected = prefill_and_decode(1)
    for threads in (2, 3, 7, 16):
        assert np.array_equal(prefill_and_decode(threads), expected), threads


@pytest.mark.parametrize(
    "format",
    [name if name in COVERING_FORMATS else pytest.param(name, marks=pytest.mark.slow) for name in [*FORMATS, "mixed"]],
)
def test_every_lowering_that_this_processor_runs_gives_the_same_bits(model_in, format):
    results = [one_step_logits(cpu_stage(model_in(format), target=each), TOKENS[:37]) for each in TARGETS]
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    "name", ["gemma 3", "qwen3 moe", "qwen3 moe with a dense layer", "mixtral", "phi-4 mini", "qwen2 with a window"]
)
def test_families_keep_their_bits_in_any_chunks_batch_and_stages(tmp_path, name):
    model, tokens = build_model(open_checkpoint(write_family(tmp_path, name)), "q8_0"), TOKENS * 2
    expected, first, second = (
        one_step_logits(cpu_stage(model, threads=1), tokens),
        cpu_stage(model, range(1)),
        cpu_stage(model, range(1, model.spec.layers)),
    )
    chunks = []
    for a, b in pairwise([0, 1, 3, 23, 24, 25, 127, 128, 150, 151, 152, 153, 240, 300]):
        spans = [span(tokens, a, b, range(20)), span(TOKENS[a % 7 :], 0, 1 + a % 90, range(20, 30))]
        chunks.append(logits(second, spans, first.forward(spans, None))[: b - a])
    assert np.array_equal(np.concatenate(chunks), expected)
    first.close(), second.close()


def test_stages_in_a_pipeline_give_the_bits_of_one(model_in):
    model, spans = model_in("Q4_0"), [span(TOKENS, 0, 150, range(10))]
    first, second = cpu_stage(model, range(1)), cpu_stage(model, range(1, 2))
    assert np.array_equal(logits(second, spans, first.forward(spans, None)), one_step_logits(cpu_stage(model)))
    first.close(), second.close()


def test_a_pages_old_contents_do_not_affect_the_logits(model_in):
    stage = cpu_stage(model_in("Q4_0"))
    stage._batch.pools[0].pages.first(stage.layout.groups[0].pages)[:] = 0xFF  # NaN
    assert np.array_equal(
        one_step_logits(stage, TOKENS[:21]), one_step_logits(cpu_stage(model_in("Q4_0")), TOKENS[:21])
    )


@pytest.mark.parametrize(
    ("lowering", "format"),
    [*product([AvxVnni, Avx512Vnni], ["Q6_K", "Q8_0"]), (Avx512Vnni, "Q3_K")],  # it unpacks panels in pairs
)
@needs_x86
def test_vnni_lowerings_give_the_same_bits_with_the_instruction_emulated(model_in, monkeypatch, lowering, format):
    class EmulatedVnni(lowering):
        integer_tile = 2  # quicker to compile

        def by_register(self, name, result, total, unsigned, signed):
            if "vpdpwssd" in name:
                products = unsigned.to(I32) * signed.to(I32)
                return total + sum(products.shuffle(range(first, 32, 2)) for first in (0, 1))
            for shift in (0, 8, 16, 24):  # each of a lane's four bytes
                a, b = (x.bitcast(I32) >> shift for x in (unsigned, signed))
                total += (a & 255) * b.to(I8).to(I32)
            return total

    if host_targets()[0].lowering == "portable":
        pytest.skip("needs float16 conversions in hardware")
    monkeypatch.setitem(LOWERINGS, lowering.__name__, (EmulatedVnni, frozenset()))
    emulated = replace(host_targets()[0], lowering=lowering.__name__)
    actual = one_step_logits(cpu_stage(model_in(format), target=emulated), TOKENS[:37])
    assert np.array_equal(actual, one_step_logits(cpu_stage(model_in(format)), TOKENS[:37]))
