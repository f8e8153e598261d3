"""How a program waits for a call: with a progress bar, or by awaiting it."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

from tqdm import tqdm

from shoal._errors import ShoalError
from shoal.library.replies import Stream

Arguments = ParamSpec("Arguments")
T = TypeVar("T")
Advance = Callable[[int], object]

_BAR_DELAY_SECONDS = 2


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A thread only waits for its request. asyncio's own pool has too few to fill a batch, and a fork's are dead."""
    return ThreadPoolExecutor(1024, "shoal-await")


@contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Advance | None]:
    """With `wanted` None, it shows on a terminal, for several items that take a while."""
    if wanted is False or (wanted is None and total < 2):
        yield None
        return
    is_asked = wanted is True
    delay = 0 if is_asked else _BAR_DELAY_SECONDS
    with tqdm(total=total, delay=delay, leave=is_asked, disable=False if is_asked else None, smoothing=0) as bar:
        yield None if bar.disable else bar.update


class _AwaitedCall:
    """The requests of one awaited call, which end when its task is cancelled."""

    def __init__(self) -> None:
        self._streams, self._lock, self._is_cancelled = weakref.WeakSet[Stream](), threading.Lock(), False

    def add(self, stream: Stream) -> None:
        with self._lock:
            self._streams.add(stream)
            if self._is_cancelled:
                stream.close()
                raise ShoalError("the call was cancelled")

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for stream in self._streams:
                stream.close()


_awaited = ContextVar[_AwaitedCall | None]("awaited", default=None)


def cancellable(stream: Stream) -> Stream:
    """Tie a request to the awaited call that makes it, if there is one."""
    if call := _awaited.get():
        call.add(stream)
    return stream


def awaitable(method: Callable[Arguments, T]) -> Callable[Arguments, Coroutine[Any, Any, T]]:
    @wraps(method)
    async def wait(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        call, context = _AwaitedCall(), copy_context()
        context.run(_awaited.set, call)
        try:
            return await asyncio.wrap_future(
                _threads(os.getpid()).submit(partial(context.run, method, *args, **kwargs))
            )
        finally:
            call.cancel()

    wait.__name__ = f"a{method.__name__}"
    return wait
