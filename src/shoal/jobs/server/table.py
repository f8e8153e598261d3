"""A server's jobs and uploaded files, in SHOAL_HOME/jobs. Several servers may share them.

jobs.sqlite lists both. files/ has the files' contents, and each job has a folder with its store and any input.
"""

import json
import math
import secrets
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from shoal import _host, _storage
from shoal._errors import BusyError, NotFoundError
from shoal._storage import atomic_write
from shoal.jobs.summary import Cause, Progress
from shoal.options import JobOptions
from shoal.service.callers import Caller

_SCHEMA = """
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, kind TEXT NOT NULL, created REAL NOT NULL, status TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX jobs_by_age ON jobs (created);
CREATE INDEX jobs_by_status ON jobs (status);
CREATE TABLE files (
    number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, owner TEXT NOT NULL, value TEXT NOT NULL
)
"""
_MAX_INTEGER = (1 << 63) - 1

Kind = Literal["batch", "sheet"]
# A sheet is a draft until its first start. Only a sheet is paused, and only a batch is cancelled.
Status = Literal["draft", "running", "paused", "cancelling", "cancelled", "done", "failed"]
FileObject = dict[str, Any]  # as OpenAI's API returns it


@dataclass(frozen=True)
class JobRecord:
    id: str
    kind: Kind
    owner: str  # the name of the API key that made it
    status: Status
    created: float = field(default_factory=lambda: time.time())  # no two jobs have the same
    model: str | None = None
    options: JobOptions = field(default_factory=JobOptions)
    run: int = 0  # counts its starts, so that an earlier run's thread can tell that it is over
    progress: Progress = field(default_factory=Progress)
    error: str | None = None
    times: dict[str, int] = field(
        default_factory=dict
    )  # when its first row was sent ("started"), and each later status
    details: dict[str, Any] = field(default_factory=dict)  # what only its kind has; see `batches` and `sheets`

    @property
    def is_active(self) -> bool:
        return self.status in ("running", "cancelling")

    def moved_to(self, status: Status, **changes: Any) -> "JobRecord":
        return replace(self, status=status, times=self.times | {status: int(time.time())}, **changes)

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"options": self.options.given(), "progress": asdict(self.progress)})

    @staticmethod
    def from_json(text: str) -> "JobRecord":
        values = json.loads(text)
        progress = Progress(**values["progress"] | {"causes": [Cause(**each) for each in values["progress"]["causes"]]})
        return JobRecord(**values | {"options": JobOptions(**values["options"]), "progress": progress})


