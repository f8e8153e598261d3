"""Measures the link between two nodes, on a connection of its own.

A probe sends a few pings and at most 20 MB, and fills a slow link for about a tenth of a second. So it can run beside
the steps of a model.
"""

import statistics
import time
from contextlib import suppress

from shoal.cluster.control.planning.costs import Link
from shoal.cluster.data.channel import Connection, frame_of

_TIMEOUT = 3.0
_PINGS, _PING_SECONDS = 64, 0.1  # whichever comes first
_FIRST_BYTES, _LAST_BYTES, _BURST_SECONDS = 16 << 10, 4 << 20, 0.015


def measure_link(connection: Connection) -> Link:
    """Ends the connection, whose other end runs `answer_probe`. Raises `OSError` if that falls silent."""
    try:
        return _measure(connection)
    finally:
        connection.abort()


def _measure(connection: Connection) -> Link:
    def round_trip(message: bytes) -> float:
        frame = frame_of(message)  # the copy takes as long as a quick link does
        began = time.perf_counter()
        connection.write_all(frame, _TIMEOUT)
        connection.receive(_TIMEOUT)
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
            connection.receive(_TIMEOUT)
            connection.send(b"!", _TIMEOUT)
    connection.abort()
