"""The executor for one stage in this process."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from shoal.backends.contract import DiskTier, Readout, SamplingParams, Span, SpanResult, Stage, Watcher
from shoal.backends.sampling.readout import read_out
from shoal.backends.sampling.sampler import Sampler
from shoal.checkpoints.blocks import Floats


class LocalExecutor:
    """Runs each step on the caller's thread, before `submit` returns. It is also its model's `Executors`."""

    depth = 1
    speed = 1.0

    def __init__(self, stage: Stage, vocabulary: int, disk: DiskTier | None = None) -> None:
        self.layout = stage.layout
        self.stage, self.disk = stage, disk
        self._sampler = Sampler(vocabulary)

    def submit(self, spans: Sequence[Span]) -> Future[list[SpanResult]]:
        future: Future[list[SpanResult]] = Future()
        try:
            future.set_result(read_out(self.stage, self._sampler, spans, self.stage.forward(spans, None)))
        except Exception as error:
            future.set_exception(error)
        return future

    def submit_keeping(
        self, spans: Sequence[Span], counts: Sequence[int], hidden: Floats | None = None
    ) -> tuple[Future[list[SpanResult]], list[Floats]]:
        """Also gives the last layer's rows for so many of each span's last tokens, unless the step fails."""
        future: Future[list[SpanResult]] = Future()
        read = [span.readout.rows if span.readout else 0 for span in spans]
        computed = list(map(max, read, counts))
        wider = [
            replace(span, readout=Readout(SamplingParams(), samples=rows)) if rows > own else span
            for span, rows, own in zip(spans, computed, read, strict=True)
        ]
        try:
            parts = np.split(self.stage.forward(wider, hidden), np.cumsum(computed[:-1], dtype=int))
            rows = np.concatenate([part[len(part) - own :] for part, own in zip(parts, read, strict=True)])
            future.set_result(read_out(self.stage, self._sampler, spans, rows))
        except Exception as error:
            future.set_exception(error)
            return future, []
        return future, [part[len(part) - count :] for part, count in zip(parts, counts, strict=True)]

    def watch(self, watcher: Watcher) -> None:
        watcher([self], None)

    def close(self) -> None:
        if self.disk:
            self.disk.close()
        self.stage.close()
