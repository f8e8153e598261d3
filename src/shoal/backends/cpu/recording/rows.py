"""Operators that copy rows: from a table of embeddings, and among a step's activations."""

from shoal.backends.cpu import memory
from shoal.backends.cpu.batch import RowCount
from shoal.backends.cpu.formats import blocks_in
from shoal.backends.cpu.kernels import rows
from shoal.backends.cpu.recording.buffers import GRAIN_VALUES, Buffer, BufferRecorder
from shoal.checkpoints.tensor import Tensor


class RowRecorder(BufferRecorder):
    def embed(self, table: Tensor, scale: float) -> Buffer:
        batch, out = self._batch, self.look_up(table, scale)
        if batch.spec.pictures:
            source, indices = memory.address(batch.pictures), memory.address(batch.picture_indices)
            self._scatter(source, batch.pictures.strides[0], indices, batch.picture_rows, out)
        return out

    def look_up(self, table: Tensor, scale: float) -> Buffer:
        return self._table_rows(table, memory.address(self._batch.tokens), scale, self._batch.all_rows)

    def positions(self, table: Tensor) -> Buffer:
        return self._table_rows(table, memory.address(self._batch.positions), 1.0, self._batch.all_rows)

    def read_rows(self, x: Buffer) -> Buffer:
        x, out = self.materialise(x), self.buffer(self._batch.read_rows, x.width)
        indices = memory.address(self._batch.read_indices)
        arguments = rows.CopyRowsArguments(indices, x.address, x.stride, blocks_in(x.width), out.address, out.stride)
        self._program.call(
            self._kernel(rows.copy_rows, scatter=False),
            arguments,
            count=out.rows.rows_address,
            grain=GRAIN_VALUES // x.width,
        )
        return out

    def _scatter(self, source: int, stride: int, indices: int, count: RowCount, out: Buffer) -> None:
        arguments = rows.CopyRowsArguments(indices, source, stride, blocks_in(out.width), out.address, out.stride)
        self._program.call(self._kernel(rows.copy_rows, scatter=True), arguments, count=count.rows_address, grain=16)

    def _table_rows(self, table: Tensor, indices: int, scale: float, count: RowCount) -> Buffer:
        matrix, out = self._weights.stacked([table]), self.buffer(count, table.columns)
        arguments = rows.EmbedArguments(indices, self._program.struct(matrix.layout()), out.address, out.stride)
        kernel = self._kernel(rows.embed, format=matrix.format, scale=scale)
        self._program.call(kernel, arguments, count=out.rows.rows_address)
        return out
