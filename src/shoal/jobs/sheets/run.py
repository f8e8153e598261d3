"""One run of a sheet's job, from its start until its rows are answered, it is paused, or the server stops."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from typing import Any

from shoal._errors import (
    BusyError,
    DiskError,
    ModelNotFoundError,
    NotFoundError,
    OutOfMemoryError,
    ShoalError,
    UnavailableError,
)
from shoal.engine.hosting.registry import Lease, Registry
from shoal.engine.requests.request import check_purpose
from shoal.jobs.file_job import FileJob, open_job
from shoal.jobs.identity import model_identity
from shoal.jobs.runner import Sender
from shoal.jobs.sheets.messages import reworded
from shoal.jobs.sheets.store import Progress, Sheet, SheetStore
from shoal.jobs.storage.job_store import RowResult
from shoal.jobs.summary import summarise

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2, 60  # seconds before what stopped a run is tried again


class Run(threading.Thread):
    """`waiting` says why no row is running. It is kept in memory, since a full disk could not record it."""

    def __init__(
        self, sheet: Sheet, store: SheetStore, registry: Registry, sender: Sender, places: threading.Semaphore
    ) -> None:
        super().__init__(name="shoal-sheet", daemon=True)
        assert sheet.task
        self._sheet, self._task, self._store = sheet, sheet.task, store
        self._registry, self._sender, self._places = registry, sender, places
        self._stopped = threading.Event()
        self.waiting: str | None = None

    def stop(self) -> None:
        """The record is left as it is."""
        self._stopped.set()

    def run(self) -> None:
        pause = _SHORTEST_PAUSE
        with suppress(NotFoundError):  # it has been deleted
            while not self._is_over():
                try:
                    self._attempt()
                except ModelNotFoundError:
                    self.waiting = f"it needs {self._task.model}; download that model, or start the server with it"
                except BusyError:
                    self.waiting = None  # another server is running it
                except (DiskError, OSError, OutOfMemoryError, UnavailableError) as error:
                    self.waiting, pause = self._reworded(error), min(2 * pause, _LONGEST_PAUSE)
                except Exception as error:
                    if not isinstance(error, ShoalError):
                        log.exception("%s failed", self._sheet.id)
                    self._update(status="failed", error=self._reworded(error))
                self._stopped.wait(pause)

    def _attempt(self) -> None:
        with ExitStack() as stack:
            name = self._registry.resolve(self._task.model)
            if self._sheet.limit is None:  # someone is waiting for a trial
                while not self._places.acquire(timeout=_CHECK_SECONDS):
                    self.waiting = "earlier jobs are running"
                    if self._is_over():
                        return
                stack.callback(self._places.release)
            sheet = stack.enter_context(self._store.locked(self._sheet.id, _SHORTEST_PAUSE))
            lease = stack.enter_context(closing(self._registry.lease(name, is_background=True)))
            while not (self._is_over() or wait([lease.runner.loaded], _CHECK_SECONDS).done):
                self.waiting = f"{name} is loading"
            if self._is_over():
                return
            lease.runner.loaded.result()
            self.waiting = None
            check_purpose(lease.runner.model, "generate")
            with open_job(
                self._store.input_path(sheet),
                self._store.output_path(sheet),
                self._task.template,
                self._task.settings(),
                reading=self._task.reading(),
                retry_failed=sheet.retry_failed,
            ) as job:
                job.check_model(
                    model_identity(lease.runner.model.path, self._registry.names.options(lease.runner.name))
                )
                job.prepare(lease.runner.model)
                self._answer(job, lease)

    def _answer(self, job: FileJob, lease: Lease) -> None:
        before = progress = _progress(job)
        self._record(progress)
        self._update(retry_failed=False)
        started_at = time.perf_counter()
        with closing(job.run(self._sender, lease.name, self._sheet.limit)) as groups:
            for group in groups:
                self.waiting = lease.runner.outage
                if group:
                    progress = _advanced(progress, group)
                    if answered := progress.completed - before.completed:
                        left = progress.total - progress.completed - progress.failed
                        progress = replace(progress, seconds_left=left * (time.perf_counter() - started_at) / answered)
                    self._record(progress)
                if self._is_over():
                    break
        job.write()
        if not job.counts(self._sheet.limit).pending:
            self._update(status="done")

    def _is_over(self) -> bool:
        return self._stopped.is_set() or not self._is_current(self._store.get(self._sheet.id))

    def _is_current(self, sheet: Sheet) -> bool:
        return sheet.run == self._sheet.run and sheet.status == "running"

    def _update(self, **fields: Any) -> None:
        self._store.update(self._sheet.id, lambda now: fields if self._is_current(now) else {})

    def _record(self, progress: Progress) -> None:
        """Even after a pause, since no other run can begin while this one has the lock."""
        self._store.update(self._sheet.id, lambda _: {"progress": progress})

    def _reworded(self, error: Exception) -> str:
        if isinstance(error, DiskError | OSError):
            return "it can't write its results; it goes on once the server's disk has room"
        if isinstance(error, ShoalError):
            return reworded(error, self._store.input_path(self._sheet), self._sheet.name)
        return "the server failed; its log says why"


def _progress(job: FileJob) -> Progress:
    labels = summarise(job.store.results(), job.settings.choices).counts if job.settings.choices else {}
    return Progress(
        **asdict(job.counts()), cut_off=job.store.count_cut_off(), labels=labels, seconds_left=job.seconds_left()
    )


def _advanced(progress: Progress, group: Sequence[RowResult]) -> Progress:
    answered, labels = [result for result in group if result.status == 200], Counter(progress.labels)
    if labels:
        labels.update(summarise(answered, list(labels)).counts)
    return replace(
        progress,
        completed=progress.completed + len(answered),
        failed=progress.failed + len(group) - len(answered),
        cut_off=progress.cut_off + sum(result.is_cut_off for result in answered),
        labels=dict(labels),
    )
