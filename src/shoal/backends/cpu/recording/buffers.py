"""The buffers that operators pass to each other, and the helpers that all recorders share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal.backends.cpu.batch import Batch, RowCount
from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels import pointwise as norms
from shoal.backends.cpu.program import Allocation, Program
from shoal.backends.cpu.weights import Weights
from shoal.backends.jit.compiler import Compiler
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Norm

GRAIN_VALUES = 2 << 10  # about a microsecond, which is the least work that is worth moving to another core


def row_stride(width: int) -> int:
    return 4 * BLOCK * blocks_in(width) + 64  # the extra cache line spreads a column over the cache's sets


@dataclass(frozen=True)
class Buffer:
    """A range of columns of float32 rows. `norm` is a pending RMS norm, to be fused into the kernel that reads them.

    A kernel may read a block past the last column, but what lies there may be another sequence's NaN. It may write
    whole blocks to a new buffer's rows.
    """

    allocation: Allocation
    rows: RowCount
    stride: int  # bytes
    width: int
    first_column: int = 0
    norm: Norm | None = None

    @property
    def address(self) -> int:
        return self.allocation.address + 4 * self.first_column

    def view(self) -> Floats:
        whole = self.allocation.data.view(np.float32).reshape(self.rows.capacity, -1)
        return whole[:, self.first_column : self.first_column + self.width]


class BufferRecorder:
    """An operator must hold on to its inputs until it has allocated its results, or they may share memory."""

    def __init__(self, compiler: Compiler, program: Program, weights: Weights, batch: Batch) -> None:
        self._kernel = compiler.address
        self._program = program
        self._weights = weights
        self._batch = batch

    def buffer(self, count: RowCount, width: int) -> Buffer:
        stride = row_stride(width)
        return Buffer(self._program.allocate(count.capacity * stride), count, stride, width)

    def materialise(self, x: Buffer) -> Buffer:
        """The buffer with any pending norm applied."""
        if not x.norm:
            return x
        out, norm, width = self.buffer(x.rows, x.width), x.norm, x.norm.group or x.width
        kernel = self._kernel(norms.normalise, width=width, epsilon=norm.epsilon, centred=norm.bias is not None)
        vectors = self._norm_weight(norm, x.width), self._vector([norm.bias], [x.width])
        arguments = norms.NormArguments(x.address, x.stride, x.width // width, *vectors, out.address, out.stride)
        self._call_by_row(kernel, arguments, out, parts=x.width // width)
        return out

    def _call_by_row(self, kernel: int, arguments: Sequence[int], x: Buffer, parts: int = 1) -> None:
        """A call with `parts` tasks for each row of `x`."""
        grain = GRAIN_VALUES * parts // x.width
        self._program.call(kernel, arguments, count=x.rows.rows_address, tasks_per_count=parts, grain=grain)

    def _operand(self, x: Buffer | None, out: Buffer) -> tuple[int, int]:
        """The address and stride of a buffer that has a row for each of `out`; zeros for None."""
        if x and (x.rows is not out.rows or x.norm):
            raise ValueError("buffers that are combined must have the same rows, and no pending norm")
        return (x.address, x.stride) if x else (0, 0)

    def _vector(self, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> int:
        """The address of the tensors' values end to end, each padded to whole blocks; 0 if there are none."""
        if not any(tensors):
            return 0
        parts = [np.zeros(BLOCK * blocks_in(size), np.float32) for size in sizes]
        for part, tensor, size in zip(parts, tensors, sizes, strict=True):
            part[:size] = tensor.dense().ravel() if tensor else 0
        return self._program.keep(np.concatenate(parts))

    def _norm_weight(self, norm: Norm | None, width: int) -> int:
        """The address of the weight, repeated for each group and padded to whole blocks; 0 if there is no norm."""
        if not norm:
            return 0
        return self._program.keep(np.pad(np.resize(norm.weight.dense(), width), (0, -width % BLOCK)))
