"""Turns a tile of a packed matrix into floats. `packing/formats.py` describes the layout, which is the CPU's too.

A *quad* is an int32 with four codes. Threads that read neighbouring rows read neighbouring words.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import triton
import triton.language as tl

from shoal.backends.common.step_tables import Indices
from shoal.backends.packing.formats import Format, GridFormat, IntegerFormat, grid_codes


@dataclass(frozen=True)
class Packing:
    """A `Format` as a kernel's constant."""

    name: str
    bits: int
    plane_bytes: int
    is_float: bool = True
    zero_point: int = 0  # of the codes that `_quads` gives, or of the codebook's entries
    has_minimum: bool = False
    super_block_blocks: int = 1
    sub_blocks: int = 1
    multiplier_bits: int = 0
    header_bytes: int = 0
    high_bytes: int = 0
    low_codebook: int = 0  # the first eight entries, a byte for each
    high_codebook: int = 0
    index_quads: int = 0  # in a grid format, the quads for each index
    high_index_bits: int = 0
    unit: float = 1

    @staticmethod
    @cache
    def of(format: Format) -> "Packing":
        if not isinstance(format, IntegerFormat):
            return Packing(format.name, format.bits, format.plane_bytes)
        grid = format if isinstance(format, GridFormat) else None
        is_biased = format.bits == 8 or bool(format.codebook)  # signed codes get 128 added
        steps = 2 if format.zero_point % 1 else 1  # IQ1's codes are doubled, to have a whole zero point
        entries = bytes(128 + each - int(format.zero_point) for each in (() if grid else format.codebook))
        return Packing(
            format.name,
            format.bits,
            format.plane_bytes,
            is_float=False,
            zero_point=128 if is_biased else int(format.zero_point * steps),
            has_minimum=format.has_minimum,
            super_block_blocks=format.super_block_blocks,
            sub_blocks=format.sub_blocks,
            multiplier_bits=format.multiplier_bits,
            header_bytes=format.header_bytes,
            high_bytes=format.high_bytes,
            low_codebook=int.from_bytes(entries[:8], "little"),
            high_codebook=int.from_bytes(entries[8:], "little"),
            index_quads=grid.index_columns // 4 if grid else 0,
            high_index_bits=grid.index_bits - 8 if grid else 0,
            unit=grid.unit / steps if grid else 1,
        )


def grid_quads(format: GridFormat) -> Indices:
    """The quads of each index, as magnitudes if the format has signs."""
    codes = grid_codes(format)
    values = np.array(format.codebook)[codes] - format.zero_point if format.has_signs else 2 * codes
    return values.astype(np.uint8).view(np.int32).ravel()


