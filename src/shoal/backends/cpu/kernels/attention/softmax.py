"""A query's online softmax within a partition, and the merge of its partitions. Scores are in units of log 2."""

import math
from collections.abc import Callable

from shoal.backends.common.sizing import PAGE
from shoal.backends.cpu.kernels.kv_cache import HeadShape
from shoal.backends.jit.code import F32, I32, Value
from shoal.backends.jit.simd import LANES, Simd, vector_slices
from shoal.models.maths import LOG2_E

_MIN_EXPONENT = -64.0  # weights under 2**this become 0, which keeps subnormal numbers out of the sums
_INITIAL_MAXIMUM = -1e30


def state_bytes(heads: HeadShape) -> int:
    """Of a `SoftmaxState`, in whole cache lines."""
    return 4 * LANES * (2 + -(-heads.value_size // LANES))


def _weight(v: Simd, exponent: Value) -> Value:
    return exponent.coerce(0.0).where(exponent < _MIN_EXPONENT, v.exp2(exponent))


class SoftmaxState:
    """One query in one partition: its highest score, and under that, its weights' sum in each lane and its output."""

    def __init__(self, v: Simd, heads: HeadShape, address: Value) -> None:
        self._v, self._size = v, heads.value_size
        self.maximum, self.sums, self.output = address, address + 4 * LANES, address + 8 * LANES

    def clear(self) -> None:
        v = self._v
        v.store(self.maximum, v.constant(_INITIAL_MAXIMUM, F32))
        v.store(self.sums, v.zeros())
        for start, lanes in v.slices(self._size):
            v.store(self.output + 4 * start, v.zeros(lanes))

    def exponentiate(self, scores: Value, visible: Value, value_scales: Callable[[Value], Value] | None) -> None:
        """Turn a segment's scores into weights, and rescale the state to the new maximum.

        `value_scales` gives those of the page at a position. A stale one past the last position is never read.
        """
        v = self._v
        with v.when(visible % PAGE > 0):
            last = scores + visible // PAGE * (4 * PAGE)
            v.store(last, v.load_f32(last).where(v.lane_numbers() < (visible % PAGE).to(I32), -math.inf))
        old_maximum = v.load(self.maximum, F32)
        highest = v.variable(old_maximum.splat(LANES))
        for start in v.range(0, visible, PAGE):
            highest.set(highest.get().at_least(v.load_f32(scores + start * 4)))
        maximum = v.reduce(highest.get(), Value.at_least)
        with v.when(maximum > old_maximum):
            v.store(self.maximum, maximum)
            rescale = _weight(v, (old_maximum - maximum).splat(1)).lane(0)
            v.store(self.sums, v.load_f32(self.sums) * rescale)
            for first, lanes in vector_slices(self._size):
                v.store(self.output + 4 * first, v.load_f32(self.output + 4 * first, lanes) * rescale)
        total = v.variable(v.load_f32(self.sums))
        for start in v.range(0, visible, PAGE):
            weights = _weight(v, v.load_f32(scores + start * 4) - maximum)
            total.set(total.get() + weights)
            v.store(scores + start * 4, weights * value_scales(start) if value_scales else weights)
        v.store(self.sums, total.get())


class MergedSoftmax:
    """A query's partitions so far. Its maximum and sum lie at `totals`, and its output is built in place at `out`."""

    BYTES = 8

    def __init__(self, v: Simd, heads: HeadShape, totals: Value, out: Value) -> None:
        self._v, self._size = v, heads.value_size
        self._maximum, self._sum, self._out = totals, totals + 4, out

    def start(self, sinks: Value, query_head: Value) -> None:
        """Empty, or with the head's sink as its only term."""
        v = self._v
        v.store(self._maximum, v.constant([_INITIAL_MAXIMUM, 0.0], F32))
        with v.when(sinks.differs(0)):
            v.store(self._maximum, (v.load(sinks + query_head * 4, F32) * LOG2_E).at_least(_INITIAL_MAXIMUM))
            v.store(self._sum, v.constant(1.0, F32))
        for start, lanes in v.slices(self._size):
            v.store(self._out + 4 * start, v.zeros(lanes))

    def add(self, state: SoftmaxState) -> None:
        """A partition that the query doesn't see changes no bit, so it may be added or skipped."""
        v = self._v
        total = v.reduce(v.load_f32(state.sums), Value.__add__)
        with v.when(total.bitcast(I32).differs(0)):
            ours, theirs = v.load(self._maximum, F32), v.load(state.maximum, F32)
            maximum = ours.at_least(theirs)
            factors = _weight(v, ours.splat(2).with_lane(1, theirs) - maximum)
            old, new = factors.lane(0), factors.lane(1)
            v.store(self._maximum, maximum)
            v.store(self._sum, v.load(self._sum, F32) * old + total * new)
            for start, lanes in v.slices(self._size):
                at = self._out + 4 * start
                v.store(at, v.fma(v.load_f32(state.output + 4 * start, lanes), new, v.load_f32(at, lanes) * old))

    def finish(self) -> None:
        v, total = self._v, self._v.load(self._sum, F32)
        for start, lanes in v.slices(self._size):
            v.store(self._out + 4 * start, v.load_f32(self._out + 4 * start, lanes) / total)
