"""Causal attention over ragged batches and paged keys, and the kernel that rotates and stores those keys.

A layer's part of a page is [keys and values, heads, positions, size]. The softmax starts afresh at fixed positions, and
these *partitions* are merged in order. In a small step each has a thread block of its own, which fills the card.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import triton
import triton.language as tl

from shoal.backends.common.step_tables import Indices, StepTables, visible_ends
from shoal.backends.torch.kernels import UNFUSED, is_amd
from shoal.backends.torch.kernels.pointwise import padded, strided
from shoal.models.parts import Heads

_SMALL_STEP = 128  # tokens
_ENOUGH_THREAD_BLOCKS = 256
_MOST_PARTIAL_BYTES = 128 << 20
_STORED_VALUES = 1024  # in a tile

# By whether the card is AMD's and by a key's size, the last fields of an `AttentionShape`. Larger ones spill registers.
_TILES = {
    (False, 64): (64, 64, 32, 64, 4, 2),
    (False, 128): (128, 128, 32, 64, 4, 2),
    (False, 256): (256, 256, 32, 16, 4, 2),
    (False, 512): (32, 256, 32, 16, 8, 2),
    (True, 64): (64, 64, 32, 64, 4, 1),
    (True, 128): (64, 128, 16, 64, 4, 1),
    (True, 256): (64, 256, 32, 16, 4, 1),
    (True, 512): (64, 256, 32, 16, 4, 1),
}


@dataclass(frozen=True)
class AttentionShape:
    """One layer's constants. For each of a few tokens, a tile has a row for `group` query heads of one KV head.

    A key has `lead` dimensions, which is 0 except in latent attention, followed by as many as a value has.
    """

    heads: int
    kv_heads: int
    size: int
    lead: int
    is_latent: bool
    window: int
    cap: float  # `Heads.score_cap`, or 0
    page: int
    chunk: int  # the dimensions of a key that are multiplied at once
    slab: int  # the dimensions of the values that one thread block sums
    keys: int  # in a tile
    prompt_rows: int  # in a tile of a large step
    warps: int
    stages: int

    @staticmethod
    def of(heads: Heads, page: int) -> "AttentionShape":
        width, size, is_latent = padded(heads.size), heads.value_size, heads.latent_size is not None
        chunk, slab, *rest = _TILES[is_amd(), min(max(width, 64), 512)]
        layer = heads.count, heads.kv_count, size, heads.size - size, is_latent, heads.window or 1 << 30
        return AttentionShape(*layer, heads.score_cap or 0.0, page, min(chunk, width), min(slab, padded(size)), *rest)

    @cached_property
    def group(self) -> int:
        return next(count for count in range(16, 0, -1) if self.heads // self.kv_heads % count == 0)

    @property
    def partition(self) -> int:
        """Positions. One request has at least a thread block for each 128."""
        return 128 * min(self.heads // self.group, 4)

    @property
    def page_values(self) -> int:
        return self.page * self.kv_heads * (self.lead + self.size) * (1 if self.is_latent else 2)

    def tile_rows(self, tokens: int) -> int:
        return 16 if tokens <= _SMALL_STEP else self.prompt_rows


def _options() -> dict[str, int]:
    """Without a limit, NVIDIA's assembler may spill a few registers to fit one more thread block."""
    return {**UNFUSED} if is_amd() else {**UNFUSED, "maxnreg": 255}


def tiles_of(size: int, step: StepTables) -> Indices:
    """For each tile of at most `size` tokens: its first row, its token count, its first position and its page table."""
    tiles = []
    for span, first, table in zip(step.spans, step.first_rows, step.first_entries, strict=False):
        count = len(span.tokens)
        tiles += [(first + at, min(size, count - at), span.start + at, table) for at in range(0, count, size)]
    return np.array(tiles, np.int32)


def ends_of(bidirectional: bool, step: StepTables) -> Indices:
    return np.array(
        [end for span in step.spans for end in visible_ends(span, bidirectional_images=bidirectional)], np.int32
    )


@dataclass(frozen=True)
class HeadInput:
    """Queries, keys or values, with what is done to each head."""

    x: torch.Tensor | None
    weight: torch.Tensor | None  # of an RMS norm
    epsilon: float
    rotations: torch.Tensor | None  # [tokens, cosines and then sines]


