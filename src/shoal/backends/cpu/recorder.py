"""The `Ops` of the CPU back end. They compute nothing: each records the kernel calls that will."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

import numpy as np

from shoal.backends.cpu import memory
from shoal.backends.cpu.batch import Batch, Rows, SortedRows
from shoal.backends.cpu.formats import BLOCK, FORMATS, Encoding, blocks_in
from shoal.backends.cpu.kernels import attention as attending
from shoal.backends.cpu.kernels import experts as routing
from shoal.backends.cpu.kernels import kv_cache as paging
from shoal.backends.cpu.kernels import pointwise, rows
from shoal.backends.cpu.kernels.gemm import matmul, microkernel, quantise
from shoal.backends.cpu.program import Lease, Program
from shoal.backends.cpu.weights import Matrix, Weights
from shoal.backends.jit.compiler import Compiler
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Attention, Experts, Linear, Mlp, Norm

# Less work than this isn't worth a claim on the shared counter.
_GRAIN_WEIGHT_BYTES = 16 << 10
_GRAIN_VALUES = 4 << 10

_Encoded = dict[Encoding, Lease]


@dataclass(frozen=True)
class Buffer:
    """Columns of float32 rows. An RMS norm waits here, to be fused into the kernel that reads it."""

    lease: Lease
    rows: Rows
    stride: int  # bytes
    width: int
    first_column: int = 0
    norm: Norm | None = None

    @property
    def address(self) -> int:
        return self.lease.address + 4 * self.first_column

    def view(self) -> Floats:
        whole = self.lease.data.view(np.float32).reshape(self.rows.capacity, -1)
        return whole[:, self.first_column : self.first_column + self.width]


class Recorder:
    def __init__(self, compiler: Compiler, program: Program, weights: Weights, batch: Batch) -> None:
        self._kernel = compiler.address
        self._program = program
        self._weights = weights
        self._batch = batch
        self._sorted_rows = cache(lambda *key: program.hold(SortedRows(*key)))

    def buffer(self, count: Rows, width: int) -> Buffer:
        stride = 4 * BLOCK * blocks_in(width) + 64  # the extra line spreads a column over the cache's sets
        return Buffer(self._program.lease(count.capacity * stride), count, stride, width)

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
        x, y, out = self.settled(x), self.settled(y), self.buffer(x.rows, x.width)
        arguments = pointwise.AddArguments(self._beside(out, x), self._beside(out, y), out.address, out.stride)
        self._by_row(self._kernel(pointwise.add), arguments, out)
        return out

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        waiting = replace(self.settled(x), norm=norm)
        return self.settled(waiting) if norm.bias else waiting

    def settled(self, x: Buffer) -> Buffer:
        """With any waiting norm carried out."""
        if not x.norm:
            return x
        out, norm = self.buffer(x.rows, x.width), x.norm
        kernel = self._kernel(pointwise.normalise, width=x.width, epsilon=norm.epsilon, centred=norm.bias is not None)
        vectors = self._vector([norm.weight], [x.width]), self._vector([norm.bias], [x.width])
        self._by_row(kernel, pointwise.NormArguments(x.address, x.stride, *vectors, out.address, out.stride), out)
        return out

    def project(self, x: Buffer, linears: Sequence[Linear]) -> Sequence[Buffer]:
        widths = [BLOCK * blocks_in(linear.weight.rows) for linear in linears]
        out, encoded = self.buffer(x.rows, sum(widths)), self._encode(x, linears)
        parts = {
            linear: replace(out, first_column=sum(widths[:index]), width=linear.weight.rows)
            for index, linear in enumerate(linears)
        }
        for _, same_format in groupby(linears, lambda linear: linear.weight.format):
            run = list(same_format)
            self._multiply(run, encoded, parts[run[0]], None)
        return list(parts.values())

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None) -> Buffer:
        out = self.buffer(x.rows, linear.weight.rows)
        self._multiply([linear], self._encode(x, [linear]), out, residual and self.settled(residual))
        return out

    def mlp(self, x: Buffer, mlp: Mlp, residual: Buffer | None) -> Buffer:
        return self._mlps(x, [mlp], residual and self.settled(residual))

    def experts(self, x: Buffer, experts: Experts, residual: Buffer | None) -> Buffer:
        scores, sizes = (
            self.linear(x, experts.router, None),
            {"experts": len(experts.experts), "active": experts.active},
        )
        sorted_rows, residual = self._sorted_rows(x.rows, *sizes.values()), residual and self.settled(residual)
        picks, kernel = (
            self._program.record(sorted_rows.picks),
            self._kernel(routing.choose, **sizes, normalised=experts.normalised),
        )
        self._program.call(
            kernel, routing.ChooseArguments(picks, scores.address, scores.stride), count=x.rows.rows_address, grain=4
        )
        self._program.call(self._kernel(routing.sort, **sizes), sorted_rows.picks, count=self._program.record([1]))
        results, out = self._mlps(replace(x, rows=sorted_rows), experts.experts, None), self.buffer(x.rows, x.width)
        places = out.address, self._beside(out, residual), out.stride
        arguments = routing.CombineArguments(picks, results.address, blocks_in(x.width), *places)
        self._by_row(self._kernel(routing.combine, active=experts.active), arguments, out)
        return out

    def attention(self, query: Buffer, key: Buffer, value: Buffer, attention: Attention, layer: int) -> Buffer:
        if not query.lease is key.lease is value.lease:
            raise ValueError("attention takes the queries, keys and values of one projection")
        batch, heads, out = self._batch, self._batch.heads, self.buffer(query.rows, query.width)
        pages, rope, norms = self._program.record(batch.cache(layer)), attention.rope, attention.norms
        weights = [self._vector([norm.weight], [heads.size]) for norm in norms] if norms else [0, 0]
        turning, epsilon = 2 * len(rope.frequencies) if rope else 0, norms[0].epsilon if norms else None
        sources = query.address, key.address, value.address, query.stride, batch.angles(rope) if rope else 0
        self._program.call(
            self._kernel(paging.turn_and_store, heads=heads, turning=turning, epsilon=epsilon),
            paging.StoreArguments(query.rows.extent_address, pages, *sources, *weights),
            count=query.rows.rows_address,
            factor=heads.kv_heads,
            grain=4,
        )
        runs, run_count = memory.address(batch.runs), memory.address(batch.run_count)
        sight = attending.Mask(attention.scale, attention.window, batch.spec.causal)
        self._program.call(
            self._kernel(attending.attention, heads=heads, sight=sight),
            attending.AttentionArguments(pages, runs, run_count, query.address, query.stride, out.address, out.stride),
            count=run_count,
            factor=heads.kv_heads,
        )
        return out

    def read_rows(self, x: Buffer) -> Buffer:
        x, out = self.settled(x), self.buffer(self._batch.read_rows, x.width)
        indices = memory.address(self._batch.read_indices)
        arguments = rows.GatherArguments(indices, x.address, x.stride, blocks_in(x.width), out.address, out.stride)
        self._program.call(self._kernel(rows.gather, scatter=False), arguments, count=out.rows.rows_address, grain=16)
        return out

    def _by_row(self, kernel: int, arguments: Sequence[int], x: Buffer) -> None:
        self._program.call(kernel, arguments, count=x.rows.rows_address, grain=_GRAIN_VALUES // x.width)

    def _beside(self, out: Buffer, other: Buffer | None) -> int:
        """The address of a buffer that is laid out as `out` is, or 0."""
        if other and (other.stride, other.rows, other.norm) != (out.stride, out.rows, None):
            raise ValueError("the terms of a sum must have one shape")
        return other.address if other else 0

    def _vector(self, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> int:
        """The address of their values in turn, each padded to whole blocks; 0 if there are none."""
        if not any(tensors):
            return 0
        parts = [np.zeros(BLOCK * blocks_in(size), np.float32) for size in sizes]
        for part, tensor, size in zip(parts, tensors, sizes, strict=True):
            part[:size] = tensor.dense() if tensor else 0
        return self._program.keep(np.concatenate(parts))

    def _look_up(self, table: Tensor, indices: int, scale: float) -> Buffer:
        matrix, out = self._weights.stacked([table]), self.buffer(self._batch.all_rows, table.columns)
        arguments = rows.EmbedArguments(indices, self._program.record(matrix.packed()), out.address, out.stride)
        kernel = self._kernel(rows.embed, format=matrix.format, scale=scale)
        self._program.call(kernel, arguments, count=out.rows.rows_address)
        return out

    def _encode(self, x: Buffer, linears: Sequence[Linear]) -> _Encoded:
        """The records of `x`, once for each encoding that the weights need."""
        weight, epsilon = (self._vector([x.norm.weight], [x.width]), x.norm.epsilon) if x.norm else (0, None)
        encoded = {}
        for encoding in dict.fromkeys(FORMATS[linear.weight.format].encoding for linear in linears):
            encoded[encoding] = lease = self._program.lease(x.rows.capacity * blocks_in(x.width) * encoding.size)
            arguments = quantise.EncodeArguments(x.rows.extent_address, x.address, x.stride, weight, lease.address)
            self._by_row(self._kernel(quantise.encode, encoding=encoding, width=x.width, epsilon=epsilon), arguments, x)
        return encoded

    def _mlps(self, x: Buffer, mlps: Sequence[Mlp], residual: Buffer | None) -> Buffer:
        """One MLP, or for sorted rows each group's own."""
        first = mlps[0]
        stacks = [stack for stack in ([mlp.gate for mlp in mlps if mlp.gate], [mlp.up for mlp in mlps]) if stack]
        encoded = self._encode(x, [stack[0] for stack in stacks])
        matrices = self._weights.interleaved([[linear.weight for linear in stack] for stack in stacks])
        factors = [self._factor(matrix, stack, encoded) for matrix, stack in zip(matrices, stacks, strict=True)]
        encoding, blocks = FORMATS[first.down.weight.format].encoding, blocks_in(first.up.weight.rows)
        inner = self._program.lease(x.rows.capacity * blocks * encoding.size)
        self._program.call(
            self._kernel(matmul.inner, encoding=encoding, activation=first.activation, gated=first.gate is not None),
            matmul.InnerArguments(x.rows.extent_address, factors[0], factors[-1], blocks, inner.address),
            count=x.rows.groups_address,
            factor=blocks,
            grain=_GRAIN_WEIGHT_BYTES // (len(matrices) * matrices[0].pair_bytes),
        )
        out = self.buffer(x.rows, first.down.weight.rows)
        self._multiply([mlp.down for mlp in mlps], {encoding: inner}, out, residual)
        return out

    def _factor(self, matrix: Matrix, linears: Sequence[Linear], encoded: _Encoded) -> int:
        kernel, encoding = self._kernel(microkernel.pair, format=matrix.format), matrix.format.encoding
        bias = self._vector([linear.bias for linear in linears], [linear.weight.rows for linear in linears])
        packed, pairs = self._program.record(matrix.packed()), blocks_in(linears[0].weight.rows)
        return self._program.record(
            matmul.Factor(kernel, packed, encoded[encoding].address, encoding.size, bias, pairs)
        )

    def _multiply(self, linears: Sequence[Linear], encoded: _Encoded, out: Buffer, residual: Buffer | None) -> None:
        """The linears' outputs side by side, or for sorted rows each group's own."""
        matrix = self._weights.stacked([linear.weight for linear in linears])
        pairs = matrix.pairs // (len(linears) if isinstance(out.rows, SortedRows) else 1)
        factor, added = self._factor(matrix, linears, encoded), self._beside(out, residual)
        self._program.call(
            self._kernel(matmul.linear),
            matmul.LinearArguments(out.rows.extent_address, factor, pairs, out.address, added, out.stride),
            count=out.rows.groups_address,
            factor=pairs,
            grain=_GRAIN_WEIGHT_BYTES // matrix.pair_bytes,
        )
