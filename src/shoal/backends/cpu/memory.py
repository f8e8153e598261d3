"""Aligned memory that the operating system commits on first use."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes, numa_nodes
from shoal.checkpoints.blocks import Bytes

_HUGE_PAGE = 2 << 20
_NUMA_SYSCALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}  # mbind and get_mempolicy, which libc doesn't wrap
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3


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
    if sys.platform == "linux" and alignment == _HUGE_PAGE and len(nodes := numa_nodes()) > 1:
        interleave(whole, nodes)
    start = -address(whole) % alignment
    return whole[start : start + size]


def interleave(region: Bytes, nodes: Sequence[int]) -> bool:
    """Spread untouched pages evenly over NUMA nodes. False if the system refuses, or numactl has set a policy.

    Left alone, a page lies on the node that touched it first, and that node's memory may serve all the threads.
    """
    if not (numbers := _NUMA_SYSCALLS.get(platform.machine())):
        return False
    mbind, get_mempolicy = numbers
    syscall, policy = ctypes.CDLL(None).syscall, np.zeros(1, np.int32)
    syscall.argtypes = [ctypes.c_long] * 7
    if syscall(get_mempolicy, address(policy), 0, 0, 0, 0, 0) or policy[0] != _MPOL_DEFAULT:
        return False
    mask = np.packbits(np.isin(np.arange((max(nodes) // 64 + 1) * 64), nodes), bitorder="little")
    return not syscall(mbind, address(region), region.size, _MPOL_INTERLEAVE, address(mask), 8 * mask.size + 1, 0)


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data
