"""The kernels that draw a token from each of several rows of logits.

`find_maxima` and `sum_weights` read whole rows, in parts that threads can share, and leave one number for each bucket
of tokens. From those `draw_tokens` knows which few buckets to read again.
"""

import math
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.jit.code import F32, F64, I16, I32, I64, Value
from shoal.backends.jit.simd import LANES, Simd
from shoal.backends.sampling import doubles
from shoal.backends.sampling.doubles import Doubles
from shoal.backends.sampling.softmax import BUCKET, softmax_weights
from shoal.backends.sampling.top_k import LOWEST, top_k_floor
from shoal.models import maths

T = TypeVar("T")

ROW_PARTS = 64
NOT_NUMBERS, ALL_BANNED = -1, -2  # in place of a token


class DrawArguments(NamedTuple, Generic[T]):
    rows: T  # a `DrawRow` for each
    vocabulary: T
    tokens: T  # the results, as int64


class DrawRow(NamedTuple, Generic[T]):
    logits: T
    # Working memory. The float64 arrays have room for a vector more.
    maxima: T  # float64: each bucket's highest logit, or infinity if it has a NaN
    sums: T  # float64: each bucket's weight
    values: T  # float64: each candidate's logit or weight
    candidates: T  # int32: their tokens, in order
    top_k: T
    # The rest are float64.
    temperature: T  # 0 picks the likeliest
    top_p: T
    min_p: T
    quantile: T


