"""SQLite files that say what they are, and which version of it."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.jobs.formats.rows import JobError


class LockedError(JobError):
    """Another process has the file."""


def connect(path: Path, kind: bytes, version: int, schema: str, *, exclusive: bool) -> sqlite3.Connection:
    """`kind` is four letters. An exclusive file is this connection's until it closes or its process ends."""
    mark = int.from_bytes(kind)
    with explained(path):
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
                        f"PRAGMA application_id = {mark}",
                        f"PRAGMA user_version = {version}",
                    ):
                        connection.execute(statement)
                elif found[0] != mark:
                    raise JobError(f"{path} is some other program's database; move it away")
                elif found[1] != version:
                    raise JobError(f"{path} has version {found[1]} and this Shoal reads {version}; upgrade Shoal")
        except BaseException:
            connection.close()
            raise
    return connection


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            raise LockedError(f"another run is using {path}; wait for it, or choose another output") from None
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise JobError(f"{path} is damaged or is not Shoal's ({error}); move it away to start again") from None
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_READONLY")):
            raise JobError(
                f"can't write {path} ({error}); once its folder has room and may be written, run this again"
            ) from None
        raise
