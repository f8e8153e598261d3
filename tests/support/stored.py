"""What earlier releases stored. The samples must never be regenerated."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

STORED = Path(__file__).parents[1] / "expected/stored"


def restore(name, path):
    """A database, from its dump."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as sql:
        sql.executescript(f"PRAGMA synchronous = OFF; {(STORED / name).read_text()}")


def restore_home(home):
    """See `tests.expected.make_released_home`."""
    shutil.copytree(STORED / "released-home", home, dirs_exist_ok=True)
    for dump in list(home.rglob("*.sql")):
        restore(dump, dump.with_suffix(""))
        dump.unlink()
    return home
