"""Attention's online softmax, for one query. Scores are base-2 logarithms.

The maximum that is subtracted from them is rounded to a whole number, so rescaling to a new one is exact.
"""

from shoal.backends.cpu.kernels.kv_cache import HeadShape
from shoal.jit.code import F32, I32, Value, concat
from shoal.jit.simd import LANES, ROUNDING_MAGIC, Simd
from shoal.models.maths import LOG2_E

STRIDE = 2 * LANES  # positions that each pass of a loop takes
MAX_VECTORS = 4  # the most vectors that one query accumulates at once

MIN_EXPONENT = -40.0  # weights under 2**this become 0, which keeps subnormal numbers out of the sums
INITIAL_MAXIMUM = -1e30
# The length of a segment's vector of 16-bit weights. Their sum is then at most 32,700 x sqrt(128), so their dot product
# with values of up to 4,095 fits int32.
_WEIGHTS_LENGTH = 32_700
SMALLEST_SCALE = 1e-22  # below it, the weights' squares may have underflowed


def output_strips(heads: HeadShape) -> tuple[int, int]:
    """A query's output is computed in equal strips of dimensions. Returns their number, and the vectors in each."""
    vectors = -(-heads.value_size // LANES)
    strips = -(-vectors // MAX_VECTORS)
    return strips, -(-vectors // strips)


def state_bytes(heads: HeadShape) -> int:
    """The size of a `SoftmaxState`, in whole cache lines."""
    strips, vectors = output_strips(heads)
    return 4 * LANES * (2 + strips * vectors)


def whole(x: Value) -> Value:
    return (x + ROUNDING_MAGIC) - ROUNDING_MAGIC


def rescaling(v: Simd, old_maximum: Value, maximum: Value) -> Value:
    exponent = old_maximum - maximum
    return exponent.coerce(0.0).where(exponent < MIN_EXPONENT, v.power_of_two(exponent + ROUNDING_MAGIC))


class SoftmaxState:
    """The softmax in one partition: the highest score, each lane's sum of weights, and the output.

    A segment goes through `raise_maximum`, `exponentiate`, `quantise` and `add_output`, in that order. One whose scores
    are all -inf changes no bit.
    """

    def __init__(self, v: Simd, heads: HeadShape, address: Value) -> None:
        self._v, self._heads = v, heads
        self.maximum, self._rescale, self._weight_scale = address, address + 4, address + 8
        self.sums, self.output = address + 4 * LANES, address + 8 * LANES

    def clear(self) -> None:
        v = self._v
        v.store(self.maximum, v.constant(INITIAL_MAXIMUM, F32))
        for at in v.range(self.sums, self.maximum + state_bytes(self._heads), 4 * LANES):
            v.store(at, v.zeros())

    def raise_maximum(self, scores: Value, positions: Value) -> None:
        v = self._v
        old = v.load(self.maximum, F32)
        highest = v.variable(old.splat(STRIDE))
        for start in v.range(0, positions, STRIDE):
            highest.set(highest.get().at_least(v.load_f32(scores + start * 4, STRIDE)))
        maximum = whole(v.reduce(highest.get(), Value.at_least))
        v.store(self.maximum, maximum)
        v.store(self._rescale, rescaling(v, old, maximum))

    def exponentiate(self, scores: Value, positions: Value, value_scales: Value) -> None:
        """Turn the scores into weights, fold each value's scale into its weight, and choose the weights' own scale."""
        v, quantised = self._v, self._heads.quantised
        maximum = v.load(self.maximum, F32).splat(LANES)
        total = v.variable(v.load_f32(self.sums) * v.load(self._rescale, F32))
        # The largest weights, as integers so that a NaN value reaches the output, or the sums of their squares
        sizes = v.variable(v.constant(0, I32, LANES) if quantised else v.zeros())
        for start in v.range(0, positions, STRIDE):
            for offset in (start * 4, start * 4 + 4 * LANES):
                exponent = v.load_f32(scores + offset) - maximum
                is_masked, weights = exponent < MIN_EXPONENT, v.exp2(exponent, rough=True)
                # A masked position's scale may be anything, and 0 x NaN is NaN.
                scaled = v.zeros().where(is_masked, weights * v.load_f32(value_scales + offset))
                total.set(total.get().where(is_masked, total.get() + weights))
                sizes.set(
                    sizes.get().at_least(scaled.bitcast(I32)) if quantised else v.fma(scaled, scaled, sizes.get())
                )
                v.store(scores + offset, scaled)
        v.store(self.sums, total.get())
        if quantised:
            v.store(self._weight_scale, v.reduce(sizes.get(), Value.at_least).bitcast(F32) * (1 / 127))
        else:
            v.store(self._weight_scale, v.sqrt(v.reduce(sizes.get(), Value.__add__)) * (1 / _WEIGHTS_LENGTH))

    def quantise(self, weights: Value, positions: Value, codes: Value) -> None:
        v = self._v
        scale = v.load(self._weight_scale, F32)
        factor = (1.0 / scale).where(scale > SMALLEST_SCALE, 0.0).splat(LANES)
        for start in v.range(0, positions, STRIDE):
            halves = [v.load_f32(weights + start * 4 + offset) for offset in (0, 4 * LANES)]
            rounded = concat([v.fma(x, factor, ROUNDING_MAGIC).bitcast(I32) for x in halves])
            v.store(codes + start * self._heads.item_bytes, rounded.to(self._heads.code))

    def add_output(self, first_dimension: Value, sums: list[Value]) -> None:
        """Add the sums of the weights' codes times the values', for consecutive vectors of dimensions."""
        v = self._v
        rescale, scale = (v.load(at, F32).splat(LANES) for at in (self._rescale, self._weight_scale))
        for index, each in enumerate(sums):
            at = self.output + 4 * first_dimension + 4 * LANES * index
            v.store(at, v.fma(each.to(F32), scale, v.load_f32(at) * rescale))


class MergedSoftmax:
    """The merge of a query's partitions. Its maximum and sum are at `totals`, and its output is built up at `out`."""

    BYTES = 8

    def __init__(self, v: Simd, heads: HeadShape, totals: Value, out: Value) -> None:
        self._v, self._size = v, heads.value_size
        self._maximum, self._sum, self._out = totals, totals + 4, out

    def start(self, sinks: Value, query_head: Value) -> None:
        """Start with no terms, or with the head's attention sink if `sinks` isn't 0."""
        v = self._v
        v.store(self._maximum, v.constant([INITIAL_MAXIMUM, 0.0], F32))
        with v.when(sinks.differs(0)):
            sink = (v.load(sinks + query_head * 4, F32) * LOG2_E).at_least(INITIAL_MAXIMUM)
            v.store(self._maximum, whole(sink))
            v.store(self._sum, v.exp2((sink - whole(sink)).splat(1)))
        for start, lanes in v.slices(self._size):
            v.store(self._out + 4 * start, v.zeros(lanes))

    def add(self, state: SoftmaxState) -> None:
        """Merge one partition. Merging one that the query doesn't see changes no bit."""
        v = self._v
        total = v.reduce(v.load_f32(state.sums), Value.__add__)
        with v.when(total.bitcast(I32).differs(0)):
            ours, theirs = v.load(self._maximum, F32), v.load(state.maximum, F32)
            maximum = ours.at_least(theirs)
            old, new = rescaling(v, ours, maximum), rescaling(v, theirs, maximum)
            v.store(self._maximum, maximum)
            v.store(self._sum, v.load(self._sum, F32) * old + total * new)
            for start, lanes in v.slices(self._size):
                at = self._out + 4 * start
                v.store(at, v.fma(v.load_f32(state.output + 4 * start, lanes), new, v.load_f32(at, lanes) * old))

    def finish(self) -> None:
        v, factor = self._v, 1.0 / self._v.load(self._sum, F32)
        for start, lanes in v.slices(self._size):
            v.store(self._out + 4 * start, v.load_f32(self._out + 4 * start, lanes) * factor)
