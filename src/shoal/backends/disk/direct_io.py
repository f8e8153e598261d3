"""I/O that goes round the page cache, on Linux. A copy through it would take a few percent of a busy server's time."""

import errno
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from shoal.checkpoints.blocks import Bytes

BLOCK = 4096  # addresses, offsets and lengths must all be multiples of this
_SPARE_BUFFERS = 2


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def aligned(size: int) -> Bytes:
    whole = np.empty(size + BLOCK, np.uint8)
    return whole[-whole.ctypes.data % BLOCK :][:size]


def aligned_buffers(sizes: Sequence[int], room: Bytes | None = None) -> list[Bytes]:
    """Each is padded with zeros. They lie end to end from the start of `room`, which is new unless given."""
    room, buffers, start = aligned(sum(map(padded, sizes))) if room is None else room, [], 0
    for size in sizes:
        buffers.append(room[start : (start := start + padded(size))])
        buffers[-1][size:] = 0
    return buffers


class SpareRoom:
    """Aligned memory that is used again, since faulting it in costs more than filling it. It suits any thread."""

    def __init__(self) -> None:
        self._spare: deque[Bytes] = deque(maxlen=_SPARE_BUFFERS)
        self._given_back_at = 0.0

    def take(self, size: int) -> Bytes:
        """At least so many bytes."""
        with suppress(IndexError):
            while len(room := self._spare.pop()) < size:
                pass
            return room
        return aligned(1 << (size - 1).bit_length())  # so that it seldom grows. What is never touched costs nothing.

    def give_back(self, room: Bytes) -> None:
        self._given_back_at = time.monotonic()
        self._spare.append(room)

    def free(self, idle_seconds: float = 0) -> None:
        if time.monotonic() >= self._given_back_at + idle_seconds:
            self._spare.clear()


def open_direct(path: str, flags: int) -> int:
    """An opener for an unbuffered `open`. A file that it creates is private."""
    try:
        return os.open(path, flags | getattr(os, "O_DIRECT", 0), 0o600)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which a file system without it gives
            raise
    return os.open(path, flags, 0o600)
