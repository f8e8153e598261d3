"""One job's rows and results. Every output is made from this, so a job can stop at any moment."""

import hashlib
import json
import logging
import math
import sqlite3
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from shoal import _storage
from shoal.jobs.formats.rows import JobError, JobInput

log = logging.getLogger(__name__)

# `written` has digests of what this job has put into its output file. `to_finish` has the lines whose cut-off answers
# are to run again under a higher limit. Each of those keeps its result until the new one replaces it.
_SCHEMA = """
CREATE TABLE metadata (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE rows (
    line INTEGER PRIMARY KEY, id TEXT UNIQUE, label TEXT, source TEXT NOT NULL, url TEXT NOT NULL, body TEXT NOT NULL,
    error TEXT, prefix_key BLOB NOT NULL
);
CREATE INDEX rows_by_prefix ON rows (prefix_key);
CREATE TABLE results (line INTEGER PRIMARY KEY, status INTEGER NOT NULL, body TEXT NOT NULL);
CREATE TABLE to_finish (line INTEGER PRIMARY KEY);
CREATE TABLE written (digest BLOB PRIMARY KEY) WITHOUT ROWID
"""
_ROWS_PER_QUERY = 256  # rows read at a time
_EVERY_LINE = (1 << 63) - 1
# `RowResult.is_cut_off` in SQL. Quotes inside a JSON string are escaped, so an answer's text can't match.
_IS_CUT_OFF = """
status = 200 AND (instr(results.body, '"finish_reason": "length"') OR instr(results.body, '"status": "incomplete"'))
"""
_UNANSWERED = {"error": {"message": "it has not been answered yet", "type": "unanswered"}}
_LABEL = "json_extract(results.body, '$.answers[0].choice')"
_CONFIDENCE = "json_extract(results.body, '$.answers[0].confidence')"

Selection = Literal["all", "doubtful", "failed", "cut_off"]

_SELECTIONS: dict[Selection, tuple[str, str]] = {  # the condition and the order
    "all": ("1", "line"),
    "doubtful": ("status = 200", f"{_CONFIDENCE}, line"),
    "failed": ("status != 200", "line"),
    "cut_off": (_IS_CUT_OFF, "line"),
}


@dataclass(frozen=True, slots=True)
class PendingRow:
    """A stored `InputRow` that has no result yet, or whose cut-off answer is to be finished."""

    line: int
    source: str
    url: str
    body: str  # JSON
    error: str | None


@dataclass(frozen=True, slots=True)
class RowResult:
    line: int
    source: str
    status: int  # HTTP's, or 0 for a row that was never sent
    body: dict[str, Any]  # the response, or {"error": {"message": ...}}

    @staticmethod
    def rejected(row: PendingRow, message: str) -> "RowResult":
        return RowResult(row.line, row.source, 0, {"error": {"message": message, "type": "invalid_row"}})

    @property
    def is_cut_off(self) -> bool:
        """Whether it is an answer that `max_tokens` or the context ended early."""
        reasons = [choice.get("finish_reason") for choice in self.body.get("choices", ())]
        return self.status == 200 and ("length" in reasons or self.body.get("status") == "incomplete")


@dataclass(frozen=True, slots=True)
class RowCounts:
    total: int
    completed: int
    failed: int
    to_finish: int = 0  # of the completed rows, those that are cut off and will run again

    @property
    def pending(self) -> int:
        return self.total - self.completed - self.failed + self.to_finish


