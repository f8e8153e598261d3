"""Causal attention over ragged batches and paged keys, in Triton."""

import numpy as np
import torch
import triton
import triton.language as tl

from shoal.backends.common.step_tables import Indices, StepTables
from shoal.models.mixers import Attention


def _tile_rows(group: int) -> int:
    """A tile has a row for each query head of one key head, for a few tokens. `tl.dot` needs 16 or more."""
    return max(32, 1 << (group - 1).bit_length())


def tiles_of(step: StepTables, group: int) -> Indices:
    """For each tile: its first row, its tokens, its first position, and where its span's pages start."""
    most, tiles = _tile_rows(group) // group, []
    for span, first, table in zip(step.spans, step.firsts.tolist(), step.page_firsts.tolist(), strict=False):
        count = len(span.tokens)
        tiles += [(first + at, min(most, count - at), span.start + at, table) for at in range(0, count, most)]
    return np.array(tiles, np.int32)


def constants(heads: int, kv_heads: int, size: int, page_size: int, window: int | None) -> dict[str, int]:
    group, padded = heads // kv_heads, max(16, 1 << (size - 1).bit_length())
    shape = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size, "PAGE": page_size, "WINDOW": window or 1 << 30}
    return shape | {"ROWS": _tile_rows(group), "KEYS": 64 if padded <= 128 else 16, "PADDED": padded}


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    tiles: torch.Tensor,
    pages: torch.Tensor,
    page_size: int,
    attention: Attention,
) -> torch.Tensor:
    """`query` is [tokens, heads, size] and the pools are [slots, key heads, size], all contiguous."""
    result, (_, heads, size), kv_heads = torch.empty_like(query), query.shape, keys.shape[1]
    shape = constants(heads, kv_heads, size, page_size, attention.window)
    kernel[len(tiles), kv_heads](query, keys, values, result, tiles, pages, attention.scale, **shape)
    return result


@triton.jit  # type: ignore[untyped-decorator]
def kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    scale: tl.float32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    tile, kv_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    first, count, start, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    token, dimension = tl.arange(0, ROWS) // GROUP, tl.arange(0, PADDED)
    place = ((first + token) * KV_HEADS + kv_head) * GROUP + tl.arange(0, ROWS) % GROUP
    place, is_row = place[:, None] * SIZE + dimension[None, :], (token < count)[:, None] & (dimension < SIZE)[None, :]
    queries = tl.load(query + place, is_row, 0.0)
    # The running softmax. Its peak starts finite, since a row may see none of the first keys.
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    summed = tl.zeros([ROWS, PADDED], tl.float32)
    for low in range(tl.maximum(start - WINDOW + 1, 0), start + count, KEYS):
        position = low + tl.arange(0, KEYS)
        is_known = position < start + count
        slot = tl.load(pages + table + position // PAGE, is_known, 0).to(tl.int64) * PAGE + position % PAGE
        stored = (slot * KV_HEADS + kv_head)[:, None] * SIZE + dimension[None, :]
        is_stored = is_known[:, None] & (dimension < SIZE)[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(keys + stored, is_stored, 0.0))) * scale
        distance = (start + token)[:, None] - position[None, :]
        scores = tl.where((distance >= 0) & (distance < WINDOW), scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        summed = summed * rescale[:, None] + tl.dot(weights.to(queries.dtype), tl.load(values + stored, is_stored, 0.0))
        total = total * rescale + tl.sum(weights, 1)
        peak = higher
    tl.store(result + place, (summed / tl.maximum(total, 1e-30)[:, None]).to(queries.dtype), is_row)
