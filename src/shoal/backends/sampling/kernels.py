"""The kernels that draw tokens from rows of logits, and those that log probabilities need.

`find_maxima` and `sum_weights` read whole rows, in parts that threads can share, and leave one number for each *bucket*
of tokens. From those numbers `draw_tokens` knows which few buckets to read again. Ranks are found by bisection, which
vectorises where a sort would not.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal.jit.code import F32, F64, I16, I32, I64, Value
from shoal.jit.simd import LANES, Simd
from shoal.models import maths

T = TypeVar("T")

ROW_PARTS = 64
NOT_NUMBERS, ALL_BANNED = -1, -2  # returned in place of a token
BUCKET = 256  # tokens

_NEGLIGIBLE = -100.0  # weights under 2**this are 0
_LOWEST = float(np.finfo(np.float32).min)
_SIGN = -(1 << 63)
_ROUNDING_MAGIC = 1.5 * 2**52
# ln 2 in two parts. The first has only 32 bits, so its products with small integers are exact.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10


class DrawArguments(NamedTuple, Generic[T]):
    rows: T  # a `DrawRow` for each
    vocabulary: T
    tokens: T  # the results, as int64


class DrawRow(NamedTuple, Generic[T]):
    logits: T
    # Working memory. The float64 arrays are padded by one vector.
    maxima: T  # float64: each bucket's highest logit, or infinity if it has a NaN
    sums: T  # float64: each bucket's weight
    values: T  # float64: each candidate's logit or weight
    candidates: T  # int32: the candidates' tokens, in order of id
    top_k: T
    # The rest are float64.
    temperature: T  # 0 picks the likeliest
    top_p: T
    min_p: T
    quantile: T
    typical_p: T
    xtc_threshold: T  # above 0.5, XTC drops nothing
    sigmas: T  # top-n-sigma; 0 is off
    lowest: T  # logits under this are dropped; `find_lowest` sets it for top-n-sigma


def _exp(x: Value) -> Value:
    """e**x in float64 for x <= 0, to the last bit or two. It is 0 below e**-700."""
    shifted = x * maths.LOG2_E + _ROUNDING_MAGIC
    twos = shifted - _ROUNDING_MAGIC
    rest, power = x - twos * _LN2_HIGH - twos * _LN2_LOW, x.coerce(0.0)
    for term in range(13, -1, -1):
        power = power * rest + 1 / math.factorial(term)
    return (power * (shifted.bitcast(I64) + 1023 << 52).bitcast(F64)).where(x > -700.0, 0.0)


@dataclass(frozen=True)
class _Doubles:
    """An array of float64. Up to one vector past its end may be read."""

    v: Simd
    address: Value
    count: Value

    def __getitem__(self, index: Value) -> Value:
        return self.v.load(self.address + index * 8, F64)

    def __setitem__(self, index: Value, value: Value) -> None:
        self.v.store(self.address + index * 8, value)

    def highest(self) -> Value:
        highest = self.v.variable(self.v.constant(-math.inf, F64, LANES))
        for values in self._vectors():
            highest.set(highest.get().at_least(values))
        return self.v.reduce(highest.get(), Value.at_least)

    def total(self) -> Value:
        """The sum, added in the same order as in `draw`."""
        total = self.v.variable(self.v.constant(0.0, F64))
        for index in self.v.range(0, self.count):
            total.set(total.get() + self[index])
        return total.get()

    def draw(self, quantile: Value) -> tuple[Value, Value]:
        """The index at a quantile of these weights, and the quantile within its own weight. A 0 is never chosen."""
        v, point = self.v, quantile.at_most(1 - 1e-12) * self.total()
        index, mass = v.variable(0), v.variable(v.constant(0.0, F64))
        with v.loop() as break_if:
            mass.set(mass.get() + self[index.get()])
            break_if((mass.get() > point) | (index.get() + 1 >= self.count))
            index.set(index.get() + 1)
        return index.get(), (1.0 - (mass.get() - point) / self[index.get()]).at_least(0.0)

    def kth_highest(self, k: Value) -> Value:
        """A floor that only the k highest values and their ties reach, or NaN if too few. They must fit float32."""
        return self._highest_floor(k, lambda values: values.coerce(1.0), bits=35)

    def last_within(self, mass: Value) -> Value:
        """The smallest weight of the fewest that add up to `mass`, or NaN if even all of them fall short."""
        return self._highest_floor(mass, lambda weights: weights, bits=64)

    def nearness_within(self, centre: Value, mass: Value) -> Value:
        """The highest nearness at which the weights that are `_near` the centre add up to `mass`, or NaN."""
        return self._highest_floor(mass, lambda weights: weights, bits=40, reaches=partial(_near, centre))

    def keep(self, is_kept: Callable[[Value], Value]) -> None:
        """Set the other values to 0."""
        for index in self.v.range(0, self.count):
            self[index] = self[index].where(is_kept(self[index]), 0.0)

    def least_from(self, floor: Value) -> Value:
        """The smallest positive value that reaches a floor, or infinity."""
        least = self.v.variable(self.v.constant(math.inf, F64, LANES))
        for values in self._vectors():
            least.set(least.get().at_most(values.where((values >= floor) & (values > 0.0), math.inf)))
        return self.v.reduce(least.get(), Value.at_most)

    def _highest_floor(
        self,
        wanted: Value,
        measure: Callable[[Value], Value],
        *,
        bits: int,
        reaches: Callable[[Value, Value], Value] = Value.__ge__,
    ) -> Value:
        """The highest floor at which the `measure` of the values that reach it adds up to `wanted`.

        It decides the floor's first `bits` bits one at a time, in an integer code that sorts as the floats do.
        """
        v, code = self.v, self.v.variable(0)

        def decoded(code: Value) -> Value:
            return (code ^ v.constant(_SIGN).where(code < 0, -1)).bitcast(F64)

        for bit in v.range(0, bits):
            trial, total = code.get() | v.constant(_SIGN) >> bit, v.variable(v.constant(0.0, F64, LANES))
            floor = decoded(trial)
            for values in self._vectors():
                total.set(total.get() + measure(values).where(reaches(values, floor), 0.0))
            code.set(trial.where(v.reduce(total.get(), Value.__add__) >= wanted, code.get()))
        return decoded(code.get())

    def _vectors(self) -> Iterator[Value]:
        """Emit a loop over the array's vectors. Lanes past the end are NaN, which fails every comparison."""
        v, whole = self.v, self.count // LANES * LANES
        for first in v.range(0, whole, LANES):
            yield v.load(self.address + first * 8, F64, LANES)
        is_inside = v.lane_numbers() < (self.count - whole).to(I32)
        yield v.load(self.address + whole * 8, F64, LANES).where(is_inside, math.nan)


