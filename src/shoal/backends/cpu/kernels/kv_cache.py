"""The KV pages, and the kernel that turns queries and keys and stores a step's keys and values.

For each layer and key head, a page has its 16 tokens' keys as [dimension][token] and then their values as
[token][dimension], in float16. Either way a vector's lanes are outputs, so attention has no sum across lanes.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import LANES, Simd, pieces

T = TypeVar("T")

assert PAGE == LANES
_LARGEST_HALF = 65504.0


@dataclass(frozen=True)
class Heads:
    kv_heads: int
    group: int  # query heads for each key head
    size: int

    @property
    def key_bytes(self) -> int:
        """Of one head in one page; its values take as many."""
        return PAGE * self.size * 2


class Cache(NamedTuple, Generic[T]):
    """One layer's view of the pages, with the step's sequences."""

    base: T
    page_stride: T
    tables: T  # int32 page numbers of all sequences, end to end
    places: T  # for each row, as int32: its position, and where its sequence starts in `tables`


def head_address(v: Simd, cache: Cache[Value], heads: Heads, head: Value, entry: Value) -> Value:
    """Where a head's keys start in the page that an entry of `tables` names."""
    return cache.base + v.index(cache.tables, entry) * cache.page_stride + head * (2 * heads.key_bytes)


class StoreArguments(NamedTuple, Generic[T]):
    extent: T
    cache: T
    queries: T  # turned in place
    keys: T
    values: T
    stride: T
    angles: T  # [position][cos, sin][turning / 2]
    query_norm: T  # weights, if there is an epsilon
    key_norm: T


def turn_and_store(
    v: Simd, address: Value, first: Value, last: Value, *, heads: Heads, turning: int, epsilon: float | None
) -> None:
    """A task is one key head of one row, with its query heads. The first `turning` dimensions of each turn."""
    arguments = v.record(address, StoreArguments)
    cache, rows = v.record(arguments.cache, Cache), v.load(arguments.extent)
    for task in v.range(first, last):
        head, row = task // rows, task % rows
        position, table = v.index(cache.places, 2 * row), v.index(cache.places, 2 * row + 1)
        angles = arguments.angles + position * (4 * turning)
        for query in v.range(head * heads.group, (head + 1) * heads.group):
            source = arguments.queries + row * arguments.stride + query * (4 * heads.size)
            if epsilon is not None:
                _normalise(v, source, arguments.query_norm, heads.size, epsilon)
            for start, x in _turned(v, source, angles, turning, turning):
                v.store(source + 4 * start, x)
        page, slot = head_address(v, cache, heads, head, table + position // PAGE), position % PAGE
        offset = row * arguments.stride + head * (4 * heads.size)
        if epsilon is not None:
            _normalise(v, arguments.keys + offset, arguments.key_norm, heads.size, epsilon)
        for start, x in _turned(v, arguments.keys + offset, angles, turning, heads.size):
            halves = _narrow(v, x)
            for lane in range(x.lanes):
                v.store(page + 2 * slot + 2 * PAGE * (start + lane), halves.lane(lane))
        for start, lanes in pieces(heads.size):
            x = v.load_f32(arguments.values + offset + 4 * start, lanes)
            v.store(page + slot * (2 * heads.size) + (heads.key_bytes + 2 * start), _narrow(v, x))


def _normalise(v: Simd, head: Value, weights: Value, size: int, epsilon: float) -> None:
    squares = v.zeros()
    for start, lanes in pieces(size):
        x = v.load_f32(head + 4 * start, lanes).pick([min(lane, lanes) for lane in range(LANES)], v.zeros(lanes))
        squares = v.fma(x, x, squares)
    factor = 1.0 / v.sqrt(v.reduce(squares, Value.__add__) / float(size) + epsilon)
    for start, lanes in pieces(size):
        v.store(head + 4 * start, v.load_f32(head + 4 * start, lanes) * factor * v.load_f32(weights + 4 * start, lanes))


def _turned(v: Simd, source: Value, angles: Value, turning: int, size: int) -> list[tuple[int, Value]]:
    """(first dimension, values) pieces of a head after its rotation."""
    half = turning // 2
    result = [(turning + at, v.load_f32(source + 4 * (turning + at), lanes)) for at, lanes in pieces(size - turning)]
    for start, lanes in pieces(half):
        x, y = v.load_f32(source + 4 * start, lanes), v.load_f32(source + 4 * (half + start), lanes)
        cos, sin = v.load_f32(angles + 4 * start, lanes), v.load_f32(angles + 4 * (half + start), lanes)
        result += [(start, x * cos - y * sin), (half + start, y * cos + x * sin)]
    return result


def _narrow(v: Simd, x: Value) -> Value:
    return v.to_half(x.at_least(-_LARGEST_HALF).at_most(_LARGEST_HALF))
