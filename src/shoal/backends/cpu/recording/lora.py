"""Lays out the adapters' matrices for a matmul, and records their first product."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal.backends.cpu import memory
from shoal.backends.cpu.batch import RowCount
from shoal.backends.cpu.formats import BLOCK, LINE, PANEL, ActivationFormat, blocks_in
from shoal.backends.cpu.kernels import lora
from shoal.backends.cpu.program import Allocation
from shoal.backends.cpu.recording.buffers import BufferRecorder
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Linear
from shoal.models.shares import SplitLowRank


class LoraRecorder(BufferRecorder):
    _shrunk: tuple[Allocation, ...] = ()  # the last two, since gate and up are both shrunk before either is expanded

    def _shrink(
        self, linears: Sequence[Linear], rows: RowCount, format: ActivationFormat, activations: int
    ) -> tuple[int, int]:
        """For linears whose outputs lie side by side. Gives the kernel that expands and its arguments, or zeros."""
        if not (adapters := max(len(linear.updates) for linear in linears)):
            return 0, 0
        shrinks, expands = list[NDArray[np.int64]](), list[NDArray[np.int64]]()
        for linear in linears:
            ranks = max((update.a.rows for update in linear.updates if update), default=0)
            first_vector = sum(map(len, shrinks))
            shrinks.append(np.zeros((-(-ranks // PANEL), adapters, len(lora.Shrink._fields)), np.int64))
            expands.append(np.zeros((blocks_in(linear.weight.rows), adapters, len(lora.Expand._fields)), np.int64))
            for index, update in enumerate(linear.updates):
                if update:
                    a_scale = _scale(update.a)
                    b_scale = _scale(update.whole_b if isinstance(update, SplitLowRank) else update.b)
                    a, b = _panels(update.a, a_scale, PANEL, BLOCK), _panels(update.b, b_scale, BLOCK, 1)
                    shrinks[-1][: len(a), index, 0] = self._program.keep(a) + a.strides[0] * np.arange(len(a))
                    shrinks[-1][:, index, 1] = np.float32(update.scale * a_scale * b_scale).view(np.int32)
                    expands[-1][:, index, 0] = self._program.keep(b) + b.strides[0] * np.arange(0, len(b), 2)
                    expands[-1][:, index, 1:] = update.a.rows, first_vector
        tiles, vectors = self._batch.adapter_tiles(rows), sum(map(len, shrinks))
        self._shrunk = (*self._shrunk[-1:], self._program.allocate(rows.capacity * vectors * LINE))
        arguments = lora.LoraArguments(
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
        kernel = self._kernel(lora.shrink, format=format)
        self._program.call(kernel, arguments, count=memory.address(tiles.count), tasks_per_count=vectors)
        return self._kernel(lora.expand), self._program.struct(arguments)


def _scale(tensor: Tensor) -> float:
    """The power of two to divide it by, to suit float16's range."""
    if not math.isfinite(largest := float(np.abs(tensor.dense()).max())):
        raise CheckpointError(f"an adapter's {tensor.name} holds NaN or infinity; train or export it again")
    return 2.0 ** max(math.frexp(largest)[1], -60)


def _panels(tensor: Tensor, scale: float, row_multiple: int, column_multiple: int) -> NDArray[np.float16]:
    """[panels, columns, 16], divided by `scale`."""
    values = np.pad(tensor.dense() / scale, [(0, -tensor.rows % row_multiple), (0, -tensor.columns % column_multiple)])
    return np.ascontiguousarray(values.reshape(-1, PANEL, values.shape[1]).swapaxes(1, 2), np.float16)
