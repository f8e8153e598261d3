"""A server's files and batches, in SHOAL_HOME/batches. Several servers may share it.

shelf.sqlite lists both, as OpenAI's API objects. files/ has the files' contents, and jobs/ a JobStore for each batch.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection
from typing import Any, Literal

from shoal import _host
from shoal._errors import NotFoundError
from shoal.jobs.storage import database
from shoal.jobs.storage.atomic_write import atomic_write

VERSION = 1
_SCHEMA = """
CREATE TABLE objects (number INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, value TEXT NOT NULL)
"""

ApiObject = dict[str, Any]  # a file or a batch, as the API returns it
ObjectKind = Literal["file", "batch"]
ENDED = ("completed", "failed", "cancelled")  # a batch's final statuses

# A batch's `created_at` is in whole seconds. A fraction from its row number tells those of one second apart.
_CREATED = "json_extract(value, '$.created_at') + number % 1000000 / 1e6"
_MAX_INTEGER = (1 << 63) - 1


class BatchStore:
    """Thread-safe. Nothing is created before the first file is added."""

    def __init__(self) -> None:
        self._folder = _host.home() / "batches"
        self._path = self._folder / "shelf.sqlite"

    def content_path(self, file: ApiObject) -> Path:
        return self._folder / "files" / str(file["id"])

    def job_path(self, batch: ApiObject) -> Path:
        return self._folder / "jobs" / str(batch["id"])

    def result_path(self, batch: ApiObject, kind: str) -> Path | None:
        """`kind` is output or error. None if the batch has no such file, or it has been deleted."""
        id = batch[f"{kind}_file_id"]
        return path if id and (path := self.content_path({"id": id})).exists() else None

    def result_lines(self, batch: ApiObject, kind: str) -> Iterator[ApiObject]:
        if path := self.result_path(batch, kind):
            with suppress(FileNotFoundError), path.open("rb") as file:
                yield from map(json.loads, file)

    def add_file(self, name: str, purpose: str, chunks: Iterable[bytes], id: str | None = None) -> ApiObject:
        file: ApiObject = {
            "id": id or f"file-{secrets.token_hex(12)}",
            "object": "file",
            "created_at": int(time.time()),
        }
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        for part in ("files", "jobs"):
            (self._folder / part).mkdir(exist_ok=True)
        with atomic_write(self.content_path(file)) as out:
            out.writelines(chunks)
            file |= {
                "bytes": out.tell(),
                "filename": name,
                "purpose": purpose,
                "status": "processed",
                "expires_at": None,
            }
        return self.add(file)

    def delete_file(self, id: str) -> None:
        file = self.get("file", id)
        with self._transaction() as sql:
            database.delete(sql, "DELETE FROM objects WHERE id = ?", [id])
        self.content_path(file).unlink(missing_ok=True)

    def delete_batch(self, batch: ApiObject) -> None:
        """With its files, but for an input that another batch has too. The batch goes last, so this can be retried."""
        shares_input = "id != ? AND json_extract(value, '$.input_file_id') = ? LIMIT 1"
        is_shared = self._select("batch", shares_input, [batch["id"], batch["input_file_id"]])
        kinds = ("output", "error") if is_shared else ("output", "error", "input")
        for id in filter(None, (batch[f"{kind}_file_id"] for kind in kinds)):
            with suppress(NotFoundError):
                self.delete_file(id)
        self.job_path(batch).unlink(missing_ok=True)
        with self._transaction() as sql:
            database.delete(sql, "DELETE FROM objects WHERE id = ?", [batch["id"]])

    def add(self, value: ApiObject) -> ApiObject:
        with self._transaction() as sql:
            sql.execute("REPLACE INTO objects (id, value) VALUES (?, ?)", [value["id"], json.dumps(value)])
        return value

    def get(self, kind: ObjectKind, id: str) -> ApiObject:
        if found := self._select(kind, "id = ?", [id]):
            return found[0]
        raise _not_found(kind, id)

    def update(self, id: str, changes: Callable[[ApiObject], ApiObject]) -> ApiObject:
        """In one transaction, merge into a batch the fields that `changes` returns for its current state."""
        with self._transaction() as sql:
            if not (found := sql.execute("SELECT value FROM objects WHERE id = ?", [id]).fetchone()):
                raise _not_found("batch", id)
            batch: ApiObject = json.loads(found[0])
            if (new := batch | changes(batch)) != batch:
                sql.execute("UPDATE objects SET value = ? WHERE id = ?", [json.dumps(new), id])
        return new

    def list_page(
        self, kind: ObjectKind, after: str | None, limit: int, *, oldest_first: bool = False, purpose: str | None = None
    ) -> list[ApiObject]:
        conditions, values = ["1"], []
        if after is not None:
            conditions.append(f"number {'>' if oldest_first else '<'} (SELECT number FROM objects WHERE id = ?)")
            values.append(self.get(kind, after)["id"])
        if purpose is not None:
            conditions.append("json_extract(value, '$.purpose') = ?")
            values.append(purpose)
        order = f"ORDER BY number {'ASC' if oldest_first else 'DESC'} LIMIT {limit:d}"
        return self._select(kind, f"{' AND '.join(conditions)} {order}", values)

    def batches_before(self, moment: float | None, limit: int) -> list[ApiObject]:
        """Newest first, each with a fraction in its `created_at` that makes it unique."""
        if not self._path.exists():
            return []
        query = f"""
            SELECT value, {_CREATED} AS created FROM objects
            WHERE id GLOB 'batch*' AND (:moment IS NULL OR created < :moment)
            ORDER BY created DESC LIMIT :limit
        """
        with self._transaction() as sql:
            found = sql.execute(query, {"moment": moment, "limit": min(limit, _MAX_INTEGER)})
            return [json.loads(value) | {"created_at": created} for value, created in found]

    def unfinished(self) -> list[ApiObject]:
        return self._select("batch", f"json_extract(value, '$.status') NOT IN {ENDED} ORDER BY number", [])

    def _select(self, kind: ObjectKind, rest: str, values: list[str]) -> list[ApiObject]:
        if not self._path.exists():
            return []
        with self._transaction() as sql:
            found = sql.execute(f"SELECT value FROM objects WHERE id GLOB '{kind}*' AND {rest}", values)
            return [json.loads(value) for (value,) in found]

    @contextmanager
    def _transaction(self) -> Iterator[Connection]:
        with (
            database.translate_errors(self._path),
            closing(database.connect(self._path, b"ShSf", VERSION, _SCHEMA, exclusive=False)) as sql,
            sql,
        ):
            sql.execute("BEGIN IMMEDIATE")
            yield sql


def _not_found(kind: ObjectKind, id: str) -> NotFoundError:
    return NotFoundError(f"no {kind} has the id {id!r:.80}; list them to see which exist")
