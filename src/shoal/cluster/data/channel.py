"""Authenticated TCP connections between a cluster's machines, which carry each step's data without Ray.

A connection carries frames: a length, and then that many bytes. It starts with a handshake, in which both ends prove
that they know the cluster's key without sending it:

    listener -> a random challenge
    dialler  -> a random challenge, a proof, and the connection's name
    listener -> a proof

A proof is an HMAC of the sender's role, both challenges and the name, so it can't be replayed on another connection.
"""

import hmac
import os
import secrets
import select
import socket
import ssl
import struct
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from shoal._errors import ClusterError

Address = tuple[str, int]
_Bytes = bytes | bytearray | memoryview

SILENCE_SECONDS = 7  # a machine that doesn't reply for this long counts as unreachable

_FRAME_LENGTH = struct.Struct("<Q")
_FIRST_BUFFER_BYTES = 1 << 16
_WOULD_BLOCK = BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError
_TCP_ESTABLISHED = 1
_TCP_RXT_CONNDROPTIME = 0x80  # on macOS
_MAX_RETRANSMISSIONS = 5  # they back off from 0.2 s, so these take about `SILENCE_SECONDS`
# macOS calls TCP_KEEPIDLE TCP_KEEPALIVE, and older versions of Windows have none of these options.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 1, "TCP_KEEPALIVE": 1, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": SILENCE_SECONDS - 1}

_CHALLENGE_BYTES = _PROOF_BYTES = 32
_MAX_HANDSHAKE_FRAME_BYTES = 1024
_HANDSHAKE_SECONDS = 5.0

MAX_HANDSHAKES = 64  # in progress at once; one more aborts the oldest, so that idle connections can't block others
_ACCEPT_SECONDS = 30  # how long `accept` waits for a connection, and a connection for `accept`
_RETRY_SECONDS = 0.1


class LinkError(ClusterError):
    """A connection of a chain has failed. `peer` is the position of the stage at its other end."""

    def __init__(self, peer: int, reason: str) -> None:
        super().__init__(reason)
        self.peer = peer

    def __reduce__(self) -> tuple[type["LinkError"], tuple[int, str]]:
        """Ray pickles a node's errors to send them to the head."""
        return LinkError, (self.peer, str(self))


def frame_of(*parts: _Bytes) -> memoryview:
    """The parts, which must be flat bytes, as one frame for `Connection.write`."""
    return memoryview(b"".join((_FRAME_LENGTH.pack(sum(map(len, parts))), *parts)))


class Connection:
    """Sends and receives frames on one socket, with or without TLS. Every failure is an `OSError`.

    TLS requires that only one thread at a time reads or writes. Any thread may call `abort` and `is_broken`. The socket
    is closed by garbage collection, so never while a thread is waiting on it.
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
        if sys.platform == "darwin":  # `is_broken` can't count retransmissions there, so the kernel ends the connection
            connected.setsockopt(socket.IPPROTO_TCP, _TCP_RXT_CONNDROPTIME, SILENCE_SECONDS)

    def fileno(self) -> int:
        return self._socket.fileno()

    def start_tls(self, timeout: float) -> None:
        if isinstance(self._socket, ssl.SSLSocket):
            self._socket.settimeout(timeout)
            self._socket.do_handshake()
            self._socket.setblocking(False)

    def send(self, data: _Bytes, timeout: float | None = None) -> None:
        self.write_all(frame_of(data), timeout)

    def receive(self, timeout: float | None = None, *, spin: float = 0) -> memoryview:
        """Wait for the next frame, busily for the first `spin` seconds. The next read may overwrite the result."""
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
        """Like `receive`, but returns None at once unless the whole frame has arrived."""
        while True:
            start, held, needed = self._start, self._end - self._start, _FRAME_LENGTH.size
            if held >= needed:
                needed += _FRAME_LENGTH.unpack_from(self._buffer, start)[0]
                if self.max_frame_bytes and needed > self.max_frame_bytes:
                    raise ConnectionError("the peer doesn't speak Shoal's protocol")
                if held >= needed:
                    self._start, self._end = (start + needed, self._end) if held > needed else (0, 0)
                    return self._buffer[start + _FRAME_LENGTH.size : start + needed]
            if start + needed > len(self._buffer):
                buffer = self._buffer if needed <= len(self._buffer) else memoryview(bytearray(needed))
                buffer[:held] = self._buffer[start : self._end]
                self._buffer, self._start, self._end = buffer, 0, held
            try:
                count = self._socket.recv_into(self._buffer[self._end :])
            except _WOULD_BLOCK:
                return None
            except OSError:
                self.abort()  # a TLS error leaves TCP connected, and `is_broken` would miss it
                raise
            if not count:
                raise ConnectionError("the peer closed the connection")
            self._end += count

    @property
    def is_bare(self) -> bool:
        """Whether its file descriptor may be used directly, which needs no TLS and an empty read buffer."""
        return self._start == self._end and not isinstance(self._socket, ssl.SSLSocket)

    def unread(self, data: bytes) -> None:
        """Put bytes that the caller read directly from the file descriptor into the read buffer."""
        if len(data) > len(self._buffer):
            self._buffer = memoryview(bytearray(len(data)))
        self._buffer[: len(data)], self._start, self._end = data, 0, len(data)

    def is_broken(self) -> bool:
        """Whether the connection has ended, or on Linux, whether the peer's machine has stopped acknowledging.

        A peer that is only slow to read doesn't count. TCP_USER_TIMEOUT can't make that distinction, and keep-alives
        stop while data is unacknowledged, so this reads the kernel's count of retransmissions.
        """
        if sys.platform != "linux":
            try:
                return not socket.socket.recv(self._socket, 1, socket.MSG_PEEK)  # peeks below TLS
            except OSError as error:
                return not isinstance(error, BlockingIOError)
        state, _, retransmissions, probes = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
        return state != _TCP_ESTABLISHED or retransmissions >= _MAX_RETRANSMISSIONS or probes >= SILENCE_SECONDS

    def abort(self) -> None:
        """Make reads and writes fail at both ends, including those that are waiting."""
        with suppress(OSError):
            # Not `SSLSocket.shutdown`, after which another thread's write would go out in the clear.
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


def wait(readers: Iterable[Connection], writers: Iterable[Connection], deadline: float | None = None) -> None:
    """Sleep until one of the connections can make progress. Each reader's last `read` must have returned None."""
    seconds = None if deadline is None else max(0, deadline - time.monotonic())
    if sys.platform == "win32":
        is_ready = any(select.select(list(readers), list(writers), [], seconds))
    else:  # here `select` rejects file descriptors above 1,023
        events, poll = dict.fromkeys(readers, select.POLLIN), select.poll()
        for writer in writers:
            events[writer] = events.get(writer, 0) | select.POLLOUT
        for connection, mask in events.items():
            poll.register(connection, mask)
        is_ready = bool(poll.poll(None if seconds is None else seconds * 1000))
    if not is_ready:
        raise TimeoutError("timed out")


