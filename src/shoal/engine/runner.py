"""The thread that owns a model, from its download to its last step."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from pathlib import Path

from shoal import _host
from shoal._errors import ShoalError, first_line
from shoal.engine import loading
from shoal.engine.loading import LoadedModel, LoadOptions, Reserve
from shoal.engine.loop import StepLoop
from shoal.engine.mailbox import Mailbox
from shoal.engine.request import Request, Ticket, prepare
from shoal.engine.stats import Stats

log = logging.getLogger(__name__)


class Runner:
    """Starts to load at once. Every method is safe on any thread; all but `close` need `loaded` to have resolved."""

    def __init__(
        self,
        locate: Callable[[], Path],
        name: str,
        options: LoadOptions,
        reserve: Reserve = lambda needed: _host.free_memory(),
    ) -> None:
        self.name = name
        self.loaded: Future[LoadedModel] = Future()
        self.loaded.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        self.stats = Stats()
        self._loop: StepLoop | None = None
        self._refusal: ShoalError | None = None
        self._lock = threading.Lock()  # orders submissions against the end of the loop
        self._thread = threading.Thread(
            target=self._run, args=(locate, options, reserve), name="shoal-model", daemon=True
        )
        self._thread.start()

    @property
    def model(self) -> LoadedModel:
        return self.loaded.result()

    @property
    def is_ready(self) -> bool:
        return self.loaded.done() and not self.ended

    @property
    def ended(self) -> bool:
        """Closed, failed to load, or crashed."""
        return self._refusal is not None

    def submit(self, request: Request) -> Ticket:
        """Check a request and queue it. This can take a while, so event loops call it on a worker thread."""
        group, choices = prepare(request, self.model)
        with self._lock:
            if self._refusal or not self._loop:
                raise ShoalError(str(self._refusal))
            loop = self._loop
            resume = partial(loop.inbox.put, partial(setattr, group, "paused", False))
            mailbox = Mailbox(streamed=request.streamed, on_drained=resume)
            ticket = Ticket(group, choices, mailbox, cancel=lambda: loop.inbox.put(partial(loop.end, ticket)))
            loop.inbox.put(partial(loop.add, ticket))
        return ticket

    def close(self, *, wait: bool = True) -> None:
        """Fail what is still running, and give the memory back. A load in progress runs to its end first."""
        self._refusal = self._refusal or ShoalError(f"{self.name} has been closed; load it again to use it")
        if loop := self._loop:
            loop.inbox.put(loop.stop)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, locate: Callable[[], Path], options: LoadOptions, reserve: Reserve) -> None:
        try:
            model, executor, pacer = loading.load(locate(), self.name, options, reserve)
        except Exception as error:
            self._refusal = ShoalError(f"{self.name} failed to load: {first_line(error)}")
            self.loaded.set_exception(error)
            return
        loop = self._loop = StepLoop(executor, pacer, parallel=options.parallel, use_drafts=options.drafts)
        self.stats = loop.stats
        self.loaded.set_result(model)
        with closing(executor):
            try:
                if not self._refusal:
                    loop.run()
            except Exception as error:
                log.exception("the thread of %s has crashed", self.name)
                self._refusal = ShoalError(f"{self.name} crashed ({first_line(error)}); load it again")
            with self._lock:
                self._loop = None
            loop.abandon(ShoalError(str(self._refusal)))
