"""LoRA adapters: their two kernels, the table of each step's rows, and the layout of their matrices.

`shrink` multiplies a matmul's quantised activations with A, and `expand` adds B times the result to the matmul's
totals. Both work on *tiles* of rows that have the same adapter. Each lane is one output, summed in order, so a row's
bits don't depend on its tile. A and B are float16.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal.backends.common import memory
from shoal.backends.cpu.kernels.microkernel import TOTALS_BYTES
from shoal.backends.cpu.kernels.quantise import NormWeights, RowGroup, RowLayout, row_layout
from shoal.backends.cpu.program import OpenCall, Program, RowCount
from shoal.backends.cpu.threads import KernelCall
from shoal.backends.packing.formats import BLOCK, LINE, PANEL, ActivationFormat, blocks_in
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import Tensor
from shoal.jit.code import F32, I8, I32, Value, Variable
from shoal.jit.compiler import Compiler
from shoal.jit.simd import LANES, Simd
from shoal.models.adapters import linear_updates, norm_updates
from shoal.models.parts import Linear, Norm
from shoal.models.sharding import SplitLowRank
from shoal.models.spec import Model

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

    def __init__(self, capacity: int) -> None:
        self.numbers = np.zeros(capacity, np.int32)  # each row's adapter plus one, or 0
        self.count = np.zeros(1, np.int64)
        self.tiles = np.zeros((capacity, 1 + _TILE_ROWS), np.int32)
        self.first_tiles = np.zeros(capacity + 1, np.int32)

    def load(self, adapters: Sequence[int | None], count: int) -> None:
        """Fill the tables from each row's adapter, of the `count` that the model has."""
        self.numbers[: len(adapters)] = [0 if each is None else each + 1 for each in adapters]
        tiles: list[list[int]] = []
        size = row_layout(len(adapters)).group_rows
        for first in range(0, len(adapters), size or 1):
            self.first_tiles[first], rows = len(tiles), dict[int, list[int]]()
            for row, adapter in enumerate(adapters[first : first + size], first):
                if adapter is not None:
                    rows.setdefault(adapter, []).append(row)
            for adapter, own in rows.items():
                if not 0 <= adapter < count:
                    raise ValueError(f"a span names adapter {adapter}, and the model has {count}")
                padded = own + own[-1:] * (_TILE_ROWS - 1)
                tiles += ([adapter, *padded[at : at + _TILE_ROWS]] for at in range(0, len(own), _TILE_ROWS))
        self.count[0] = self.first_tiles[len(adapters)] = len(tiles)
        if tiles:
            self.tiles[: len(tiles)] = tiles


def _no_update(v: Simd, address: Value, first: Value, last: Value) -> None:
    """Takes the place of `shrink` before a matmul that no adapter changes."""


class _MatmulSite(NamedTuple):
    weights: Sequence[Tensor]  # of linears whose outputs are side by side
    rows: RowCount
    format: ActivationFormat
    activations: int
    shrink: OpenCall
    expand: NDArray[np.int64]  # the last two fields of its `MatmulOperands`


class _NormSite(NamedTuple):
    weight: Tensor
    own: Floats  # its values, as the kernels read them
    width: int
    rows: RowCount
    fields: NDArray[np.int64]  # a `NormWeights`


class _PackedUpdate(NamedTuple):
    a: NDArray[np.float16]
    b: NDArray[np.float16]
    scale: float

    @staticmethod
    def of(update: LowRank) -> "_PackedUpdate":
        a_scale, b_scale = _scale(update.a), _scale(update.whole_b if isinstance(update, SplitLowRank) else update.b)
        a, b = _panels(update.a, a_scale, PANEL, BLOCK), _panels(update.b, b_scale, BLOCK, 1)
        return _PackedUpdate(a, b, update.scale * a_scale * b_scale)


