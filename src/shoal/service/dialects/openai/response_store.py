"""Stored responses, in SHOAL_HOME/responses. Several servers may share them.

A response holds only the items that it added, and names the one before it. So a conversation takes space in
proportion to its length, and deleting a response deletes its text.
"""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

from pydantic_core import from_json, to_json

from shoal import _storage
from shoal._errors import NotFoundError, RequestError
from shoal._host import home
from shoal.service.callers import Caller

MAX_BYTES = 256 << 20  # for each API key
MAX_DAYS = 30  # since a response was made, or last continued
_ROW_BYTES = 100  # about what a row takes besides its JSON

_BY_OWNER = "CREATE INDEX responses_by_owner ON responses (owner, used, size)"
_SCHEMA = f"""
CREATE TABLE responses (
    id TEXT PRIMARY KEY, previous TEXT, used REAL NOT NULL, body BLOB NOT NULL, owner TEXT NOT NULL,
    size INTEGER NOT NULL
);
{_BY_OWNER};
CREATE INDEX responses_by_use ON responses (used);
CREATE TABLE items (
    response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE, id TEXT NOT NULL, is_output INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX items_by_response ON items (response);
CREATE INDEX items_by_id ON items (id)
"""
_OLDEST = "SELECT id, size FROM responses WHERE owner = ? ORDER BY used LIMIT 1"
_LATEST_ITEM = "SELECT items.body FROM items JOIN own ON own.id = response WHERE items.id = ? ORDER BY items.rowid DESC"
_GONE = f"it was made with store off, was deleted, or has expired (after {MAX_DAYS} days, or when your share was full)"
_LOCK = threading.Lock()  # SQLite's own waiting sleeps between tries

Item = dict[str, Any]


