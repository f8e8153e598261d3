"""The `Ops` of the CPU back end. Each operator records kernel calls for later replay, and computes nothing itself.

A buffer's memory is reused as soon as Python drops the buffer. So an operator must hold on to its inputs until it has
allocated its results, or the two may share memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common import memory
from shoal.backends.common.sizing import PAGE
from shoal.backends.common.step_tables import key_rope
from shoal.backends.cpu.batch import Batch, ExpertRows
from shoal.backends.cpu.kernels import (
    attention,
    indexer,
    kv_cache,
    matmul,
    microkernel,
    pointwise,
    quantise,
    recurrent,
    rows,
    sparse_attention,
)
from shoal.backends.cpu.kernels import experts as moe
from shoal.backends.cpu.kernels import streams as residual_streams
from shoal.backends.cpu.kernels.attention_tasks import PARTIAL_BYTES
from shoal.backends.cpu.lora import AdapterSites, padded_weight
from shoal.backends.cpu.program import Allocation, Buffer, Program, RowCount, row_stride
from shoal.backends.packing.formats import BLOCK, ActivationFormat, blocks_in, format_of
from shoal.backends.packing.weights import Matrix, PackedWeights
from shoal.checkpoints.tensor import Tensor
from shoal.jit.compiler import Compiler
from shoal.models.parts import (
    Activation,
    Bounds,
    Convolution,
    DeltaRule,
    Experts,
    Heads,
    Linear,
    Mlp,
    NgramTable,
    Norm,
    Rope,
    StateSpace,
)

# The least work that is worth giving to another thread: about a microsecond's.
GRAIN_VALUES = 2 << 10
_GRAIN_WEIGHT_BYTES = 16 << 10

QuantisedInputs = dict[ActivationFormat, Allocation]
_Operand = Buffer | float | tuple[float, ...]


class Recorder:
    """A `StreamOps[Buffer]`. A subclass may use and override whatever is public."""

    attends_read_rows = True

    def __init__(self, compiler: Compiler, program: Program, weights: PackedWeights, batch: Batch) -> None:
        self.kernel, self.program, self.batch = compiler.address, program, batch
        self.weights, self.adapter_sites = (
            weights,
            AdapterSites(compiler, program, lambda rows: batch.adapter_tiles(rows)),
        )
        self.shortlists: dict[Linear, NDArray[np.int64]] = {}  # the tables of `matmul.shortlisted`

    # Buffers

    def buffer(self, count: RowCount, width: int) -> Buffer:
        stride = row_stride(width)
        return Buffer(self.program.allocate(count.capacity * stride), count, stride, width)

    def norm(self, x: Buffer, norm: Norm) -> Buffer:
        """A plain RMS norm is left pending, so that a matmul can fuse it."""
        pending = replace(self.materialise(x), norm=norm)
        return self.materialise(pending) if norm.bias or norm.group else pending

    def materialise(self, x: Buffer) -> Buffer:
        """The buffer with any pending norm applied."""
        if not x.norm:
            return x
        out, norm, width = self.buffer(x.rows, x.width), x.norm, x.norm.group or x.width
        kernel = self.kernel(pointwise.normalise, width=width, epsilon=norm.epsilon, centred=norm.bias is not None)
        vectors = self._norm_weights(x), self._vector([norm.bias], [x.width])
        arguments = pointwise.NormArguments(x.address, x.stride, x.width // width, *vectors, out.address, out.stride)
        self._call_by_row(kernel, arguments, out, parts=x.width // width)
        return out

    def columns(self, x: Buffer, first: int, count: int) -> Buffer:
        if not 0 <= first < first + count <= x.width:
            raise ValueError(f"columns {first} to {first + count} lie outside a width of {x.width}")
        x = self.materialise(x)
        return replace(x, first_column=x.first_column + first, width=count)

    # Weights

    def stacked(self, tensors: Sequence[Tensor]) -> Matrix:
        return self.weights.stacked(tensors)

    def interleaved(self, stacks: Sequence[Sequence[Tensor]]) -> list[Matrix]:
        return self.weights.interleaved(stacks)

    # Copying rows

    def embed(self, table: Tensor, scale: float) -> Buffer:
        out = self.look_up(table, scale)
        if self.batch.spec.generates:
            added = self.batch.added_embeddings
            indices = memory.address(added.indices)
            self.scatter_rows(memory.address(added.rows), added.rows.strides[0], indices, added.count, out, adds=True)
        return self._with_picture_rows(out, 0) if self.batch.spec.pictures else out

    def add_picture_rows(self, x: Buffer, part: int) -> Buffer:
        return self._with_picture_rows(self.materialise(x), part)

    def _with_picture_rows(self, x: Buffer, part: int) -> Buffer:
        batch, source = self.batch, self.batch.images[:, part]
        indices = memory.address(batch.image_indices)
        self.scatter_rows(memory.address(source), source.strides[0], indices, batch.image_rows, x, adds=part > 0)
        return x

    def look_up(self, table: Tensor, scale: float) -> Buffer:
        return self.table_rows(table, self.batch.tokens, scale, self.buffer(self.batch.all_rows, table.columns))

    def positions(self, table: Tensor) -> Buffer:
        return self.table_rows(table, self.batch.position_rows, 1.0, self.buffer(self.batch.all_rows, table.columns))

    def ngram_rows(self, ngrams: NgramTable, layer: int) -> Buffer:
        """The heads' rows are written with no padding, so that those of one token make one row."""
        lookup, size, heads = self.batch.ngram_lookup(ngrams), ngrams.table.columns, len(ngrams.sizes)
        allocation = self.program.allocate(4 * (lookup.count.capacity * size + BLOCK))
        self.table_rows(ngrams.table, lookup.indices, 1.0, Buffer(allocation, lookup.count, 4 * size, size))
        return Buffer(allocation, self.batch.all_rows, 4 * heads * size, heads * size)

    def read_rows(self, x: Buffer) -> Buffer:
        x, out = self.materialise(x), self.buffer(self.batch.read_rows, x.width)
        indices = memory.address(self.batch.read_indices)
        arguments = rows.CopyRowsArguments(indices, x.address, x.stride, blocks_in(x.width), out.address, out.stride)
        self._call_by_row(self.kernel(rows.copy_rows, scatter=False, adds=False), arguments, out)
        return out

    def table_rows(self, table: Tensor, indices: NDArray[np.int32], scale: float, out: Buffer) -> Buffer:
        """Write some rows of a table to `out`, scaled, and return that."""
        matrix = self.stacked([table])
        layout = self.program.struct(matrix.layout())
        arguments = rows.EmbedArguments(memory.address(indices), layout, out.address, out.stride)
        kernel = self.kernel(rows.embed, format=matrix.format, scale=scale)
        self.program.call(kernel, arguments, count=out.rows.rows_address)
        return out

    def scatter_rows(
        self, source: int, stride: int, indices: int, count: RowCount, out: Buffer, *, adds: bool = False
    ) -> None:
        """Copy or add rows to those rows of `out` that the int32 at the address `indices` name."""
        arguments = rows.CopyRowsArguments(indices, source, stride, blocks_in(out.width), out.address, out.stride)
        self.program.call(
            self.kernel(rows.copy_rows, scatter=True, adds=adds), arguments, count=count.rows_address, grain=16
        )

    # Pointwise operators

    def concatenate(self, x: Buffer, y: Buffer, heads: int) -> Buffer:
        x, y, out = self.materialise(x), self.materialise(y), self.buffer(x.rows, x.width + y.width)
        kernel = self.kernel(pointwise.concatenate, heads=heads, widths=(x.width // heads, y.width // heads))
        self._call_by_row(kernel, self._pointwise_arguments(x, y, out), out, parts=heads)
        return out

    def add(self, x: Buffer, y: Buffer) -> Buffer:
        return self._pointwise(self.kernel(pointwise.add), x, y)

    def scale(self, x: Buffer, factor: float | Tensor) -> Buffer:
        value = factor.dense().item() if isinstance(factor, Tensor) else factor
        return self._pointwise(self.kernel(pointwise.scale), x, value)

    def soft_cap(self, x: Buffer, cap: float) -> Buffer:
        return self._pointwise(self.kernel(pointwise.soft_cap), x, cap)

    def clip(self, x: Buffer, bounds: Bounds) -> Buffer:
        return self._pointwise(self.kernel(pointwise.clip), x, bounds.read())

    def activate(self, x: Buffer, activation: Activation) -> Buffer:
        return self._pointwise(self.kernel(pointwise.activation_of, activation=activation), x, 0.0)

    def gate(self, x: Buffer, gate: Buffer, activation: Activation | None) -> Buffer:
        if gate.width == x.width:
            return self._pointwise(self.kernel(pointwise.gate, activation=activation), x, gate)
        kernel = self.kernel(pointwise.gate_runs, activation=activation, size=x.width // gate.width)
        return self._pointwise(kernel, x, gate, gate.width)

    def grown(self, x: Buffer, rope: Rope) -> Buffer:
        x, out = self.materialise(x), self.buffer(x.rows, x.width)
        factors = self.batch.rope_table(rope.growth_alone(), x.rows), 8  # a cosine and a sine for each row
        arguments = pointwise.PointwiseArguments(*_operand(x, out), *factors, out.address, out.stride, out.width)
        self._call_by_row(self.kernel(pointwise.gate_runs, activation=None, size=x.width), arguments, out)
        return out

    def _pointwise(self, kernel: int, x: Buffer, y: _Operand, parts: int = 0) -> Buffer:
        x, y = self.materialise(x), self.materialise(y) if isinstance(y, Buffer) else y
        out, parts = self.buffer(x.rows, x.width), parts or -(-x.width // pointwise.TASK_COLUMNS)
        self._call_by_row(kernel, self._pointwise_arguments(x, y, out), out, parts)
        return out

    def _pointwise_arguments(self, x: Buffer, y: _Operand, out: Buffer) -> pointwise.PointwiseArguments[int]:
        second = _operand(y, out) if isinstance(y, Buffer) else (self.program.keep(np.array([y], np.float32)), 0)
        return pointwise.PointwiseArguments(*_operand(x, out), *second, out.address, out.stride, out.width)

    # Residual streams

    def mix_streams(self, x: Buffer, gates: Buffer, streams: int) -> Buffer:
        out = self.buffer(x.rows, x.width // streams)
        kernel = self.kernel(residual_streams.mix, streams=streams, width=out.width)
        self._call_by_row(kernel, self._pointwise_arguments(x, gates, out), x)
        return out

    def spread(self, x: Buffer, gates: Buffer, factor: float, residual: Buffer | None) -> Buffer:
        out, streams = self.buffer(x.rows, x.width * gates.width), gates.width
        kernel = self.kernel(
            residual_streams.spread, streams=streams, width=x.width, factor=factor, adds=bool(residual)
        )
        operands = (field for each in (x, gates, residual, out) for field in _operand(each, out))
        self._call_by_row(kernel, residual_streams.SpreadArguments(*operands), out, streams)
        return out

    def match_streams(self, x: Buffer, y: Buffer, streams: int) -> Buffer:
        out = self.buffer(x.rows, streams)
        kernel = self.kernel(residual_streams.match, streams=streams, width=x.width // streams)
        self._call_by_row(kernel, self._pointwise_arguments(x, y, out), x, streams)
        return out

    # Matmuls

    def project(self, x: Buffer, linears: Sequence[Linear]) -> Sequence[Buffer]:
        """One matmul for each weight format. The results are side by side, each starting at a whole block."""
        by_format: dict[str, list[Linear]] = {}
        for linear in dict.fromkeys(linears):
            by_format.setdefault(linear.weight.format, []).append(linear)
        out = self.buffer(x.rows, sum(BLOCK * blocks_in(linear.weight.rows) for linear in linears))
        quantised, parts, column = self._quantise(x, linears), dict[Linear, Buffer](), 0
        for stack in by_format.values():
            for linear in stack:
                parts[linear] = replace(out, first_column=column, width=linear.weight.rows)
                column += BLOCK * blocks_in(linear.weight.rows)
            self.matmul(stack, quantised, parts[stack[0]], None)
        return [parts[linear] for linear in linears]

    def linear(self, x: Buffer, linear: Linear, residual: Buffer | None) -> Buffer:
        out = self.buffer(x.rows, linear.weight.rows)
        self.matmul([linear], self._quantise(x, [linear]), out, self._materialise_any(residual))
        return out

    def head_linear(self, x: Buffer, weight: Tensor, heads: int) -> Buffer:
        x, out, outputs = self.materialise(x), self.buffer(x.rows, weight.rows), weight.rows // heads
        # Each head's rows must start a pair of panels.
        parts = [weight.row_slice(head * outputs, outputs) for head in range(heads)] if outputs % BLOCK else [weight]
        matrix, quantised = self.stacked(parts), self._quantise(x, [Linear(weight)], heads)
        operands = self._matmul_operands(matrix, [Linear(weight.row_slice(0, outputs))], quantised, x.rows)
        kernel = self.kernel(matmul.head_linear, heads=heads, outputs=outputs)
        arguments = matmul.LinearArguments(x.rows.layout_address, operands, matrix.pairs, out.address, out.stride, 0, 0)
        self._call_by_group(kernel, arguments, x.rows, matrix.pairs, matrix.pair_bytes)
        return out

    def mlp(self, x: Buffer, mlp: Mlp, residual: Buffer | None) -> Buffer:
        return self._mlps(x, [mlp], self._materialise_any(residual))

    def experts(self, x: Buffer, logits: Buffer, experts: Experts, residual: Buffer | None) -> Buffer:
        logits, residual = self.materialise(logits), self._materialise_any(residual)
        rule = experts.routing
        expert_rows = self.batch.expert_rows(x.rows, len(experts.experts), rule.active)
        routing = self.route(logits, experts, expert_rows)
        results = self.routed_mlps(x, expert_rows, experts)
        out, blocks = self.buffer(x.rows, results.width), blocks_in(results.width)
        self.program.call(
            self.kernel(moe.combine, active=rule.active),
            moe.CombineArguments(routing, results.address, blocks, out.address, out.stride, *_operand(residual, out)),
            count=out.rows.rows_address,
            tasks_per_count=blocks,
            grain=GRAIN_VALUES // (BLOCK * rule.active),
        )
        return out

    def route(self, logits: Buffer, experts: Experts, expert_rows: ExpertRows) -> int:
        """Choose each token's experts, and sort the rows by them. Returns the address of the `RoutingTables`."""
        rule, count, routing = experts.routing, len(experts.experts), self.program.struct(expert_rows.routing)
        vectors = (self._vector([tensor], [count]) for tensor in (rule.selection_bias, rule.expert_scales))
        self.program.call(
            self.kernel(moe.route, rule=moe.RouterRule.of(rule, count)),
            moe.RouteArguments(routing, logits.address, logits.stride, *vectors),
            count=logits.rows.rows_address,
        )
        sort = self.kernel(moe.sort_by_expert, experts=count, active=rule.active)
        self.program.call(sort, expert_rows.routing, count=self.program.struct([1]))
        return routing

    def routed_mlps(self, x: Buffer, expert_rows: ExpertRows, experts: Experts) -> Buffer:
        return self._mlps(replace(x, rows=expert_rows), experts.experts, None)

    def matmul(
        self, linears: Sequence[Linear], quantised: QuantisedInputs, out: Buffer, residual: Buffer | None
    ) -> None:
        """Write the linears' outputs side by side. For rows sorted by expert, each group takes only its own linear."""
        matrix = self.stacked([linear.weight for linear in linears])
        pairs = blocks_in(linears[0].weight.rows) if isinstance(out.rows, ExpertRows) else matrix.pairs
        operands, addend = self._matmul_operands(matrix, linears, quantised, out.rows), _operand(residual, out)
        kernel = matmul.linear
        if linears[0] in self.shortlists:
            kernel, addend = matmul.shortlisted, (memory.address(self.shortlists[linears[0]]), 0)
        arguments = matmul.LinearArguments(out.rows.layout_address, operands, pairs, out.address, out.stride, *addend)
        self._call_by_group(self.kernel(kernel), arguments, out.rows, pairs, matrix.pair_bytes)

    def _mlps(self, x: Buffer, mlps: Sequence[Mlp], residual: Buffer | None) -> Buffer:
        """One MLP, or for rows sorted by expert, each group's own."""
        return self.multiply_mlps(self.mlp_inputs(x, mlps[0]), x.rows, mlps, residual)

    def mlp_inputs(self, x: Buffer, mlp: Mlp) -> QuantisedInputs:
        return self._quantise(x, [linear for linear in (mlp.gate, mlp.up) if linear])

    def multiply_mlps(
        self, quantised: QuantisedInputs, count: RowCount, mlps: Sequence[Mlp], residual: Buffer | None
    ) -> Buffer:
        first, gates, ups = mlps[0], [mlp.gate for mlp in mlps if mlp.gate], [mlp.up for mlp in mlps]
        stacks = [gates, ups] if gates else [ups]
        matrices = self.interleaved([[linear.weight for linear in stack] for stack in stacks])
        operands = [self._matmul_operands(*pair, quantised, count) for pair in zip(matrices, stacks, strict=True)]
        format, blocks = format_of(first.down.weight).activation_format, blocks_in(first.up.weight.rows)
        inner = self.program.allocate(count.capacity * blocks * format.block_bytes)
        kernel = self.kernel(
            matmul.gate_up, out_format=format, activation=first.activation, gated=bool(gates), clamp=first.clamp
        )
        arguments = matmul.GateUpArguments(count.layout_address, operands[0], operands[-1], blocks, inner.address)
        self._call_by_group(kernel, arguments, count, blocks, len(matrices) * matrices[0].pair_bytes)
        out = self.buffer(count, first.down.weight.rows)
        self.matmul([mlp.down for mlp in mlps], {format: inner}, out, residual)
        return out

    def _quantise(self, x: Buffer, linears: Sequence[Linear], heads: int = 1) -> QuantisedInputs:
        """Quantise `x`, through any pending norm, once for each activation format that the weights need."""
        width, weight = x.width // heads, self._norm_weights(x)
        epsilon, quantised = x.norm.epsilon if x.norm else None, {}
        for format in dict.fromkeys(format_of(linear.weight).activation_format for linear in linears):
            size = x.rows.capacity * heads * blocks_in(width) * format.block_bytes
            quantised[format] = out = self.program.allocate(size)
            kernel = self.kernel(quantise.quantise_rows, format=format, width=width, heads=heads, epsilon=epsilon)
            arguments = quantise.QuantiseArguments(x.rows.layout_address, x.address, x.stride, weight, out.address)
            self._call_by_row(kernel, arguments, x, parts=heads)
        return quantised

    def _matmul_operands(
        self, matrix: Matrix, linears: Sequence[Linear], quantised: QuantisedInputs, count: RowCount
    ) -> int:
        """The address of a `MatmulOperands`. It leaves a place for adapters' first product, so call the matmul next."""
        kernel = self.kernel(microkernel.multiply_panel_pair, format=matrix.format)
        format = matrix.format.activation_format
        bias = self._vector([linear.bias for linear in linears], [linear.weight.rows for linear in linears])
        layout, pairs = self.program.struct(matrix.layout()), blocks_in(linears[0].weight.rows)
        activations = quantised[format].address
        fields = matmul.MatmulOperands(kernel, layout, activations, format.block_bytes, bias, pairs, matrix.slots, 0, 0)
        operands = np.array(fields, np.int64)
        if self.batch.spec.generates and not isinstance(count, ExpertRows):
            self.adapter_sites.before_matmul(linears, count, format, activations, operands)
        return self.program.keep(operands)

    # Attention

    def attention(self, query: Buffer, key: Buffer | None, value: Buffer | None, heads: Heads, layer: int) -> Buffer:
        """Three calls: one normalises, rotates and stores, one attends, and one merges any split contexts."""
        query, key, value = self.materialise(query), self._materialise_any(key), self._materialise_any(value)
        batch, shape = self.batch, kv_cache.HeadShape.of(heads)
        self._prepare_heads(query, key, value, heads, layer)
        out = self.buffer(query.rows, heads.count * heads.value_size)
        chunks = batch.query_chunks(heads, query.rows)
        bias, partials = heads.position_bias, self.program.allocate(PARTIAL_BYTES)
        mask = attention.Mask(
            heads.scale, heads.window, batch.spec.causal, bias.columns if bias else 0, heads.score_cap
        )
        sinks = self._vector([heads.sinks], [heads.count])
        # The kernel reads a page's biases at once, and so may read past the table's end.
        biases = self.program.keep(np.pad(bias.dense().ravel(), (0, PAGE))) if bias else 0
        order, cache = memory.address(chunks.order), self.program.struct(batch.kv_cache(layer, query.rows))
        operands = order, cache, sinks, biases, query.address, query.stride, out.address, out.stride, partials.address
        for kernel, table in (
            (self.kernel(attention.attention, heads=shape, mask=mask), chunks.chunks),
            (self.kernel(attention.merge_partitions, heads=shape), chunks.split_queries),
        ):
            count = memory.address(table.count)
            arguments = attention.AttentionArguments(memory.address(table.entries), count, *operands)
            self.program.call(kernel, arguments, count=count, tasks_per_count=shape.kv_heads)
        return out

    def sparse_attention(self, inputs: Sequence[Buffer], heads: Heads, layer: int) -> Buffer:
        query, key, value, index_query, index_key = map(self.materialise, inputs)
        self._prepare_heads(query, key, value, heads, layer)
        shape, index = kv_cache.HeadShape.of(heads), indexer.IndexShape.of(heads, self.batch.context)
        candidates = self._score_blocks(index_query, index_key, heads, index, layer)
        out, cache = self.buffer(query.rows, query.width), self.program.struct(self.batch.kv_cache(layer, query.rows))
        operands = *_operand(query, out), *_operand(out, out)
        self.program.call(
            self.kernel(sparse_attention.attend, heads=shape, index=index, scale=heads.scale),
            sparse_attention.SparseArguments(query.rows.layout_address, cache, candidates.address, *operands),
            count=query.rows.rows_address,
            tasks_per_count=heads.count // sparse_attention.head_tile(shape),
        )
        return out

    def _score_blocks(
        self, query: Buffer, key: Buffer, heads: Heads, shape: indexer.IndexShape, layer: int
    ) -> Allocation:
        """Store the indexer's keys, and find each query's candidates."""
        own, rope = heads.indexer, heads.rope
        assert own and rope
        as_heads = Heads(count=own.heads, kv_count=1, size=own.size, scale=1, rope=rope, query_norm=own.query_norm)
        self._rope_and_store((query, None, None), query.rows, as_heads, layer)
        candidates = self.program.allocate(query.rows.capacity * 2 * shape.candidate_bytes)
        weight, rotations = self._norm_weight(own.key_norm, own.size), self.batch.rope_table(rope, key.rows)
        for kernel, x, tasks, grain in (
            (self.kernel(indexer.store_keys, shape=shape, rope_by_row=bool(rope.axes)), key, 1, 16),
            (self.kernel(indexer.pool_keys, shape=shape, epsilon=own.key_norm.epsilon), key, 1, 16),
            (self.kernel(indexer.score_blocks, shape=shape), query, shape.parts, 1),
        ):
            source = self.program.struct(kv_cache.HeadSource(x.address, x.stride, weight, rotations))
            arguments = indexer.IndexArguments(
                self.program.struct(self.batch.kv_cache(layer, x.rows)), source, candidates.address
            )
            self.program.call(kernel, arguments, count=x.rows.rows_address, tasks_per_count=tasks, grain=grain)
        return candidates

    def _prepare_heads(self, query: Buffer, key: Buffer | None, value: Buffer | None, heads: Heads, layer: int) -> None:
        if key and key.rows is not query.rows:
            self._rope_and_store((None, key, value), key.rows, heads, layer)
            key = value = None
        self._rope_and_store((query, key, value), query.rows, heads, layer)

    def _rope_and_store(self, inputs: Sequence[Buffer | None], count: RowCount, heads: Heads, layer: int) -> None:
        """`inputs` are the queries, keys and values, for the same rows."""
        rope, norms = heads.rope, (heads.query_norm, heads.key_norm, heads.value_norm)
        if any(norm and (norm.bias or norm.group not in (None, heads.size)) for norm in norms):
            raise ValueError("the cpu back end's attention has only RMS norms of whole heads")
        if heads.latent_size and heads.value_norm:
            raise ValueError("latent attention stores no values, so it can have no value norm")
        if heads.latent_size and heads.kv_type != "f16":
            raise ValueError("latent attention's cache always has 16 bits")
        sources = []
        for x, norm, rotation in zip(inputs, norms, (rope, key_rope(heads), None), strict=True):
            table = self.batch.rope_table(rotation, count) if rotation else 0
            source = kv_cache.HeadSource(*_operand(x, x) if x else (0, 0), self._norm_weight(norm, heads.size), table)
            sources.append(self.program.struct(source))
        kernel = self.kernel(
            kv_cache.rope_and_store,
            heads=kv_cache.HeadShape.of(heads),
            rotary_dims=2 * len(rope.frequencies) if rope else 0,
            epsilons=tuple(norm.epsilon if norm else None for norm in norms),
            rope_by_row=bool(rope and rope.axes),
        )
        cache = self.program.struct(self.batch.kv_cache(layer, count))
        arguments = kv_cache.StoreArguments(count.layout_address, cache, *sources)
        grain = GRAIN_VALUES // (2 * heads.size * (heads.count // heads.kv_count + 2))
        self.program.call(kernel, arguments, count=count.rows_address, tasks_per_count=heads.kv_count, grain=grain)

    # Recurrent layers

    def convolve(self, x: Buffer, convolution: Convolution, layer: int) -> Buffer:
        x, states = self.materialise(x), self.batch.states
        out, blocks, taps = self.buffer(x.rows, x.width), blocks_in(x.width), convolution.weight.columns
        weights = np.pad(convolution.weight.dense().reshape(x.width, taps), [(0, -x.width % BLOCK), (0, 0)])
        arguments = recurrent.ConvolutionArguments(
            self.program.struct(states.reserve(4 * BLOCK * blocks * (taps - 1))),
            blocks,
            self.program.keep(np.ascontiguousarray(weights.reshape(blocks, BLOCK, taps).swapaxes(1, 2))),
            self._vector([convolution.bias], [x.width]),
            *_operand(x, out),
            out.address,
            out.stride,
        )
        biased, activation = bool(convolution.bias), convolution.activation
        kernel = self.kernel(recurrent.convolve, taps=taps, biased=biased, activation=activation)
        grain = GRAIN_VALUES // (4 * BLOCK * taps)  # a task is slow for its size, since it reads from main memory
        self.program.call(kernel, arguments, count=states.span_count_address, tasks_per_count=blocks, grain=grain)
        return out

    def delta_rule(self, qkv: Buffer, beta: Buffer, step: Buffer, scan: DeltaRule, layer: int) -> Buffer:
        shape = recurrent.ScanShape(
            heads=scan.value_heads,
            key_heads=scan.key_heads,
            key_size=scan.key_size,
            value_size=scan.value_size,
            tiled=scan.tiled,
            epsilon=scan.epsilon,
        )
        return self._scan(shape, scan, qkv, step, beta=beta, skip=None)

    def state_space(self, xbc: Buffer, step: Buffer, scan: StateSpace, layer: int) -> Buffer:
        shape = recurrent.ScanShape(
            heads=scan.heads,
            key_heads=scan.groups,
            key_size=scan.state_width,
            value_size=scan.head_size,
            step_limits=scan.step_limits,
        )
        return self._scan(shape, scan, xbc, step, beta=None, skip=scan.skip)

    def _scan(
        self,
        shape: recurrent.ScanShape,
        scan: DeltaRule | StateSpace,
        x: Buffer,
        step: Buffer,
        *,
        beta: Buffer | None,
        skip: Tensor | None,
    ) -> Buffer:
        states = self.batch.states
        coefficients, out = self.buffer(x.rows, shape.coefficients), self.buffer(x.rows, shape.heads * shape.value_size)
        arguments = recurrent.CoefficientArguments(
            *_operand(x, out),
            *_operand(step, out),
            *_operand(beta, out),
            self._vector([scan.decay_rate], [shape.heads]),
            self._vector([scan.step_bias], [shape.heads]),
            *_operand(coefficients, out),
        )
        self._call_by_row(self.kernel(recurrent.scan_coefficients, shape=shape), arguments, x)
        self.program.call(
            self.kernel(recurrent.scan, shape=shape),
            recurrent.ScanArguments(
                self.program.struct(states.reserve(shape.tiles * shape.tile_bytes)),
                *_operand(x, out),
                *_operand(coefficients, out),
                self._vector([skip], [shape.heads]),
                out.address,
                out.stride,
            ),
            count=states.span_count_address,
            tasks_per_count=shape.tiles,
        )
        return out

    # Helpers

    def _materialise_any(self, x: Buffer | None) -> Buffer | None:
        return self.materialise(x) if x else None

    def _call_by_row(self, kernel: int, arguments: Sequence[int], x: Buffer, parts: int = 1) -> None:
        """Record a call with `parts` tasks for each row of `x`."""
        grain = GRAIN_VALUES * parts // x.width
        self.program.call(kernel, arguments, count=x.rows.rows_address, tasks_per_count=parts, grain=grain)

    def _call_by_group(self, kernel: int, arguments: Sequence[int], count: RowCount, tasks: int, size: int) -> None:
        """Record a matmul with `tasks` tasks for each group of rows. Each task reads `size` bytes of weights."""
        grain = _GRAIN_WEIGHT_BYTES // size
        self.program.call(kernel, arguments, count=count.groups_address, tasks_per_count=tasks, grain=grain)

    def _vector(self, tensors: Sequence[Tensor | None], sizes: Sequence[int]) -> int:
        """The address of the tensors' values end to end, each padded to whole blocks; 0 if all are None."""
        if not any(tensors):
            return 0
        parts = [np.zeros(BLOCK * blocks_in(size), np.float32) for size in sizes]
        for part, tensor, size in zip(parts, tensors, sizes, strict=True):
            part[:size] = tensor.dense().ravel() if tensor else 0
        return self.program.keep(np.concatenate(parts))

    def _norm_weight(self, norm: Norm | None, width: int) -> int:
        """The address of a norm's weight, repeated for each group and padded to whole blocks; 0 for None."""
        if not norm:
            return 0
        return self.program.keep(padded_weight(norm.weight.dense(), width))

    def _norm_weights(self, x: Buffer) -> int:
        """The address of the `NormWeights` of a buffer's pending norm, or 0 if it has none."""
        rows = x.rows.tokens if isinstance(x.rows, ExpertRows) else x.rows
        return self.adapter_sites.norm_weights(x.norm, x.width, rows) if x.norm else 0


def _operand(x: Buffer | None, out: Buffer) -> tuple[int, int]:
    """The address and stride of a buffer that has a row for each row of `out`; zeros for None."""
    if x and (x.rows is not out.rows or x.norm):
        raise ValueError("buffers that are combined must have the same rows, and no pending norm")
    return (x.address, x.stride) if x else (0, 0)
