"""Flash attention over paged keys and values.

A query goes through the context in *segments* of 128 positions, with an online softmax. The softmax starts afresh in
each *partition* of four segments, and the partitions' results are merged in order. Segments and partitions are
anchored at absolute positions. So the bits are the same whether one task takes all of a query's partitions, as in
prefill, or each partition is its own task, as in a long decode. The size of a *tile* of queries decides only what
stays in registers. Scores are base-2 logarithms.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import SEGMENT
from shoal.backends.cpu.kernels.attention_tasks import (
    PARTITION,
    WHOLE,
    QueryChunk,
    SplitQuery,
    max_task_queries,
    partial_slots,
    query_unit,
    softmax_state_bytes,
)
from shoal.backends.cpu.kernels.kv_cache import HeadShape, KvCache, head_address
from shoal.backends.jit.code import F32, I16, I32, Value
from shoal.backends.jit.simd import LANES, Simd, transpose, vector_slices
from shoal.models.maths import LOG2_E

T = TypeVar("T")

_MIN_EXPONENT = -64.0  # weights under 2**this become 0, which keeps subnormal numbers out of the sums
_INITIAL_MAXIMUM = -1e30
_SEGMENT_PAGES = SEGMENT // PAGE  # their keys and values stay in the cache for all of a task's queries
_MAX_VECTORS = 4  # the most vectors that one query accumulates at once
_CACHE_LINE = 64
_STREAMS = 4  # pages to prefetch side by side when attention waits on memory; a single stream is a fifth slower


@dataclass(frozen=True)
class Mask:
    """Which positions a query attends to, and the scale of its scores."""

    scale: float
    window: int | None
    causal: bool
    bias_columns: int = 0  # of a relative position bias


@dataclass(frozen=True)
class _ChunkMask:
    """A `Mask` for one task. The task's queries are numbered from 0."""

    v: Simd
    mask: Mask
    group: int
    chunk: QueryChunk[Value]
    head: Value
    span_start: Value
    biases: Value

    @property
    def is_ragged(self) -> bool:
        """Whether the queries' last positions differ."""
        return self.mask.causal or bool(self.mask.window)

    def first_segment(self) -> Value:
        """The first segment that any query sees. A segment before a query's window leaves its result unchanged."""
        window = self.mask.window
        return (self._position(0) + 1 - window).at_least(0) // SEGMENT * SEGMENT if window else self.v.constant(0)

    def end(self, query: Value) -> Value:
        """The position after the last that a query may see."""
        if self.mask.causal:
            return (self._position(query) + 1).at_least(self.chunk.end)
        window = self.mask.window
        return (self._position(query) + window).at_most(self.chunk.end) if window else self.chunk.end

    def visible(self, segment: Value, query: Value) -> Value:
        """How many of a segment's positions come before the query's `end`."""
        return (self.end(query) - segment).at_least(0).at_most(SEGMENT)

    def apply(self, segment: Value, query: Value, scores: Value) -> None:
        """Add any position bias to a query's scores, and mask the scores before its window."""
        v, offset = self.v, segment - self._position(query)
        if columns := self.mask.bias_columns:
            query_head = self.head * self.group + (self.chunk.first + query) % self.group
            biases = self.biases + (query_head * columns + columns // 2 + offset) * 4
            for start in v.range(0, self.visible(segment, query), PAGE):
                at = scores + start * 4
                v.store(at, v.load_f32(at) + v.load_f32(biases + start * 4) * LOG2_E)
        if self.mask.window:
            masked_count = (1 - self.mask.window - offset).at_most(SEGMENT)
            for start in v.range(0, masked_count, PAGE):
                at = scores + start * 4
                v.store(at, v.load_f32(at).where(v.lane_numbers() >= (masked_count - start).to(I32), -math.inf))

    def _position(self, query: Value | int) -> Value:
        return self.span_start + (self.chunk.first + query) // self.group


def _weight(v: Simd, exponent: Value) -> Value:
    return exponent.coerce(0.0).where(exponent < _MIN_EXPONENT, v.exp2(exponent))


class _SoftmaxState:
    """One query's online softmax in one partition: the highest score, each lane's sum of weights, and the output."""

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

        With a quantised cache, `value_scales(position)` gives the scales of a page's values, which are folded into the
        weights. Weights past `visible` may then be garbage, but they are never read.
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


class _MergedSoftmax:
    """The merge of a query's partitions. Its maximum and sum are at `totals`, and its output is built up at `out`."""

    BYTES = 8

    def __init__(self, v: Simd, heads: HeadShape, totals: Value, out: Value) -> None:
        self._v, self._size = v, heads.value_size
        self._maximum, self._sum, self._out = totals, totals + 4, out

    def start(self, sinks: Value, query_head: Value) -> None:
        """Start with no terms, or with the head's attention sink if `sinks` isn't 0."""
        v = self._v
        v.store(self._maximum, v.constant([_INITIAL_MAXIMUM, 0.0], F32))
        with v.when(sinks.differs(0)):
            v.store(self._maximum, (v.load(sinks + query_head * 4, F32) * LOG2_E).at_least(_INITIAL_MAXIMUM))
            v.store(self._sum, v.constant(1.0, F32))
        for start, lanes in v.slices(self._size):
            v.store(self._out + 4 * start, v.zeros(lanes))

    def add(self, state: _SoftmaxState) -> None:
        """Merge one partition. Merging one that the query doesn't see changes no bit."""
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


class _QueryTiles:
    """Takes a task's queries through one segment of keys and values, a tile of queries at a time.

    The queries are numbered from 0, and `states` is the address of their `_SoftmaxState`s.
    """

    def __init__(self, v: Simd, heads: HeadShape, mask: _ChunkMask, cache: KvCache[Value], states: Value) -> None:
        self.v, self.heads, self.mask, self.cache, self.states = v, heads, mask, cache, states
        self.table_start = v.load_index(cache.row_info, 2 * mask.chunk.row + 1)
        self.count, self.end = mask.chunk.queries, mask.end(mask.chunk.queries - 1)
        self.queries = v.scratch(max_task_queries(heads) * heads.size * 4)
        self.scores = v.scratch(v.float_tile * SEGMENT * 4)
        self.pages = v.scratch(2 * _SEGMENT_PAGES * 8)  # addresses: this segment's, then the next one's
        self.transposed = v.scratch(SEGMENT * _MAX_VECTORS * LANES * 2 if heads.latent_size else 0)

    def set_query(self, query: Value, source: Value, scale: float) -> None:
        v, size = self.v, self.heads.size
        for start, lanes in v.slices(size):
            v.store(self.queries + (query * size + start) * 4, v.load_f32(source + 4 * start, lanes) * scale)

    def state(self, query: Value) -> _SoftmaxState:
        return _SoftmaxState(self.v, self.heads, self.states + query * softmax_state_bytes(self.heads))

    def attend(self, segment: Value) -> None:
        v = self.v
        for index in v.range(0, 2 * _SEGMENT_PAGES):
            entry = self.table_start + (segment // PAGE + index).at_most((self.end - 1) // PAGE)
            v.store(self.pages + index * 8, head_address(v, self.cache, self.heads, self.mask.head, entry))
        for query in v.range(0, self.count, v.float_tile):
            self._tile(segment, query, (self.count - query).at_most(v.float_tile))

    def _tile(self, segment: Value, first: Value, count: Value) -> None:
        v = self.v
        positions = self.mask.visible(segment, first + count - 1)
        unit = math.gcd(query_unit(self.heads), v.float_tile)  # every tile's query count is a multiple of this
        sizes = range(unit, v.float_tile + 1, unit)
        with v.when(positions > 0):
            for queries in v.switch(count, sizes):
                self._score(first, queries, positions)
            for index in v.range(0, count):
                query, scores = first + index, self.scores + index * (4 * SEGMENT)
                self.mask.apply(segment, query, scores)
                value_scales = self._value_scales if self.heads.quantised else None
                self.state(query).exponentiate(scores, self.mask.visible(segment, query), value_scales)
            for queries in v.switch(count, sizes):
                self._accumulate_values(segment, first, queries, positions)

    def _value_scales(self, position: Value) -> Value:
        page = self.v.load(self.pages + position // PAGE * 8)
        return self.v.load_f32(page + self.heads.key_bytes + self.heads.code_bytes)

    def _prefetcher(
        self, page: Value, pages: int, offset: Value | int, size: int, step_bytes: int
    ) -> Callable[[], None]:
        """A function for a loop to call once a step. Over the loop it prefetches `size` bytes of each of `pages` pages.

        If a step reads more than a cache line, neighbouring loops cooperate: each prefetches its share of `_STREAMS`
        pages, so that memory is read in several streams.
        """
        v, lines = self.v, -(-step_bytes // _CACHE_LINE)
        count = _STREAMS if lines > 1 else pages
        first_page, start = page // count * count, page % count * (size // count) + offset
        streams = [v.variable(v.load(self.pages + (first_page + index) * 8) + start) for index in range(count)]

        def prefetch() -> None:
            addresses = [stream.get() for stream in streams]
            for _ in range(lines):
                v.prefetch(addresses[0])
                addresses = [*addresses[1:], addresses[0] + step_bytes // lines]
            for stream, address in zip(streams, addresses, strict=True):
                stream.set(address)

        return prefetch

    def _vectors_per_query(self, queries: int) -> int:
        """How many vectors each query accumulates at once, so that a few queries still keep the FMA units busy."""
        return min(_MAX_VECTORS, 1 << (self.v.float_tile // queries).bit_length() - 1)

    def _score(self, first: Value, queries: int, positions: Value) -> None:
        """scores = Q x K for a tile of queries, over the segment's first `positions`."""
        v, heads, size, unroll = self.v, self.heads, self.heads.size, self._vectors_per_query(queries)
        dimension_bytes = heads.item_bytes * PAGE
        step_dimensions = 1 if size % 2 else 2
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE, unroll):
            keys = [v.load(self.pages + (page + index) * 8) for index in range(unroll)]
            totals = [[v.variable(v.zeros()) for _ in keys] for _ in range(queries)]
            if heads.quantised:  # prefetch the scales of these pages' values, and of the next segment's keys
                for index, base in enumerate(keys):
                    v.prefetch(base + heads.key_bytes + heads.code_bytes)
                    v.prefetch(v.load(self.pages + (page + index + _SEGMENT_PAGES) * 8) + heads.code_bytes)
            step_bytes = unroll * step_dimensions * dimension_bytes
            prefetch_values = self._prefetcher(page, unroll, heads.key_bytes, heads.code_bytes, step_bytes)
            for pair in v.range(0, size, step_dimensions):
                if not heads.latent_size:
                    prefetch_values()
                for dimension in (pair, pair + 1)[:step_dimensions]:
                    columns = [heads.load(v, base + dimension * dimension_bytes) for base in keys]
                    for query, row in enumerate(totals):
                        x = v.load(self.queries + (first * size + dimension) * 4 + query * size * 4, F32)
                        for total, column in zip(row, columns, strict=True):
                            total.set(v.fma(column, x, total.get()))
            for query, row in enumerate(totals):
                for index, total in enumerate(row):
                    score = total.get() * v.load_f32(keys[index] + heads.code_bytes) if heads.quantised else total.get()
                    v.store(self.scores + page * (4 * PAGE) + 4 * (query * SEGMENT + index * PAGE), score)

    def _accumulate_values(self, segment: Value, first: Value, queries: int, positions: Value) -> None:
        """outputs += weights x V for a tile of queries."""
        v, size, unroll = self.v, self.heads.value_size, self._vectors_per_query(queries)
        dimensions = unroll * LANES
        for start in v.range(0, size // dimensions * dimensions, dimensions):
            self._accumulate_dimensions(segment, first, queries, positions, start, dimensions)
        if size % dimensions:
            self._accumulate_dimensions(
                segment, first, queries, positions, v.constant(size // dimensions * dimensions), size % dimensions
            )

    def _accumulate_dimensions(
        self, segment: Value, first: Value, queries: int, positions: Value, start: Value, dimensions: int
    ) -> None:
        v, size, item = self.v, self.heads.value_size, self.heads.item_bytes
        slices = list(vector_slices(dimensions))
        value_bytes = self._transpose_keys(positions, start, dimensions) if self.heads.latent_size else item * size
        outputs = [
            self.state(first).output + start * 4 + query * softmax_state_bytes(self.heads) for query in range(queries)
        ]
        totals = [[v.variable(v.load_f32(out + 4 * offset, lanes)) for offset, lanes in slices] for out in outputs]

        def add(values: Value, position: Value, masked: bool) -> None:
            columns = [self.heads.load(v, values + item * offset, lanes) for offset, lanes in slices]
            for query, row in enumerate(totals):
                weight = v.load(self.scores + position * 4 + query * SEGMENT * 4, F32)
                for total, column in zip(row, columns, strict=True):
                    new = v.fma(column, weight, total.get())
                    total.set(
                        new.where(position < self.mask.visible(segment, first + query), total.get()) if masked else new
                    )

        def values_of(page: Value) -> Value:
            if self.heads.latent_size:
                return self.transposed + page * (PAGE * value_bytes)
            return v.load(self.pages + page * 8) + start * item + self.heads.key_bytes

        unmasked = self.mask.visible(segment, first)  # positions that all of the tile's queries see
        for base in v.range(0, unmasked, PAGE):
            values = values_of(base // PAGE)
            next_page, step_bytes = base // PAGE + _SEGMENT_PAGES, item * dimensions
            prefetch_keys = self._prefetcher(next_page, 1, start * (item * PAGE), PAGE * step_bytes, step_bytes)
            for slot in v.range(0, (unmasked - base).at_most(PAGE)):
                prefetch_keys()
                add(values + slot * value_bytes, base + slot, masked=False)
        if queries > 1 and self.mask.is_ragged:
            for position in v.range(unmasked, positions):
                add(values_of(position // PAGE) + position % PAGE * value_bytes, position, masked=True)
        for out, row in zip(outputs, totals, strict=True):
            for (offset, _), total in zip(slices, row, strict=True):
                v.store(out + 4 * offset, total.get())

    def _transpose_keys(self, positions: Value, start: Value, dimensions: int) -> int:
        """Copy some latent dimensions of the segment's keys to `transposed`, laid out as values. Returns the stride."""
        v, stride = self.v, 2 * LANES * -(-dimensions // LANES)
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE):
            keys = v.load(self.pages + page * 8) + (start + (self.heads.size - self.heads.value_size)) * (2 * PAGE)
            for first, lanes in v.slices(dimensions):
                rows = [v.load(keys + (first + min(row, lanes - 1)) * (2 * PAGE), I16, PAGE) for row in range(LANES)]
                for slot, column in enumerate(transpose(rows)):
                    v.store(self.transposed + (page * PAGE + slot) * stride + 2 * first, column)
        return stride


class AttentionArguments(NamedTuple, Generic[T]):
    table: T  # of `QueryChunk`s for `attention`, and of `SplitQuery`s for `merge_partitions`
    entries: T  # the address of their count
    cache: T  # a `KvCache`
    sinks: T  # float32 for each query head, or 0
    biases: T  # float32, as `Heads.position_bias`
    queries: T
    query_stride: T
    out: T
    out_stride: T
    partials: T  # `_SoftmaxState`s, as [KV head][slot]


def attention(v: Simd, address: Value, first: Value, last: Value, *, heads: HeadShape, mask: Mask) -> None:
    """A task is one KV head for one chunk of a span's queries, over their whole context or one partition of it."""
    arguments = v.load_struct(address, AttentionArguments)
    chunks, fields = v.load(arguments.entries), len(QueryChunk._fields)
    for task in v.range(first, last):
        chunk = QueryChunk(*(v.load_index(arguments.table, task % chunks * fields + at) for at in range(fields)))
        _attend(v, heads, mask, arguments, task // chunks, chunk)


def merge_partitions(v: Simd, address: Value, first: Value, last: Value, *, heads: HeadShape) -> None:
    """A task is one KV head for one query whose partitions were separate tasks."""
    arguments = v.load_struct(address, AttentionArguments)
    queries, fields, totals = v.load(arguments.entries), len(SplitQuery._fields), v.scratch(_MergedSoftmax.BYTES)
    for task in v.range(first, last):
        split = SplitQuery(*(v.load_index(arguments.table, task % queries * fields + at) for at in range(fields)))
        head = task // queries
        row, query_head = _locate(heads, head, split.row, split.query)
        merged = _merged(v, heads, arguments, totals, row, query_head)
        merged.start(arguments.sinks, query_head)
        for index in v.range(0, (split.stop - split.start + split.step - 1) // split.step):
            merged.add(_SoftmaxState(v, heads, _partial(heads, arguments, head, split.start + index * split.step)))
        merged.finish()


def _attend(
    v: Simd, heads: HeadShape, mask: Mask, arguments: AttentionArguments[Value], head: Value, chunk: QueryChunk[Value]
) -> None:
    cache, most, is_whole = v.load_struct(arguments.cache, KvCache), max_task_queries(heads), chunk.slot.equals(WHOLE)
    span_start = v.load_index(cache.row_info, 2 * chunk.row)
    chunk_mask = _ChunkMask(v, mask, heads.group, chunk, head, span_start, arguments.biases)
    states = v.scratch(most * softmax_state_bytes(heads)).where(is_whole, _partial(heads, arguments, head, chunk.slot))
    tiles, totals = _QueryTiles(v, heads, chunk_mask, cache, states), v.scratch(most * _MergedSoftmax.BYTES)

    def merged(query: Value) -> _MergedSoftmax:
        place = _locate(heads, head, chunk.row, chunk.first + query)
        return _merged(v, heads, arguments, totals + query * _MergedSoftmax.BYTES, *place)

    for query in v.range(0, chunk.queries):
        row, query_head = _locate(heads, head, chunk.row, chunk.first + query)
        source = arguments.queries + row * arguments.query_stride + query_head * (4 * heads.size)
        tiles.set_query(query, source, LOG2_E * mask.scale)
        with v.when(is_whole):
            merged(query).start(arguments.sinks, query_head)
    first_segment = chunk_mask.first_segment()
    start = (first_segment // PARTITION * PARTITION).where(is_whole, chunk.partition)
    for partition in v.range(start, tiles.end.where(is_whole, chunk.partition + 1), PARTITION):
        for query in v.range(0, chunk.queries):
            tiles.state(query).clear()
        for segment in v.range(partition.at_least(first_segment), tiles.end.at_most(partition + PARTITION), SEGMENT):
            tiles.attend(segment)
        for query in v.range(0, chunk.queries.where(is_whole, 0)):
            merged(query).add(tiles.state(query))
    for query in v.range(0, chunk.queries.where(is_whole, 0)):
        merged(query).finish()


def _locate(heads: HeadShape, head: Value, first_row: Value, query: Value) -> tuple[Value, Value]:
    """The row and the query head of a span's `query`th query for the KV head `head`."""
    return first_row + query // heads.group, head * heads.group + query % heads.group


def _merged(
    v: Simd, heads: HeadShape, arguments: AttentionArguments[Value], totals: Value, row: Value, query_head: Value
) -> _MergedSoftmax:
    out = arguments.out + row * arguments.out_stride + query_head * (4 * heads.value_size)
    return _MergedSoftmax(v, heads, totals, out)


def _partial(heads: HeadShape, arguments: AttentionArguments[Value], head: Value, slot: Value) -> Value:
    return arguments.partials + (head * partial_slots(heads) + slot) * softmax_state_bytes(heads)
