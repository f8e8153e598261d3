"""A running request's chunks."""

import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterator

from shoal.engine.hosting.runner import Runner
from shoal.engine.requests.request import RequestHandle
from shoal.engine.requests.results import Chunk


class Stream:
    """Chunks as they are generated, for `for` or `async for`. Leaving the loop, or dropping the stream, cancels it."""

    def __init__(self, handle: RequestHandle, runner: Runner, owner: object) -> None:
        self._runner = runner
        self._owner = owner  # keeps the engine alive, since it closes when it is garbage-collected
        self._mailbox = handle.mailbox
        self._pending: deque[Chunk] = deque()
        self._cancel = weakref.finalize(self, handle.cancel)

    def close(self) -> None:
        """Cancel the request. Safe from any thread."""
        self._cancel()

    def __next__(self) -> Chunk:
        if not self._pending:
            self._runner.check_process()
            self._pending.extend(self._mailbox.take())
        if not self._pending:
            raise StopIteration
        return self._pending.popleft()

    async def __anext__(self) -> Chunk:
        if not self._pending:
            self._runner.check_process()
            self._pending.extend(await self._mailbox.take_async())
        if not self._pending:
            raise StopAsyncIteration
        return self._pending.popleft()

    def __iter__(self) -> Iterator[Chunk]:
        try:
            while chunk := next(self, None):
                yield chunk
        finally:
            self.close()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            while chunk := await anext(self, None):
                yield chunk
        finally:
            self.close()
