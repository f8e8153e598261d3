"""Runs a job: loads its model, keeps the model's batch full with its rows, and stores their results."""

import asyncio
import inspect
import json
import logging
import math
import sqlite3
import threading
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

from pydantic import BaseModel

from shoal._errors import ShoalError, Spelling, spell_settings
from shoal.engine.runner import Runner
from shoal.jobs.formats.inputs import picture_folder
from shoal.jobs.formats.records import BATCH_ENDPOINTS
from shoal.jobs.formats.rows import JobError, attach_files, name_picture
from shoal.jobs.job import Job, model_identity
from shoal.jobs.store import JobStore, PendingRow, RowResult
from shoal.options import ChatOptions, LoadOptions, mentions
from shoal.service.call import Call, JobRow, Service
from shoal.service.callers import Caller
from shoal.service.dialects.openai.decisions import ChatToLabel, label_chat
from shoal.service.endpoints import ENDPOINTS

log = logging.getLogger(__name__)

Send = Callable[[PendingRow], Future[RowResult]]

_CHAT_OPTIONS = {"system", *ChatOptions.model_fields}
_GROUP_SECONDS = 0.25  # between writes to the disk; a crash loses at most this and the rows in flight
_MAX_GROUP_ROWS = 1024
_ATTEMPTS = 3  # for a row that gets a 500; a 429 or 503 is retried without limit
_RETRY_SECONDS = 1.0
_CRASH_MARK = "running"  # in the job's metadata: [line, crashes], or null
_FATAL_CRASHES = 3  # a row fails after it was running in one crash with other rows, and in two by itself
_SUSPECTS_TURN = threading.Lock()  # so that one job's row isn't blamed for another's crash
_FATAL_MESSAGE = "the process died twice while this row ran alone, probably for lack of memory; make the row smaller"
_CUT_JSON_MESSAGE = (
    "the answer was cut off before its JSON was complete; raise `max_tokens`, or bound the schema's strings"
)
# By a row's url: the endpoint's handler, and the type of its body.
_HANDLERS = {
    each.path: (each.handler, inspect.get_annotations(each.handler)["body"])
    for each in ENDPOINTS
    if each.path in BATCH_ENDPOINTS
}


@dataclass(frozen=True)
class JobUpdate:
    results: Sequence[RowResult] = ()  # stored since the last update
    runner: Runner | None = None  # None until the model has loaded and the job has started


def run_job(
    job: Job,
    service: Service,
    model: str,
    caller: Caller,
    spelling: Spelling,
    *,
    identity: Callable[[LoadOptions], Mapping[str, Any]] | None = None,
) -> Generator[JobUpdate]:
    """Answer a job's pending rows on a resolved model, and write its output. Closing the generator stops the job.

    It yields a few times a second. `spelling` names the settings in the rows' errors. Given `identity`, it checks the
    model before its first update, and loads it after that only if some rows are pending.
    """
    options = service.models.options_of(model)
    if identity:
        job.check_model(identity(options))
        yield JobUpdate()
        if not job.counts().pending:
            return job.write()
    with closing(service.models.lease(model, is_background=True)) as lease:
        runner = lease.runner
        while not wait([runner.loaded], _GROUP_SECONDS).done:
            yield JobUpdate()
        if not identity:
            job.check_model(model_identity(runner.model.path, options))
        job.start(runner.model)
        yield JobUpdate((), runner)
        started_at, answered = time.perf_counter(), 0
        concurrency = partial(service.models.concurrency, model)
        with (
            closing(_RowSender(job, service, model, caller, spelling)) as sender,
            closing(send_rows(job.store, sender.send, concurrency, job.options.limit)) as groups,
        ):
            for group in groups:
                job.add_results(group)
                answered += sum(result.status == 200 for result in group)
                yield JobUpdate(group, runner)
        if answered:
            job.store.set_metadata({"row_seconds": (time.perf_counter() - started_at) / answered})
    job.write()


def send_rows(
    store: JobStore, send: Send, concurrency: Callable[[], int], limit: int | None = None
) -> Generator[list[RowResult]]:
    """Send the pending rows, and yield their results in groups, which the caller must store."""
    rows, crashes = store.pending(limit), _CrashWatch(store, limit)
    with crashes.watching():
        if crashes.has_suspects:
            while not _SUSPECTS_TURN.acquire(timeout=_GROUP_SECONDS):
                yield []
            try:
                for row in islice(rows, concurrency()):
                    crashes.mark(row, alone=True)
                    if crashes.is_fatal(row):
                        yield [RowResult.rejected(row, _FATAL_MESSAGE)]
                    else:
                        yield from _in_groups(iter([row]), send, concurrency)
            finally:
                _SUSPECTS_TURN.release()
        if first := next(rows, None):
            crashes.mark(first, alone=False)
            yield from _in_groups(chain([first], rows), send, concurrency)


def _in_groups(rows: Iterator[PendingRow], send: Send, concurrency: Callable[[], int]) -> Generator[list[RowResult]]:
    in_flight: set[Future[RowResult]] = set()
    try:
        all_sent = False
        while in_flight or not all_sent:
            group: list[RowResult] = []
            deadline, most = time.monotonic() + _GROUP_SECONDS, concurrency()
            while (in_flight or not all_sent) and len(group) < _MAX_GROUP_ROWS and time.monotonic() < deadline:
                if all_sent or len(in_flight) >= most:
                    done, in_flight = wait(in_flight, deadline - time.monotonic(), FIRST_COMPLETED)
                    group += [future.result() for future in done]
                elif not (row := next(rows, None)):
                    all_sent = True
                elif (future := send(row)).done():
                    group.append(future.result())
                else:
                    in_flight.add(future)
            yield group
    finally:
        for future in in_flight:
            future.cancel()


