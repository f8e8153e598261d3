"""The operators that multiply with weight matrices."""

from collections.abc import Sequence
from dataclasses import replace

from shoal.backends.cpu.batch import ExpertRows, RowCount
from shoal.backends.cpu.formats import BLOCK, FORMATS, ActivationFormat, blocks_in
from shoal.backends.cpu.kernels import matmul, microkernel, quantise
from shoal.backends.cpu.program import Allocation
from shoal.backends.cpu.recording.buffers import Buffer
from shoal.backends.cpu.recording.lora import LoraRecorder
from shoal.backends.cpu.weights import Matrix
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Linear, Mlp

_GRAIN_WEIGHT_BYTES = 16 << 10  # the least work that is worth an atomic claim by a thread

QuantisedInputs = dict[ActivationFormat, Allocation]


class MatmulRecorder(LoraRecorder):
    def project(self, x: Buffer, linears: Sequence[Linear]) -> Sequence[Buffer]:
        """One matmul for each weight format. The results lie side by side, each starting at a whole block."""
        by_format: dict[str, list[Linear]] = {}
        for linear in dict.fromkeys(linears):
            by_format.setdefault(linear.weight.format, []).append(linear)
        out = self.buffer(x.rows, sum(BLOCK * blocks_in(linear.weight.rows) for linear in linears))
        quantised, parts, column = self._quantise(x, linears), dict[Linear, Buffer](), 0
        for stack in by_format.values():
            for linear in stack:
                parts[linear] = replace(out, first_column=column, width=linear.weight.rows)
                column += BLOCK * blocks_in(linear.weight.rows)
            self._matmul(stack, quantised, parts[stack[0]], None)
        return [parts[linear] for linear in linears]

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None) -> Buffer:
        out = self.buffer(x.rows, linear.weight.rows)
        self._matmul([linear], self._quantise(x, [linear]), out, residual and self.materialise(residual))
        return out

    def head_linear(self, x: Buffer, weight: Tensor, heads: int) -> Buffer:
        x, out, outputs = self.materialise(x), self.buffer(x.rows, weight.rows), weight.rows // heads
        # Each head's rows must start a pair of panels.
        parts = [weight.row_slice(head * outputs, outputs) for head in range(heads)] if outputs % BLOCK else [weight]
        matrix, quantised = self._weights.stacked(parts), self._quantise(x, [Linear(weight)], heads)
        operands = self._operands(matrix, [Linear(weight.row_slice(0, outputs))], quantised, x.rows)
        self._program.call(
            self._kernel(matmul.head_linear, heads=heads, outputs=outputs),
            matmul.LinearArguments(out.rows.layout_address, operands, matrix.pairs, out.address, out.stride, 0, 0),
            count=out.rows.groups_address,
            tasks_per_count=matrix.pairs,
            grain=_GRAIN_WEIGHT_BYTES // matrix.pair_bytes,
        )
        return out

    def mlp(self, x: Buffer, mlp: Mlp, residual: Buffer | None) -> Buffer:
        return self._mlps(x, [mlp], residual and self.materialise(residual))

    def _quantise(self, x: Buffer, linears: Sequence[Linear], heads: int = 1) -> QuantisedInputs:
        """`x` quantised, once for each activation format that the weights need."""
        width, weight, epsilon = (
            x.width // heads,
            self._norm_weight(x.norm, x.width),
            x.norm.epsilon if x.norm else None,
        )
        quantised = {}
        for format in dict.fromkeys(FORMATS[linear.weight.format].activation_format for linear in linears):
            size = x.rows.capacity * heads * blocks_in(width) * format.block_bytes
            quantised[format] = out = self._program.allocate(size)
            kernel = self._kernel(quantise.quantise_rows, format=format, width=width, heads=heads, epsilon=epsilon)
            arguments = quantise.QuantiseArguments(x.rows.layout_address, x.address, x.stride, weight, out.address)
            self._call_by_row(kernel, arguments, x, parts=heads)
        return quantised

    def _mlps(self, x: Buffer, mlps: Sequence[Mlp], residual: Buffer | None) -> Buffer:
        """One MLP, or for rows sorted by expert, each group's own expert."""
        first = mlps[0]
        stacks = [stack for stack in ([mlp.gate for mlp in mlps if mlp.gate], [mlp.up for mlp in mlps]) if stack]
        quantised = self._quantise(x, [stack[0] for stack in stacks])
        matrices = self._weights.interleaved([[linear.weight for linear in stack] for stack in stacks])
        operands = [
            self._operands(matrix, stack, quantised, x.rows) for matrix, stack in zip(matrices, stacks, strict=True)
        ]
        format, blocks = FORMATS[first.down.weight.format].activation_format, blocks_in(first.up.weight.rows)
        intermediate = self._program.allocate(x.rows.capacity * blocks * format.block_bytes)
        gated = first.gate is not None
        self._program.call(
            self._kernel(
                matmul.gate_up, out_format=format, activation=first.activation, gated=gated, clamp=first.clamp
            ),
            matmul.GateUpArguments(x.rows.layout_address, operands[0], operands[-1], blocks, intermediate.address),
            count=x.rows.groups_address,
            tasks_per_count=blocks,
            grain=_GRAIN_WEIGHT_BYTES // (len(matrices) * matrices[0].pair_bytes),
        )
        out = self.buffer(x.rows, first.down.weight.rows)
        self._matmul([mlp.down for mlp in mlps], {format: intermediate}, out, residual)
        return out

    def _operands(self, matrix: Matrix, linears: Sequence[Linear], quantised: QuantisedInputs, rows: RowCount) -> int:
        """It also records the first product of any adapters, so the matmul's own call must come next."""
        kernel = self._kernel(microkernel.multiply_panel_pair, format=matrix.format)
        format = matrix.format.activation_format
        bias = self._vector([linear.bias for linear in linears], [linear.weight.rows for linear in linears])
        layout, pairs = self._program.struct(matrix.layout()), blocks_in(linears[0].weight.rows)
        lora = self._shrink(linears, rows, format, quantised[format].address)
        return self._program.struct(
            matmul.MatmulOperands(kernel, layout, quantised[format].address, format.block_bytes, bias, pairs, *lora)
        )

    def _matmul(
        self, linears: Sequence[Linear], quantised: QuantisedInputs, out: Buffer, residual: Buffer | None
    ) -> None:
        """The linears' outputs side by side, or for rows sorted by expert, the output of each group's own expert."""
        matrix = self._weights.stacked([linear.weight for linear in linears])
        pairs = matrix.pairs // (len(linears) if isinstance(out.rows, ExpertRows) else 1)
        operands, addend = self._operands(matrix, linears, quantised, out.rows), self._operand(residual, out)
        self._program.call(
            self._kernel(matmul.linear),
            matmul.LinearArguments(out.rows.layout_address, operands, pairs, out.address, out.stride, *addend),
            count=out.rows.groups_address,
            tasks_per_count=pairs,
            grain=_GRAIN_WEIGHT_BYTES // matrix.pair_bytes,
        )
