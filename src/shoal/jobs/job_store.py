"""One job's rows and results. Every output is made from this, so a job can stop at any moment."""

import hashlib
import json
import logging
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.jobs import database
from shoal.jobs.formats.rows import Input, JobError

log = logging.getLogger(__name__)

VERSION = 1
_SCHEMA = """
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    fault TEXT, turn BLOB NOT NULL
);
CREATE INDEX turns ON rows (turn);
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
"""
_PAGE = 256  # rows read at a time


@dataclass(frozen=True, slots=True)
class Task:
    line: int
    source: str
    url: str
    body: str  # JSON
    fault: str | None


@dataclass(frozen=True, slots=True)
class Outcome:
    line: int
    source: str
    status: int  # HTTP's, or 0 for a row that was never sent
    body: dict[str, Any]  # the response, or {"error": {"message": ...}}

    @staticmethod
    def refusal(task: Task, message: str) -> "Outcome":
        return Outcome(task.line, task.source, 0, {"error": {"message": message, "type": "invalid_row"}})


@dataclass(frozen=True, slots=True)
class Counts:
    total: int
    completed: int
    failed: int


class Store:
    """One process has it at a time. Each change is on the disk before its method returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sql = database.connect(path, b"ShJb", VERSION, _SCHEMA, exclusive=True)

    def close(self) -> None:
        self._sql.close()

    def facts(self) -> dict[str, Any]:
        """Empty until the job has its rows."""
        return {name: json.loads(value) for name, value in self._sql.execute("SELECT * FROM facts")}

    def note(self, facts: Mapping[str, Any]) -> None:
        with self._sql:
            self._note(facts)

    def fill(self, input: Input, facts: Mapping[str, Any]) -> None:
        """Start the job afresh: with all of the input, or if that raises with what it had before."""
        with self._sql:
            for table in ("facts", "rows", "results"):
                self._sql.execute(f"DELETE FROM {table}")
            for row in input.rows:
                values = (
                    row.line,
                    row.id,
                    row.label,
                    row.source,
                    row.url,
                    json.dumps(row.body),
                    row.fault,
                    _turn(row.body),
                )
                try:
                    self._sql.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values)
                except sqlite3.IntegrityError:
                    (first,) = self._sql.execute("SELECT line FROM rows WHERE id = ?", [row.id]).fetchone()
                    raise JobError(
                        f"lines {first} and {row.line} both have the custom_id {row.id!r:.80}; give each row its own"
                    ) from None
            if not self.counts().total:
                raise JobError("the input has no rows; check that it is the right file")
            self._note({**facts, "kind": input.kind, "columns": input.columns})
        repeated = (
            "SELECT min(line), max(line), label FROM rows WHERE label NOT NULL GROUP BY label HAVING count(*) > 1"
        )
        if found := self._sql.execute(repeated).fetchone():
            log.warning("lines %d and %d have the repeated id %.80r; each row still gets its own result", *found)

    def counts(self) -> Counts:
        query = "SELECT (SELECT count(*) FROM rows), total(status = 200), total(status != 200) FROM results"
        return Counts(*map(int, self._sql.execute(query).fetchone()))

    def pending(self) -> Iterator[Task]:
        """Rows with no result, where those that start alike come together."""
        query = f"""
            SELECT turn, line, source, url, body, fault FROM rows INDEXED BY turns
            WHERE {{}} AND line NOT IN (SELECT line FROM results) ORDER BY turn, line LIMIT {_PAGE}
        """
        page = self._sql.execute(query.format("1")).fetchall()
        while page:
            yield from (Task(*row[1:]) for row in page)
            # In two steps, since SQLite would scan all of one turn for a comparison of pairs.
            turn, line = page[-1][:2]
            page = self._sql.execute(query.format("turn = ? AND line > ?"), (turn, line)).fetchall()
            page = page or self._sql.execute(query.format("turn > ?"), (turn,)).fetchall()

    def finish(self, outcomes: Iterable[Outcome], written: Iterable[bytes] = ()) -> None:
        """`written` is what may now go into the output, so that `wrote` knows it."""
        with self._sql:
            results = [(each.line, each.status, json.dumps(each.body)) for each in outcomes]
            self._sql.executemany("INSERT INTO results VALUES (?, ?, ?)", results)
            self._sql.executemany("INSERT OR IGNORE INTO written VALUES (?)", [(_digest(each),) for each in written])

    def wrote(self, data: bytes) -> bool:
        return self._sql.execute("SELECT 1 FROM written WHERE digest = ?", [_digest(data)]).fetchone() is not None

    def outcomes(self) -> Iterator[Outcome]:
        """In the input's order."""
        query = "SELECT line, source, status, results.body FROM results JOIN rows USING (line) ORDER BY line"
        return (
            Outcome(line, source, status, json.loads(body)) for line, source, status, body in self._sql.execute(query)
        )

    def _note(self, facts: Mapping[str, Any]) -> None:
        self._sql.executemany(
            "REPLACE INTO facts VALUES (?, ?)", [(key, json.dumps(each)) for key, each in facts.items()]
        )


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def _turn(body: dict[str, Any] | None) -> bytes:
    """Checksums of longer and longer starts of the prompt, so sorting brings shared prefixes together."""
    text = json.dumps(
        [(body or {}).get(key) for key in ("tools", "instructions", "messages", "prompt", "input")]
    ).encode()
    cuts = [
        size << power for power in range(len(text).bit_length()) for size in (96, 128, 160) if size << power < len(text)
    ]
    return b"".join(zlib.crc32(text[:cut]).to_bytes(4)[:2] for cut in cuts)
