"""Runs the jobs in a server's table, each on a thread of its own, through any restarts and to their end."""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from shoal._errors import (
    BusyError,
    DiskError,
    NotFoundError,
    OutOfMemoryError,
    ShoalError,
    Spelling,
    UnavailableError,
    spell_settings,
)
from shoal._storage import LockedError
from shoal.engine.request import check_purpose
from shoal.jobs.formats.outputs import OutputLayout
from shoal.jobs.job import JobChangedError, open_job
from shoal.jobs.run import run_job
from shoal.jobs.server.migration import migrate_jobs
from shoal.jobs.server.table import JobRecord, JobTable
from shoal.jobs.store import RowResult, open_store
from shoal.jobs.summary import Progress, ProgressCounter
from shoal.options import SERVER_FLAGS
from shoal.service.call import Service
from shoal.service.callers import Caller
from shoal.service.registry import Registry

log = logging.getLogger(__name__)

_MAX_RUNNING = 4  # for each key, besides trials, which someone is waiting for
_POLL_SECONDS = 2  # how often to look for jobs that another server has added or released
_LOCK_SECONDS = 0.5
_LONGEST_BACK_OFF = 60  # seconds before a job that has stopped, as on a full disk, is tried again
_PAGE_WORDS = {
    "template": "the prompt",
    "system": "the system message",
    "choices": "the list of labels",
    "sheet": "the sheet",
    "header_row": "the header line",
    "separator": "the separator",
    "encoding": "the encoding",
    "max_tokens": "the length limit",
    "temperature": "the temperature",
    "restart": "“Start again”",
    "retry_failed": "“Retry”",
}


@dataclass(frozen=True)
class _BackOff:
    """Why a job has stopped for a while. It is kept in memory, since a full disk could not record it."""

    reason: str | None  # None if another server is running the job
    seconds: float
    until: float


class _RevokedError(Exception):
    """A running job's key is revoked. The job goes on if a key of that name is added again."""


