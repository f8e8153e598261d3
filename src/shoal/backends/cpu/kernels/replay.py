"""Runs a recorded list of kernel calls on several threads, without the GIL.

Each thread gets a run of a call's tasks and works through it from the front, so what it prefetches is its own. With
its run done, it steals from the ends of the others. The thread that finishes a call's last task publishes the next
call. There is no barrier, so a thread that is descheduled delays only the tasks that it has claimed.

A run is one word, and a claim is one compare-and-swap of it. A run that isn't empty can only be the current call's,
so a thread reads the call after its claim, and one that wakes late can't disturb a later step.
"""

from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.jit.code import Value, Variable
from shoal.backends.jit.simd import Simd

T = TypeVar("T")

_SPINS = 64  # before a waiting thread starts to yield its core
_IDLE_YIELDS = 4000  # before a worker sleeps: a millisecond or two, which is longer than Python takes between steps
_CLAIM_SHARE = 4  # a claim takes this part of what is left of a run, so the last are short and threads end together
_LINE = 128  # Apple's cache line, and the pair of lines that Intel fetches together
_BEGUN = 1 << 31  # set in a run once its owner has claimed some of it
_AWAKE, _ASLEEP, _CLOSED = 0, 1, 2


class KernelCall(NamedTuple, Generic[T]):
    """kernel(arguments, first, last) does tasks [first, last). A kernel of 0 ends the list."""

    kernel: T
    arguments: T
    count_address: T  # points to a number that changes with each step, such as its rows
    tasks_per_count: T  # the call has that number x this many tasks
    grain: T  # the fewest tasks that are worth claiming


class PoolState(IntEnum):
    """Offsets in the memory that the threads share. Fields that change at different times have their own lines."""

    THREADS = 0
    YIELD = 8  # the address of sched_yield or its equivalent
    ACQUIRE = 16  # of PyThread_acquire_lock
    RELEASE = 24  # of PyThread_release_lock
    CALL = _LINE  # the address of the current `KernelCall`
    GRAIN = _LINE + 8
    PUBLISHED = _LINE + 16  # calls so far
    RUNNING = _LINE + 24  # 1 until the list ends
    UNFINISHED = 2 * _LINE  # tasks of the current call
    FIRST_THREAD = 3 * _LINE


class ThreadState(IntEnum):
    """Offsets in each thread's part of that memory. Thread 0 is the caller."""

    RUN = 0  # its first unclaimed task, plus `_BEGUN`, plus the run's end << 32
    SLEEP = _LINE
    LOCK = _LINE + 8  # held, except to wake the thread
    SIZE = 2 * _LINE


def replay(v: Simd, state: Value, thread: Value, calls: Value) -> None:
    """As thread 0, run the list at `calls` to its end. As another, with `calls` 0, work on every list until `stop`."""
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
        done, is_searching = finished.get(), searched.get() < threads
        with v.when(done > 0):
            finished.set(v.constant(0))
            with v.when(v.fetch_add(state + PoolState.UNFINISHED, 0 - done).equals(done)):
                to_publish.set(v.load(state + PoolState.CALL) + 8 * len(KernelCall._fields))
        with v.when(done.equals(0) & is_searching):
            other = _thread_state(state, (thread + searched.get()) % threads)
            with v.when(_work_on(v, state, other, finished, is_theft=True)):
                searched.set(searched.get() + 1)
        with v.when(done.equals(0) & (searched.get() >= threads)):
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


def _work_on(v: Simd, state: Value, owner: Value, finished: Variable, *, is_theft: bool) -> Value:
    """Try to claim some of a thread's run, and do those tasks. Gives whether the run was empty."""
    run = v.load_acquire(owner + ThreadState.RUN)
    start, end = run & _BEGUN - 1, run >> 32
    with v.when(start < end):
        count = ((end - start) // _CLAIM_SHARE).at_least(v.load_acquire(state + PoolState.GRAIN)).at_most(end - start)
        first, rest = start, run + count | _BEGUN
        if is_theft:  # an owner that has not begun may have no core, and then the prefetcher is best served in order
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
    """Whoever else changes the mark of sleep releases the lock, once."""
    mark, awake, asleep = own + ThreadState.SLEEP, v.constant(_AWAKE), v.constant(_ASLEEP)
    with v.when(v.compare_and_swap(mark, awake, asleep)):
        must_wait = v.variable(1)
        with v.when(v.load_acquire(state + PoolState.RUNNING).differs(0)):  # a list began, and may have missed the mark
            must_wait.set(v.constant(0).where(v.compare_and_swap(mark, asleep, awake), 1))
        with v.when(must_wait.get().differs(0)):
            v.call(v.load(state + PoolState.ACQUIRE), v.load(own + ThreadState.LOCK), 1)
