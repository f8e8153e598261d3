"""Rearranges a checkpoint's rows into the panels that `formats` describes.

Rows are interleaved first, so that all bit twiddling runs over long arrays of 32-bit words.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.formats import BLOCK, PANEL, PLANES, FloatFormat, Format, blocks_in
from shoal.checkpoints.blocks import Bytes, block_shape

Array = NDArray[Any]  # [stretches of all panels, items, 16 rows]

_NIBBLES = np.uint32(0x0F0F0F0F)
_BITS = np.uint32(0x01010101)


def repack(rows: Bytes, format: Format, panels: int) -> tuple[Bytes, Bytes]:
    """[rows, bytes] to the planes, as [4, blocks of all panels, bytes], and the rest. What is missing becomes zeros."""
    if len(rows) < panels * PANEL:
        rows = np.pad(rows, [(0, panels * PANEL - len(rows)), (0, 0)])
    if isinstance(format, FloatFormat):
        values = rows.view(f"u{format.bits // 8}")
        if missing := blocks_in(values.shape[1]) * BLOCK - values.shape[1]:
            values = np.pad(values, [(0, 0), (0, missing)])
        words, rest = values.reshape(panels, PANEL, -1).swapaxes(1, 2), np.empty(0, np.uint8)
    else:
        *sections, words = _SECTIONS[format.name](_Fields(rows.reshape(panels, PANEL, -1, block_shape(format.name)[1])))
        rest = np.concatenate([_bytes(section).reshape(len(section), -1) for section in sections], axis=1)
    return _bytes(words).reshape(-1, PLANES, format.plane_bytes).swapaxes(0, 1), rest


def _bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8)


class _Fields:
    """Reads the fields of GGUF blocks in order."""

    def __init__(self, blocks: Bytes) -> None:
        self._blocks = blocks  # [panels, 16 rows, stretches, bytes]
        self._at = 0

    def take(self, count: int, kind: type[np.generic] = np.uint32) -> Array:
        start, self._at = self._at, self._at + count * np.dtype(kind).itemsize
        field = self._blocks[..., start : self._at].view(kind)
        return np.ascontiguousarray(field.transpose(0, 2, 3, 1)).reshape(-1, count, PANEL)

    def half(self) -> Array:
        return self.take(1, np.uint16)


def _plain(halves: int, words: int) -> Callable[[_Fields], list[Array]]:
    return lambda fields: [*(fields.half() for _ in range(halves)), fields.take(words)]


def _q5(halves: int) -> Callable[[_Fields], list[Array]]:
    def sections(fields: _Fields) -> list[Array]:
        factors, fifth = [fields.half() for _ in range(halves)], fields.take(1)
        # Bit j belongs to column j. The multiplication spreads a step's four bits over four bytes.
        spread = sum(((fifth >> 4 * step & 15) * np.uint32(0x00204081) & _BITS) << step for step in range(8))
        return [*factors, np.asarray(spread), fields.take(4)]

    return sections


def _low_words(steps: Array) -> Array:
    """[stretches, blocks, 8 steps, rows] of nibbles to each block's four words."""
    words: Array = steps[:, :, :4] | steps[:, :, 4:] << 4
    return words


def _k_with_minimum(bits: int) -> Callable[[_Fields], list[Array]]:
    def sections(fields: _Fields) -> list[Array]:
        scale, minimum = fields.half(), fields.half() ^ np.uint16(0x8000)  # the file's minimum is subtracted
        a, b, c = (fields.take(4, np.uint8) for _ in range(3))
        multipliers = [a & 63, c & 15 | a >> 6 << 4, b & 63, c >> 4 | b >> 6 << 4]
        fifth = fields.take(8) if bits == 5 else None
        # Each 32 bytes hold one block in their low nibbles and the next in their high ones.
        pairs = fields.take(32).reshape(-1, 4, 1, 8, PANEL)
        words = _low_words(np.concatenate([pairs & _NIBBLES, pairs >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL))
        if fifth is None:
            return [scale, minimum, *multipliers, words]
        by_block = fifth[:, None] >> np.arange(8, dtype=np.uint32)[:, None, None] & _BITS
        top_words = np.bitwise_or.reduce(by_block << np.arange(8, dtype=np.uint32)[:, None], axis=2)
        return [scale, minimum, *multipliers, top_words, words]

    return sections


def _q6_k(fields: _Fields) -> list[Array]:
    # Each half of a stretch has four blocks: two in the low nibbles of 64 bytes, two in the high ones.
    low = fields.take(32).reshape(-1, 2, 2, 8, PANEL)
    nibbles = np.concatenate([low & _NIBBLES, low >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL)
    shifts = np.arange(0, 8, 2, dtype=np.uint32)
    top = fields.take(16).reshape(-1, 2, 1, 8, PANEL) >> shifts[:, None, None] & np.uint32(0x03030303)
    top_words = np.bitwise_or.reduce(top.reshape(-1, 8, 2, 4, PANEL) << shifts[:, None], axis=3)
    multipliers = fields.take(16, np.uint8)
    return [fields.half(), multipliers, top_words, _low_words(nibbles)]


def _iq4_xs(fields: _Fields) -> list[Array]:
    scale, high, low = fields.half(), fields.half(), fields.take(1)
    block = np.arange(8, dtype=np.uint32)[:, None]
    multipliers = (low >> 4 * block & 15 | (high >> 2 * block & 3) << 4).astype(np.int8) - 32
    return [scale, multipliers, fields.take(32)]


# Each gives the sections of a stretch's rest in order, and then the words for the planes.
_SECTIONS: dict[str, Callable[[_Fields], list[Array]]] = {
    "Q4_0": _plain(halves=1, words=4),
    "Q4_1": _plain(halves=2, words=4),
    "Q5_0": _q5(halves=1),
    "Q5_1": _q5(halves=2),
    "Q8_0": _plain(halves=1, words=8),
    "Q4_K": _k_with_minimum(bits=4),
    "Q5_K": _k_with_minimum(bits=5),
    "Q6_K": _q6_k,
    "IQ4_NL": _plain(halves=1, words=4),
    "IQ4_XS": _iq4_xs,
}
