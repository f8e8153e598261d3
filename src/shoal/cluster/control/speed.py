"""Measures a machine on a small model of zeros, so that nodes can be compared before any weights arrive."""

import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Readout, SamplingParams, Span
from shoal.backends.runtime import Runtime
from shoal.checkpoints.blocks import Bytes, row_bytes
from shoal.checkpoints.tensor import FileTensor
from shoal.models.mixers import Attention, Heads
from shoal.models.primitives import Linear, Mlp
from shoal.models.spec import Layer, Model, ModelSpec

_WIDTH, _BATCH, _SECONDS = 1024, 8, 1.5


@dataclass(frozen=True, eq=False)
class _Zeros(FileTensor):
    def read(self, start: int, stop: int) -> Bytes:
        return np.zeros((stop - start, row_bytes(self.format, self.columns)), np.uint8)


def _zeros(*shape: int) -> _Zeros:
    return _Zeros("zeros", "Q4_0", shape, Path(__file__), 0)


def measure_speed(runtime: Runtime) -> float:
    """Multiply-adds a second, in the fastest step: the one that other programs disturbed least."""
    width, inner = _WIDTH, 4 * _WIDTH
    query, key, value, output = (Linear(_zeros(width, width)) for _ in range(4))
    mlp = Mlp(Linear(_zeros(inner, width)), Linear(_zeros(width, inner)), Linear(_zeros(inner, width)), "silu")
    heads = Heads(count=16, kv_count=16, size=64, scale=1.0)
    layer = Layer(mixer=Attention(heads=heads, query=query, key=key, value=value, output=output), mlp=mlp)
    model = Model(
        spec=ModelSpec("llama", 1, width, inner, 16, 16, 32, 64), embedding=_zeros(32, width), layers=(layer,)
    )
    spans, times = [Span(0, [0] * _BATCH, [[0]], Readout(SamplingParams(), samples=_BATCH))], list[float]()
    with closing(runtime.open(model, range(1), Capacity(2, 32, _BATCH, page_size=32))) as stage:
        while len(times) < 3 or sum(times[1:]) < _SECONDS:
            began = time.perf_counter()
            stage.forward(spans, None)
            times.append(time.perf_counter() - began)
    return model.parameters * _BATCH / min(times)