def rotate_and_store(
    inputs: tuple[HeadInput, ...], pool: torch.Tensor, slots: torch.Tensor, shape: AttentionShape
) -> torch.Tensor:
    """Returns the queries. `slots` has each row's place in the pool plus one, or 0 for a row that is only padding."""
    query = inputs[0]
    assert query.x is not None
    result, half = query.x.new_empty(query.x.shape), 0 if query.rotations is None else query.rotations.shape[1] // 2
    arrays = [part for each in inputs for part in (*strided(each.x), each.weight, each.epsilon, each.rotations)]
    width = padded(shape.lead + shape.size)
    tiles = (
        -(-len(result) * width // _STORED_VALUES),
        shape.heads + shape.kv_heads * sum(each.x is not None for each in inputs[1:]),
    )
    sizes = shape, half, width, _STORED_VALUES // width
    prepare_heads[tiles](*arrays, result, pool, pool.stride(0), slots, len(result), *sizes, **_options())
    return result


def attend(
    query: torch.Tensor,
    pool: torch.Tensor,
    sinks: torch.Tensor | None,
    tables: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    longest: int,
    scale: float,
    shape: AttentionShape,
) -> torch.Tensor:
    """`tables` are the tiles, each row's end, and the page tables. No sequence is longer than `longest`."""
    (tiles, ends, pages), rows, heads = tables, shape.tile_rows(len(query)), len(query) * shape.heads
    result, grid = query.new_empty(len(query), shape.heads * shape.size), (len(tiles), shape.heads // shape.group)
    parts = min(-(-longest // shape.partition), (shape.window + len(query)) // shape.partition + 2)
    if grid[0] * grid[1] >= _ENOUGH_THREAD_BLOCKS or 4 * heads * parts * shape.size > _MOST_PARTIAL_BYTES:
        parts = 1
    sums = query.new_empty(heads * parts, shape.size, dtype=torch.float32)
    softmaxes = query.new_empty(heads * parts, 2, dtype=torch.float32) if parts > 1 else None
    shared, slabs = (sinks, result, sums, softmaxes, tiles, ends, parts), -(-shape.size // shape.slab)
    own = query, pool, pool.stride(0), pages, scale, shape, rows
    launch = {"num_warps": shape.warps, "num_stages": shape.stages}
    attend_tiles[(*grid, parts * slabs)](*shared, *own, **launch, **_options())
    if parts > 1:
        merge_partitions[(*grid, -(-shape.size // 32))](*shared, shape, rows, **UNFUSED)
    return result


@triton.jit(do_not_specialize=["count"])
def prepare_heads(
    query: tl.tensor,
    query_stride: tl.tensor,
    query_weight: tl.tensor,
    query_epsilon: tl.tensor,
    query_rotations: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    key_weight: tl.tensor,
    key_epsilon: tl.tensor,
    key_rotations: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    value_weight: tl.tensor,
    value_epsilon: tl.tensor,
    value_rotations: tl.tensor,
    result: tl.tensor,
    pool: tl.tensor,
    page_stride: tl.tensor,
    slots: tl.tensor,
    count: tl.tensor,
    S: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = S.lead + S.size
    token, column = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    head, is_inside = tl.program_id(1), (token < count) & (column < SIZE)
    if head < S.heads:
        source = query + token * query_stride + head * SIZE
        x = _prepared(source, query_weight, query_epsilon, query_rotations, token, column, is_inside, SIZE, HALF)
        tl.store(result + (token * S.heads + head) * SIZE + column, x, is_inside)
    elif key is not None:
        head, slot = head - S.heads, tl.load(slots + token, token < count, 0) - 1
        target = pool + (slot // S.page).to(tl.int64) * page_stride + (head * S.page + slot % S.page) * SIZE + column
        if head < S.kv_heads:
            source = key + token * key_stride + head * SIZE
            x = _prepared(source, key_weight, key_epsilon, key_rotations, token, column, is_inside, SIZE, HALF)
            tl.store(target, x, is_inside & (slot >= 0))
        elif value is not None:
            source = value + token * value_stride + (head - S.kv_heads) * SIZE
            x = _prepared(source, value_weight, value_epsilon, value_rotations, token, column, is_inside, SIZE, HALF)
            tl.store(target, x, is_inside & (slot >= 0))


@triton.jit
def _prepared(
    source: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    rotations: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    is_inside: tl.tensor,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """A head of each token, after its norm and RoPE."""
    x = tl.load(source + column, is_inside, 0.0).to(tl.float32)
    if weight is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        x *= factor * tl.load(weight + column, column < SIZE, 0.0).to(tl.float32)
    if rotations is not None:
        turns, other = is_inside & (column < 2 * HALF), (column + HALF) % (2 * HALF)
        partner = tl.load(source + other, turns, 0.0).to(tl.float32)
        if weight is not None:
            partner *= factor * tl.load(weight + other).to(tl.float32)
        angle = rotations + token * 2 * HALF + column % HALF
        cos, sin = tl.load(angle, turns, 1.0), tl.load(angle + HALF, turns, 0.0)
        x = x * cos + tl.where(column < HALF, -partner, partner) * sin
    return x


@triton.jit
def _tile(tiles: tl.tensor, ends: tl.tensor, S: tl.constexpr, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each row its head, its index among all heads, and its first and end positions. Then those of the tile."""
    tile = tiles + 4 * tl.program_id(0)
    first, count, start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    token, head = tl.arange(0, ROWS) // S.group, S.group * tl.program_id(1) + tl.arange(0, ROWS) % S.group
    end = tl.load(ends + first + token, token < count, 0)
    low = tl.maximum(start - S.window + 1, 0)
    return head, (first + token) * S.heads + head, start + token - S.window + 1, end, low, tl.max(end)


@triton.jit
def _first_softmax(sinks: tl.tensor, head: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its peak and its total. The peak starts finite, since a row may see none of the first keys."""
    if sinks is None:
        peak, total = tl.full(head.shape, -1e30, tl.float32), tl.zeros(head.shape, tl.float32)
    else:
        peak, total = tl.load(sinks + head).to(tl.float32), tl.full(head.shape, 1.0, tl.float32)
    return peak, total


@triton.jit
def _merged(
    peak: tl.tensor,
    total: tl.tensor,
    summed: tl.tensor,
    own_peak: tl.tensor,
    own_total: tl.tensor,
    own_sum: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """A softmax with one more partition. One of which the row sees nothing changes no bit."""
    higher = tl.maximum(peak, own_peak)
    old, new = tl.exp(peak - higher), tl.exp(own_peak - higher)
    summed = tl.fma(own_sum, tl.broadcast_to(new[:, None], summed.shape), summed * old[:, None])
    return higher, tl.fma(own_total, new, total * old), summed


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b. Warps divide the first operand's rows, so with only 16 all would do the same work."""
    if a.shape[0] == 16:
        total = tl.trans(tl.dot(tl.trans(b), tl.trans(a), tl.trans(total), input_precision="ieee"))
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["parts"])
def attend_tiles(
    sinks: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    softmaxes: tl.tensor,
    tiles: tl.tensor,
    ends: tl.tensor,
    parts: tl.tensor,
    query: tl.tensor,
    pool: tl.tensor,
    page_stride: tl.tensor,
    pages: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """With `softmaxes`, a thread block leaves one partition to `merge_partitions`. Otherwise it merges them all."""
    WIDTH: tl.constexpr = S.lead + S.size
    head, row, begin, end, low, high = _tile(tiles, ends, S, ROWS)
    pages += tl.load(tiles + 4 * tl.program_id(0) + 3)
    pool += S.group * tl.program_id(1) // (S.heads // S.kv_heads) * S.page * WIDTH
    part, dimension = tl.program_id(2) % parts, tl.program_id(2) // parts * S.slab + tl.arange(0, S.slab)[None, :]
    is_row, column = (end > 0)[:, None], tl.arange(0, S.chunk)[None, :]
    is_inside = is_row & (dimension < S.size)
    if S.chunk >= WIDTH:
        queries = tl.load(query + row[:, None] * WIDTH + column, is_row & (column < WIDTH), 0.0)
    peak, total = _first_softmax(sinks, head)
    first = (low // S.partition + part) * S.partition
    stop = high if softmaxes is None else tl.minimum(high, first + 1)
    for start in tl.range(first, stop, S.partition, disable_licm=True):
        own_peak, own_totals = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS, 16], tl.float32)
        own_sum = tl.zeros([ROWS, S.slab], tl.float32)
        for at in range(tl.maximum(start, low // S.keys * S.keys), tl.minimum(start + S.partition, high), S.keys):
            position = at + tl.arange(0, S.keys)
            is_known = (position >= low) & (position < high)
            page = tl.load(pages + position // S.page, is_known, 0).to(tl.int64)
            stored, is_stored = pool + (page * page_stride + position % S.page * WIDTH)[:, None], is_known[:, None]
            scores = tl.zeros([ROWS, S.keys], tl.float32)
            for offset in range(0, WIDTH, S.chunk):
                is_column = offset + column < WIDTH
                if S.chunk < WIDTH:  # too many for the registers
                    queries = tl.load(query + row[:, None] * WIDTH + offset + column, is_row & is_column, 0.0)
                key = tl.load(stored + offset + column, is_stored & is_column, 0.0)
                scores = _product(queries, tl.trans(key), scores)
            stored += S.lead if S.is_latent else S.kv_heads * S.page * WIDTH
            value = tl.load(stored + dimension, is_stored & (dimension < S.size), 0.0)
            is_seen = (position[None, :] >= begin[:, None]) & (position[None, :] < end[:, None])
            scores *= scale
            if S.cap > 0:
                scores = S.cap * (2 * tl.sigmoid(scores * (2 / S.cap)) - 1)
            scores = tl.where(is_seen, scores, float("-inf"))
            higher = tl.maximum(own_peak, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - higher[:, None]).to(value.dtype), tl.exp(own_peak - higher)[:, None]
            own_sum = _product(weights, value, own_sum * rescale)
            # The order of `tl.sum` would depend on the tile's shape, and that of a product doesn't.
            ones = tl.full([S.keys, 16], 1.0, value.dtype)
            own_peak, own_totals = higher, _product(weights, ones, own_totals * rescale)
        # `start` is never negative. Using it keeps these addresses from being computed early, and held in registers.
        own_row = row + (start >> 31)
        place = own_row * parts + part
        if softmaxes is None:  # the sum so far waits in memory, for the same reason
            tl.debug_barrier()
            summed = tl.load(sums + place[:, None] * S.size + dimension, is_inside & (start > first), 0.0)
            peak, total, own_sum = _merged(peak, total, summed, own_peak, tl.max(own_totals, 1), own_sum)
            tl.debug_barrier()
        else:
            tl.store(softmaxes + 2 * place, own_peak, end > 0)
            tl.store(softmaxes + 2 * place + 1, tl.max(own_totals, 1), end > 0)
        if softmaxes is None and start + S.partition >= high:
            attended = own_sum / tl.maximum(total, 1e-30)[:, None]
            tl.store(result + own_row[:, None] * S.size + dimension, attended, is_inside)
        else:
            tl.store(sums + place[:, None] * S.size + dimension, own_sum, is_inside)


@triton.jit(do_not_specialize=["parts"])
def merge_partitions(
    sinks: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    softmaxes: tl.tensor,
    tiles: tl.tensor,
    ends: tl.tensor,
    parts: tl.tensor,
    S: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, row, _, end, low, high = _tile(tiles, ends, S, ROWS)
    dimension = tl.program_id(2) * 32 + tl.arange(0, 32)[None, :]
    is_inside = (end > 0)[:, None] & (dimension < S.size)
    peak, total = _first_softmax(sinks, head)
    summed = tl.zeros([ROWS, 32], tl.float32)
    for part in tl.range(0, tl.cdiv(high, S.partition) - low // S.partition, loop_unroll_factor=4):
        place = row * parts + part
        own_peak, own_total = (
            tl.load(softmaxes + 2 * place, end > 0, 0.0),
            tl.load(softmaxes + 2 * place + 1, end > 0, 0.0),
        )
        own_sum = tl.load(sums + place[:, None] * S.size + dimension, is_inside, 0.0)
        peak, total, summed = _merged(peak, total, summed, own_peak, own_total, own_sum)
    tl.store(result + row[:, None] * S.size + dimension, summed / tl.maximum(total, 1e-30)[:, None], is_inside)