class _Row:
    def __init__(self, v: Simd, arguments: DrawArguments[Value], index: Value) -> None:
        self._v, self.vocabulary = v, arguments.vocabulary
        self.at = at = v.load_struct(arguments.rows + index * (8 * len(DrawRow._fields)), DrawRow)
        self.temperature, self.top_p, self.min_p, self.quantile = (bits.bitcast(F64) for bits in at[-4:])
        self.buckets = (arguments.vocabulary + BUCKET - 1) // BUCKET
        self.maxima, self.sums = Doubles(v, at.maxima, self.buckets), Doubles(v, at.sums, self.buckets)
        self._scale = (maths.LOG2_E / self.temperature).at_most(1e30).to(F32)

    def part(self, part: Value) -> Iterator[Value]:
        return self._v.range(self.buckets * part // ROW_PARTS, self.buckets * (part + 1) // ROW_PARTS)

    def vectors(self, bucket: Value) -> Iterator[tuple[Value, Value]]:
        """The first token and the logits of each vector in a bucket. Past the row's end they are -inf."""
        v, first = self._v, bucket * BUCKET
        source = v.variable(self.at.logits + first * 4)
        with v.when(first + BUCKET > self.vocabulary):
            padded = v.scratch(4 * BUCKET)
            for index in v.range(0, BUCKET):
                logit = v.load(self.at.logits + (first + index).at_most(self.vocabulary - 1) * 4, F32)
                v.store(padded + index * 4, logit.where(first + index < self.vocabulary, -math.inf))
            source.set(padded)
        for index in v.range(0, BUCKET, LANES):
            yield first + index, v.load_f32(source.get() + index * 4)

    def weights(self, logits: Value, peak: Value) -> Value:
        return softmax_weights(self._v, logits, peak.to(F32), self._scale)

    def collect(self, bounds: Doubles, floor: Value, value_of: Callable[[Value], Value], only: Value | None) -> Doubles:
        """Make candidates of the tokens whose float32 values reach a floor. `bounds` limits each bucket's values."""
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
        return Doubles(v, self.at.values, count.get())


def find_maxima(v: Simd, address: Value, first: Value, last: Value) -> None:
    """A task is one of a row's `ROW_PARTS`."""
    arguments = v.load_struct(address, DrawArguments)
    for task in v.range(first, last):
        row = _Row(v, arguments, task // ROW_PARTS)
        for bucket in row.part(task % ROW_PARTS):
            highest = v.variable(v.constant(-math.inf, F32, LANES))
            for _, logits in row.vectors(bucket):
                highest.set(highest.get().at_least(logits.where(logits.equals(logits), math.inf)))
            row.maxima[bucket] = v.reduce(highest.get(), Value.at_least).to(F64)


def sum_weights(v: Simd, address: Value, first: Value, last: Value) -> None:
    """Tasks are those of `find_maxima`. Only rows with a temperature and no top-k need it."""
    arguments = v.load_struct(address, DrawArguments)
    for task in v.range(first, last):
        row = _Row(v, arguments, task // ROW_PARTS)
        with v.when((row.temperature > 0.0) & row.at.top_k.equals(0)):
            peak = row.maxima.highest()
            for bucket in row.part(task % ROW_PARTS):
                total = v.variable(v.zeros())
                for _, logits in row.vectors(bucket):
                    total.set(total.get() + row.weights(logits, peak))
                row.sums[bucket] = v.reduce(total.get(), Value.__add__).to(F64)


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
                truncates = (row.top_p < 1.0) | (row.min_p > 0.0)
                with v.when(truncates):
                    chosen.set(_draw_from_nucleus(v, row, peak))
                with v.when(truncates ^ 1):
                    chosen.set(_draw_from_all(v, row, peak))
            v.store(out, v.load_index(row.at.candidates, chosen.get()))


def _draw_from_all(v: Simd, row: _Row, peak: Value) -> Value:
    """A bucket, and then a token within it. This and the other ways to draw give an index of the row's candidates."""
    bucket, quantile = row.sums.draw(row.quantile)
    weights = row.collect(row.sums, v.constant(0.0, F32), lambda logits: row.weights(logits, peak), bucket)
    return weights.draw(quantile)[0]


def _draw_from_top_k(v: Simd, row: _Row, peak: Value) -> Value:
    """Top-p is then a share of the k tokens' weight. A token that ties with a survivor survives."""
    k = row.at.top_k.to(F64)
    highest = row.maxima.kth_highest(k)
    floor = v.variable(highest.where(highest > LOWEST, LOWEST).to(F32))  # at least k tokens reach it
    with v.when(row.at.top_k > row.buckets):
        floor.set(top_k_floor(v, row.at.logits, row.vocabulary, (row.at.top_k + LANES - 1) // LANES))
    values = row.collect(row.maxima, floor.get(), lambda logits: logits, None)
    kth, inverse = values.kth_highest(k), (1.0 / row.temperature).at_most(1e30)
    kept, least = v.variable(v.constant(0.0, F64)), v.variable(v.constant(1.0, F64))
    for index in v.range(0, values.count):
        logit, values[index] = values[index], v.constant(0.0, F64)
        with v.when((logit < kth) ^ 1):
            values[index] = weight = doubles.exp((logit - peak) * inverse)
            kept.set(kept.get() + 1.0)
            least.set(least.get().at_most(weight))
    total = values.total() - (kept.get() - k).at_least(0.0) * least.get()
    return _draw_truncated(v, row, values, total, row.min_p)


def _draw_from_nucleus(v: Simd, row: _Row, peak: Value) -> Value:
    """Most rows have top-p's share in a few tokens, so the floor for candidates starts high."""
    total, min_p = row.sums.total(), row.min_p.to(F32)
    floor, count = v.variable(v.constant(1e-3, F32).where(row.top_p < 1.0, 0.0)), v.variable(0)
    with v.loop() as break_if:
        weights = row.collect(row.sums, floor.get().at_least(min_p), lambda logits: row.weights(logits, peak), None)
        count.set(weights.count)
        break_if((floor.get() <= min_p) | (weights.total() >= row.top_p * total))
        floor.set((floor.get() * 0.03125).where(floor.get() > 1e-7, 0.0))
    return _draw_truncated(v, row, Doubles(v, row.at.values, count.get()), total, min_p.to(F64))


def _draw_truncated(v: Simd, row: _Row, weights: Doubles, total: Value, min_p: Value) -> Value:
    cutoff = v.variable(min_p)
    with v.when(row.top_p < 1.0):
        last = weights.last_within((row.top_p * total).at_least(1.0))  # the likeliest token weighs 1
        cutoff.set(last.where(last > min_p, min_p))
    for index in v.range(0, weights.count):
        weights[index] = weights[index].where(weights[index] >= cutoff.get(), 0.0)
    return weights.draw(row.quantile)[0]
