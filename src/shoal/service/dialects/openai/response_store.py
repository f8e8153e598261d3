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

MAX_BYTES = 256 << 20
MAX_DAYS = 30  # since a response was made, or last continued

_SCHEMA = """
CREATE TABLE responses (id TEXT PRIMARY KEY, previous TEXT, used REAL NOT NULL, body BLOB NOT NULL);
CREATE INDEX responses_by_use ON responses (used);
CREATE TABLE items (
    response TEXT NOT NULL REFERENCES responses ON DELETE CASCADE, id TEXT NOT NULL, is_output INTEGER NOT NULL,
    body BLOB NOT NULL
);
CREATE INDEX items_by_response ON items (response);
CREATE INDEX items_by_id ON items (id)
"""
_GONE = f"it was made with store off, was deleted, or has expired (after {MAX_DAYS} days, or when the store was full)"
_LOCK = threading.Lock()  # SQLite's own waiting sleeps between tries

Item = dict[str, Any]


@contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    """One transaction, with nothing expired in it."""
    path = home() / "responses" / "responses.sqlite"
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (
        _LOCK,
        closing(_storage.connect(path, b"SHRS", _SCHEMA, exclusive=False)) as sql,
        _storage.translate_errors(path),
    ):
        sql.execute("PRAGMA foreign_keys = ON")
        sql.execute("PRAGMA secure_delete = ON")
        _storage.delete(sql, "DELETE FROM responses WHERE used < ?", (time.time() - MAX_DAYS * 86400,))
        with sql:
            sql.execute("BEGIN IMMEDIATE")
            yield sql


def save(response: dict[str, Any], inputs: Sequence[Item]) -> None:
    id = response["id"]
    items = [(id, item["id"], False, to_json(item)) for item in inputs]
    items += [(id, item["id"], True, to_json(item)) for item in response["output"]]
    with _opened() as sql:
        row = id, response["previous_response_id"], time.time(), to_json(response | {"output": []})
        sql.execute("INSERT INTO responses VALUES (?, ?, ?, ?)", row)
        sql.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", items)
        while _used_bytes(sql) > MAX_BYTES:
            if not sql.execute("DELETE FROM responses WHERE id = (SELECT id FROM responses ORDER BY used)").rowcount:
                break


def retrieve(id: str) -> dict[str, Any]:
    with _opened() as sql:
        response: dict[str, Any] = from_json(_row(sql, id)[1])
        return response | {"output": _items(sql, id, outputs=True)}


def delete(id: str) -> None:
    with _opened() as sql:
        _row(sql, id)
        _storage.delete(sql, "DELETE FROM responses WHERE id = ?", (id,))


def input_items(id: str) -> list[Item]:
    """A response's input items, after all the items of the earlier responses that are still stored."""
    with _opened() as sql:
        _row(sql, id)
        chain, _ = _chain(sql, id)
        return [item for link in chain[:-1] for item in _items(sql, link)] + _items(sql, id, outputs=False)


def history(id: str, max_bytes: int) -> list[Item]:
    """Every item of the conversation that ends with this response. Reading it postpones its expiry."""
    with _opened() as sql:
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


def referenced(ids: Sequence[str], max_bytes: int) -> list[Item]:
    items = []
    with _opened() as sql:
        for id in ids:
            row = sql.execute("SELECT body FROM items WHERE id = ? ORDER BY rowid DESC", (id,)).fetchone()
            if row is None:
                raise RequestError(f"input refers to {id!r:.80}, which is not found: {_GONE}; send the item", "input")
            if (max_bytes := max_bytes - len(row[0])) < 0:
                raise RequestError("input refers to more than a request may hold; refer to fewer items", "input")
            items.append(from_json(row[0]))
    return items


def _row(sql: sqlite3.Connection, id: str) -> tuple[str | None, bytes]:
    row = sql.execute("SELECT previous, body FROM responses WHERE id = ?", (id,)).fetchone()
    if row is None:
        raise NotFoundError(f"the response {id!r:.80} is not found: {_GONE}")
    return row[0], row[1]


def _chain(sql: sqlite3.Connection, id: str | None) -> tuple[list[str], str | None]:
    """The ids up to this one, oldest first, and the id at which the chain is broken, if it is."""
    chain = []
    while id is not None and (row := sql.execute("SELECT previous FROM responses WHERE id = ?", (id,)).fetchone()):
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
