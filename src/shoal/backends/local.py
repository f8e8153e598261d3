"""The executor for one stage in this process."""

from collections.abc import Sequence
from concurrent.futures import Future

from shoal.backends.contract import DiskTier, OnDisk, Span, SpanResult, Stage, Watcher
from shoal.backends.sampling.readout import run_step
from shoal.backends.sampling.sampler import Sampler
from shoal.checkpoints.blocks import Floats
from shoal.models.spec import Model


class LocalExecutor:
    """Runs each step on the caller's thread, before `submit` returns. It is also its model's `Executors`."""

    depth = 1
    speed = 1.0

    def __init__(
        self, stage: Stage, vocabulary: int, disk: DiskTier | None = None, on_disk: OnDisk | None = None
    ) -> None:
        self.layout, self.on_disk = stage.layout, on_disk
        self.stage, self.disk = stage, disk
        self._sampler = Sampler(vocabulary)

    def submit(self, spans: Sequence[Span], hidden: Floats | None = None) -> Future[list[SpanResult]]:
        """Run a step. `hidden` is for a draft head, which takes a state with each token."""
        future: Future[list[SpanResult]] = Future()
        try:
            future.set_result(run_step(self.stage, self._sampler, spans, hidden))
        except Exception as error:
            future.set_exception(error)
        return future

    def set_adapters(self, model: Model) -> None:
        self.stage.set_adapters(model)

    def watch(self, watcher: Watcher) -> None:
        watcher([self], None)

    def close(self) -> None:
        if self.disk:
            self.disk.close()
        self.stage.close()
