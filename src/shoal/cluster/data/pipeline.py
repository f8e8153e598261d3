"""One copy of a model on a chain of nodes, as an `Executor`. A replica is a chain of one."""

import itertools
import pickle
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal

from shoal._errors import ClusterError, ShoalError
from shoal.backends.contract import LostError, Span, SpanResult
from shoal.cluster.control.member import Member, cause_of
from shoal.cluster.control.node import LiveChains, pack
from shoal.cluster.control.placement import Chain
from shoal.cluster.data.stage_worker import Assignment


class Pipeline:
    """The head's monitor thread brings it up and retires it. The model's thread only submits."""

    def __init__(
        self, chain: Chain, stages: Sequence[tuple[Member, Assignment]], head: Member, wake: Callable[..., None]
    ) -> None:
        self.shares, self.speed, self.depth = chain.shares, chain.speed, len(stages)
        self.members = [member for member, _ in stages]
        self.number, self.capacity = stages[0][1].chain, stages[0][1].capacity
        self.layout = self.capacity.layout
        self.state: Literal["fetching", "loading", "retired"] = "fetching"
        self._wake, self._numbers = wake, itertools.count()
        self._flights: set[Future[list[SpanResult]]] = set()
        self._lost = False
        self._lock = threading.Lock()  # a step is ended once: by its result, or by the loss of the chain
        self._wait_for([member.handle.fetch.remote(assignment, head.handle) for member, assignment in stages])

    @property
    def is_fetched(self) -> bool:
        return self.state == "fetching" and self._succeeded()

    @property
    def is_ready(self) -> bool:
        return self.state == "loading" and self._succeeded()

    def fault(self) -> tuple[Member, BaseException] | None:
        """A node that keeps this chain from working, and why."""
        for member in self.members:
            if member.failure:
                return member, ClusterError(member.failure)
        for member, future in zip(self.members, self._pending, strict=True):
            if future.done() and (error := future.exception()):
                return member, cause_of(error)
        for member, following in itertools.pairwise(self.members):
            if member.report and self.number in member.report.blocked:
                culprit = member if following.is_head else following
                return culprit, ClusterError(f"{member.address} can't reach {following.address}; check the firewalls")
        return (self.members[-1], ClusterError("a step's result was lost")) if self._lost else None

    def load(self, roll: LiveChains) -> None:
        self.state, following = "loading", [*(member.handle for member in self.members[1:]), None]
        pairs = zip(self.members, following, strict=True)
        self._wait_for([member.handle.open.remote(self.number, roll, handle) for member, handle in pairs])

    def retire(self) -> None:
        """Nodes close its stages when the next roll lacks its number."""
        self.state = "retired"
        self._lose()

    def submit(self, spans: Sequence[Span]) -> Future[list[SpanResult]]:
        future: Future[list[SpanResult]] = Future()
        with self._lock:
            if self._lost:
                future.set_exception(LostError())
                return future
            self._flights.add(future)
        number = next(self._numbers)
        message, first, last = pack(self.number, number, spans, None), self.members[0].handle, self.members[-1].handle
        if len(self.members) == 1:
            answer = first.step.remote(message)
        else:
            first.push.remote(message)
            answer = last.result.remote(self.number, number)
        answer.future().add_done_callback(partial(self._finish, future))
        return future

    def _finish(self, future: Future[list[SpanResult]], answer: Future[Any]) -> None:
        if answer.exception():
            self._lose()
            return self._wake()
        with self._lock:
            if future not in self._flights:
                return
            self._flights.remove(future)
        if isinstance(result := pickle.loads(answer.result()), str):
            future.set_exception(ShoalError(result))
        else:
            future.set_result(result)

    def _lose(self) -> None:
        with self._lock:
            self._lost, flights, self._flights = True, self._flights, set()
        for future in flights:
            future.set_exception(LostError())

    def _wait_for(self, references: list[Any]) -> None:
        self._pending: list[Future[None]] = [reference.future() for reference in references]
        for future in self._pending:
            future.add_done_callback(self._wake)

    def _succeeded(self) -> bool:
        return all(future.done() and not future.exception() for future in self._pending)
