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
from shoal.backends.torch.kernels.pointwise import padded, strided
from shoal.models.parts import Heads

_SMALL_STEP = 128  # tokens
_ENOUGH_THREAD_BLOCKS = 256
_MOST_PARTIAL_BYTES = 128 << 20
_STORED_TOKENS = 8  # in a tile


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
    page: int

    @staticmethod
    def of(heads: Heads, page: int) -> "AttentionShape":
        lead, is_latent = heads.size - heads.value_size, heads.latent_size is not None
        return AttentionShape(
            heads.count, heads.kv_count, heads.value_size, lead, is_latent, heads.window or 1 << 30, page
        )

    @cached_property
    def group(self) -> int:
        return next(count for count in range(16, 0, -1) if self.heads // self.kv_heads % count == 0)

    @cached_property
    def padded_size(self) -> int:
        return padded(self.size)

    @cached_property
    def padded_lead(self) -> int:
        return padded(self.lead)

    @property
    def keys(self) -> int:
        """In a tile."""
        return 32 if self.padded_size <= 128 else 16

    @property
    def partition(self) -> int:
        """Positions. One request has at least a thread block for each 128."""
        return 128 * min(self.heads // self.group, 4)

    @property
    def page_values(self) -> int:
        return self.page * self.kv_heads * (self.lead + self.size) * (1 if self.is_latent else 2)

    def tile_rows(self, tokens: int) -> int:
        return 16 if tokens <= _SMALL_STEP or self.padded_size > 256 else 64 if self.padded_size <= 128 else 32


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
    tiles = (
        -(-len(result) // _STORED_TOKENS),
        shape.heads + shape.kv_heads * sum(each.x is not None for each in inputs[1:]),
    )
    sizes = shape, half, padded(shape.lead + shape.size), _STORED_TOKENS
    prepare_heads[tiles](*arrays, result, pool, pool.stride(0), slots, len(result), *sizes)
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
    (tiles, ends, pages), rows = tables, shape.tile_rows(len(query))
    result, grid = query.new_empty(len(query), shape.heads * shape.size), (len(tiles), shape.heads // shape.group)
    parts = min(-(-longest // shape.partition), (shape.window + len(query)) // shape.partition + 2)
    size = len(query) * shape.heads * parts
    is_split = parts > 1 and grid[0] * grid[1] < _ENOUGH_THREAD_BLOCKS and 4 * size * shape.size <= _MOST_PARTIAL_BYTES
    sums, softmaxes = (
        query.new_empty(size, each, dtype=torch.float32) if is_split else None for each in (shape.size, 2)
    )
    shared = sinks, result, sums, softmaxes, tiles, ends, parts
    launch = {"num_warps": 4 if rows * shape.padded_size <= 2048 else 8, "num_stages": 2}
    attend_tiles[(*grid, parts if is_split else 1)](
        *shared, query, pool, pool.stride(0), pages, scale, shape, rows, **launch
    )
    if is_split:
        merge_partitions[(*grid, -(-shape.size // 32))](*shared, shape, rows)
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
    WIDTH: tl.constexpr = S.lead + S.size
    head, row, begin, end, low, high = _tile(tiles, ends, S, ROWS)
    pages += tl.load(tiles + 4 * tl.program_id(0) + 3)
    pool += S.group * tl.program_id(1) // (S.heads // S.kv_heads) * S.page * WIDTH
    dimension, lead = tl.arange(0, S.padded_size)[None, :], tl.arange(0, S.padded_lead)[None, :]
    is_inside = (end > 0)[:, None] & (dimension < S.size)
    queries = tl.load(query + row[:, None] * WIDTH + S.lead + dimension, is_inside, 0.0)
    if S.lead:
        query_leads = tl.load(query + row[:, None] * WIDTH + lead, (end > 0)[:, None] & (lead < S.lead), 0.0)
    peak, total = _first_softmax(sinks, head)
    summed, first = tl.zeros([ROWS, S.padded_size], tl.float32), (low // S.partition + tl.program_id(2)) * S.partition
    for start in range(first, high if sums is None else tl.minimum(high, first + 1), S.partition):
        own_peak, own_totals = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS, 16], tl.float32)
        own_sum = tl.zeros([ROWS, S.padded_size], tl.float32)
        for at in range(tl.maximum(start, low // S.keys * S.keys), tl.minimum(start + S.partition, high), S.keys):
            position = at + tl.arange(0, S.keys)
            is_known = (position >= low) & (position < high)
            page = tl.load(pages + position // S.page, is_known, 0).to(tl.int64)
            stored = pool + (page * page_stride + position % S.page * WIDTH)[:, None]
            is_stored = is_known[:, None] & (dimension < S.size)
            key = tl.load(stored + S.lead + dimension, is_stored, 0.0)
            scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
            if S.lead:
                key_leads = tl.load(stored + lead, is_known[:, None] & (lead < S.lead), 0.0)
                scores = tl.dot(query_leads, tl.trans(key_leads), scores, input_precision="ieee")
            value = key if S.is_latent else tl.load(stored + S.kv_heads * S.page * WIDTH + dimension, is_stored, 0.0)
            is_seen = (position[None, :] >= begin[:, None]) & (position[None, :] < end[:, None])
            scores = tl.where(is_seen, scores * scale, float("-inf"))
            higher = tl.maximum(own_peak, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - higher[:, None]).to(key.dtype), tl.exp(own_peak - higher)[:, None]
            own_sum = tl.dot(weights, value, own_sum * rescale, input_precision="ieee")
            # The order of `tl.sum` would depend on the tile's shape, and that of a product doesn't.
            ones = tl.full([S.keys, 16], 1.0, key.dtype)
            own_peak, own_totals = higher, tl.dot(weights, ones, own_totals * rescale, input_precision="ieee")
        if sums is None:
            peak, total, summed = _merged(peak, total, summed, own_peak, tl.max(own_totals, 1), own_sum)
        else:
            place = row * parts + tl.program_id(2)
            tl.store(sums + place[:, None] * S.size + dimension, own_sum, is_inside)
            tl.store(softmaxes + 2 * place, own_peak, end > 0)
            tl.store(softmaxes + 2 * place + 1, tl.max(own_totals, 1), end > 0)
    if sums is None:
        tl.store(result + row[:, None] * S.size + dimension, summed / tl.maximum(total, 1e-30)[:, None], is_inside)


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
