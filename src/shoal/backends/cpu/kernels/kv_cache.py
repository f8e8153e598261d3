"""The KV cache's layout, and the kernel that applies RoPE to a step's queries and keys and stores its keys and values.

For each layer and KV head, a page has its 16 tokens' keys as [dimension][token] and then their values as
[token][dimension], in float16. Either way a vector's lanes are outputs, so attention has no sum across lanes. Latent
attention stores only the keys. In q8_0 they are int8, and the keys and the values are each followed by their 16 scales.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.jit.code import F32, I8, I32, Value
from shoal.backends.jit.simd import LANES, Simd, vector_slices
from shoal.models.parts import Heads

T = TypeVar("T")

assert PAGE == LANES
_LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class HeadShape:
    kv_heads: int
    group: int  # query heads for each KV head
    size: int
    latent_size: int | None = None
    quantised: bool = False

    @staticmethod
    def of(heads: Heads) -> "HeadShape":
        return HeadShape(
            heads.kv_count, heads.count // heads.kv_count, heads.size, heads.latent_size, heads.kv_type == "q8_0"
        )

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size

    @property
    def item_bytes(self) -> int:
        return 1 if self.quantised else 2

    @property
    def code_bytes(self) -> int:
        """The part of `key_bytes` that comes before any scales."""
        return PAGE * self.size * self.item_bytes

    def load(self, v: Simd, address: Value, lanes: int = LANES) -> Value:
        """Stored keys or values as float32, without their scales."""
        return v.load(address, I8, lanes).to(F32) if self.quantised else v.load_f16(address, lanes)

    @property
    def key_bytes(self) -> int:
        """The bytes of one head's keys in one page. Its values, if stored, take as many."""
        return self.code_bytes + (4 * PAGE if self.quantised else 0)


class KvCache(NamedTuple, Generic[T]):
    """One layer's part of the pages, with the page tables of the step's sequences."""

    base: T
    page_stride: T
    page_tables: T  # int32 page numbers of all sequences, end to end
    row_info: T  # for each row, as int32: its position, and where its sequence starts in `page_tables`


def head_address(v: Simd, cache: KvCache[Value], heads: HeadShape, head: Value, entry: Value) -> Value:
    """Where a head's keys start in the page that an entry of `page_tables` names."""
    head_bytes = heads.key_bytes * (1 if heads.latent_size else 2)
    return cache.base + v.load_index(cache.page_tables, entry) * cache.page_stride + head * head_bytes


class HeadSource(NamedTuple, Generic[T]):
    """A step's queries, keys or values."""

    rows: T
    stride: T
    norm_weight: T  # used if there is an epsilon
    rope_table: T  # [position or row][cos, sin][rotary_dims / 2]


class StoreArguments(NamedTuple, Generic[T]):
    row_layout: T
    cache: T
    queries: T  # a `HeadSource`, like the keys and values. Queries are normalised and rotated in place.
    keys: T
    values: T


