"""Whole models on the CPU back end against the reference, and the checks that guard its kernels."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.contract import SampleReadout, SamplingParams, Span
from shoal.checkpoints.locate import open_checkpoint
from shoal.jit.target import host_targets
from shoal.models.build import build_model
from tests.backends.cpu.support import (
    MODEL_FORMATS,
    TOKENS,
    cpu_stage,
    logits,
    needs_x86,
    one_step_logits,
    reference_stage,
    span,
)
from tests.support.models import write_folder


def assert_close_to_reference(model, actual, tolerance):
    expected = one_step_logits(reference_stage(model), TOKENS[: len(actual)])
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("format", [*MODEL_FORMATS, "mixed", "low bits"])
def test_every_format_matches_the_reference(model_in, format):
    # An int8 activation is off by about 0.5% of its block's typical value, and a float16 key by 0.03%;
    # about ten such errors lie between a token and its logits.
    tolerance = 0.002 if format in ("F16", "BF16", "F32") else 0.03
    assert_close_to_reference(model_in(format), one_step_logits(cpu_stage(model_in(format))), tolerance)


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(2, 2, 64), (3, 1, 80), (7, 1, 16), (8, 2, 128), (50, 1, 6)])
def test_attention_holds_for_any_grouping_and_head_size(tmp_path, heads, kv_heads, size):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    model = build_model(open_checkpoint(write_folder(tmp_path, hidden_size=40, intermediate_size=50, **sizes)), "none")
    expected, stage = one_step_logits(cpu_stage(model)), cpu_stage(model)
    assert_close_to_reference(model, expected, 0.002)
    cuts = [0, 1, 3, 15, 16, 17, 20, 125, 127, 128, 129, 134, 150]
    chunks = [logits(stage, [span(TOKENS, a, b, range(10))]) for a, b in pairwise(cuts)]
    assert np.array_equal(np.concatenate(chunks), expected)
    stage.close()


@pytest.mark.parametrize(
    "bad",
    [
        Span(0, [260], [[0]], None),
        Span(0, [-1], [[0]], None),
        Span(0, [1], [[128]], None),
        Span(0, [1], [[-1]], None),
        Span(16, [1], [[0]], None),
        Span(512, [1], [[0] * 40], None),
        Span(0, [1], [[0], [0]], None),
        Span(0, [], [[0]], None),
        Span(0, [1] * 321, [[0] * 40], None),
        Span(0, [1], [[0]], SampleReadout(SamplingParams(), samples=2)),
    ],
)
def test_nothing_out_of_range_reaches_a_kernel(model_in, bad):
    stage = cpu_stage(model_in("Q4_0"))
    with pytest.raises(ValueError, match=r"outside|rows"):
        stage.forward([bad], None)
    stage.close()


@needs_x86
@pytest.mark.parametrize("format", ["Q4_0", "IQ4_XS", "F16"])
def test_a_processor_with_nothing_beyond_sse2_works(model_in, format):
    oldest = replace(host_targets()[-1], cpu="x86-64", features="")
    assert_close_to_reference(
        model_in(format), one_step_logits(cpu_stage(model_in(format), target=oldest), TOKENS[:21]), 0.03
    )
