"""This machine's roofline: its peak memory bandwidth and 8-bit multiply rate, from microbenchmarks (x86-64 only)."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from shoal.backends.cpu import memory
from shoal.backends.jit.code import I8, I16, I32, Value
from shoal.backends.jit.compiler import Compiler
from shoal.backends.jit.simd import Simd
from shoal.backends.jit.target import host_targets
from shoal.models.spec import Model

_STREAMS = 4
# Block scales keep AMX far from its own limit, so its machines are measured against VNNI's.
_LOWERING = host_targets()[0].lowering.replace("AMX", "AVX-512 VNNI")
_ACCUMULATORS = 12 if _LOWERING == "AVX-512 VNNI" else 6  # enough to hide the latency; they must fit in registers


def read_memory(v: Simd, start: Value, size: Value) -> None:
    total, length = v.variable(v.constant(0, I32, 16)), size // (64 * _STREAMS) * 64
    for offset in v.range(0, length, 64):
        for stream in range(_STREAMS):
            v.prefetch(start + stream * length + offset + 512)
            total.set(total.get() + v.load(start + stream * length + offset, I32, 16))
    v.store(start, total.get())


def multiply_bytes(v: Simd, start: Value, rounds: Value) -> None:
    accumulators = [v.variable(v.load(start + 64 * index, I8, 64)) for index in range(_ACCUMULATORS)]
    for _ in v.range(0, rounds):
        for accumulator in accumulators:
            x = accumulator.get()
            if _LOWERING == "AVX2":
                accumulator.set(v.by_register("llvm.x86.avx2.pmadd.ub.sw", I16, x, x).bitcast(I8))
            else:
                name = f"llvm.x86.avx512.vpdpbusd.{8 * v.register_bytes}"
                accumulator.set(v.by_register(name, I32, x.bitcast(I32), x, x).bitcast(I8))
    for index, accumulator in enumerate(accumulators):
        v.store(start + 64 * index, accumulator.get())


def measure_limits(threads: int) -> dict[str, float] | None:
    """Bytes a second and 8-bit products a second, the best of ten."""
    if not _LOWERING.startswith("AVX"):
        return None
    share, rounds = (1 << 30) // threads // 4096 * 4096 - 3 * 4096, 30_000_000
    data = memory.allocate(share * threads + 4096)
    data[:] = 1

    def rate(kernel: Callable[..., None], amount: int) -> float:
        function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(Compiler(host_targets()[0]).address(kernel))
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            list(pool.map(lambda thread: function(memory.address(data) + thread * share, amount), range(threads)))
            return threads * amount / (time.perf_counter() - began)

    return {
        "bytes": max(rate(read_memory, share) for _ in range(10)),
        "products": max(rate(multiply_bytes, rounds) for _ in range(10)) * 64 * _ACCUMULATORS,
    }


def roofline(model: Model, limits: dict[str, float], batch: int, *, lm_head: bool) -> float:
    """Tokens a second if a step were only its matmuls, bound by bandwidth or by compute, whichever is slower."""
    # AVX2's widening multiplies for each 8-bit one: 4-bit products add up in int16 eight at a time, 8-bit ones never.
    widenings = {"Q4": 1 / 8, "Q5": 1 / 4, "Q6": 1 / 2, "Q8": 1, "IQ": 1} if _LOWERING == "AVX2" else {}
    matrices = [t for layer in model.layers for t in layer.active_tensors() if len(t.shape) == 2]
    matrices += [model.head.weight] * lm_head
    products = sum(t.rows * t.columns * (1 + widenings.get(t.format[:2], 0)) for t in matrices)
    return min(limits["products"] / products, batch * limits["bytes"] / sum(t.size for t in matrices))
