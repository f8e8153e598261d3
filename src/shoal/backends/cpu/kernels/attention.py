"""Flash attention over paged keys and values.

A query goes through the context in segments anchored at absolute positions, with an online softmax: a running maximum,
sum and output. Prefill and decode run this same code. The number of queries in a tile decides only what stays in
registers.
"""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import SEGMENT
from shoal.backends.cpu.kernels.kv_cache import HeadShape, KvCache, head_address
from shoal.backends.jit.code import F32, I16, I32, Value
from shoal.backends.jit.simd import LANES, Simd, transpose, vector_slices

T = TypeVar("T")

_SEGMENT_PAGES = SEGMENT // PAGE  # their keys and values stay in the cache for all of a task's queries
_TILE_MULTIPLE = 12  # of every lowering's `float_tile`
_MOST_VECTORS = 4  # that a query takes at once
_TASK_QUERIES = 48
_TASK_BYTES = 128 << 10  # of a task's queries and outputs, which lie on a stack that may have only 512 KB
_MIN_EXPONENT = -64.0  # weights under 2**this become 0, which keeps subnormal numbers out of the sums
_INITIAL_MAXIMUM = -1e30


def most_queries(heads: HeadShape) -> int:
    """In one task."""
    tiles = _TASK_BYTES // (4 * (heads.size + heads.value_size) * _TILE_MULTIPLE)
    return min(_TASK_QUERIES, max(1, tiles) * _TILE_MULTIPLE)


def query_unit(heads: HeadShape) -> int:
    """A task's queries are a multiple of this. Small units take longer to compile, and let threads share a KV head."""
    return math.gcd(heads.group, 2 if heads.kv_heads <= 2 else _TILE_MULTIPLE)


class QueryChunk(NamedTuple, Generic[T]):
    """Consecutive queries of a span, as int32. For each KV head, query q is head q % group of token q // group."""

    row: T  # the span's first
    first: T
    queries: T
    end: T  # in an encoder, the span's end position; in a decoder, that of a picture that the queries see whole, or 0


class AttentionArguments(NamedTuple, Generic[T]):
    cache: T
    chunks: T  # `QueryChunk`s
    chunk_count: T  # the address of the count
    sinks: T  # float32 for each query head, or 0
    biases: T  # float32, as `Heads.position_bias`
    queries: T
    query_stride: T
    out: T
    out_stride: T


@dataclass(frozen=True)
class Mask:
    """Which positions a query attends to, and the scale of its scores."""

    scale: float
    window: int | None
    causal: bool
    bias_columns: int = 0  # of a relative position bias


