"""One model on the cluster. Its chains are placed again whenever a node joins or fails."""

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
from shoal.cluster.control.chain import Chain
from shoal.cluster.control.member import Member
from shoal.cluster.control.node import LiveChains
from shoal.cluster.control.placement import ChainPlan, Footprint, NodeResources, Split, StagePlan, place
from shoal.cluster.data.pipeline import Pipeline
from shoal.cluster.data.stage_worker import Assignment
from shoal.cluster.data.transfer import ModelFiles
from shoal.models.spec import Model, tensors_in

log = logging.getLogger(__name__)

_EXCLUDE_SECONDS = 30  # a live node that failed to run this model is left out for this long
_RETRY_SECONDS = 5  # a failed placement is retried, since memory may be freed without any node joining


def footprint_of(model: Model) -> Footprint:
    first, last = set(model.first_tensors()), set(model.last_tensors())
    return Footprint(
        layers=tuple(sum(tensor.size for tensor in tensors_in(layer)) for layer in model.layers),
        layer_work=tuple(sum(tensor.size for tensor in layer.active_tensors()) for layer in model.layers),
        embedding=sum(tensor.size for tensor in first),
        lm_head=sum(tensor.size for tensor in last),
        tied=bool(first & last),
        page_bytes=tuple(page_bytes(model.spec, count) for count in range(model.spec.layers + 1)),
        overhead=WORKING_BYTES,
    )


