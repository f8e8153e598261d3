"""Takes uploads, and starts, pauses and deletes their jobs."""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

from shoal._errors import NotFoundError, RequestError
from shoal.engine.hosting.registry import Registry
from shoal.jobs.runner import Sender
from shoal.jobs.sheets.messages import as_request_errors
from shoal.jobs.sheets.run import Run
from shoal.jobs.sheets.store import Progress, Sheet, SheetStore, created_at
from shoal.jobs.sheets.survey import Table, survey
from shoal.jobs.sheets.task import Task

log = logging.getLogger(__name__)

_MAX_RUNNING = 4  # besides trials
_STORED_SUFFIXES = dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), ".csv") | dict.fromkeys((".xlsx", ".xlsm"), ".xlsx")


class SheetJobs:
    def __init__(self, registry: Registry, sender_for: Callable[[str], Sender]) -> None:
        """`sender_for` takes the name of the API key that a job's rows are counted under."""
        self.store = SheetStore()
        self._registry, self._sender_for = registry, sender_for
        self._runs: dict[str, Run] = {}
        self._places, self._lock = threading.Semaphore(_MAX_RUNNING), threading.Lock()

    def resume(self) -> None:
        """Go on with the jobs that were running when a server stopped."""
        for sheet in self.readable(reversed(self.store.ids())):
            if sheet.status == "running":
                self._launch(sheet)

    def stop(self) -> None:
        runs = list(self._runs.values())
        for run in runs:
            run.stop()
        for run in runs:
            run.join(10)

    def readable(self, ids: Iterable[str]) -> Iterator[Sheet]:
        for id in ids:
            try:
                yield self.store.get(id)
            except NotFoundError:
                pass  # it is being added or deleted
            except (OSError, ValueError) as error:
                log.warning("%s can't be read, and is left out: %s", id, error)

    def described(self, sheet: Sheet) -> dict[str, Any]:
        run = self._runs.get(sheet.id)
        waiting = run.waiting if run and sheet.status == "running" else None
        values = {name: value for name, value in asdict(sheet).items() if name != "key_name"}
        return values | {"created_at": created_at(sheet.id), "waiting": waiting}

    def add(self, name: str, content: IO[bytes]) -> Sheet:
        with self._surveyed(name, content) as (upload, tables):
            return self.store.add(name, upload, tables)

    def replace_file(self, id: str, name: str, content: IO[bytes]) -> Sheet:
        """For a file whose failed rows have been put right. The next run reads it, and retries them."""
        with self._surveyed(name, content) as (upload, tables), self._at_rest(id) as sheet:
            if upload.suffix != sheet.suffix:
                raise RequestError(f"this job's file is {sheet.suffix}; save the mended one as that too")
            if sheet.task:
                sheet.task.check(tables)
            self.store.set_input(sheet, upload, tables)
            return self.store.update(id, lambda _: {"name": name, "retry_failed": True})

    def start(
        self, id: str, task: Task, limit: int | None, key_name: str, *, retry_failed: bool, restart: bool
    ) -> Sheet:
        """Answer what is left of the first `limit` rows. Only `restart` drops the answers so far."""
        with self._at_rest(id) as sheet:
            tables = self.store.tables(id)
            with as_request_errors(self.store.input_path(sheet), sheet.name):
                task.check(tables)
            if not (sheet.task and sheet.task.model == task.model):  # a job may wait for the model that it has
                task = replace(task, model=self._registry.resolve(task.model))
            fields = {"status": "running", "task": task, "limit": limit, "key_name": key_name, "error": None}
            if not restart and sheet.task and task.continues(sheet.task):
                fields["retry_failed"] = retry_failed or sheet.retry_failed or task != sheet.task
            elif restart or not sheet.progress.completed:
                self.store.drop_answers(sheet)
                rows = next(table.rows for table in tables if table.sheet == task.sheet)
                fields |= {"retry_failed": False, "progress": Progress(rows)}
            else:
                raise RequestError("this job's answers are to another prompt or model; start again to replace them")
            sheet = self.store.update(id, lambda now: fields | {"run": now.run + 1})
        self._launch(sheet)
        return sheet

    def pause(self, id: str) -> Sheet:
        return self.store.update(id, lambda now: {"status": "paused"} if now.status == "running" else {})

    def delete(self, id: str) -> None:
        if run := self._runs.get(id):
            run.stop()
        with suppress(OSError):  # deleting must work on a full disk
            self.pause(id)  # another server may be running it
        self.store.delete(id)

    def _launch(self, sheet: Sheet) -> None:
        run = Run(sheet, self.store, self._registry, self._sender_for(sheet.key_name), self._places)
        with self._lock:
            run.start()
            self._runs = {id: each for id, each in self._runs.items() if each.is_alive()} | {sheet.id: run}

    @contextmanager
    def _at_rest(self, id: str) -> Iterator[Sheet]:
        def check(sheet: Sheet) -> Sheet:
            if sheet.status == "running":
                raise RequestError("this job is running; pause it first")
            return sheet

        check(self.store.get(id))
        with self.store.locked(id) as sheet:
            yield check(sheet)

    @contextmanager
    def _surveyed(self, name: str, content: IO[bytes]) -> Iterator[tuple[Path, list[Table]]]:
        if not (suffix := _STORED_SUFFIXES.get(PurePosixPath(name).suffix.lower())):
            raise RequestError(f"{name} is not a CSV, TSV or xlsx file; save it as one of those")
        with self.store.received(content, suffix) as upload, as_request_errors(upload, name):
            yield upload, survey(upload)