class ResponseStore:
    """One caller's responses. Another's is treated as one that doesn't exist."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller

    def save(self, response: dict[str, Any], inputs: Sequence[Item]) -> None:
        """If the caller's key then has more than its share, that key's least recently used responses go."""
        id, owner, body = response["id"], self._caller.key_name, to_json(response | {"output": []})
        items = [(id, item["id"], False, to_json(item)) for item in inputs]
        items += [(id, item["id"], True, to_json(item)) for item in response["output"]]
        size = sum(_ROW_BYTES + len(each) for each in (body, *(item[-1] for item in items)))
        with self._opened() as sql:
            row = id, response["previous_response_id"], time.time(), body, owner, size
            sql.execute("INSERT INTO responses VALUES (?, ?, ?, ?, ?, ?)", row)
            sql.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", items)
            if _used_bytes(sql) > MAX_BYTES:  # of all keys, which is quicker to learn
                excess = (
                    sql.execute("SELECT total(size) FROM responses WHERE owner = ?", [owner]).fetchone()[0] - MAX_BYTES
                )
                while excess > 0:
                    oldest, size = sql.execute(_OLDEST, [owner]).fetchone()
                    sql.execute("DELETE FROM responses WHERE id = ?", [oldest])
                    excess -= size

    def retrieve(self, id: str) -> dict[str, Any]:
        with self._opened() as sql:
            response: dict[str, Any] = from_json(_row(sql, id)[1])
            return response | {"output": _items(sql, id, outputs=True)}

    def delete(self, id: str) -> None:
        with self._opened() as sql:
            _row(sql, id)
            _storage.delete(sql, "DELETE FROM responses WHERE id = ?", (id,))

    def input_items(self, id: str) -> list[Item]:
        """A response's input items, after all the items of the earlier responses that are still stored."""
        with self._opened() as sql:
            _row(sql, id)
            chain, _ = _chain(sql, id)
            return [item for link in chain[:-1] for item in _items(sql, link)] + _items(sql, id, outputs=False)

    def history(self, id: str, max_bytes: int) -> list[Item]:
        """Every item of the conversation that ends with this response. Reading it postpones its expiry."""
        with self._opened() as sql:
            chain, missing = _chain(sql, id)
            if missing is not None:
                which = f"{id!r:.80}" if missing == id else f"{id!r:.80} continues {missing!r}, which"
                raise RequestError(
                    f"previous_response_id {which} is not found: {_GONE}; send the whole conversation as input",
                    "previous_response_id",
                )
            size = "SELECT total(length(body)) FROM items WHERE response = ?"
            if sum(sql.execute(size, (link,)).fetchone()[0] for link in chain) > max_bytes:
                raise RequestError(
                    f"previous_response_id continues more than {max_bytes:,} bytes; send the latest turns as input",
                    "previous_response_id",
                )
            sql.executemany("UPDATE responses SET used = ? WHERE id = ?", [(time.time(), link) for link in chain])
            return [item for link in chain for item in _items(sql, link)]

    def referenced(self, ids: Sequence[str], max_bytes: int) -> list[Item]:
        items = []
        with self._opened() as sql:
            for id in ids:
                row = sql.execute(_LATEST_ITEM, (id,)).fetchone()
                if row is None:
                    raise RequestError(
                        f"input refers to {id!r:.80}, which is not found: {_GONE}; send the item", "input"
                    )
                if (max_bytes := max_bytes - len(row[0])) < 0:
                    raise RequestError("input refers to more than a request may hold; refer to fewer items", "input")
                items.append(from_json(row[0]))
        return items

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        """One transaction, with nothing expired in it. The view `own` has the caller's responses."""
        path = home() / "responses" / "responses.sqlite"
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (
            _LOCK,
            closing(_storage.connect(path, b"SHRS", _SCHEMA, [_add_owners], exclusive=False)) as sql,
            _storage.translate_errors(path),
        ):
            sql.execute("PRAGMA foreign_keys = ON")
            sql.execute("PRAGMA secure_delete = ON")
            _storage.view_owned(sql, {"own": "responses"}, self._caller.owns)
            _storage.delete(sql, "DELETE FROM responses WHERE used < ?", (time.time() - MAX_DAYS * 86400,))
            with sql:
                sql.execute("BEGIN IMMEDIATE")
                yield sql


def _add_owners(sql: sqlite3.Connection) -> None:
    """Version 1 didn't record who made a response, so its responses become the admins'."""
    sql.execute("ALTER TABLE responses ADD COLUMN owner TEXT NOT NULL DEFAULT ''")
    sql.execute("ALTER TABLE responses ADD COLUMN size INTEGER NOT NULL DEFAULT 0")
    items = "SELECT total(length(items.body)) FROM items WHERE response = responses.id"
    sql.execute(f"UPDATE responses SET size = length(body) + ({items})")
    sql.execute(_BY_OWNER)


def _row(sql: sqlite3.Connection, id: str) -> tuple[str | None, bytes]:
    row = sql.execute("SELECT previous, body FROM own WHERE id = ?", (id,)).fetchone()
    if row is None:
        raise NotFoundError(f"the response {id!r:.80} is not found: {_GONE}")
    return row[0], row[1]


def _chain(sql: sqlite3.Connection, id: str | None) -> tuple[list[str], str | None]:
    """The ids up to this one, oldest first, and the id at which the chain is broken, if it is."""
    chain = []
    while id is not None and (row := sql.execute("SELECT previous FROM own WHERE id = ?", (id,)).fetchone()):
        chain.append(id)
        id = row[0]
    return chain[::-1], id


def _items(sql: sqlite3.Connection, response: str, outputs: bool | None = None) -> list[Item]:
    rows = sql.execute("SELECT is_output, body FROM items WHERE response = ? ORDER BY rowid", (response,))
    return [from_json(body) for is_output, body in rows if outputs in (None, bool(is_output))]


def _used_bytes(sql: sqlite3.Connection) -> int:
    pages, free, size = (
        sql.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
