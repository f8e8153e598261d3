"""The two attention kernels: one takes a chunk of queries through its context, and one merges split contexts."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.contract import SEGMENT
from shoal.backends.cpu.kernels.attention.chunks import (
    PARTITION,
    WHOLE,
    QueryChunk,
    SplitQuery,
    most_queries,
    partial_slots,
)
from shoal.backends.cpu.kernels.attention.masks import ChunkMask, Mask
from shoal.backends.cpu.kernels.attention.softmax import MergedSoftmax, SoftmaxState, state_bytes
from shoal.backends.cpu.kernels.attention.tiles import QueryTiles
from shoal.backends.cpu.kernels.kv_cache import HeadShape, KvCache
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd
from shoal.models.maths import LOG2_E

T = TypeVar("T")


class AttentionArguments(NamedTuple, Generic[T]):
    table: T  # `QueryChunk`s, or for the merge, `SplitQuery`s
    entries: T  # the address of their count
    cache: T
    sinks: T  # float32 for each query head, or 0
    biases: T  # float32, as `Heads.position_bias`
    queries: T
    query_stride: T
    out: T
    out_stride: T
    partials: T  # `SoftmaxState`s, as [KV head][slot]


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
    queries, fields, totals = v.load(arguments.entries), len(SplitQuery._fields), v.scratch(MergedSoftmax.BYTES)
    for task in v.range(first, last):
        split = SplitQuery(*(v.load_index(arguments.table, task % queries * fields + at) for at in range(fields)))
        head = task // queries
        row, query_head = _locate(heads, head, split.row, split.query)
        merged = _merged(v, heads, arguments, totals, row, query_head)
        merged.start(arguments.sinks, query_head)
        for index in v.range(0, (split.stop - split.start + split.step - 1) // split.step):
            merged.add(SoftmaxState(v, heads, _partial(heads, arguments, head, split.start + index * split.step)))
        merged.finish()


def _attend(
    v: Simd, heads: HeadShape, mask: Mask, arguments: AttentionArguments[Value], head: Value, chunk: QueryChunk[Value]
) -> None:
    cache, most, is_whole = v.load_struct(arguments.cache, KvCache), most_queries(heads), chunk.slot.equals(WHOLE)
    span_start = v.load_index(cache.row_info, 2 * chunk.row)
    chunk_mask = ChunkMask(v, mask, heads.group, chunk, head, span_start, arguments.biases)
    states = v.scratch(most * state_bytes(heads)).where(is_whole, _partial(heads, arguments, head, chunk.slot))
    tiles, totals = QueryTiles(v, heads, chunk_mask, cache, states), v.scratch(most * MergedSoftmax.BYTES)

    def merged(query: Value) -> MergedSoftmax:
        place = _locate(heads, head, chunk.row, chunk.first + query)
        return _merged(v, heads, arguments, totals + query * MergedSoftmax.BYTES, *place)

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
    """The row and the query head of one of a span's queries for a KV head."""
    return first_row + query // heads.group, head * heads.group + query % heads.group


def _merged(
    v: Simd, heads: HeadShape, arguments: AttentionArguments[Value], totals: Value, row: Value, query_head: Value
) -> MergedSoftmax:
    out = arguments.out + row * arguments.out_stride + query_head * (4 * heads.value_size)
    return MergedSoftmax(v, heads, totals, out)


def _partial(heads: HeadShape, arguments: AttentionArguments[Value], head: Value, slot: Value) -> Value:
    return arguments.partials + (head * partial_slots(heads) + slot) * state_bytes(heads)
