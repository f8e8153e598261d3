"""The head's view of each node, and of the links between them."""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from itertools import combinations
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal._errors import ClusterError, first_line
from shoal.cluster.control.bootstrap import handshake
from shoal.cluster.control.costs import Link, Network
from shoal.cluster.control.node import CONCURRENCY_GROUPS, ActorHandle, LiveChains, NodeActor, NodeReport
from shoal.cluster.data.channel import SILENCE_SECONDS, Credentials
from shoal.cluster.status import LinkStatus
from shoal.options import ComputeOptions

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.5

_START_SECONDS = 180
_Actor: Any = ray.remote(concurrency_groups=CONCURRENCY_GROUPS, max_concurrency=16)(NodeActor)  # type: ignore[call-overload]

_RETRY_SECONDS = 30  # between probes of a link that is down

_Ends = frozenset[str]


def cause_of(error: BaseException) -> BaseException:
    """The error that a node raised, without Ray's wrapping."""
    while isinstance(error, RayTaskError):
        error = error.cause
    return error


class Member:
    """Creates a node's actor, checks its versions, starts it, and then polls it for reports.

    Only the head's monitor thread changes it.
    """

    def __init__(
        self,
        ray_id: str,
        address: str,
        head_options: ComputeOptions | None,
        credentials: Credentials,
        wake: Callable[..., None],
    ) -> None:
        self.credentials = credentials  # the head's, for connections to this node
        self.id, self.address, self.is_head = ray_id[:12], address, head_options is not None
        on_node = NodeAffinitySchedulingStrategy(ray_id, soft=False)
        actor = _Actor.options(num_cpus=0, enable_task_events=False, scheduling_strategy=on_node)
        self.actor: ActorHandle = actor.remote(self.id, address, head_options)
        self.report: NodeReport | None = None
        self.failure: str | None = None
        self.failed_at = 0.0
        self._wake, self._phase = wake, "versions"
        self._track(self.actor.versions.remote())

    @property
    def is_live(self) -> bool:
        return self.report is not None and not self.failure

    def poll(self, live_chains: LiveChains) -> None:
        """Handle the reply to the last call, if it has come, and make the next call. It never blocks."""
        waited = time.monotonic() - self._sent_at
        if self.failure:
            return
        if not self._reply.done():
            if waited > (SILENCE_SECONDS if self.report else _START_SECONDS):
                self.mark_failed(f"it has not answered for {waited:.0f} s")
        elif error := self._reply.exception():
            self.mark_failed("its process has ended" if self.report else first_line(cause_of(error)))
        elif self._phase == "versions":
            try:
                handshake.check_versions(self._reply.result(), "it")
            except ClusterError as mismatch:
                return self.mark_failed(str(mismatch))
            self._phase = "start"
            self._track(self.actor.start.remote(self.credentials.key))
        else:
            if self._phase == "report":
                if not self.report:
                    log.info("node %s has joined", self.address)
                self.report = self._reply.result()
            if self._phase == "start" or waited >= REPORT_SECONDS:
                self._phase = "report"
                self._track(self.actor.report.remote(live_chains))

    def mark_failed(self, reason: str) -> None:
        if not self.failure:
            log.warning("%s node %s: %s", "lost" if self.report else "can't use", self.address, reason)
            self.failure, self.failed_at = reason, time.monotonic()
            ray.kill(self.actor)

    def _track(self, call: Any) -> None:
        self._sent_at = time.monotonic()
        self._reply: Future[Any] = call.future()
        self._reply.add_done_callback(self._wake)


class LinkSurvey:
    """Measures each link once, when the later of its two nodes joins, so that noise never moves a model.

    One probe runs at a time, or they would slow each other. Only the head's monitor thread calls `poll`.
    """

    def __init__(self, wake: Callable[..., None]) -> None:
        self._wake = wake
        self._links: dict[_Ends, Link | None] = {}  # replaced but never mutated, since other threads read it
        self._retry_at: dict[_Ends, float] = {}
        self._surveyed: list[Member] = []
        self._probe: tuple[Member, Member, Future[Link]] | None = None

    def poll(self, live: Sequence[Member], known: Collection[str]) -> list[Member]:
        """Return the `live` nodes whose links have all been probed. Links are kept while both ids are `known`."""
        self._collect()
        self._links = {ends: link for ends, link in self._links.items() if ends.issubset(known)}
        self._retry_at = {ends: at for ends, at in self._retry_at.items() if ends in self._links}
        self._surveyed = [member for member in self._surveyed if member in live]
        for member in live:
            if member not in self._surveyed and all(_ends(member, each) in self._links for each in self._surveyed):
                self._surveyed.append(member)
        if not self._probe:
            self._start_next(live)
        return [member for member in live if member in self._surveyed]

    def network(self, members: Sequence[Member]) -> Network:
        """`members` starts with the head."""
        links, pairs = self._links, (_ends(*pair) for pair in combinations(members, 2))
        names = {member.id: member.address for member in members}
        return Network(members[0].id, {ends: links[ends] for ends in pairs}, names)

    def status(self, members: Sequence[Member]) -> list[LinkStatus]:
        links, statuses = self._links, []
        for one, other in combinations(members, 2):
            if (ends := _ends(one, other)) in links:
                delay, bandwidth = (link.delay, link.bandwidth) if (link := links[ends]) else (None, None)
                statuses.append(LinkStatus((one.id, other.id), delay, bandwidth))
        return statuses

    def _start_next(self, live: Sequence[Member]) -> None:
        pairs, now = list(combinations(live, 2)), time.monotonic()
        new = [pair for pair in pairs if _ends(*pair) not in self._links]
        if due := new or [pair for pair in pairs if self._retry_at.get(_ends(*pair), now) < now]:
            one, other = due[0]
            assert other.report
            self._probe = one, other, one.actor.probe.remote(other.report.channel).future()
            self._probe[2].add_done_callback(self._wake)

    def _collect(self) -> None:
        if not self._probe:
            return
        one, other, reply = self._probe
        if one.failure or other.failure:
            self._probe = None
        elif reply.done():
            ends, error, self._probe = _ends(one, other), reply.exception(), None
            if error and ends not in self._links:
                reason = first_line(cause_of(error))
                log.warning("%s can't reach %s (%s); check the firewalls", one.address, other.address, reason)
            self._links = self._links | {ends: None if error else reply.result()}
            self._retry_at[ends] = time.monotonic() + _RETRY_SECONDS if error else math.inf


def _ends(one: Member, other: Member) -> _Ends:
    return frozenset((one.id, other.id))
