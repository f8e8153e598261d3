"""The operators of one rank of a tensor split, which gather wherever the model's parts say so."""

from collections.abc import Sequence
from dataclasses import replace

from shoal.backends.cpu import memory
from shoal.backends.cpu.batch import Batch
from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels import ranks
from shoal.backends.cpu.program import Allocation, Program
from shoal.backends.cpu.recording.buffers import GRAIN_VALUES, Buffer, row_stride
from shoal.backends.cpu.recording.exchange import Exchange, Part, TokenOwners
from shoal.backends.cpu.recording.matmuls import QuantisedInputs
from shoal.backends.cpu.recording.recorder import Recorder
from shoal.backends.cpu.weights import Weights
from shoal.backends.jit.compiler import Compiler
from shoal.checkpoints.tensor import Tensor
from shoal.models.experts import Experts
from shoal.models.primitives import Linear, Mlp, Norm
from shoal.models.shares import Division, ShardedModel, SplitLinear, SplitNorm


class ShardRecorder(Recorder):
    def __init__(
        self,
        compiler: Compiler,
        program: Program,
        weights: Weights,
        batch: Batch,
        model: ShardedModel,
        exchange: Exchange,
    ) -> None:
        super().__init__(compiler, program, weights, batch)
        self._rank, self._exchange = model.shard.rank, exchange
        self._owners = model.tokens and program.hold(TokenOwners(batch, model.tokens, self._rank))
        if self._owners:
            exchange.record(program, self._owners.load, batch.all_rows)

    def look_up(self, table: Tensor, scale: float) -> Buffer:
        """Each token's row comes from the one rank that has it."""
        if not (owners := self._owners):
            return super().look_up(table, scale)
        own = self._table_rows(table, memory.address(owners.own_tokens), scale, owners.counts[self._rank])
        parts = [own if count is own.rows else self.buffer(count, own.width) for count in owners.counts]
        out = self.buffer(self._batch.all_rows, own.width)
        self._exchange.record_gather(self._program, [Part(x.allocation, x.rows, x.stride) for x in parts], out.rows)
        for part, rows in zip(parts, owners.rows, strict=True):
            self._scatter(part.address, part.stride, memory.address(rows), part.rows, out)
        return out

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        return super().norm(self._gathered(x, norm.inputs) if isinstance(norm, SplitNorm) else x, norm)

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None) -> Buffer:
        if isinstance(linear, SplitLinear) and linear.inputs and not linear.inputs.keeps_runs_of(BLOCK):
            x, linear = self._gathered(x, linear.inputs), replace(linear, inputs=None)
        return self._result(super().linear(x, linear, self._own(residual, linear)), linear)

    def mlp(self, x: Buffer, mlp: Mlp, residual: Buffer | None) -> Buffer:
        return self._result(super().mlp(x, mlp, self._own(residual, mlp.down)), mlp.down)

    def experts(self, x: Buffer, logits: Buffer, experts: Experts, residual: Buffer | None) -> Buffer:
        down = experts.experts[0].down
        return self._result(super().experts(x, logits, experts, self._own(residual, down)), down)

    def _matmul(
        self, linears: Sequence[Linear], quantised: QuantisedInputs, out: Buffer, residual: Buffer | None
    ) -> None:
        """Each rank quantises its own blocks, which are then about a third of the bytes to gather."""
        if isinstance(linear := linears[0], SplitLinear) and linear.inputs:
            ((format, own),) = quantised.items()
            blocks = Division(tuple(map(blocks_in, linear.inputs.edges)), linear.inputs.repeats)
            division = blocks.times(format.block_bytes)
            whole = self._program.allocate(out.rows.capacity * division.width)
            strides = [division.size(rank) for rank in division.ranks]
            self._gather(own, strides, division, Part(whole, out.rows, division.width), grouped=True)
            quantised = {format: whole}
        super()._matmul(linears, quantised, out, residual)

    def _own(self, residual: Buffer | None, linear: Linear) -> Buffer | None:
        if residual and isinstance(linear, SplitLinear) and residual.width > len(linear.own):
            return self.columns(residual, linear.own.start, len(linear.own))
        return residual

    def _result(self, own: Buffer, linear: Linear) -> Buffer:
        return self._gathered(own, linear.outputs) if isinstance(linear, SplitLinear) and linear.outputs else own

    def _gathered(self, own: Buffer, columns: Division) -> Buffer:
        """Rows travel with their padding, which saves packing them."""
        strides = [row_stride(columns.size(rank)) for rank in columns.ranks]
        assert (own.first_column, own.stride, own.norm) == (0, strides[self._rank], None)
        out = self.buffer(own.rows, columns.width)
        self._gather(
            own.allocation, strides, columns.times(4), Part(out.allocation, out.rows, out.stride), grouped=False
        )
        return out

    def _gather(self, own: Allocation, strides: Sequence[int], row: Division, out: Part, *, grouped: bool) -> None:
        """`row` divides the bytes of one row of the result."""
        rows = out.rows
        parts, pieces = list[Part](), list[ranks.Piece[int]]()
        for rank, stride in enumerate(strides):
            allocation = own if rank == self._rank else self._program.allocate(rows.capacity * stride)
            parts.append(Part(allocation, rows, stride))
            for index, run in enumerate(row.runs(rank)):
                pieces.append(ranks.Piece(allocation.address, stride, index * len(run), run.start, len(run)))
        self._exchange.record_gather(self._program, parts, rows)
        table = self._program.struct([field for piece in pieces for field in piece])
        self._program.call(
            self._kernel(ranks.join, grouped=grouped),
            ranks.JoinArguments(rows.layout_address, table, len(pieces), out.allocation.address, out.stride),
            count=rows.groups_address if grouped else rows.rows_address,
            tasks_per_count=len(pieces),
            grain=16 * GRAIN_VALUES * len(pieces) // row.width,
        )
