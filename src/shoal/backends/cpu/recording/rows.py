"""Operators that copy rows: from a table of embeddings, and among a step's activations."""

from shoal.backends.cpu import memory
from shoal.backends.cpu.formats import blocks_in
from shoal.backends.cpu.kernels import rows
from shoal.backends.cpu.recording.buffers import GRAIN_VALUES, Buffer, BufferRecorder
from shoal.checkpoints.tensor import Tensor


class RowRecorder(BufferRecorder):
    def embed(self, table: Tensor, scale: float) -> Buffer:
        batch, out = self._batch, self.look_up(table, scale)
        if batch.spec.pictures:
            source = memory.address(batch.picture_indices), memory.address(batch.pictures), batch.pictures.strides[0]
            arguments = rows.GatherArguments(*source, blocks_in(out.width), out.address, out.stride)
            kernel = self._kernel(rows.gather, scatter=True)
            self._program.call(kernel, arguments, count=batch.picture_rows.rows_address, grain=16)
        return out

    def look_up(self, table: Tensor, scale: float) -> Buffer:
        return self._table_rows(table, memory.address(self._batch.tokens), scale)

    def positions(self, table: Tensor) -> Buffer:
        return self._table_rows(table, memory.address(self._batch.positions), 1.0)

    def read_rows(self, x: Buffer) -> Buffer:
        x, out = self.materialise(x), self.buffer(self._batch.read_rows, x.width)
        indices = memory.address(self._batch.read_indices)
        arguments = rows.GatherArguments(indices, x.address, x.stride, blocks_in(x.width), out.address, out.stride)
        self._program.call(
            self._kernel(rows.gather, scatter=False),
            arguments,
            count=out.rows.rows_address,
            grain=GRAIN_VALUES // x.width,
        )
        return out

    def _table_rows(self, table: Tensor, indices: int, scale: float) -> Buffer:
        matrix, out = self._weights.stacked([table]), self.buffer(self._batch.all_rows, table.columns)
        arguments = rows.EmbedArguments(indices, self._program.struct(matrix.layout()), out.address, out.stride)
        kernel = self._kernel(rows.embed, format=matrix.format, scale=scale)
        self._program.call(kernel, arguments, count=out.rows.rows_address)
        return out
