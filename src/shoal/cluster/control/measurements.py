"""Measures a node's links to other nodes, so that a model can be placed before any weights arrive."""

import statistics
import time
from contextlib import suppress

from shoal.cluster.control.costs import Link
from shoal.cluster.data.channel import Connection, frame_of

_PROBE_TIMEOUT_SECONDS = 3.0
_PINGS, _PING_SECONDS = 64, 0.1  # pinging stops at whichever limit comes first
_FIRST_BYTES, _LAST_BYTES, _BURST_SECONDS = 16 << 10, 4 << 20, 0.015


def measure_link(connection: Connection) -> Link:
    """Measure a link, and close the connection, whose other end runs `answer_probe`. Raises `OSError` on a timeout.

    It sends some pings and at most 20 MB, and fills a slow link for about 0.1 s, so it can run beside a model's steps.
    """
    try:
        return _time_round_trips(connection)
    finally:
        connection.abort()


def _time_round_trips(connection: Connection) -> Link:
    def round_trip(message: bytes) -> float:
        frame = frame_of(message)  # not timed, since this copy takes as long as sending on a fast link
        began = time.perf_counter()
        connection.write_all(frame, _PROBE_TIMEOUT_SECONDS)
        connection.receive(_PROBE_TIMEOUT_SECONDS)
        return time.perf_counter() - began

    pings = list[float]()
    while len(pings) < 8 or (len(pings) < _PINGS and sum(pings) < _PING_SECONDS):
        pings.append(round_trip(b"?"))
    # Growing bursts open TCP's window, until one is long enough to time.
    burst = bytes(_FIRST_BYTES)
    while (seconds := min(round_trip(burst), round_trip(burst)) - min(pings)) < _BURST_SECONDS:
        if len(burst) >= _LAST_BYTES:
            break
        burst *= 2
    # The lower quartile leaves out the pings that waited for a busy processor.
    return Link(statistics.quantiles(pings)[0] / 2, len(burst) / max(seconds, 1e-5))


def answer_probe(connection: Connection) -> None:
    with suppress(OSError):
        while True:
            connection.receive(_PROBE_TIMEOUT_SECONDS)
            connection.send(b"!", _PROBE_TIMEOUT_SECONDS)
    connection.abort()