@triton.jit
def unpacked(
    planes: tl.tensor,
    plane_stride: tl.tensor,
    metadata: tl.tensor,
    grid: tl.tensor,
    panel: tl.tensor,
    lane: tl.tensor,
    block: tl.tensor,
    P: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """Float32 of [rows, 32 x blocks]. A row is a lane of a panel, and has `BLOCKS`. The arrays are int32."""
    SHAPE: tl.constexpr = (panel.shape[0], 32 * block.shape[0])
    panel, lane, block = panel[:, None, None], lane[:, None, None], block[None, :, None]
    if P.is_float:
        SIZE: tl.constexpr = P.bits // 8
        column = tl.arange(0, 32)[None, None, :]
        KIND: tl.constexpr = tl.float32 if SIZE == 4 else tl.float16 if P.name == "F16" else tl.uint16
        at = column // 8 * plane_stride * (4 // SIZE) + (panel * BLOCKS + block) * 128 + column % 8 * 16 + lane
        values = tl.load(planes.to(tl.pointer_type(KIND)) + at)
        if P.name == "BF16":
            values = (values.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        values = values.to(tl.float32)
    else:
        SUPER: tl.constexpr = P.super_block_blocks
        header = (panel * (BLOCKS // SUPER) + block // SUPER) * (P.header_bytes + SUPER * P.high_bytes)
        high = header + P.header_bytes + block % SUPER * P.high_bytes
        if P.bits < 4:
            start = block % 4 * plane_stride + (panel * BLOCKS + block // 4 * 4) * (P.plane_bytes // 4)
        else:
            start = (panel * BLOCKS + block) * (P.plane_bytes // 4)
        if P.index_quads:
            quads = _grid_quads(planes, start, metadata, high, grid, lane, P)
        else:
            quads = _quads(planes + start + lane, plane_stride, metadata + high // 4 + lane, P)
        if P.low_codebook:
            a, b = _entry(quads, P), _entry(quads >> 8, P)
            c, d = _entry(quads >> 16, P), _entry(quads >> 24, P)
        else:
            a, b = _code(quads, 0, P), _code(quads, 8, P)
            c, d = _code(quads >> 16, 0, P), _code(quads >> 16, 8, P)
        values = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
        values = tl.reshape(values, [panel.shape[0], block.shape[1], P.sub_blocks, 32 // P.sub_blocks])
        scale = tl.broadcast_to(_factor(metadata, header, block % SUPER, lane, 0, P)[:, :, :, None], values.shape)
        if P.has_minimum:
            minimum = _factor(metadata, header, block % SUPER, lane, 1, P)[:, :, :, None]
            values = tl.fma(values, scale, tl.broadcast_to(minimum, values.shape))
        else:
            values *= scale
    return tl.reshape(values, SHAPE)


@triton.jit
def _code(quads: tl.tensor, BIT: tl.constexpr, P: tl.constexpr) -> tl.tensor:
    """The byte at a bit, less the zero point. It is put in a float's mantissa, since converting is slow."""
    return (quads & 255 << BIT | 150 - BIT << 23).to(tl.float32, bitcast=True) - ((1 << 23 - BIT) + P.zero_point)


@triton.jit
def _entry(codes: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The codebook's value for the lowest four bits."""
    entries = tl.where(codes & 8 == 0, tl.full([], P.low_codebook, tl.uint64), P.high_codebook)
    return _code((entries >> (codes << 3 & 56).to(tl.uint64)).to(tl.int32), 0, P)


@triton.jit
def _field(words: tl.tensor, line: tl.tensor, lane: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A row's field of `SIZE` bytes in the low bits, of the 16 at byte `line`. Only whole words are prefetched."""
    return tl.load(words + line // 4 + lane * SIZE // 4) >> lane * SIZE % 4 * 8


@triton.jit
def _quads(line: tl.tensor, plane_stride: tl.tensor, high_line: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Each block's eight quads, as [rows, blocks, 8]. The pointers are to its first line and its high bits."""
    two, four, eight = tl.arange(0, 2)[None, None, :], tl.arange(0, 4)[None, None, :], tl.arange(0, 8)[None, None, :]
    if P.bits == 8:
        quads = tl.load(line + eight // 2 * plane_stride + eight % 2 * 16) ^ -0x7F7F7F80
    elif P.bits == 6:
        a, b = tl.load(line + 2 * two * plane_stride), tl.load(line + (2 * two + 1) * plane_stride)
        c = tl.load(high_line + two * 16)
        d = a >> 6 & 0x03030303 | b >> 4 & 0x0C0C0C0C | c >> 2 & 0x30303030
        quads = tl.interleave(tl.interleave(a, c), tl.interleave(b, d)) & 0x3F3F3F3F
    elif P.bits == 3:
        a, b, c = tl.load(line), tl.load(line + 16), tl.load(line + 32)
        d, e = a >> 6 & 0x03030303 | c >> 4 & 0x04040404, b >> 6 & 0x03030303 | c >> 5 & 0x04040404
        even = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
        odd = tl.interleave(tl.interleave(a >> 3, c >> 3), tl.interleave(b >> 3, e))
        quads = tl.interleave(even, odd) & 0x07070707
    elif P.bits == 1:
        quads = (tl.load(line) >> eight & 0x01010101) << 1
    elif P.bits == 2:
        words = tl.load(line + two * 16)
        words = tl.interleave(words, words >> 4)
        quads = _concatenated(words, words >> 2) & 0x03030303
    else:
        words = tl.load(line + four * plane_stride)
        quads = _concatenated(words, words >> 4) & 0x0F0F0F0F
        if P.bits == 5:
            quads |= (tl.load(high_line) >> eight & 0x01010101) << 4
    return quads


@triton.jit
def _concatenated(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(a, b), 0, 1, 3, 2), [a.shape[0], a.shape[1], 2 * a.shape[2]])


@triton.jit
def _grid_quads(
    planes: tl.tensor,
    start: tl.tensor,
    metadata: tl.tensor,
    high: tl.tensor,
    grid: tl.tensor,
    lane: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    quad = tl.arange(0, 8)[None, None, :]
    number = quad // P.index_quads
    index = _field(planes + start, number * 16, lane, 1) & 255
    if P.high_index_bits:
        bit = number * P.high_index_bits
        tops = _field(metadata, high + bit // 8 * 16, lane, 1) >> bit % 8
        index |= (tops & (1 << P.high_index_bits) - 1) << 8
    quads = tl.load(grid + index * P.index_quads + quad % P.index_quads)
    if P.bits > 1:
        signs = tl.load(planes + start + (P.bits - 1) * 16 + lane) >> 3 - quad // 2 + quad % 2 * 4 & 0x01010101
        quads = (quads ^ signs * 255) + signs ^ -0x7F7F7F80  # no magnitude is 0, so no byte carries
    return quads


@triton.jit
def _factor(
    metadata: tl.tensor, header: tl.tensor, block: tl.tensor, lane: tl.tensor, WHICH: tl.constexpr, P: tl.constexpr
) -> tl.tensor:
    """Each sub-block's scale if `WHICH` is 0, or its minimum if it is 1. `block` counts within its super-block."""
    FACTORS: tl.constexpr = 2 if P.has_minimum else 1
    if P.name == "MXFP4":
        exponent = _field(metadata, header, lane, 1) & 255
        factor = tl.where(exponent > 1, exponent - 1 << 23, exponent + 1 << 21).to(tl.float32, bitcast=True)
    else:
        at = header + 32 * tl.arange(0, 2)[None, None, :] if P.name == "FP4" else header + WHICH * 32
        factor = _field(metadata, at, lane, 2).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if P.super_block_blocks == 8:
        first, number = header + 32 * FACTORS, block * P.sub_blocks
        number += tl.arange(0, P.sub_blocks)[None, None, :]
        if P.multiplier_bits == 8:
            multiplier = _field(metadata, first + (WHICH * 8 * P.sub_blocks + number) * 16, lane, 1) << 24 >> 24
        else:
            number = number * FACTORS + WHICH
            multiplier = _field(metadata, first + number // 2 * 16, lane, 1) >> number % 2 * 4 & 15
        if P.index_quads:
            factor *= (2 * multiplier + 1).to(tl.float32) * P.unit
        else:
            factor *= multiplier.to(tl.float32)
    return factor
