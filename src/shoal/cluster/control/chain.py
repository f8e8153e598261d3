"""The life cycle of one replica of a model, whose stages lie on one or more nodes."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from ray.exceptions import RayActorError, RayTaskError

from shoal._errors import ClusterError
from shoal.cluster.control.member import Member, cause_of
from shoal.cluster.control.node import LiveChains
from shoal.cluster.control.planning.choice import SizedChain
from shoal.cluster.data.channel import LinkError
from shoal.cluster.data.executor import ChainExecutor
from shoal.cluster.data.route import Route
from shoal.cluster.data.stage_worker import Assignment


class Chain:
    """Has its nodes fetch their stages, and then load them. Only the head's monitor thread uses it.

    Once it is ready, the engine runs steps through `executor`.
    """

    def __init__(
        self, sized: SizedChain, stages: Sequence[tuple[Member, Assignment]], head: Member, wake: Callable[..., None]
    ) -> None:
        self.stages, self.members = sized.plan.stages, [member for member, _ in stages]
        first = stages[0][1]
        self.id, self.capacity, self.reserved = first.chain_id, sized.capacity, sized.reserved
        addresses = [member.report.channel for member in self.members if member.report]
        self._route = Route(self.id, addresses, is_tensor=bool(sized.plan.shares))
        self.executor = ChainExecutor(self._route, self.capacity.layout(first.model), sized.plan.speed, wake)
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
        """A node that keeps this chain from working, and its error."""
        for member in self.members:
            if member.failure:
                return member, ClusterError(member.failure)
        # The head hears of a stage's end at once, so it is believed before the stages that have lost that neighbour.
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
        """Of a broken link's two ends, the far one is left out, unless that is the head."""
        if not isinstance(error, LinkError):
            return witness, error
        peer = self.members[error.peer]
        peer = self._head if peer is witness else peer
        if peer is witness:  # the head's own stage
            return witness, ClusterError(f"its stage has stopped answering ({error})")
        message = f"{witness.address} can't reach {peer.address} ({error}); check that both are up, and the firewalls"
        return witness if peer.is_head else peer, ClusterError(message)

    def _track(self, calls: list[Any]) -> None:
        """`calls` has a Ray reference for each member."""
        self._calls: list[Future[None]] = [call.future() for call in calls]
        for future in self._calls:
            future.add_done_callback(self._wake)

    def _calls_succeeded(self) -> bool:
        return all(future.done() and not future.exception() for future in self._calls)
