"""The thread that owns a model, from its download to its last step."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial

from shoal._errors import ShoalError, UnavailableError, first_line
from shoal.checkpoints.locate import locate, open_checkpoint, served_name
from shoal.engine.hosting import loading
from shoal.engine.hosting.loading import Loaded, LoadedModel, LoadOptions
from shoal.engine.loop import StepLoop
from shoal.engine.requests.mailbox import Mailbox
from shoal.engine.requests.request import Request, RequestHandle, prepare
from shoal.engine.stats import Stats, Trace

log = logging.getLogger(__name__)


class Runner:
    """Starts to load at once. Every method is safe on any thread; all but `close` need `loaded` to have resolved."""

    def __init__(
        self, name: str, options: LoadOptions, load: Callable[[], Loaded], on_crash: Callable[[], None] = lambda: None
    ) -> None:
        """`on_crash` is called on the dying thread, before its requests fail, and must not wait."""
        self.name, self._on_crash = name, on_crash
        self.loaded: Future[LoadedModel] = Future()
        self.loaded.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        self.stats = Stats()
        self._loop: StepLoop | None = None
        self._refusal: ShoalError | None = None
        self._lock = threading.Lock()  # orders submissions against the end of the loop
        self._thread = threading.Thread(target=self._run, args=(load, options), name="shoal-model", daemon=True)
        self._thread.start()

    @staticmethod
    def here(model: str | os.PathLike[str], options: LoadOptions) -> "Runner":
        """A model that has this machine to itself."""
        name = served_name(model)
        place = loading.place_here(name, options)
        return Runner(name, options, lambda: loading.load(open_checkpoint(locate(model)), name, options, place))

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

    @property
    def outage(self) -> str | None:
        """Why a loaded model can't run just now."""
        loop = self._loop
        return loop.outage if loop else None

    def submit(self, request: Request) -> RequestHandle:
        """Check a request and queue it. This can take a while, so event loops call it on a worker thread."""
        group, choices = prepare(request, self.model)
        with self._lock:
            if self._refusal or not self._loop:
                raise ShoalError(str(self._refusal))
            loop = self._loop
            if loop.outage:
                raise UnavailableError(loop.outage)
            mailbox = Mailbox(
                streamed=request.streamed, on_drained=lambda: loop.inbox.put(partial(handle.pause, False))
            )
            trace = Trace(sum(map(len, request.prompts)))
            handle: RequestHandle = RequestHandle(
                group, choices, mailbox, lambda: loop.inbox.put(partial(loop.end, handle)), trace
            )
            loop.inbox.put(partial(loop.add, handle))
        return handle

    def close(self, *, wait: bool = True) -> None:
        """Fail what is still running, and give the memory back. A load in progress runs to its end first."""
        self._refusal = self._refusal or ShoalError(f"{self.name} has been closed; load it again to use it")
        if loop := self._loop:
            loop.inbox.put(loop.stop)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, load: Callable[[], Loaded], options: LoadOptions) -> None:
        try:
            loaded = load()
        except BaseException as error:
            self._refusal = ShoalError(f"{self.name} failed to load: {first_line(error)}")
            self.loaded.set_exception(error if isinstance(error, Exception) else self._refusal)
            return
        loop = self._loop = StepLoop(
            loaded.new_pacer, loaded.tower, parallel=options.parallel, use_drafts=options.drafts
        )
        loaded.executors.watch(lambda executors, error: loop.inbox.put(partial(loop.use, executors, error)))
        self.stats = loop.stats
        self.loaded.set_result(loaded.model)
        with closing(loaded):
            try:
                if not self._refusal:
                    loop.run()
            except BaseException as error:  # a Rust library's panic is no `Exception`
                log.exception("the thread of %s has crashed", self.name)
                self._refusal = ShoalError(f"{self.name} crashed ({first_line(error)}), and must load again")
                self._on_crash()
            with self._lock:
                self._loop = None
            loop.abandon(ShoalError(str(self._refusal)))
