"""The calls of a replayed list that leave compiled code, to exchange results with the other ranks."""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shoal.backends.collective import Collective
from shoal.backends.cpu.batch import Batch, RowCount
from shoal.backends.cpu.program import Allocation, Program
from shoal.models.shares import Division

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
_ONE_THREAD = 1 << 30  # as a grain


class Part(NamedTuple):
    """One rank's rows, end to end."""

    allocation: Allocation
    rows: RowCount
    stride: int


class Exchange:
    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._error: BaseException | None = None

    def record_gather(self, program: Program, parts: Sequence[Part], rows: RowCount) -> None:
        all_gather = self._collective.all_gather
        views = [
            (part.allocation.data.data, ctypes.c_int64.from_address(part.rows.rows_address), part.stride)
            for part in parts
        ]
        self.record(program, lambda: all_gather([view[: count.value * size] for view, count, size in views]), rows)

    def record(self, program: Program, function: Callable[[], None], rows: RowCount) -> None:
        """It is called in each step that has any of `rows`, on the thread that ends the call before it."""

        def kernel(arguments: int, first: int, last: int) -> None:
            if last and not self._error:
                try:
                    function()
                except BaseException as error:  # ctypes would print it, and go on
                    self._error = error

        address = ctypes.cast(program.hold(_KERNEL(kernel)), ctypes.c_void_p).value or 0
        program.call(address, [], count=rows.rows_address, grain=_ONE_THREAD)

    def check(self) -> None:
        """After a list has run. Its results are then garbage, which no kernel takes an index from."""
        error, self._error = self._error, None
        if error:
            raise error


class TokenOwners:
    """Which rank has the embedding of each of a step's tokens."""

    def __init__(self, batch: Batch, tokens: Division, rank: int) -> None:
        capacity = batch.all_rows.capacity
        self.counts = [RowCount(capacity) for _ in tokens.ranks]
        self.rows = np.zeros((len(tokens.ranks), capacity), np.uint32)  # for each rank, its tokens' rows in the step
        self.own_tokens = np.zeros(capacity, np.uint32)  # as rows of this rank's table
        self._tokens, self._edges, self._rank = batch.tokens, tokens.edges, rank
        self._count = ctypes.c_int64.from_address(batch.all_rows.rows_address)

    def load(self) -> None:
        tokens, rows = self._tokens[: self._count.value].tolist(), [list[int]() for _ in self.counts]
        for row, token in enumerate(tokens):
            rows[bisect_right(self._edges, token) - 1].append(row)
        for count, table, own in zip(self.counts, self.rows, rows, strict=True):
            count.set(len(own))
            table[: len(own)] = own
        own = rows[self._rank]
        self.own_tokens[: len(own)] = [tokens[row] - self._edges[self._rank] for row in own]
