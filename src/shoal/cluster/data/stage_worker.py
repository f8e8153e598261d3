"""One stage on a node: a thread that fetches it, loads it, and runs its steps in the order of their numbers."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from shoal._errors import first_line
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Span, SpanResult, Stage
from shoal.backends.runtime import Runtime
from shoal.backends.sampling.readout import read_out
from shoal.backends.sampling.sampler import Sampler
from shoal.checkpoints.blocks import Floats
from shoal.cluster.data.transfer import Origin, Sources, Transfer
from shoal.cluster.status import Activity, StageStatus
from shoal.models.spec import Model

# What a stage is given and gives: nothing yet, hidden states, the last stage's results, or an earlier stage's error.
Payload = None | Floats | list[SpanResult] | str
Deliver = Callable[[int, Sequence[Span], Payload], None]

_RECENT_SECONDS = 1.0  # a stage counts as computing for this long after a step


@dataclass(frozen=True)
class Assignment:
    chain: int
    model: Model
    layers: range
    capacity: Capacity
    sources: Sources


class HostedStage:
    """Its methods are called one at a time, and return at once."""

    def __init__(self, assignment: Assignment, runtime: Runtime, on_bytes: Callable[[int], None]) -> None:
        self._assignment, self._runtime, self._model = assignment, runtime, assignment.model
        self._transfer = Transfer(assignment.model, assignment.layers, assignment.sources, on_bytes)
        self._thread = ThreadPoolExecutor(1, "shoal-stage")
        self._activity: Activity = "fetching"
        self._stage: Stage | None = None
        self._sampler: Sampler | None = None
        self._deliver: Deliver = lambda *_: None
        self._early: dict[int, tuple[Sequence[Span], Payload]] = {}
        self._next = self._steps = 0
        self._step_seconds = self._last_end = 0.0

    def fetch(self, head: Origin | None) -> Future[None]:
        def run() -> None:
            self._model = self._transfer.run(head)

        return self._thread.submit(run)

    def open(self, deliver: Deliver) -> Future[None]:
        def run() -> None:
            self._activity, layers = "loading", self._assignment.layers
            self._stage = self._runtime.open(self._model, layers, self._assignment.capacity)
            if layers.stop == self._model.spec.layers:
                self._sampler = Sampler(self._model.spec.vocabulary)
            self._activity, self._deliver = "idle", deliver

        return self._thread.submit(run)

    def push(self, number: int, spans: Sequence[Span], payload: Payload) -> None:
        """Calls may arrive in any order, but a page is safe to reuse only if steps run in theirs."""
        self._early[number] = spans, payload
        while self._next in self._early:
            self._thread.submit(self._step, self._next, *self._early.pop(self._next))
            self._next += 1

    def close(self) -> Future[None]:
        """The future is done when the memory is back. A stage that is only fetching holds none."""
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
            model=self._assignment.sources.name,
            chain=self._assignment.chain,
            layers=(layers.start, layers.stop),
            model_layers=self._model.spec.layers,
            activity="computing" if self._activity == "idle" and recent else self._activity,
            steps=self._steps,
            step_seconds=self._step_seconds,
            download_done=min(self._transfer.done, self._transfer.total),
            download_total=self._transfer.total,
        )

    def _step(self, number: int, spans: Sequence[Span], payload: Payload) -> None:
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
        self._deliver(number, spans, payload)
