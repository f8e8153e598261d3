"""One model on the cluster. Its chains are placed again whenever a node joins or fails."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal

from ray.exceptions import RayActorError, RayTaskError

from shoal._errors import CheckpointError, ClusterError, OutOfMemoryError, ShoalError, UnavailableError, first_line
from shoal.backends.common.sizing import Capacity, Sizing
from shoal.backends.contract import Watcher
from shoal.cluster.control.costs import Network
from shoal.cluster.control.membership import Member, cause_of
from shoal.cluster.control.node import LiveChains
from shoal.cluster.control.placement import StagePlan
from shoal.cluster.control.planner import Planner, SizedChain
from shoal.cluster.data.channel import LinkError
from shoal.cluster.data.executor import ChainExecutor
from shoal.cluster.data.route import Route
from shoal.cluster.data.stage_worker import Assignment
from shoal.cluster.data.transfer import SourceFiles, WeightsChangedError
from shoal.cluster.status import PlacementStatus
from shoal.models.sharding import Shard
from shoal.models.spec import Model

log = logging.getLogger(__name__)

_EXCLUDE_SECONDS = 30  # a live node that failed to run this model is left out for this long
_RETRY_SECONDS = 5  # a failed placement is retried, since memory may be freed without any node joining


class Chain:
    """One replica of a model, with stages on one or more nodes. Only the head's monitor thread uses it.

    Its nodes fetch their stages, and then load them. Once it is ready, the engine runs steps through `executor`.
    """

    def __init__(
        self, sized: SizedChain, stages: Sequence[tuple[Member, Assignment]], head: Member, wake: Callable[..., None]
    ) -> None:
        self.stages, self.members = sized.plan.stages, [member for member, _ in stages]
        first = stages[0][1]
        self.id, self.capacity, self.reserved = first.chain_id, sized.capacity, sized.reserved
        addresses = [member.report.channel for member in self.members if member.report]
        self._route = Route(self.id, addresses, is_tensor=bool(sized.plan.shares))
        self.executor = ChainExecutor(
            self._route, self.capacity.layout(first.model), sized.plan.speed, wake, self.capacity.on_disk
        )
        self._state: Literal["fetching", "loading", "retired"] = "fetching"
        self._head, self._wake = head, wake
        self._track([member.actor.fetch.remote(assignment, head.actor) for member, assignment in stages])

    @property
    def is_fetched(self) -> bool:
        return self._state == "fetching" and self._calls_succeeded()

    @property
    def is_ready(self) -> bool:
        return self._state == "loading" and self._calls_succeeded() and self.executor.is_connected

    def fault(self) -> tuple[Member, BaseException] | None:
        """The node that is to blame if this chain has failed, and its error."""
        for member in self.members:
            if member.failure:
                return member, ClusterError(member.failure)
        # The head sees a stage die at once, so its own fault comes before the reports of that stage's neighbours.
        if self.executor.fault:
            position, cause = self.executor.fault
            return self._blame(self._head if isinstance(cause, LinkError) else self.members[position], cause)
        for member, future in zip(self.members, self._calls, strict=True):
            if future.done() and (error := future.exception()):
                # A node's calls use only one other actor: the head's, which serves the weights.
                has_lost_head = isinstance(error, RayTaskError) and isinstance(cause_of(error), RayActorError)
                return self._blame(self._head if has_lost_head else member, cause_of(error))
        for member in self.members:
            if member.report and self.id in member.report.broken_links:
                return self._blame(member, LinkError(member.report.broken_links[self.id], "their connection broke"))
        return None

    def load(self, live_chains: LiveChains) -> None:
        self._state = "loading"
        self.executor.connect(self._head.credentials)
        self._track([member.actor.load.remote(self._route, at, live_chains) for at, member in enumerate(self.members)])

    def retire(self) -> None:
        """Fail its steps now. Its nodes close their stages when the next `LiveChains` lacks its id."""
        self._state = "retired"
        self.executor.abort()

    def _blame(self, witness: Member, error: BaseException) -> tuple[Member, BaseException]:
        """`witness` saw the error. For a broken link, the node at the other end is blamed, unless that is the head."""
        if not isinstance(error, LinkError):
            return witness, error
        peer = self.members[error.peer]
        peer = self._head if peer is witness else peer
        if peer is witness:  # the head's own stage
            return witness, ClusterError(f"its stage has stopped answering ({error})")
        message = f"{witness.address} can't reach {peer.address} ({error}); check both nodes and their firewalls"
        return witness if peer.is_head else peer, ClusterError(message)

    def _track(self, calls: list[Any]) -> None:
        """`calls` has a Ray reference for each member."""
        self._calls: list[Future[None]] = [call.future() for call in calls]
        for future in self._calls:
            future.add_done_callback(self._wake)

    def _calls_succeeded(self) -> bool:
        return all(future.done() and not future.exception() for future in self._calls)


class Deployment:
    """A model's `ClusterExecutors`. Only the head's monitor thread calls it, except for that protocol's methods."""

    def __init__(
        self,
        files: SourceFiles,
        model: Model,
        sizing: Sizing,
        planner: Planner,
        new_chain_id: Callable[[], int],
        wake: Callable[..., None],
    ) -> None:
        self.started: Future[Capacity] = Future()  # resolves once every chain of the first placement is ready
        self.chains: list[Chain] = []
        self.closed = False
        self.placement: PlacementStatus | None = None
        self.description = ""  # of the placement, in a few words
        self._name, self._model, self._planner = files.name, model, planner
        self._files, self._has_lost_files = files, False
        self._verified: set[int] = set()  # chains that had loaded when the files were last seen unchanged
        self._new_chain_id, self._wake = new_chain_id, wake
        # A vision tower and a drafter run in the head's own process.
        self._head_bytes = (model.vision.size if model.vision else 0) + sizing.draft_bytes
        self._head_spare = 0  # the head's bytes that no model has reserved
        self._outdated: list[Chain] = []  # these keep serving until their replacements have fetched their weights
        self._excluded: dict[Member, tuple[float, str]] = {}  # until when, and the error
        self._placed_on: list[Member] | None = None  # the nodes of the last placement; None forces another
        self._placed_at, self._network = 0.0, Network("")
        self._context: int | None = None
        self._error: ShoalError | None = None
        self._notified: tuple[list[ChainExecutor], ShoalError | None] = [], None
        self._watcher: Watcher = lambda *_: None
        self._lock = threading.Lock()  # keeps the watcher's calls in order

    def watch(self, watcher: Watcher) -> None:
        with self._lock:
            self._watcher = watcher
            watcher(*self._notified)

    def reserve_on_head(self, size: int) -> bool:
        if is_spare := size <= self._head_spare:
            self._head_bytes += size
        return is_spare

    def close(self) -> None:
        self.closed = True
        self._wake()

    def reserved_bytes(self, member: Member) -> int:
        """The most memory that this model may use on a node."""
        sizes = [chain.reserved.get(member.id, 0) for chain in self.chains]
        return max(sizes, default=0) + self._local_bytes(member)

    def reconcile(self, taken: Mapping[Member, int], network: Network, live_chains: Callable[[], LiveChains]) -> None:
        """Retire failed chains, place new ones, and load those that have been fetched.

        `taken` has the bytes that other models may use on each live node, the head first.
        """
        now, head = time.monotonic(), next(iter(taken))
        if not self._check_files():
            return self._notify()
        for chain in self.chains[:]:
            if fault := chain.fault():
                self._exclude(*fault)
                self._retire(chain)
                self._placed_on = None
        self._excluded = {member: entry for member, entry in self._excluded.items() if now < entry[0]}
        members = [member for member in taken if member not in self._excluded]
        has_changed = members != self._placed_on or network != self._network
        if has_changed or (self._error and now - self._placed_at > _RETRY_SECONDS):
            self._placed_on, self._placed_at, self._network = members, now, network
            self._place({each: taken[each] + self._local_bytes(each) for each in members}, head)
        for chain in [each for each in self.chains if each.is_fetched and each not in self._outdated]:
            for outdated in [each for each in self._outdated if set(each.members) & set(chain.members)]:
                self._retire(outdated)
            chain.load(live_chains())
        if all(each.id in self._verified for each in self.chains if each not in self._outdated):
            for outdated in self._outdated[:]:
                self._retire(outdated)
        if head.report:
            self._head_spare = head.report.offers[0].memory - taken[head] - self.reserved_bytes(head)
        self._notify()

    def _local_bytes(self, member: Member) -> int:
        """The memory that this model uses on a node outside its stages."""
        return self._head_bytes if member.is_head else 0

    def _check_files(self) -> bool:
        """Whether the model's files are unchanged. If not, chains that loaded the originals go on, and none starts."""
        loaded = {chain.id for chain in self.chains if chain.is_ready}
        try:
            self._files.check()
        except WeightsChangedError as error:
            for chain in [each for each in self.chains if each.id not in self._verified or each.fault()]:
                self._retire(chain)
            if not self._has_lost_files:
                log.warning("%s can't be placed on other nodes, since %s", self._name, error)
            error_type = UnavailableError if self.started.done() else CheckpointError
            if not self.chains and not (self._has_lost_files and self._error):
                self._error = error_type(f"{self._name} can't be placed, since {error}")
            self._has_lost_files, self._placed_on = True, None
            return False
        self._verified, self._has_lost_files = loaded, False
        return True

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

    def _place(self, taken: Mapping[Member, int], head: Member) -> None:
        offers = {
            member.id: [replace(each, memory=each.memory - taken[member]) for each in member.report.offers]
            for member in taken
            if member.report
        }
        try:
            choice = self._planner.plan(offers, self._network)
        except (OutOfMemoryError, CheckpointError) as error:
            return self._record_failed_placement(error)
        planned, placement = choice.chosen.chains, choice.status(self._name)
        if choice.others and placement != self.placement:
            log.info("splitting %s: %s", self._name, choice.reason)
        self.placement, self.description = placement, choice.chosen.describe()
        self._error, wanted = None, [each.plan.stages for each in planned]
        for chain in [each for each in self.chains if each.stages not in wanted and not each.is_ready]:
            self._retire(chain)
        self._outdated = [each for each in self.chains if each.stages not in wanted]
        # The context length stays as clients first saw it. With a smaller KV pool, long answers end early instead.
        self._context = self._context or max(each.capacity.context for each in planned)
        for each in planned:
            if each.plan.stages not in [chain.stages for chain in self.chains]:
                sized = replace(each, capacity=replace(each.capacity, context=self._context))
                self.chains.append(self._start(sized, list(taken), head, wanted))

    def _record_failed_placement(self, error: OutOfMemoryError | CheckpointError) -> None:
        if self.chains:  # they keep serving
            self._error = None
            return
        faults = "".join(f"; {member.address} failed: {reason}" for member, (_, reason) in self._excluded.items())
        message, self.placement = f"{self._name} can't be placed: {error}{faults}", None
        if not self.started.done():
            self._error = type(error)(message, error.setting)
            return
        if not self._error:
            log.warning("%s is out of service until a node joins: %s", self._name, error)
        self._error = UnavailableError(message)

    def _start(
        self, sized: SizedChain, members: Sequence[Member], head: Member, all_stages: Sequence[Sequence[StagePlan]]
    ) -> Chain:
        plan, by_id, chain_id = sized.plan, {member.id: member for member in members}, self._new_chain_id()
        head_layers = next((s.layers for stages in all_stages for s in stages if s.node == head.id), None)
        if plan.shares:  # the head reads each rank's rows from its own files, even if it isn't a rank itself
            head_layers = range(self._model.spec.layers)
        files, stages = self._files.with_head_layers(self._model, head_layers), []
        for position, (stage, backend) in enumerate(zip(plan.stages, sized.backends, strict=True)):
            shard = Shard(position, plan.shares) if plan.shares else None
            assignment = Assignment(chain_id, self._model, stage.layers, backend, sized.capacity, files, shard)
            stages.append((by_id[stage.node], assignment))
        locations = [f"{each.describe()} on {member.address} ({each.backend})" for member, each in stages]
        log.info("placing %s: %s", self._name, ", ".join(locations))
        return Chain(sized, stages, head, self._wake)

    def _notify(self) -> None:
        ready = [chain for chain in self.chains if chain.id in self._verified]
        executors = [chain.executor for chain in ready]
        with self._lock:
            if (executors, self._error) != self._notified:
                self._notified = executors, self._error
                self._watcher(executors, self._error)
        if not self.started.done():
            if self._error:
                self.started.set_exception(self._error)
            elif ready and ready == self.chains:
                pages = sum(each.capacity.pages for each in ready)
                sequences = sum(each.capacity.sequences for each in ready)
                self.started.set_result(replace(ready[0].capacity, pages=pages, sequences=sequences))
