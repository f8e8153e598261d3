"""Aligned memory that takes no physical pages until it is used."""

import ctypes
import mmap
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes
from shoal._host.linux import numa_nodes
from shoal.checkpoints.blocks import Bytes

if sys.platform == "win32":
    from shoal._host import windows

_HUGE_PAGE = 2 << 20
_NUMA_SYSCALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}  # mbind and get_mempolicy, which libc doesn't wrap
_MPOL_DEFAULT, _MPOL_INTERLEAVE = 0, 3


def allocate(size: int) -> Bytes:
    """Zeroed bytes, on huge pages where there are any. They are unmapped when their last view is dropped."""
    alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else mmap.PAGESIZE
    with _as_out_of_memory(size):
        if sys.platform == "win32":
            region = mmap.mmap(-1, size + alignment)
        else:
            region = mmap.mmap(-1, size + alignment, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE") and alignment == _HUGE_PAGE:
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(region, np.uint8)
    if sys.platform == "linux" and alignment == _HUGE_PAGE and len(nodes := numa_nodes()) > 1:
        interleave(whole, nodes)
    start = -address(whole) % alignment
    return whole[start : start + size]


class EntryPool:
    """Memory for entries of one size, such as KV pages. A model may never use more than the first few.

    Windows commits memory or page file for all that is allocated, used or not. So on Windows a pool starts as a range
    of reserved addresses, and is committed only as far as its entries are used.
    """

    def __init__(self, entries: int, entry_bytes: int) -> None:
        self.size, self._entry_bytes, self._committed = entries * entry_bytes, entry_bytes, 0
        if sys.platform == "win32":
            with _as_out_of_memory(self.size):
                self._data = np.frombuffer(windows.reserve(self.size + _HUGE_PAGE), np.uint8)
        else:
            self._data = allocate(self.size)
        self.address = address(self._data)

    def commit(self, entries: int) -> None:
        """Make the first `entries` entries usable. Call this before a kernel touches them."""
        if sys.platform == "win32" and (needed := entries * self._entry_bytes + mmap.PAGESIZE) > self._committed:
            end = min(needed + _HUGE_PAGE, self._data.size)
            with _as_out_of_memory(end - self._committed):
                windows.commit(self.address + self._committed, end - self._committed)
            self._committed = end

    def first(self, entries: int) -> Bytes:
        self.commit(entries)
        return self._data[: entries * self._entry_bytes]

    def entry(self, index: int) -> Bytes:
        return self.first(index + 1)[index * self._entry_bytes :]


@contextmanager
def _as_out_of_memory(size: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError):
        raise OutOfMemoryError(
            f"the system refused {format_bytes(size)} of memory; use a smaller model, or lower `kv_tokens`", "kv_tokens"
        ) from None


def interleave(region: Bytes, nodes: Sequence[int]) -> bool:
    """Spread untouched pages evenly over NUMA nodes. False if the system refuses, or numactl has set a policy.

    By default a page goes to the node that touches it first, so one node's memory could end up serving every thread.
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