class AdapterSites:
    """The places in a recorded program that an adapter may change. `attach` fills them in, with no new recording."""

    def __init__(self, compiler: Compiler, program: Program, tiles: Callable[[RowCount], AdapterTiles]) -> None:
        self._kernel, self._program, self._tiles = compiler.address, program, tiles
        self._matmuls, self._norms = list[_MatmulSite](), list[_NormSite]()
        self._packed, self._vectors = dict[LowRank, _PackedUpdate](), dict[Tensor, Floats]()
        self._kept: list[NDArray[Any]] = []  # what the sites refer to by address

    def before_matmul(
        self,
        linears: Sequence[Linear],
        rows: RowCount,
        format: ActivationFormat,
        activations: int,
        operands: NDArray[np.int64],
    ) -> None:
        call = self._program.open_call(KernelCall(self._kernel(_no_update), 0, rows.rows_address, 0, 1))
        weights = [linear.weight for linear in linears]
        self._matmuls.append(_MatmulSite(weights, rows, format, activations, call, operands[-2:]))

    def norm_weights(self, norm: Norm, width: int, rows: RowCount) -> int:
        """The address of a `NormWeights` for these rows."""
        own = padded_weight(norm.weight.dense(), width)
        fields = np.array(NormWeights(memory.address(own), 0, 0), np.int64)
        self._norms.append(self._program.hold(_NormSite(norm.weight, own, width, rows, fields)))
        return memory.address(fields)

    def attach(self, model: Model) -> None:
        """All that can fail comes before the first change."""
        linears, norms, self._adapters = linear_updates(model), norm_updates(model), len(model.adapters)
        updates = (each for site in self._matmuls for weight in site.weights for each in linears.get(weight, ()))
        packed = {each: self._packed.get(each) or _PackedUpdate.of(each) for each in filter(None, updates)}
        whole = filter(None, (each for site in self._norms for each in norms.get(site.weight, ())))
        vectors = {each: self._vectors[each] if each in self._vectors else each.dense() for each in whole}
        kept = list[NDArray[Any]]()

        def keep(array: NDArray[Any]) -> int:
            kept.append(array)
            return memory.address(array)

        tables = [self._tables(site, linears, packed) for site in self._matmuls]
        sizes = (site.rows.capacity * len(each[0]) * LINE for site, each in zip(self._matmuls, tables, strict=True))
        size = max(sizes, default=0)
        # Matmuls take these in turn, since gate and up are both shrunk before either is expanded.
        shrunk = cycle([keep(memory.allocate(size)) for _ in range(2)] if size else [0])
        for site, (shrinks, expands), own in zip(self._matmuls, tables, shrunk, strict=False):
            site.shrink.set(None)
            site.expand[:] = 0
            if len(shrinks):
                tiles = self._tiles(site.rows)
                arguments = LoraArguments(
                    row_layout=site.rows.layout_address,
                    tiles=memory.address(tiles.tiles),
                    first_tiles=memory.address(tiles.first_tiles),
                    adapters=self._adapters,
                    activations=site.activations,
                    blocks=blocks_in(site.weights[0].columns),
                    vectors=len(shrinks),
                    shrinks=keep(shrinks),
                    expands=keep(expands),
                    shrunk=own,
                )
                kernel, address = self._kernel(shrink, format=site.format), keep(np.array(arguments, np.int64))
                site.shrink.set(KernelCall(kernel, address, memory.address(tiles.count), len(shrinks), 1))
                site.expand[:] = self._kernel(expand), address
        for norm in self._norms:
            norm.fields[:] = NormWeights(memory.address(norm.own), 0, 0)
            if own_updates := norms.get(norm.weight):
                table = [
                    padded_weight(vectors[each], norm.width) if each else norm.own for each in (None, *own_updates)
                ]
                numbers = memory.address(self._tiles(norm.rows).numbers)
                norm.fields[:] = NormWeights(keep(np.array(table)), norm.own.nbytes, numbers)
        self._packed, self._vectors, self._kept = packed, vectors, kept

    def _tables(
        self,
        site: _MatmulSite,
        linears: Mapping[Tensor, Sequence[LowRank | None]],
        packed: Mapping[LowRank, _PackedUpdate],
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """A site's `_Shrink` and `_Expand` entries. It has none of the first if no adapter changes it."""
        shrinks, expands = list[NDArray[np.int64]](), list[NDArray[np.int64]]()
        for weight in site.weights:
            updates = linears.get(weight, ())
            ranks = max((update.a.rows for update in updates if update), default=0)
            first_vector = sum(map(len, shrinks))
            shrinks.append(np.zeros((-(-ranks // PANEL), self._adapters, len(_Shrink._fields)), np.int64))
            expands.append(np.zeros((blocks_in(weight.rows), self._adapters, len(_Expand._fields)), np.int64))
            for index, update in enumerate(updates):
                if update:
                    a, b, scale = packed[update]
                    shrinks[-1][: len(a), index, 0] = memory.address(a) + a.strides[0] * np.arange(len(a))
                    shrinks[-1][:, index, 1] = np.float32(scale).view(np.int32)
                    expands[-1][:, index, 0] = memory.address(b) + b.strides[0] * np.arange(0, len(b), 2)
                    expands[-1][:, index, 1:] = update.a.rows, first_vector
        return np.concatenate(shrinks), np.concatenate(expands)


def padded_weight(values: Floats, width: int) -> Floats:
    """A norm's weight, repeated for each group and padded to whole blocks."""
    return np.pad(np.resize(values, width), (0, -width % BLOCK))


def _scale(tensor: Tensor) -> float:
    """The power of two to divide a tensor by, so that it suits float16's range."""
    if not math.isfinite(largest := float(np.abs(tensor.dense()).max())):
        raise CheckpointError(f"an adapter's {tensor.name} holds NaN or infinity; train or export it again", "adapters")
    return 2.0 ** max(math.frexp(largest)[1], -60)


def _panels(tensor: Tensor, scale: float, row_multiple: int, column_multiple: int) -> NDArray[np.float16]:
    """A tensor divided by `scale`, padded, and laid out as [panels, columns, 16]."""
    values = np.pad(tensor.dense() / scale, [(0, -tensor.rows % row_multiple), (0, -tensor.columns % column_multiple)])
    return np.ascontiguousarray(values.reshape(-1, PANEL, values.shape[1]).swapaxes(1, 2), np.float16)
