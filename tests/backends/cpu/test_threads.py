"""How the pool's threads claim tasks, sleep and are pinned, and the NUMA policy of large allocations."""

import os
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shoal._host import linux
from shoal.backends.common import memory
from shoal.backends.contract import KernelTasks
from shoal.backends.cpu.threads import Pinning, PoolState, ThreadPool, ThreadState
from shoal.jit.compiler import Compiler
from shoal.jit.target import host_targets
from tests.support.platforms import needs_linux


def count_up(v, address, first, last):
    """Each task adds 1 to its own count, or far more if the call before had not ended. Some give up their core."""
    counts, earlier, earlier_tasks, give_way = (v.load(address + 8 * index) for index in range(4))
    for task in v.range(first, last):
        before = v.load_acquire(earlier + (task * 7919) % earlier_tasks * 8)
        with v.when((task % 997).equals(5)):
            v.call(give_way)
        v.fetch_add(counts + task * 8, v.constant(1).where(before > v.load(counts + task * 8), 1000))


@pytest.mark.parametrize("threads", [1, 2, 3, 33])
def test_every_task_runs_once_and_after_the_call_before(threads):
    compiler, rng = Compiler(host_targets()[0]), np.random.default_rng(threads)
    counts = [np.array([1 << 40]), *(np.zeros(size, np.int64) for size in rng.choice([1, 2, 7, 33, 64, 1500], 30))]
    with closing(ThreadPool(compiler, threads)) as pool:
        give_way = pool._state[PoolState.YIELD // 8]
        pairs = zip(counts[1:], counts, strict=False)
        arguments = np.array([[a.ctypes.data, b.ctypes.data, len(b), give_way] for a, b in pairs])
        calls = [
            KernelTasks(compiler.address(count_up), row.ctypes.data, len(own), int(rng.choice([1, 1, 4, 50])))
            for row, own in zip(arguments, counts[1:], strict=True)
        ]
        for _ in range(5):
            pool.run_kernels(
                [*calls[:9], KernelTasks(compiler.address(count_up), arguments.ctypes.data, 0, 1), *calls[9:]]
            )
    assert set(np.concatenate(counts[1:])) == {5}


def test_a_sleeping_worker_wakes_and_closes_without_running_python():
    frames, mark = [], (PoolState.FIRST_THREAD + ThreadState.SIZE + ThreadState.SLEEP) // 8

    def calls_once_asleep():
        while not pool._state[mark]:
            time.sleep(0.001)
        return [name for thread, name in frames if thread == worker.ident]

    threading.setprofile(lambda frame, *_: frames.append((threading.get_ident(), frame.f_code.co_name)))
    try:  # a thread takes up the profiler some time after `start` has returned
        pool = ThreadPool(Compiler(host_targets()[0]), 2)
        (worker,) = pool._workers
        before = calls_once_asleep()
    finally:
        threading.setprofile(None)
    assert "_work" in before
    for _ in range(2):
        pool.run_kernels([])
        assert calls_once_asleep() == before
    pool.close()
    pool.close()
    assert not worker.is_alive()


@needs_linux
@pytest.mark.parametrize("workers", [1, 2, 3])
def test_workers_are_pinned_only_while_they_fill_the_cores_and_nothing_else_runs(monkeypatch, workers):
    machine, masks = SimpleNamespace(now=0.0, own=0.0, others=0.0), {}
    clocks = {"pthread_getcpuclockid": int, "clock_gettime": lambda _: machine.own, "thread_time": lambda: machine.own}
    monkeypatch.setattr("shoal.backends.cpu.threads.time", SimpleNamespace(monotonic=lambda: machine.now, **clocks))
    system = SimpleNamespace(sched_setaffinity=masks.__setitem__, sched_getaffinity=lambda _: {2, 3, 5, 8, 10, 11})
    monkeypatch.setattr("shoal.backends.cpu.threads.os", system)
    monkeypatch.setattr(linux, "performance_cores", lambda: [{2, 10}, {3, 11}, {5}])
    monkeypatch.setattr(linux, "busy_seconds", lambda _: (1 + workers) * machine.own + machine.others)
    pins = Pinning([SimpleNamespace(ident=n, native_id=n, is_alive=lambda: True) for n in range(workers)])

    def after_a_second(others):
        machine.now, machine.own, machine.others = machine.now + 1, machine.own + 0.8, machine.others + others
        pins.review()
        return list(masks.values())

    pinned, free = ([{3, 11}, {5}], [{2, 3, 5, 8, 10, 11}] * 2) if workers == 2 else ([], [])
    assert [after_a_second(others) for others in (0, 1, 0.1, 0.9, 0)] == [[], [], pinned, free, pinned]


@needs_linux
def test_the_systems_cores_and_busy_time_are_read():
    mask = os.sched_getaffinity(0)
    assert set().union(*linux.performance_cores()) == (mask - linux._efficiency_cpus() or mask)
    assert 0 <= linux.busy_seconds(mask) <= len(mask) * time.clock_gettime(time.CLOCK_BOOTTIME)


@needs_linux
def test_large_allocations_are_interleaved_where_the_system_allows_it(monkeypatch):
    node, results, interleave = (linux.numa_nodes() or [0])[0], [], memory.interleave
    monkeypatch.setattr(memory, "numa_nodes", lambda: [node, node])
    monkeypatch.setattr(memory, "interleave", lambda *arguments: results.append(interleave(*arguments)))
    small, large = memory.allocate(4096), memory.allocate(8 << 20)
    small[:] = large[:] = 1
    maps = Path("/proc/self/numa_maps")
    regions = [line.split() for line in maps.read_text().splitlines()] if maps.exists() else []
    policies = [policy for start, policy, *_ in regions if int(start, 16) <= memory.address(large)]
    assert len(results) == 1
    assert not results[0] or policies[-1] == f"interleave:{node}"
