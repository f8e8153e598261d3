"""The all-gather among the ranks of a tensor group."""

import ctypes
import os
import time
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal._errors import ShoalError
from shoal.backends.contract import GatherAttempt
from shoal.cluster.data.channel import Connection, LinkError, frame_of, wait, yield_core
from shoal.jit.code import I8, I64, Value
from shoal.jit.compiler import Compiler
from shoal.jit.simd import Simd
from shoal.jit.target import host_targets

T = TypeVar("T")

# A frame's first byte says what follows.
_PART = b"p"  # a rank's part of a gather
_END = b"e"  # the end of a rank's step, with its error if it had one

_HEADER_BYTES = 8 + len(_PART)  # the frame's length and that first byte
_SPIN_SECONDS = 0.002  # a gather polls for this long before it sleeps, since waking takes longer than a gather
_IDLE_ROUNDS = 2000  # the compiled gather gives up after this many polls with no progress: a few milliseconds


class Mesh:
    """A `Collective` that keeps its ranks in step, even if one fails between two gathers.

    Each rank sends an end frame after every step. A gather that receives one fails, and `end_step` discards parts
    until it has every rank's end frame.
    """

    def __init__(self, rank: int, peers: Mapping[int, Connection]) -> None:
        self._rank, self._peers = rank, peers
        self._ended: dict[int, str] = {}  # the ranks that have ended this step, with their errors
        self._compiled = _CompiledGather(rank, peers)
        self.attempt = self._compiled.attempt

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        sent = self._compiled.take_over(parts)
        if not self._ended:
            self._exchange(frame_of(_PART, parts[self._rank]), parts, sent)
        for rank, error in self._ended.items():
            raise ShoalError(error or f"rank {rank} ended its step early")
        self._compiled.allow()

    def end_step(self, error: str = "") -> None:
        """Every rank calls this after each step, and it returns once all have."""
        self._exchange(frame_of(_END, error.encode(errors="replace")), None, {})
        self._ended.clear()
        self._compiled.allow()

    def _exchange(self, frame: memoryview, parts: Sequence[memoryview] | None, sent: Mapping[int, int]) -> None:
        """Send `frame` to every peer, less the bytes already `sent`, and receive each peer's part or end frame.

        With no `parts`, only an end frame counts. Writes and reads alternate, since two ranks that both only wrote
        would deadlock.
        """
        peers, rank, sleep_at = self._peers, self._rank, 0.0
        unsent = {each: frame[sent.get(each, 0) :] for each in peers}
        awaited = [each for each in peers if each not in self._ended]
        try:
            while True:
                for rank in tuple(unsent):
                    if rest := peers[rank].write(unsent.pop(rank)):
                        unsent[rank] = rest
                for rank in tuple(awaited):
                    if self._receive(rank, parts):
                        awaited.remove(rank)
                if not (unsent or awaited):
                    return
                sleep_at = sleep_at or time.perf_counter() + _SPIN_SECONDS
                if parts and time.perf_counter() < sleep_at:
                    yield_core()
                else:
                    wait([peers[each] for each in awaited], [peers[each] for each in unsent])
        except OSError as error:
            raise LinkError(rank, str(error)) from None

    def _receive(self, rank: int, parts: Sequence[memoryview] | None) -> bool:
        while (data := self._peers[rank].read()) is not None:
            if data[:1] == _END:
                self._ended[rank] = str(data[1:], "utf-8")
                return True
            if parts:
                parts[rank][:] = data[1:]
                return True
        return False


class _GatherState(NamedTuple, Generic[T]):
    is_allowed: T  # every connection `is_bare`, and no rank has ended the step
    has_given_up: T
    rank: T
    peers: T
    peer_count: T
    writev: T
    readv: T
    sched_yield: T


class _Peer(NamedTuple, Generic[T]):
    rank: T
    descriptor: T
    sent: T  # bytes of the frame
    received: T
    length: T  # this and `kind` are the buffer for the header that is being received
    kind: T


_IS_POSIX = os.name == "posix"  # a Windows socket is not a file descriptor, so there every gather runs in Python
_IS_ALLOWED, _HAS_GIVEN_UP = map(_GatherState._fields.index, ("is_allowed", "has_given_up"))
_SENT, _RECEIVED, _LENGTH = map(_Peer._fields.index, ("sent", "received", "length"))


