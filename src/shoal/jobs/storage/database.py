"""Opens SQLite files that carry their format in `application_id` and its version in `user_version`."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from shoal._errors import DiskError
from shoal.jobs.formats.rows import JobError

_WRITE_ERRORS = "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY"


class LockedError(JobError):
    """Another process holds the file's lock."""


class WriteError(JobError, DiskError):
    """The file's disk is full, or refuses writes."""


def connect(path: Path, magic: bytes, version: int, schema: str, *, exclusive: bool) -> sqlite3.Connection:
    """Create the file if it is new. `magic` is four letters. `exclusive` locks it until the connection closes."""
    application_id = int.from_bytes(magic)
    with translate_errors(path):
        connection = sqlite3.connect(path, timeout=0.5 if exclusive else 30, check_same_thread=False)
        try:
            connection.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if exclusive else 'NORMAL'}")
            with connection:
                connection.execute("BEGIN EXCLUSIVE")
                found = [
                    connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
                ]
                if found == [0, 0] and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                    for statement in (
                        *schema.split(";"),
                        f"PRAGMA application_id = {application_id}",
                        f"PRAGMA user_version = {version}",
                    ):
                        connection.execute(statement)
                elif found[0] != application_id:
                    raise JobError(f"{path} is some other program's database; move it away")
                elif found[1] != version:
                    raise JobError(f"{path} has version {found[1]} and this Shoal reads {version}; upgrade Shoal")
        except BaseException:
            connection.close()
            raise
    return connection


def delete(connection: sqlite3.Connection, statement: str, values: Sequence[object]) -> None:
    """Commits, with no earlier change pending. Where the disk has no room for its journal, that is kept in memory."""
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
    """Turn the SQLite errors that a user can fix into JobErrors."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            raise LockedError(f"another run is using {path}; wait for it, or choose another output") from None
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise JobError(f"{path} is damaged or is not Shoal's ({error}); move it away to start again") from None
        if name.startswith(_WRITE_ERRORS):
            raise WriteError(
                f"can't write {path} ({error}); once its folder has free space and is writable, run this again"
            ) from None
        raise