class _RowSender:
    """Calls the service for a job's rows, on an event loop of its own, so a row behaves exactly as a request does."""

    def __init__(self, job: Job, service: Service, model: str, caller: Caller, spelling: Spelling) -> None:
        self._options, self._embeds, self._seed = job.options, job.embeds, job.store.metadata()["seed"]
        self._question_version = job.question_version
        self._folder = picture_folder(job.source) if job.source is not None and job.options.has_files else None
        self._service, self._model, self._caller, self._spelling = service, model, caller, spelling
        self._warned_at = -math.inf
        self._loop, self._stopped = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="shoal-rows", daemon=True)
        self._thread.start()

    def send(self, row: PendingRow) -> Future[RowResult]:
        """Temporary failures are retried, so the result is final. Cancelling the future cancels the request."""
        try:
            return asyncio.run_coroutine_threadsafe(self._answer(row, *self._request(row)), self._loop)
        except JobError as error:
            rejected: Future[RowResult] = Future()
            rejected.set_result(RowResult.rejected(row, spell_settings(str(error), self._spelling)))
            return rejected

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stopped.set)
        self._thread.join()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopped.wait())

    def _request(self, row: PendingRow) -> tuple[Callable[..., Any], type[BaseModel], bytes]:
        """A row's handler, its body's type, and its body. Raises if the row is invalid, or an option can't apply."""
        if row.error:
            raise JobError(row.error)
        body, (handler, body_type) = json.loads(row.body), _HANDLERS[row.url]
        if self._folder:
            body = attach_files(body, self._folder)
        if self._options.choices:
            handler, body_type = label_chat, ChatToLabel
        elif self._embeds:
            match body["messages"]:
                case [{"content": str(text)}]:
                    body, (handler, body_type) = {"input": text}, _HANDLERS["/v1/embeddings"]
                case _:
                    raise JobError("an embedding model takes one text, and no chat or picture")
        elif row.url in ("/v1/embeddings", "/v1/decisions") and (unused := self._options.request_options()):
            raise JobError(f"{row.url} has no place for {mentions(unused)}")
        elif row.url == "/v1/completions" and (for_chat := self._options.request_options().keys() & _CHAT_OPTIONS):
            raise JobError(f"{row.url} has no place for {mentions(sorted(for_chat))}")
        return handler, body_type, json.dumps(body | {"model": self._model, "stream": False}).encode()

    async def _answer(
        self, row: PendingRow, handler: Callable[..., Any], body_type: type[BaseModel], body: bytes
    ) -> RowResult:
        failures = 0
        while True:
            call = Call(
                self._service, self._caller, JobRow(self._options, self._seed + row.line, self._question_version)
            )
            try:
                with closing(call):
                    return self._succeeded(row, await handler(await call.body.read(bytearray(body), body_type), call))
            except Exception as error:
                if not isinstance(error, ShoalError):
                    log.exception("line %d of a job failed", row.line)
                reply = call.fail(error, self._spelling)
            failures += reply.status == 500
            if reply.status not in (429, 500, 503) or failures == _ATTEMPTS:
                if self._folder:
                    reply = replace(reply, message=name_picture(reply.message, row.body))
                return RowResult(row.line, row.source, reply.status, reply.body(row.url))
            if reply.status == 503 and time.monotonic() - self._warned_at > 60:
                self._warned_at = time.monotonic()
                log.warning("the job is waiting: %s", reply.message)
            await asyncio.sleep(_RETRY_SECONDS)

    def _succeeded(self, row: PendingRow, body: dict[str, Any]) -> RowResult:
        body.pop("timings", None)
        result = RowResult(row.line, row.source, 200, body)
        if self._options.json_schema is not None and result.is_cut_off:
            error = {"message": spell_settings(_CUT_JSON_MESSAGE, self._spelling), "type": "incomplete_answer"}
            return replace(result, status=422, body=body | {"error": error})
        return result


class _CrashWatch:
    """Finds a row that kills the process, as by running it out of memory, so that it can fail alone.

    A run marks the job with its first pending row, and clears the mark as it ends. If the next run finds the mark on a
    row that is still the first, the process died with that row unfinished. The next rows then run one at a time.
    """

    def __init__(self, store: JobStore, limit: int | None) -> None:
        self._store, first = store, next(store.pending(limit), None)
        line, crashes = store.metadata().get(_CRASH_MARK) or (None, 0)
        self._line = first and first.line
        self._crashes: int = crashes + 1 if first and line == first.line else 0
        self.has_suspects = self._crashes > 0

    def is_fatal(self, row: PendingRow) -> bool:
        return row.line == self._line and self._crashes >= _FATAL_CRASHES

    def mark(self, row: PendingRow, *, alone: bool) -> None:
        """Call this before the first pending row is sent."""
        crashes = self._crashes if row.line == self._line else 1
        self._store.set_metadata({_CRASH_MARK: [row.line, crashes if alone else 0]})

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        finally:
            with suppress(sqlite3.OperationalError):  # a full disk, which the caller has met already
                self._store.set_metadata({_CRASH_MARK: None})
