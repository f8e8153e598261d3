"""LoRA's two products. `shrink` multiplies a matmul's quantised activations with A, and `expand` adds B times that.

Both work on *tiles* of rows that have one adapter. Each lane is one output, summed in order, so a row's bits don't
depend on its tile. A and B are float16.
"""

from collections.abc import Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, LINE, ActivationFormat
from shoal.backends.cpu.kernels.microkernel import TOTALS_BYTES
from shoal.backends.cpu.kernels.quantise import RowGroup, RowLayout
from shoal.backends.jit.code import F32, I8, I32, Value, Variable
from shoal.backends.jit.simd import LANES, Simd

T = TypeVar("T")

TILE_ROWS = 4
_VECTOR_BYTES = 2 * LANES
_PREFETCH_BYTES = 2048


class LoraArguments(NamedTuple, Generic[T]):
    row_layout: T
    tiles: T  # int32: for each, its adapter and then its rows, all of one group. A short tile repeats its last row.
    first_tiles: T  # int32: at each group's first row, its first tile; after the last row, the count of tiles
    adapters: T
    activations: T
    blocks: T
    vectors: T  # of 16 ranks, for all the matmul's linears
    shrinks: T  # a `Shrink` for each vector and adapter
    expands: T  # an `Expand` for each pair of panels and adapter
    shrunk: T  # float32 [rows, vectors, 16]


class Shrink(NamedTuple, Generic[T]):
    a: T  # [inputs, 16], or 0
    scale: T  # a float32's bits


class Expand(NamedTuple, Generic[T]):
    b: T  # [2, rank, 16]
    rank: T  # 0 if the adapter leaves these outputs alone
    first_vector: T


def _tile(v: Simd, arguments: LoraArguments[Value], index: Value) -> tuple[Value, list[Value]]:
    adapter, *rows = (v.load_index(arguments.tiles, index * (1 + TILE_ROWS) + at) for at in range(1 + TILE_ROWS))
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
    floats = [v.scratch(4 * BLOCK) for _ in range(TILE_ROWS)]
    for task in v.range(first, last):
        (adapter, rows), vector = _tile(v, arguments, task // arguments.vectors), task % arguments.vectors
        own = v.load_struct(arguments.shrinks + (vector * arguments.adapters + adapter) * 16, Shrink)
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
    """Adds to a group's totals for one pair of panels."""
    arguments = v.load_struct(address, LoraArguments)
    first, last = (v.load_index(arguments.first_tiles, row) for row in (first_row, first_row + row_count))
    for tile in v.range(first, last):
        adapter, rows = _tile(v, arguments, tile)
        own = v.load_struct(arguments.expands + (pair * arguments.adapters + adapter) * 24, Expand)
        inputs = [arguments.shrunk + (row * arguments.vectors + own.first_vector) * LINE for row in rows]
        for panel in v.range(0, own.rank.at_most(1) * 2):
            outputs = [totals + (row - first_row) * TOTALS_BYTES + panel * LINE for row in rows]
            sums = [v.variable(v.load_f32(out)) for out in outputs]  # all before any store, since a row may repeat
            _accumulate(v, sums, own.b + panel * own.rank * _VECTOR_BYTES, inputs, v.range(0, own.rank))
            for out, total in zip(outputs, sums, strict=True):
                v.store(out, total.get())
