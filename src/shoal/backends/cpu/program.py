"""A recorded list of kernel calls, and the memory that they work in."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels.replay import KernelCall
from shoal.checkpoints.blocks import Bytes

T = TypeVar("T")


class Allocation:
    """Memory for one intermediate result. It is reused for a later one once nothing refers to this object."""

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.address = memory.address(data)


class Program:
    def __init__(self) -> None:
        self._calls: list[KernelCall[int]] = []
        self._kept: list[object] = []
        self._free: defaultdict[int, list[Bytes]] = defaultdict(list)

    def allocate(self, size: int) -> Allocation:
        """Calls run in the order recorded, so no later call reads memory that the recorder has dropped."""
        free = self._free[size]
        if not free:
            free.append(memory.allocate(size))
            self.keep(free[0])
        allocation = Allocation(free.pop())
        weakref.finalize(allocation, free.append, allocation.data).atexit = False
        return allocation

    def hold(self, item: T) -> T:
        """Keep an object alive as long as the program, since calls refer to it by raw address."""
        self._kept.append(item)
        return item

    def keep(self, array: NDArray[Any]) -> int:
        """The address of an array, which is kept alive."""
        return memory.address(self.hold(array))

    def struct(self, fields: Sequence[int]) -> int:
        """The address of a struct of int64."""
        return self.keep(np.array(fields, np.int64))

    def call(
        self, kernel: int, arguments: Sequence[int], *, count: int, tasks_per_count: int = 1, grain: int = 1
    ) -> None:
        """Record a call of (the int64 at address `count`) x `tasks_per_count` tasks."""
        self._calls.append(KernelCall(kernel, self.struct(arguments), count, tasks_per_count, max(grain, 1)))

    def end(self) -> int:
        """Close the list of calls recorded since the last `end`, and return its address."""
        calls, self._calls = self._calls, []
        return self.keep(np.array([*calls, KernelCall(0, 0, 0, 0, 0)], np.int64))
