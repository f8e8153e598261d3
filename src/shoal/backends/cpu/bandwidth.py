"""Measures how fast the threads can read memory, which limits the speed of one request."""

import time
from concurrent.futures import ThreadPoolExecutor

from shoal._host import avoid_efficiency_cores
from shoal.backends.common import memory
from shoal.jit.code import I32, Value
from shoal.jit.compiler import host_function
from shoal.jit.simd import Simd

_STREAMS = 4
_ROUNDS = 10


def read_memory(v: Simd, start: Value, size: Value) -> None:
    total, length = v.variable(v.constant(0, I32, 16)), size // (64 * _STREAMS) * 64
    for offset in v.range(0, length, 64):
        for stream in range(_STREAMS):
            v.prefetch(start + stream * length + offset + 512)
            total.set(total.get() + v.load(start + stream * length + offset, I32, 16))
    v.store(start, total.get())


def memory_bandwidth(threads: int, size: int = 1 << 30) -> float:
    """Bytes a second, in the best of several passes over about `size` bytes."""
    share = size // threads // 4096 * 4096 - 3 * 4096  # with a power of two, threads would compete for cache sets
    data = memory.allocate(share * threads)
    data[:] = 1
    read = host_function(read_memory)
    times = []
    with ThreadPoolExecutor(threads, initializer=avoid_efficiency_cores) as pool:
        for _ in range(_ROUNDS):
            began = time.perf_counter()
            list(pool.map(lambda thread: read(memory.address(data) + thread * share, share), range(threads)))
            times.append(time.perf_counter() - began)
    return data.size / min(times)
