"""Rearranges a checkpoint's rows into the panels that `formats` describes.

Rows are interleaved first, so that all bit manipulation runs over long arrays of uint32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.formats import BLOCK, PANEL, PLANES, FloatFormat, Format, blocks_in
from shoal.checkpoints.blocks import Bytes, block_shape

Array = NDArray[Any]  # [super-blocks of all panels, items, 16 rows]

_NIBBLES = np.uint32(0x0F0F0F0F)
_LOW_BITS = np.uint32(0x01010101)


def repack(rows: Bytes, format: Format, panels: int) -> tuple[Bytes, Bytes]:
    """[rows, bytes] to the planes, as [4, blocks of all panels, bytes], and the metadata. Padding is zeros."""
    if len(rows) < panels * PANEL:
        rows = np.pad(rows, [(0, panels * PANEL - len(rows)), (0, 0)])
    if isinstance(format, FloatFormat):
        values = rows.view(f"u{format.bits // 8}")
        if missing := blocks_in(values.shape[1]) * BLOCK - values.shape[1]:
            values = np.pad(values, [(0, 0), (0, missing)])
        lines, metadata = values.reshape(panels, PANEL, -1).swapaxes(1, 2), np.empty(0, np.uint8)
    else:
        *sections, lines = _SECTIONS[format.name](
            _GgufBlockReader(rows.reshape(panels, PANEL, -1, block_shape(format.name)[1]))
        )
        metadata = np.concatenate([_bytes(section).reshape(len(section), -1) for section in sections], axis=1)
    return _bytes(lines).reshape(-1, PLANES, format.plane_bytes).swapaxes(0, 1), metadata


def _bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8)


class _GgufBlockReader:
    """Reads the fields of GGUF blocks in order."""

    def __init__(self, blocks: Bytes) -> None:
        self._blocks = blocks  # [panels, 16 rows, super-blocks, bytes]
        self._offset = 0

    def take(self, count: int, kind: type[np.generic] = np.uint32) -> Array:
        start, self._offset = self._offset, self._offset + count * np.dtype(kind).itemsize
        field = self._blocks[..., start : self._offset].view(kind)
        return np.ascontiguousarray(field.transpose(0, 2, 3, 1)).reshape(-1, count, PANEL)

    def float16(self) -> Array:
        return self.take(1, np.uint16)


def _plain(float16s: int, lines: int) -> Callable[[_GgufBlockReader], list[Array]]:
    """For a format whose codes are already in the order that the planes need."""
    return lambda reader: [*(reader.float16() for _ in range(float16s)), reader.take(lines)]


def _q5(float16s: int) -> Callable[[_GgufBlockReader], list[Array]]:
    def sections(reader: _GgufBlockReader) -> list[Array]:
        factors, fifth_bits = [reader.float16() for _ in range(float16s)], reader.take(1)
        # Bit j belongs to column j. The multiplication spreads a quad's four bits over four bytes.
        spread = sum(((fifth_bits >> 4 * quad & 15) * np.uint32(0x00204081) & _LOW_BITS) << quad for quad in range(8))
        return [*factors, np.asarray(spread), reader.take(4)]

    return sections


def _nibble_lines(quads: Array) -> Array:
    """Pack 4-bit codes, as [super-blocks, blocks, 8 quads, rows], into each block's four lines."""
    lines: Array = quads[:, :, :4] | quads[:, :, 4:] << 4
    return lines


def _k_with_minimum(bits: int) -> Callable[[_GgufBlockReader], list[Array]]:
    """For Q4_K and Q5_K."""

    def sections(reader: _GgufBlockReader) -> list[Array]:
        scale, minimum = reader.float16(), reader.float16() ^ np.uint16(0x8000)  # the file's minimum is subtracted
        a, b, c = (reader.take(4, np.uint8) for _ in range(3))
        multipliers = [a & 63, c & 15 | a >> 6 << 4, b & 63, c >> 4 | b >> 6 << 4]
        fifth_bits = reader.take(8) if bits == 5 else None
        # Each 32 bytes hold one block in their low nibbles and the next in their high ones.
        pairs = reader.take(32).reshape(-1, 4, 1, 8, PANEL)
        lines = _nibble_lines(
            np.concatenate([pairs & _NIBBLES, pairs >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL)
        )
        if fifth_bits is None:
            return [scale, minimum, *multipliers, lines]
        by_block = fifth_bits[:, None] >> np.arange(8, dtype=np.uint32)[:, None, None] & _LOW_BITS
        high_lines = np.bitwise_or.reduce(by_block << np.arange(8, dtype=np.uint32)[:, None], axis=2)
        return [scale, minimum, *multipliers, high_lines, lines]

    return sections


def _q6_k(reader: _GgufBlockReader) -> list[Array]:
    # Each half of a super-block has four blocks: two in the low nibbles of 64 bytes, two in the high ones.
    low = reader.take(32).reshape(-1, 2, 2, 8, PANEL)
    nibbles = np.concatenate([low & _NIBBLES, low >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL)
    shifts = np.arange(0, 8, 2, dtype=np.uint32)
    high_bits = reader.take(16).reshape(-1, 2, 1, 8, PANEL) >> shifts[:, None, None] & np.uint32(0x03030303)
    high_lines = np.bitwise_or.reduce(high_bits.reshape(-1, 8, 2, 4, PANEL) << shifts[:, None], axis=3)
    multipliers = reader.take(16, np.uint8)
    return [reader.float16(), multipliers, high_lines, _nibble_lines(nibbles)]


def _iq4_xs(reader: _GgufBlockReader) -> list[Array]:
    scale, high, low = reader.float16(), reader.float16(), reader.take(1)
    block = np.arange(8, dtype=np.uint32)[:, None]
    multipliers = (low >> 4 * block & 15 | (high >> 2 * block & 3) << 4).astype(np.int8) - 32
    return [scale, multipliers, reader.take(32)]


# Each gives the sections of a super-block's metadata in order, and then the lines for the planes.
_SECTIONS: dict[str, Callable[[_GgufBlockReader], list[Array]]] = {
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
}
