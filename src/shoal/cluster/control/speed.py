"""Measures a machine on models of zeros, so that nodes can be compared before any weights arrive."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal._host import usable_cores
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Readout, SamplingParams, Span
from shoal.backends.runtime import Runtime
from shoal.checkpoints.blocks import Bytes, row_bytes
from shoal.checkpoints.tensor import FileTensor
from shoal.cluster.control.planning.costs import Speed
from shoal.models.mixers import Attention, Heads
from shoal.models.primitives import Linear, Mlp
from shoal.models.spec import Layer, Model, ModelSpec

_SECONDS = 0.4  # for each timing
_BATCH = 16
_UNCACHED_BYTES = 256 << 20  # more than most processors' caches hold


@dataclass(frozen=True, eq=False)
class _Zeros(FileTensor):
    def read(self, start: int, stop: int) -> Bytes:
        return np.zeros((stop - start, row_bytes(self.format, self.columns)), np.uint8)


def _zeros(*shape: int) -> _Zeros:
    return _Zeros("zeros", "Q4_0", shape, Path(__file__), 0)


def measure_speed(runtime: Runtime, memory: int) -> Speed:
    """Multiplies on a model that stays in the caches, and reads one that doesn't, of up to about `memory` bytes."""
    small = _model(1024, 1)
    size = min(_UNCACHED_BYTES, memory)
    large = _model(2048, max(1, size // runtime.prepare(_model(2048, 1)).weights))
    # Multiplying is timed twice, since a busy neighbour on the same core can halve its rate for a second or so.
    before, reading, after = (_fastest_step(runtime, *each) for each in ((small, _BATCH), (large, 1), (small, _BATCH)))
    return Speed(small.parameters * _BATCH / min(before, after), large.size / reading)


def _model(width: int, layers: int) -> Model:
    inner, heads = 4 * width, Heads(count=width // 64, kv_count=width // 64, size=64, scale=1.0)

    def layer() -> Layer:
        query, key, value, output = (Linear(_zeros(width, width)) for _ in range(4))
        mlp = Mlp(Linear(_zeros(inner, width)), Linear(_zeros(width, inner)), Linear(_zeros(inner, width)), "silu")
        return Layer(mixer=Attention(heads=heads, query=query, key=key, value=value, output=output), mlp=mlp)

    spec = ModelSpec("llama", layers, width, inner, heads.count, heads.count, 32, 64)
    return Model(spec=spec, embedding=_zeros(32, width), layers=tuple(layer() for _ in range(layers)))


def _fastest_step(runtime: Runtime, model: Model, tokens: int) -> float:
    """The seconds of the step that other programs disturbed least."""
    spans, times = [Span(0, [0] * tokens, [[0]], Readout(SamplingParams(), samples=tokens))], list[float]()
    cores = min(runtime.threads, usable_cores())
    with closing(runtime.open(model, range(model.spec.layers), Capacity(2, 32, _BATCH, page_size=32))) as stage:
        stage.forward(spans, None)  # compiles the kernels
        deadline = time.perf_counter() + _SECONDS
        while len(times) < 3 or time.perf_counter() < deadline:
            began, used = time.perf_counter(), time.process_time()
            stage.forward(spans, None)
            elapsed, used = time.perf_counter() - began, time.process_time() - used
            # While the machine starts other processes, every long step may be interrupted. Processor time omits that.
            times.append(min(elapsed, used / cores) if runtime.name == "cpu" else elapsed)
    return min(times)
