"""LoRA adapters: their two kernels, the table of each step's rows, and the layout of their matrices.

`shrink` multiplies a matmul's quantised activations with A, and `expand` adds B times the result to the matmul's
totals. Both work on *tiles* of rows that have the same adapter. Each lane is one output, summed in order, so a row's
bits don't depend on its tile. A and B are float16.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal.backends.common import memory
from shoal.backends.cpu.kernels.microkernel import TOTALS_BYTES
from shoal.backends.cpu.kernels.quantise import RowGroup, RowLayout, row_layout
from shoal.backends.cpu.program import Allocation, Program, RowCount
from shoal.backends.packing.formats import BLOCK, LINE, PANEL, ActivationFormat, blocks_in
from shoal.checkpoints.tensor import Tensor
from shoal.jit.code import F32, I8, I32, Value, Variable
from shoal.jit.compiler import Compiler
from shoal.jit.simd import LANES, Simd
from shoal.models.parts import Linear
from shoal.models.sharding import SplitLowRank

T = TypeVar("T")

_TILE_ROWS = 4
_VECTOR_BYTES = 2 * LANES
_PREFETCH_BYTES = 2048


class LoraArguments(NamedTuple, Generic[T]):
    row_layout: T
    tiles: T  # int32: each tile's adapter and then its rows, all of one group. A short tile repeats its last row.
    first_tiles: T  # int32: at each group's first row, its first tile; after the last row, the count of tiles
    adapters: T  # how many the model has
    activations: T
    blocks: T
    vectors: T  # the number of vectors of 16 ranks, over all the matmul's linears
    shrinks: T  # a `_Shrink` for each vector and adapter
    expands: T  # an `_Expand` for each pair of panels and adapter
    shrunk: T  # float32 [rows, vectors, 16]


class _Shrink(NamedTuple, Generic[T]):
    a: T  # [inputs, 16], or 0
    scale: T  # a float32's bits


class _Expand(NamedTuple, Generic[T]):
    b: T  # [2, rank, 16]
    rank: T  # 0 if the adapter leaves these outputs alone
    first_vector: T


def _tile(v: Simd, arguments: LoraArguments[Value], index: Value) -> tuple[Value, list[Value]]:
    adapter, *rows = (v.load_index(arguments.tiles, index * (1 + _TILE_ROWS) + at) for at in range(1 + _TILE_ROWS))
    return adapter, rows


def _accumulate(
    v: Simd, sums: Sequence[Variable], weights: Value, inputs: Sequence[Value], at: Iterable[Value]
) -> None:
    for index in at:
        v.prefetch(weights + index * _VECTOR_BYTES + _PREFETCH_BYTES)
        weight = v.load_f16(weights + index * _VECTOR_BYTES)
        for total, row in zip(sums, inputs, strict=True):
            total.set(v.fma(weight, v.load(row + index * 4, F32), total.get()))


def shrink(v: Simd, address: Value, first: Value, last: Value, *, format: ActivationFormat) -> None:
    """A task is one vector of ranks for one tile."""
    arguments = v.load_struct(address, LoraArguments)
    layout = v.load_struct(arguments.row_layout, RowLayout)
    floats = [v.scratch(4 * BLOCK) for _ in range(_TILE_ROWS)]
    for task in v.range(first, last):
        (adapter, rows), vector = _tile(v, arguments, task // arguments.vectors), task % arguments.vectors
        own = v.load_struct(arguments.shrinks + (vector * arguments.adapters + adapter) * 16, _Shrink)
        with v.when(own.a.differs(0)):
            group = RowGroup.at(v, rows[0] // layout.group_rows, layout)
            start = group.activations_at(arguments.activations, arguments.blocks, format.block_bytes)
            sums = [v.variable(v.zeros()) for _ in rows]
            for block in v.range(0, arguments.blocks):
                inputs = [start + (block * group.rows + row - group.first) * format.block_bytes for row in rows]
                if format.integer:
                    for codes, out in zip(inputs, floats, strict=True):
                        v.store(out, v.load(codes, I8, BLOCK).to(F32) * v.load(codes + BLOCK, F32))
                weights = own.a + block * (BLOCK * _VECTOR_BYTES)
                _accumulate(v, sums, weights, floats if format.integer else inputs, v.range(0, BLOCK))
            scale = own.scale.to(I32).bitcast(F32)
            for row, total in zip(rows, sums, strict=True):
                v.store(arguments.shrunk + (row * arguments.vectors + vector) * LINE, total.get() * scale)


def expand(v: Simd, address: Value, pair: Value, first_row: Value, row_count: Value, totals: Value) -> None:
    """Add to a group's totals for one pair of panels. The matmul kernels call this."""
    arguments = v.load_struct(address, LoraArguments)
    first, last = (v.load_index(arguments.first_tiles, row) for row in (first_row, first_row + row_count))
    for tile in v.range(first, last):
        adapter, rows = _tile(v, arguments, tile)
        own = v.load_struct(arguments.expands + (pair * arguments.adapters + adapter) * 24, _Expand)
        inputs = [arguments.shrunk + (row * arguments.vectors + own.first_vector) * LINE for row in rows]
        for panel in v.range(0, own.rank.at_most(1) * 2):
            outputs = [totals + (row - first_row) * TOTALS_BYTES + panel * LINE for row in rows]
            sums = [v.variable(v.load_f32(out)) for out in outputs]  # all before any store, since a row may repeat
            _accumulate(v, sums, own.b + panel * own.rank * _VECTOR_BYTES, inputs, v.range(0, own.rank))
            for out, total in zip(outputs, sums, strict=True):
                v.store(out, total.get())


