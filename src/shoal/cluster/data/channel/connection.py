"""Frames of bytes over one TCP connection, with or without TLS."""

import os
import select
import socket
import ssl
import struct
import sys
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress

from shoal._errors import ClusterError

SILENCE_SECONDS = 7  # a machine that doesn't reply for this long counts as unreachable

Buffer = bytes | bytearray | memoryview

_LENGTH = struct.Struct("<Q")
_FIRST_BUFFER_BYTES = 1 << 16
_WOULD_BLOCK = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
_TCP_ESTABLISHED = 1
_MAX_RETRANSMISSIONS = 5  # they back off from 0.2 s, so these take about `SILENCE_SECONDS`
# macOS has the second name for the first, and older versions of Windows have none of them.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPALIVE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": SILENCE_SECONDS - 1}


class LinkError(ClusterError):
    """A connection of a chain has failed. `peer` is the position of the stage at its other end."""

    def __init__(self, peer: int, reason: str) -> None:
        super().__init__(peer, reason)
        self.peer, self.reason = peer, reason

    def __str__(self) -> str:
        return self.reason


def frame_of(*parts: Buffer) -> memoryview:
    """The parts, which must be flat bytes, as one frame for `Connection.write`."""
    return memoryview(b"".join((_LENGTH.pack(sum(map(len, parts))), *parts)))


class Connection:
    """Only one thread at a time may read or write, as TLS demands. Any may call `abort` and `is_broken`.

    Every failure is an `OSError`. The socket closes when the last reference goes, so never under a waiting thread.
    """

    def __init__(self, connected: socket.socket) -> None:
        weakref.finalize(self, connected.close)
        self.max_frame_bytes: int | None = None
        self._socket = connected
        self._buffer, self._start, self._end = memoryview(bytearray(_FIRST_BUFFER_BYTES)), 0, 0
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The peer's kernel answers these probes, however long its stage computes.
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name in _KEEP_ALIVE.keys() & vars(socket).keys():
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEP_ALIVE[name])

    def fileno(self) -> int:
        return self._socket.fileno()

    def start_tls(self, timeout: float) -> None:
        if isinstance(self._socket, ssl.SSLSocket):
            self._socket.settimeout(timeout)
            self._socket.do_handshake()
            self._socket.setblocking(False)

    def send(self, data: Buffer, timeout: float | None = None) -> None:
        self.write_all(frame_of(data), timeout)

    def receive(self, timeout: float | None = None, *, spin: float = 0) -> memoryview:
        """The next frame's bytes, which the next read may overwrite. It sleeps only after `spin` seconds."""
        deadline, sleep_at = _deadline(timeout), time.monotonic() + spin
        while (data := self.read()) is None:
            if time.monotonic() < sleep_at:
                yield_core()
            else:
                wait([self], [], deadline)
        return data

    def write(self, frame: memoryview) -> memoryview:
        """Write what fits without waiting, and return the rest."""
        try:
            while frame:
                frame = frame[self._socket.send(frame) :]
        except _WOULD_BLOCK:
            pass
        except OSError:
            self.abort()
            raise
        return frame

    def write_all(self, frame: memoryview, timeout: float | None = None) -> None:
        deadline = _deadline(timeout)
        while frame := self.write(frame):
            wait([], [self], deadline)

    def read(self) -> memoryview | None:
        """As `receive`, but None unless the whole frame has come."""
        while True:
            start, held, needed = self._start, self._end - self._start, _LENGTH.size
            if held >= needed:
                needed += _LENGTH.unpack_from(self._buffer, start)[0]
                if self.max_frame_bytes and needed > self.max_frame_bytes:
                    raise ConnectionError("the peer doesn't speak Shoal's protocol")
                if held >= needed:
                    self._start, self._end = (start + needed, self._end) if held > needed else (0, 0)
                    return self._buffer[start + _LENGTH.size : start + needed]
            if start + needed > len(self._buffer):
                buffer = self._buffer if needed <= len(self._buffer) else memoryview(bytearray(needed))
                buffer[:held] = self._buffer[start : self._end]
                self._buffer, self._start, self._end = buffer, 0, held
            try:
                count = self._socket.recv_into(self._buffer[self._end :])
            except _WOULD_BLOCK:
                return None
            except OSError:
                self.abort()  # an error of TLS leaves TCP connected, and `is_broken` would miss it
                raise
            if not count:
                raise ConnectionError("the peer closed the connection")
            self._end += count

    @property
    def is_bare(self) -> bool:
        """Whether its descriptor may be used directly: it has no TLS, and has not read ahead."""
        return self._start == self._end and not isinstance(self._socket, ssl.SSLSocket)

    def unread(self, data: bytes) -> None:
        """Take back bytes that were read from the descriptor while it `is_bare`."""
        if len(data) > len(self._buffer):
            self._buffer = memoryview(bytearray(len(data)))
        self._buffer[: len(data)], self._start, self._end = data, 0, len(data)

    def is_broken(self) -> bool:
        """Whether it has ended, or the peer's machine has stopped acknowledging. A peer that is slow to read is fine.

        TCP_USER_TIMEOUT can't tell those two apart, and keep-alives stop while data is unacknowledged. Other systems
        than Linux tell only of a connection that has ended.
        """
        if sys.platform != "linux":
            try:
                return not socket.socket.recv(self._socket, 1, socket.MSG_PEEK)  # under any TLS, and taking nothing
            except OSError as error:
                return not isinstance(error, BlockingIOError)
        state, _, retransmissions, probes = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return state != _TCP_ESTABLISHED or retransmissions >= _MAX_RETRANSMISSIONS or probes >= SILENCE_SECONDS

    def abort(self) -> None:
        """Make reads and writes fail at both ends, also those that are waiting."""
        with suppress(OSError):
            # Not `SSLSocket.shutdown`, after which another thread's write would go out in the clear.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


def wait(readers: Iterable[Connection], writers: Iterable[Connection], deadline: float | None = None) -> None:
    """Sleep until one can make progress. Each reader's last `read` must have given None."""
    seconds = None if deadline is None else max(0, deadline - time.monotonic())
    if sys.platform == "win32":
        is_ready = any(select.select(list(readers), list(writers), [], seconds))
    else:  # where `select` takes no descriptor above 1,023
        events, poll = dict.fromkeys(readers, select.POLLIN), select.poll()
        for writer in writers:
            events[writer] = events.get(writer, 0) | select.POLLOUT
        for connection, mask in events.items():
            poll.register(connection, mask)
        is_ready = bool(poll.poll(seconds and seconds * 1000))
    if not is_ready:
        raise TimeoutError("timed out")


def yield_core() -> None:
    if sys.platform == "win32":
        time.sleep(0)
    else:
        os.sched_yield()


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout
