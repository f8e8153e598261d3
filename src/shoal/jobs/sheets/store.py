"""A server's sheets, in SHOAL_HOME/sheets/1. Several servers may share it.

Each has a folder with the upload, its tables, its record, and the output and store of its `file_job`.
"""

import json
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Literal

from filelock import FileLock, Timeout

from shoal import _host
from shoal._errors import BusyError, NotFoundError
from shoal.jobs.file_job import store_path
from shoal.jobs.sheets.survey import Table
from shoal.jobs.sheets.task import Task
from shoal.jobs.storage.atomic_write import atomic_write

VERSION = 1
_ID = re.compile(r"sheet_(\d{16})_[0-9a-f]{8}")  # with the microsecond of its upload


@dataclass(frozen=True)
class Progress:
    total: int = 0
    completed: int = 0
    failed: int = 0
    cut_off: int = 0
    labels: dict[str, int] = field(default_factory=dict)
    seconds_left: float | None = None  # for all the rows that are left


@dataclass(frozen=True)
class Sheet:
    id: str
    name: str  # as it was uploaded; never part of a path
    suffix: str
    status: Literal["draft", "running", "paused", "done", "failed"] = "draft"  # a trial is done with rows left
    task: Task | None = None
    run: int = 0  # counts its starts, so that an earlier one's thread can tell that it is over
    limit: int | None = None
    retry_failed: bool = False  # asked for, and not yet begun
    key_name: str = ""
    progress: Progress = field(default_factory=Progress)
    error: str | None = None


def created_at(id: str) -> float:
    return int(id.split("_")[1]) / 1e6


class SheetStore:
    """Thread-safe. Nothing is created before the first upload."""

    def __init__(self) -> None:
        self._folder = _host.home() / "sheets" / str(VERSION)

    def input_path(self, sheet: Sheet) -> Path:
        return self._folder / sheet.id / f"input{sheet.suffix}"

    def output_path(self, sheet: Sheet) -> Path:
        return self._folder / sheet.id / "output.csv"

    def ids(self) -> list[str]:
        """Newest first."""
        return sorted((path.name for path in self._folder.glob("sheet_*") if _ID.fullmatch(path.name)), reverse=True)

    def get(self, id: str) -> Sheet:
        values = self._read(id, "sheet.json")
        task = values["task"] and Task(**values["task"])
        return Sheet(**values | {"task": task, "progress": Progress(**values["progress"])})

    def tables(self, id: str) -> list[Table]:
        return Table.load(self._read(id, "tables.json"))

    @contextmanager
    def received(self, content: IO[bytes], suffix: str) -> Iterator[Path]:
        """The upload as a file, which is deleted unless `add` or `set_input` takes it."""
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        path = self._folder / f"upload_{secrets.token_hex(8)}{suffix}"
        try:
            with atomic_write(path) as file:
                shutil.copyfileobj(content, file)
            yield path
        finally:
            path.unlink(missing_ok=True)

    def add(self, name: str, upload: Path, tables: list[Table]) -> Sheet:
        id = f"sheet_{time.time_ns() // 1000}_{secrets.token_hex(4)}"
        sheet = Sheet(id, name, upload.suffix, progress=Progress(tables[0].rows))
        (self._folder / id).mkdir()
        try:
            self.set_input(sheet, upload, tables)
            self._write(id, "sheet.json", asdict(sheet))
        except OSError:
            shutil.rmtree(self._folder / id)
            raise
        return sheet

    def update(self, id: str, changes: Callable[[Sheet], dict[str, Any]]) -> Sheet:
        """Give the record the fields that `changes` returns for its current state, with no other change in between."""
        self.get(id)
        with FileLock(self._folder / "records.lock"):
            before = self.get(id)
            if (sheet := replace(before, **changes(before))) != before:
                self._write(id, "sheet.json", asdict(sheet))
        return sheet

    @contextmanager
    def locked(self, id: str, seconds: float = 60) -> Iterator[Sheet]:
        """Sole use of a sheet's input and answers."""
        self.get(id)
        try:
            with FileLock(self._folder / f"{id}.lock", seconds):
                yield self.get(id)
        except Timeout:
            raise BusyError("this job's rows are in use; try again in a moment") from None

    def drop_answers(self, sheet: Sheet) -> None:
        self.output_path(sheet).unlink(missing_ok=True)
        store_path(self.output_path(sheet)).unlink(missing_ok=True)

    def delete(self, id: str) -> None:
        with self.locked(id):
            shutil.rmtree(self._folder / id)
        with suppress(OSError):
            (self._folder / f"{id}.lock").unlink()

    def set_input(self, sheet: Sheet, upload: Path, tables: list[Table]) -> None:
        self._write(sheet.id, "tables.json", [asdict(table) for table in tables])
        upload.replace(self.input_path(sheet))

    def _read(self, id: str, name: str) -> Any:
        with suppress(FileNotFoundError):
            if _ID.fullmatch(id):
                return json.loads((self._folder / id / name).read_bytes())
        raise NotFoundError("there is no such job; it may have been deleted")

    def _write(self, id: str, name: str, value: object) -> None:
        with atomic_write(self._folder / id / name) as file:
            file.write(json.dumps(value).encode())
