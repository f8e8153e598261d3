"""The CPU stage: it records the forward function once, and replays it for each step."""

import logging
from collections import Counter
from collections.abc import Sequence

from shoal.backends.collective import Collective
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import LOGIT_ROWS, KernelTasks, Span
from shoal.backends.cpu.batch import Batch, RowCount
from shoal.backends.cpu.formats import FORMATS
from shoal.backends.cpu.pool import ThreadPool
from shoal.backends.cpu.program import Program
from shoal.backends.cpu.recording.exchange import Exchange
from shoal.backends.cpu.recording.recorder import Recorder
from shoal.backends.cpu.recording.shard import ShardRecorder
from shoal.backends.cpu.weights import Weights
from shoal.backends.jit.compiler import Compiler
from shoal.backends.jit.target import Target, host_targets
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.checkpoints.tensor import Tensor
from shoal.models.forward import forward, head, head_width, input_width
from shoal.models.shares import ShardedModel
from shoal.models.spec import Model

log = logging.getLogger(__name__)


def with_cpu_formats(model: Model) -> Model:
    """The model with Q8_0 in place of any format that has no kernel."""
    changed: Counter[str] = Counter()

    def convert(tensor: Tensor) -> Tensor:
        if tensor.format in FORMATS or len(tensor.shape) == 1:
            return tensor
        changed[tensor.format] += 1
        return tensor.quantised("Q8_0")

    model = model.map(convert)
    for format, count in changed.items():
        log.warning("%d %s tensors become Q8_0, which takes more memory: Shoal has no %s kernel", count, format, format)
    return model


class CpuStage:
    def __init__(
        self,
        model: Model,
        layers: range,
        capacity: Capacity,
        *,
        threads: int,
        target: Target | None = None,
        beside: "CpuStage | None" = None,
        collective: Collective | None = None,
    ) -> None:
        """Every format in `model` must have a kernel.

        A stage `beside` another shares its threads, working memory and any matrix that both have. The two must never
        run at the same time. A `ShardedModel` needs all its layers and a `collective`.
        """
        self.target = target or host_targets()[0]
        compiler, is_last = Compiler(self.target), layers.stop == model.spec.layers
        self._returns_read_rows = is_last and model.spec.causal
        self._batch = Batch(model, layers, capacity, threads)
        if beside and not model.spec.causal:
            self._batch.share_scratch(beside._batch)
        self.layout = self._batch.layout
        self._program: Program = beside._program if beside else Program()
        self._weights: Weights = Weights(model.tensors(layers), beside._weights if beside else None)
        self._exchange = Exchange(compiler, collective) if collective else None
        if isinstance(model, ShardedModel):
            assert self._exchange and len(layers) == model.spec.layers
            ops: Recorder = ShardRecorder(compiler, self._program, self._weights, self._batch, model, self._exchange)
        else:
            ops = Recorder(compiler, self._program, self._weights, self._batch)

        hidden = ops.buffer(self._batch.all_rows, width) if (width := input_width(model, layers)) else None
        self._hidden = hidden.view() if hidden else None
        result = ops.materialise(forward(ops, model, layers, hidden))
        self._result, self._forward_calls = result.view(), self._program.end()
        if is_last and (width := head_width(model)):
            self._head_rows = RowCount(LOGIT_ROWS)
            rows = ops.buffer(self._head_rows, width)
            self._head_input, self._logits = rows.view(), ops.materialise(head(ops, model, rows)).view()
            self._head_calls = self._program.end()
        self.entry_bytes: Sequence[int] = [
            sum(map(len, self._entry_parts(pool, 0))) for pool in range(len(self.layout.groups) + 1)
        ]
        self._weights.fill(threads)
        self._pool: ThreadPool = beside._pool if beside else ThreadPool(compiler, threads)

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        tokens, read = self._batch.load(spans)
        if self._hidden is not None:
            if hidden is None or hidden.shape != self._hidden[:tokens].shape:
                raise ValueError("this stage needs the previous stage's row for each token")
            self._hidden[:tokens] = hidden
        self._run(self._forward_calls)
        return self._result[: read if self._returns_read_rows else tokens].copy()

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        if adapters and len(adapters) != len(rows):
            raise ValueError(f"{len(rows)} rows have {len(adapters)} adapters")
        self._head_rows.set(len(rows))
        self._batch.load_adapters(self._head_rows, adapters or [None] * len(rows))
        self._head_input[: len(rows)] = rows
        self._run(self._head_calls)
        return self._logits[: len(rows)]

    def run_kernels(self, calls: Sequence[KernelTasks]) -> None:
        self._pool.run_once(calls)

    def copy_out(self, pool: int, index: int, data: Bytes) -> None:
        for part in self._entry_parts(pool, index):
            data[: len(part)], data = part, data[len(part) :]

    def copy_in(self, pool: int, index: int, data: Bytes) -> None:
        for part in self._entry_parts(pool, index):
            part[:], data = data[: len(part)], data[len(part) :]

    def _run(self, calls: int) -> None:
        self._pool.run(calls)
        if self._exchange:
            self._exchange.check()

    def _entry_parts(self, pool: int, index: int) -> list[Bytes]:
        if pool == len(self.layout.groups):
            return self._batch.states.parts(index)
        return [self._batch.pools[pool].pages.entry(index)] if pool in self._batch.pools else []

    def close(self) -> None:
        self._pool.close()
        # The memory goes back now, even if a finished request still refers to this stage.
        del self._weights, self._batch, self._program, self._exchange
