"""The head's table of the links between its nodes."""

from concurrent.futures import Future
from types import SimpleNamespace

from shoal.cluster.control import membership
from shoal.cluster.control.costs import Link


class Member:
    def __init__(self, id, probes):
        def remote(other):
            probes.append((id + other, reply := Future()))
            return SimpleNamespace(future=lambda: reply)

        self.id, self.address, self.failure, self.report = id, id, None, SimpleNamespace(channel=id)
        self.actor = SimpleNamespace(probe=SimpleNamespace(remote=remote))


def test_each_link_is_probed_once_and_a_node_is_used_only_after_its_own(monkeypatch):
    clock, probes, link = SimpleNamespace(monotonic=lambda: 0.0), [], Link(1e-3, 1e8)
    monkeypatch.setattr(membership, "time", clock)
    table, (a, b, c) = membership.LinkSurvey(lambda *_: None), (Member(id, probes) for id in "abc")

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