def yield_core() -> None:
    if sys.platform == "win32":
        time.sleep(0)
    else:
        os.sched_yield()


def _deadline(timeout: float | None) -> float | None:
    return None if timeout is None else time.monotonic() + timeout


class FrameSender:
    """Writes frames without blocking. What doesn't fit in the socket's buffer is handed to a helper thread.

    So a stage can start its next step while its successor is busy, and a ring of writers can't deadlock. The number of
    steps in flight bounds the backlog. A failed write is ignored, since `Connection.is_broken` and the reader see it.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._backlog: deque[memoryview] = deque()  # its first frame is being written
        self._lock = threading.Lock()

    def send(self, frame: memoryview) -> None:
        with self._lock, suppress(OSError):
            if self._backlog:
                self._backlog.append(frame)
            elif rest := self._connection.write(frame):
                self._backlog.append(rest)
                threading.Thread(target=self._drain, name="shoal-sender", daemon=True).start()

    def _drain(self) -> None:
        while True:
            with suppress(OSError):
                self._connection.write_all(self._backlog[0])
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


@dataclass(frozen=True)
class TlsFiles:
    certificate: Path
    key: Path
    authority: Path

    def context(self, protocol: ssl._SSLMethod) -> ssl.SSLContext:
        """Both sides require a certificate from the authority. A dialler also checks that it names the address."""
        context = ssl.SSLContext(protocol)
        context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
        context.load_cert_chain(self.certificate, self.key)
        context.load_verify_locations(self.authority)
        return context


@dataclass(frozen=True)
class Credentials:
    key: bytes = field(repr=False)
    tls: TlsFiles | None = None

    def dialled(self, connected: socket.socket, host: str) -> Connection:
        if self._client:
            connected = self._client.wrap_socket(connected, server_hostname=host, do_handshake_on_connect=False)
        return Connection(connected)

    def accepted(self, connected: socket.socket) -> Connection:
        if self._server:
            connected = self._server.wrap_socket(connected, server_side=True, do_handshake_on_connect=False)
        return Connection(connected)

    def greet(self, connection: Connection, name: str) -> None:
        """The dialler's side of the handshake."""
        connection.max_frame_bytes = _MAX_HANDSHAKE_FRAME_BYTES
        connection.start_tls(_HANDSHAKE_SECONDS)
        theirs, ours = bytes(connection.receive(_HANDSHAKE_SECONDS)), secrets.token_bytes(_CHALLENGE_BYTES)
        signed = theirs, ours, name.encode()
        connection.send(ours + self._proof(b"dialler", *signed) + name.encode(), _HANDSHAKE_SECONDS)
        self._check(bytes(connection.receive(_HANDSHAKE_SECONDS)), b"listener", *signed)
        connection.max_frame_bytes = None

    def answer(self, connection: Connection) -> str:
        """The listener's side of the handshake. Returns the connection's name."""
        connection.max_frame_bytes = _MAX_HANDSHAKE_FRAME_BYTES
        connection.start_tls(_HANDSHAKE_SECONDS)
        connection.send(ours := secrets.token_bytes(_CHALLENGE_BYTES), _HANDSHAKE_SECONDS)
        reply = bytes(connection.receive(_HANDSHAKE_SECONDS))
        theirs, rest = reply[:_CHALLENGE_BYTES], reply[_CHALLENGE_BYTES:]
        proof, name = rest[:_PROOF_BYTES], rest[_PROOF_BYTES:]
        self._check(proof, b"dialler", ours, theirs, name)
        connection.send(self._proof(b"listener", ours, theirs, name), _HANDSHAKE_SECONDS)
        connection.max_frame_bytes = None
        return name.decode()

    @cached_property
    def _client(self) -> ssl.SSLContext | None:
        return self.tls.context(ssl.PROTOCOL_TLS_CLIENT) if self.tls else None

    @cached_property
    def _server(self) -> ssl.SSLContext | None:
        return self.tls.context(ssl.PROTOCOL_TLS_SERVER) if self.tls else None

    def _proof(self, *parts: bytes) -> bytes:
        return hmac.digest(self.key, b",".join(part.hex().encode() for part in parts), "sha256")

    def _check(self, proof: bytes, *parts: bytes) -> None:
        if not hmac.compare_digest(proof, self._proof(*parts)):
            raise ConnectionError("the peer doesn't belong to this cluster")


