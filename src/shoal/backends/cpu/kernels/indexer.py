"""Sparse attention's indexer: its part of the KV cache, and the choice of a query's blocks. See `Indexer`.

After a layer's KV heads, a page has these for the indexer:

    keys         float16, as [token][dimension], before the norm and RoPE
    block keys   float16, as [run of `block` dimensions][block][dimension], so that a vector has a run of each block
    rotations    float32, as [block][cos, sin][frequency], of each block's first token

A query's blocks are scored in *parts*, each of which keeps its best as *candidates*. Where there are several parts,
attention chooses again among their candidates. A score is never negative, so its bits are compared as an integer.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.sizing import PAGE
from shoal.backends.cpu.kernels.kv_cache import HeadReader, HeadShape, HeadSource, KvCache
from shoal.jit.code import I32, I64, Value
from shoal.jit.simd import LANES, Simd
from shoal.models.parts import Heads

T = TypeVar("T")

_PART = 16384


@dataclass(frozen=True)
class IndexShape:
    heads: int
    size: int
    block: int
    chosen: int
    rotary_dims: int
    offset: int  # of its part of a layer's page
    part: int  # blocks, at least `chosen`
    parts: int  # in the longest context

    @staticmethod
    def of(heads: Heads, context: int) -> "IndexShape":
        assert heads.indexer and heads.rope
        own, offset = heads.indexer, heads.kv_count * HeadShape.of(heads).head_bytes
        parts = max(1, -(-(context // own.block) // _PART))
        return IndexShape(
            own.heads, own.size, own.block, own.chosen, 2 * len(heads.rope.frequencies), offset, _PART, parts
        )

    @property
    def page_blocks(self) -> int:
        return PAGE // self.block

    @property
    def block_keys(self) -> int:
        return 2 * PAGE * self.size

    @property
    def rotations(self) -> int:
        return self.block_keys + 2 * self.page_blocks * self.size

    @property
    def candidate_bytes(self) -> int:
        """Of one row's scores, as int32, with room for a vector's read. Its blocks follow, and take as many."""
        return 4 * (self.parts * self.chosen + LANES)

    def page(self, v: Simd, cache: KvCache[Value], entry: Value) -> Value:
        return cache.base + v.load_index(cache.page_tables, entry) * cache.page_stride + self.offset


class IndexArguments(NamedTuple, Generic[T]):
    cache: T  # a `KvCache`
    source: T  # a `HeadSource`: the keys, or for `score_blocks` the queries after their norm and RoPE
    candidates: T


def place_of(v: Simd, cache: KvCache[Value], row: Value) -> tuple[Value, Value]:
    """A row's position, and where its sequence starts in the page tables."""
    return v.load_index(cache.row_info, 2 * row), v.load_index(cache.row_info, 2 * row + 1)


