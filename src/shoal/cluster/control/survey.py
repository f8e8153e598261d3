"""The head's table of the links between its nodes."""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from itertools import combinations

from shoal._errors import first_line
from shoal.cluster.control.member import Member, cause_of
from shoal.cluster.control.planning.costs import Link, Network
from shoal.cluster.status import LinkStatus

log = logging.getLogger(__name__)

_RETRY_SECONDS = 30  # between probes of a link that is down

_Ends = frozenset[str]


class Survey:
    """Has each link measured once, when the later of its nodes joins, so that noise never moves a model.

    One probe runs at a time, or they would measure each other. Only the head's monitor thread calls `poll`.
    """

    def __init__(self, wake: Callable[..., None]) -> None:
        self._wake = wake
        self._links: dict[_Ends, Link | None] = {}  # replaced and never changed, since other threads read it
        self._retry_at: dict[_Ends, float] = {}
        self._surveyed: list[Member] = []
        self._probe: tuple[Member, Member, Future[Link]] | None = None

    def poll(self, live: Sequence[Member], known: Collection[str]) -> list[Member]:
        """The `live` nodes whose links with each other have been probed. `known` has the ids that may be live again."""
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
        """The head comes first."""
        links, pairs = self._links, (_ends(*pair) for pair in combinations(members, 2))
        names = {member.id: member.address for member in members}
        return Network(members[0].id, {ends: links[ends] for ends in pairs}, names)

    def status(self, members: Sequence[Member]) -> list[LinkStatus]:
        links = self._links
        return [
            LinkStatus((one.id, other.id), *((link.delay, link.bandwidth) if (link := links[ends]) else (None, None)))
            for one, other in combinations(members, 2)
            if (ends := _ends(one, other)) in links
        ]

    def _start_next(self, live: Sequence[Member]) -> None:
        pairs, now = list(combinations(live, 2)), time.monotonic()
        new = [pair for pair in pairs if _ends(*pair) not in self._links]
        for one, other in (new or [pair for pair in pairs if self._retry_at.get(_ends(*pair), now) < now])[:1]:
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