class JobStore:
    """Locked by one process at a time. Each change is on the disk before its method returns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._sql = _storage.connect(path, b"ShJb", _SCHEMA, [_to_version_2, _to_version_3], exclusive=True)

    def delete(self) -> None:
        """While it is still locked, except on Windows, which deletes no file that anyone has open."""
        if sys.platform == "win32":
            self.close()
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        self._sql.close()

    def metadata(self) -> dict[str, Any]:
        """Empty until the job has its rows."""
        return {name: json.loads(value) for name, value in self._sql.execute("SELECT * FROM metadata")}

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        with self._sql:
            self._set_metadata(metadata)

    def reset(self, input: JobInput, metadata: Mapping[str, Any]) -> None:
        """Replace the job's rows and metadata, and drop its results. If reading the input raises, nothing changes."""
        with self._sql:
            for table in ("metadata", "rows", "results", "to_finish"):
                self._sql.execute(f"DELETE FROM {table}")
            self._add_rows(input, metadata)
        repeated = (
            "SELECT min(line), max(line), label FROM rows WHERE label NOT NULL GROUP BY label HAVING count(*) > 1"
        )
        if found := self._sql.execute(repeated).fetchone():
            log.warning("lines %d and %d have the repeated id %.80r; each row still gets its own result", *found)

    def mend(self, input: JobInput, metadata: Mapping[str, Any]) -> None:
        """Replace the rows, and drop the failures. Raises, changing nothing, if an answered row's request differs."""
        with self._sql:
            self._sql.execute("DELETE FROM results WHERE status != 200")
            self._sql.execute(
                "CREATE TEMP TABLE answered AS SELECT line, url, rows.body FROM results JOIN rows USING (line)"
            )
            self._sql.execute("DELETE FROM rows")
            self._add_rows(input, metadata)
            query = "SELECT min(line) FROM answered LEFT JOIN rows USING (line, url, body) WHERE source IS NULL"
            if (line := self._sql.execute(query).fetchone()[0]) is not None:
                raise JobError(
                    f"line {line} of the input has changed or moved since it was answered; change only the failed "
                    "rows, and keep every row on its line, or use `restart=True`"
                )
            self._sql.execute("DROP TABLE answered")

    def finish_cut_off(self, metadata: Mapping[str, Any]) -> None:
        """Make the cut-off rows pending, and in the same transaction record the limits that they will run under."""
        with self._sql:
            self._sql.execute(f"INSERT OR IGNORE INTO to_finish SELECT line FROM results WHERE {_IS_CUT_OFF}")
            self._set_metadata(metadata)

    def lines_to_finish(self) -> set[int]:
        return {line for (line,) in self._sql.execute("SELECT line FROM to_finish")}

    def copy_to(self, path: Path) -> None:
        with _storage.translate_errors(path), closing(sqlite3.connect(path)) as copy:
            self._sql.backup(copy)

    def counts(self, limit: int | None = None) -> RowCounts:
        """Here and in the methods below, `limit` selects that many rows from the start of the input."""
        query = """
            SELECT (SELECT count(*) FROM rows WHERE line <= :last), total(status = 200), total(status != 200),
                (SELECT count(*) FROM to_finish WHERE line <= :last)
            FROM results WHERE line <= :last
        """
        return RowCounts(*map(int, self._sql.execute(query, {"last": self._last_line(limit)}).fetchone()))

    def count_cut_off(self, limit: int | None = None) -> int:
        query = f"SELECT count(*) FROM results WHERE line <= ? AND {_IS_CUT_OFF}"
        return int(self._sql.execute(query, [self._last_line(limit)]).fetchone()[0])

    def pending(self, limit: int | None = None) -> Iterator[PendingRow]:
        """The rows to run, ordered so that those with a shared prefix are adjacent and hit the prefix cache."""
        query = f"""
            SELECT prefix_key, line, source, url, body, error FROM rows INDEXED BY rows_by_prefix
            WHERE {{}} AND line <= {self._last_line(limit):d}
                AND (line NOT IN (SELECT line FROM results) OR line IN (SELECT line FROM to_finish))
            ORDER BY prefix_key, line LIMIT {_ROWS_PER_QUERY}
        """
        rows = self._sql.execute(query.format("1")).fetchall()
        while rows:
            yield from (PendingRow(*row[1:]) for row in rows)
            # Two queries, since for `(prefix_key, line) > (?, ?)` SQLite would scan every row that has the same key.
            key, line = rows[-1][:2]
            rows = self._sql.execute(query.format("prefix_key = ? AND line > ?"), (key, line)).fetchall()
            rows = rows or self._sql.execute(query.format("prefix_key > ?"), (key,)).fetchall()

    def save_results(self, results: Iterable[RowResult], written: Iterable[bytes] = ()) -> None:
        """`written` is what the caller is about to put into the output file, for `has_written` to recognise."""
        with self._sql:
            values = [(each.line, each.status, json.dumps(each.body)) for each in results]
            self._sql.executemany("REPLACE INTO results VALUES (?, ?, ?)", values)
            self._sql.executemany("DELETE FROM to_finish WHERE line = ?", [each[:1] for each in values])
            self._sql.executemany(
                "INSERT OR IGNORE INTO written VALUES (?)", ((_output_digest(each),) for each in written)
            )

    def has_written(self, data: bytes) -> bool:
        return (
            self._sql.execute("SELECT 1 FROM written WHERE digest = ?", [_output_digest(data)]).fetchone() is not None
        )

    def results(self, *, with_unanswered: bool = False) -> Iterator[RowResult]:
        """In the input's order. `with_unanswered` adds each row that has no result, as a failure that says so."""
        tables = "rows LEFT JOIN results" if with_unanswered else "results JOIN rows"
        query = f"SELECT line, source, status, results.body FROM {tables} USING (line) ORDER BY line"
        return (
            RowResult(line, source, status or 0, json.loads(body) if body else _UNANSWERED)
            for line, source, status, body in self._sql.execute(query)
        )

    def select(self, which: Selection, label: str | None, offset: int, limit: int) -> tuple[int, list[RowResult]]:
        """How many results are selected, and a page of them. A `label` keeps only the rows that were given it."""
        condition, order = _SELECTIONS[which]
        found = f"FROM results JOIN rows USING (line) WHERE {condition} AND (:label IS NULL OR {_LABEL} = :label)"
        query = f"SELECT line, source, status, results.body {found} ORDER BY {order} LIMIT {limit:d} OFFSET {offset:d}"
        (count,) = self._sql.execute(f"SELECT count(*) {found}", {"label": label}).fetchone()
        page = self._sql.execute(query, {"label": label})
        return count, [RowResult(line, source, status, json.loads(body)) for line, source, status, body in page]

    def _last_line(self, limit: int | None) -> int:
        if limit is None:
            return _EVERY_LINE
        query = "SELECT coalesce(max(line), -1) FROM (SELECT line FROM rows ORDER BY line LIMIT ?)"
        return int(self._sql.execute(query, [min(limit, _EVERY_LINE)]).fetchone()[0])

    def _add_rows(self, input: JobInput, metadata: Mapping[str, Any]) -> None:
        for row in input.rows:
            values = row.line, row.id, row.label, row.source, row.url, json.dumps(row.body), row.error
            try:
                self._sql.execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*values, _prefix_key(row.body)))
            except sqlite3.IntegrityError:
                (first,) = self._sql.execute("SELECT line FROM rows WHERE id = ?", [row.id]).fetchone()
                raise JobError(
                    f"lines {first} and {row.line} both have the custom_id {row.id!r:.80}; give each row its own"
                ) from None
        if not self.counts().total:
            raise JobError("the input has no rows; check that it is the right file")
        read = {"reading": asdict(input.reading), "lines": asdict(input.lines)} if input.reading and input.lines else {}
        self._set_metadata({**metadata, "kind": input.kind, "columns": input.columns, **read})

    def _set_metadata(self, metadata: Mapping[str, Any]) -> None:
        self._sql.executemany(
            "REPLACE INTO metadata VALUES (?, ?)", [(key, json.dumps(each)) for key, each in metadata.items()]
        )


