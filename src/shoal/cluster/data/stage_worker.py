"""One stage on a node: a thread that fetches it, loads it, and then reads its steps from their connection."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import cast

from shoal._errors import first_line
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import DiskTier, Span, SpanResult, Stage
from shoal.backends.runtime import Runtime
from shoal.backends.sampling.readout import run_step
from shoal.backends.sampling.sampler import Sampler
from shoal.checkpoints.blocks import Floats
from shoal.cluster.data.channel import LinkError, frame_of
from shoal.cluster.data.route import Command, StageCrash, StageLinks, StageReply, Step, pack, unpack
from shoal.cluster.data.transfer import SourceFiles, TensorSource, Transfer
from shoal.cluster.status import Activity, StageStatus
from shoal.models.sharding import Shard, shard_model
from shoal.models.spec import Model

_RECENT_SECONDS = 1.0  # a stage counts as computing for this long after a step
# A core that sleeps while the other stages work is slow when it wakes, so a stage polls for this long after a step.
_AWAKE_SECONDS = 0.25


@dataclass(frozen=True)
class Assignment:
    """The stage that the head asks a node to run."""

    chain_id: int
    model: Model
    layers: range
    backend: str  # of one of the node's offers
    capacity: Capacity
    files: SourceFiles
    shard: Shard | None = None  # in a tensor group

    @property
    def share(self) -> float:
        """The fraction that it holds of each of its layers."""
        return self.shard.shares[self.shard.rank] / sum(self.shard.shares) if self.shard else 1.0

    def describe(self) -> str:
        return f"{self.share:.0%} of each layer" if self.shard else f"layers {self.layers.start}-{self.layers.stop - 1}"


class StageWorker:
    """No method blocks, and the caller must not call two at once. A `Command` may use the public attributes."""

    def __init__(self, assignment: Assignment, runtime: Runtime, on_bytes: Callable[[int], None]) -> None:
        self.assignment, self._runtime = assignment, runtime
        self._model = shard_model(assignment.model, assignment.shard) if assignment.shard else assignment.model
        self.disk: DiskTier | None = None  # closed before the stage
        self._transfer = Transfer(self._model, assignment.layers, assignment.files, on_bytes)
        self._thread = ThreadPoolExecutor(1, "shoal-stage")
        self._activity: Activity = "fetching"
        self._links: StageLinks | None = None
        self._stage: Stage | None = None
        self._sampler: Sampler | None = None
        self._steps = 0
        self._step_seconds = self._last_end = 0.0

    @property
    def stage(self) -> Stage:
        assert self._stage, "the stage has not loaded"
        return self._stage

    def fetch(self, head: TensorSource | None) -> Future[None]:
        def run() -> None:
            self._model = self._transfer.run(head)

        return self._thread.submit(run)

    def load(self, links: StageLinks) -> Future[None]:
        """Load the stage, and then run the steps that arrive on `links` until it is closed."""
        self._links, self._activity = links, "loading"
        loaded = self._thread.submit(self._open, links)
        self._thread.submit(lambda: None if loaded.exception() else self._serve(links))
        return loaded

    def broken_peer(self) -> int | None:
        return self._links.broken_peer() if self._links else None

    def close(self) -> Future[None]:
        """The future resolves once the stage's memory is freed. A stage that is only fetching holds none."""
        self._transfer.cancelled = True
        if self._links:
            self._links.abort()
            closed = self._thread.submit(self._free)
        else:
            closed = Future()
            closed.set_result(None)
        self._thread.shutdown(wait=False)
        return closed

    def status(self) -> StageStatus:
        layers, recent = self.assignment.layers, time.monotonic() - self._last_end < _RECENT_SECONDS
        shard = self.assignment.shard
        return StageStatus(
            model=self.assignment.files.name,
            chain=self.assignment.chain_id,
            layers=(layers.start, layers.stop),
            model_layers=self._model.spec.layers,
            activity="computing" if self._activity == "idle" and recent else self._activity,
            steps=self._steps,
            step_seconds=self._step_seconds,
            download_done=min(self._transfer.done_bytes, self._transfer.total_bytes),
            download_total=self._transfer.total_bytes,
            rank=shard.rank if shard else None,
            share=self.assignment.share,
        )

    def _open(self, links: StageLinks) -> None:
        layers, capacity = self.assignment.layers, self.assignment.capacity
        if links.mesh:
            self._stage = self._runtime.open_shard(self._model, capacity, links.mesh)
        else:
            self._stage = self._runtime.open(self._model, layers, capacity)
        if layers.stop == self._model.spec.layers:
            self._sampler = Sampler(self._model.spec.vocabulary)
        self._activity = "idle"

    def _free(self) -> None:
        if self.disk:
            self.disk.close()
        if self._stage:
            self._stage.close()

    def _serve(self, links: StageLinks) -> None:
        """When a link fails, the other links stay open, so that only the stages at its two ends report a fault."""
        try:
            while not self._transfer.cancelled:
                try:
                    data = links.steps.receive(spin=self._last_end + _AWAKE_SECONDS - time.monotonic())
                except OSError:
                    return
                message: Step | Command = unpack(data)
                if isinstance(message, Step):
                    self._step(message, links)
                    continue
                if links.successor:
                    links.successor.send(frame_of(data))
                links.replies.send(pack(StageReply(message.id, message.run(self))))
        except LinkError:
            return
        except Exception as error:
            links.replies.send(pack(StageCrash(first_line(error))))

    def _step(self, step: Step, links: StageLinks) -> None:
        payload = step.payload if isinstance(step.payload, str) else self._compute(step.spans, step.payload)
        if links.successor:
            links.successor.send(pack(Step(step.id, step.spans, cast("Floats | str", payload))))
        elif links.gives_results:
            links.replies.send(pack(StageReply(step.id, payload)))
        if links.mesh:
            links.mesh.end_step(payload if isinstance(payload, str) else "")

    def _compute(self, spans: Sequence[Span], hidden: Floats | None) -> Floats | list[SpanResult] | str:
        """The hidden states for the next stage, the results if this is the last, or the text of an error."""
        began, self._activity = time.monotonic(), "computing"
        try:
            stage, sampler = self.stage, self._sampler
            return run_step(stage, sampler, spans, hidden) if sampler else stage.forward(spans, hidden)
        except LinkError:
            raise  # no request is at fault
        except Exception as error:
            return first_line(error)
        finally:
            self._last_end, self._activity = time.monotonic(), "idle"
            self._steps, self._step_seconds = self._steps + 1, self._last_end - began
