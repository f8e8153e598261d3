"""Moves jobs from where earlier releases stored them, SHOAL_HOME/batches and SHOAL_HOME/sheets/1, into the job table.

A job's files move first, then its record is added, and only then is the old record deleted. Each step can be repeated,
so a crash loses nothing. A job that can't move, as while an older server runs it, is tried again at the next start.

Those releases recorded a key only for a sheet that had been started and a batch that had not ended. Such a job goes to
its key, with its files. All else has no owner, and so is the admins'.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from shoal import _storage
from shoal._errors import ShoalError
from shoal.jobs.server.table import JobRecord, JobTable, Status
from shoal.jobs.store import open_store
from shoal.jobs.summary import Causes, Progress
from shoal.options import JobOptions

log = logging.getLogger(__name__)

_BATCH_STATUSES: dict[str, Status] = {"validating": "running", "in_progress": "running", "completed": "done"}
_BATCH_TIMES = {"started": "in_progress", "done": "completed"} | {n: n for n in ("failed", "cancelling", "cancelled")}
_BATCH_DETAILS = ("endpoint", "input_file_id", "completion_window", "metadata", "output_file_id", "error_file_id")


def migrate_jobs(table: JobTable) -> None:
    batches, sheets = table.folder.parent / "batches", table.folder.parent / "sheets" / "1"
    if not ((batches / "shelf.sqlite").exists() or sheets.exists()):
        return
    with _or_later("stored jobs"):
        table.create_folders()
        with FileLock(table.folder / "migration.lock"):
            for folder in sorted(path.parent for path in sheets.glob("sheet_*/sheet.json")):
                with _or_later(folder.name), FileLock(folder.with_name(f"{folder.name}.lock"), timeout=0):
                    _migrate_sheet(table, folder)
            if sheets.exists() and not any(sheets.glob("sheet_*/sheet.json")):
                shutil.rmtree(sheets)
                with suppress(OSError):
                    sheets.parent.rmdir()
            if (batches / "shelf.sqlite").exists():
                _migrate_batches(table, batches)


@contextmanager
def _or_later(name: str) -> Iterator[None]:
    try:
        yield
    except (ShoalError, OSError, ValueError, LookupError, TypeError) as error:
        log.warning("%s can't be moved to the new format, and will be tried again at the next start: %s", name, error)


def _migrate_sheet(table: JobTable, folder: Path) -> None:
    old = json.loads((folder / "sheet.json").read_bytes())
    task = old["task"] or {}
    options = JobOptions(
        **{name: task[name] for name in ("template", "sheet", "system", "choices") if task},
        sampling={name: task[name] for name in ("max_tokens", "temperature") if task.get(name) is not None},
        limit=old["limit"],
        retry_failed=old["retry_failed"],
    )
    record = JobRecord(
        id=folder.name,
        kind="sheet",
        owner=old["key_name"],
        status=old["status"],
        created=int(folder.name.split("_")[1]) / 1e6,
        model=task.get("model"),
        options=options,
        run=old["run"],
        progress=Progress(**old["progress"]),
        error=old["error"],
        details={"name": old["name"], "suffix": old["suffix"]},
    )
    _move_store(folder / "output.csv.job", table.store_path(record.id))
    for name in (f"input{old['suffix']}", "tables.json"):
        _move(folder / name, table.folder / record.id / name)
    table.add(record)
    shutil.rmtree(folder)  # what is left is the record, and an output that the store can write again


def _migrate_batches(table: JobTable, folder: Path) -> None:
    path = folder / "shelf.sqlite"
    with _storage.translate_errors(path), closing(_storage.connect(path, b"ShSf", "", exclusive=False)) as sql:
        # Files go first, since a batch's causes of failure are read from its error file.
        for number, id, text in sql.execute("SELECT * FROM objects ORDER BY id GLOB 'batch*', number").fetchall():
            with _or_later(id):
                if id.startswith("batch"):
                    _migrate_batch(table, folder, number, json.loads(text))
                else:
                    _move(folder / "files" / id, table.content_path(id))
                    table.add_file("", json.loads(text))
                _storage.delete(sql, "DELETE FROM objects WHERE id = ?", [id])
        is_empty = not sql.execute("SELECT 1 FROM objects").fetchone()
    if is_empty:
        shutil.rmtree(folder)


def _migrate_batch(table: JobTable, folder: Path, number: int, old: dict[str, Any]) -> None:
    path, owner, causes = table.store_path(old["id"]), "", Causes()
    _move_store(folder / "jobs" / old["id"], path)
    if path.exists():
        with open_store(path) as store:
            owner = store.metadata().get("key_name", "")
    if old["error_file_id"] and (errors := table.content_path(old["error_file_id"])).exists():
        with errors.open("rb") as file:
            for error in (json.loads(line)["error"] for line in file):
                causes.add(error["line"], error["message"].removeprefix(f"line {error['line']}: "))
    record = JobRecord(
        id=old["id"],
        kind="batch",
        owner=owner,
        status=_BATCH_STATUSES.get(old["status"], old["status"]),
        created=old["created_at"] + number % 1_000_000 / 1e6,  # it was in whole seconds
        model=old["model"],
        progress=Progress(**old["request_counts"], causes=causes.most_common()),
        error=old["errors"] and old["errors"]["data"][0]["message"],
        times={name: old[f"{theirs}_at"] for name, theirs in _BATCH_TIMES.items() if old[f"{theirs}_at"]},
        details={name: old[name] for name in _BATCH_DETAILS},
    )
    for file_id in filter(None, (old[f"{kind}_file_id"] for kind in ("input", "output", "error"))):
        table.claim_file(file_id, owner)
    table.add(record)


def _move_store(old: Path, new: Path) -> None:
    """Opening a store raises if it is in use, and takes in the journal that a killed process left beside it."""
    if old.exists():
        with open_store(old):
            pass
        _move(old, new)


def _move(old: Path, new: Path) -> None:
    if old.exists():
        new.parent.mkdir(exist_ok=True)
        shutil.move(old, new)
