"""The CPU stage. It records the forward function once, as a list of kernel calls, and replays that for each step."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import LOGIT_ROWS, CacheCopier, Collective, KernelRunner, Span, Stage
from shoal.backends.cpu import NUMERICS_VERSION
from shoal.backends.cpu.batch import Batch
from shoal.backends.cpu.program import Program, RowCount
from shoal.backends.cpu.recorder import Recorder
from shoal.backends.cpu.streaming.recorder import StreamingRecorder, tensors_on_disk
from shoal.backends.cpu.tensor_split import Exchange, ShardRecorder
from shoal.backends.cpu.threads import ThreadPool
from shoal.backends.packing.formats import blocks_in
from shoal.backends.packing.weights import PackedWeights
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.checkpoints.tensor import bypassing_page_cache, files_of
from shoal.jit.compiler import Compiler
from shoal.jit.source_digest import source_digest
from shoal.jit.target import Target, host_targets
from shoal.models.forward import forward, head, head_width, input_width
from shoal.models.parts import Linear
from shoal.models.sharding import ShardedModel
from shoal.models.spec import Model


class CpuStage(Stage):
    """A stage that is also its own `CacheCopier`."""

    def __init__(
        self,
        model: Model,
        layers: range,
        capacity: Capacity,
        *,
        threads: int,
        target: Target | None = None,
        shared: "CpuStage | None" = None,
        collective: Collective | None = None,
    ) -> None:
        """Every format in `model` must have a kernel. A `ShardedModel` needs all its layers and a `collective`.

        The stage reuses the threads and working memory of `shared`, and any matrix that both have. The two must then
        never run at the same time. A draft head that reads its target's KV cache reads that of `shared`.
        """
        self._target = target or host_targets()[0]
        compiler = Compiler(self._target)
        reads_shared_kv = model.draft_head is not None and model.draft_head.reads_target_kv
        self._batch: Batch = Batch(
            model, layers, capacity, threads, shared._batch if shared and reads_shared_kv else None
        )
        if shared and not model.spec.causal:
            self._batch.share_scratch(shared._batch)
        self.layout = self._batch.layout
        self._program: Program = shared._program if shared else Program()
        on_disk = tensors_on_disk(model, layers, capacity.on_disk) if capacity.on_disk else set()
        held = (tensor for tensor in model.tensors(layers) if tensor not in on_disk)
        self._weights: PackedWeights = PackedWeights(held, shared._weights if shared else None)
        self.streaming: StreamingRecorder | None = None
        self._exchange = Exchange(compiler, collective) if collective else None
        if isinstance(model, ShardedModel):
            assert self._exchange and len(layers) == model.spec.layers
            ops: Recorder = ShardRecorder(compiler, self._program, self._weights, self._batch, model, self._exchange)
        elif capacity.on_disk:
            ops = self.streaming = StreamingRecorder(
                compiler, self._program, self._weights, self._batch, model, layers, capacity.on_disk
            )
        else:
            ops = Recorder(compiler, self._program, self._weights, self._batch)

        hidden = ops.buffer(self._batch.all_rows, width) if (width := input_width(model, layers)) else None
        self._hidden = hidden.view() if hidden else None
        result = ops.materialise(forward(ops, model, layers, hidden))
        self._result, self._forward_calls = result.view(), self._program.end()
        self._ops, self._model = ops, model
        if layers.stop == model.spec.layers and (width := head_width(model)):
            self._record_head(width)
        if model.adapters:
            self.set_adapters(model)

        pools = range(len(self.layout.groups) + 1)
        self.entry_bytes: Sequence[int] = [sum(map(len, self._batch.entry_parts(pool, 0))) for pool in pools]
        with ExitStack() as opened:
            if self.streaming:
                opened.enter_context(bypassing_page_cache(files_of(model.tensors(layers))))
                opened.enter_context(self.streaming.reader.running())
                self.streaming.fill()
            self._weights.fill(threads)
            self._opened = opened.pop_all()
        self._threads: ThreadPool = shared._threads if shared else ThreadPool(compiler, threads)

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        step = self._batch.load(spans, hidden)
        if self._hidden is not None:
            self._hidden[: step.rows] = hidden
        if self.streaming:
            self.streaming.run(self._threads.run)
        self._run(self._forward_calls)
        return self._result[: step.result_rows].copy()

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        if adapters and len(adapters) != len(rows):
            raise ValueError(f"{len(rows)} rows have {len(adapters)} adapters")
        self._head_rows.set(len(rows))
        self._batch.load_adapters(self._head_rows, adapters or [None] * len(rows))
        self._head_input[: len(rows)] = rows
        self._run(self._head_calls)
        return self._logits[: len(rows)]

    def shortlist(self, wanted: NDArray[np.bool_]) -> None:
        tables, linear = self._ops.shortlists, self._model.head
        assert isinstance(linear, Linear)
        if linear not in tables:
            tables[linear] = np.zeros(blocks_in(linear.weight.rows), np.int64)
            self._record_head(self._head_input.shape[1])
        runs = min(wanted.shape[1], len(tables[linear]))
        tables[linear][:runs] = (wanted[:, :runs] << np.arange(len(wanted))[:, None]).sum(0)

    def set_adapters(self, model: Model) -> None:
        self._ops.adapter_sites.attach(model)
        self._batch.adapters = len(model.adapters)

    def close(self) -> None:
        self._threads.close()
        self._opened.close()
        # Free the memory now, even if a finished request still refers to this stage.
        del self._weights, self._batch, self._program, self._exchange, self._ops, self.streaming

    @property
    def kernel_runner(self) -> KernelRunner:
        return self._threads

    @property
    def cache_copier(self) -> CacheCopier:
        return self

    @property
    def arithmetic(self) -> str:
        # It covers all the source, since a page's layout or a family's arithmetic can change with no kernel changing.
        return f"cpu {NUMERICS_VERSION} {self._target.fused} {source_digest()}"

    def copy_out(self, pool: int, index: int, data: Bytes) -> None:
        for part in self._batch.entry_parts(pool, index):
            data[: len(part)], data = part, data[len(part) :]

    def copy_in(self, pool: int, index: int, data: Bytes) -> None:
        for part in self._batch.entry_parts(pool, index):
            part[:], data = data[: len(part)], data[len(part) :]

    def _record_head(self, width: int) -> None:
        self._head_rows = RowCount(LOGIT_ROWS)
        rows = self._ops.buffer(self._head_rows, width)
        self._head_input = rows.view()
        self._logits = self._ops.materialise(head(self._ops, self._model, rows)).view()
        self._head_calls = self._program.end()

    def _run(self, calls: int) -> None:
        self._threads.run(calls)
        if self._exchange:
            self._exchange.check()
