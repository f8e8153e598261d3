"""The KV cache's layout, and the kernel that applies RoPE to a step's queries and keys and stores its keys and values.

Keys and values are integer *codes* of 16 bits, or of 8 in q8_0, with a scale for each token and head. A dot-product
instruction multiplies the two or four codes in each 4-byte lane, and each lane is an output, so attention has no sum
across lanes. For each layer and KV head, a page has these for its 16 tokens:

    scales   of the keys and then of the values, as the upper halves of float32
    keys     as [pair or quad of dimensions][token][dimension]
    values   as [pair or quad of tokens][dimension][token]

Sparse attention reads a few tokens here and there, so it has its keys as [token][dimension].

Latent attention stores no values. Its keys' RoPE part has the keys' scale, and their latent has the values'.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.jit.code import F32, I8, I16, I32, Type, Value
from shoal.jit.simd import LANES, Simd, vector_slices
from shoal.models.parts import Heads

T = TypeVar("T")

assert PAGE == LANES
SCALE_BYTES = 2 * PAGE  # of a page's keys, or of its values
KEYS = 2 * SCALE_BYTES  # where they start

# No dot product of two vectors this long exceeds int32. Limiting the length, and not each code, lets a head with a
# few very large dimensions use all 16 bits.
_LONGEST = 46_000.0


class Part(NamedTuple):
    """Dimensions of a head that share a scale."""

    first: int
    size: int
    largest: int  # code
    limits_length: bool = True  # to `_LONGEST`


@dataclass(frozen=True)
class HeadShape:
    kv_heads: int
    group: int  # query heads for each KV head
    size: int
    latent_size: int | None = None
    quantised: bool = False
    is_sparse: bool = False

    @staticmethod
    def of(heads: Heads) -> "HeadShape":
        sizes = heads.kv_count, heads.count // heads.kv_count, heads.size, heads.latent_size
        return HeadShape(*sizes, heads.kv_type == "q8_0", heads.indexer is not None)

    @property
    def value_size(self) -> int:
        return self.latent_size or self.size

    @property
    def code(self) -> Type:
        return I8 if self.quantised else I16

    @property
    def item_bytes(self) -> int:
        return self.code.width // 8

    @property
    def per_lane(self) -> int:
        """How many codes a lane holds."""
        return 4 // self.item_bytes

    @property
    def stored_size(self) -> int:
        return -(-self.size // 4) * 4

    @property
    def key_bytes(self) -> int:
        """The bytes of one head's keys in one page. Its values, if stored, take as many."""
        return PAGE * self.stored_size * self.item_bytes

    @property
    def head_bytes(self) -> int:
        """The bytes of one head in one page."""
        return KEYS + self.key_bytes * (1 if self.latent_size else 2)

    @property
    def largest_value(self) -> int:
        """The largest code of a value."""
        return 127 if self.quantised else 4095

    @property
    def query_parts(self) -> list[Part]:
        edges = [0, self.size - self.latent_size, self.size] if self.latent_size else [0, self.size]
        return [Part(a, b - a, 127 if self.quantised else 32767) for a, b in pairwise(edges)]

    @property
    def key_parts(self) -> list[Part]:
        first, *latent = self.query_parts
        return [first, *(part._replace(largest=self.largest_value) for part in latent)]


class KvCache(NamedTuple, Generic[T]):
    """One layer's part of the pages, with the page tables of the step's sequences."""

    base: T
    page_stride: T
    page_tables: T  # int32 page numbers of all sequences, end to end
    row_info: T  # for each row, as int32: its position, and where its sequence starts in `page_tables`


def head_address(v: Simd, cache: KvCache[Value], heads: HeadShape, head: Value, entry: Value) -> Value:
    """Where a head starts in the page that an entry of `page_tables` names."""
    return cache.base + v.load_index(cache.page_tables, entry) * cache.page_stride + head * heads.head_bytes


def load_scales(v: Simd, page: Value, which: int) -> Value:
    """The 16 scales of a head's keys if `which` is 0, or of its values if it is 1."""
    return (v.load(page + which * SCALE_BYTES, I16, PAGE).to(I32, signed=False) << 16).bitcast(F32)


