"""The threads that run a stage's kernels. They replay a recorded list of kernel calls, without the GIL.

Each thread gets a *run* of a call's tasks and works through it from the front, so that it uses what it prefetches. When
its run is done, it steals from the ends of a few others, and from the rest only if the call drags on. So the cache
lines that a short call moves between cores grow only as the threads do. The thread that finishes a call's last task
publishes the next call. There is no barrier, so a thread that is descheduled delays only the tasks that it has claimed.

A run is one word of memory, and claiming tasks is one compare-and-swap of that word. A run that isn't empty can only
belong to the current call. So a thread reads the call after its claim, and a late thread can't disturb a later step.
"""

import ctypes
import os
import sys
import threading
import time
from array import array
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal._host import avoid_efficiency_cores, linux
from shoal.backends.common import memory
from shoal.backends.contract import KernelTasks
from shoal.jit.code import Value, Variable
from shoal.jit.compiler import Compiler
from shoal.jit.simd import Simd

T = TypeVar("T")

_SPINS = 64  # a waiting thread spins this many times before it starts to yield its core
_IDLE_YIELDS = 4000  # then a worker sleeps. That is a millisecond or two, longer than Python takes between steps.
_NEIGHBOURS = 3  # the runs that a thread looks at as soon as its own is done
_PATIENCE = _SPINS + 32  # how long it then waits before it looks at the others: some tens of microseconds
_CLAIM_SHARE = 4  # a claim takes a quarter of what is left of a run, so the last are short and threads end together
_LINE = 128  # Apple's cache line, and the pair of lines that Intel fetches together
_BEGUN = 1 << 31  # set in a run once its owner has claimed some of it
_AWAKE, _ASLEEP, _CLOSED = 0, 1, 2

_REVIEW_SECONDS = 1.0  # how often pinning is reconsidered
_OTHERS_LIMIT = 0.5  # cores' worth of other work that pinning tolerates, such as the server's event loop


class KernelCall(NamedTuple, Generic[T]):
    """kernel(arguments, first, last) does tasks [first, last). A kernel of 0 ends the list."""

    kernel: T
    arguments: T
    count_address: T  # points to a number that changes with each step, such as its rows
    tasks_per_count: T  # the call's task count is that number times this
    grain: T  # the fewest tasks that are worth claiming


class PoolState(IntEnum):
    """Offsets in the memory that the threads share. Fields that change at different times have their own lines."""

    THREADS = 0
    YIELD = 8  # the address of sched_yield or its equivalent
    ACQUIRE = 16  # of PyThread_acquire_lock
    RELEASE = 24  # of PyThread_release_lock
    CALL = _LINE  # the address of the current `KernelCall`
    GRAIN = _LINE + 8
    PUBLISHED = _LINE + 16  # the number of calls published so far
    RUNNING = _LINE + 24  # 1 until the list ends
    UNFINISHED = 2 * _LINE  # tasks of the current call
    FIRST_THREAD = 3 * _LINE


class ThreadState(IntEnum):
    """Offsets in each thread's part of that memory. Thread 0 is the caller."""

    RUN = 0  # its first unclaimed task, plus `_BEGUN`, plus the run's end << 32
    SLEEP = _LINE
    LOCK = _LINE + 8  # a sleeping thread waits on this lock, which is released only to wake it
    SIZE = 2 * _LINE


def replay(v: Simd, state: Value, thread: Value, calls: Value) -> None:
    """Thread 0 runs the list at `calls` to its end. The others pass 0, and work on every list until `stop`."""
    is_caller, threads, own = thread.equals(0), v.load(state + PoolState.THREADS), _thread_state(state, thread)
    to_publish, finished, waited = v.variable(calls), v.variable(0), v.variable(0)
    seen, searched = v.variable(0), v.variable(threads)  # a count of published calls, and the runs found empty since
    with v.when(is_caller):
        v.fetch_add(state + PoolState.RUNNING, v.constant(1))  # also a fence, against a worker that is falling asleep
        _wake_workers(v, state, threads)
    with v.loop() as break_if:
        with v.when(to_publish.get().differs(0)):
            _publish(v, state, to_publish.get(), threads)
            to_publish.set(v.constant(0))
        with v.loop() as leave_if:
            leave_if(_work_on(v, state, own, finished, is_theft=False))
        with v.when((published := v.load_acquire(state + PoolState.PUBLISHED)).differs(seen.get())):
            seen.set(published)
            searched.set(v.constant(1))
            waited.set(v.constant(0))
        reach = threads.where(waited.get() >= _PATIENCE, threads.at_most(1 + _NEIGHBOURS))
        done, is_searching = finished.get(), searched.get() < reach
        with v.when(done > 0):
            finished.set(v.constant(0))
            with v.when(v.fetch_add(state + PoolState.UNFINISHED, 0 - done).equals(done)):
                to_publish.set(v.load(state + PoolState.CALL) + 8 * len(KernelCall._fields))
        with v.when(done.equals(0) & is_searching):
            other = _thread_state(state, (thread + _victim_distance(searched.get(), threads)) % threads)
            with v.when(_work_on(v, state, other, finished, is_theft=True)):
                searched.set(searched.get() + 1)
        with v.when(done.equals(0) & (searched.get() >= reach)):
            idle = v.load_acquire(state + PoolState.RUNNING).equals(0)
            break_if(idle & (is_caller | (v.load_acquire(own + ThreadState.SLEEP) >= _CLOSED)))
            waited.set(waited.get() + 1)
            v.pause()
            with v.when(waited.get() > _SPINS):
                v.call(v.load(state + PoolState.YIELD))
            with v.when(idle & (waited.get() > _SPINS + _IDLE_YIELDS)):
                _sleep(v, state, own)
                waited.set(v.constant(0))


