"""A gather's usual course, in compiled code. Weights have flushed the caches, so Python takes three times as long.

It sends and expects the frames of `Mesh`, on sockets without TLS. At a long wait, an error or any other frame it gives
up, and `Mesh` goes on from the same byte.
"""

import ctypes
import os
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal.backends.collective import GatherAttempt
from shoal.backends.jit.code import I8, I64, Value
from shoal.backends.jit.compiler import Compiler
from shoal.backends.jit.simd import Simd
from shoal.backends.jit.target import host_targets
from shoal.cluster.data.channel.connection import Connection

T = TypeVar("T")

PART = b"p"  # the first byte of a part's frame

_HEADER = 8 + len(PART)  # with the frame's length
_IDLE_ROUNDS = 2000  # a few milliseconds


class _State(NamedTuple, Generic[T]):
    is_allowed: T  # no connection has read ahead, and no rank has left the step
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
    length: T  # this and `kind` are the header that has come
    kind: T


_IS_POSIX = os.name == "posix"  # a Windows socket is no descriptor, so there every gather goes through Python
_IS_ALLOWED, _HAS_GIVEN_UP = map(_State._fields.index, ("is_allowed", "has_given_up"))
_SENT, _RECEIVED, _LENGTH, _KIND = map(_Peer._fields.index, ("sent", "received", "length", "kind"))


class CompiledGather:
    def __init__(self, rank: int, peers: Mapping[int, Connection]) -> None:
        self._connections = peers
        table = [_Peer(peer, connection.fileno(), 0, 0, 0, 0) for peer, connection in peers.items()]
        self._peers = np.array(table, np.int64)
        names = "writev", "readv", "sched_yield"
        functions = [ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value if _IS_POSIX else 0 for name in names]
        self._state = np.array(_State(0, 0, rank, self._peers.ctypes.data, len(peers), *functions), np.int64)
        self.attempt = GatherAttempt(Compiler(host_targets()[0]).address(attempt_gather), self._state.ctypes.data)
        self.allow()

    def allow(self) -> None:
        """Call this between gathers, once the ranks are in step."""
        self._state[_IS_ALLOWED] = _IS_POSIX and all(each.is_bare for each in self._connections.values())

    def take_over(self, parts: Sequence[memoryview]) -> dict[int, int]:
        """Give the connections what an attempt has read, and return the bytes that it sent to each rank."""
        has_given_up, sent = self._state[_HAS_GIVEN_UP], {}
        self._state[_IS_ALLOWED] = self._state[_HAS_GIVEN_UP] = 0
        for fields in self._peers if has_given_up else ():
            peer = _Peer(*fields.tolist())
            header = fields[_LENGTH:].tobytes()[: min(peer.received, _HEADER)]
            self._connections[peer.rank].unread(header + parts[peer.rank][: peer.received - len(header)])
            sent[peer.rank] = peer.sent
        return sent


def attempt_gather(v: Simd, address: Value, parts: Value, is_done: Value) -> None:
    state = v.load_struct(address, _State)
    peer_bytes = 8 * len(_Peer._fields)
    peers = state.peers, state.peers + state.peer_count * peer_bytes, peer_bytes
    with v.when(state.is_allowed.differs(0)):
        own, own_size = _part(v, parts, state.rank)
        header, vectors = v.scratch(16), v.scratch(32)
        v.store(header, own_size + len(PART))
        v.store(header + 8, v.constant(PART[0], I8))
        for at in v.range(*peers):
            v.store(at + 8 * _SENT, v.constant(0))
            v.store(at + 8 * _RECEIVED, v.constant(0))
        idle_rounds, is_lost, left = v.variable(0), v.variable(0), v.variable(0)

        def move(function: Value, peer: Value, field: int, header: Value, data: Value, size: Value) -> None:
            """Go on with a frame, of which the peer's `field` counts the bytes that are done."""
            done = v.load(peer + 8 * field)
            with v.when(done < size + _HEADER):
                in_header = done.at_most(_HEADER)
                in_data = done - in_header
                for index, word in enumerate((header + in_header, _HEADER - in_header, data + in_data, size - in_data)):
                    v.store(vectors + 8 * index, word)
                count = v.call_for(I64, function, v.load_struct(peer, _Peer).descriptor, vectors, 2)
                # -1 is mostly a socket that isn't ready. After a real error, a read gives 0.
                is_lost.set(v.constant(1).where(count.equals(0), is_lost.get()))
                idle_rounds.set(v.constant(0).where(count > 0, idle_rounds.get()))
                v.store(peer + 8 * field, done := done + count.at_least(0))
                left.set(left.get() + size + _HEADER - done)

        with v.loop() as break_if:
            left.set(v.constant(0))
            for at in v.range(*peers):
                move(state.writev, at, _SENT, header, own, own_size)
            for at in v.range(*peers):
                data, size = _part(v, parts, v.load(at))
                move(state.readv, at, _RECEIVED, at + 8 * _LENGTH, data, size)
                peer = v.load_struct(at, _Peer)
                is_other = peer.length.differs(size + len(PART)) | (peer.kind & 0xFF).differs(PART[0])
                is_lost.set(v.constant(1).where((peer.received >= _HEADER) & is_other, is_lost.get()))
            break_if(left.get().equals(0) | is_lost.get().differs(0) | (idle_rounds.get() > _IDLE_ROUNDS))
            idle_rounds.set(idle_rounds.get() + 1)
            v.call(state.sched_yield)
        has_given_up = (left.get() | is_lost.get()).at_most(1)
        v.store(address + 8 * _HAS_GIVEN_UP, has_given_up)
        v.store(is_done, 1 - has_given_up)


def _part(v: Simd, parts: Value, rank: Value) -> tuple[Value, Value]:
    return v.load(parts + 16 * rank), v.load(parts + 16 * rank + 8)