def encode(v: Simd, heads: HeadShape, floats: Value, part: Part) -> tuple[Value, Iterator[tuple[Value, Value]]]:
    """Quantise a part of the head at `floats`. Returns its scale, and its codes as (first dimension, vector)."""
    largest, squares = v.constant(0, I32, LANES), v.zeros()
    for start, lanes in vector_slices(part.size):
        x = _padded(v, v.load_f32(floats + 4 * (part.first + start), lanes))
        # As integers NaN is the largest magnitude, so it reaches the scale.
        largest, squares = largest.at_least(x.bitcast(I32) & 0x7FFFFFFF), v.fma(x, x, squares)
    scale = v.reduce(largest, Value.at_least).bitcast(F32) * (1 / part.largest)
    if part.limits_length and not heads.quantised:
        scale = scale.at_least(v.sqrt(v.reduce(squares, Value.__add__)) * (1 / _LONGEST))
    scale = ((scale * (1 + 2.0**-7)).bitcast(I32) & 0x7FFF0000).bitcast(F32)  # rounded up to fit 16 bits
    factor = (1.0 / scale).where(scale > 1e-30, 0.0)
    return scale, (
        (part.first + at, v.round_to_int(v.load_f32(floats + 4 * (part.first + at), lanes) * factor).to(heads.code))
        for at, lanes in v.slices(part.size)
    )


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
    rope_by_row: bool = False,
) -> None:
    """A task is one KV head of one row, with its query heads. RoPE rotates each head's first `rotary_dims`.

    `epsilons` has the RMS norm's epsilon, or None, for the queries, the keys and the values. Either the queries' rows
    or the keys' may be 0. With `rope_by_row`, the RoPE tables are indexed by the step's rows and not by position.
    """
    arguments = v.load_struct(address, StoreArguments)
    cache, rows = v.load_struct(arguments.cache, KvCache), v.load(arguments.row_layout)
    queries, keys, values = (
        v.load_struct(at, HeadSource) for at in (arguments.queries, arguments.keys, arguments.values)
    )
    floats, item = v.scratch(4 * heads.size), heads.item_bytes

    def encoded(part: Part, scale_at: Value) -> Iterator[tuple[Value, Value]]:
        scale, vectors = encode(v, heads, floats, part)
        v.store(scale_at, (scale.bitcast(I32) >> 16).to(I16))
        return vectors

    for task in v.range(first, last):
        head, row = task // rows, task % rows
        position, table_start = v.load_index(cache.row_info, 2 * row), v.load_index(cache.row_info, 2 * row + 1)
        entry = row if rope_by_row else position
        for index in v.range(head * heads.group, ((head + 1) * heads.group).where(queries.rows.differs(0), 0)):
            query = HeadReader(v, queries, row, index, heads.size, epsilons[0])
            query.write(query.address, entry, rotary_dims, rotary_dims if epsilons[0] is None else heads.size)
        with v.when(keys.rows.differs(0)):
            page, slot = head_address(v, cache, heads, head, table_start + position // PAGE), position % PAGE
            HeadReader(v, keys, row, head, heads.size, epsilons[1]).write(floats, entry, rotary_dims, heads.size)
            for which, part in enumerate(heads.key_parts):
                for start, codes in encoded(part, page + which * SCALE_BYTES + 2 * slot):
                    if heads.is_sparse:
                        v.store(page + (slot * heads.stored_size + start) * item + KEYS, codes)
                        continue
                    words = _padded(v, codes).bitcast(I32)
                    for lane in range(-(-codes.lanes // heads.per_lane)):
                        v.store(page + 4 * slot + start * (item * PAGE) + (KEYS + 4 * PAGE * lane), words.lane(lane))
            if not heads.latent_size:
                HeadReader(v, values, row, head, heads.size, epsilons[2]).write(floats, entry, 0, heads.size)
                at = page + slot // heads.per_lane * (4 * heads.stored_size) + slot % heads.per_lane * item
                whole = Part(0, heads.size, heads.largest_value, limits_length=False)
                for start, codes in encoded(whole, page + SCALE_BYTES + 2 * slot):
                    # One code at a time, since another thread may be storing the token that shares its lane.
                    for lane in range(codes.lanes):
                        v.store(at + 4 * start + (KEYS + heads.key_bytes + 4 * lane), codes.lane(lane))


def _padded(v: Simd, x: Value) -> Value:
    """A vector of 16 lanes, with zeros after those of `x`."""
    return x.shuffle([min(lane, x.lanes) for lane in range(LANES)], x.coerce(0))


class HeadReader:
    """Reads one head of one row through any RMS norm."""

    def __init__(
        self, v: Simd, source: HeadSource[Value], row: Value, head: Value, size: int, epsilon: float | None
    ) -> None:
        self._v, self._source = v, source
        self.address = source.rows + row * source.stride + head * (4 * size)
        self._inverse_rms = None
        if epsilon is not None:
            squares = v.zeros()
            for start, lanes in vector_slices(size):
                x = _padded(v, v.load_f32(self.address + 4 * start, lanes))
                squares = v.fma(x, x, squares)
            self._inverse_rms = 1.0 / v.sqrt(v.reduce(squares, Value.__add__) / float(size) + epsilon)

    def write(self, out: Value, entry: Value, rotary_dims: int, size: int) -> None:
        """Write the first `size` dimensions, after RoPE, to `out`, which may be the head itself."""
        v, half, angles = self._v, rotary_dims // 2, self._source.rope_table + entry * (4 * rotary_dims)
        for start, lanes in v.slices(half):
            x, y = self._load(start, lanes), self._load(half + start, lanes)
            cos, sin = v.load_f32(angles + 4 * start, lanes), v.load_f32(angles + 4 * (half + start), lanes)
            v.store(out + 4 * start, x * cos - y * sin)
            v.store(out + 4 * (half + start), y * cos + x * sin)
        for start, lanes in v.slices(size - rotary_dims):
            v.store(out + 4 * (rotary_dims + start), self._load(rotary_dims + start, lanes))

    def _load(self, start: Value, lanes: int) -> Value:
        x = self._v.load_f32(self.address + 4 * start, lanes)
        if self._inverse_rms is None:
            return x
        return x * self._inverse_rms * self._v.load_f32(self._source.norm_weight + 4 * start, lanes)
