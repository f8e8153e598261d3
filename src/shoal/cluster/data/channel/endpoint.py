"""Opens named, authenticated connections: a node's listening port, and dialling one."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shoal.cluster.data.channel.connection import SILENCE_SECONDS, Connection
from shoal.cluster.data.channel.handshake import Credentials

Address = tuple[str, int]

MAX_HANDSHAKES = 64  # at once. One more ends the oldest, so that idle connections keep nobody out.

_ACCEPT_SECONDS = 30  # and a connection that nobody has accepted by then is dropped
_RETRY_SECONDS = 0.1


def connect(address: Address, name: str, credentials: Credentials, timeout: float = SILENCE_SECONDS) -> Connection:
    """It doesn't wait for the other side's `accept`. A listener under a flood may drop a handshake, so it retries."""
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


class Endpoint:
    """Listens on a free port of one address. Its methods are thread-safe, and fail with `OSError`."""

    def __init__(self, host: str, credentials: Credentials) -> None:
        self._credentials = credentials
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        self.address: Address = host, self._listener.getsockname()[1]
        self._handshaking: list[Connection] = []
        self._waiting: dict[str, tuple[Connection, float]] = {}  # by name, with the time that it came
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
        """Connections that are open stay so."""
        self._closed = True
        try:
            self._listener.shutdown(socket.SHUT_RDWR)
        except OSError:  # only Linux takes that, and only elsewhere does closing end a wait to accept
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