def rope_and_store(
    v: Simd,
    address: Value,
    first: Value,
    last: Value,
    *,
    heads: HeadShape,
    rotary_dims: int,
    epsilons: tuple[float | None, ...],
    stores: bool,
    rope_by_row: bool = False,
) -> None:
    """A task is one KV head of one row, with its query heads. RoPE rotates each head's first `rotary_dims`.

    `epsilons` has the RMS norm's epsilon, or None, for the queries, the keys and the values. Without `stores` there are
    only queries. With `rope_by_row`, the RoPE tables are indexed by the step's rows and not by position.
    """
    arguments = v.load_struct(address, StoreArguments)
    cache, rows = v.load_struct(arguments.cache, KvCache), v.load(arguments.row_layout)
    queries, keys, values = (
        v.load_struct(at, HeadSource) for at in (arguments.queries, arguments.keys, arguments.values)
    )
    for task in v.range(first, last):
        head, row = task // rows, task % rows
        position, table_start = v.load_index(cache.row_info, 2 * row), v.load_index(cache.row_info, 2 * row + 1)
        entry = row if rope_by_row else position
        for index in v.range(head * heads.group, (head + 1) * heads.group):
            query = _HeadReader(v, queries, row, index, heads.size, epsilons[0])
            for start, x in query.rotated(entry, rotary_dims, rotary_dims if epsilons[0] is None else heads.size):
                v.store(query.address + 4 * start, x)
        if not stores:
            continue
        page, slot = head_address(v, cache, heads, head, table_start + position // PAGE), position % PAGE
        key = _HeadReader(v, keys, row, head, heads.size, epsilons[1])
        item, scale_offset = heads.item_bytes, heads.code_bytes + 4 * slot
        for start, codes in _encoded(v, heads, key.rotated(entry, rotary_dims, heads.size), page + scale_offset):
            column = page + item * slot + item * PAGE * start
            for lane in range(codes.lanes):
                v.store(column + item * PAGE * lane, codes.lane(lane))
        if not heads.latent_size:
            value, base = _HeadReader(v, values, row, head, heads.size, epsilons[2]), page + heads.key_bytes
            for start, codes in _encoded(v, heads, value.rotated(entry, 0, heads.size), base + scale_offset):
                v.store(base + slot * (item * heads.size) + item * start, codes)


def _encoded(
    v: Simd, heads: HeadShape, vectors: Iterator[tuple[Value, Value]], scale: Value
) -> Iterator[tuple[Value, Value]]:
    """A key's or a value's vectors as they are stored. In q8_0 it also stores their scale at the address `scale`."""
    if not heads.quantised:
        yield from ((start, _to_float16(v, x)) for start, x in vectors)
        return
    floats = v.scratch(4 * (heads.size + LANES))
    v.store(floats + 4 * heads.size, v.zeros())
    for start, x in vectors:
        v.store(floats + 4 * start, x)
    largest = v.constant(0, I32, LANES)  # as integers NaN is the largest magnitude, so it reaches the scale
    for offset in range(0, 4 * heads.size, 4 * LANES):
        largest = largest.at_least(v.load(floats + offset, I32, LANES) & 0x7FFFFFFF)
    absmax = v.reduce(largest, Value.at_least).bitcast(F32)
    v.store(scale, absmax * (1 / 127))
    factor = (127.0 / absmax).where(absmax > 1e-30, 0.0)
    for start, lanes in v.slices(heads.size):
        yield start, v.round_to_int(v.load_f32(floats + 4 * start, lanes) * factor).to(I8)


class _HeadReader:
    """Reads one head of one row through any RMS norm. It never writes to the row, since a key may also be the value."""

    def __init__(
        self, v: Simd, source: HeadSource[Value], row: Value, head: Value, size: int, epsilon: float | None
    ) -> None:
        self._v, self._source = v, source
        self.address = source.rows + row * source.stride + head * (4 * size)
        self._inverse_rms = None
        if epsilon is not None:
            squares = v.zeros()
            for start, lanes in vector_slices(size):
                x = v.load_f32(self.address + 4 * start, lanes)
                x = x.shuffle([min(lane, lanes) for lane in range(LANES)], v.zeros(lanes))
                squares = v.fma(x, x, squares)
            self._inverse_rms = 1.0 / v.sqrt(v.reduce(squares, Value.__add__) / float(size) + epsilon)

    def rotated(self, entry: Value, rotary_dims: int, size: int) -> Iterator[tuple[Value, Value]]:
        """The first `size` dimensions after RoPE, as (first dimension, vector). Each may be written back at once."""
        v, half, angles = self._v, rotary_dims // 2, self._source.rope_table + entry * (4 * rotary_dims)
        for start, lanes in v.slices(half):
            x, y = self._load(start, lanes), self._load(half + start, lanes)
            cos, sin = v.load_f32(angles + 4 * start, lanes), v.load_f32(angles + 4 * (half + start), lanes)
            yield from [(start, x * cos - y * sin), (half + start, y * cos + x * sin)]
        for start, lanes in v.slices(size - rotary_dims):
            yield rotary_dims + start, self._load(rotary_dims + start, lanes)

    def _load(self, start: Value, lanes: int) -> Value:
        x = self._v.load_f32(self.address + 4 * start, lanes)
        if self._inverse_rms is None:
            return x
        return x * self._inverse_rms * self._v.load_f32(self._source.norm_weight + 4 * start, lanes)


def _to_float16(v: Simd, x: Value) -> Value:
    return v.to_half(x.at_least(-_LARGEST_HALF).at_most(_LARGEST_HALF))
