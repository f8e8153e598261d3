"""I/O that goes round the page cache, on Linux. A copy through it would take a few percent of a busy server's time."""

import errno
import os
from collections.abc import Sequence

import numpy as np

from shoal.checkpoints.blocks import Bytes

BLOCK = 4096  # addresses, offsets and lengths must all be multiples of this


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def aligned_buffers(sizes: Sequence[int]) -> list[Bytes]:
    """Each is padded with zeros. They share one allocation, which is large enough for huge pages."""
    whole, buffers = np.empty(sum(map(padded, sizes)) + BLOCK, np.uint8), []
    start = -whole.ctypes.data % BLOCK
    for size in sizes:
        buffers.append(whole[start : (start := start + padded(size))])
        buffers[-1][size:] = 0
    return buffers


def open_direct(path: str, flags: int) -> int:
    """An opener for an unbuffered `open`. A file that it creates is private."""
    try:
        return os.open(path, flags | getattr(os, "O_DIRECT", 0), 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which a file system without it gives
            raise
    return os.open(path, flags, 0o600)
