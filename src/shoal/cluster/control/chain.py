"""The life cycle of one replica of a model, whose stages lie on one or more nodes."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Literal

from shoal._errors import ClusterError
from shoal.cluster.control.member import Member, cause_of
from shoal.cluster.control.node import LiveChains
from shoal.cluster.control.planner import SizedChain
from shoal.cluster.data.pipeline import Pipeline
from shoal.cluster.data.stage_worker import Assignment


class Chain:
    """Has its nodes fetch their stages, and then load them. Only the head's monitor thread uses it.

    Once it is ready, the engine runs steps through `pipeline`.
    """

    def __init__(
        self, sized: SizedChain, stages: Sequence[tuple[Member, Assignment]], head: Member, wake: Callable[..., None]
    ) -> None:
        self.stages, self.members = sized.plan.stages, [member for member, _ in stages]
        first = stages[0][1]
        self.id, self.capacity, self.reserved = first.chain_id, sized.capacity, sized.reserved
        actors = [member.actor for member in self.members]
        self.pipeline = Pipeline(self.id, actors, self.capacity.layout(first.model), sized.plan.speed, on_lost=wake)
        self._state: Literal["fetching", "loading", "retired"] = "fetching"
        self._wake = wake
        self._track([member.actor.fetch.remote(assignment, head.actor) for member, assignment in stages])

    @property
    def is_fetched(self) -> bool:
        return self._state == "fetching" and self._calls_succeeded()

    @property
    def is_ready(self) -> bool:
        return self._state == "loading" and self._calls_succeeded()

    def fault(self) -> tuple[Member, BaseException] | None:
        """A node that keeps this chain from working, and its error."""
        for member in self.members:
            if member.failure:
                return member, ClusterError(member.failure)
        for member, future in zip(self.members, self._calls, strict=True):
            if future.done() and (error := future.exception()):
                return member, cause_of(error)
        for member, successor in itertools.pairwise(self.members):
            if member.report and self.id in member.report.broken_links:
                culprit = member if successor.is_head else successor
                return culprit, ClusterError(f"{member.address} can't reach {successor.address}; check the firewalls")
        return (self.members[-1], ClusterError("a step's result was lost")) if self.pipeline.is_lost else None

    def load(self, live_chains: LiveChains) -> None:
        self._state, successors = "loading", [*(member.actor for member in self.members[1:]), None]
        pairs = zip(self.members, successors, strict=True)
        self._track([member.actor.load.remote(self.id, live_chains, successor) for member, successor in pairs])

    def retire(self) -> None:
        """Fail its steps now. Its nodes close their stages when the next `LiveChains` lacks its id."""
        self._state = "retired"
        self.pipeline.abort()

    def _track(self, calls: list[Any]) -> None:
        """`calls` has a Ray reference for each member."""
        self._calls: list[Future[None]] = [call.future() for call in calls]
        for future in self._calls:
            future.add_done_callback(self._wake)

    def _calls_succeeded(self) -> bool:
        return all(future.done() and not future.exception() for future in self._calls)
