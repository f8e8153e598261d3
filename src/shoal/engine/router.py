"""Assigns sequences to a model's replicas, and assigns them again when their replica is lost."""

from collections.abc import Callable
from collections.abc import Sequence as Items

from shoal._errors import ShoalError, UnavailableError
from shoal.backends.contract import Executor
from shoal.engine.active_requests import ActiveRequests
from shoal.engine.requests.request import RequestHandle
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.replicas import Replica, assign_replica
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup


class Router:
    def __init__(self, requests: ActiveRequests, new_pacer: Callable[[], Pacer], parallel: int) -> None:
        self.replicas: list[Replica] = []
        self.outage: str | None = None  # set, to the reason, while no replica can be started
        self._requests, self._new_pacer, self._parallel = requests, new_pacer, parallel
        self._unrouted: list[Sequence] = []

    @property
    def unrouted(self) -> int:
        """How many sequences wait for a replica."""
        return len(self._unrouted)

    def add(self, handle: RequestHandle) -> None:
        self._unrouted += [choice.sequence for choice in handle.choices]

    def set_executors(self, executors: Items[Executor], error: ShoalError | None) -> None:
        """Run on these from now on. Sequences on any other start again from their tokens."""
        for replica in [replica for replica in self.replicas if replica.executor not in executors]:
            self.remove_replica(replica)
        known = [replica.executor for replica in self.replicas]
        self.replicas += [Replica(each, self._new_pacer(), self._parallel) for each in executors if each not in known]
        self.replicas.sort(key=lambda replica: executors.index(replica.executor))  # ties in routing go to the first
        self.outage = str(error) if error else None

    def remove_replica(self, replica: Replica) -> None:
        self.replicas.remove(replica)
        choices = self._requests.choices
        orphans = [each for each, (handle, _) in choices.items() if handle.replicas.get(each.group) is replica]
        for sequence in orphans:
            if choices[sequence][0].replicas.pop(sequence.group, None):
                replica.scheduler.cancel(sequence.group)
        self._unrouted += orphans

    def route(self) -> None:
        """Give each waiting sequence to a replica's scheduler. With no replica they wait, unless there is an outage."""
        choices = self._requests.choices
        self._unrouted = [sequence for sequence in self._unrouted if sequence in choices]
        if not self.replicas:
            for handle in {choices[sequence][0] for sequence in self._unrouted} if self.outage else ():
                self._requests.end(handle, UnavailableError(self.outage))
            return
        assigned: dict[tuple[RequestHandle, Replica], list[Sequence]] = {}
        for sequence in self._unrouted:
            handle, choice = choices[sequence]
            replica = assign_replica(self.replicas, sequence, choice.remaining)
            assigned.setdefault((handle, replica), []).append(sequence)
        self._unrouted.clear()
        for (handle, replica), sequences in assigned.items():
            group = SequenceGroup(handle.group.priority, handle.group.reuses_prefixes, paused=handle.group.paused)
            group.adapter, group.salt = handle.group.adapter, handle.group.salt
            for sequence in sequences:
                sequence.group = group
            handle.replicas[group] = replica
            replica.scheduler.add(group, sequences)
        for (handle, replica), sequences in assigned.items():
            if not handle.has_ended and not all(choices[each][1].fit_within(replica.kv_tokens) for each in sequences):
                shrunk = f"the nodes that are left hold {replica.kv_tokens:,} tokens, too few for this request"
                self._requests.end(handle, UnavailableError(f"{shrunk}; shorten it, or bring a node back"))
