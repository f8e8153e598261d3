"""Probes of simulated links."""

import random
from types import SimpleNamespace

import pytest

from shoal.cluster.control import measurements
from shoal.cluster.control.costs import Link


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
    monkeypatch.setattr(measurements, "time", SimpleNamespace(perf_counter=lambda: connection.now))
    measured = measurements.measure_link(connection)
    assert measured.delay == pytest.approx(link.delay, rel=0.01)
    assert measured.bandwidth == pytest.approx(link.bandwidth, rel=0.25)
    assert connection.sent < 20e6 and connection.sent / link.bandwidth < 0.15