def attention(v: Simd, address: Value, first: Value, last: Value, *, heads: HeadShape, mask: Mask) -> None:
    """A task is one KV head for one chunk of a span's queries."""
    arguments = v.load_struct(address, AttentionArguments)
    cache, chunks = v.load_struct(arguments.cache, KvCache), v.load(arguments.chunk_count)
    fields = len(QueryChunk._fields)
    for task in v.range(first, last):
        chunk = QueryChunk(*(v.load_index(arguments.chunks, task % chunks * fields + at) for at in range(fields)))
        _AttentionTask(v, heads, mask, cache, task // chunks, chunk).emit(arguments)


class _AttentionTask:
    """Emits one task. It numbers its queries from 0."""

    def __init__(
        self, v: Simd, heads: HeadShape, mask: Mask, cache: KvCache[Value], head: Value, chunk: QueryChunk[Value]
    ) -> None:
        self.v, self.heads, self.mask, self.cache, self.head, self.chunk = v, heads, mask, cache, head, chunk
        self.span_start = v.load_index(cache.row_info, 2 * chunk.row)
        self.table_start = v.load_index(cache.row_info, 2 * chunk.row + 1)
        self.count, self.end = chunk.queries, self._visible_end(chunk.queries - 1)
        most = most_queries(heads)
        self.queries, self.outputs = v.scratch(most * heads.size * 4), v.scratch(most * heads.value_size * 4)
        self.maxima, self.sums = v.scratch(most * 4), v.scratch(most * LANES * 4)
        self.scores = v.scratch(v.float_tile * SEGMENT * 4)
        self.pages = v.scratch(2 * _SEGMENT_PAGES * 8)  # addresses: this segment's, then the next one's
        self.transposed = v.scratch(SEGMENT * _MOST_VECTORS * LANES * 2 if heads.latent_size else 0)

    def emit(self, arguments: AttentionArguments[Value]) -> None:
        v, size, self.biases = self.v, self.heads.value_size, arguments.biases
        for query in v.range(0, self.count):
            self._start(arguments, query)
        # A segment wholly before a query's window leaves its result unchanged, so it may be processed or skipped.
        window = self.mask.window
        first_segment = (self._position(0) + 1 - window).at_least(0) // SEGMENT * SEGMENT if window else 0
        for segment in v.range(first_segment, self.end, SEGMENT):
            for index in v.range(0, 2 * _SEGMENT_PAGES):
                page = (segment // PAGE + index).at_most((self.end - 1) // PAGE)
                v.store(
                    self.pages + index * 8, head_address(v, self.cache, self.heads, self.head, self.table_start + page)
                )
            for query in v.range(0, self.count, v.float_tile):
                self._tile(segment, query, (self.count - query).at_most(v.float_tile))
        for query in v.range(0, self.count):
            total = v.reduce(v.load_f32(self.sums + query * (4 * LANES)), Value.__add__)
            out = self._query_address(arguments.out, arguments.out_stride, query, size)
            for start, lanes in vector_slices(size):
                v.store(out + 4 * start, v.load_f32(self.outputs + query * (4 * size) + 4 * start, lanes) / total)

    def _start(self, arguments: AttentionArguments[Value], query: Value) -> None:
        """Scale a query, and start its softmax: empty, or with the sink as its only term."""
        v, size, value_size = self.v, self.heads.size, self.heads.value_size
        source = self._query_address(arguments.queries, arguments.query_stride, query, size)
        for start, lanes in vector_slices(size):
            x = v.load_f32(source + 4 * start, lanes) * (math.log2(math.e) * self.mask.scale)
            v.store(self.queries + query * (4 * size) + 4 * start, x)
        for start, lanes in vector_slices(value_size):
            v.store(self.outputs + query * (4 * value_size) + 4 * start, v.zeros(lanes))
        v.store(self.maxima + query * 4, v.constant(_INITIAL_MAXIMUM, F32))
        v.store(self.sums + query * (4 * LANES), v.zeros())
        with v.when(arguments.sinks.differs(0)):
            sink = v.load(arguments.sinks + self._query_head(query) * 4, F32) * math.log2(math.e)
            v.store(self.maxima + query * 4, sink.at_least(_INITIAL_MAXIMUM))
            v.store(self.sums + query * (4 * LANES), v.constant([1.0] + [0.0] * (LANES - 1), F32))

    def _token(self, query: Value | int) -> Value:
        """Within the span."""
        return (self.chunk.first + query) // self.heads.group

    def _position(self, query: Value | int) -> Value:
        return self.span_start + self._token(query)

    def _query_head(self, query: Value) -> Value:
        return self.head * self.heads.group + (self.chunk.first + query) % self.heads.group

    def _query_address(self, base: Value, stride: Value, query: Value, size: int) -> Value:
        return base + (self.chunk.row + self._token(query)) * stride + self._query_head(query) * (4 * size)

    def _visible_end(self, query: Value) -> Value:
        """The position after the last that a query may see."""
        if self.mask.causal:
            return (self._position(query) + 1).at_least(self.chunk.end)
        window = self.mask.window
        return (self._position(query) + window).at_most(self.chunk.end) if window else self.chunk.end

    def _visible(self, segment: Value, query: Value) -> Value:
        """How many of the segment's positions a query may see."""
        return (self._visible_end(query) - segment).at_least(0).at_most(SEGMENT)

    def _add_bias(self, segment: Value, query: Value, scores: Value) -> None:
        v, columns = self.v, self.mask.bias_columns
        biases = self.biases + (self._query_head(query) * columns + columns // 2 + segment - self._position(query)) * 4
        for start in v.range(0, self._visible(segment, query), PAGE):
            at = scores + start * 4
            v.store(at, v.load_f32(at) + v.load_f32(biases + start * 4) * math.log2(math.e))

    def _mask_before_window(self, segment: Value, query: Value, scores: Value, window: int) -> None:
        v, masked_count = self.v, (self._position(query) + 1 - window - segment).at_most(SEGMENT)
        for start in v.range(0, masked_count, PAGE):
            at = scores + start * 4
            v.store(at, v.load_f32(at).where(v.lane_numbers() >= (masked_count - start).to(I32), -math.inf))

    def _tile(self, segment: Value, first: Value, count: Value) -> None:
        v = self.v
        positions = self._visible(segment, first + count - 1)
        unit = math.gcd(query_unit(self.heads), v.float_tile)  # every tile's query count is a multiple of this
        sizes = range(unit, v.float_tile + 1, unit)
        with v.when(positions > 0):
            for queries in v.switch(count, sizes):
                self._score(first, queries, positions)
            for index in v.range(0, count):
                scores = self.scores + index * (4 * SEGMENT)
                if self.mask.bias_columns:
                    self._add_bias(segment, first + index, scores)
                if self.mask.window:
                    self._mask_before_window(segment, first + index, scores, self.mask.window)
                self._online_softmax(first + index, scores, self._visible(segment, first + index))
            for queries in v.switch(count, sizes):
                self._accumulate_values(segment, first, queries, positions)

    def _vectors_per_query(self, queries: int) -> int:
        """How many vectors each query takes at once, so that a few queries still keep the FMA units busy."""
        return min(_MOST_VECTORS, 1 << (self.v.float_tile // queries).bit_length() - 1)

    def _score(self, first: Value, queries: int, positions: Value) -> None:
        """scores = Q x K for a tile of queries, over the segment's first `positions`."""
        v, heads, size, unroll = self.v, self.heads, self.heads.size, self._vectors_per_query(queries)
        dimension_bytes = heads.item_bytes * PAGE
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE, unroll):
            keys = [v.load(self.pages + (page + index) * 8) for index in range(unroll)]
            totals = [[v.variable(v.zeros()) for _ in keys] for _ in range(queries)]
            for base in keys if heads.quantised else []:
                v.prefetch(base + heads.key_bytes + heads.code_bytes)  # the values' scales
            for pair in v.range(0, size, 2 - size % 2):
                for base in [] if self.heads.latent_size else keys:
                    v.prefetch(base + pair * dimension_bytes + heads.key_bytes)  # the page's values
                for dimension in (pair, pair + 1)[: 2 - size % 2]:
                    columns = [heads.load(v, base + dimension * dimension_bytes) for base in keys]
                    for query, row in enumerate(totals):
                        x = v.load(self.queries + (first * size + dimension) * 4 + query * size * 4, F32)
                        for total, column in zip(row, columns, strict=True):
                            total.set(v.fma(column, x, total.get()))
            for query, row in enumerate(totals):
                for index, total in enumerate(row):
                    score = total.get() * v.load_f32(keys[index] + heads.code_bytes) if heads.quantised else total.get()
                    v.store(self.scores + page * (4 * PAGE) + 4 * (query * SEGMENT + index * PAGE), score)

    def _online_softmax(self, query: Value, scores: Value, visible: Value) -> None:
        """Exponentiate a query's scores, and rescale its running sum and output to the new maximum."""
        v, size = self.v, self.heads.value_size
        with v.when(visible % PAGE > 0):
            last = scores + visible // PAGE * (4 * PAGE)
            v.store(last, v.load_f32(last).where(v.lane_numbers() < (visible % PAGE).to(I32), -math.inf))
        old_maximum = v.load(self.maxima + query * 4, F32)
        highest = v.variable(old_maximum.splat(LANES))
        for start in v.range(0, visible, PAGE):
            highest.set(highest.get().at_least(v.load_f32(scores + start * 4)))
        maximum = v.reduce(highest.get(), Value.at_least)
        sums = self.sums + query * (4 * LANES)
        with v.when(maximum > old_maximum):
            v.store(self.maxima + query * 4, maximum)
            rescale = self._weight((old_maximum - maximum).splat(1)).lane(0)
            v.store(sums, v.load_f32(sums) * rescale)
            for offset, lanes in vector_slices(size):
                at = self.outputs + query * (4 * size) + 4 * offset
                v.store(at, v.load_f32(at, lanes) * rescale)
        total = v.variable(v.load_f32(sums))
        for start in v.range(0, visible, PAGE):
            weights = self._weight(v.load_f32(scores + start * 4) - maximum)
            total.set(total.get() + weights)
            if self.heads.quantised:  # a stale scale past the last position is never read
                weights *= v.load_f32(
                    v.load(self.pages + start // PAGE * 8) + self.heads.key_bytes + self.heads.code_bytes
                )
            v.store(scores + start * 4, weights)
        v.store(sums, total.get())

    def _weight(self, exponent: Value) -> Value:
        return exponent.coerce(0.0).where(exponent < _MIN_EXPONENT, self.v.exp2(exponent))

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
        outputs = [self.outputs + (first * size + start) * 4 + query * size * 4 for query in range(queries)]
        totals = [[v.variable(v.load_f32(out + 4 * offset, lanes)) for offset, lanes in slices] for out in outputs]

        def add(values: Value, position: Value, masked: bool) -> None:
            columns = [self.heads.load(v, values + item * offset, lanes) for offset, lanes in slices]
            for query, row in enumerate(totals):
                weight = v.load(self.scores + position * 4 + query * SEGMENT * 4, F32)
                for total, column in zip(row, columns, strict=True):
                    new = v.fma(column, weight, total.get())
                    total.set(
                        new.where(position < self._visible(segment, first + query), total.get()) if masked else new
                    )

        def values_of(page: Value) -> Value:
            if self.heads.latent_size:
                return self.transposed + page * (PAGE * value_bytes)
            return v.load(self.pages + page * 8) + start * item + self.heads.key_bytes

        unmasked = self._visible(segment, first)  # positions that all of the tile's queries see
        for base in v.range(0, unmasked, PAGE):
            values = values_of(base // PAGE)
            next_keys = v.load(self.pages + (base // PAGE + _SEGMENT_PAGES) * 8) + start * (item * PAGE)
            for slot in v.range(0, (unmasked - base).at_most(PAGE)):
                for offset in range(0, item * dimensions, 64):
                    v.prefetch(next_keys + slot * (item * dimensions) + offset)
                add(values + slot * value_bytes, base + slot, masked=False)
        if queries > 1 and (self.mask.causal or self.mask.window):
            for position in v.range(unmasked, positions):
                add(values_of(position // PAGE) + position % PAGE * value_bytes, position, masked=True)
        for out, row in zip(outputs, totals, strict=True):
            for (offset, _), total in zip(slices, row, strict=True):
                v.store(out + 4 * offset, total.get())

    def _transpose_keys(self, positions: Value, start: Value, dimensions: int) -> int:
        """Copy some latent dimensions of the segment's keys to `transposed`, as values lie. Gives their stride."""
        v, stride = self.v, 2 * LANES * -(-dimensions // LANES)
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE):
            keys = v.load(self.pages + page * 8) + (start + (self.heads.size - self.heads.value_size)) * (2 * PAGE)
            for first, lanes in v.slices(dimensions):
                rows = [v.load(keys + (first + min(row, lanes - 1)) * (2 * PAGE), I16, PAGE) for row in range(LANES)]
                for slot, column in enumerate(transpose(rows)):
                    v.store(self.transposed + (page * PAGE + slot) * stride + 2 * first, column)
        return stride
