"""Carries a request's chunks from the model's thread to its reader, on any thread or event loop."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from shoal._errors import ShoalError
from shoal.engine.requests.results import Chunk

MAX_UNREAD_CHUNKS = 4096  # unread chunks that pause a streamed request


class Mailbox:
    """The lock is held only to swap lists, so an event loop never waits on it for long."""

    def __init__(self, *, streamed: bool, on_drained: Callable[[], None]) -> None:
        self._streamed = streamed  # if not, the reader is woken only at the end
        self._on_drained = on_drained
        self._changed = threading.Condition(threading.Lock())
        self._chunks: list[Chunk] = []
        self._ended = False
        self._error: ShoalError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, chunk: Chunk) -> bool:
        """Whether the reader has fallen behind. `on_drained` is called when it catches up. `wake` must follow."""
        with self._changed:
            self._chunks.append(chunk)
            return self._is_full()

    def end(self, error: ShoalError | None = None) -> None:
        with self._changed:
            self._ended, self._error = True, error

    def take(self) -> list[Chunk]:
        """Wait for chunks and take them all. An empty list is the end."""
        with self._changed:
            self._changed.wait_for(self._is_ready)
            return self._drain()

    async def take_async(self) -> list[Chunk]:
        while True:
            with self._changed:
                if self._is_ready():
                    return self._drain()
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter

    def _is_full(self) -> bool:
        return self._streamed and len(self._chunks) >= MAX_UNREAD_CHUNKS

    def _is_ready(self) -> bool:
        return self._ended or (self._streamed and bool(self._chunks))

    def _drain(self) -> list[Chunk]:
        if self._error and not (self._streamed and self._chunks):
            raise self._error
        if self._is_full():
            self._on_drained()
        chunks, self._chunks = self._chunks, []
        return chunks

    @staticmethod
    def wake(mailboxes: Iterable["Mailbox"]) -> None:
        """Wake their readers, with one system call for each event loop."""
        waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for mailbox in mailboxes:
            with mailbox._changed:
                if mailbox._is_ready():
                    mailbox._changed.notify_all()
                    if waiter := mailbox._waiter:
                        waiters.setdefault(waiter.get_loop(), []).append(waiter)
                    mailbox._waiter = None
        for loop, futures in waiters.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
