"""Records convolutions and scans."""

import numpy as np

from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels.recurrent import (
    CoefficientArguments,
    ConvolutionArguments,
    ScanArguments,
    ScanShape,
    convolve,
    scan,
    scan_coefficients,
)
from shoal.backends.cpu.recording.buffers import GRAIN_VALUES, Buffer, BufferRecorder
from shoal.checkpoints.tensor import Tensor
from shoal.models.mixers import DeltaRule, StateSpace
from shoal.models.primitives import Convolution


class RecurrentRecorder(BufferRecorder):
    def convolve(self, x: Buffer, convolution: Convolution, layer: int) -> Buffer:
        x, states = self.materialise(x), self._batch.states
        out, blocks, taps = self.buffer(x.rows, x.width), blocks_in(x.width), convolution.weight.columns
        weights = np.pad(convolution.weight.dense().reshape(x.width, taps), [(0, -x.width % BLOCK), (0, 0)])
        arguments = ConvolutionArguments(
            self._program.struct(states.reserve(4 * BLOCK * blocks * (taps - 1))),
            blocks,
            self._program.keep(np.ascontiguousarray(weights.reshape(blocks, BLOCK, taps).swapaxes(1, 2))),
            self._vector([convolution.bias], [x.width]),
            *self._operand(x, out),
            out.address,
            out.stride,
        )
        kernel = self._kernel(convolve, taps=taps, biased=bool(convolution.bias), activation=convolution.activation)
        grain = GRAIN_VALUES // (4 * BLOCK * taps)  # its weights and states come from memory, and not from a cache
        self._program.call(kernel, arguments, count=states.span_count_address, tasks_per_count=blocks, grain=grain)
        return out

    def delta_rule(self, qkv: Buffer, beta: Buffer, step: Buffer, scan: DeltaRule, layer: int) -> Buffer:
        shape = ScanShape(
            heads=scan.value_heads,
            key_heads=scan.key_heads,
            key_size=scan.key_size,
            value_size=scan.value_size,
            tiled=scan.tiled,
            epsilon=scan.epsilon,
        )
        return self._scan(shape, scan, qkv, step, beta=beta, skip=None)

    def state_space(self, xbc: Buffer, step: Buffer, scan: StateSpace, layer: int) -> Buffer:
        shape = ScanShape(
            heads=scan.heads,
            key_heads=scan.groups,
            key_size=scan.state_width,
            value_size=scan.head_size,
            step_limits=scan.step_limits,
        )
        return self._scan(shape, scan, xbc, step, beta=None, skip=scan.skip)

    def _scan(
        self,
        shape: ScanShape,
        rates: DeltaRule | StateSpace,
        x: Buffer,
        step: Buffer,
        *,
        beta: Buffer | None,
        skip: Tensor | None,
    ) -> Buffer:
        states = self._batch.states
        coefficients, out = self.buffer(x.rows, shape.coefficients), self.buffer(x.rows, shape.heads * shape.value_size)
        arguments = CoefficientArguments(
            *self._operand(x, out),
            *self._operand(step, out),
            *self._operand(beta, out),
            self._vector([rates.decay_rate], [shape.heads]),
            self._vector([rates.step_bias], [shape.heads]),
            *self._operand(coefficients, out),
        )
        self._call_by_row(self._kernel(scan_coefficients, shape=shape), arguments, x)
        self._program.call(
            self._kernel(scan, shape=shape),
            ScanArguments(
                self._program.struct(states.reserve(shape.tiles * shape.tile_bytes)),
                *self._operand(x, out),
                *self._operand(coefficients, out),
                self._vector([skip], [shape.heads]),
                out.address,
                out.stride,
            ),
            count=states.span_count_address,
            tasks_per_count=shape.tiles,
        )
        return out
