"""A recorded list of kernel calls, and the buffers that they work in."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common import memory
from shoal.backends.cpu.kernels.quantise import RowLayout, row_layout
from shoal.backends.cpu.threads import KernelCall
from shoal.backends.packing.formats import BLOCK, blocks_in
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.models.parts import Norm

T = TypeVar("T")


class Allocation:
    """Memory for one intermediate result. It is reused for a later result once nothing refers to this object."""

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.address = memory.address(data)


class RowCount:
    """A number of rows that changes with each step. Kernels read it as a `RowLayout`, at a fixed address."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._fields = np.zeros(len(RowLayout._fields), np.int64)
        self.layout_address = self.rows_address = memory.address(self._fields)
        self.groups_address = self.layout_address + 8 * RowLayout._fields.index("groups")

    @property
    def rows(self) -> int:
        return int(self._fields[0])

    def set(self, rows: int) -> None:
        if rows > self.capacity:
            raise ValueError(f"a step has {rows} rows, and this stage holds {self.capacity}")
        self._fields[:] = row_layout(rows)


def row_stride(width: int) -> int:
    return 4 * BLOCK * blocks_in(width) + 64  # the extra cache line spreads a column over the cache's sets


@dataclass(frozen=True)
class Buffer:
    """A range of columns of float32 rows: the array type that the CPU's operators pass to each other.

    A kernel may read a block past the last column, but may find another sequence's NaN there. It may write whole blocks
    to the rows of a new buffer.
    """

    allocation: Allocation
    rows: RowCount
    stride: int  # bytes
    width: int
    first_column: int = 0
    norm: Norm | None = None  # an RMS norm that is still to be applied, by the kernel that reads the buffer

    @property
    def address(self) -> int:
        return self.allocation.address + 4 * self.first_column

    def view(self) -> Floats:
        whole = self.allocation.data.view(np.float32).reshape(self.rows.capacity, -1)
        return whole[:, self.first_column : self.first_column + self.width]


class OpenCall:
    """A place in a list of calls, which can be given another call between steps."""

    def __init__(self, idle: KernelCall[int]) -> None:
        self.idle, self.fields = idle, np.array(idle, np.int64)  # a view of the list, once that has ended

    def set(self, call: KernelCall[int] | None) -> None:
        self.fields[:] = call or self.idle


class Program:
    """Collects kernel calls, and keeps alive everything that they refer to by address."""

    def __init__(self) -> None:
        self._calls: list[KernelCall[int]] = []
        self._open: dict[int, OpenCall] = {}  # by their index in `_calls`
        self._kept: list[object] = []
        self._free: defaultdict[int, list[Bytes]] = defaultdict(list)

    def allocate(self, size: int) -> Allocation:
        """Reuses a dropped allocation if it can. Calls run in the order recorded, so none still needs its contents."""
        free = self._free[size]
        if not free:
            free.append(memory.allocate(size))
            self.keep(free[0])
        allocation = Allocation(free.pop())
        weakref.finalize(allocation, free.append, allocation.data).atexit = False
        return allocation

    def hold(self, item: T) -> T:
        """Keep an object alive as long as the program, and return it."""
        self._kept.append(item)
        return item

    def keep(self, array: NDArray[Any]) -> int:
        """Keep an array alive as long as the program, and return its address."""
        return memory.address(self.hold(array))

    def struct(self, fields: Sequence[int]) -> int:
        """The address of a new struct of int64."""
        return self.keep(np.array(fields, np.int64))

    def call(
        self, kernel: int, arguments: Sequence[int], *, count: int, tasks_per_count: int = 1, grain: int = 1
    ) -> None:
        """Record a call of (the int64 at address `count`) x `tasks_per_count` tasks."""
        self._calls.append(KernelCall(kernel, self.struct(arguments), count, tasks_per_count, max(grain, 1)))

    def open_call(self, idle: KernelCall[int]) -> OpenCall:
        place = self._open[len(self._calls)] = OpenCall(idle)
        self._calls.append(idle)
        return place

    def end(self) -> int:
        """Close the list of calls recorded since the last `end`, and return its address."""
        table = np.array([*self._calls, KernelCall(0, 0, 0, 0, 0)], np.int64)
        for index, place in self._open.items():
            place.fields = table[index]
        self._calls, self._open = [], {}
        return self.keep(table)
