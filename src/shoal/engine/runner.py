"""The thread that owns a model, from its download to its last step."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from functools import partial

from shoal._errors import ShoalError, UnavailableError, first_line
from shoal.checkpoints.locate import served_name
from shoal.engine.choices import make_choices
from shoal.engine.load import ModelResources, load_alone
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.loop import RequestHandle, StepLoop
from shoal.engine.request import GenerateRequest, Request
from shoal.engine.results import Mailbox
from shoal.engine.stats import Stats, Trace
from shoal.options import LoadOptions

log = logging.getLogger(__name__)


class Runner:
    """Calls `load` on a new thread, and then runs the model's step loop there.

    Any thread may call the methods. All but `close` need `loaded` to have resolved.
    """

    def __init__(
        self,
        name: str,
        load: Callable[[], ModelResources],
        on_crash: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_crash` is called on the dying thread, before its requests fail, and must not wait."""
        self.name, self._on_crash = name, on_crash
        self.loaded: Future[LoadedModel] = Future()
        self.loaded.set_running_or_notify_cancel()  # so that no waiter can cancel it for the others
        self.stats, self._process = Stats(), os.getpid()
        self._loop: StepLoop | None = None
        self._ended_by: ShoalError | None = None
        self._lock = threading.Lock()  # orders submissions against the end of the loop
        self._thread = threading.Thread(target=self._run, args=(load,), name="shoal-model", daemon=True)
        self._thread.start()

    @staticmethod
    def local(model: str | os.PathLike[str], options: LoadOptions) -> "Runner":
        """Load a model outside any registry. It may use all of this machine's free memory."""
        name = served_name(model)
        return Runner(name, partial(load_alone, name, model, options))

    @property
    def model(self) -> LoadedModel:
        return self.loaded.result()

    @property
    def is_ready(self) -> bool:
        return self.loaded.done() and not self.ended

    @property
    def ended(self) -> bool:
        """Whether it was closed, failed to load, or crashed."""
        return self._ended_by is not None

    @property
    def outage(self) -> str | None:
        """Why a loaded model can't run just now."""
        loop = self._loop
        return loop.outage if loop else None

    def check_process(self) -> None:
        """A forked child has none of its parent's threads, so its requests would wait for ever."""
        if os.getpid() != self._process:
            raise ShoalError(
                f"{self.name} was loaded before this process forked, and its threads did not come along; "
                "make the Engine after the fork, or share one Engine between threads"
            )

    def check_open(self) -> None:
        self.check_process()
        if self._ended_by:
            raise ShoalError(str(self._ended_by))

    def submit(self, request: Request) -> RequestHandle:
        """Check a request and queue it. This can take a while, so event loops call it on a worker thread."""
        group, choices = make_choices(request, self.model)
        streamed = group.is_streamed = isinstance(request, GenerateRequest) and request.streamed
        with self._lock:
            if self._ended_by or not self._loop:
                raise ShoalError(str(self._ended_by))
            loop = self._loop
            if outage := loop.outage:
                raise UnavailableError(outage)
            mailbox = Mailbox(streamed=streamed, on_drained=lambda: loop.inbox.put(partial(handle.set_paused, False)))
            trace = Trace(sum(map(len, request.prompts)), request.sender.key_name)
            handle: RequestHandle = RequestHandle(
                group, choices, mailbox, lambda: loop.inbox.put(partial(loop.end, handle)), trace
            )
            if isinstance(request, GenerateRequest) and request.reports_progress and streamed:
                handle.reported = {}
            loop.stats.submitted += len(choices)
            loop.inbox.put(partial(loop.add, handle))
        return handle

    def close(self, *, wait: bool = True) -> None:
        """Fail what is still running, and give the memory back. A load in progress runs to its end first."""
        self._ended_by = self._ended_by or ShoalError(f"{self.name} has been closed; load it again to use it")
        if loop := self._loop:
            loop.inbox.put(loop.stop)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, load: Callable[[], ModelResources]) -> None:
        try:
            loaded = load()
        except BaseException as error:
            self._ended_by = ShoalError(f"{self.name} failed to load: {first_line(error)}")
            self.loaded.set_exception(error if isinstance(error, Exception) else self._ended_by)
            return
        loop = self._loop = StepLoop(loaded.new_pacer, loaded.tower, loaded.drafter, loaded.model.parallel)
        loaded.executors.watch(lambda ready, error: loop.inbox.put(partial(loop.set_executors, ready, error)))
        self.stats = loop.stats
        self.loaded.set_result(loaded.model)
        with closing(loaded):
            try:
                if not self._ended_by:
                    loop.run()
            except BaseException as error:  # a Rust library's panic is no `Exception`
                log.exception("the thread of %s has crashed", self.name)
                self._ended_by = ShoalError(f"{self.name} crashed ({first_line(error)}), and must load again")
                self._on_crash()
            with self._lock:
                self._loop = None
            loop.abort(ShoalError(str(self._ended_by)))
