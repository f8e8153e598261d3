"""Times a runtime on models of zeros, so that a device can be chosen before any weights arrive."""

import hashlib
import math
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from shoal import _host
from shoal._host import usable_cores
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span, Stage
from shoal.backends.runtime import Runtime
from shoal.checkpoints.blocks import Bytes, row_bytes
from shoal.checkpoints.tensor import FileTensor
from shoal.jit.source_digest import source_digest
from shoal.models.parts import Attention, Heads, Linear, Mlp
from shoal.models.spec import Layer, Model, ModelSpec

_TIMING_SECONDS = 0.4  # for each timing
_BATCH, _PROMPT = 16, 64  # tokens
_UNCACHED_BYTES = 256 << 20  # more than most processors' caches hold
_REMEMBERED_SECONDS = 30 * 86400


@dataclass(frozen=True, eq=False)
class _Zeros(FileTensor):
    def read(self, start: int, stop: int) -> Bytes:
        return np.zeros((stop - start, row_bytes(self.format, self.columns)), np.uint8)


def _zeros(*shape: int) -> _Zeros:
    return _Zeros("zeros", "Q4_0", shape, Path(__file__), 0)


def measure_speed(runtime: Runtime, memory: int) -> tuple[float, float]:
    """Multiply-adds and bytes a second, from steps of two models in at most about `memory` bytes.

    One model fits in the processor's caches, and gives the multiply rate. The other doesn't, and gives the bandwidth.
    """
    small = _zero_model(1024, 1)
    size = min(_UNCACHED_BYTES, memory)
    large = _zero_model(2048, max(1, size // runtime.requirements(_zero_model(2048, 1)).weights))
    # Multiplying is timed twice, since a busy neighbour on the same core can halve its rate for a second or so.
    before, reading, after = (
        _fastest_steps(runtime, *each)[0] for each in ((small, _BATCH), (large, 1), (small, _BATCH))
    )
    return small.parameters * _BATCH / min(before, after), large.size / reading


def _zero_model(width: int, layers: int) -> Model:
    inner, heads = 4 * width, Heads(count=width // 64, kv_count=width // 64, size=64, scale=1.0)

    def layer() -> Layer:
        query, key, value, output = (Linear(_zeros(width, width)) for _ in range(4))
        mlp = Mlp(Linear(_zeros(inner, width)), Linear(_zeros(width, inner)), Linear(_zeros(inner, width)), "silu")
        return Layer(mixer=Attention(heads=heads, query=query, key=key, value=value, output=output), mlp=mlp)

    spec = ModelSpec("llama", layers, width, inner, heads.count, heads.count, 32, 64)
    return Model(spec=spec, embedding=_zeros(32, width), layers=tuple(layer() for _ in range(layers)))


def _fastest_steps(runtime: Runtime, model: Model, *sizes: int) -> list[float]:
    capacity = Capacity(4, _PROMPT, _PROMPT, page_size=32)
    with closing(runtime.open(model, range(model.spec.layers), capacity)) as stage:
        return [_fastest_step(runtime, stage, tokens) for tokens in sizes]


def _fastest_step(runtime: Runtime, stage: Stage, tokens: int) -> float:
    """The seconds of the fastest of several steps, which is the one that other programs disturbed least."""
    spans, times = [Span(0, [0] * tokens, [[0, 1]], SampleReadout(SamplingParams(), samples=tokens))], list[float]()
    cores = min(runtime.threads, usable_cores())
    stage.forward(spans, None)  # compiles the kernels
    deadline = time.perf_counter() + _TIMING_SECONDS
    while len(times) < 3 or time.perf_counter() < deadline:
        began, used = time.perf_counter(), time.process_time()
        stage.forward(spans, None)
        elapsed, used = time.perf_counter() - began, time.process_time() - used
        # On a busy machine every long step may be interrupted. CPU time leaves those pauses out.
        times.append(min(elapsed, used / cores) if runtime.capabilities.computes_on_own_threads else elapsed)
    return min(times)


def speed_ratio(accelerator: Runtime, cpu: Runtime) -> float:
    """An accelerator's speed over the CPU's: the geometric mean of those for one token and for a prompt.

    Timing them takes a few seconds, so the result is kept in SHOAL_HOME for a month, or until either is upgraded.
    """
    facts = accelerator.place, version(accelerator.name), cpu.threads, _host.processor_name(), source_digest()
    kept = _host.home() / "speeds" / "1" / hashlib.sha256(ascii(facts).encode()).hexdigest()  # 1 is the format
    with suppress(OSError, ValueError):
        if time.time() - kept.stat().st_mtime < _REMEMBERED_SECONDS:
            return float(kept.read_bytes())
    model = _zero_model(2048, _UNCACHED_BYTES // _zero_model(2048, 1).size)
    own, other = (math.prod(_fastest_steps(each, model, 1, _PROMPT)) for each in (accelerator, cpu))
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(b"%f" % math.sqrt(other / own))
    return math.sqrt(other / own)
