"""Writes to a connection without ever waiting for its reader."""

import threading
from collections import deque
from contextlib import suppress

from shoal.cluster.data.channel.connection import Connection


class Sender:
    """The caller's own thread writes a frame that fits the socket's buffer. Only the rest goes to another thread.

    So a stage goes on to its next step while the next stage is busy, and no ring of writers can deadlock. The steps in
    flight bound the backlog. A failed write is left to `Connection.is_broken`, and to the reader.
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