class AdapterTiles:
    """Which of a step's rows have which adapter, as the tables of `LoraArguments`."""

    def __init__(self, capacity: int, adapters: int) -> None:
        self.count = np.zeros(1, np.int64)
        self.tiles = np.zeros((capacity, 1 + _TILE_ROWS), np.int32)
        self.first_tiles = np.zeros(capacity + 1, np.int32)
        self._adapters = adapters

    def load(self, adapters: Sequence[int | None]) -> None:
        """Fill the tables from each row's adapter."""
        tiles: list[list[int]] = []
        size = row_layout(len(adapters)).group_rows
        for first in range(0, len(adapters), size or 1):
            self.first_tiles[first], rows = len(tiles), dict[int, list[int]]()
            for row, adapter in enumerate(adapters[first : first + size], first):
                if adapter is not None:
                    rows.setdefault(adapter, []).append(row)
            for adapter, own in rows.items():
                if not 0 <= adapter < self._adapters:
                    raise ValueError(f"a span names adapter {adapter}, and the model has {self._adapters}")
                padded = own + own[-1:] * (_TILE_ROWS - 1)
                tiles += ([adapter, *padded[at : at + _TILE_ROWS]] for at in range(0, len(own), _TILE_ROWS))
        self.count[0] = self.first_tiles[len(adapters)] = len(tiles)
        if tiles:
            self.tiles[: len(tiles)] = tiles


class LoraRecorder:
    """Lays out the adapters' matrices for each matmul, and records their first product."""

    def __init__(self, compiler: Compiler, program: Program) -> None:
        self._kernel, self._program = compiler.address, program
        # The last two results stay allocated, since gate and up are both shrunk before either is expanded.
        self._shrunk: deque[Allocation] = deque(maxlen=2)

    def record_shrink(
        self, linears: Sequence[Linear], rows: RowCount, tiles: AdapterTiles, format: ActivationFormat, activations: int
    ) -> tuple[int, int]:
        """For linears whose outputs are side by side. Returns the addresses of `expand` and of its arguments."""
        adapters = max(len(linear.updates) for linear in linears)
        shrinks, expands = list[NDArray[np.int64]](), list[NDArray[np.int64]]()
        for linear in linears:
            ranks = max((update.a.rows for update in linear.updates if update), default=0)
            first_vector = sum(map(len, shrinks))
            shrinks.append(np.zeros((-(-ranks // PANEL), adapters, len(_Shrink._fields)), np.int64))
            expands.append(np.zeros((blocks_in(linear.weight.rows), adapters, len(_Expand._fields)), np.int64))
            for index, update in enumerate(linear.updates):
                if update:
                    a_scale = _scale(update.a)
                    b_scale = _scale(update.whole_b if isinstance(update, SplitLowRank) else update.b)
                    a, b = _panels(update.a, a_scale, PANEL, BLOCK), _panels(update.b, b_scale, BLOCK, 1)
                    shrinks[-1][: len(a), index, 0] = self._program.keep(a) + a.strides[0] * np.arange(len(a))
                    shrinks[-1][:, index, 1] = np.float32(update.scale * a_scale * b_scale).view(np.int32)
                    expands[-1][:, index, 0] = self._program.keep(b) + b.strides[0] * np.arange(0, len(b), 2)
                    expands[-1][:, index, 1:] = update.a.rows, first_vector
        vectors = sum(map(len, shrinks))
        self._shrunk.append(self._program.allocate(rows.capacity * vectors * LINE))
        arguments = LoraArguments(
            row_layout=rows.layout_address,
            tiles=memory.address(tiles.tiles),
            first_tiles=memory.address(tiles.first_tiles),
            adapters=adapters,
            activations=activations,
            blocks=blocks_in(linears[0].weight.columns),
            vectors=vectors,
            shrinks=self._program.keep(np.concatenate(shrinks)),
            expands=self._program.keep(np.concatenate(expands)),
            shrunk=self._shrunk[-1].address,
        )
        kernel = self._kernel(shrink, format=format)
        self._program.call(kernel, arguments, count=memory.address(tiles.count), tasks_per_count=vectors)
        return self._kernel(expand), self._program.struct(arguments)


def _scale(tensor: Tensor) -> float:
    """The power of two to divide a tensor by, so that it suits float16's range."""
    if not math.isfinite(largest := float(np.abs(tensor.dense()).max())):
        raise CheckpointError(f"an adapter's {tensor.name} holds NaN or infinity; train or export it again", "adapters")
    return 2.0 ** max(math.frexp(largest)[1], -60)


def _panels(tensor: Tensor, scale: float, row_multiple: int, column_multiple: int) -> NDArray[np.float16]:
    """A tensor divided by `scale`, padded, and laid out as [panels, columns, 16]."""
    values = np.pad(tensor.dense() / scale, [(0, -tensor.rows % row_multiple), (0, -tensor.columns % column_multiple)])
    return np.ascontiguousarray(values.reshape(-1, PANEL, values.shape[1]).swapaxes(1, 2), np.float16)
