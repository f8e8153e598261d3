"""One model on the cluster. It keeps its chains in line with the nodes that are there."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace

from shoal._errors import OutOfMemoryError, ShoalError, UnavailableError, first_line
from shoal.backends.common.memory import estimate_memory
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, Capacity, Sizing, page_bytes
from shoal.backends.contract import Watcher
from shoal.cluster.control.member import Member
from shoal.cluster.control.node import LiveChains
from shoal.cluster.control.placement import Chain, Demand, Machine, Share, Split, place
from shoal.cluster.data.pipeline import Pipeline
from shoal.cluster.data.stage_worker import Assignment
from shoal.cluster.data.transfer import Sources
from shoal.models.spec import Model, tensors_in

log = logging.getLogger(__name__)

_BENCH_SECONDS = 30  # a live node that failed this model is left out for so long
_RETRY_SECONDS = 5  # memory may come free with no node coming or going


def demand_of(model: Model) -> Demand:
    first, last = set(model.first_tensors()), set(model.last_tensors())
    return Demand(
        layers=tuple(sum(tensor.size for tensor in tensors_in(layer)) for layer in model.layers),
        layer_work=tuple(sum(tensor.size for tensor in layer.active_tensors()) for layer in model.layers),
        embedding=sum(tensor.size for tensor in first),
        head=sum(tensor.size for tensor in last),
        tied=bool(first & last),
        page_bytes=tuple(page_bytes(model.spec, count) for count in range(model.spec.layers + 1)),
        overhead=WORKING_BYTES,
    )


class Deployment:
    """A model's `Executors`. All but `watch` and `close` belongs to the head's monitor thread."""

    def __init__(
        self,
        name: str,
        model: Model,
        sizing: Sizing,
        split: Split,
        number: Callable[[], int],
        wake: Callable[..., None],
    ) -> None:
        self.started: Future[Capacity] = Future()  # once every chain of the first placement is ready
        self.pipelines: list[Pipeline] = []
        self.closed = False
        self._name, self._model, self._sizing, self._split = name, model, sizing, split
        self._demand, self._number, self._wake = demand_of(model), number, wake
        self._tower_bytes = model.vision.size if model.vision else 0  # it runs in the head's own process
        self._outdated: list[Pipeline] = []  # these serve until their successors have their weights
        self._benched: dict[Member, tuple[float, str]] = {}
        self._placed_on: list[Member] | None = None
        self._placed_at = 0.0
        self._context: int | None = None
        self._error: ShoalError | None = None
        self._told: tuple[list[Pipeline], ShoalError | None] = [], None
        self._watcher: Watcher = lambda *_: None
        self._lock = threading.Lock()  # keeps the watcher's calls in order

    def watch(self, watcher: Watcher) -> None:
        with self._lock:
            self._watcher = watcher
            watcher(*self._told)

    def close(self) -> None:
        self.closed = True
        self._wake()

    def claim(self, member: Member) -> int:
        """The memory that this model may come to use on a node."""
        sizes = [
            self._demand.memory(share.layers, pipeline.capacity.pages)
            for pipeline in self.pipelines
            for share in pipeline.shares
            if share.node == member.id
        ]
        return max(sizes, default=0) + self._tower_bytes * member.is_head

    def reconcile(self, memory: Mapping[Member, int], roll: Callable[[], LiveChains]) -> None:
        """`memory` has what this model may take on each live node, the head first."""
        now = time.monotonic()
        for pipeline in self.pipelines[:]:
            if fault := pipeline.fault():
                self._blame(*fault)
                self._retire(pipeline)
                self._placed_on = None
        self._benched = {member: entry for member, entry in self._benched.items() if now < entry[0]}
        members = [member for member in memory if member not in self._benched]
        if members != self._placed_on or (self._error and now - self._placed_at > _RETRY_SECONDS):
            self._placed_on, self._placed_at = members, now
            self._place({each: memory[each] - self._tower_bytes * each.is_head for each in members}, next(iter(memory)))
        for pipeline in [each for each in self.pipelines if each.is_fetched and each not in self._outdated]:
            for outdated in [each for each in self._outdated if set(each.members) & set(pipeline.members)]:
                self._retire(outdated)
            pipeline.load(roll())
        if all(each.is_ready for each in self.pipelines if each not in self._outdated):
            for outdated in self._outdated[:]:
                self._retire(outdated)
        self._tell()

    def _blame(self, member: Member, error: BaseException) -> None:
        if not member.failure:
            log.warning("node %s can't run %s: %s", member.address, self._name, first_line(error))
            # A node that has died fails its calls before it is known to be lost, and soon has no place anyway.
            self._benched[member] = time.monotonic() + _BENCH_SECONDS, first_line(error)

    def _retire(self, pipeline: Pipeline) -> None:
        pipeline.retire()
        self.pipelines.remove(pipeline)
        if pipeline in self._outdated:
            self._outdated.remove(pipeline)

    def _place(self, memory: Mapping[Member, int], head: Member) -> None:
        reports = {member: member.report.status for member in memory if member.report}
        needs = {
            member.id: estimate_memory(status.backend, status.device, self._model) for member, status in reports.items()
        }
        machines = []
        for member, status in reports.items():
            # Placement counts the CPU back end's bytes, so a node whose back end takes more seems that much smaller.
            own = needs[member.id]
            usable = int(memory[member] / max(own.weights / self._model.size, own.kv_scale))
            machines.append(Machine(member.id, usable, status.speed or 1.0, not own.refusal))
        try:
            chains = place(machines, self._demand, self._split, self._sizing.least_pages, self._sizing.wanted_pages)
        except OutOfMemoryError as error:
            faults = "".join(f"; {member.address} failed: {reason}" for member, (_, reason) in self._benched.items())
            kind = UnavailableError if self.started.done() else OutOfMemoryError
            if not self.pipelines and not self._error and self.started.done():
                log.warning("%s is out of service until a node joins: %s", self._name, error)
            self._error = None if self.pipelines else kind(f"{self._name} can't be placed: {error}{faults}")
            return
        self._error, wanted = None, [chain.shares for chain in chains]
        for pipeline in [each for each in self.pipelines if each.shares not in wanted and not each.is_ready]:
            self._retire(pipeline)
        self._outdated = [each for each in self.pipelines if each.shares not in wanted]
        # The context stays as it was first announced. A smaller pool ends answers sooner.
        self._context = self._context or max(self._sizing.fit(chain.spare_pages).context for chain in chains)
        for chain in chains:
            if chain.shares not in [pipeline.shares for pipeline in self.pipelines]:
                page_size = max(needs[share.node].page_size or PAGE for share in chain.shares)
                capacity = replace(self._sizing.fit(chain.spare_pages), context=self._context, page_size=page_size)
                self.pipelines.append(self._start(chain, capacity, list(memory), head, wanted))

    def _start(
        self,
        chain: Chain,
        capacity: Capacity,
        members: Sequence[Member],
        head: Member,
        all_shares: Sequence[Sequence[Share]],
    ) -> Pipeline:
        by_id, number = {member.id: member for member in members}, self._number()
        head_layers = next((s.layers for shares in all_shares for s in shares if s.node == head.id), None)
        sources = Sources.of(self._name, self._model, head_layers)
        stages = [(by_id[s.node], Assignment(number, self._model, s.layers, capacity, sources)) for s in chain.shares]
        places = [f"layers {job.layers.start}-{job.layers.stop - 1} on {member.address}" for member, job in stages]
        log.info("placing %s: %s", self._name, ", ".join(places))
        return Pipeline(chain, stages, head, self._wake)

    def _tell(self) -> None:
        ready = [pipeline for pipeline in self.pipelines if pipeline.is_ready]
        with self._lock:
            if (ready, self._error) != self._told:
                self._told = ready, self._error
                self._watcher(ready, self._error)
        if not self.started.done():
            if self._error:
                self.started.set_exception(self._error)
            elif ready and ready == self.pipelines:
                self.started.set_result(replace(ready[0].capacity, pages=sum(each.capacity.pages for each in ready)))
