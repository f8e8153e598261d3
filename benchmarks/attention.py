"""One layer's attention on one thread, as shares of the float32 FMA limit and the memory's. It needs no model.

python -m benchmarks.attention [--contexts 4096,32768] [--shapes 1.7B] [--kv-types f16] [--tokens 96,1]
"""

import argparse
import ctypes
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, product

import numpy as np

from shoal.backends.common import memory
from shoal.backends.common.sizing import PAGE, Capacity, pages_for
from shoal.backends.contract import Span
from shoal.backends.cpu.bandwidth import read_memory
from shoal.backends.cpu.batch import Batch
from shoal.backends.cpu.program import Program
from shoal.backends.cpu.recorder import Recorder
from shoal.backends.cpu.threads import ThreadPool
from shoal.backends.packing.weights import PackedWeights
from shoal.jit.code import Value
from shoal.jit.compiler import Compiler
from shoal.jit.simd import LANES, Simd
from shoal.jit.target import host_targets
from shoal.models.parts import Attention, Heads
from shoal.models.spec import Layer, Model, ModelSpec

SHAPES = {
    "1.7B": Heads(count=32, kv_count=32, size=64, scale=64**-0.5),
    "30B-A3B": Heads(count=32, kv_count=4, size=128, scale=128**-0.5),
    "latent": Heads(count=16, kv_count=1, size=576, scale=192**-0.5, latent_size=512),
}
_COLD_BYTES = 256 << 20  # layers take turns until they fill this, so that none is read from the processor's cache
_FILL_TOKENS = 512
_FMA_ROUNDS = 500_000


def multiply_floats(v: Simd, start: Value, rounds: Value) -> None:
    totals, x = [v.variable(v.load_f32(start + 64 * index)) for index in range(v.float_tile)], v.load_f32(start)
    for _ in v.range(0, rounds):
        for total in totals:
            total.set(v.fma(x, x, total.get()))
    for index, total in enumerate(totals):
        v.store(start + 64 * index, total.get())
    v.store(start, rounds * (v.float_tile * LANES))


class FilledCache:
    """Layers with `context` random keys and values, and a recorded attention call for each."""

    def __init__(self, compiler: Compiler, heads: Heads, context: int) -> None:
        count = max(2, _COLD_BYTES // (context * heads.kv_bytes))
        layer = Layer(mixer=Attention(heads=heads, query=None, key=None, value=None, output=None))
        spec = ModelSpec("bench", layers=count, width=64, mlp_width=64, heads=1, kv_heads=1, vocabulary=1, context=1)
        model = Model(spec=spec, embedding=None, layers=(layer,) * count)
        self._context, self._program, self._pool = context, Program(), ThreadPool(compiler, 1)
        self._batch = Batch(model, range(count), Capacity(pages_for(context), context, _FILL_TOKENS), 1)
        ops = Recorder(compiler, self._program, PackedWeights([]), self._batch)
        widths = (heads.count * heads.size, *[heads.kv_count * heads.size] * 2)
        self._inputs = query, key, value = [ops.buffer(self._batch.all_rows, width) for width in widths]
        for buffer in self._inputs:
            buffer.view()[:] = np.random.default_rng(buffer.width).standard_normal(buffer.view().shape, np.float32)
        ops.attention(query, key, None if heads.latent_size else value, heads, 0)
        self.load(_FILL_TOKENS, end=_FILL_TOKENS)
        self._pool.run(self._program.end())
        pages = (
            self._batch.pools[0]
            .pages.first(pages_for(context))
            .reshape(pages_for(context), -1)[:, : count * PAGE * heads.kv_bytes]
        )
        pages = pages.reshape(len(pages), count, -1)
        stored = pages[: pages_for(_FILL_TOKENS), :1].copy()
        for first in range(0, len(pages), len(stored)):
            pages[first : first + len(stored)] = stored[: len(pages) - first]
        calls = []
        for index in range(count):
            ops.attention(query, None, None, heads, index)
            calls.append(self._program.end())
        self._calls = cycle(calls)

    def load(self, tokens: int, end: int) -> None:
        self._batch.load([Span(end - tokens, [0] * tokens, [range(pages_for(self._context))], None)])

    def attend(self) -> None:
        self._pool.run(next(self._calls))


def best_seconds(work: Callable[[], object], budget: float) -> float:
    """The least CPU time of at least three runs."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        began = time.thread_time()
        work()
        times.append(time.thread_time() - began)
    return min(times)


def limits(compiler: Compiler, budget: float) -> tuple[float, float]:
    """One thread's float32 multiply-adds and bytes a second."""
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)
    multiply, read = (function(compiler.address(kernel)) for kernel in (multiply_floats, read_memory))
    data, totals = memory.allocate(_COLD_BYTES + 4096), memory.allocate(4096)
    data[:] = 1

    def multiply_zeros() -> None:
        totals[:] = 0
        multiply(memory.address(totals), _FMA_ROUNDS)

    seconds = best_seconds(multiply_zeros, budget)
    reading = best_seconds(partial(read, memory.address(data), _COLD_BYTES), budget)
    return int(totals.view(np.int64)[0]) / seconds, _COLD_BYTES / reading


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    defaults = {"contexts": "4096,32768", "shapes": ",".join(SHAPES), "kv-types": "f16,q8_0", "tokens": "96,1"}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=lambda text: text.split(","), default=default)
    parser.add_argument("--seconds", type=float, default=0.3, help="spent on each figure")
    options, compiler = parser.parse_args(), Compiler(host_targets()[0])
    fma_limit, memory_limit = limits(compiler, options.seconds)
    print(f"Limits: {fma_limit / 1e9:.1f} G multiply-adds/s, {memory_limit / 1e9:.1f} GB/s\n")
    print("| Shape | Context | KV | Tokens | ms | FMA limit | Memory limit |\n|---|--:|---|--:|--:|--:|--:|")
    for shape, context, kv_type in product(options.shapes, map(int, options.contexts), options.kv_types):
        heads = replace(SHAPES[shape], kv_type=kv_type)
        if heads.latent_size and kv_type != "f16":
            continue
        cache = FilledCache(compiler, heads, context)
        per_position = heads.count * (heads.size + heads.value_size)
        for tokens in map(int, options.tokens):
            cache.load(tokens, end=context)
            seconds = best_seconds(cache.attend, options.seconds)
            fma_share = tokens * (context - (tokens - 1) / 2) * per_position / seconds / fma_limit
            memory_share = context * heads.kv_bytes / seconds / memory_limit
            shares = f"{fma_share:.0%} | {memory_share:.0%}"
            print(f"| {shape} | {context} | {kv_type} | {tokens} | {1e3 * seconds:.2f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
