"""Attention over the blocks that an indexer chose, in integers. Its time doesn't grow with the context.

Each row has its own blocks, so only the query heads of one KV head can share a read. They are the lanes of a score's
vector, and so of the online softmax. The chosen tokens are listed in *pairs*, which is how their values are stored,
and are taken in *segments* that are counted from the start of that list.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.cpu.kernels.indexer import IndexShape, chosen_blocks, place_of
from shoal.backends.cpu.kernels.kv_cache import KEYS, SCALE_BYTES, HeadShape, KvCache, encode, head_address
from shoal.backends.cpu.kernels.softmax import INITIAL_MAXIMUM, MIN_EXPONENT, SMALLEST_SCALE, rescaling, whole
from shoal.jit.code import F32, I16, I32, Value
from shoal.jit.simd import LANES, Simd
from shoal.models.maths import LOG2_E

T = TypeVar("T")

_SEGMENT, _LARGEST_WEIGHT = 64, 8191  # tokens. Their weights' dot product with values of up to 4,095 fits int32.
_LINE = 64


class SparseArguments(NamedTuple, Generic[T]):
    row_layout: T
    cache: T  # a `KvCache`
    candidates: T
    queries: T
    query_stride: T
    out: T
    out_stride: T


def head_tile(heads: HeadShape) -> int:
    """How many query heads a task takes."""
    return _largest_divisor(heads.group, LANES)


def _largest_divisor(number: int, most: int) -> int:
    return max(count for count in range(1, most + 1) if number % count == 0)


def attend(
    v: Simd, address: Value, first: Value, last: Value, *, heads: HeadShape, index: IndexShape, scale: float
) -> None:
    """A task is a tile of one KV head's query heads, for one row. Neighbouring tasks read much the same keys."""
    arguments = v.load_struct(address, SparseArguments)
    cache, rows, tile = v.load_struct(arguments.cache, KvCache), v.load(arguments.row_layout), head_tile(heads)
    most = (index.chosen + 1) * index.block + 2 * _SEGMENT
    tokens = _Tokens(v.scratch(4 * most), v.scratch(4 * most), v.scratch(4 * most), v.scratch(4 * most))
    queries = _QueryTile(v, heads, tokens)
    for task in v.range(first, last):
        row, first_head = task % rows, task // rows * tile
        position, table_start = place_of(v, cache, row)
        complete = (position + 1) // index.block
        blocks = chosen_blocks(v, index, arguments.candidates + row * (2 * index.candidate_bytes), complete)
        count = complete.at_most(index.chosen)
        visible = count * index.block + (position + 1) % index.block
        # The position's own block follows the chosen ones, and pads the list.
        for place in v.range(0, count + 2 * _SEGMENT // index.block):
            block = v.load_index(blocks, place.at_most(count - 1).at_least(0)).where(
                place < count, position // index.block
            )
            start = block * index.block
            page = head_address(v, cache, heads, first_head // heads.group, table_start + start // PAGE)
            tokens.set(v, heads, place * index.block, index.block, page, start % PAGE)
        offset = first_head * (4 * heads.size)
        queries.start(arguments.queries + row * arguments.query_stride + offset, scale)
        for segment in v.range(0, visible, _SEGMENT):
            queries.attend(segment, (visible - segment).at_most(_SEGMENT))
        queries.finish(arguments.out + row * arguments.out_stride + offset)


@dataclass(frozen=True)
class _Tokens:
    """The list of a row's tokens, as the addresses of four tables."""

    keys: Value  # an address for each pair
    values: Value
    key_scales: Value  # a float32 for each token
    value_scales: Value

    def set(self, v: Simd, heads: HeadShape, first: Value, count: int, page: Value, slot: Value) -> None:
        for token in range(0, count, 2):
            keys = page + (slot + token) * (2 * heads.size) + KEYS
            v.store(self.keys + 4 * (first + token), keys)
            v.store(self.values + 4 * (first + token), keys + heads.key_bytes)
        for table, scales in ((self.key_scales, page), (self.value_scales, page + SCALE_BYTES)):
            v.store(table + 4 * first, v.load(scales + 2 * slot, I16, count).to(I32, signed=False) << 16)


class _QueryTile:
    def __init__(self, v: Simd, heads: HeadShape, tokens: _Tokens) -> None:
        self._v, self._heads, self._tokens, self._count = v, heads, tokens, head_tile(heads)
        self._codes = v.scratch(heads.size // 2 * _LINE)  # as [pair of dimensions][head]
        self._scores, self._weights = v.scratch(_SEGMENT * _LINE), v.scratch(_SEGMENT // 2 * _LINE)
        self._outputs = v.scratch(self._count * 4 * heads.size)
        # Each has a float32 for each head.
        self._scales, self._maxima, self._sums, self._rescales, self._weight_scales = (
            v.scratch(_LINE) for _ in range(5)
        )

    def start(self, source: Value, scale: float) -> None:
        v, heads = self._v, self._heads
        for at, size in ((self._codes, heads.size // 2 * _LINE), (self._outputs, self._count * 4 * heads.size)):
            for offset in v.range(0, size, _LINE):
                v.store(at + offset, v.zeros())
        for at, value in ((self._scales, 0.0), (self._sums, 0.0), (self._maxima, INITIAL_MAXIMUM)):
            v.store(at, v.constant(value, F32, LANES))
        for head in v.range(0, self._count):
            own, vectors = encode(v, heads, source + head * (4 * heads.size), heads.query_parts[0])
            v.store(self._scales + 4 * head, own * (LOG2_E * scale))
            for start, codes in vectors:
                for lane in range(codes.lanes // 2):
                    v.store(self._codes + 4 * head + start * (_LINE // 2) + lane * _LINE, codes.bitcast(I32).lane(lane))

    def attend(self, first: Value, count: Value) -> None:
        """Take `count` tokens of the list, from `first` on."""
        v = self._v
        at_once = min(1 << v.pair_tile.bit_length() - 1, LANES)
        for start in v.range(0, count, at_once):
            self._score(first + start, at_once, self._scores + start * _LINE)
        self._weigh(first, count)
        heads, vectors = _largest_divisor(self._count, min(v.pair_tile, 6)), self._heads.size // LANES
        strip = _largest_divisor(vectors, min(v.pair_tile // heads, 4))
        for vector in v.range(0, vectors, strip):
            for head in v.range(0, self._count, heads):
                self._add_values(first, count, head, heads, vector, strip)

    def finish(self, out: Value) -> None:
        v, size = self._v, self._heads.size
        for head in v.range(0, self._count):
            factor = 1.0 / v.load(self._sums + 4 * head, F32)
            for at in v.range(head * (4 * size), (head + 1) * (4 * size), _LINE):
                v.store(out + at, v.load_f32(self._outputs + at) * factor)

    def _score(self, first: Value, count: int, out: Value) -> None:
        """Meanwhile it prefetches these tokens' values, and the keys that are a segment further on."""
        v, tokens, key_bytes = self._v, self._tokens, 2 * self._heads.size
        pairs = [v.load(tokens.keys + 4 * (first + token)) for token in range(0, count, 2)]
        totals = [v.variable(v.constant(0, I32, LANES)) for _ in range(count)]
        for line in v.range(0, key_bytes, _LINE):
            for pair in v.range(first, first + count, 2):
                for table in (tokens.values, tokens.keys + 4 * _SEGMENT):
                    for half in (0, _LINE):
                        v.prefetch(v.load(table + 4 * pair) + 2 * line + half)
            for offset in v.range(line, line + _LINE, 4):
                codes = v.load(self._codes + offset * LANES, I16, 2 * LANES)
                for token, total in enumerate(totals):
                    factors = v.load(pairs[token // 2] + offset + token % 2 * key_bytes, I32)
                    total.set(v.dot_pairs(total.get(), codes, factors))
        for token, total in enumerate(totals):
            own = v.load(tokens.key_scales + 4 * (first + token), F32)
            v.store(out + token * _LINE, total.get().to(F32) * own * v.load_f32(self._scales))

    def _weigh(self, first: Value, count: Value) -> None:
        """Turn a segment's scores into the codes of its weights, each with its value's scale folded in."""
        v, old = self._v, self._v.load_f32(self._maxima)
        highest = v.variable(old)
        for token in v.range(0, count):
            highest.set(highest.get().at_least(v.load_f32(self._scores + token * _LINE)))
        maxima = whole(highest.get())
        rescales = rescaling(v, old, maxima)
        sums, largest = v.variable(v.load_f32(self._sums) * rescales), v.variable(v.constant(0, I32, LANES))
        for token in v.range(0, count):
            exponents = v.load_f32(self._scores + token * _LINE) - maxima
            weights = v.zeros().where(exponents < MIN_EXPONENT, v.exp2(exponents, rough=True))
            scaled = weights * v.load(self._tokens.value_scales + 4 * (first + token), F32)
            sums.set(sums.get() + weights)
            largest.set(largest.get().at_least(scaled.bitcast(I32) & 0x7FFFFFFF))  # so a NaN reaches the output
            v.store(self._scores + token * _LINE, scaled)
        with v.when((count % 2).differs(0)):
            v.store(self._scores + count * _LINE, v.zeros())
        scales = largest.get().bitcast(F32) * (1 / _LARGEST_WEIGHT)
        factors = (1.0 / scales).where(scales > SMALLEST_SCALE, 0.0)
        for token in v.range(0, count, 2):
            low, high = (v.round_to_int(v.load_f32(self._scores + (token + at) * _LINE) * factors) for at in (0, 1))
            v.store(self._weights + token * (_LINE // 2), low | high << 16)
        places = self._maxima, self._sums, self._rescales, self._weight_scales
        for at, value in zip(places, (maxima, sums.get(), rescales, scales), strict=True):
            v.store(at, value)

    def _add_values(self, first: Value, count: Value, head: Value, heads: int, vector: Value, vectors: int) -> None:
        v = self._v
        totals = [[v.variable(v.constant(0, I32, LANES)) for _ in range(vectors)] for _ in range(heads)]
        for token in v.range(0, count, 2):
            values = v.load(self._tokens.values + 4 * (first + token)) + vector * _LINE
            lines = [v.load(values + index * _LINE, I16, 2 * LANES) for index in range(vectors)]
            for index, row in enumerate(totals):
                weights = v.load(self._weights + token * (_LINE // 2) + 4 * (head + index), I32)
                for total, line in zip(row, lines, strict=True):
                    total.set(v.dot_pairs(total.get(), line, weights))
        for index, row in enumerate(totals):
            rescale, scale = (v.load(at + 4 * (head + index), F32) for at in (self._rescales, self._weight_scales))
            for offset, total in enumerate(row):
                at = self._outputs + (head + index) * (4 * self._heads.size) + (vector + offset) * _LINE
                v.store(at, v.fma(total.get().to(F32), scale, v.load_f32(at) * rescale))
