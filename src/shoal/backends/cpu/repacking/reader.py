"""Reads GGUF blocks with their rows interleaved, so that all bit manipulation runs over long arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu.formats import PANEL
from shoal.checkpoints.blocks import Bytes

Array = NDArray[Any]  # [super-blocks of all panels, items, 16 rows]

LOW_BITS = np.uint32(0x01010101)


class GgufBlockReader:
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


# Gives the sections of a super-block's metadata in order, and then the lines for the planes.
Sections = Callable[[GgufBlockReader], list[Array]]


def spread(nibbles: Array) -> Array:
    """Each of a uint32's four lowest bits, as the lowest bit of one of its bytes."""
    spread_bits: Array = (nibbles & 15) * np.uint32(0x00204081) & LOW_BITS
    return spread_bits


def bit_pairs(reader: GgufBlockReader) -> Array:
    """The K-quants' 64 bytes of 2-bit fields, as [super-blocks, blocks, 8 quads, rows]."""
    shifts = np.arange(0, 8, 2, dtype=np.uint32)[:, None, None]
    pairs: Array = reader.take(16).reshape(-1, 2, 1, 8, PANEL) >> shifts & np.uint32(0x03030303)
    return pairs.reshape(-1, 8, 8, PANEL)


def single_bits(reader: GgufBlockReader) -> Array:
    """The K-quants' 32 bytes of 1-bit fields, in the same shape."""
    bits: Array = reader.take(8)[:, None] >> np.arange(8, dtype=np.uint32)[:, None, None] & LOW_BITS
    return bits