def store_keys(v: Simd, address: Value, first: Value, last: Value, *, shape: IndexShape, rope_by_row: bool) -> None:
    """A task is a row."""
    arguments = v.load_struct(address, IndexArguments)
    cache, keys = v.load_struct(arguments.cache, KvCache), v.load_struct(arguments.source, HeadSource)
    for row in v.range(first, last):
        position, table_start = place_of(v, cache, row)
        page, slot = shape.page(v, cache, table_start + position // PAGE), position % PAGE
        for start in v.range(0, shape.size, LANES):
            key = v.load_f32(keys.rows + row * keys.stride + 4 * start)
            v.store(page + 2 * (slot * shape.size + start), v.to_half(key))
        with v.when((slot % shape.block).equals(0)):
            angles = keys.rope_table + (row if rope_by_row else position) * (4 * shape.rotary_dims)
            for start, lanes in v.slices(shape.rotary_dims):
                at = page + shape.rotations + 4 * (slot // shape.block * shape.rotary_dims + start)
                v.store(at, v.load_f32(angles + 4 * start, lanes))


def pool_keys(v: Simd, address: Value, first: Value, last: Value, *, shape: IndexShape, epsilon: float) -> None:
    """Make the key of each block that the step completes. A task is a row, which acts if it is a block's last."""
    arguments = v.load_struct(address, IndexArguments)
    cache, keys = v.load_struct(arguments.cache, KvCache), v.load_struct(arguments.source, HeadSource)
    floats, zero = v.scratch(4 * shape.size), v.constant(0)
    for row in v.range(first, last):
        position, table_start = place_of(v, cache, row)
        with v.when(((position + 1) % shape.block).equals(0)):
            page, block = shape.page(v, cache, table_start + position // PAGE), position % PAGE // shape.block
            for start in v.range(0, shape.size, LANES):
                total = v.zeros()
                for token in range(shape.block):
                    total += v.load_f16(page + 2 * ((block * shape.block + token) * shape.size + start))
                v.store(floats + 4 * start, total * (1 / shape.block))
            mean = HeadSource(floats, zero, keys.norm_weight, page + shape.rotations)
            HeadReader(v, mean, zero, zero, shape.size, epsilon).write(floats, block, shape.rotary_dims, shape.size)
            for start in v.range(0, shape.size, shape.block):
                at = page + shape.block_keys + 2 * (start * shape.page_blocks + block * shape.block)
                v.store(at, v.to_half(v.load_f32(floats + 4 * start, shape.block)))


def score_blocks(v: Simd, address: Value, first: Value, last: Value, *, shape: IndexShape) -> None:
    """A task is one part for one row. It leaves its candidates in the order of their positions."""
    arguments = v.load_struct(address, IndexArguments)
    cache, queries = v.load_struct(arguments.cache, KvCache), v.load_struct(arguments.source, HeadSource)
    tile = max(count for count in range(1, min(v.float_tile, 4) + 1) if shape.heads % count == 0)  # of heads
    pages = 2 if v.float_tile >= 2 * tile else 1
    scores = v.scratch(4 * (shape.part + 2 * LANES))
    for task in v.range(first, last):
        row, part = task // shape.parts, task % shape.parts
        position, table_start = place_of(v, cache, row)
        count = ((position + 1) // shape.block - part * shape.part).at_most(shape.part).at_least(0)
        entry, used = (
            table_start + part * (shape.part // shape.page_blocks),
            (count + (shape.page_blocks - 1)) // shape.page_blocks,
        )
        for page in v.range(0, used, pages):
            addresses = [shape.page(v, cache, entry + (page + ahead).at_most(used - 1)) for ahead in range(2 * pages)]
            keys = [each + shape.block_keys for each in addresses]
            totals = _page_scores(v, shape, tile, queries.rows + row * queries.stride, keys[:pages], keys[pages:])
            for index, total in enumerate(totals):
                bits = total.shuffle(range(0, LANES, shape.block)).bitcast(I32) & 0x7FFFFFFF  # a NaN comes first
                v.store(scores + 4 * (page + index) * shape.page_blocks, bits)
        out = arguments.candidates + row * (2 * shape.candidate_bytes) + part * (4 * shape.chosen)

        def keep(place: Value, index: Value, out: Value = out, part: Value = part) -> None:
            v.store(out + 4 * place, v.load(scores + 4 * index, I32))
            v.store(out + 4 * place + shape.candidate_bytes, (part * shape.part + index).to(I32))

        keep_best(v, scores, count, shape.chosen, keep)


def _page_scores(
    v: Simd, shape: IndexShape, tile: int, query: Value, keys: list[Value], following: list[Value]
) -> list[Value]:
    """For each page, a vector with each block's score in the first of that block's lanes."""
    totals, repeated = [v.variable(v.zeros()) for _ in keys], [lane % shape.block for lane in range(LANES)]
    for head in v.range(0, shape.heads, tile):
        sums = [[v.variable(v.zeros()) for _ in keys] for _ in range(tile)]
        for start in v.range(0, shape.size, shape.block):
            offset = start * (2 * shape.page_blocks)
            runs = [v.load_f16(at + offset) for at in keys]
            for at in following:
                v.prefetch(at + offset)
            for index, row in enumerate(sums):
                factors = v.load_f32(query + 4 * ((head + index) * shape.size + start), shape.block).shuffle(repeated)
                for each, run in zip(row, runs, strict=True):
                    each.set(v.fma(run, factors, each.get()))
        for row in sums:
            for each, total in zip(row, totals, strict=True):
                product = each.get()
                for level in range(shape.block.bit_length() - 1):
                    product += product.shuffle([lane ^ 1 << level for lane in range(LANES)])
                total.set(total.get() + product.at_least(0.0))
    return [total.get() for total in totals]


def keep_best(v: Simd, scores: Value, count: Value, most: int, keep: Callable[[Value, Value], None]) -> None:
    """Emit `keep(place, index)` for the `most` highest of some int32, in order. Ties go to the lowest index.

    It is also called for an index that is not kept, and then again for the same place. It writes a vector after them.
    """
    v.store(scores + 4 * count, v.constant(-1, I32, LANES))

    def count_from(least: Value) -> Value:
        total = v.variable(v.constant(0, I32, LANES))
        for start in v.range(0, count, LANES):
            total.set((total.get() + 1).where(v.load(scores + 4 * start, I32, LANES) >= least, total.get()))
        return v.sum_of_integers(total.get()).to(I64)

    lowest = v.variable(v.constant(0, I32))  # that is kept, found a bit at a time
    for step in v.range(0, count.coerce(31).where(count > most, 0)):
        trial = lowest.get() | (count.coerce(1 << 30) >> step).to(I32)
        lowest.set(trial.where(count_from(trial) >= most, lowest.get()))
    higher = count_from(lowest.get() + 1).where(lowest.get() < 0x7FFFFFFF, 0)
    ties, place, index = v.variable(most - higher), v.variable(0), v.variable(0)
    with v.loop() as break_if:
        break_if((place.get() >= most) | (index.get() >= count))
        score = v.load(scores + 4 * index.get(), I32)
        is_tie = score.equals(lowest.get())
        keep(place.get(), index.get())
        place.set((place.get() + 1).where((score > lowest.get()) | (is_tie & (ties.get() > 0)), place.get()))
        ties.set((ties.get() - 1).where(is_tie, ties.get()))
        index.set(index.get() + 1)


def chosen_blocks(v: Simd, shape: IndexShape, candidates: Value, complete: Value) -> Value:
    """The address of the int32 blocks that a row sees, from its candidates and its count of complete blocks."""
    blocks = candidates + shape.candidate_bytes
    if shape.parts == 1:
        return blocks
    scores, best = v.scratch(shape.candidate_bytes), v.scratch(4 * shape.chosen)
    count = complete // shape.part * shape.chosen + (complete % shape.part).at_most(shape.chosen)
    for start in v.range(0, count, LANES):  # a copy, since other threads read the same row
        v.store(scores + 4 * start, v.load(candidates + 4 * start, I32, LANES))
    keep_best(v, scores, count, shape.chosen, lambda place, at: v.store(best + 4 * place, v.load(blocks + 4 * at, I32)))
    return best
