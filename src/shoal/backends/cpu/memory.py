"""Aligned memory that the operating system commits on first use."""

import mmap
import sys
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes
from shoal.checkpoints.blocks import Bytes

_HUGE_PAGE = 2 << 20


def allocate(size: int) -> Bytes:
    """Zeroed bytes, on huge pages where there are any. They return to the system with the last view of them."""
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else mmap.PAGESIZE
    try:
        if sys.platform == "win32":
            region = mmap.mmap(-1, size + alignment)
        else:
            region = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise OutOfMemoryError(
            f"the system refused {format_bytes(size)} of memory; use a smaller model, or lower --kv-tokens"
        ) from None
    if hasattr(mmap, "MADV_HUGEPAGE") and alignment == _HUGE_PAGE:
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    start = -address(whole) % alignment
    return whole[start : start + size]


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data
