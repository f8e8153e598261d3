"""From a tensor's rows to planes and metadata, in any format."""

import numpy as np

from shoal.backends.cpu.formats import BLOCK, PANEL, PLANES, FloatFormat, Format, blocks_in
from shoal.backends.cpu.repacking import narrow, wide
from shoal.backends.cpu.repacking.reader import Array, GgufBlockReader
from shoal.checkpoints.blocks import Bytes, block_shape

_SECTIONS = wide.SECTIONS | narrow.SECTIONS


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
        reader = GgufBlockReader(rows.reshape(panels, PANEL, -1, block_shape(format.name)[1]))
        *sections, lines = _SECTIONS[format.name](reader)
        metadata = np.concatenate([_bytes(section).reshape(len(section), -1) for section in sections], axis=1)
    run = format.plane_bytes * (PLANES if format.bits < PLANES else 1)
    return _bytes(lines).reshape(-1, PLANES, run).swapaxes(0, 1), metadata


def _bytes(array: Array) -> Bytes:
    return np.ascontiguousarray(array).view(np.uint8)