class Deployment:
    """A model's `Executors`. Only the head's monitor thread calls it, except for `watch` and `close`."""

    def __init__(
        self,
        name: str,
        model: Model,
        sizing: Sizing,
        split: Split,
        new_chain_id: Callable[[], int],
        wake: Callable[..., None],
    ) -> None:
        self.started: Future[Capacity] = Future()  # resolves once every chain of the first placement is ready
        self.chains: list[Chain] = []
        self.closed = False
        self._name, self._model, self._sizing, self._split = name, model, sizing, split
        self._footprint, self._new_chain_id, self._wake = footprint_of(model), new_chain_id, wake
        self._tower_bytes = model.vision.size if model.vision else 0  # the vision tower runs on the head
        self._outdated: list[Chain] = []  # these keep serving until their replacements have fetched their weights
        self._excluded: dict[Member, tuple[float, str]] = {}  # until when, and the error
        self._placed_on: list[Member] | None = None
        self._placed_at = 0.0
        self._context: int | None = None
        self._error: ShoalError | None = None
        self._notified: tuple[list[Pipeline], ShoalError | None] = [], None
        self._watcher: Watcher = lambda *_: None
        self._lock = threading.Lock()  # keeps the watcher's calls in order

    def watch(self, watcher: Watcher) -> None:
        with self._lock:
            self._watcher = watcher
            watcher(*self._notified)

    def close(self) -> None:
        self.closed = True
        self._wake()

    def reserved_bytes(self, member: Member) -> int:
        """The most memory that this model may use on a node."""
        sizes = [
            self._footprint.memory(stage.layers, chain.capacity.pages)
            for chain in self.chains
            for stage in chain.stages
            if stage.node == member.id
        ]
        return max(sizes, default=0) + self._tower_bytes * member.is_head

    def reconcile(self, memory: Mapping[Member, int], live_chains: Callable[[], LiveChains]) -> None:
        """Retire failed chains, place new ones, and load those that have been fetched.

        `memory` has the bytes that this model may take on each live node, the head first.
        """
        now = time.monotonic()
        for chain in self.chains[:]:
            if fault := chain.fault():
                self._exclude(*fault)
                self._retire(chain)
                self._placed_on = None
        self._excluded = {member: entry for member, entry in self._excluded.items() if now < entry[0]}
        members = [member for member in memory if member not in self._excluded]
        if members != self._placed_on or (self._error and now - self._placed_at > _RETRY_SECONDS):
            self._placed_on, self._placed_at = members, now
            self._place({each: memory[each] - self._tower_bytes * each.is_head for each in members}, next(iter(memory)))
        for chain in [each for each in self.chains if each.is_fetched and each not in self._outdated]:
            for outdated in [each for each in self._outdated if set(each.members) & set(chain.members)]:
                self._retire(outdated)
            chain.load(live_chains())
        if all(each.is_ready for each in self.chains if each not in self._outdated):
            for outdated in self._outdated[:]:
                self._retire(outdated)
        self._notify()

    def _exclude(self, member: Member, error: BaseException) -> None:
        if not member.failure:
            log.warning("node %s can't run %s: %s", member.address, self._name, first_line(error))
            # This also catches a dead node that isn't yet marked as failed, which does no harm.
            self._excluded[member] = time.monotonic() + _EXCLUDE_SECONDS, first_line(error)

    def _retire(self, chain: Chain) -> None:
        chain.retire()
        self.chains.remove(chain)
        if chain in self._outdated:
            self._outdated.remove(chain)

    def _place(self, memory: Mapping[Member, int], head: Member) -> None:
        statuses = {member: member.report.status for member in memory if member.report}
        estimates = {
            member.id: estimate_memory(status.backend, status.device, self._model)
            for member, status in statuses.items()
        }
        nodes = []
        for member, status in statuses.items():
            # Placement counts the CPU back end's bytes, so a node whose back end takes more seems that much smaller.
            estimate = estimates[member.id]
            usable = int(memory[member] / max(estimate.weights / self._model.size, estimate.kv_scale))
            nodes.append(NodeResources(member.id, usable, status.speed or 1.0, not estimate.refusal))
        try:
            plans = place(nodes, self._footprint, self._split, self._sizing.least_pages, self._sizing.wanted_pages)
        except OutOfMemoryError as error:
            faults = "".join(f"; {member.address} failed: {reason}" for member, (_, reason) in self._excluded.items())
            error_type = UnavailableError if self.started.done() else OutOfMemoryError
            if not self.chains and not self._error and self.started.done():
                log.warning("%s is out of service until a node joins: %s", self._name, error)
            self._error = None if self.chains else error_type(f"{self._name} can't be placed: {error}{faults}")
            return
        self._error, wanted = None, [plan.stages for plan in plans]
        for chain in [each for each in self.chains if each.stages not in wanted and not each.is_ready]:
            self._retire(chain)
        self._outdated = [each for each in self.chains if each.stages not in wanted]
        # The context length stays as clients first saw it. With a smaller KV pool, long answers end early instead.
        self._context = self._context or max(self._sizing.fit(plan.spare_pages).context for plan in plans)
        for plan in plans:
            if plan.stages not in [chain.stages for chain in self.chains]:
                page_size = max(estimates[stage.node].page_size or PAGE for stage in plan.stages)
                capacity = replace(self._sizing.fit(plan.spare_pages), context=self._context, page_size=page_size)
                self.chains.append(self._start(plan, capacity, list(memory), head, wanted))

    def _start(
        self,
        plan: ChainPlan,
        capacity: Capacity,
        members: Sequence[Member],
        head: Member,
        all_stages: Sequence[Sequence[StagePlan]],
    ) -> Chain:
        by_id, chain_id = {member.id: member for member in members}, self._new_chain_id()
        head_layers = next((s.layers for stages in all_stages for s in stages if s.node == head.id), None)
        files = ModelFiles.of(self._name, self._model, head_layers)
        stages = [(by_id[s.node], Assignment(chain_id, self._model, s.layers, capacity, files)) for s in plan.stages]
        locations = [f"layers {s.layers.start}-{s.layers.stop - 1} on {by_id[s.node].address}" for s in plan.stages]
        log.info("placing %s: %s", self._name, ", ".join(locations))
        return Chain(plan, stages, head, self._wake)

    def _notify(self) -> None:
        ready = [chain for chain in self.chains if chain.is_ready]
        pipelines = [chain.pipeline for chain in ready]
        with self._lock:
            if (pipelines, self._error) != self._notified:
                self._notified = pipelines, self._error
                self._watcher(pipelines, self._error)
        if not self.started.done():
            if self._error:
                self.started.set_exception(self._error)
            elif ready and ready == self.chains:
                self.started.set_result(replace(ready[0].capacity, pages=sum(each.capacity.pages for each in ready)))