def _near(centre: Value, weights: Value, nearness: Value) -> Value:
    """Whether the smaller of a weight and the centre is at least `nearness` times the larger."""
    return (weights >= centre * nearness) & (weights * nearness <= centre)


def _bucket_vectors(v: Simd, row: Value, length: Value, bucket: Value) -> Iterator[tuple[Value, Value]]:
    """The first token and the logits of each vector in a bucket. Past the row's end they are -inf."""
    first = bucket * BUCKET
    source = v.variable(row + first * 4)
    with v.when(first + BUCKET > length):
        padded = v.scratch(4 * BUCKET)
        for index in v.range(0, BUCKET):
            logit = v.load(row + (first + index).at_most(length - 1) * 4, F32)
            v.store(padded + index * 4, logit.where(first + index < length, -math.inf))
        source.set(padded)
    for index in v.range(0, BUCKET, LANES):
        yield first + index, v.load_f32(source.get() + index * 4)


def _bucket_sum(v: Simd, vectors: Iterator[tuple[Value, Value]], value_of: Callable[[Value], Value]) -> Value:
    total = v.variable(v.zeros())
    for _, logits in vectors:
        total.set(total.get() + value_of(logits))
    return v.reduce(total.get(), Value.__add__)


class _Row:
    """One `DrawRow` inside a kernel."""

    def __init__(self, v: Simd, arguments: DrawArguments[Value], index: Value) -> None:
        self._v, self.vocabulary = v, arguments.vocabulary
        self.address = arguments.rows + index * (8 * len(DrawRow._fields))
        self.at = at = v.load_struct(self.address, DrawRow)
        self.temperature, self.top_p, self.min_p, self.quantile = (bits.bitcast(F64) for bits in at[-8:-4])
        self.typical_p, self.xtc_threshold, self.sigmas, self.lowest = (bits.bitcast(F64) for bits in at[-4:])
        self.buckets = (arguments.vocabulary + BUCKET - 1) // BUCKET
        self.maxima, self.sums = _Doubles(v, at.maxima, self.buckets), _Doubles(v, at.sums, self.buckets)
        self.scale = (maths.LOG2_E / self.temperature).at_most(1e30).to(F32)

    def part(self, part: Value) -> Iterator[Value]:
        return self._v.range(self.buckets * part // ROW_PARTS, self.buckets * (part + 1) // ROW_PARTS)

    def vectors(self, bucket: Value) -> Iterator[tuple[Value, Value]]:
        for first, logits in _bucket_vectors(self._v, self.at.logits, self.vocabulary, bucket):
            yield first, logits.coerce(-math.inf).where(logits < self.lowest.to(F32), logits)

    def sum(self, bucket: Value, value_of: Callable[[Value], Value]) -> Value:
        return _bucket_sum(self._v, self.vectors(bucket), value_of).to(F64)

    def total(self, value_of: Callable[[Value], Value]) -> Value:
        """A function of each logit, summed over the row."""
        total = self._v.variable(self._v.constant(0.0, F64))
        for bucket in self._v.range(0, self.buckets):
            total.set(total.get() + self.sum(bucket, value_of))
        return total.get()

    def weights(self, logits: Value, peak: Value) -> Value:
        return _softmax_weights(self._v, logits, peak.to(F32), self.scale)

    def collect(
        self, bounds: _Doubles, floor: Value, value_of: Callable[[Value], Value], only: Value | None
    ) -> _Doubles:
        """Collect as candidates the tokens whose `value_of(logit)` reaches `floor`, and return their values.

        `bounds` has an upper bound for each bucket's values. Unless `only` is None, just that bucket is read.
        """
        v, count, lanes = self._v, self._v.variable(0), self._v.scratch(4 * LANES)
        for bucket in v.range(0, self.buckets) if only is None else v.range(only, only + 1):
            with v.when(bounds[bucket] >= floor.to(F64)):
                for first, logits in self.vectors(bucket):
                    values = value_of(logits)
                    with v.when((values >= floor).bitcast(I16).lane(0).differs(0)):
                        v.store(lanes, values)
                        for lane in v.range(0, LANES):
                            value = v.load(lanes + lane * 4, F32)
                            v.store(self.at.values + count.get() * 8, value.to(F64))
                            v.store(self.at.candidates + count.get() * 4, (first + lane).to(I32))
                            count.set(count.get() + (value >= floor).to(I64, signed=False))
        return _Doubles(v, self.at.values, count.get())


def find_maxima(v: Simd, address: Value, first: Value, last: Value) -> None:
    """Fill in `DrawRow.maxima`. A task is one of a row's `ROW_PARTS`."""
    arguments = v.load_struct(address, DrawArguments)
    for task in v.range(first, last):
        row = _Row(v, arguments, task // ROW_PARTS)
        for bucket in row.part(task % ROW_PARTS):
            highest = v.variable(v.constant(-math.inf, F32, LANES))
            for _, logits in row.vectors(bucket):
                highest.set(highest.get().at_least(logits.where(logits.equals(logits), math.inf)))
            row.maxima[bucket] = v.reduce(highest.get(), Value.at_least).to(F64)


def find_lowest(v: Simd, address: Value, first: Value, last: Value) -> None:
    """Set `DrawRow.lowest` for top-n-sigma, from the logits that are allowed. A task is a row."""
    arguments = v.load_struct(address, DrawArguments)
    for index in v.range(first, last):
        row = _Row(v, arguments, index)
        with v.when(row.sigmas > 0.0):
            peak, totals = row.maxima.highest(), [v.variable(v.constant(0.0, F64, LANES)) for _ in range(3)]
            for bucket in v.range(0, row.buckets):
                sums = [v.variable(v.zeros()) for _ in totals]
                for _, logits in row.vectors(bucket):
                    below = logits - peak.to(F32)
                    for own, term in zip(sums, (below.coerce(1.0), below, below * below), strict=True):
                        own.set(own.get() + term.where(logits > -math.inf, 0.0))
                for total, own in zip(totals, sums, strict=True):
                    total.set(total.get() + own.get().to(F64))
            count, first_moment, second_moment = (v.reduce(total.get(), Value.__add__) for total in totals)
            mean = first_moment / count
            deviation = v.sqrt((second_moment / count - mean * mean).at_least(0.0).to(F32)).to(F64)
            v.store(row.address + 8 * DrawRow._fields.index("lowest"), peak - row.sigmas * deviation)


def sum_weights(v: Simd, address: Value, first: Value, last: Value) -> None:
    """Fill in `DrawRow.sums` for the rows that have a temperature and no top-k. Tasks are as in `find_maxima`."""
    arguments = v.load_struct(address, DrawArguments)
    for task in v.range(first, last):
        row = _Row(v, arguments, task // ROW_PARTS)
        with v.when((row.temperature > 0.0) & row.at.top_k.equals(0)):
            peak = row.maxima.highest()
            for bucket in row.part(task % ROW_PARTS):
                row.sums[bucket] = row.sum(bucket, partial(row.weights, peak=peak))


def draw_tokens(v: Simd, address: Value, first: Value, last: Value) -> None:
    """A task is a row."""
    arguments = v.load_struct(address, DrawArguments)
    for index in v.range(first, last):
        row = _Row(v, arguments, index)
        peak, out = row.maxima.highest(), arguments.tokens + index * 8
        v.store(out, v.constant(NOT_NUMBERS).where(peak > 0.0, ALL_BANNED))
        with v.when((peak > -math.inf) & (peak < math.inf)):
            chosen, is_random = v.variable(0), row.temperature > 0.0
            with v.when(row.temperature.equals(0.0)):
                row.collect(row.maxima, peak.to(F32), lambda logits: logits, None)
            with v.when(is_random & (row.at.top_k > 0)):
                chosen.set(_draw_from_top_k(v, row, peak))
            with v.when(is_random & row.at.top_k.equals(0)):
                truncates, is_typical = (row.top_p < 1.0) | (row.min_p > 0.0), row.typical_p < 1.0
                with v.when(is_typical):
                    chosen.set(_draw_from_typical(v, row, peak))
                with v.when(truncates & (is_typical ^ 1)):
                    chosen.set(_draw_from_nucleus(v, row, peak))
                with v.when((truncates | is_typical) ^ 1):
                    chosen.set(_draw_from_all(v, row, peak))
            v.store(out, v.load_index(row.at.candidates, chosen.get()))


def _draw_from_all(v: Simd, row: _Row, peak: Value) -> Value:
    """Draw a bucket, and then a token within it. Like the other ways to draw, it returns an index of a candidate."""
    ceiling = v.variable(v.constant(math.inf, F32))

    def weight_of(logits: Value) -> Value:
        return (weights := row.weights(logits, peak)).where(weights <= ceiling.get(), 0.0)

    with v.when(row.xtc_threshold <= 0.5):
        floor = row.xtc_threshold * row.sums.total()
        ceiling.set(row.collect(row.sums, floor.to(F32), weight_of, None).least_from(floor).to(F32))
        for bucket in v.range(0, row.buckets):
            with v.when(row.sums[bucket] > ceiling.get().to(F64)):
                row.sums[bucket] = row.sum(bucket, weight_of)
    bucket, quantile = row.sums.draw(row.quantile)
    weights = row.collect(row.sums, v.constant(0.0, F32), weight_of, bucket)
    return weights.draw(quantile)[0]


def _draw_from_top_k(v: Simd, row: _Row, peak: Value) -> Value:
    """Draw among the top k tokens and any that tie with them. Top-p is a share of the k tokens' weight."""
    k = row.at.top_k.to(F64)
    highest = row.maxima.kth_highest(k)
    floor = v.variable(highest.where(highest > _LOWEST, _LOWEST).to(F32))  # at least k tokens reach it
    with v.when(row.at.top_k > row.buckets):
        floor.set(_top_k_floor(v, row.at.logits, row.vocabulary, (row.at.top_k + LANES - 1) // LANES))
    values = row.collect(row.maxima, floor.get(), lambda logits: logits, None)
    kth, inverse = values.kth_highest(k), (1.0 / row.temperature).at_most(1e30)
    kept, least, moment = (v.variable(v.constant(start, F64)) for start in (0.0, 1.0, 0.0))
    for index in v.range(0, values.count):
        logit, values[index] = values[index], v.constant(0.0, F64)
        with v.when((logit < kth) ^ 1):
            values[index] = weight = _exp((logit - peak) * inverse)
            kept.set(kept.get() + 1.0)
            least.set(least.get().at_most(weight))
            moment.set(moment.get() + weight * (logit - peak) * inverse)
    total, chosen = values.total(), v.variable(0)
    with v.when(row.typical_p < 1.0):
        centre = _exp(moment.get() / total)
        chosen.set(_draw_near(v, row, values, centre, values.nearness_within(centre, _typical_mass(row, total))))
    with v.when(row.typical_p >= 1.0):
        without_ties = total - (kept.get() - k).at_least(0.0) * least.get()
        chosen.set(_draw_truncated(v, row, values, without_ties, row.min_p, v.constant(1.0, F64)))
    return chosen.get()


def _draw_from_typical(v: Simd, row: _Row, peak: Value) -> Value:
    """Typical-p keeps the weights nearest to a centre: that of a token whose surprise is the entropy."""

    def moment_of(logits: Value) -> Value:
        exponents: Value = (logits - peak.to(F32)) * row.scale
        return row.weights(logits, peak) * exponents.at_least(_NEGLIGIBLE)

    total = row.sums.total()
    centre = _exp(row.total(moment_of) / (total * maths.LOG2_E))
    reach, count, nearness = v.variable(v.constant(0.25, F64)), v.variable(0), v.variable(centre)
    with v.loop() as break_if:
        weights = row.collect(row.sums, (centre * reach.get()).to(F32), partial(row.weights, peak=peak), None)
        count.set(weights.count)
        nearness.set(weights.nearness_within(centre, _typical_mass(row, total)))
        break_if((nearness.get() >= reach.get()) | reach.get().equals(0.0))
        # With more candidates the nearness can only rise, so one more round is enough once there is any.
        guess = (reach.get() * 0.0625).where(reach.get() > 1e-7, 0.0)
        reach.set(nearness.get().where(nearness.get() > guess, guess))
    return _draw_near(v, row, _Doubles(v, row.at.values, count.get()), centre, nearness.get())


def _typical_mass(row: _Row, total: Value) -> Value:
    mass: Value = total * row.typical_p
    return mass.at_least(1e-30)


def _draw_near(v: Simd, row: _Row, weights: _Doubles, centre: Value, nearness: Value) -> Value:
    weights.keep(lambda weight: _near(centre, weight, nearness.where(nearness > 0.0, 0.0)))
    highest = weights.highest()
    return _draw_truncated(v, row, weights, weights.total(), row.min_p * highest, highest)


def _draw_from_nucleus(v: Simd, row: _Row, peak: Value) -> Value:
    """Draw with top-p or min-p. A few tokens usually hold top-p's share, so the candidates' floor starts high."""
    total, min_p = row.sums.total(), row.min_p.to(F32)
    floor, count = v.variable(v.constant(1e-3, F32).where(row.top_p < 1.0, 0.0)), v.variable(0)
    with v.loop() as break_if:
        weights = row.collect(row.sums, floor.get().at_least(min_p), lambda logits: row.weights(logits, peak), None)
        count.set(weights.count)
        break_if((floor.get() <= min_p) | (weights.total() >= row.top_p * total))
        floor.set((floor.get() * 0.03125).where(floor.get() > 1e-7, 0.0))
    return _draw_truncated(v, row, _Doubles(v, row.at.values, count.get()), total, min_p.to(F64), v.constant(1.0, F64))


def _draw_truncated(v: Simd, row: _Row, weights: _Doubles, total: Value, min_p: Value, highest: Value) -> Value:
    """Apply top-p, min-p and XTC, and draw. `min_p` is a weight here, as is `highest`."""
    cutoff = v.variable(min_p)
    with v.when(row.top_p < 1.0):
        last = weights.last_within((row.top_p * total).at_least(highest))
        cutoff.set(last.where(last > min_p, min_p))
    weights.keep(lambda weight: weight >= cutoff.get())
    with v.when(row.xtc_threshold <= 0.5):
        ceiling = weights.least_from(row.xtc_threshold * weights.total())
        weights.keep(lambda weight: weight <= ceiling)
    return weights.draw(row.quantile)[0]


def _softmax_weights(v: Simd, logits: Value, peak: Value, scale: Value) -> Value:
    exponent = (logits - peak) * scale
    return v.exp2(exponent).where(exponent > _NEGLIGIBLE, 0.0)


def softmax_sums(v: Simd, row: Value, length: Value, peak_bits: Value, sums: Value) -> None:
    """Store each bucket's sum of e**(row - peak)."""
    peak, scale = peak_bits.to(I32).bitcast(F32), v.constant(maths.LOG2_E, F32)
    for bucket in v.range(0, (length + BUCKET - 1) // BUCKET):
        vectors = _bucket_vectors(v, row, length, bucket)
        v.store(sums + bucket * 4, _bucket_sum(v, vectors, lambda logits: _softmax_weights(v, logits, peak, scale)))


def apply_mask(v: Simd, row: Value, vectors: Value, mask: Value) -> None:
    """Set to -inf each logit whose bit is 0, in so many whole vectors. A broken logit stays, so that it is noticed."""
    bits = v.constant([1 << lane for lane in range(LANES)], I32)
    for index in v.range(0, vectors):
        place, allowed = row + index * (4 * LANES), v.load(mask + index * 2, I16).to(I32, signed=False)
        logits = v.load_f32(place)
        v.store(place, logits.coerce(-math.inf).where((bits & allowed).equals(0) & (logits < math.inf), logits))


def _top_k_floor(v: Simd, row: Value, length: Value, groups: Value) -> Value:
    """A logit that groups x LANES tokens reach, or else all allowed ones: the least maximum of that many subsets."""
    whole, lowest = length // LANES * LANES, v.variable(v.constant(math.inf, F32, LANES))
    for group in v.range(0, groups):
        highest = v.variable(v.constant(_LOWEST, F32, LANES))
        for index in v.range(0, (whole // LANES - group + groups - 1) // groups):
            highest.set(highest.get().at_least(v.load_f32(row + (index * groups + group) * (4 * LANES))))
        lowest.set(lowest.get().at_most(highest.get()))
    return v.reduce(lowest.get(), Value.at_most)


def top_k_candidates(v: Simd, row: Value, length: Value, groups: Value, out: Value) -> None:
    """Write a count to `out`, and then the tokens whose logits reach `_top_k_floor`."""
    floor, whole, count = _top_k_floor(v, row, length, groups), length // LANES * LANES, v.variable(0)

    def take(first: Value, last: Value) -> None:
        for token in v.range(first, last):
            v.store(out + 8 + count.get() * 8, token)
            count.set(count.get() + (v.load(row + token * 4, F32) >= floor).to(I64, signed=False))

    for first in v.range(0, whole, LANES):
        with v.when((v.load_f32(row + first * 4) >= floor).bitcast(I16).lane(0).differs(0)):
            take(first, first + LANES)
    take(whole, length)
    v.store(out, count.get())
