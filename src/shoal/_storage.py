"""Durable storage: replacing a file atomically, and SQLite files that carry their format and its version."""

import os
import sqlite3
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from shoal._errors import DiskError, ShoalError

_WRITE_ERRORS = "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY"


Migration = Callable[[sqlite3.Connection], None]


class StorageError(ShoalError):
    """A stored file is damaged, is not Shoal's, or is from a later release."""

    code = "storage_error"


class LockedError(StorageError):
    """Another process holds the file's lock."""

    code = "locked"


def connect(
    path: Path, magic: bytes, schema: str, migrations: Sequence[Migration] = (), *, exclusive: bool
) -> sqlite3.Connection:
    """Open a database, creating it or bringing it up to date in one transaction.

    `magic` is four letters, kept in `application_id`. `user_version` starts at 1, and each of `migrations` raises it by
    one. `schema` is that of the latest version. `exclusive` locks the file until the connection closes.
    """
    application_id, latest = int.from_bytes(magic), len(migrations) + 1
    with translate_errors(path), ExitStack() as on_error:
        sql = sqlite3.connect(path, timeout=0.5 if exclusive else 30, check_same_thread=False)
        on_error.callback(sql.close)
        sql.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if exclusive else 'NORMAL'}")
        with sql:
            sql.execute("BEGIN EXCLUSIVE")
            found_id, version = (
                sql.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
            )
            if (found_id, version) == (0, 0) and not sql.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in (*schema.split(";"), f"PRAGMA application_id = {application_id}"):
                    sql.execute(statement)
            elif found_id != application_id:
                raise StorageError(f"{path} is some other program's database; move it away")
            elif not 1 <= version <= latest:
                raise StorageError(f"{path} has version {version} and this Shoal reads up to {latest}; upgrade Shoal")
            else:
                for migrate in migrations[version - 1 :]:
                    migrate(sql)
            if version != latest:
                sql.execute(f"PRAGMA user_version = {latest}")
        on_error.pop_all()
    return sql


def view_owned(connection: sqlite3.Connection, views: Mapping[str, str], owns: Callable[[str], bool]) -> None:
    """Give a connection a view of each table, by the view's name, with only the rows whose `owner` passes `owns`."""
    connection.create_function("owns", 1, owns, deterministic=True)
    connection.execute("PRAGMA temp_store = MEMORY")  # so that it works on a full disk
    for view, table in views.items():
        connection.execute(f"CREATE TEMP VIEW {view} AS SELECT * FROM {table} WHERE owns(owner)")


def delete(connection: sqlite3.Connection, statement: str, values: Sequence[object]) -> None:
    """Run and commit a DELETE, even on a full disk, where its journal is kept in memory. No change may be pending."""
    try:
        with connection:
            connection.execute(statement, values)
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith(_WRITE_ERRORS):
            raise
        connection.execute("PRAGMA journal_mode = MEMORY")
        with connection:
            connection.execute(statement, values)


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Turn the SQLite errors that a user can fix into Shoal's own."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            raise LockedError(f"another run is using {path}; wait for it, or choose another output") from None
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise StorageError(f"{path} is damaged or is not Shoal's ({error}); move it away to start again") from None
        if name.startswith(_WRITE_ERRORS):
            raise DiskError(
                f"can't write {path} ({error}); once its folder has free space and is writable, run this again"
            ) from None
        raise


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success. Nobody else may write `path` meanwhile."""
    partial = path.with_name(f".{path.name}.shoal-partial")
    try:
        with partial.open("w+b") as file:
            if path.exists():
                partial.chmod(path.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace(partial: Path, path: Path) -> Path:
    """Windows refuses while anyone has the file open, as another thread or a virus scanner may for a moment."""
    for _ in range(100 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            return partial.replace(path)
        time.sleep(0.02)
    return partial.replace(path)
