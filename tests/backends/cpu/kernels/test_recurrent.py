from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span, StateUse
from shoal.backends.reference import ReferenceStage
from shoal.models.parts import Convolution, DeltaRule, GatedDelta, Mamba2, Norm, ShortConv, StateSpace
from shoal.models.spec import Layer, Model
from tests.backends.cpu.support import SPEC, TARGETS, TOKENS, assert_close, cpu_stage

CAPACITY = Capacity(pages=16, context=256, step_tokens=160, sequences=3)


def gated_delta(make, key_heads, value_heads, key_size, value_size, tiled):
    inner, values = 2 * key_heads * key_size + value_heads * value_size, value_heads * value_size
    rates = make.floats(-np.geomspace(0.001, 30, value_heads, dtype=np.float32))
    return GatedDelta(
        qkv=make.linear("F32", inner, 64),
        gate=make.linear("F32", values, 64),
        beta=make.linear("F32", value_heads, 64),
        step=make.linear("F32", value_heads, 64),
        convolution=Convolution(make.matrix("F32", inner, 4), None, "silu"),
        scan=DeltaRule(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=key_size,
            value_size=value_size,
            decay_rate=rates,
            step_bias=make.floats(5 * make.activations(value_heads)),
            tiled=tiled,
        ),
        norm=Norm(make.vector(value_size), 1e-6, group=value_size),
        output=make.linear("F32", 64, values),
    )


def mamba2(make, heads, head_size, groups, state_width, limits):
    inner, values = heads * head_size + 2 * groups * state_width, heads * head_size
    return Mamba2(
        xbc=make.linear("F32", inner, 64),
        gate=make.linear("F32", values, 64),
        step=make.linear("F32", heads, 64),
        convolution=Convolution(make.matrix("F32", inner, 4), make.vector(inner), "silu"),
        scan=StateSpace(
            heads=heads,
            head_size=head_size,
            groups=groups,
            state_width=state_width,
            decay_rate=make.floats(-np.geomspace(0.001, 30, heads, dtype=np.float32)),
            step_bias=make.floats(3 * make.activations(heads)),
            skip=make.vector(heads),
            step_limits=limits,
        ),
        norm=Norm(make.vector(values), 1e-6, group=values // groups),
        output=make.linear("F32", 64, values),
    )


def short_conv(make, width, taps):
    first, second, third = (make.linear("F32", width, 64) for _ in range(3))
    convolution = Convolution(make.matrix("F32", width, taps), make.vector(width))
    return ShortConv(
        input=first, input_gate=second, output_gate=third, convolution=convolution, output=make.linear("F32", 64, width)
    )


MIXERS = {
    "delta": lambda make: gated_delta(make, 2, 4, 32, 64, tiled=False),
    "delta, tiled, odd sizes": lambda make: gated_delta(make, 6, 18, 7, 12, tiled=True),
    "mamba": lambda make: mamba2(make, 4, 64, 2, 16, (0.0, np.inf)),
    "mamba, clipped, odd sizes": lambda make: mamba2(make, 18, 6, 3, 5, (0.1, 2.0)),
    "convolution": lambda make: short_conv(make, 50, 3),
}


@pytest.fixture(params=MIXERS)
def model(request, make):
    return Model(
        spec=SPEC, embedding=make.floats(make.activations(260, 64)), layers=(Layer(mixer=MIXERS[request.param](make)),)
    )


def span(start, stop, source, *saves, tokens=TOKENS):
    readout = SampleReadout(SamplingParams(), samples=stop - start)
    return Span(start, tokens[start:stop], [range(16)], readout, state=StateUse(source, saves))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.lowering)
def test_each_mixer_matches_the_reference(model, target):
    spans = [span(0, 60, None)]
    with closing(cpu_stage(model, capacity=CAPACITY, target=target)) as stage:
        actual = stage.forward(spans, None)
    assert_close(actual, ReferenceStage(model, range(1), CAPACITY.layout(model)).forward(spans, None), 1e-4)


def test_no_chunking_snapshot_draft_neighbour_or_thread_count_changes_a_bit(model):
    with closing(cpu_stage(model, capacity=CAPACITY, threads=1)) as stage:
        expected = stage.forward([span(0, 100, None)], None)
    with closing(cpu_stage(model, capacity=CAPACITY, threads=3)) as stage:
        for a, b in pairwise([0, 1, 2, 40, 41, 100]):
            snapshot = [(32 - a, 1)] if a < 32 <= b else []
            own = span(a, b, 0 if a else None, *snapshot, (b - a, 2), (b - a, 0))
            neighbour = span(0, 5, None, (5, 3), tokens=TOKENS[::-1])
            np.testing.assert_array_equal(stage.forward([neighbour, own], None)[5:], expected[a:b])
        with_drafts = span(32, 40, 1, (1, 4), tokens=[*TOKENS[:33], *[7] * 7])
        np.testing.assert_array_equal(stage.forward([with_drafts], None)[0], expected[32])
        np.testing.assert_array_equal(
            stage.forward([span(33, 50, 4), span(32, 50, 1)], None), [*expected[33:50], *expected[32:50]]
        )


@pytest.mark.parametrize(
    "bad", [span(0, 4, 0), span(4, 8, None), span(4, 8, 6), span(0, 4, None, (4, -1)), span(0, 4, None, (5, 0))]
)
def test_no_slot_or_count_out_of_range_reaches_a_kernel(bad, make):
    model = Model(spec=SPEC, embedding=make.matrix("F32", 260, 64), layers=(Layer(mixer=short_conv(make, 50, 3)),))
    with closing(cpu_stage(model, capacity=CAPACITY)) as stage, pytest.raises(ValueError, match="state"):
        stage.forward([bad], None)
