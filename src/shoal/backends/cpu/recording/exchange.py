"""The calls of a replayed list that exchange results with the other ranks. These alone may run Python."""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np

from shoal.backends.collective import Collective, CompiledCollective
from shoal.backends.cpu.batch import Batch, RowCount
from shoal.backends.cpu.kernels import ranks
from shoal.backends.cpu.program import Allocation, Program
from shoal.backends.jit.compiler import Compiler
from shoal.models.shares import Division

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
_ONE_THREAD = 1 << 30  # as a grain


class Part(NamedTuple):
    """One rank's rows, end to end."""

    allocation: Allocation
    rows: RowCount
    stride: int


class Exchange:
    def __init__(self, compiler: Compiler, collective: Collective) -> None:
        self._compiler, self._collective = compiler, collective
        self._attempt = cast(CompiledCollective, collective).attempt if hasattr(collective, "attempt") else (0, 0)
        self._error: BaseException | None = None
        self._has_failed = ctypes.c_int64()

    def record_gather(self, program: Program, parts: Sequence[Part], rows: RowCount) -> None:
        all_gather = self._collective.all_gather
        views = [
            (part.allocation.data.data, ctypes.c_int64.from_address(part.rows.rows_address), part.stride)
            for part in parts
        ]
        fallback = self._kernel(program, lambda: all_gather([view[: n.value * stride] for view, n, stride in views]))
        table = [field for part in parts for field in (part.allocation.address, part.rows.rows_address, part.stride)]
        arguments = ranks.GatherArguments(
            *self._attempt, fallback, ctypes.addressof(self._has_failed), program.struct(table)
        )
        kernel = self._compiler.address(ranks.gather, ranks=len(parts))
        program.call(kernel, arguments, count=rows.rows_address, grain=_ONE_THREAD)

    def record(self, program: Program, function: Callable[[], None], rows: RowCount) -> None:
        """It is called once in each step, on the thread that ends the call before it."""
        program.call(self._kernel(program, function), [], count=rows.rows_address, grain=_ONE_THREAD)

    def check(self) -> None:
        """After a list has run. Its results are then garbage, which no kernel takes an index from."""
        error, self._error = self._error, None
        if error:
            self._has_failed.value = 0
            raise error

    def _kernel(self, program: Program, function: Callable[[], None]) -> int:
        def kernel(arguments: int, first: int, last: int) -> None:
            try:
                function()
            except BaseException as error:  # ctypes would print it, and go on
                self._error, self._has_failed.value = error, 1

        return ctypes.cast(program.hold(_KERNEL(kernel)), ctypes.c_void_p).value or 0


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
