"""One stage on a node: a thread that fetches it, loads it, and runs its steps in the order of their ids."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from shoal._errors import first_line
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Span, Stage
from shoal.backends.runtime import Runtime
from shoal.backends.sampling.readout import read_out
from shoal.backends.sampling.sampler import Sampler
from shoal.cluster.data.messages import Payload
from shoal.cluster.data.transfer import ModelFiles, TensorSource, Transfer
from shoal.cluster.status import Activity, StageStatus
from shoal.models.spec import Model

Deliver = Callable[[int, Sequence[Span], Payload], None]  # takes a step's id, its spans and this stage's output

_RECENT_SECONDS = 1.0  # a stage counts as computing for this long after a step


@dataclass(frozen=True)
class Assignment:
    """The stage that the head asks a node to run."""

    chain_id: int
    model: Model
    layers: range
    backend: str  # of one of the node's offers
    capacity: Capacity
    files: ModelFiles


class StageWorker:
    """No method blocks. The caller must not call two at once."""

    def __init__(self, assignment: Assignment, runtime: Runtime, on_bytes: Callable[[int], None]) -> None:
        self._assignment, self._runtime, self._model = assignment, runtime, assignment.model
        self._transfer = Transfer(assignment.model, assignment.layers, assignment.files, on_bytes)
        self._thread = ThreadPoolExecutor(1, "shoal-stage")
        self._activity: Activity = "fetching"
        self._stage: Stage | None = None
        self._sampler: Sampler | None = None
        self._deliver: Deliver = lambda *_: None
        self._out_of_order: dict[int, tuple[Sequence[Span], Payload]] = {}
        self._next_step_id = self._steps = 0
        self._step_seconds = self._last_end = 0.0

    def fetch(self, head: TensorSource | None) -> Future[None]:
        def run() -> None:
            self._model = self._transfer.run(head)

        return self._thread.submit(run)

    def load(self, deliver: Deliver) -> Future[None]:
        def run() -> None:
            self._activity, layers = "loading", self._assignment.layers
            self._stage = self._runtime.open(self._model, layers, self._assignment.capacity)
            if layers.stop == self._model.spec.layers:
                self._sampler = Sampler(self._model.spec.vocabulary)
            self._activity, self._deliver = "idle", deliver

        return self._thread.submit(run)

    def push(self, step_id: int, spans: Sequence[Span], payload: Payload) -> None:
        """Queue a step. Steps may arrive in any order, but a KV page is safe to reuse only if they run in order."""
        self._out_of_order[step_id] = spans, payload
        while self._next_step_id in self._out_of_order:
            self._thread.submit(self._step, self._next_step_id, *self._out_of_order.pop(self._next_step_id))
            self._next_step_id += 1

    def close(self) -> Future[None]:
        """The future resolves once the stage's memory is freed. A stage that is only fetching holds none."""
        self._transfer.cancelled = True
        closed = self._thread.submit(lambda: self._stage.close() if self._stage else None)
        self._thread.shutdown(wait=False)
        if self._activity == "fetching":
            closed = Future()
            closed.set_result(None)
        return closed

    def status(self) -> StageStatus:
        layers, recent = self._assignment.layers, time.monotonic() - self._last_end < _RECENT_SECONDS
        return StageStatus(
            model=self._assignment.files.name,
            chain=self._assignment.chain_id,
            layers=(layers.start, layers.stop),
            model_layers=self._model.spec.layers,
            activity="computing" if self._activity == "idle" and recent else self._activity,
            steps=self._steps,
            step_seconds=self._step_seconds,
            download_done=min(self._transfer.done_bytes, self._transfer.total_bytes),
            download_total=self._transfer.total_bytes,
        )

    def _step(self, step_id: int, spans: Sequence[Span], payload: Payload) -> None:
        if self._transfer.cancelled:
            return
        if self._stage and not isinstance(payload, str | list):
            began, self._activity = time.monotonic(), "computing"
            try:
                rows = self._stage.forward(spans, payload)
                payload = read_out(self._stage, self._sampler, spans, rows) if self._sampler else rows
            except Exception as error:
                payload = first_line(error)
            self._last_end, self._activity = time.monotonic(), "idle"
            self._steps, self._step_seconds = self._steps + 1, self._last_end - began
        self._deliver(step_id, spans, payload)
