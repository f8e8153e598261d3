"""This machine's roofline: its peak memory bandwidth and 8-bit multiply rate, from microbenchmarks (x86-64 only)."""

import time
from concurrent.futures import ThreadPoolExecutor

from shoal.backends.common import memory
from shoal.backends.cpu.bandwidth import memory_bandwidth
from shoal.jit.code import I8, I16, I32, Value
from shoal.jit.compiler import host_function
from shoal.jit.simd import Simd
from shoal.jit.target import host_targets
from shoal.models.spec import Model

# Block scales keep AMX far from its own limit, so its machines are measured against VNNI's.
_LOWERING = host_targets()[0].lowering.replace("AMX", "AVX-512 VNNI")
_ACCUMULATORS = 12 if _LOWERING == "AVX-512 VNNI" else 6  # enough to hide the latency; they must fit in registers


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
    rounds, data = 30_000_000, memory.allocate(4096 * threads)
    data[:] = 1
    multiply = host_function(multiply_bytes)

    def rate() -> float:
        with ThreadPoolExecutor(threads) as pool:
            began = time.perf_counter()
            list(pool.map(lambda thread: multiply(memory.address(data) + thread * 4096, rounds), range(threads)))
            return threads * rounds / (time.perf_counter() - began)

    return {"bytes": memory_bandwidth(threads), "products": max(rate() for _ in range(10)) * 64 * _ACCUMULATORS}


def roofline(model: Model, limits: dict[str, float], batch: int, *, lm_head: bool) -> float:
    """Tokens a second if a step were only its matmuls, bound by bandwidth or by compute, whichever is slower."""
    # AVX2's widening multiplies for each 8-bit one: 4-bit products add up in int16 eight at a time, 8-bit ones never.
    widenings = {"Q4": 1 / 8, "Q5": 1 / 4, "Q6": 1 / 2, "Q8": 1, "IQ": 1} if _LOWERING == "AVX2" else {}
    matrices = [t for layer in model.layers for t in layer.active_tensors() if len(t.shape) == 2]
    matrices += [model.head.weight] * lm_head
    products = sum(t.rows * t.columns * (1 + widenings.get(t.format[:2], 0)) for t in matrices)
    return min(limits["products"] / products, batch * limits["bytes"] / sum(t.size for t in matrices))
