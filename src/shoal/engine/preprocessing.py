"""Work that a request needs on the model's thread before it is scheduled, done in slices between steps."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Protocol

from shoal.engine.active_requests import ActiveRequests
from shoal.engine.requests.choice import Choice
from shoal.engine.requests.request import RequestHandle


class Preprocessor(Protocol):
    def start(self, choices: Sequence[Choice]) -> Iterator[None] | None:
        """The work for a request's choices, of which each `next` does a short slice. None if they need none."""


class Preprocessing:
    def __init__(
        self, requests: ActiveRequests, preprocessors: Sequence[Preprocessor], on_ready: Callable[[RequestHandle], None]
    ) -> None:
        self._requests, self._preprocessors, self._on_ready = requests, preprocessors, on_ready
        self._pending: dict[RequestHandle, Iterator[None]] = {}

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, handle: RequestHandle) -> None:
        if tasks := [task for each in self._preprocessors if (task := each.start(handle.choices))]:
            self._pending[handle] = chain(*tasks)
        else:
            self._on_ready(handle)

    def advance(self) -> bool:
        """Do one slice for the most urgent request. False if none is waiting."""
        self._pending = {handle: task for handle, task in self._pending.items() if not handle.has_ended}
        if not self._pending:
            return False
        handle = min(self._pending, key=lambda handle: handle.group.priority)
        try:
            next(self._pending[handle])
        except StopIteration:
            del self._pending[handle]
            self._on_ready(handle)
        except Exception as error:
            self._requests.fail(handle, error)
        return True