class Supervisor:
    def __init__(self, registry: Registry, service: Service, find_caller: Callable[[str], Caller | None]) -> None:
        """`find_caller` takes a job's owner, and returns None if that key is revoked. Its jobs then wait."""
        self.registry, self._service, self._find_caller = registry, service, find_caller
        self._table = JobTable(Caller())  # every key's
        self._workers: dict[str, tuple[JobRecord, threading.Thread]] = {}
        self._back_offs: dict[tuple[str, int], _BackOff] = {}  # by job and run
        self._deleting: set[str] = set()
        self._wake, self._is_stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._serve, name="shoal-jobs", daemon=True)

    def start(self) -> None:
        migrate_jobs(self._table)
        self._thread.start()

    def stop(self) -> None:
        """Unfinished jobs go on at the next start."""
        self._is_stopping = True
        self._wake.set()
        self._thread.join()
        for _, worker in list(self._workers.values()):
            worker.join(10)

    def wake(self) -> None:
        """Look at the table now, and end any back-off: a job has been added or changed, or disk space was freed."""
        self._back_offs = {key: replace(each, until=0) for key, each in self._back_offs.copy().items()}
        self._wake.set()

    def delete(self, record: JobRecord) -> None:
        """Stop a job and delete it. This works on a full disk."""
        self._deleting.add(record.id)
        try:
            with suppress(DiskError):  # another server may be running it
                self._table.update(record, lambda now: now.moved_to("paused") if now.is_active else now)
            self._table.delete(record)
        finally:
            self._deleting.discard(record.id)
        self.wake()

    def waiting(self, record: JobRecord) -> str | None:
        """Why a job that should be running is not."""
        if record.is_active and (back_off := self._back_offs.get((record.id, record.run))):
            return back_off.reason
        if record.status != "running" or not record.model:
            return None
        if not self._has_model(record):
            return f"it needs {record.model}; download that model, or start the server with it"
        if record.id not in self._workers and not self._has_place(record):
            return f"{_MAX_RUNNING} earlier jobs are running"
        model = self.registry.names.adapters.get(record.model, record.model)
        if model in self.registry.loading():
            return f"{model} is {'loading' if self.registry.is_downloaded(model) else 'downloading'}"
        outage = next((runner.outage for runner in self.registry.runners() if runner.name == model), None)
        return outage and self.registry.for_client(outage)

    def _serve(self) -> None:
        while not self._is_stopping:
            try:
                for record in self._table.active():
                    if self._can_start(record):
                        worker = threading.Thread(target=self._work, args=[record], name="shoal-job", daemon=True)
                        self._workers[record.id] = record, worker
                        worker.start()
            except (ShoalError, OSError) as error:
                log.warning("jobs can't run: %s", error)
            self._wake.wait(_POLL_SECONDS)
            self._wake.clear()

    def _can_start(self, record: JobRecord) -> bool:
        back_off = self._back_offs.get((record.id, record.run))
        if (
            record.id in self._workers
            or record.id in self._deleting
            or (back_off and time.monotonic() < back_off.until)
        ):
            return False
        return record.status == "cancelling" or (self._has_model(record) and self._has_place(record))

    def _has_place(self, record: JobRecord) -> bool:
        running = sum(_takes_a_place(each) and each.owner == record.owner for each, _ in list(self._workers.values()))
        return running < _MAX_RUNNING or not _takes_a_place(record)

    def _has_model(self, record: JobRecord) -> bool:
        """Whether the job's owner may run its model."""
        with suppress(ShoalError):
            if caller := self._find_caller(record.owner):
                return not record.model or self.registry.resolve(record.model, caller) == record.model
        return False

    def _work(self, record: JobRecord) -> None:
        try:
            with self._table.locked(record, _LOCK_SECONDS) as record:
                if record.is_active:  # another server may have ended it meanwhile
                    self._run_to_end(record)
            self._back_offs.pop((record.id, record.run), None)
        except NotFoundError:  # it has been deleted
            pass
        except Exception as error:
            self._back_off(record, error)
        finally:
            del self._workers[record.id]
            self._wake.set()

    def _run_to_end(self, record: JobRecord) -> None:
        """Raises if the job has to wait. Any other error fails it."""
        failure = None
        try:
            if record.status == "running":
                self._run(record)
        except _RevokedError:
            return
        except Exception as error:
            # Memory comes free when another model's users are done, and otherwise never.
            is_short_of_memory = isinstance(error, OutOfMemoryError) and self.registry.is_in_use
            if is_short_of_memory or isinstance(
                error, DiskError | OSError | BusyError | UnavailableError | LockedError
            ):
                raise
            failure = self._message(record, error)
        current = self._table.get(record.kind, record.id)
        if self._is_stopping or record.id in self._deleting or not (current.is_active and current.run == record.run):
            return
        results = self._publish_results(current) if record.kind == "batch" else current

        def ended(now: JobRecord) -> JobRecord:
            if not (now.is_active and now.run == record.run):
                return now
            now = replace(now, progress=results.progress, details=results.details)
            if now.status == "cancelling":
                return now.moved_to("cancelled")
            return now.moved_to("failed", error=failure) if failure else now.moved_to("done")

        self._table.update(record, ended)
        if record.kind == "batch":  # its results are in files now
            self._table.delete_folder(record.id)

    def _run(self, record: JobRecord) -> None:
        """Returns when the rows are answered, the job is paused, cancelled or deleted, or the server stops."""
        path = self._table.store_path(record.id)
        path.parent.mkdir(exist_ok=True)
        with open_job(path, self._table.input_path(record), record.options) as job:
            if not record.model:  # every row is invalid
                return job.add_results([RowResult.rejected(row, row.error or "") for row in job.store.pending()])
            counter, caller = None, self._caller_of(record)
            with closing(run_job(job, self._service, record.model, caller, _spelling(record))) as updates:
                for update in updates:
                    if update.runner and not counter:
                        if record.kind == "sheet":
                            check_purpose(update.runner.model, "generate")
                        counter = ProgressCounter(job.store, record.options.choices, job.seconds_left())
                        self._table.update(record, _started)
                    if counter and update.results:
                        counter.add(update.results)
                        self._back_offs.pop((record.id, record.run), None)
                    if not self._record_progress(record, counter.progress if counter else None):
                        return
                    self._caller_of(record)

    def _caller_of(self, record: JobRecord) -> Caller:
        if caller := self._find_caller(record.owner):
            return caller
        raise _RevokedError

    def _record_progress(self, record: JobRecord, progress: Progress | None) -> bool:
        """Returns whether the run should go on. No other can begin meanwhile, since this one has the job's lock."""
        if record.id in self._deleting:
            return False
        now = self._table.update(record, lambda now: replace(now, progress=progress or now.progress))
        return now.status == "running" and not self._is_stopping

    def _publish_results(self, batch: JobRecord) -> JobRecord:
        """Write a batch's output file and error file, and return its record with their ids and its final counts."""
        files, path = {}, self._table.store_path(batch.id)
        if not path.exists():
            return batch
        with open_store(path) as store:
            if metadata := store.metadata():
                layout, progress = OutputLayout(metadata), ProgressCounter(store, ()).progress
                for kind, count in (("output", progress.completed), ("error", progress.failed)):
                    if count:
                        lines = (
                            layout.line(each) for each in store.results() if (each.status == 200) == (kind == "output")
                        )
                        name, id = f"{batch.id}_{kind}.jsonl", f"file-{batch.id.removeprefix('batch_')}-{kind}"
                        files[f"{kind}_file_id"] = self._table.write_file(batch.owner, name, "batch_output", lines, id)[
                            "id"
                        ]
                return replace(batch, progress=progress, details=batch.details | files)
        return batch

    def _back_off(self, record: JobRecord, error: Exception) -> None:
        last = self._back_offs.get((record.id, record.run))
        reason = None if isinstance(error, BusyError | LockedError) else self._message(record, error)
        seconds = min(2 * last.seconds, _LONGEST_BACK_OFF) if last and reason else _POLL_SECONDS
        self._back_offs[record.id, record.run] = _BackOff(reason, seconds, time.monotonic() + seconds)
        if reason and not (last and last.reason == reason):
            log.warning("%s has stopped, and will be tried again: %s", record.id, error)

    def _message(self, record: JobRecord, error: Exception) -> str:
        if isinstance(error, DiskError | OSError):
            return "it can't write its results; it goes on once the server's disk has room"
        if not isinstance(error, ShoalError):
            log.error("%s failed", record.id, exc_info=error)
            return "the server failed; its log says why"
        if path := self._table.input_path(record):
            return self.registry.without_paths(in_page_words(error, path, record.details["name"]))
        text = (
            f"{error.cause}; send the rows that are left as a new batch"
            if isinstance(error, JobChangedError)
            else str(error)
        )
        return self.registry.for_client(text)


@dataclass(frozen=True)
class CallerJobs:
    """One caller's access to a server's jobs."""

    supervisor: Supervisor
    caller: Caller

    @cached_property
    def table(self) -> JobTable:
        return JobTable(self.caller)


def in_page_words(error: ShoalError, path: Path, name: str) -> str:
    """A sheet's error, with the dashboard's names for settings. `name` is the user's name for the file at `path`."""
    return spell_settings(str(error), _page_spelling).replace(str(path), name).replace(f"{path.parent}{os.sep}", "")


def _page_spelling(name: str, value: str | None) -> str | None:
    return _PAGE_WORDS.get(name) or SERVER_FLAGS(name, value)


def _spelling(record: JobRecord) -> Spelling:
    return _page_spelling if record.kind == "sheet" else SERVER_FLAGS


def _takes_a_place(record: JobRecord) -> bool:
    return record.status == "running" and record.options.limit is None


def _started(record: JobRecord) -> JobRecord:
    """The store has taken in any retry by now."""
    times = {"started": int(time.time())} | record.times
    return replace(record, times=times, options=record.options.replace(retry_failed=False))
