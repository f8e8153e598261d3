"""Runs a recorded list of kernel calls on several threads, without the GIL.

Every task ever run has a ticket, numbered upwards. Threads claim tickets below `limit`, and whoever finishes a call's
last task opens the next call. Nobody waits for a thread to arrive, so one that loses its core holds up only the tasks
that it has claimed, and one that wakes late can't disturb a later step.
"""

from enum import IntEnum
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")

_SPINS = 64  # before a waiting thread starts to yield its core
_LINGER = 4000  # yields, a millisecond or two: longer than Python takes between steps


class Call(NamedTuple, Generic[T]):
    """kernel(arguments, first, last) does tasks [first, last). A kernel of 0 ends the list."""

    kernel: T
    arguments: T
    variable: T  # the address of a number that changes with each step
    factor: T  # there are that number x factor tasks
    grain: T  # the fewest that are worth claiming


class Board(IntEnum):
    """Offsets in the memory that the threads share."""

    NEXT = 0  # the first unclaimed ticket
    LIMIT = 8  # the first ticket after the open call's
    DONE = 16
    BASE = 24  # the open call's first ticket
    CALL = 32
    GRAIN = 40
    RUNNING = 48
    THREADS = 128
    YIELD = 136  # the operating system's function


def replay(v: Simd, board: Value, calls: Value) -> None:
    """Run the list at `calls` to its end. With `calls` 0, help with any list until none has run for a while."""
    leads, threads = calls.differs(0), v.load(board + Board.THREADS)
    opening, waited = v.variable(calls), v.variable(0)
    with v.when(leads):
        v.release(board + Board.RUNNING, 1)
    with v.loop() as leave_if:
        with v.when(opening.get().differs(0)):
            _open(v, board, opening.get(), threads)
            opening.set(v.constant(0))
        ticket, limit = v.acquire(board + Board.NEXT), v.acquire(board + Board.LIMIT)
        with v.when(ticket < limit):
            waited.set(v.constant(0))
            # Long runs first, for the prefetcher; short ones last, so that the threads end together.
            share = ((limit - ticket) // (2 * threads)).at_least(v.acquire(board + Board.GRAIN)).at_most(limit - ticket)
            with v.when(v.compare_and_swap(board + Board.NEXT, ticket, ticket + share)):
                address, first = v.load(board + Board.CALL), ticket - v.load(board + Board.BASE)
                call = v.record(address, Call)
                v.call(call.kernel, call.arguments, first, first + share)
                with v.when((v.fetch_add(board + Board.DONE, share) + share).equals(limit)):
                    opening.set(address + 8 * len(Call._fields))
        with v.when(ticket >= limit):
            idle = v.acquire(board + Board.RUNNING).equals(0)
            leave_if(idle & (leads | (waited.get() > _SPINS + _LINGER)))
            waited.set(waited.get() + 1)
            v.pause()
            with v.when(waited.get() > _SPINS):
                v.call(v.load(board + Board.YIELD))


def _open(v: Simd, board: Value, first_call: Value, threads: Value) -> None:
    """Offer the next call that is worth sharing, after running any smaller ones before it."""
    address = v.variable(first_call)
    with v.loop() as leave_if:
        call = v.record(address.get(), Call)
        with v.when(call.kernel.equals(0)):
            v.release(board + Board.RUNNING, 0)
        leave_if(call.kernel.equals(0))
        tasks = v.load(call.variable) * call.factor
        shared = (tasks > call.grain) & (threads > 1)
        with v.when(shared):
            base = v.acquire(board + Board.LIMIT)
            v.store(board + Board.CALL, address.get())
            v.store(board + Board.BASE, base)
            v.release(board + Board.GRAIN, call.grain)
            v.release(board + Board.LIMIT, base + tasks)
        leave_if(shared)
        v.call(call.kernel, call.arguments, 0, tasks)
        address.set(address.get() + 8 * len(Call._fields))