def stop(v: Simd, state: Value) -> None:
    """Make every worker return."""
    for thread in v.range(1, v.load(state + PoolState.THREADS)):
        worker = _thread_state(state, thread)
        with v.when(v.fetch_add(worker + ThreadState.SLEEP, v.constant(_CLOSED)).equals(_ASLEEP)):
            v.call(v.load(state + PoolState.RELEASE), v.load(worker + ThreadState.LOCK))


def _thread_state(state: Value, thread: Value) -> Value:
    return state + PoolState.FIRST_THREAD + thread * ThreadState.SIZE


def _victim_distance(number: Value, threads: Value) -> Value:
    """The offset, from a thread's own number, of the `number`th thread that it tries to steal from.

    The third is halfway round, since slow runs lie side by side: a chip's slower cores, or a batch's longer prompts.
    """
    half = (threads // 2).at_least(_NEIGHBOURS)
    return half.where(number.equals(_NEIGHBOURS), number.coerce(_NEIGHBOURS).where(number.equals(half), number))


def _work_on(v: Simd, state: Value, owner: Value, finished: Variable, *, is_theft: bool) -> Value:
    """Try to claim some of a thread's run, and do those tasks. Returns whether the run was empty."""
    run = v.load_acquire(owner + ThreadState.RUN)
    start, end = run & _BEGUN - 1, run >> 32
    with v.when(start < end):
        count = ((end - start) // _CLAIM_SHARE).at_least(v.load_acquire(state + PoolState.GRAIN)).at_most(end - start)
        first, rest = start, run + count | _BEGUN
        if is_theft:  # an owner that hasn't begun may be descheduled, so steal from the front, which suits prefetching
            from_end = (run & _BEGUN).differs(0)
            first, rest = (end - count).where(from_end, start), (run - (count << 32)).where(from_end, run + count)
        with v.when(v.compare_and_swap(owner + ThreadState.RUN, run, rest)):
            call = v.load_struct(v.load(state + PoolState.CALL), KernelCall)
            v.call(call.kernel, call.arguments, first, first + count)
            finished.set(finished.get() + count)
    return start >= end


def _publish(v: Simd, state: Value, first_call: Value, threads: Value) -> None:
    """Publish the next call that is worth splitting among threads. Smaller calls before it run on this thread."""
    address = v.variable(first_call)
    with v.loop() as break_if:
        call = v.load_struct(address.get(), KernelCall)
        with v.when(call.kernel.equals(0)):
            v.store_release(state + PoolState.RUNNING, 0)
        break_if(call.kernel.equals(0))
        tasks = v.load(call.count_address) * call.tasks_per_count
        runs = ((tasks + call.grain - 1) // call.grain).at_most(threads)
        with v.when(runs > 1):
            v.store(state + PoolState.CALL, address.get())
            v.store_release(state + PoolState.GRAIN, call.grain)
            v.store_release(state + PoolState.UNFINISHED, tasks)
            for thread in v.range(0, runs):
                start, end = tasks * thread // runs, tasks * (thread + 1) // runs
                v.store_release(_thread_state(state, thread) + ThreadState.RUN, start | end << 32)
            v.fetch_add(state + PoolState.PUBLISHED, v.constant(1))
        break_if(runs > 1)
        v.call(call.kernel, call.arguments, 0, tasks)
        address.set(address.get() + 8 * len(KernelCall._fields))


def _wake_workers(v: Simd, state: Value, threads: Value) -> None:
    for thread in v.range(1, threads):
        worker = _thread_state(state, thread)
        with v.when(v.compare_and_swap(worker + ThreadState.SLEEP, v.constant(_ASLEEP), v.constant(_AWAKE))):
            v.call(v.load(state + PoolState.RELEASE), v.load(worker + ThreadState.LOCK))


def _sleep(v: Simd, state: Value, own: Value) -> None:
    """Mark this thread as asleep and wait on its lock. A thread that then changes the mark releases the lock."""
    mark, awake, asleep = own + ThreadState.SLEEP, v.constant(_AWAKE), v.constant(_ASLEEP)
    with v.when(v.compare_and_swap(mark, awake, asleep)):
        must_wait = v.variable(1)
        with v.when(v.load_acquire(state + PoolState.RUNNING).differs(0)):  # a list began, and may have missed the mark
            must_wait.set(v.constant(0).where(v.compare_and_swap(mark, asleep, awake), 1))
        with v.when(must_wait.get().differs(0)):
            v.call(v.load(state + PoolState.ACQUIRE), v.load(own + ThreadState.LOCK), 1)


if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield

# Python's C locks are on every platform, and need no GIL.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


class ThreadPool:
    """The thread that calls `run`, and `threads - 1` workers, which stay in compiled code and never take the GIL."""

    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._replay = compiler.function(replay)
        self._stop = compiler.function(stop)
        self._state = memory.allocate(PoolState.FIRST_THREAD + threads * ThreadState.SIZE).view(np.int64)
        self._address = memory.address(self._state)
        self._state[PoolState.THREADS // 8] = threads
        functions = {PoolState.YIELD: _yield, PoolState.ACQUIRE: _acquire, PoolState.RELEASE: _release}
        for offset, function in functions.items():
            self._state[offset // 8] = ctypes.cast(function, ctypes.c_void_p).value or 0
        self._locks = [_new_lock() for _ in range(1, threads)]
        self._workers: list[threading.Thread] = []
        for thread, lock in enumerate(self._locks, 1):
            _acquire(lock, 1)
            self._state[(PoolState.FIRST_THREAD + thread * ThreadState.SIZE + ThreadState.LOCK) // 8] = lock
            self._workers.append(threading.Thread(target=self._work, args=(thread,), name="shoal-kernels", daemon=True))
            self._workers[-1].start()
        self._one = array("q", [1])
        self._pinning = Pinning(self._workers)
        avoid_efficiency_cores()  # a stage runs on the thread that opened it

    def run(self, calls: int) -> None:
        """Replay the list of calls at an address. ctypes drops the GIL until it ends."""
        self._pinning.review()
        self._replay(self._address, 0, calls)

    def run_kernels(self, calls: Sequence[KernelTasks]) -> None:
        """Run calls that no `Program` has recorded. This makes the pool a `KernelRunner`."""
        table, one = array("q"), self._one.buffer_info()[0]
        for call in calls:
            table.extend(KernelCall(call.kernel, call.arguments, one, call.tasks, call.grain))
        table.extend(KernelCall(0, 0, 0, 0, 0))
        self.run(table.buffer_info()[0])

    def close(self) -> None:
        self._stop(self._address)
        while self._workers:
            self._workers.pop().join()
        while self._locks:
            _release(lock := self._locks.pop())
            _free_lock(lock)

    def _work(self, thread: int) -> None:
        avoid_efficiency_cores()
        self._replay(self._address, thread, 0)


class Pinning:
    """Pins a pool's workers to cores while the pool has those cores to itself. Only Linux allows it.

    A pinned thread can't move away from other work, so the other work on its cores is measured, whatever process does
    it. Only a pool with one thread for each performance core is pinned; with fewer, the OS chooses better. The calling
    thread isn't pinned, since new threads would inherit its mask, but the first core is left free for it.
    """

    def __init__(self, workers: Sequence[threading.Thread]) -> None:
        self._workers = workers
        self._reviewed_at = time.monotonic()
        self._others_seconds: float | None = None  # the CPU time of all other work, up to the last review
        self._is_pinned = False

    def review(self) -> None:
        """Pin or unpin the workers if it is time to. The pool's calling thread calls this before each run."""
        elapsed = time.monotonic() - self._reviewed_at
        if sys.platform != "linux" or elapsed < _REVIEW_SECONDS or not self._workers:
            return
        self._reviewed_at += elapsed
        with suppress(OSError):  # a sandbox may forbid any of this
            cores, mask = linux.performance_cores(), os.sched_getaffinity(0)
            clocks = [time.pthread_getcpuclockid(worker.ident or 0) for worker in self._workers if worker.is_alive()]
            own = time.thread_time() + sum(map(time.clock_gettime, clocks))
            before, self._others_seconds = self._others_seconds, linux.busy_seconds(mask) - own
            # A difference far below 0 means that the system's counters are missing, or the calling thread has changed.
            is_alone = before is not None and abs(self._others_seconds - before) < _OTHERS_LIMIT * elapsed
            pins = is_alone and len(cores) == len(self._workers) + 1 and elapsed < 10 * _REVIEW_SECONDS
            if pins or self._is_pinned:
                self._is_pinned = pins
                for index, worker in enumerate(self._workers, 1):
                    os.sched_setaffinity(worker.native_id or 0, cores[index] if pins else mask)
