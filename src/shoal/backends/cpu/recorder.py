"""The `Ops` of the CPU back end. They compute nothing: each records the kernel calls that will."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from shoal.backends.cpu import memory
from shoal.backends.cpu.batch import Batch, Rows
from shoal.backends.cpu.formats import BLOCK, FORMATS, Encoding, blocks_in
from shoal.backends.cpu.kernels import attention, cache, panel, products, records, rows
from shoal.backends.cpu.program import Lease, Program
from shoal.backends.cpu.weights import Matrix, Weights
from shoal.backends.jit.compiler import Compiler
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.spec import Rope

# Less work than this isn't worth a claim on the shared counter.
_GRAIN_WEIGHT_BYTES = 16 << 10
_GRAIN_VALUES = 4 << 10


@dataclass(frozen=True)
class Activation:
    """Columns of a float32 buffer. A norm or a rotation waits here, to be fused into the kernel that reads it."""

    lease: Lease
    rows: Rows
    stride: int  # bytes
    width: int
    first_column: int = 0
    norm: tuple[Tensor, float] | None = None
    turned: bool = False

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

    def buffer(self, count: Rows, width: int) -> Activation:
        stride = 4 * BLOCK * blocks_in(width) + 64  # the extra line spreads a column over the cache's sets
        return Activation(self._program.lease(count.capacity * stride), count, stride, width)

    def embed(self, table: Tensor) -> Activation:
        matrix, out = self._weights.stacked([table]), self.buffer(self._batch.all_rows, table.columns)
        tokens = memory.address(self._batch.tokens)
        arguments = rows.EmbedArguments(tokens, self._program.record(matrix.packed()), out.address, out.stride)
        self._program.call(self._kernel(rows.embed, format=matrix.format), arguments, count=out.rows.rows_address)
        return out

    def norm(self, x: Activation, weight: Tensor, epsilon: float) -> Activation:
        return replace(_plain(x), norm=(weight, epsilon))

    def rope(self, x: Activation, rope: Rope) -> Activation:
        return replace(_plain(x), turned=True)

    def project(self, x: Activation, weights: Sequence[Tensor]) -> Sequence[Activation]:
        widths = [BLOCK * blocks_in(weight.rows) for weight in weights]
        out, encoded = self.buffer(x.rows, sum(widths)), self._encode(x, weights)
        parts = {w: replace(out, first_column=sum(widths[:i]), width=w.rows) for i, w in enumerate(weights)}
        for _, same_format in groupby(weights, lambda weight: weight.format):
            run = list(same_format)
            self._multiply(self._weights.stacked(run), encoded, parts[run[0]], None)
        return list(parts.values())

    def linear(self, x: Activation, weight: Tensor, residual: Activation | None = None) -> Activation:
        out = self.buffer(x.rows, weight.rows)
        self._multiply(self._weights.stacked([weight]), self._encode(x, [weight]), out, residual)
        return out

    def gated_mlp(self, x: Activation, gate: Tensor, up: Tensor, down: Tensor, residual: Activation) -> Activation:
        encoded, matrices = self._encode(x, [gate, up]), self._weights.interleaved([gate, up])
        encoding, blocks = FORMATS[down.format].encoding, blocks_in(gate.rows)
        inner = self._program.lease(x.rows.capacity * blocks * encoding.size)
        gates, ups = (self._factor(matrix, encoded) for matrix in matrices)
        self._program.call(
            self._kernel(products.gated, encoding=encoding),
            products.GatedArguments(x.rows.extent_address, gates, ups, blocks, inner.address),
            count=x.rows.groups_address,
            factor=blocks,
            grain=_GRAIN_WEIGHT_BYTES // (4 * matrices[0].panel_bytes),
        )
        out = self.buffer(x.rows, down.rows)
        self._multiply(self._weights.stacked([down]), {encoding: inner}, out, residual)
        return out

    def attention(self, query: Activation, key: Activation, value: Activation, layer: int) -> Activation:
        if not (query.turned and key.turned and query.lease is key.lease is _plain(value).lease):
            raise ValueError("attention takes the turned queries and keys, and the values, of one projection")
        batch, heads, out = self._batch, self._batch.heads, self.buffer(query.rows, query.width)
        pages, angles = self._program.record(batch.cache(layer)), memory.address(batch.angles)
        self._program.call(
            self._kernel(cache.turn_and_store, heads=heads),
            cache.StoreArguments(
                query.rows.extent_address, pages, query.address, key.address, value.address, query.stride, angles
            ),
            count=query.rows.rows_address,
            factor=heads.kv_heads,
            grain=4,
        )
        runs, run_count = memory.address(batch.runs), memory.address(batch.run_count)
        self._program.call(
            self._kernel(attention.attention, heads=heads),
            attention.AttentionArguments(pages, runs, run_count, query.address, query.stride, out.address, out.stride),
            count=run_count,
            factor=heads.kv_heads,
        )
        return out

    def read_rows(self, x: Activation) -> Activation:
        out, indices = self.buffer(self._batch.read_rows, x.width), memory.address(self._batch.read_indices)
        arguments = rows.GatherArguments(
            indices, _plain(x).address, x.stride, blocks_in(x.width), out.address, out.stride
        )
        self._program.call(self._kernel(rows.gather), arguments, count=out.rows.rows_address, grain=16)
        return out

    def _encode(self, x: Activation, weights: Sequence[Tensor]) -> dict[Encoding, Lease]:
        """The records of `x`, once for each encoding that the weights need."""
        _plain(replace(x, norm=None))
        blocks, norm_weight, epsilon = blocks_in(x.width), 0, None
        if x.norm:
            norm_weight = self._program.keep(np.pad(x.norm[0].dense(), (0, blocks * BLOCK - x.width)))
            epsilon = x.norm[1]
        encoded = {}
        for encoding in dict.fromkeys(FORMATS[weight.format].encoding for weight in weights):
            encoded[encoding] = lease = self._program.lease(x.rows.capacity * blocks * encoding.size)
            self._program.call(
                self._kernel(records.encode, encoding=encoding, width=x.width, epsilon=epsilon),
                records.EncodeArguments(x.rows.extent_address, x.address, x.stride, norm_weight, lease.address),
                count=x.rows.rows_address,
                grain=_GRAIN_VALUES // x.width,
            )
        return encoded

    def _factor(self, matrix: Matrix, encoded: dict[Encoding, Lease]) -> int:
        kernel, encoding = self._kernel(panel.panel, format=matrix.format), matrix.format.encoding
        packed = self._program.record(matrix.packed())
        return self._program.record(products.Factor(kernel, packed, encoded[encoding].address, encoding.size))

    def _multiply(
        self, matrix: Matrix, encoded: dict[Encoding, Lease], out: Activation, residual: Activation | None
    ) -> None:
        if residual and (residual.stride, residual.rows) != (out.stride, out.rows):
            raise ValueError("a residual has the shape of the product")
        panels, added = 2 * matrix.pairs, _plain(residual).address if residual else 0
        factor = self._factor(matrix, encoded)
        self._program.call(
            self._kernel(products.linear),
            products.LinearArguments(out.rows.extent_address, factor, panels, out.address, added, out.stride),
            count=out.rows.groups_address,
            factor=panels,
            grain=_GRAIN_WEIGHT_BYTES // matrix.panel_bytes,
        )


def _plain(x: Activation) -> Activation:
    if x.norm or x.turned:
        raise ValueError("no kernel fuses a norm or a rotation into this operator")
    return x