class JobTable:
    """One caller's jobs and files. Another's is treated as one that doesn't exist.

    It is thread-safe, and creates nothing before the first upload.
    """

    def __init__(self, caller: Caller) -> None:
        self.caller, self.folder = caller, _host.home() / "jobs"
        self._path = self.folder / "jobs.sqlite"

    def create_folders(self) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        (self.folder / "files").mkdir(exist_ok=True)

    def store_path(self, id: str) -> Path:
        return self.folder / id / "rows.job"

    def input_path(self, record: JobRecord) -> Path | None:
        """None for a batch, whose rows were copied into its store when it was created."""
        return self.folder / record.id / f"input{record.details['suffix']}" if record.kind == "sheet" else None

    def add(self, record: JobRecord) -> JobRecord:
        """A job that is listed already stays as it is."""
        with self._transaction() as sql:
            while sql.execute("SELECT 1 FROM jobs WHERE created = ?", [record.created]).fetchone():
                record = replace(record, created=record.created + 1e-6)
            values = record.id, record.owner, record.kind, record.created, record.status, record.to_json()
            sql.execute("INSERT OR IGNORE INTO jobs VALUES (?, ?, ?, ?, ?, ?)", values)
        return record

    def get(self, kind: Kind, id: str) -> JobRecord:
        if found := self._select("SELECT record FROM own_jobs WHERE kind = ? AND id = ?", [kind, id]):
            return JobRecord.from_json(found[0])
        raise _no_such_job(kind, id)

    def update(self, record: JobRecord, change: Callable[[JobRecord], JobRecord]) -> JobRecord:
        """Replace a job's record by what `change` makes of its current state, in one transaction."""
        with self._transaction() as sql:
            if not (found := sql.execute("SELECT record FROM own_jobs WHERE id = ?", [record.id]).fetchone()):
                raise _no_such_job(record.kind, record.id)
            if (new := change(old := JobRecord.from_json(found[0]))) != old:
                sql.execute("UPDATE jobs SET status = ?, record = ? WHERE id = ?", [new.status, new.to_json(), new.id])
        return new

    def newest(self, kind: Kind, limit: int, before: float = math.inf) -> list[JobRecord]:
        query = "SELECT record FROM own_jobs WHERE kind = ? AND created < ? ORDER BY created DESC LIMIT ?"
        return list(map(JobRecord.from_json, self._select(query, [kind, before, min(limit, _MAX_INTEGER)])))

    def active(self) -> list[JobRecord]:
        """Oldest first."""
        query = "SELECT record FROM own_jobs WHERE status IN ('running', 'cancelling') ORDER BY created"
        return list(map(JobRecord.from_json, self._select(query, [])))

    def count_with_input(self, file_id: str) -> int:
        query = "SELECT id FROM own_jobs WHERE json_extract(record, '$.details.input_file_id') = ?"
        return len(self._select(query, [file_id]))

    @contextmanager
    def locked(self, record: JobRecord, seconds: float = 60) -> Iterator[JobRecord]:
        """Take sole use of a job's folder, and yield its current record."""
        try:
            with FileLock(self.folder / f"{record.id}.lock", seconds):
                yield self.get(record.kind, record.id)
        except Timeout:
            raise BusyError("this job's rows are in use; try again in a moment") from None

    def delete(self, record: JobRecord) -> None:
        """The record goes last, so that this can be tried again."""
        with self.locked(record):
            self.delete_folder(record.id)
            with self._transaction() as sql:
                _storage.delete(sql, "DELETE FROM jobs WHERE id = ?", [record.id])
        with suppress(OSError):
            (self.folder / f"{record.id}.lock").unlink()

    def delete_folder(self, id: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder / id)

    def content_path(self, file_id: str) -> Path:
        return self.folder / "files" / file_id

    def write_file(
        self, owner: str, name: str, purpose: str, chunks: Iterable[bytes], id: str | None = None
    ) -> FileObject:
        id = id or f"file-{secrets.token_hex(12)}"
        self.create_folders()
        with atomic_write(self.content_path(id)) as out:
            out.writelines(chunks)
            file = {"id": id, "object": "file", "created_at": int(time.time()), "bytes": out.tell(), "filename": name}
        return self.add_file(owner, file | {"purpose": purpose, "status": "processed", "expires_at": None})

    def add_file(self, owner: str, file: FileObject) -> FileObject:
        with self._transaction() as sql:
            sql.execute("REPLACE INTO files (id, owner, value) VALUES (?, ?, ?)", [file["id"], owner, json.dumps(file)])
        return file

    def claim_file(self, id: str, owner: str) -> None:
        """Give a file that has no owner to this one."""
        with self._transaction() as sql:
            sql.execute("UPDATE files SET owner = ? WHERE id = ? AND owner = ''", [owner, id])

    def get_file(self, id: str) -> FileObject:
        if found := self._select("SELECT value FROM own_files WHERE id = ?", [id]):
            return dict(json.loads(found[0]))
        raise NotFoundError(f"no file has the id {id!r:.80}; list them to see which exist")

    def list_files(self, after: str | None, limit: int, *, oldest_first: bool, purpose: str | None) -> list[FileObject]:
        conditions, values = ["1"], []
        if after is not None:
            conditions.append(f"number {'>' if oldest_first else '<'} (SELECT number FROM files WHERE id = ?)")
            values.append(self.get_file(after)["id"])
        if purpose is not None:
            conditions.append("json_extract(value, '$.purpose') = ?")
            values.append(purpose)
        order = f"ORDER BY number {'ASC' if oldest_first else 'DESC'} LIMIT {limit:d}"
        return list(
            map(
                json.loads,
                self._select(f"SELECT value FROM own_files WHERE {' AND '.join(conditions)} {order}", values),
            )
        )

    def delete_file(self, id: str) -> None:
        path = self.content_path(self.get_file(id)["id"])
        with self._transaction() as sql:
            _storage.delete(sql, "DELETE FROM files WHERE id = ?", [id])
        path.unlink(missing_ok=True)

    def _select(self, query: str, values: Sequence[object]) -> list[str]:
        if not self._path.exists():
            return []
        with self._transaction() as sql:
            return [value for (value,) in sql.execute(query, values)]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with (
            _storage.translate_errors(self._path),
            closing(_storage.connect(self._path, b"ShJs", _SCHEMA, exclusive=False)) as sql,
            sql,
        ):
            _storage.view_owned(sql, {"own_jobs": "jobs", "own_files": "files"}, self.caller.owns)
            sql.execute("BEGIN IMMEDIATE")
            yield sql


def _no_such_job(kind: Kind, id: str) -> NotFoundError:
    if kind == "sheet":
        return NotFoundError("there is no such job; it may have been deleted")
    return NotFoundError(f"no batch has the id {id!r:.80}; list them to see which exist")
