"""Rearranges a tensor's rows from GGUF's blocks into the panels that `formats` describes.

The 16 rows of a panel are interleaved first, so that all bit manipulation runs over long arrays.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.formats import BLOCK, PANEL, PLANES, FloatFormat, Format, blocks_in
from shoal.checkpoints.blocks import Bytes, block_shape

_Array = NDArray[Any]  # [super-blocks of all panels, items, 16 rows]

_LOW_BITS, _NIBBLES = np.uint32(0x01010101), np.uint32(0x0F0F0F0F)


def repack(rows: Bytes, format: Format, panels: int) -> tuple[Bytes, Bytes]:
    """Turn [rows, bytes] into planes, as [4, blocks of all panels, bytes], and metadata. Padding is zeros."""
    if len(rows) < panels * PANEL:
        rows = np.pad(rows, [(0, panels * PANEL - len(rows)), (0, 0)])
    if isinstance(format, FloatFormat):
        values = rows.view(f"u{format.bits // 8}")
        if missing := blocks_in(values.shape[1]) * BLOCK - values.shape[1]:
            values = np.pad(values, [(0, 0), (0, missing)])
        lines, metadata = values.reshape(panels, PANEL, -1).swapaxes(1, 2), np.empty(0, np.uint8)
    else:
        reader = _BlockReader(rows.reshape(panels, PANEL, -1, block_shape(format.name)[1]))
        *sections, lines = _SECTIONS[format.name](reader)
        metadata = np.concatenate([_bytes(section).reshape(len(section), -1) for section in sections], axis=1)
    run = format.plane_bytes * (PLANES if format.bits < PLANES else 1)
    return _bytes(lines).reshape(-1, PLANES, run).swapaxes(0, 1), metadata


def _bytes(array: _Array) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8)


class _BlockReader:
    """Reads the fields of GGUF blocks in order."""

    def __init__(self, blocks: Bytes) -> None:
        self._blocks = blocks  # [panels, 16 rows, super-blocks, bytes]
        self._offset = 0

    def take(self, count: int, kind: type[np.generic] = np.uint32) -> _Array:
        start, self._offset = self._offset, self._offset + count * np.dtype(kind).itemsize
        field = self._blocks[..., start : self._offset].view(kind)
        return np.ascontiguousarray(field.transpose(0, 2, 3, 1)).reshape(-1, count, PANEL)

    def float16(self) -> _Array:
        return self.take(1, np.uint16)


# Reads one format. It returns the sections of a super-block's metadata in order, and then the lines for the planes.
_Sections = Callable[[_BlockReader], list[_Array]]


def _spread(nibbles: _Array) -> _Array:
    """Move each of a uint32's four lowest bits to the lowest bit of one of its bytes."""
    spread_bits: _Array = (nibbles & 15) * np.uint32(0x00204081) & _LOW_BITS
    return spread_bits


def _bit_pairs(reader: _BlockReader) -> _Array:
    """The K-quants' 64 bytes of 2-bit fields, as [super-blocks, blocks, 8 quads, rows]."""
    shifts = np.arange(0, 8, 2, dtype=np.uint32)[:, None, None]
    pairs: _Array = reader.take(16).reshape(-1, 2, 1, 8, PANEL) >> shifts & np.uint32(0x03030303)
    return pairs.reshape(-1, 8, 8, PANEL)


def _single_bits(reader: _BlockReader) -> _Array:
    """The K-quants' 32 bytes of 1-bit fields, as [super-blocks, blocks, 8 quads, rows]."""
    bits: _Array = reader.take(8)[:, None] >> np.arange(8, dtype=np.uint32)[:, None, None] & _LOW_BITS
    return bits


# Formats of 4 bits a weight or more


def _plain(float16s: int, lines: int) -> _Sections:
    """For a format whose codes are already in the order that the planes need."""
    return lambda reader: [*(reader.float16() for _ in range(float16s)), reader.take(lines)]


def _q5(float16s: int) -> _Sections:
    def sections(reader: _BlockReader) -> list[_Array]:
        factors, fifth_bits = [reader.float16() for _ in range(float16s)], reader.take(1)
        by_quad = sum(_spread(fifth_bits >> 4 * quad) << quad for quad in range(8))  # bit j belongs to column j
        return [*factors, np.asarray(by_quad), reader.take(4)]

    return sections


