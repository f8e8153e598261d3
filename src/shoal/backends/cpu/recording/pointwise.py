"""Operators that treat each row on its own, and have no matrix."""

from dataclasses import replace

import numpy as np

from shoal.backends.cpu.kernels import pointwise
from shoal.backends.cpu.recording.buffers import Buffer, BufferRecorder
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Activation, Bounds, Norm

_Operand = Buffer | float | tuple[float, ...]


class PointwiseRecorder(BufferRecorder):
    def columns(self, x: Buffer, first: int, count: int) -> Buffer:
        if not 0 <= first < first + count <= x.width:
            raise ValueError(f"columns {first} to {first + count} lie outside a width of {x.width}")
        x = self.materialise(x)
        return replace(x, first_column=x.first_column + first, width=count)

    def concatenate(self, x: Buffer, y: Buffer, heads: int) -> Buffer:
        x, y, out = self.materialise(x), self.materialise(y), self.buffer(x.rows, x.width + y.width)
        kernel = self._kernel(pointwise.concatenate, heads=heads, widths=(x.width // heads, y.width // heads))
        self._call_by_row(kernel, self._pointwise_arguments(x, y, out), out, parts=heads)
        return out

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        return self._pointwise(self._kernel(pointwise.add), x, y)

    def scale(self, x: Buffer, factor: float | Tensor) -> Buffer:
        value = factor.dense().item() if isinstance(factor, Tensor) else factor
        return self._pointwise(self._kernel(pointwise.scale), x, value)

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return self._pointwise(self._kernel(pointwise.soft_cap), x, cap)

    def clip(self, x: Buffer, bounds: Bounds) -> Buffer:
        return self._pointwise(self._kernel(pointwise.clip), x, bounds.read())

    def gate(self, x: Buffer, gate: Buffer, activation: Activation | None) -> Buffer:
        kernel = self._kernel(pointwise.gate, activation=activation, one_column=gate.width == 1)
        return self._pointwise(kernel, x, gate)

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        pending = replace(self.materialise(x), norm=norm)
        return self.materialise(pending) if norm.bias or norm.group else pending

    def _pointwise(self, kernel: int, x: Buffer, y: _Operand) -> Buffer:
        x, y = self.materialise(x), self.materialise(y) if isinstance(y, Buffer) else y
        out = self.buffer(x.rows, x.width)
        self._call_by_row(
            kernel, self._pointwise_arguments(x, y, out), out, parts=-(-x.width // pointwise.TASK_COLUMNS)
        )
        return out

    def _pointwise_arguments(self, x: Buffer, y: _Operand, out: Buffer) -> pointwise.PointwiseArguments[int]:
        second = self._operand(y, out) if isinstance(y, Buffer) else (self._program.keep(np.array([y], np.float32)), 0)
        return pointwise.PointwiseArguments(*self._operand(x, out), *second, out.address, out.stride, out.width)