def connect(address: Address, name: str, credentials: Credentials, timeout: float = SILENCE_SECONDS) -> Connection:
    """Dial an endpoint, without waiting for its `accept`. It retries, as a flooded listener may drop a handshake."""
    deadline = time.monotonic() + timeout
    while True:
        connection = credentials.dialled(socket.create_connection(address, timeout), address[0])
        try:
            credentials.greet(connection, name)
        except OSError:
            connection.abort()
            if time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)
        else:
            return connection


class ChannelEndpoint:
    """Listens for named connections on a free port of one address. Its methods are thread-safe, and raise `OSError`."""

    def __init__(self, host: str, credentials: Credentials) -> None:
        self._credentials = credentials
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address: Address = host, self._listener.getsockname()[1]
        self._handshaking: list[Connection] = []
        self._waiting: dict[str, tuple[Connection, float]] = {}  # by name, with the time of arrival
        self._services: dict[str, Callable[[Connection], None]] = {}
        self._changed, self._closed = threading.Condition(), False
        threading.Thread(target=self._listen, name="shoal-channel", daemon=True).start()

    def connect(self, address: Address, name: str) -> Connection:
        return connect(address, name, self._credentials)

    def accept(self, name: str, timeout: float = _ACCEPT_SECONDS) -> Connection:
        with self._changed:
            if not self._changed.wait_for(lambda: name in self._waiting, timeout):
                raise TimeoutError("it did not connect")
            return self._waiting.pop(name)[0]

    def serve(self, name: str, service: Callable[[Connection], None]) -> None:
        """Give every connection of this name to `service`, on a thread of its own."""
        self._services[name] = service

    def close(self) -> None:
        """Stop listening. Open connections stay open."""
        self._closed = True
        try:
            self._listener.shutdown(socket.SHUT_RDWR)
        except OSError:  # a blocked `accept` is woken by `shutdown` on Linux, and by `close` on other systems
            self._listener.close()

    def _listen(self) -> None:
        with self._listener:
            while not self._closed:
                try:
                    accepted = self._listener.accept()[0]
                except OSError:  # closed, or out of file descriptors
                    time.sleep(_RETRY_SECONDS)
                    continue
                with suppress(OSError):
                    self._begin_handshake(self._credentials.accepted(accepted))

    def _begin_handshake(self, connection: Connection) -> None:
        with self._changed:
            self._handshaking.append(connection)
            if len(self._handshaking) > MAX_HANDSHAKES:
                self._handshaking.pop(0).abort()
        threading.Thread(target=self._admit, args=(connection,), name="shoal-channel", daemon=True).start()

    def _admit(self, connection: Connection) -> None:
        try:
            name = self._credentials.answer(connection)
        except OSError:
            return connection.abort()
        finally:
            with self._changed, suppress(ValueError):
                self._handshaking.remove(connection)
        if service := self._services.get(name):
            with suppress(OSError):
                service(connection)
            return
        with self._changed:
            now = time.monotonic()
            self._waiting = {key: each for key, each in self._waiting.items() if now - each[1] < _ACCEPT_SECONDS}
            self._waiting[name] = connection, now
            self._changed.notify_all()
