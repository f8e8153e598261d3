"""Flash attention over paged keys and values, in integers.

A query goes through the context in *segments* of 128 positions, with an online softmax. The softmax starts afresh in
each *partition* of four segments, and the partitions' results are merged in order. Segments and partitions are
anchored at absolute positions. So the bits are the same whether one task takes all of a query's partitions, as in
prefill, or each partition is its own task, as in a long decode.

A task's queries may be of several sequences. In each segment, a *run* of neighbours that have the same pages reads
them once. A run is taken a *tile* of queries at a time, which decides only what stays in registers.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import SEGMENT
from shoal.backends.cpu.kernels.activations import tanh
from shoal.backends.cpu.kernels.attention_tasks import (
    PARTITION,
    WHOLE,
    QueryChunk,
    SplitQuery,
    max_task_queries,
    partial_slots,
    query_unit,
)
from shoal.backends.cpu.kernels.kv_cache import KEYS, HeadShape, KvCache, encode, head_address, load_scales
from shoal.backends.cpu.kernels.softmax import (
    MAX_VECTORS,
    STRIDE,
    MergedSoftmax,
    SoftmaxState,
    output_strips,
    state_bytes,
)
from shoal.jit.code import F32, I16, I32, I64, Value, Variable
from shoal.jit.simd import LANES, Simd, transpose
from shoal.models.maths import LOG2_E

T = TypeVar("T")

_SEGMENT_PAGES = SEGMENT // PAGE
_LINE = 64
_LARGEST_TILE = 6


@dataclass(frozen=True)
class Mask:
    """Which positions a query attends to, and the scale of its scores."""

    scale: float
    window: int | None
    causal: bool
    bias_columns: int = 0  # of a relative position bias
    cap: float | None = None  # `Heads.score_cap`

    def first(self, position: Value) -> Value:
        """The first position that a query sees."""
        return (position + 1 - self.window).at_least(0) if self.window else position.coerce(0)

    def end(self, position: Value, chunk_end: Value) -> Value:
        """The position after the last that a query sees."""
        if self.causal:
            return (position + 1).at_least(chunk_end)
        return (position + self.window).at_most(chunk_end) if self.window else chunk_end


class AttentionArguments(NamedTuple, Generic[T]):
    table: T  # of `QueryChunk`s for `attention`, and of `SplitQuery`s for `merge_partitions`
    entries: T  # the address of their count
    order: T  # `QueryChunks.order`
    cache: T  # a `KvCache`
    sinks: T  # float32 for each query head, or 0
    biases: T  # float32, as `Heads.position_bias`
    queries: T
    query_stride: T
    out: T
    out_stride: T
    partials: T  # `SoftmaxState`s, as [KV head][slot]


class _Query(NamedTuple, Generic[T]):
    """What a task keeps of each of its queries, as int64. The float32 scales of the query's parts follow."""

    first: T  # position that it sees
    end: T
    table_start: T
    biases: T  # the address of its bias for position 0
    correction: T  # what its integer sums start from
    scales: T


_QUERY_BYTES = 8 * len(_Query._fields)


class _Place(NamedTuple):
    """A segment of one sequence's KV in one head."""

    head: Value
    table_start: Value
    segment: Value
    end: Value  # the sequence has no page past this position


