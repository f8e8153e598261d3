"""Measures a node's speed and its links to other nodes, so that a model can be placed before any weights arrive."""

import statistics
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal._host import usable_cores
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span
from shoal.backends.runtime import Runtime
from shoal.checkpoints.blocks import Bytes, row_bytes
from shoal.checkpoints.tensor import FileTensor
from shoal.cluster.control.costs import Link, NodeSpeed
from shoal.cluster.data.channel import Connection, frame_of
from shoal.models.parts import Attention, Heads, Linear, Mlp
from shoal.models.spec import Layer, Model, ModelSpec

_TIMING_SECONDS = 0.4  # for each timing
_BATCH = 16
_UNCACHED_BYTES = 256 << 20  # more than most processors' caches hold

_PROBE_TIMEOUT_SECONDS = 3.0
_PINGS, _PING_SECONDS = 64, 0.1  # pinging stops at whichever limit comes first
_FIRST_BYTES, _LAST_BYTES, _BURST_SECONDS = 16 << 10, 4 << 20, 0.015


@dataclass(frozen=True, eq=False)
class _Zeros(FileTensor):
    def read(self, start: int, stop: int) -> Bytes:
        return np.zeros((stop - start, row_bytes(self.format, self.columns)), np.uint8)


def _zeros(*shape: int) -> _Zeros:
    return _Zeros("zeros", "Q4_0", shape, Path(__file__), 0)


def measure_speed(runtime: Runtime, memory: int) -> NodeSpeed:
    """Time steps of two models of zeros, in at most about `memory` bytes.

    One model fits in the processor's caches, and gives the multiply rate. The other doesn't, and gives the bandwidth.
    """
    small = _zero_model(1024, 1)
    size = min(_UNCACHED_BYTES, memory)
    large = _zero_model(2048, max(1, size // runtime.requirements(_zero_model(2048, 1)).weights))
    # Multiplying is timed twice, since a busy neighbour on the same core can halve its rate for a second or so.
    before, reading, after = (_fastest_step(runtime, *each) for each in ((small, _BATCH), (large, 1), (small, _BATCH)))
    return NodeSpeed(small.parameters * _BATCH / min(before, after), large.size / reading)


def _zero_model(width: int, layers: int) -> Model:
    inner, heads = 4 * width, Heads(count=width // 64, kv_count=width // 64, size=64, scale=1.0)

    def layer() -> Layer:
        query, key, value, output = (Linear(_zeros(width, width)) for _ in range(4))
        mlp = Mlp(Linear(_zeros(inner, width)), Linear(_zeros(width, inner)), Linear(_zeros(inner, width)), "silu")
        return Layer(mixer=Attention(heads=heads, query=query, key=key, value=value, output=output), mlp=mlp)

    spec = ModelSpec("llama", layers, width, inner, heads.count, heads.count, 32, 64)
    return Model(spec=spec, embedding=_zeros(32, width), layers=tuple(layer() for _ in range(layers)))


def _fastest_step(runtime: Runtime, model: Model, tokens: int) -> float:
    """The seconds of the fastest of several steps, which is the one that other programs disturbed least."""
    spans, times = [Span(0, [0] * tokens, [[0]], SampleReadout(SamplingParams(), samples=tokens))], list[float]()
    cores = min(runtime.threads, usable_cores())
    with closing(runtime.open(model, range(model.spec.layers), Capacity(2, 32, _BATCH, page_size=32))) as stage:
        stage.forward(spans, None)  # compiles the kernels
        deadline = time.perf_counter() + _TIMING_SECONDS
        while len(times) < 3 or time.perf_counter() < deadline:
            began, used = time.perf_counter(), time.process_time()
            stage.forward(spans, None)
            elapsed, used = time.perf_counter() - began, time.process_time() - used
            # On a busy machine every long step may be interrupted. CPU time leaves those pauses out.
            times.append(min(elapsed, used / cores) if runtime.capabilities.computes_on_own_threads else elapsed)
    return min(times)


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
