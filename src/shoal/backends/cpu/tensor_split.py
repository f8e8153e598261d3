"""One rank of a tensor split. It records all-gathers among its kernel calls, wherever the model's parts ask for them.

These are the only recorded calls that may run Python.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal.backends.common import memory
from shoal.backends.contract import Collective
from shoal.backends.cpu.batch import Batch
from shoal.backends.cpu.kernels.quantise import RowGroup, RowLayout
from shoal.backends.cpu.program import Allocation, Buffer, Program, RowCount, row_stride
from shoal.backends.cpu.recorder import GRAIN_VALUES, QuantisedInputs, Recorder
from shoal.backends.packing.formats import BLOCK, LINE, blocks_in
from shoal.backends.packing.weights import PackedWeights
from shoal.checkpoints.tensor import Tensor
from shoal.jit.code import I32, Value
from shoal.jit.compiler import Compiler
from shoal.jit.simd import LANES, Simd
from shoal.models.parts import Experts, Linear, Mlp, Norm
from shoal.models.sharding import Division, ShardedModel, SplitLinear, SplitNorm

T = TypeVar("T")

_KERNEL = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
_ONE_THREAD = 1 << 30  # a grain so large that one thread takes the whole call


class AllGatherArguments(NamedTuple, Generic[T]):
    attempt: T  # a `GatherAttempt`'s function, or 0
    state: T
    fallback: T  # a kernel that calls `all_gather`
    has_failed: T  # the address of a flag
    parts: T  # for each rank: its rows' address, the address of their count, and their stride


def gather_parts(v: Simd, address: Value, first: Value, last: Value, *, ranks: int) -> None:
    """One all-gather, whatever the number of tasks. It is skipped if there are no tasks, or after a failure."""
    arguments = v.load_struct(address, AllGatherArguments)
    parts, is_done = v.scratch(16 * ranks), v.scratch(8)
    with v.when((last > 0) & v.load(arguments.has_failed).equals(0)):
        v.store(is_done, v.constant(0))
        for rank in v.range(0, ranks):
            data, count, stride = (v.load(arguments.parts + 24 * rank + at) for at in (0, 8, 16))
            v.store(parts + 16 * rank, data)
            v.store(parts + 16 * rank + 8, v.load(count) * stride)
        with v.when(arguments.attempt.differs(0)):
            v.call(arguments.attempt, arguments.state, parts, is_done)
        with v.when(v.load(is_done).equals(0)):
            v.call(arguments.fallback, 0, first, last)


class _Piece(NamedTuple, Generic[T]):
    """A run of one rank's columns. `source` is an address, and the rest are bytes of one row, in multiples of 4."""

    source: T
    source_stride: T
    source_offset: T
    out_offset: T
    size: T


class JoinArguments(NamedTuple, Generic[T]):
    row_layout: T
    pieces: T
    piece_count: T
    out: T
    out_stride: T


def join(v: Simd, address: Value, first: Value, last: Value, *, grouped: bool) -> None:
    """Copy the ranks' columns to their places in the result.

    A task is one piece of a row. If `grouped`, it is one piece of a group's activation blocks, laid out [block][token].
    """
    arguments = v.load_struct(address, JoinArguments)
    layout = v.load_struct(arguments.row_layout, RowLayout)
    for task in v.range(first, last):
        piece = v.load_struct(arguments.pieces + task % arguments.piece_count * (8 * len(_Piece._fields)), _Piece)
        row, rows = task // arguments.piece_count, v.constant(1)
        if grouped:
            group = RowGroup.at(v, row, layout)
            row, rows = group.first, group.rows
        source = piece.source + row * piece.source_stride + rows * piece.source_offset
        out, size = arguments.out + row * arguments.out_stride + rows * piece.out_offset, rows * piece.size
        for at in v.range(0, size & -LINE, LINE):
            v.store(out + at, v.load(source + at, I32, LANES))
        for at in v.range(size & -LINE, size, 4):
            v.store(out + at, v.load(source + at, I32))


class _Part(NamedTuple):
    """One rank's rows, end to end."""

    allocation: Allocation
    rows: RowCount
    stride: int


class Exchange:
    """Records the calls that may run Python, and keeps any exception that they raise until the list has ended."""

    def __init__(self, compiler: Compiler, collective: Collective) -> None:
        self._compiler, self._collective = compiler, collective
        self._attempt = collective.attempt or (0, 0)
        self._error: BaseException | None = None
        self._has_failed = ctypes.c_int64()

    def record_gather(self, program: Program, parts: Sequence[_Part], rows: RowCount) -> None:
        all_gather = self._collective.all_gather
        views = [
            (part.allocation.data.data, ctypes.c_int64.from_address(part.rows.rows_address), part.stride)
            for part in parts
        ]
        fallback = self._kernel(program, lambda: all_gather([view[: n.value * stride] for view, n, stride in views]))
        table = [field for part in parts for field in (part.allocation.address, part.rows.rows_address, part.stride)]
        arguments = AllGatherArguments(
            *self._attempt, fallback, ctypes.addressof(self._has_failed), program.struct(table)
        )
        kernel = self._compiler.address(gather_parts, ranks=len(parts))
        program.call(kernel, arguments, count=rows.rows_address, grain=_ONE_THREAD)

    def record_python(self, program: Program, function: Callable[[], None], rows: RowCount) -> None:
        """Record a call of `function`. It runs once in each step, on the thread that finishes the call before it."""
        program.call(self._kernel(program, function), [], count=rows.rows_address, grain=_ONE_THREAD)

    def check(self) -> None:
        """Raise any error of the list that has just run. Kernels after it ran on garbage, but took no index from it."""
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