class _Queries:
    """A task's queries, numbered from 0, and their way through one segment. `states` has their `SoftmaxState`s."""

    def __init__(self, v: Simd, heads: HeadShape, mask: Mask, cache: KvCache[Value], states: Value) -> None:
        self.v, self.heads, self.mask, self.cache, self.states = v, heads, mask, cache, states
        most, self._sums = max_task_queries(heads), v.quad_tile if heads.quantised else v.pair_tile
        self._tile = min(self._sums, _LARGEST_TILE)
        self._code_bytes, self._weight_bytes = heads.stored_size * heads.item_bytes, SEGMENT * heads.item_bytes
        self._fields, self._codes = v.scratch(most * _QUERY_BYTES), v.scratch(most * self._code_bytes)
        self._scores, self._weights = v.scratch(self._tile * SEGMENT * 4), v.scratch(most * self._weight_bytes)
        self._tile_positions = v.scratch(most * 8)  # by each tile's first query
        self._pages, self._next_pages = v.scratch(8 * _SEGMENT_PAGES), v.scratch(8 * _SEGMENT_PAGES)  # addresses
        self._scales = [v.scratch(4 * SEGMENT) for _ in range(2)]  # of the segment's keys and values
        self._transposed = v.scratch(SEGMENT * MAX_VECTORS * LANES * 2 if heads.latent_size else 0)

    def set(self, query: Value, source: Value, row: Value, chunk_end: Value, biases: Value) -> None:
        """Quantise a query. `biases` is its head's row of any position bias."""
        v, heads, mask, at = self.v, self.heads, self.mask, self._fields + query * _QUERY_BYTES
        codes, correction = self._codes + query * self._code_bytes, v.variable(v.constant(0, I32))
        v.store(codes + (self._code_bytes - 4 * heads.item_bytes), v.constant(0, heads.code, 4))
        for index, part in enumerate(heads.query_parts):
            scale, vectors = encode(v, heads, source, part)
            v.store(at + (8 * _Query._fields.index("scales") + 4 * index), scale * (LOG2_E * mask.scale))
            for start, vector in vectors:
                v.store(codes + start * heads.item_bytes, vector)
                if heads.quantised and v.offsets_signed_weights:
                    correction.set(correction.get() - 128 * v.sum_of_integers(vector.to(I32)))
        position, table_start = (v.load_index(self.cache.row_info, 2 * row + field) for field in range(2))
        biases += (mask.bias_columns // 2 - position) * 4
        fields = mask.first(position), mask.end(position, chunk_end), table_start, biases, correction.get().to(I64)
        for index, field in enumerate(fields):
            v.store(at + 8 * index, field)

    def get(self, query: Value) -> _Query[Value]:
        return self.v.load_struct(self._fields + query * _QUERY_BYTES, _Query)

    def state(self, query: Value) -> SoftmaxState:
        return SoftmaxState(self.v, self.heads, self.states + query * state_bytes(self.heads))

    def run_from(self, first: Value, count: Value, segment: Value) -> tuple[Value, Value]:
        """The query after the run that starts at `first`, and the end of what the run sees, or 0 if it sees nothing."""
        v, stop, end = self.v, self.v.variable(first), self.v.variable(0)

        def pages(query: _Query[Value]) -> Value:
            return v.load(self.cache.page_tables + (query.table_start + segment // PAGE) * 4, I32, _SEGMENT_PAGES)

        own = pages(self.get(first))
        with v.loop() as break_if:
            break_if(stop.get() >= count)
            query = self.get(stop.get())
            break_if(v.reduce(pages(query) ^ own, operator.or_).differs(0))
            end.set(end.get().at_least(query.end.where(self._visible(query, segment) > 0, 0)))
            stop.set(stop.get() + 1)
        return stop.get(), end.get()

    def attend(self, first: Value, stop: Value, place: _Place, following: _Place) -> None:
        """Take a run through a segment, and prefetch the keys that follow."""
        v, heads, tile = self.v, self.heads, self._tile
        for index in v.range(0, _SEGMENT_PAGES):
            for addresses, (head, table_start, segment, end) in ((self._next_pages, following), (self._pages, place)):
                entry = table_start + (segment // PAGE + index).at_most((end - 1) // PAGE)
                v.store(addresses + index * 8, page := head_address(v, self.cache, heads, head, entry))
            v.prefetch(v.load(self._next_pages + index * 8))
            for which, scales in enumerate(self._scales):
                v.store(scales + index * (4 * PAGE), load_scales(v, page, which))
        # Each tile prefetches its share, so that reading from memory overlaps all of the run's arithmetic.
        tiles = (stop - first + (tile - 1)) // tile
        pace, unit = (tiles + (_LINE - 1)) // tiles, math.gcd(query_unit(heads), tile)
        sizes = range(unit, tile + 1, unit)
        for start in v.range(first, stop, tile):
            count, most = (stop - start).at_most(tile), v.variable(0)
            for query in v.range(start, start + count):
                most.set(most.get().at_least(self._visible(self.get(query), place.segment)))
            v.store(self._tile_positions + start * 8, positions := most.get())
            for queries in v.switch(count, sizes):
                self._score(start, queries, positions, (start - first) // tile, pace)
            self._softmax(start, count, place.segment, positions)
        strips, vectors = output_strips(heads)
        for strip in v.range(0, strips * vectors, vectors):
            if heads.latent_size:
                self._transpose_keys((place.end - place.segment).at_most(SEGMENT), strip, vectors)
            for start in v.range(first, stop, tile):
                for queries in v.switch((stop - start).at_most(tile), sizes):
                    passed = strip * tiles + (start - first) // tile * vectors
                    self._add_values(start, queries, strip, passed, pace)

    def _visible(self, query: _Query[Value], segment: Value) -> Value:
        """How many of a segment's positions come before the query's end, or 0 if its window starts after them."""
        return (query.end - segment).at_least(0).at_most(SEGMENT).where(query.first < segment + SEGMENT, 0)

    def _vectors(self, queries: int, most: int) -> int:
        """How many vectors each query accumulates at once. It divides `most`."""
        return max(count for count in range(1, most + 1) if most % count == 0 and count * queries <= self._sums)

    def _multiply_add(
        self, totals: Sequence[Sequence[Variable]], vectors: Sequence[Value], factors: Sequence[Value], *, signed: bool
    ) -> None:
        """totals[query][vector] += products, given the addresses of the vectors and of each query's lane of factors."""
        v, heads = self.v, self.heads
        multiply = partial(v.dot_quads, signed=signed) if heads.quantised else v.dot_pairs
        columns = [v.load(at, heads.code, LANES * heads.per_lane) for at in vectors]
        for row, at in zip(totals, factors, strict=True):
            lane = v.load(at, I32)
            for total, column in zip(row, columns, strict=True):
                total.set(multiply(total.get(), column, lane))

    def _prefetch(self, streams: Sequence[Variable], pace: Value) -> None:
        for stream in streams:
            self.v.prefetch(stream.get())
            stream.set(stream.get() + pace)

    def _score(self, first: Value, queries: int, positions: Value, tile: Value, pace: Value) -> None:
        """scores = Q x K for a tile, over the segment's first `positions`. It prefetches the values meanwhile."""
        v, heads, vectors = self.v, self.heads, self._vectors(queries, MAX_VECTORS)
        codes, lines = self._codes + first * self._code_bytes, heads.key_bytes // _LINE
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE, vectors):
            keys = [v.load(self._pages + (page + index) * 8) + KEYS for index in range(vectors)]
            values = [] if heads.latent_size else keys
            streams = [v.variable(at + heads.key_bytes + tile * lines * pace) for at in values]
            for which, part in enumerate(heads.key_parts):
                starts = [self.get(first + query).correction.to(I32) for query in range(queries)]
                totals = [[v.variable(start.splat(LANES)) for _ in keys] for start in starts]
                end = heads.stored_size if part.first + part.size == heads.size else part.first + part.size
                for offset in v.range(part.first * heads.item_bytes, end * heads.item_bytes, 4):
                    self._prefetch(streams, pace)
                    factors = [codes + offset + query * self._code_bytes for query in range(queries)]
                    self._multiply_add(totals, [at + offset * PAGE for at in keys], factors, signed=True)
                key_scales = [v.load_f32(self._scales[which] + (page + index) * (4 * PAGE)) for index in range(vectors)]
                for query, sums in enumerate(totals):
                    scale = (self.get(first + query).scales >> 32 * which).to(I32).bitcast(F32)
                    for index, (each, key_scale) in enumerate(zip(sums, key_scales, strict=True)):
                        at = self._scores + page * (4 * PAGE) + 4 * (query * SEGMENT + index * PAGE)
                        score = each.get().to(F32) * key_scale * scale
                        v.store(at, v.load_f32(at) + score if which else score)

    def _softmax(self, first: Value, count: Value, segment: Value, positions: Value) -> None:
        """Turn a tile's scores into weights' codes. Each phase has its own loop, so that the queries overlap."""
        v = self.v
        for index in v.range(0, count):
            query, scores = self.get(first + index), self._scores + index * (4 * SEGMENT)
            hidden, visible = query.first - segment, self._visible(query, segment)
            if self.mask.cap:
                cap = self.mask.cap * LOG2_E
                for at in v.range(scores, scores + visible * 4, 4 * PAGE):
                    v.store(at, tanh(v, v.load_f32(at) * (1 / cap)) * cap)
            if self.mask.bias_columns:
                for start in v.range(0, visible, PAGE):
                    at, biases = scores + start * 4, v.load_f32(query.biases + (segment + start) * 4)
                    v.store(at, v.load_f32(at) + biases * LOG2_E)
            for start in v.range((visible & -PAGE).where(hidden <= 0, 0), positions + (STRIDE - 1) & -STRIDE, PAGE):
                at, lanes = scores + start * 4, v.lane_numbers() + start.to(I32)
                v.store(at, v.load_f32(at).where((lanes >= hidden.to(I32)) & (lanes < visible.to(I32)), -math.inf))
            self.state(first + index).raise_maximum(scores, positions)
        for index in v.range(0, count):
            self.state(first + index).exponentiate(self._scores + index * (4 * SEGMENT), positions, self._scales[1])
        for index in v.range(0, count):
            codes = self._weights + (first + index) * self._weight_bytes
            self.state(first + index).quantise(self._scores + index * (4 * SEGMENT), positions, codes)

    def _add_values(self, first: Value, queries: int, strip: Value, passed: Value, pace: Value) -> None:
        """outputs += weights x V for a tile, in the strip that starts at vector `strip`.

        It prefetches its share of the next keys. Earlier calls for this run have `passed` so many vectors.
        """
        v, heads, width = self.v, self.heads, output_strips(self.heads)[1]
        vectors, rows = self._vectors(queries, width), PAGE // heads.per_lane
        row_bytes = width * _LINE if heads.latent_size else 4 * heads.stored_size
        weights, positions = self._weights + first * self._weight_bytes, v.load(self._tile_positions + first * 8)
        pages = 1 << (vectors - 1).bit_length()  # that are prefetched side by side; a single stream is a fifth slower
        for vector in v.range(0, width, vectors):
            totals = [[v.variable(v.constant(0, I32, LANES)) for _ in range(vectors)] for _ in range(queries)]
            for page in v.range(0, (positions + (PAGE - 1)) // PAGE):
                values = v.load(self._pages + page * 8) + strip * _LINE + (KEYS + heads.key_bytes)
                if heads.latent_size:
                    values = self._transposed + page * (rows * row_bytes)
                done = (passed + vector + page % pages) * rows
                streams = [
                    v.variable(v.load(self._next_pages + (page // pages * pages + index) * 8) + done * pace + KEYS)
                    for index in range(pages)
                ]
                for row in v.range(0, rows):
                    self._prefetch(streams, pace)
                    lines = [values + row * row_bytes + (vector + index) * _LINE for index in range(vectors)]
                    factors = [weights + (page * rows + row) * 4 + each * self._weight_bytes for each in range(queries)]
                    self._multiply_add(totals, lines, factors, signed=False)
            for query, sums in enumerate(totals):
                self.state(first + query).add_output((strip + vector) * LANES, [total.get() for total in sums])

    def _transpose_keys(self, positions: Value, strip: Value, vectors: int) -> None:
        """Copy a strip of the segment's latents to `_transposed`, laid out as values."""
        v, heads = self.v, self.heads
        last = heads.stored_size // 2 - 1  # pair of dimensions
        for page in v.range(0, (positions + (PAGE - 1)) // PAGE):
            keys = v.load(self._pages + page * 8) + KEYS
            for vector in v.range(0, vectors):
                pair = (strip + vector) * (LANES // 2) + (heads.size - heads.value_size) // 2
                lines = [v.load(keys + (pair + at).at_most(last) * _LINE, I16, 2 * LANES) for at in range(LANES // 2)]
                # Each 8 bytes now have two tokens for one dimension, and the same two for the next.
                swapped = [at + lane for at in range(0, 2 * LANES, 4) for lane in (0, 2, 1, 3)]
                for row, line in enumerate(transpose([each.shuffle(swapped).bitcast(I64) for each in lines])):
                    v.store(self._transposed + ((page * (PAGE // 2) + row) * vectors + vector) * _LINE, line)


def attention(v: Simd, address: Value, first: Value, last: Value, *, heads: HeadShape, mask: Mask) -> None:
    """A task is one KV head for one chunk of queries, over their whole context or one partition of it."""
    arguments = v.load_struct(address, AttentionArguments)
    chunks, fields, cache = v.load(arguments.entries), len(QueryChunk._fields), v.load_struct(arguments.cache, KvCache)

    def chunk_of(task: Value) -> QueryChunk[Value]:
        return QueryChunk(*(v.load_index(arguments.table, task % chunks * fields + at) for at in range(fields)))

    for task in v.range(first, last):
        next_task = (task + 1).at_most(chunks * heads.kv_heads - 1)
        chunk = chunk_of(next_task)
        row = v.load_index(arguments.order, chunk.first // heads.group)
        position, table_start = (v.load_index(cache.row_info, 2 * row + field) for field in range(2))
        segment = (mask.first(position) & -SEGMENT).at_least(chunk.partition)
        following = _Place(next_task // chunks, table_start, segment, mask.end(position, chunk.end))
        _attend(v, heads, mask, arguments, task // chunks, chunk_of(task), following)


def merge_partitions(v: Simd, address: Value, first: Value, last: Value, *, heads: HeadShape) -> None:
    """A task is one KV head for one query whose partitions were separate tasks."""
    arguments = v.load_struct(address, AttentionArguments)
    queries, fields, totals = v.load(arguments.entries), len(SplitQuery._fields), v.scratch(MergedSoftmax.BYTES)
    for task in v.range(first, last):
        split = SplitQuery(*(v.load_index(arguments.table, task % queries * fields + at) for at in range(fields)))
        head = task // queries
        row, query_head = _locate(v, heads, arguments, head, split.query)
        merged = _merged(v, heads, arguments, totals, row, query_head)
        merged.start(arguments.sinks, query_head)
        for index in v.range(0, (split.stop - split.start + split.step - 1) // split.step):
            merged.add(SoftmaxState(v, heads, _partial(heads, arguments, head, split.start + index * split.step)))
        merged.finish()


def _attend(
    v: Simd,
    heads: HeadShape,
    mask: Mask,
    arguments: AttentionArguments[Value],
    head: Value,
    chunk: QueryChunk[Value],
    next_task: _Place,
) -> None:
    cache, most, is_whole = v.load_struct(arguments.cache, KvCache), max_task_queries(heads), chunk.slot.equals(WHOLE)
    states = v.scratch(most * state_bytes(heads)).where(is_whole, _partial(heads, arguments, head, chunk.slot))
    queries, totals = _Queries(v, heads, mask, cache, states), v.scratch(most * MergedSoftmax.BYTES)

    def merged(query: Value) -> MergedSoftmax:
        place = _locate(v, heads, arguments, head, chunk.first + query)
        return _merged(v, heads, arguments, totals + query * MergedSoftmax.BYTES, *place)

    lowest, highest = v.variable(1 << 40), v.variable(0)  # the positions that any query sees
    for query in v.range(0, chunk.queries):
        row, query_head = _locate(v, heads, arguments, head, chunk.first + query)
        source = arguments.queries + row * arguments.query_stride + query_head * (4 * heads.size)
        queries.set(query, source, row, chunk.end, arguments.biases + query_head * (4 * mask.bias_columns))
        lowest.set(lowest.get().at_most(queries.get(query).first))
        highest.set(highest.get().at_least(queries.get(query).end))
        with v.when(is_whole):
            merged(query).start(arguments.sinks, query_head)
    first_segment, end = lowest.get() & -SEGMENT, highest.get()
    end = end.where(is_whole, end.at_most(chunk.partition + PARTITION))
    start = (first_segment & -PARTITION).where(is_whole, chunk.partition)
    for partition in v.range(start, end.where(is_whole, start + 1), PARTITION):
        for query in v.range(0, chunk.queries):
            queries.state(query).clear()
        for segment in v.range(partition.at_least(first_segment), end.at_most(partition + PARTITION), SEGMENT):
            run = v.variable(0)
            with v.loop() as break_if:
                stop, run_end = queries.run_from(first := run.get(), chunk.queries, segment)
                is_last = stop >= chunk.queries
                with v.when(run_end > 0):
                    upcoming = queries.get(stop.coerce(0).where(is_last, stop))
                    next_segment = (segment + SEGMENT).where(is_last, segment)
                    after = _Place(head, upcoming.table_start, next_segment, upcoming.end)
                    goes_on = after.segment < end
                    following = _Place(*(a.where(goes_on, b) for a, b in zip(after, next_task, strict=True)))
                    queries.attend(
                        first, stop, _Place(head, queries.get(first).table_start, segment, run_end), following
                    )
                break_if(is_last)
                run.set(stop)
        for query in v.range(0, chunk.queries.where(is_whole, 0)):
            merged(query).add(queries.state(query))
    for query in v.range(0, chunk.queries.where(is_whole, 0)):
        merged(query).finish()


def _locate(
    v: Simd, heads: HeadShape, arguments: AttentionArguments[Value], head: Value, query: Value
) -> tuple[Value, Value]:
    """The row and the query head of the step's `query`th query for the KV head `head`."""
    return v.load_index(arguments.order, query // heads.group), head * heads.group + query % heads.group


def _merged(
    v: Simd, heads: HeadShape, arguments: AttentionArguments[Value], totals: Value, row: Value, query_head: Value
) -> MergedSoftmax:
    out = arguments.out + row * arguments.out_stride + query_head * (4 * heads.value_size)
    return MergedSoftmax(v, heads, totals, out)


def _partial(heads: HeadShape, arguments: AttentionArguments[Value], head: Value, slot: Value) -> Value:
    return arguments.partials + (head * partial_slots(heads) + slot) * state_bytes(heads)
