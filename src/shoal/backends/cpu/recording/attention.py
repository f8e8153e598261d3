"""The attention operator: a call that norms, rotates and stores, one that attends, and one that merges partitions."""

from dataclasses import replace

import numpy as np

from shoal.backends.common.sizing import PAGE
from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels import attention as tasks
from shoal.backends.cpu.kernels import kv_cache
from shoal.backends.cpu.kernels.attention import Mask
from shoal.backends.cpu.kernels.attention_tasks import PARTIAL_BYTES
from shoal.backends.cpu.recording.buffers import GRAIN_VALUES, Buffer, BufferRecorder
from shoal.models.mixers import Heads


class AttentionRecorder(BufferRecorder):
    def attention(self, query: Buffer, key: Buffer | None, value: Buffer | None, heads: Heads, layer: int) -> Buffer:
        query, key, value = self.materialise(query), key and self.materialise(key), value and self.materialise(value)
        batch, shape, pages = self._batch, kv_cache.HeadShape.of(heads), self._program.struct(self._batch.cache(layer))
        self._rope_and_store(query, key, value, heads, pages)
        out = self.buffer(query.rows, heads.count * heads.value_size)
        chunks = batch.query_chunks(shape, heads.window, bidirectional_images=heads.bidirectional_pictures)
        bias, partials = heads.position_bias, self._program.allocate(PARTIAL_BYTES)
        mask = Mask(heads.scale, heads.window, batch.spec.causal, bias.columns if bias else 0)
        sinks = self._vector([heads.sinks], [heads.count])
        # The kernel reads a page's biases at once, which may pass the table's end.
        biases = self._program.keep(np.pad(bias.dense().ravel(), (0, PAGE))) if bias else 0
        operands = pages, sinks, biases, query.address, query.stride, out.address, out.stride, partials.address
        for kernel, table in (
            (self._kernel(tasks.attention, heads=shape, mask=mask), chunks.chunks),
            (self._kernel(tasks.merge_partitions, heads=shape), chunks.split_queries),
        ):
            count = memory.address(table.count)
            arguments = tasks.AttentionArguments(memory.address(table.entries), count, *operands)
            self._program.call(kernel, arguments, count=count, tasks_per_count=shape.kv_heads)
        return out

    def _rope_and_store(
        self, query: Buffer, key: Buffer | None, value: Buffer | None, heads: Heads, pages: int
    ) -> None:
        rope, norms = heads.rope, (heads.query_norm, heads.key_norm, heads.value_norm)
        if any(norm and (norm.bias or norm.group not in (None, heads.size)) for norm in norms):
            raise ValueError("the cpu back end's attention has only RMS norms of whole heads")
        if heads.latent_size and heads.value_norm:
            raise ValueError("latent attention stores no values, so it can have no value norm")
        if heads.latent_size and heads.kv_type != "f16":
            raise ValueError("latent attention's cache is always float16")
        sources = []
        for x, norm, rotation in zip(
            (query, key, value), norms, (rope, rope and replace(rope, growth=None), None), strict=True
        ):
            table = self._batch.rope_table(rotation) if rotation else 0
            source = kv_cache.HeadSource(*self._operand(x, query), self._norm_weight(norm, heads.size), table)
            sources.append(self._program.struct(source))
        kernel = self._kernel(
            kv_cache.rope_and_store,
            heads=kv_cache.HeadShape.of(heads),
            rotary_dims=2 * len(rope.frequencies) if rope else 0,
            epsilons=tuple(norm.epsilon if norm else None for norm in norms),
            stores=key is not None,
            rope_by_row=bool(rope and rope.axes),
        )
        arguments = kv_cache.StoreArguments(query.rows.layout_address, pages, *sources)
        grain = GRAIN_VALUES // (2 * heads.size * (heads.count // heads.kv_count + 2))
        self._program.call(
            kernel, arguments, count=query.rows.rows_address, tasks_per_count=heads.kv_count, grain=grain
        )
