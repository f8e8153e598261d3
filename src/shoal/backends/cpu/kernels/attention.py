"""Attention over paged float16 keys and values.

A query meets the context in segments anchored at absolute positions, and keeps a running maximum, sum and output.
Prefill and decode run this same code: how many queries share a tile decides only what stays in registers.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.cpu.kernels.kv_cache import Cache, Heads, head_address
from shoal.backends.jit.code import F32, I32, Value
from shoal.backends.jit.simd import LANES, Simd, pieces

T = TypeVar("T")

_SEGMENT = 128  # positions; its keys and values stay in the level 1 cache for all of a task's queries
_SEGMENT_PAGES = _SEGMENT // PAGE
_TASK_QUERIES = 48
_NEGLIGIBLE = -64.0  # weights under 2**this become 0, which keeps subnormal numbers out of the sums
_FAR_BELOW = -1e30


def tokens_per_task(heads: Heads) -> int:
    return max(1, _TASK_QUERIES // heads.group)


class AttentionArguments(NamedTuple, Generic[T]):
    cache: T
    runs: T  # int32: the first row and the row count of consecutive tokens of one sequence, and its span's end
    run_count: T  # its address
    queries: T
    query_stride: T
    out: T
    out_stride: T


@dataclass(frozen=True)
class Mask:
    scale: float
    window: int | None
    causal: bool


def attention(v: Simd, address: Value, first: Value, last: Value, *, heads: Heads, sight: Mask) -> None:
    """A task is one key head for one run of tokens."""
    arguments = v.record(address, AttentionArguments)
    cache, runs = v.record(arguments.cache, Cache), v.load(arguments.run_count)
    for task in v.range(first, last):
        head, run = task // runs, task % runs
        _Task(v, heads, sight, cache, head, arguments.runs + run * 12).run(arguments)


class _Task:
    """Query number q of a task is head q % group of token q // group."""

    def __init__(self, v: Simd, heads: Heads, sight: Mask, cache: Cache[Value], head: Value, run: Value) -> None:
        row, tokens = v.index(run, 0), v.index(run, 1)
        self.v, self.heads, self.sight, self.cache, self.head, self.row = v, heads, sight, cache, head, row
        self.position, self.table = v.index(cache.places, 2 * row), v.index(cache.places, 2 * row + 1)
        self.count, self.end = tokens * heads.group, self.position + tokens if sight.causal else v.index(run, 2)
        most = tokens_per_task(heads) * heads.group
        self.queries, self.outputs = v.scratch(most * heads.size * 4), v.scratch(most * heads.size * 4)
        self.peaks, self.sums = v.scratch(most * 4), v.scratch(most * LANES * 4)
        self.scores = v.scratch(v.float_tile * _SEGMENT * 4)
        self.pages = v.scratch(2 * _SEGMENT_PAGES * 8)  # addresses: this segment's, then the next one's

    def run(self, arguments: AttentionArguments[Value]) -> None:
        v, size = self.v, self.heads.size
        for query in v.range(0, self.count):
            source = self._place(arguments.queries, arguments.query_stride, query)
            for start, lanes in pieces(size):
                x = v.load_f32(source + 4 * start, lanes) * (math.log2(math.e) * self.sight.scale)
                v.store(self.queries + query * (4 * size) + 4 * start, x)
                v.store(self.outputs + query * (4 * size) + 4 * start, v.zeros(lanes))
            v.store(self.peaks + query * 4, v.constant(_FAR_BELOW, F32))
            v.store(self.sums + query * (4 * LANES), v.zeros())
        # A segment that lies wholly before a query's window changes none of its bits, so it may be met or skipped.
        oldest = (self.position + 1 - self.sight.window).at_least(0) // _SEGMENT * _SEGMENT if self.sight.window else 0
        for segment in v.range(oldest, self.end, _SEGMENT):
            for index in v.range(0, 2 * _SEGMENT_PAGES):
                page = (segment // PAGE + index).at_most((self.end - 1) // PAGE)
                v.store(self.pages + index * 8, head_address(v, self.cache, self.heads, self.head, self.table + page))
            for query in v.range(0, self.count, v.float_tile):
                self._tile(segment, query, (self.count - query).at_most(v.float_tile))
        for query in v.range(0, self.count):
            total = v.reduce(v.load_f32(self.sums + query * (4 * LANES)), Value.__add__)
            out = self._place(arguments.out, arguments.out_stride, query)
            for start, lanes in pieces(size):
                v.store(out + 4 * start, v.load_f32(self.outputs + query * (4 * size) + 4 * start, lanes) / total)

    def _place(self, base: Value, stride: Value, query: Value) -> Value:
        group = self.heads.group
        return base + (self.row + query // group) * stride + (self.head * group + query % group) * (4 * self.heads.size)

    def _visible(self, segment: Value, query: Value) -> Value:
        """How many of the segment's positions a query may see."""
        end = self.position + query // self.heads.group + 1 if self.sight.causal else self.end
        return (end - segment).at_least(0).at_most(_SEGMENT)

    def _hide_oldest(self, segment: Value, query: Value, scores: Value, window: int) -> None:
        v, hidden = self.v, (self.position + query // self.heads.group + 1 - window - segment).at_most(_SEGMENT)
        for start in v.range(0, hidden, PAGE):
            place = scores + start * 4
            v.store(place, v.load_f32(place).where(v.lane_numbers() >= (hidden - start).to(I32), -math.inf))

    def _tile(self, segment: Value, first: Value, count: Value) -> None:
        v = self.v
        reach = self._visible(segment, first + count - 1)
        sizes = range(
            math.gcd(self.heads.group, v.float_tile), v.float_tile + 1, math.gcd(self.heads.group, v.float_tile)
        )
        with v.when(reach > 0):
            for queries in v.cases(count, sizes):
                self._score(first, queries, reach)
            for index in v.range(0, count):
                scores = self.scores + index * (4 * _SEGMENT)
                if self.sight.window:
                    self._hide_oldest(segment, first + index, scores, self.sight.window)
                self._weigh(first + index, scores, self._visible(segment, first + index))
            for queries in v.cases(count, sizes):
                self._blend(segment, first, queries, reach)

    def _abreast(self, queries: int) -> int:
        """How many vectors each query takes at once, so that few queries still fill the multipliers."""
        return min(4, 1 << (self.v.float_tile // queries).bit_length() - 1)

    def _score(self, first: Value, queries: int, reach: Value) -> None:
        v, size, abreast = self.v, self.heads.size, self._abreast(queries)
        for page in v.range(0, (reach + (PAGE - 1)) // PAGE, abreast):
            keys = [v.load(self.pages + (page + index) * 8) for index in range(abreast)]
            totals = [[v.variable(v.zeros()) for _ in keys] for _ in range(queries)]
            for pair in v.range(0, size, 2):
                for base in keys:
                    v.prefetch(base + pair * (2 * PAGE) + self.heads.key_bytes)  # the page's values
                for dimension in (pair, pair + 1):
                    columns = [v.load_f16(base + dimension * (2 * PAGE)) for base in keys]
                    for query, row in enumerate(totals):
                        x = v.load(self.queries + (first * size + dimension) * 4 + query * size * 4, F32)
                        for total, column in zip(row, columns, strict=True):
                            total.set(v.fma(column, x, total.get()))
            for query, row in enumerate(totals):
                for index, total in enumerate(row):
                    v.store(self.scores + page * (4 * PAGE) + 4 * (query * _SEGMENT + index * PAGE), total.get())

    def _weigh(self, query: Value, scores: Value, visible: Value) -> None:
        """Turn a query's scores into weights, and rescale what it has gathered so far to the new maximum."""
        v, size = self.v, self.heads.size
        with v.when(visible % PAGE > 0):
            last = scores + visible // PAGE * (4 * PAGE)
            v.store(last, v.load_f32(last).where(v.lane_numbers() < (visible % PAGE).to(I32), -math.inf))
        before = v.load(self.peaks + query * 4, F32)
        highest = v.variable(before.splat(LANES))
        for start in v.range(0, visible, PAGE):
            highest.set(highest.get().at_least(v.load_f32(scores + start * 4)))
        peak = v.reduce(highest.get(), Value.at_least)
        sums = self.sums + query * (4 * LANES)
        with v.when(peak > before):
            v.store(self.peaks + query * 4, peak)
            shrink = self._weight((before - peak).splat(1)).lane(0)
            v.store(sums, v.load_f32(sums) * shrink)
            for offset, lanes in pieces(size):
                place = self.outputs + query * (4 * size) + 4 * offset
                v.store(place, v.load_f32(place, lanes) * shrink)
        total = v.variable(v.load_f32(sums))
        for start in v.range(0, visible, PAGE):
            weights = self._weight(v.load_f32(scores + start * 4) - peak)
            v.store(scores + start * 4, weights)
            total.set(total.get() + weights)
        v.store(sums, total.get())

    def _weight(self, exponent: Value) -> Value:
        return exponent.like(0.0).where(exponent < _NEGLIGIBLE, self.v.exp2(exponent))

    def _blend(self, segment: Value, first: Value, queries: int, reach: Value) -> None:
        v, size, abreast = self.v, self.heads.size, self._abreast(queries)
        span = abreast * LANES
        for start in v.range(0, size // span * span, span):
            self._blend_dimensions(segment, first, queries, reach, start, span)
        if size % span:
            self._blend_dimensions(segment, first, queries, reach, v.constant(size // span * span), size % span)

    def _blend_dimensions(
        self, segment: Value, first: Value, queries: int, reach: Value, start: Value, span: int
    ) -> None:
        v, size = self.v, self.heads.size
        parts = list(pieces(span))
        outputs = [self.outputs + (first * size + start) * 4 + query * size * 4 for query in range(queries)]
        totals = [[v.variable(v.load_f32(out + 4 * offset, lanes)) for offset, lanes in parts] for out in outputs]

        def add(values: Value, position: Value, masked: bool) -> None:
            columns = [v.load_f16(values + 2 * offset, lanes) for offset, lanes in parts]
            for query, row in enumerate(totals):
                weight = v.load(self.scores + position * 4 + query * _SEGMENT * 4, F32)
                for total, column in zip(row, columns, strict=True):
                    new = v.fma(column, weight, total.get())
                    total.set(
                        new.where(position < self._visible(segment, first + query), total.get()) if masked else new
                    )

        def values_of(page: Value) -> Value:
            return v.load(self.pages + page * 8) + start * 2 + self.heads.key_bytes

        shared = self._visible(segment, first)  # by all of the tile's queries
        for base in v.range(0, shared, PAGE):
            values = values_of(base // PAGE)
            next_keys = v.load(self.pages + (base // PAGE + _SEGMENT_PAGES) * 8) + start * (2 * PAGE)
            for slot in v.range(0, (shared - base).at_most(PAGE)):
                for offset in range(0, 2 * span, 64):
                    v.prefetch(next_keys + slot * (2 * span) + offset)
                add(values + slot * (2 * size), base + slot, masked=False)
        if queries > 1 and self.sight.causal:
            for position in v.range(shared, reach):
                add(values_of(position // PAGE) + position % PAGE * (2 * size), position, masked=True)
        for out, row in zip(outputs, totals, strict=True):
            for (offset, _), total in zip(parts, row, strict=True):
                v.store(out + 4 * offset, total.get())
