"""A recorded list of kernel calls, and the memory that they work in."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels.replay import Call
from shoal.checkpoints.blocks import Bytes

T = TypeVar("T")


class Lease:
    """Memory for one intermediate result. It serves a later one once nothing refers to the lease."""

    def __init__(self, data: Bytes) -> None:
        self.data = data
        self.address = memory.address(data)


class Program:
    def __init__(self) -> None:
        self._calls: list[Call[int]] = []
        self._kept: list[object] = []
        self._spare: defaultdict[int, list[Bytes]] = defaultdict(list)

    def lease(self, size: int) -> Lease:
        """Calls run in the order recorded, so what the recorder has dropped is dead by the next call."""
        spare = self._spare[size]
        if not spare:
            spare.append(memory.allocate(size))
            self.keep(spare[0])
        lease = Lease(spare.pop())
        weakref.finalize(lease, spare.append, lease.data).atexit = False
        return lease

    def hold(self, thing: T) -> T:
        """Something that must live as long as the program."""
        self._kept.append(thing)
        return thing

    def keep(self, array: NDArray[Any]) -> int:
        return memory.address(self.hold(array))

    def record(self, fields: Sequence[int]) -> int:
        return self.keep(np.array(fields, np.int64))

    def call(self, kernel: int, arguments: Sequence[int], *, count: int, factor: int = 1, grain: int = 1) -> None:
        self._calls.append(Call(kernel, self.record(arguments), count, factor, max(grain, 1)))

    def end(self) -> int:
        """The address of the calls recorded since the last end."""
        calls, self._calls = self._calls, []
        return self.keep(np.array([*calls, Call(0, 0, 0, 0, 0)], np.int64))
