"""Runs a recorded list of kernel calls on several threads, without the GIL.

Tasks are numbered by one counter that never resets. Threads claim ranges of task numbers below `LIMIT`, and the one
that finishes a call's last task publishes the next call. There is no barrier, so a thread that is descheduled delays
only the tasks that it has claimed, and one that wakes late can't disturb a later step.
"""

from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")

_SPINS = 64  # before a waiting thread starts to yield its core
_IDLE_YIELDS = 4000  # before a worker sleeps: a millisecond or two, which is longer than Python takes between steps


class KernelCall(NamedTuple, Generic[T]):
    """kernel(arguments, first, last) does tasks [first, last). A kernel of 0 ends the list."""

    kernel: T
    arguments: T
    count_address: T  # points to a number that changes with each step, such as its rows
    tasks_per_count: T  # the call has that number x this many tasks
    grain: T  # the fewest tasks that are worth claiming


class PoolState(IntEnum):
    """Offsets in the memory that the threads share."""

    NEXT = 0  # the first unclaimed task
    LIMIT = 8  # one past the current call's last task
    DONE = 16  # tasks finished
    BASE = 24  # the current call's first task
    CALL = 32  # the address of the current `KernelCall`
    GRAIN = 40
    RUNNING = 48  # 1 until the list ends
    THREADS = 128
    YIELD = 136  # the address of sched_yield or its equivalent


def replay(v: Simd, state: Value, calls: Value) -> None:
    """Run the list at `calls` to its end. With `calls` 0, be a worker for any list until none has run for a while."""
    is_caller, threads = calls.differs(0), v.load(state + PoolState.THREADS)
    to_publish, waited = v.variable(calls), v.variable(0)
    with v.when(is_caller):
        v.store_release(state + PoolState.RUNNING, 1)
    with v.loop() as break_if:
        with v.when(to_publish.get().differs(0)):
            _publish(v, state, to_publish.get(), threads)
            to_publish.set(v.constant(0))
        next_task, limit = v.load_acquire(state + PoolState.NEXT), v.load_acquire(state + PoolState.LIMIT)
        with v.when(next_task < limit):
            waited.set(v.constant(0))
            # Guided scheduling: long ranges first, for the prefetcher; short ones last, so that threads end together.
            share = (limit - next_task) // (2 * threads)
            claimed = share.at_least(v.load_acquire(state + PoolState.GRAIN)).at_most(limit - next_task)
            with v.when(v.compare_and_swap(state + PoolState.NEXT, next_task, next_task + claimed)):
                address, first = v.load(state + PoolState.CALL), next_task - v.load(state + PoolState.BASE)
                call = v.load_struct(address, KernelCall)
                v.call(call.kernel, call.arguments, first, first + claimed)
                with v.when((v.fetch_add(state + PoolState.DONE, claimed) + claimed).equals(limit)):
                    to_publish.set(address + 8 * len(KernelCall._fields))
        with v.when(next_task >= limit):
            idle = v.load_acquire(state + PoolState.RUNNING).equals(0)
            break_if(idle & (is_caller | (waited.get() > _SPINS + _IDLE_YIELDS)))
            waited.set(waited.get() + 1)
            v.pause()
            with v.when(waited.get() > _SPINS):
                v.call(v.load(state + PoolState.YIELD))


def _publish(v: Simd, state: Value, first_call: Value, threads: Value) -> None:
    """Publish the next call that is worth splitting among threads. Smaller calls before it run on this thread."""
    address = v.variable(first_call)
    with v.loop() as break_if:
        call = v.load_struct(address.get(), KernelCall)
        with v.when(call.kernel.equals(0)):
            v.store_release(state + PoolState.RUNNING, 0)
        break_if(call.kernel.equals(0))
        tasks = v.load(call.count_address) * call.tasks_per_count
        is_split = (tasks > call.grain) & (threads > 1)
        with v.when(is_split):
            base = v.load_acquire(state + PoolState.LIMIT)
            v.store(state + PoolState.CALL, address.get())
            v.store(state + PoolState.BASE, base)
            v.store_release(state + PoolState.GRAIN, call.grain)
            v.store_release(state + PoolState.LIMIT, base + tasks)
        break_if(is_split)
        v.call(call.kernel, call.arguments, 0, tasks)
        address.set(address.get() + 8 * len(KernelCall._fields))
