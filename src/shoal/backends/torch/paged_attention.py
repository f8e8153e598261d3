"""Causal attention over ragged batches and paged keys, in Triton."""

import numpy as np
import torch
import triton
import triton.language as tl

from shoal.backends.common.step_tables import Indices, StepTables
from shoal.models.parts import Heads


def tiles_of(size: int, step: StepTables) -> Indices:
    """For each tile of at most `size` tokens: its first row, its token count, its first position and its page table."""
    tiles = []
    for span, first, table in zip(step.spans, step.first_rows, step.first_entries, strict=False):
        count = len(span.tokens)
        tiles += [(first + at, min(size, count - at), span.start + at, table) for at in range(0, count, size)]
    return np.array(tiles, np.int32)


def constants(heads: Heads, page_size: int) -> dict[str, int]:
    """The kernel's constants. For each of a few tokens, a tile has a row for `GROUP` query heads of one KV head.

    A key has `LEAD` dimensions, which is 0 except in latent attention, followed by as many as a value has.
    """
    lead, padded, sharing = heads.size - heads.value_size, _padded(heads.value_size), heads.count // heads.kv_count
    rows = 32 if padded <= 256 else 16
    return {
        "HEADS": heads.count,
        "KV_HEADS": heads.kv_count,
        "GROUP": next(count for count in range(rows, 0, -1) if sharing % count == 0),
        "SIZE": heads.value_size,
        "PADDED": padded,
        "LEAD": lead,
        "PADDED_LEAD": _padded(lead),
        "IS_LATENT": heads.latent_size is not None,
        "HAS_SINKS": heads.sinks is not None,
        "PAGE": page_size,
        "WINDOW": heads.window or 1 << 30,
        "ROWS": rows,
        "KEYS": 64 if padded <= 128 else 16,
    }


def _padded(size: int) -> int:
    """`tl.dot` needs a power of two, of at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sinks: torch.Tensor | None,
    tiles: torch.Tensor,
    pages: torch.Tensor,
    scale: float,
    shape: dict[str, int],
) -> torch.Tensor:
    """`query` is [tokens, heads, size] and the pools are [slots, key heads, size], all contiguous."""
    result, grid = query.new_empty(*query.shape[:2], shape["SIZE"]), (len(tiles), shape["HEADS"] // shape["GROUP"])
    kernel[grid](query, keys, values, query if sinks is None else sinks, result, tiles, pages, scale, **shape)
    return result


@triton.jit  # type: ignore[untyped-decorator]
def kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    result: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    scale: tl.float32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    LEAD: tl.constexpr,
    PADDED_LEAD: tl.constexpr,
    IS_LATENT: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    PAGE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile, first_head = tiles + 4 * tl.program_id(0), GROUP * tl.program_id(1)
    first, count, start, table = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    token, head = tl.arange(0, ROWS) // GROUP, first_head + tl.arange(0, ROWS) % GROUP
    dimension, lead = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_LEAD)[None, :]
    row, is_row = ((first + token) * HEADS + head)[:, None], (token < count)[:, None]
    queries = tl.load(query + row * (LEAD + SIZE) + LEAD + dimension, is_row & (dimension < SIZE), 0.0)
    if IS_LATENT:
        query_leads = tl.load(query + row * (LEAD + SIZE) + lead, is_row & (lead < LEAD), 0.0)
    # The running softmax. Its peak starts finite, since a row may see none of the first keys.
    if HAS_SINKS:
        peak, total = tl.load(sinks + head).to(tl.float32), tl.full([ROWS], 1.0, tl.float32)
    else:
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    summed = tl.zeros([ROWS, PADDED], tl.float32)
    for low in range(tl.maximum(start - WINDOW + 1, 0), start + count, KEYS):
        position = low + tl.arange(0, KEYS)
        is_known = position < start + count
        slot = tl.load(pages + table + position // PAGE, is_known, 0).to(tl.int64) * PAGE + position % PAGE
        stored = (slot * KV_HEADS + first_head // (HEADS // KV_HEADS))[:, None] * (LEAD + SIZE)
        is_stored = is_known[:, None] & (dimension < SIZE)
        key = tl.load(keys + stored + LEAD + dimension, is_stored, 0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee")
        if IS_LATENT:
            key_leads = tl.load(keys + stored + lead, is_known[:, None] & (lead < LEAD), 0.0)
            scores += tl.dot(query_leads, tl.trans(key_leads), input_precision="ieee")
            value = key
        else:
            value = tl.load(values + stored + dimension, is_stored, 0.0)
        distance = (start + token)[:, None] - position[None, :]
        scores = tl.where((distance >= 0) & (distance < WINDOW), scores * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        summed = summed * rescale[:, None] + tl.dot(weights.to(queries.dtype), value, input_precision="ieee")
        total = total * rescale + tl.sum(weights, 1)
        peak = higher
    attended = (summed / tl.maximum(total, 1e-30)[:, None]).to(queries.dtype)
    tl.store(result + row * SIZE + dimension, attended, is_row & (dimension < SIZE))