def _nibble_lines(quads: _Array) -> _Array:
    """Pack 4-bit codes, as [super-blocks, blocks, 8 quads, rows], into each block's four lines."""
    lines: _Array = quads[:, :, :4] | quads[:, :, 4:] << 4
    return lines


def _k_with_minimum(bits: int) -> _Sections:
    """For Q4_K and Q5_K."""

    def sections(reader: _BlockReader) -> list[_Array]:
        scale, minimum = reader.float16(), reader.float16() ^ np.uint16(0x8000)  # the file's minimum is subtracted
        a, b, c = (reader.take(4, np.uint8) for _ in range(3))
        multipliers = [a & 63, c & 15 | a >> 6 << 4, b & 63, c >> 4 | b >> 6 << 4]
        fifth_bits = _single_bits(reader) if bits == 5 else None
        # Each 32 bytes hold one block in their low nibbles and the next in their high ones.
        pairs = reader.take(32).reshape(-1, 4, 1, 8, PANEL)
        lines = _nibble_lines(
            np.concatenate([pairs & _NIBBLES, pairs >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL)
        )
        if fifth_bits is None:
            return [scale, minimum, *multipliers, lines]
        high_lines = np.bitwise_or.reduce(fifth_bits << np.arange(8, dtype=np.uint32)[:, None], axis=2)
        return [scale, minimum, *multipliers, high_lines, lines]

    return sections


def _q6_k(reader: _BlockReader) -> list[_Array]:
    # Each half of a super-block has four blocks: two in the low nibbles of 64 bytes, two in the high ones.
    low = reader.take(32).reshape(-1, 2, 2, 8, PANEL)
    nibbles = np.concatenate([low & _NIBBLES, low >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL)
    quads = (nibbles | _bit_pairs(reader) << 4).reshape(-1, 8, 2, 4, PANEL)
    lines = quads[:, :, :, :3] | quads[:, :, :, 3:] << np.array([[6], [4], [2]], np.uint32) & np.uint32(0xC0C0C0C0)
    multipliers = reader.take(16, np.uint8)
    return [reader.float16(), multipliers, lines[:, :, :, 2].copy(), lines[:, :, :, :2].reshape(-1, 8, 4, PANEL)]


def _iq4_xs(reader: _BlockReader) -> list[_Array]:
    scale, high, low = reader.float16(), reader.float16(), reader.take(1)
    block = np.arange(8, dtype=np.uint32)[:, None]
    multipliers = (low >> 4 * block & 15 | (high >> 2 * block & 3) << 4).astype(np.int8) - 32
    return [scale, multipliers, reader.take(32)]


# Formats of under 4 bits a weight

_BYTES = np.arange(256, dtype=np.uint32)
_SIGN_BITS = _spread(_BYTES) << 3 | _spread(_BYTES >> 4) << 7  # moves a byte of signs to the bits of a block's octet 0
# Where a file stores seven signs, the eighth makes the number of minus signs even.
_EVEN_SIGN_BITS = _SIGN_BITS[_BYTES[:128] | (np.bitwise_count(_BYTES[:128]) & 1) << 7]


def _q2_k(reader: _BlockReader) -> list[_Array]:
    multipliers, quads = reader.take(16, np.uint8), _bit_pairs(reader)
    scale, minimum = reader.float16(), reader.float16() ^ np.uint16(0x8000)  # the file's minimum is subtracted
    lines = quads[:, :, 0:4:2] | quads[:, :, 1:4:2] << 4 | quads[:, :, 4::2] << 2 | quads[:, :, 5::2] << 6
    return [scale, minimum, multipliers, lines]


def _q3_k(reader: _BlockReader) -> list[_Array]:
    top, low = _single_bits(reader), _bit_pairs(reader)
    quads = low | top << 2
    lines = quads[:, :, 0:6:2] | quads[:, :, 1:6:2] << 3
    lines[:, :, :2] |= low[:, :, 6:] << 6
    lines[:, :, 2] |= top[:, :, 6] << 6 | top[:, :, 7] << 7
    nibbles, tops = reader.take(8, np.uint8), reader.take(4, np.uint8)
    high = np.concatenate([tops >> shift & 3 for shift in (0, 2, 4, 6)], axis=1)
    multipliers = (np.concatenate([nibbles & 15, nibbles >> 4], axis=1) | high << 4).view(np.int8) - 32
    return [reader.float16(), multipliers, lines]


def _paired(nibbles: _Array) -> _Array:
    """Pack 4-bit multipliers two to a byte."""
    paired: _Array = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8)
    return paired


def _with_signs(indices: _Array, octets: _Array) -> _Array:
    """Each block's low bytes of indices, and then its line of signs. `octets` are entries of `_SIGN_BITS`."""
    octets = octets.reshape(-1, 4, PANEL)
    signs = octets[:, 0] | octets[:, 1] >> 1 | octets[:, 2] >> 2 | octets[:, 3] >> 3
    return np.concatenate([indices.astype(np.uint8, copy=False).reshape(len(signs), -1), signs.view(np.uint8)], axis=1)


def _fields(words: _Array, bits: int) -> _Array:
    """The four lowest fields of each word, as [super-blocks, words, 4, rows]."""
    fields: _Array = words[:, :, None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype)[:, None] & (1 << bits) - 1
    return fields


def _iq2_xxs(reader: _BlockReader) -> list[_Array]:
    scale, words = reader.float16(), reader.take(16)
    indices, rest = _fields(words[:, ::2], 8), words[:, 1::2]
    return [scale, _paired(rest >> 28), _with_signs(indices, _EVEN_SIGN_BITS[_fields(rest, 7)])]


def _iq2_xs(reader: _BlockReader) -> list[_Array]:
    scale, words = reader.float16(), reader.take(32, np.uint16)
    ninth = words >> 8 & 1
    high = (ninth[:, ::4] | ninth[:, 1::4] << 1 | ninth[:, 2::4] << 2 | ninth[:, 3::4] << 3).astype(np.uint8)
    return [scale, reader.take(8, np.uint8), high, _with_signs(words, _EVEN_SIGN_BITS[words >> 9])]


def _iq2_s(reader: _BlockReader) -> list[_Array]:
    scale = reader.float16()
    indices, signs, high, multipliers = (reader.take(count, np.uint8) for count in (32, 32, 8, 8))
    return [scale, multipliers, high, _with_signs(indices, _SIGN_BITS[signs])]


def _iq3_xxs(reader: _BlockReader) -> list[_Array]:
    scale, indices, rest = reader.float16(), reader.take(64, np.uint8), reader.take(8)
    return [scale, _paired(rest >> 28), _with_signs(indices, _EVEN_SIGN_BITS[_fields(rest, 7)])]


def _iq3_s(reader: _BlockReader) -> list[_Array]:
    scale = reader.float16()
    indices, high, signs, multipliers = (reader.take(count, np.uint8) for count in (64, 8, 32, 4))
    return [scale, multipliers, high, _with_signs(indices, _SIGN_BITS[signs])]


def _iq1_s(reader: _BlockReader) -> list[_Array]:
    scale, indices, rest = reader.float16(), reader.take(32, np.uint8), reader.take(8, np.uint16)
    high = _fields(rest, 3) | (rest >> 15 << 3)[:, :, None]  # one offset's sign serves the whole block
    return [scale, _paired(rest >> 12 & 7), _paired(high.reshape(-1, 32, PANEL)), indices]


def _iq1_m(reader: _BlockReader) -> list[_Array]:
    indices, high, words = reader.take(32, np.uint8), reader.take(16, np.uint8), reader.take(4, np.uint16)
    scale = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)[:, None], axis=1)
    return [scale, _paired(_fields(words, 3).reshape(-1, 16, PANEL)), high, indices]


_SECTIONS: dict[str, _Sections] = {
    "Q4_0": _plain(float16s=1, lines=4),
    "Q4_1": _plain(float16s=2, lines=4),
    "Q5_0": _q5(float16s=1),
    "Q5_1": _q5(float16s=2),
    "Q8_0": _plain(float16s=1, lines=8),
    "Q4_K": _k_with_minimum(bits=4),
    "Q5_K": _k_with_minimum(bits=5),
    "Q6_K": _q6_k,
    "IQ4_NL": _plain(float16s=1, lines=4),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda reader: [reader.take(1, np.uint8), reader.take(4)],
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