def _output_digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def _prefix_key(body: dict[str, Any] | None) -> bytes:
    """Checksums of longer and longer prefixes of the prompt, so sorting brings shared prefixes together."""
    text = json.dumps(
        [(body or {}).get(key) for key in ("tools", "instructions", "messages", "prompt", "input")]
    ).encode()
    cuts = [
        size << power for power in range(len(text).bit_length()) for size in (96, 128, 160) if size << power < len(text)
    ]
    return b"".join(zlib.crc32(text[:cut]).to_bytes(4)[:2] for cut in cuts)


def _to_version_2(sql: sqlite3.Connection) -> None:
    """Version 1 stored what a job depends on under flags and English phrases, and had obscure names in its schema."""
    for statement in (
        "ALTER TABLE facts RENAME TO metadata",
        "ALTER TABLE rows RENAME COLUMN fault TO error",
        "ALTER TABLE rows RENAME COLUMN turn TO prefix_key",
        "DROP INDEX turns",
        "CREATE INDEX rows_by_prefix ON rows (prefix_key)",
    ):
        sql.execute(statement)
    renamed = {
        "the input": "input",
        "the model": "model",
        "the mmproj file": "mmproj",
        "the model's default sampling": "sampling_defaults",
        "--lora": "adapters",
        "--repeat-last-n": "repetition_window",
    }
    for name, text in sql.execute("SELECT * FROM metadata WHERE name IN ('given', 'model')").fetchall():
        values = {renamed.get(key, key[2:].replace("-", "_")): value for key, value in json.loads(text).items()}
        if values.get("seed") is not None:
            values["seed"] %= 2**64
        if bias := values.get("logit_bias"):
            values["logit_bias"] = {token: -math.inf if by is False else by for token, by in bias.items()}
        sql.execute("UPDATE metadata SET value = ? WHERE name = ?", [json.dumps(values), name])


def _to_version_3(sql: sqlite3.Connection) -> None:
    sql.execute("CREATE TABLE to_finish (line INTEGER PRIMARY KEY)")


@contextmanager
def open_store(path: Path) -> Iterator[JobStore]:
    with _storage.translate_errors(path), closing(JobStore(path)) as store:
        yield store
