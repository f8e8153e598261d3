"""The `Ops` of the CPU back end. Each operator records kernel calls for later replay, and computes nothing itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import numpy as np

from shoal.backends.cpu import memory
from shoal.backends.cpu.batch import Batch, ExpertRows, RowCount
from shoal.backends.cpu.formats import BLOCK, FORMATS, ActivationFormat, blocks_in
from shoal.backends.cpu.kernels import attention as attention_kernels
from shoal.backends.cpu.kernels import experts as expert_kernels
from shoal.backends.cpu.kernels import kv_cache, pointwise, rows
from shoal.backends.cpu.kernels.gemm import matmul, microkernel, quantise
from shoal.backends.cpu.program import Allocation, Program
from shoal.backends.cpu.weights import Matrix, Weights
from shoal.backends.jit.compiler import Compiler
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.experts import Experts
from shoal.models.mixers import Attention
from shoal.models.primitives import Linear, Mlp, Norm

# The least work that is worth an atomic claim by a thread.
_GRAIN_WEIGHT_BYTES = 16 << 10
_GRAIN_VALUES = 4 << 10

_QuantisedInputs = dict[ActivationFormat, Allocation]


@dataclass(frozen=True)
class Buffer:
    """A range of columns of float32 rows. `norm` is a pending RMS norm, to be fused into the kernel that reads them."""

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


class Recorder:
    def __init__(self, compiler: Compiler, program: Program, weights: Weights, batch: Batch) -> None:
        self._kernel = compiler.address
        self._program = program
        self._weights = weights
        self._batch = batch
        self._expert_rows = cache(lambda *key: program.hold(ExpertRows(*key)))

    def buffer(self, count: RowCount, width: int) -> Buffer:
        stride = 4 * BLOCK * blocks_in(width) + 64  # the extra cache line spreads a column over the cache's sets
        return Buffer(self._program.allocate(count.capacity * stride), count, stride, width)

    def embed(self, table: Tensor, scale: float) -> Buffer:
        batch, out = self._batch, self._look_up(table, memory.address(self._batch.tokens), scale)
        if batch.spec.pictures:
            source = memory.address(batch.picture_indices), memory.address(batch.pictures), batch.pictures.strides[0]
            arguments = rows.GatherArguments(*source, blocks_in(out.width), out.address, out.stride)
            kernel = self._kernel(rows.gather, scatter=True)
            self._program.call(kernel, arguments, count=batch.picture_rows.rows_address, grain=16)
        return out

    def positions(self, table: Tensor) -> Buffer:
        return self._look_up(table, memory.address(self._batch.positions), 1.0)

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        x, y, out = self.materialise(x), self.materialise(y), self.buffer(x.rows, x.width)
        arguments = pointwise.AddArguments(self._addend(out, x), self._addend(out, y), out.address, out.stride)
        self._call_by_row(self._kernel(pointwise.add), arguments, out)
        return out

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        pending = replace(self.materialise(x), norm=norm)
        return self.materialise(pending) if norm.bias else pending

    def materialise(self, x: Buffer) -> Buffer:
        """The buffer with any pending norm applied."""
        if not x.norm:
            return x
        out, norm = self.buffer(x.rows, x.width), x.norm
        kernel = self._kernel(pointwise.normalise, width=x.width, epsilon=norm.epsilon, centred=norm.bias is not None)
        vectors = self._vector([norm.weight], [x.width]), self._vector([norm.bias], [x.width])
        self._call_by_row(kernel, pointwise.NormArguments(x.address, x.stride, *vectors, out.address, out.stride), out)
        return out

    def project(self, x: Buffer, linears: Sequence[Linear]) -> Sequence[Buffer]:
        widths = [BLOCK * blocks_in(linear.weight.rows) for linear in linears]
        out, quantised = self.buffer(x.rows, sum(widths)), self._quantise(x, linears)
        parts = {
            linear: replace(out, first_column=sum(widths[:index]), width=linear.weight.rows)
            for index, linear in enumerate(linears)
        }
        for _, same_format in groupby(linears, lambda linear: linear.weight.format):
            adjacent = list(same_format)
            self._matmul(adjacent, quantised, parts[adjacent[0]], None)
        return list(parts.values())

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None) -> Buffer:
        out = self.buffer(x.rows, linear.weight.rows)
        self._matmul([linear], self._quantise(x, [linear]), out, residual and self.materialise(residual))
        return out

    def mlp(self, x: Buffer, mlp: Mlp, residual: Buffer | None) -> Buffer:
        return self._mlps(x, [mlp], residual and self.materialise(residual))

    def experts(self, x: Buffer, experts: Experts, residual: Buffer | None) -> Buffer:
        scores = self.linear(x, experts.router, None)
        residual = residual and self.materialise(residual)
        sizes = {"experts": len(experts.experts), "active": experts.active}
        expert_rows = self._expert_rows(x.rows, *sizes.values())
        routing = self._program.struct(expert_rows.routing)
        self._program.call(
            self._kernel(expert_kernels.route, **sizes, normalised=experts.normalised),
            expert_kernels.RouteArguments(routing, scores.address, scores.stride),
            count=x.rows.rows_address,
            grain=4,
        )
        one_task = self._program.struct([1])
        self._program.call(self._kernel(expert_kernels.sort_by_expert, **sizes), expert_rows.routing, count=one_task)
        results, out = self._mlps(replace(x, rows=expert_rows), experts.experts, None), self.buffer(x.rows, x.width)
        destination = out.address, self._addend(out, residual), out.stride
        arguments = expert_kernels.CombineArguments(routing, results.address, blocks_in(x.width), *destination)
        self._call_by_row(self._kernel(expert_kernels.combine, active=experts.active), arguments, out)
        return out

    def attention(self, query: Buffer, key: Buffer, value: Buffer, attention: Attention, layer: int) -> Buffer:
        if not query.allocation is key.allocation is value.allocation:
            raise ValueError("the queries, keys and values must come from one call of `project`")
        batch, heads, out = self._batch, self._batch.heads, self.buffer(query.rows, query.width)
        pages, rope, norms = self._program.struct(batch.cache(layer)), attention.rope, attention.norms
        weights = [self._vector([norm.weight], [heads.size]) for norm in norms] if norms else [0, 0]
        rotary_dims, epsilon = 2 * len(rope.frequencies) if rope else 0, norms[0].epsilon if norms else None
        sources = query.address, key.address, value.address, query.stride, batch.rope_table(rope) if rope else 0
        self._program.call(
            self._kernel(kv_cache.rope_and_store, heads=heads, rotary_dims=rotary_dims, epsilon=epsilon),
            kv_cache.StoreArguments(query.rows.layout_address, pages, *sources, *weights),
            count=query.rows.rows_address,
            tasks_per_count=heads.kv_heads,
            grain=4,
        )
        chunks, chunk_count = memory.address(batch.chunks), memory.address(batch.chunk_count)
        mask = attention_kernels.Mask(attention.scale, attention.window, batch.spec.causal)
        self._program.call(
            self._kernel(attention_kernels.attention, heads=heads, mask=mask),
            attention_kernels.AttentionArguments(
                pages, chunks, chunk_count, query.address, query.stride, out.address, out.stride
            ),
            count=chunk_count,
            tasks_per_count=heads.kv_heads,
        )
        return out

    def read_rows(self, x: Buffer) -> Buffer:
        x, out = self.materialise(x), self.buffer(self._batch.read_rows, x.width)
        indices = memory.address(self._batch.read_indices)
        arguments = rows.GatherArguments(indices, x.address, x.stride, blocks_in(x.width), out.address, out.stride)
        self._program.call(self._kernel(rows.gather, scatter=False), arguments, count=out.rows.rows_address, grain=16)
        return out

    def _call_by_row(self, kernel: int, arguments: Sequence[int], x: Buffer) -> None:
        self._program.call(kernel, arguments, count=x.rows.rows_address, grain=_GRAIN_VALUES // x.width)

    def _addend(self, out: Buffer, other: Buffer | None) -> int:
        """The address of a buffer that is laid out as `out` is, or 0."""
        if other and (other.stride, other.rows, other.norm) != (out.stride, out.rows, None):
            raise ValueError("buffers that are added must have the same rows and stride, and no pending norm")
        return other.address if other else 0

    def _vector(self, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> int:
        """The address of the tensors' values end to end, each padded to whole blocks; 0 if there are none."""
        if not any(tensors):
            return 0
        parts = [np.zeros(BLOCK * blocks_in(size), np.float32) for size in sizes]
        for part, tensor, size in zip(parts, tensors, sizes, strict=True):
            part[:size] = tensor.dense() if tensor else 0
        return self._program.keep(np.concatenate(parts))

    def _look_up(self, table: Tensor, indices: int, scale: float) -> Buffer:
        matrix, out = self._weights.stacked([table]), self.buffer(self._batch.all_rows, table.columns)
        arguments = rows.EmbedArguments(indices, self._program.struct(matrix.layout()), out.address, out.stride)
        kernel = self._kernel(rows.embed, format=matrix.format, scale=scale)
        self._program.call(kernel, arguments, count=out.rows.rows_address)
        return out

    def _quantise(self, x: Buffer, linears: Sequence[Linear]) -> _QuantisedInputs:
        """`x` quantised, once for each activation format that the weights need."""
        weight, epsilon = (self._vector([x.norm.weight], [x.width]), x.norm.epsilon) if x.norm else (0, None)
        quantised = {}
        for format in dict.fromkeys(FORMATS[linear.weight.format].activation_format for linear in linears):
            quantised[format] = out = self._program.allocate(x.rows.capacity * blocks_in(x.width) * format.block_bytes)
            kernel = self._kernel(quantise.quantise_rows, format=format, width=x.width, epsilon=epsilon)
            arguments = quantise.QuantiseArguments(x.rows.layout_address, x.address, x.stride, weight, out.address)
            self._call_by_row(kernel, arguments, x)
        return quantised

    def _mlps(self, x: Buffer, mlps: Sequence[Mlp], residual: Buffer | None) -> Buffer:
        """One MLP, or for rows sorted by expert, each group's own expert."""
        first = mlps[0]
        stacks = [stack for stack in ([mlp.gate for mlp in mlps if mlp.gate], [mlp.up for mlp in mlps]) if stack]
        quantised = self._quantise(x, [stack[0] for stack in stacks])
        matrices = self._weights.interleaved([[linear.weight for linear in stack] for stack in stacks])
        operands = [self._operands(matrix, stack, quantised) for matrix, stack in zip(matrices, stacks, strict=True)]
        format, blocks = FORMATS[first.down.weight.format].activation_format, blocks_in(first.up.weight.rows)
        intermediate = self._program.allocate(x.rows.capacity * blocks * format.block_bytes)
        self._program.call(
            self._kernel(matmul.gate_up, out_format=format, activation=first.activation, gated=first.gate is not None),
            matmul.GateUpArguments(x.rows.layout_address, operands[0], operands[-1], blocks, intermediate.address),
            count=x.rows.groups_address,
            tasks_per_count=blocks,
            grain=_GRAIN_WEIGHT_BYTES // (len(matrices) * matrices[0].pair_bytes),
        )
        out = self.buffer(x.rows, first.down.weight.rows)
        self._matmul([mlp.down for mlp in mlps], {format: intermediate}, out, residual)
        return out

    def _operands(self, matrix: Matrix, linears: Sequence[Linear], quantised: _QuantisedInputs) -> int:
        kernel = self._kernel(microkernel.multiply_panel_pair, format=matrix.format)
        format = matrix.format.activation_format
        bias = self._vector([linear.bias for linear in linears], [linear.weight.rows for linear in linears])
        layout, pairs = self._program.struct(matrix.layout()), blocks_in(linears[0].weight.rows)
        return self._program.struct(
            matmul.MatmulOperands(kernel, layout, quantised[format].address, format.block_bytes, bias, pairs)
        )

    def _matmul(
        self, linears: Sequence[Linear], quantised: _QuantisedInputs, out: Buffer, residual: Buffer | None
    ) -> None:
        """The linears' outputs side by side, or for rows sorted by expert, the output of each group's own expert."""
        matrix = self._weights.stacked([linear.weight for linear in linears])
        pairs = matrix.pairs // (len(linears) if isinstance(out.rows, ExpertRows) else 1)
        operands, addend = self._operands(matrix, linears, quantised), self._addend(out, residual)
        self._program.call(
            self._kernel(matmul.linear),
            matmul.LinearArguments(out.rows.layout_address, operands, pairs, out.address, addend, out.stride),
            count=out.rows.groups_address,
            tasks_per_count=pairs,
            grain=_GRAIN_WEIGHT_BYTES // matrix.pair_bytes,
        )