class _CompiledGather:
    """The fast path of a gather without TLS. Python takes three times as long, once weights have flushed the caches.

    It gives up after a long wait, an error or an unexpected frame, and `Mesh` then continues from the same byte.
    """

    def __init__(self, rank: int, peers: Mapping[int, Connection]) -> None:
        self._connections = peers
        table = [_Peer(peer, connection.fileno(), 0, 0, 0, 0) for peer, connection in peers.items()]
        self._peers = np.array(table, np.int64)
        names = "writev", "readv", "sched_yield"
        functions = [ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value if _IS_POSIX else 0 for name in names]
        self._state = np.array(_GatherState(0, 0, rank, self._peers.ctypes.data, len(peers), *functions), np.int64)
        self.attempt = GatherAttempt(Compiler(host_targets()[0]).address(attempt_gather), self._state.ctypes.data)
        self.allow()

    def allow(self) -> None:
        """Enable the fast path if the connections permit it. Call this between gathers, once the ranks are in step."""
        self._state[_IS_ALLOWED] = _IS_POSIX and all(each.is_bare for each in self._connections.values())

    def take_over(self, parts: Sequence[memoryview]) -> dict[int, int]:
        """Put what a failed attempt has read back into the connections. Returns the bytes that it sent, by rank."""
        has_given_up = self._state[_HAS_GIVEN_UP]
        self._state[_IS_ALLOWED] = self._state[_HAS_GIVEN_UP] = 0
        if not has_given_up:
            return {}
        sent = {}
        for fields in self._peers:
            peer = _Peer(*fields.tolist())
            header = fields[_LENGTH:].tobytes()[: min(peer.received, _HEADER_BYTES)]
            self._connections[peer.rank].unread(header + parts[peer.rank][: peer.received - len(header)])
            sent[peer.rank] = peer.sent
        return sent


def attempt_gather(v: Simd, address: Value, parts: Value, is_done: Value) -> None:
    state = v.load_struct(address, _GatherState)
    peer_bytes = 8 * len(_Peer._fields)
    peers = state.peers, state.peers + state.peer_count * peer_bytes, peer_bytes
    with v.when(state.is_allowed.differs(0)):
        own, own_size = _part(v, parts, state.rank)
        header, vectors = v.scratch(16), v.scratch(32)
        v.store(header, own_size + len(_PART))
        v.store(header + 8, v.constant(_PART[0], I8))
        for at in v.range(*peers):
            v.store(at + 8 * _SENT, v.constant(0))
            v.store(at + 8 * _RECEIVED, v.constant(0))
        idle_rounds, has_failed, remaining = v.variable(0), v.variable(0), v.variable(0)

        def move(function: Value, peer: Value, field: int, header: Value, data: Value, size: Value) -> None:
            """Continue to write or read a frame with `function`. The peer's `field` counts the bytes that are done."""
            done = v.load(peer + 8 * field)
            with v.when(done < size + _HEADER_BYTES):
                in_header = done.at_most(_HEADER_BYTES)
                in_data = done - in_header
                for index, word in enumerate(
                    (header + in_header, _HEADER_BYTES - in_header, data + in_data, size - in_data)
                ):
                    v.store(vectors + 8 * index, word)
                count = v.call_for(I64, function, v.load_struct(peer, _Peer).descriptor, vectors, 2)
                # -1 usually means that the socket isn't ready. After a real error, the next read returns 0.
                has_failed.set(v.constant(1).where(count.equals(0), has_failed.get()))
                idle_rounds.set(v.constant(0).where(count > 0, idle_rounds.get()))
                v.store(peer + 8 * field, done := done + count.at_least(0))
                remaining.set(remaining.get() + size + _HEADER_BYTES - done)

        with v.loop() as break_if:
            remaining.set(v.constant(0))
            for at in v.range(*peers):
                move(state.writev, at, _SENT, header, own, own_size)
            for at in v.range(*peers):
                data, size = _part(v, parts, v.load(at))
                move(state.readv, at, _RECEIVED, at + 8 * _LENGTH, data, size)
                peer = v.load_struct(at, _Peer)
                is_unexpected = peer.length.differs(size + len(_PART)) | (peer.kind & 0xFF).differs(_PART[0])
                has_failed.set(v.constant(1).where((peer.received >= _HEADER_BYTES) & is_unexpected, has_failed.get()))
            break_if(remaining.get().equals(0) | has_failed.get().differs(0) | (idle_rounds.get() > _IDLE_ROUNDS))
            idle_rounds.set(idle_rounds.get() + 1)
            v.call(state.sched_yield)
        has_given_up = (remaining.get() | has_failed.get()).at_most(1)
        v.store(address + 8 * _HAS_GIVEN_UP, has_given_up)
        v.store(is_done, 1 - has_given_up)


def _part(v: Simd, parts: Value, rank: Value) -> tuple[Value, Value]:
    return v.load(parts + 16 * rank), v.load(parts + 16 * rank + 8)
