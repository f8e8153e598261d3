"""Takes a task's queries through one segment of keys and values, a tile of queries at a time."""

import math
from collections.abc import Callable

from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import SEGMENT
from shoal.backends.cpu.kernels.attention.chunks import most_queries, query_unit
from shoal.backends.cpu.kernels.attention.masks import ChunkMask
from shoal.backends.cpu.kernels.attention.softmax import SoftmaxState, state_bytes
from shoal.backends.cpu.kernels.kv_cache import HeadShape, KvCache, head_address
from shoal.backends.jit.code import F32, I16, Value
from shoal.backends.jit.simd import LANES, Simd, transpose, vector_slices

_SEGMENT_PAGES = SEGMENT // PAGE  # their keys and values stay in the cache for all of a task's queries
_MOST_VECTORS = 4  # that a query takes at once
_CACHE_LINE = 64
_STREAMS = 4  # pages that are prefetched side by side where attention waits on memory; one alone is a fifth slower


class QueryTiles:
    """It numbers the task's queries from 0. `states` is the address of their `SoftmaxState`s."""

    def __init__(self, v: Simd, heads: HeadShape, mask: ChunkMask, cache: KvCache[Value], states: Value) -> None:
        self.v, self.heads, self.mask, self.cache, self.states = v, heads, mask, cache, states
        self.table_start = v.load_index(cache.row_info, 2 * mask.chunk.row + 1)
        self.count, self.end = mask.chunk.queries, mask.end(mask.chunk.queries - 1)
        self.queries = v.scratch(most_queries(heads) * heads.size * 4)
        self.scores = v.scratch(v.float_tile * SEGMENT * 4)
        self.pages = v.scratch(2 * _SEGMENT_PAGES * 8)  # addresses: this segment's, then the next one's
        self.transposed = v.scratch(SEGMENT * _MOST_VECTORS * LANES * 2 if heads.latent_size else 0)

    def set_query(self, query: Value, source: Value, scale: float) -> None:
        v, size = self.v, self.heads.size
        for start, lanes in v.slices(size):
            v.store(self.queries + (query * size + start) * 4, v.load_f32(source + 4 * start, lanes) * scale)

    def state(self, query: Value) -> SoftmaxState:
        return SoftmaxState(self.v, self.heads, self.states + query * state_bytes(self.heads))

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
        """What a loop calls at each step, to prefetch `size` bytes at `offset` in `pages` pages from `page` on.

        A loop that reads over a line a step trades with its neighbours: each takes a part of several pages in turn.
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
        """How many vectors each query takes at once, so that a few queries still keep the FMA units busy."""
        return min(_MOST_VECTORS, 1 << (self.v.float_tile // queries).bit_length() - 1)

    def _score(self, first: Value, queries: int, positions: Value) -> None:
        """scores = Q x K for a tile of queries, over the segment's first `positions`."""
        v, heads, size, unroll = self.v, self.heads, self.heads.size, self._vectors_per_query(queries)
        dimension_bytes = heads.item_bytes * PAGE
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE, unroll):
            keys = [v.load(self.pages + (page + index) * 8) for index in range(unroll)]
            totals = [[v.variable(v.zeros()) for _ in keys] for _ in range(queries)]
            for index, base in enumerate(keys if heads.quantised else []):
                v.prefetch(base + heads.key_bytes + heads.code_bytes)  # the scales of its values, and of the next keys
                v.prefetch(v.load(self.pages + (page + index + _SEGMENT_PAGES) * 8) + heads.code_bytes)
            step_bytes = unroll * (2 - size % 2) * dimension_bytes
            prefetch_values = self._prefetcher(page, unroll, heads.key_bytes, heads.code_bytes, step_bytes)
            for pair in v.range(0, size, 2 - size % 2):
                if not heads.latent_size:
                    prefetch_values()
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
        outputs = [self.state(first).output + start * 4 + query * state_bytes(self.heads) for query in range(queries)]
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
        """Copy some latent dimensions of the segment's keys to `transposed`, as values lie. Gives their stride."""
        v, stride = self.v, 2 * LANES * -(-dimensions // LANES)
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE):
            keys = v.load(self.pages + page * 8) + (start + (self.heads.size - self.heads.value_size)) * (2 * PAGE)
            for first, lanes in v.slices(dimensions):
                rows = [v.load(keys + (first + min(row, lanes - 1)) * (2 * PAGE), I16, PAGE) for row in range(LANES)]
                for slot, column in enumerate(transpose(rows)):
                    v.store(self.transposed + (page * PAGE + slot) * stride + 2 * first, column)
        return stride