class _TokenOwners:
    """Which rank holds the embedding of each of a step's tokens."""

    def __init__(self, batch: Batch, tokens: Division, rank: int) -> None:
        capacity = batch.all_rows.capacity
        self.counts = [RowCount(capacity) for _ in tokens.ranks]
        self.rows = np.zeros((len(tokens.ranks), capacity), np.uint32)  # for each rank, its tokens' rows in the step
        self.own_tokens = np.zeros(capacity, np.int32)  # as rows of this rank's table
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


class ShardRecorder(Recorder):
    """A `Recorder` whose operators gather the inputs and results that a `ShardedModel` divides among ranks."""

    def __init__(
        self,
        compiler: Compiler,
        program: Program,
        weights: PackedWeights,
        batch: Batch,
        model: ShardedModel,
        exchange: Exchange,
    ) -> None:
        super().__init__(compiler, program, weights, batch)
        self._rank, self._exchange = model.shard.rank, exchange
        self._owners = program.hold(_TokenOwners(batch, model.tokens, self._rank)) if model.tokens else None
        if self._owners:
            exchange.record_python(program, self._owners.load, batch.all_rows)

    def look_up(self, table: Tensor, scale: float) -> Buffer:
        """Each token's row comes from the one rank that has it."""
        if not (owners := self._owners):
            return super().look_up(table, scale)
        own = self.table_rows(table, owners.own_tokens, scale, self.buffer(owners.counts[self._rank], table.columns))
        parts = [own if count is own.rows else self.buffer(count, own.width) for count in owners.counts]
        out = self.buffer(self.batch.all_rows, own.width)
        self._exchange.record_gather(self.program, [_Part(x.allocation, x.rows, x.stride) for x in parts], out.rows)
        for part, rows in zip(parts, owners.rows, strict=True):
            self.scatter_rows(part.address, part.stride, memory.address(rows), part.rows, out)
        return out

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        return super().norm(self._gathered(x, norm.inputs) if isinstance(norm, SplitNorm) else x, norm)

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None) -> Buffer:
        if isinstance(linear, SplitLinear) and linear.inputs and not linear.inputs.keeps_runs_of(BLOCK):
            x, linear = self._gathered(x, linear.inputs), replace(linear, inputs=None)
        return self._result(super().linear(x, linear, self._own_columns(residual, linear)), linear)

    def mlp(self, x: Buffer, mlp: Mlp, residual: Buffer | None) -> Buffer:
        return self._result(super().mlp(x, mlp, self._own_columns(residual, mlp.down)), mlp.down)

    def experts(self, x: Buffer, logits: Buffer, experts: Experts, residual: Buffer | None) -> Buffer:
        down = experts.experts[0].down
        return self._result(super().experts(x, logits, experts, self._own_columns(residual, down)), down)

    def matmul(
        self, linears: Sequence[Linear], quantised: QuantisedInputs, out: Buffer, residual: Buffer | None
    ) -> None:
        """Gathers the inputs after each rank has quantised its own, when they are about a third of the bytes."""
        if isinstance(linear := linears[0], SplitLinear) and linear.inputs:
            ((format, own),) = quantised.items()
            blocks = Division(tuple(map(blocks_in, linear.inputs.edges)), linear.inputs.repeats)
            division = blocks.times(format.block_bytes)
            whole = self.program.allocate(out.rows.capacity * division.width)
            strides = [division.size(rank) for rank in division.ranks]
            self._gather(own, strides, division, _Part(whole, out.rows, division.width), grouped=True)
            quantised = {format: whole}
        super().matmul(linears, quantised, out, residual)

    def _own_columns(self, residual: Buffer | None, linear: Linear) -> Buffer | None:
        """The columns of a residual that this rank's rows of a linear add to."""
        if residual and isinstance(linear, SplitLinear) and residual.width > len(linear.own):
            return self.columns(residual, linear.own.start, len(linear.own))
        return residual

    def _result(self, own: Buffer, linear: Linear) -> Buffer:
        return self._gathered(own, linear.outputs) if isinstance(linear, SplitLinear) and linear.outputs else own

    def _gathered(self, own: Buffer, columns: Division) -> Buffer:
        """All ranks' columns in one buffer. Rows are sent with their padding, which saves packing them."""
        strides = [row_stride(columns.size(rank)) for rank in columns.ranks]
        assert (own.first_column, own.stride, own.norm) == (0, strides[self._rank], None)
        out = self.buffer(own.rows, columns.width)
        self._gather(
            own.allocation, strides, columns.times(4), _Part(out.allocation, out.rows, out.stride), grouped=False
        )
        return out

    def _gather(self, own: Allocation, strides: Sequence[int], row: Division, out: _Part, *, grouped: bool) -> None:
        """Record an all-gather, and a `join` of its parts. `row` says which bytes of a result row each rank has."""
        rows = out.rows
        parts, pieces = list[_Part](), list[_Piece[int]]()
        for rank, stride in enumerate(strides):
            allocation = own if rank == self._rank else self.program.allocate(rows.capacity * stride)
            parts.append(_Part(allocation, rows, stride))
            for index, run in enumerate(row.runs(rank)):
                pieces.append(_Piece(allocation.address, stride, index * len(run), run.start, len(run)))
        self._exchange.record_gather(self.program, parts, rows)
        table = self.program.struct([field for piece in pieces for field in piece])
        self.program.call(
            self.kernel(join, grouped=grouped),
            JoinArguments(rows.layout_address, table, len(pieces), out.allocation.address, out.stride),
            count=rows.groups_address if grouped else rows.rows_address,
            tasks_per_count=len(pieces),
            grain=16 * GRAIN_VALUES * len(pieces) // row.width,
        )
