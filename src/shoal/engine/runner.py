"""The thread that owns a model, from its download to its last step."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from shoal._errors import RequestError, ShoalError, UnavailableError, first_line
from shoal.backends.runtime import reading_weights
from shoal.checkpoints.direct import FileStamp
from shoal.checkpoints.given import Weights
from shoal.checkpoints.locate import served_name
from shoal.engine.adapters import with_added, with_only
from shoal.engine.choices import Choice
from shoal.engine.intake import make_choices
from shoal.engine.load import ModelResources, load, load_alone
from shoal.engine.loaded_model import OWN_ADAPTER, LoadedModel
from shoal.engine.loop import RequestHandle, StepLoop
from shoal.engine.plan import LoadPlan
from shoal.engine.request import GenerateRequest, Request
from shoal.engine.results import Mailbox
from shoal.engine.scheduling.sequence import SequenceGroup
from shoal.engine.stats import Stats, Trace
from shoal.engine.updates import check_adapters_fit, plan_update, stamps_of
from shoal.models.spec import Model
from shoal.options import LoadOptions

log = logging.getLogger(__name__)

T = TypeVar("T")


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
        self._lock = threading.Lock()  # orders submissions against the end of the loop, and against a new `_model`
        self._changing = threading.Lock()  # held for a change of adapters or weights
        self._accepting = threading.Event()  # clear while the weights change
        self._accepting.set()
        self._model: LoadedModel
        self._plan: LoadPlan
        self._stamps: Mapping[Path, FileStamp]  # of its files when it loaded
        self._apply_adapters: Callable[[Model], None]
        self._next_load: tuple[Callable[[], ModelResources], Future[None]] | None = None
        self._thread = threading.Thread(target=self._run, args=(load,), name="shoal-model", daemon=True)
        self._thread.start()

    @staticmethod
    def local(model: str | os.PathLike[str], options: LoadOptions) -> "Runner":
        """Load a model outside any registry. It may use all of this machine's free memory."""
        name = served_name(model)
        return Runner(name, partial(load_alone, name, model, options))

    @property
    def model(self) -> LoadedModel:
        """Another object after each change of adapters or weights."""
        self.loaded.result()
        return self._model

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
        while True:
            self._accepting.wait()
            group, choices = make_choices(request, model := self.model)
            with self._lock:
                if model is self._model and self._accepting.is_set():
                    return self._queue(request, group, choices)

    def add_adapter(self, name: str, path: Path, *, replaces: bool = False) -> None:
        """With `replaces`, it takes the place of any with that name. Requests in flight keep the one that they have."""
        with self._change():
            if OWN_ADAPTER in self._model.adapters:
                raise RequestError(
                    "this Ollama model has an adapter of its own; load its base model instead", "adapter"
                )
            if name in self._model.adapters and not replaces:
                raise RequestError(f"an adapter is named {name!r:.80} already; remove it, or choose another name")
            plan = self._plan
            model, adapter = with_added(self._without_idle_adapters(), plan.checkpoint, name, path)
            check_adapters_fit(plan, model, self._stamps)
            self._set_adapters(model)
            self._publish(adapters={**self._model.adapters, name: adapter})

    def remove_adapter(self, name: str) -> None:
        """Its memory is freed now, or if requests still use it, at the next change of adapters."""
        with self._change():
            self._model.find_adapter(name or "?")
            self._publish(adapters={key: each for key, each in self._model.adapters.items() if key != name})
            if not self._plan.on_cluster:  # where that takes a new placement
                self._set_adapters(self._without_idle_adapters())

    def update_weights(self, weights: Weights) -> None:
        """New requests wait, and those in flight end on the old weights."""
        with self._change():
            plan, name = plan_update(self._plan, self._model, weights, self._stamps)
            earlier, done = (
                replace(self._model, provenance=replace(self._model.provenance, weights=name)),
                Future[None](),
            )
            with self._lock:
                loop = self._open_loop()
                self._accepting.clear()
                self._next_load = partial(load, plan, earlier=earlier), done
                loop.inbox.put(loop.drain)
            done.result()

    def reset_prefix_cache(self) -> None:
        with self._change():
            self._publish(cache_epoch=secrets.token_bytes(16))

    def close(self, *, wait: bool = True) -> None:
        """Fail what is still running, and give the memory back. A load in progress runs to its end first."""
        self._ended_by = self._ended_by or ShoalError(f"{self.name} has been closed; load it again to use it")
        if loop := self._loop:
            loop.inbox.put(loop.stop)
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()

    def _queue(self, request: Request, group: SequenceGroup, choices: list[Choice]) -> RequestHandle:
        """It needs the lock."""
        loop = self._open_loop()
        if outage := loop.outage:
            raise UnavailableError(outage)
        streamed = group.is_streamed = isinstance(request, GenerateRequest) and request.streamed
        mailbox = Mailbox(streamed=streamed, on_drained=lambda: loop.inbox.put(partial(handle.set_paused, False)))
        trace = Trace(sum(map(len, request.prompts)), request.sender.key_name)
        handle: RequestHandle = RequestHandle(
            group, choices, mailbox, lambda: loop.inbox.put(partial(loop.end, handle)), trace
        )
        handle.provenance = self._model.provenance_with(request.adapter)
        if isinstance(request, GenerateRequest) and request.reports_progress and streamed:
            handle.reported = {}
        loop.stats.submitted += len(choices)
        loop.inbox.put(partial(loop.add, handle))
        return handle

    def _open_loop(self) -> StepLoop:
        if self._ended_by or not self._loop:
            raise ShoalError(str(self._ended_by))
        return self._loop

    @contextmanager
    def _change(self) -> Iterator[None]:
        self.check_process()
        with self._changing:
            self._accepting.wait()  # an update goes on after its caller is interrupted
            self.check_open()
            yield

    def _publish(self, **changes: Any) -> None:
        with self._lock:
            self._model = replace(self._model, **changes)

    def _between_steps(self, job: Callable[[StepLoop], T]) -> T:
        """Run a job on the model's thread, after every request that has been submitted has reached it."""
        future = Future[T]()

        def run() -> None:
            try:
                future.set_result(job(loop))
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            loop = self._open_loop()
            loop.inbox.put(run)
        return future.result()

    def _without_idle_adapters(self) -> Model:
        """The model with the adapters that have a name or a request."""
        slots = self._between_steps(StepLoop.adapters_in_use) | {each.slot for each in self._model.adapters.values()}
        return with_only(self._plan.model, self._plan.checkpoint, slots)

    def _set_adapters(self, model: Model) -> None:
        if self._plan.on_cluster:
            for name, adapter in self._model.adapters.items():
                adapter.check_unchanged(name)

        def apply(_: StepLoop) -> None:
            with reading_weights():
                self._apply_adapters(model)
            self._plan = replace(self._plan, model=model)

        self._between_steps(apply)

    def _run(self, first_load: Callable[[], ModelResources]) -> None:
        pending: tuple[Callable[[], ModelResources], Future[Any]] | None = first_load, self.loaded
        while pending:
            (next_load, done), self._next_load = pending, None
            try:
                if self._ended_by and done is not self.loaded:
                    raise self._ended_by
                resources = next_load()
            except BaseException as error:
                self._ended_by = self._ended_by or ShoalError(f"{self.name} failed to load: {first_line(error)}")
                self._accepting.set()
                done.set_exception(error if isinstance(error, Exception) else self._ended_by)
                return
            self._serve(resources, done)
            del resources, next_load
            pending = self._next_load
        vars(self).pop("_plan", None)  # with any weights that it holds
        vars(self).pop("_apply_adapters", None)

    def _serve(self, resources: ModelResources, done: "Future[Any]") -> None:
        """Run steps until the model is closed or its weights are to change, and then free it."""
        loop = StepLoop(resources.new_pacer, resources.tower, resources.drafter, resources.model.parallel)
        resources.executors.watch(lambda ready, error: loop.inbox.put(partial(loop.set_executors, ready, error)))
        self._plan, self._apply_adapters = resources.plan, resources.set_adapters
        if done is self.loaded:
            self._stamps = stamps_of(resources.plan)
        with self._lock:
            self._model, self._loop, self.stats = resources.model, loop, loop.stats
        self._accepting.set()
        done.set_result(resources.model if done is self.loaded else None)
        with closing(resources):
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
