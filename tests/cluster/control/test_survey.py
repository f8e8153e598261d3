"""Probes of simulated links, and the head's table of them."""

import random
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from shoal.cluster.control import probe, survey
from shoal.cluster.control.planning.costs import Link


class SimulatedConnection:
    """Its clock moves only as messages cross it. A third of the replies wait for a busy processor."""

    def __init__(self, link):
        self.link, self.now, self.sent, self.rng = link, 0.0, 0, random.Random(1)

    def write_all(self, message, timeout):
        self.now += self.link.seconds(len(message))
        self.sent += len(message)

    def receive(self, timeout):
        self.now += self.link.delay + self.rng.choice([0, 0, 1e-3])

    def abort(self):
        pass


@pytest.mark.parametrize("link", [Link(2e-5, 1.2e9), Link(2e-4, 1.2e8), Link(5e-3, 1e7)])
def test_a_probe_finds_a_links_delay_and_bandwidth_with_little_traffic(monkeypatch, link):
    connection = SimulatedConnection(link)
    monkeypatch.setattr(probe, "time", SimpleNamespace(perf_counter=lambda: connection.now))
    measured = probe.measure_link(connection)
    assert measured.delay == pytest.approx(link.delay, rel=0.01)
    assert measured.bandwidth == pytest.approx(link.bandwidth, rel=0.25)
    assert connection.sent < 20e6 and connection.sent / link.bandwidth < 0.15


class Member:
    def __init__(self, id, probes):
        def remote(other):
            probes.append((id + other, reply := Future()))
            return SimpleNamespace(future=lambda: reply)

        self.id, self.address, self.failure, self.report = id, id, None, SimpleNamespace(channel=id)
        self.actor = SimpleNamespace(probe=SimpleNamespace(remote=remote))


def test_each_link_is_probed_once_and_a_node_is_used_only_after_its_own(monkeypatch):
    clock, probes, link = SimpleNamespace(monotonic=lambda: 0.0), [], Link(1e-3, 1e8)
    monkeypatch.setattr(survey, "time", clock)
    table, (a, b, c) = survey.Survey(lambda *_: None), (Member(id, probes) for id in "abc")

    def poll(*live):
        return "".join(member.id for member in table.poll(live, [each.id for each in live]))

    assert poll(a, c) == poll(a, c) == "a"
    probes[-1][1].set_result(link)
    assert poll(a, b, c) == "ac"  # the newcomer holds back no node that is in use
    probes[-1][1].set_result(link)
    assert poll(a, b, c) == "ac"
    probes[-1][1].set_exception(TimeoutError("timed out"))
    assert poll(a, b, c) == poll(a, b, c) == "abc"
    assert [(each.nodes, each.delay) for each in table.status([a, b, c])][1:] == [
        (("a", "c"), 1e-3),
        (("b", "c"), None),
    ]
    assert [ends for ends, _ in probes] == ["ac", "ab", "bc"]

    clock.monotonic = lambda: 31.0  # only the link that is down is probed again
    poll(a, b, c)
    probes[-1][1].set_result(link)
    assert poll(a, b, c) == "abc" and table.network([a, b, c]).worst("abc") == link
    assert [ends for ends, _ in probes[3:]] == ["bc"]

    d, e = Member("d", probes), Member("e", probes)  # a probe of a node that has failed holds up no other
    poll(a, d, e)
    d.failure = "lost"
    poll(a, e)
    assert [ends for ends, _ in probes[4:]] == ["ad", "ae"]
