"""The KV cache's layout, and the kernel that applies RoPE to a step's queries and keys and stores its keys and values.

For each layer and KV head, a page has its 16 tokens' keys as [dimension][token] and then their values as
[token][dimension], in float16. Either way a vector's lanes are outputs, so attention has no sum across lanes.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import LANES, Simd, vector_slices

T = TypeVar("T")

assert PAGE == LANES
_LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class HeadShape:
    kv_heads: int
    group: int  # query heads for each KV head
    size: int

    @property
    def key_bytes(self) -> int:
        """The bytes of one head's keys in one page. Its values take as many."""
        return PAGE * self.size * 2


class KvCache(NamedTuple, Generic[T]):
    """One layer's part of the pages, with the page tables of the step's sequences."""

    base: T
    page_stride: T
    page_tables: T  # int32 page numbers of all sequences, end to end
    row_info: T  # for each row, as int32: its position, and where its sequence starts in `page_tables`


def head_address(v: Simd, cache: KvCache[Value], heads: HeadShape, head: Value, entry: Value) -> Value:
    """Where a head's keys start in the page that an entry of `page_tables` names."""
    return cache.base + v.load_index(cache.page_tables, entry) * cache.page_stride + head * (2 * heads.key_bytes)


class StoreArguments(NamedTuple, Generic[T]):
    row_layout: T
    cache: T
    queries: T  # rotated in place
    keys: T
    values: T
    stride: T
    rope_table: T  # [position][cos, sin][rotary_dims / 2]
    query_norm: T  # RMS norm weights, used if there is an epsilon
    key_norm: T


def rope_and_store(
    v: Simd, address: Value, first: Value, last: Value, *, heads: HeadShape, rotary_dims: int, epsilon: float | None
) -> None:
    """A task is one KV head of one row, with its query heads. RoPE rotates each head's first `rotary_dims`."""
    arguments = v.load_struct(address, StoreArguments)
    cache, rows = v.load_struct(arguments.cache, KvCache), v.load(arguments.row_layout)
    for task in v.range(first, last):
        head, row = task // rows, task % rows
        position, table_start = v.load_index(cache.row_info, 2 * row), v.load_index(cache.row_info, 2 * row + 1)
        rope_table = arguments.rope_table + position * (4 * rotary_dims)
        for query in v.range(head * heads.group, (head + 1) * heads.group):
            source = arguments.queries + row * arguments.stride + query * (4 * heads.size)
            if epsilon is not None:
                _rms_norm(v, source, arguments.query_norm, heads.size, epsilon)
            for start, x in _rotated(v, source, rope_table, rotary_dims, rotary_dims):
                v.store(source + 4 * start, x)
        page, slot = head_address(v, cache, heads, head, table_start + position // PAGE), position % PAGE
        offset = row * arguments.stride + head * (4 * heads.size)
        if epsilon is not None:
            _rms_norm(v, arguments.keys + offset, arguments.key_norm, heads.size, epsilon)
        for start, x in _rotated(v, arguments.keys + offset, rope_table, rotary_dims, heads.size):
            halves = _to_float16(v, x)
            for lane in range(x.lanes):
                v.store(page + 2 * slot + 2 * PAGE * (start + lane), halves.lane(lane))
        for start, lanes in vector_slices(heads.size):
            x = v.load_f32(arguments.values + offset + 4 * start, lanes)
            v.store(page + slot * (2 * heads.size) + (heads.key_bytes + 2 * start), _to_float16(v, x))


def _rms_norm(v: Simd, head: Value, weights: Value, size: int, epsilon: float) -> None:
    squares = v.zeros()
    for start, lanes in vector_slices(size):
        x = v.load_f32(head + 4 * start, lanes).shuffle([min(lane, lanes) for lane in range(LANES)], v.zeros(lanes))
        squares = v.fma(x, x, squares)
    scale = 1.0 / v.sqrt(v.reduce(squares, Value.__add__) / float(size) + epsilon)
    for start, lanes in vector_slices(size):
        v.store(head + 4 * start, v.load_f32(head + 4 * start, lanes) * scale * v.load_f32(weights + 4 * start, lanes))


def _rotated(v: Simd, source: Value, rope_table: Value, rotary_dims: int, size: int) -> list[tuple[int, Value]]:
    """A head's first `size` dimensions after RoPE, as (first dimension, vector) pairs."""
    half = rotary_dims // 2
    result = [
        (rotary_dims + at, v.load_f32(source + 4 * (rotary_dims + at), lanes))
        for at, lanes in vector_slices(size - rotary_dims)
    ]
    for start, lanes in vector_slices(half):
        x, y = v.load_f32(source + 4 * start, lanes), v.load_f32(source + 4 * (half + start), lanes)
        cos, sin = v.load_f32(rope_table + 4 * start, lanes), v.load_f32(rope_table + 4 * (half + start), lanes)
        result += [(start, x * cos - y * sin), (half + start, y * cos + x * sin)]
    return result


def _to_float16(v: Simd, x: Value) -> Value:
    return v.to_half(x.at_least(-_LARGEST_HALF).at_most(_LARGEST_HALF))
