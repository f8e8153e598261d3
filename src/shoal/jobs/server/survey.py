"""Finds the tables in an upload. A small file can unpack to any size, so a process with limits reads it."""

import json
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from shoal._errors import RequestError
from shoal.jobs.formats.inputs import file_kind, read_input
from shoal.jobs.formats.rows import JobError, PromptTemplate, matching_columns
from shoal.jobs.formats.tables import guess_delimited_header, parse_cells
from shoal.jobs.formats.text_files import file_encoding
from shoal.options import JobOptions

MAX_MEMORY = 400 << 20
_MAX_SECONDS = 300
_MAX_SHEETS, _MAX_ROWS, _MAX_COLUMNS, _MAX_NAME_CHARS = 100, 500_000, 500, 1000
_MAX_STORED_CHARS = 256 << 20
_FIRST_ROWS, _SHOWN_CHARS = 5, 200
_TURNS: dict[str, threading.Lock] = {}  # each API key has one file read at a time


@dataclass(frozen=True)
class Table:
    sheet: str | None  # its name in a workbook
    columns: list[str]
    fields: list[str | None]  # what a template calls each column; None if it can't name it
    first_rows: list[list[str]]
    rows: int

    @staticmethod
    def load(values: list[dict[str, Any]]) -> list["Table"]:
        return [Table(**each) for each in values]


def survey(path: Path, key_name: str = "") -> list[Table]:
    command = [sys.executable, "-P", "-m", __name__, str(path)]
    with (
        _TURNS.setdefault(key_name, threading.Lock()),
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as reader,
    ):
        deadline, output = time.monotonic() + _MAX_SECONDS, None
        while output is None:
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(reader.pid).memory_info().rss > MAX_MEMORY or time.monotonic() > deadline:
                    reader.kill()
            with suppress(subprocess.TimeoutExpired):
                output, _ = reader.communicate(timeout=0.02)
    if reader.returncode:
        limits = f"{MAX_MEMORY >> 20} MB of memory and {_MAX_SECONDS // 60} minutes"
        raise RequestError(f"{path} can't be read within {limits}; split it, or use `shoal batch`")
    found = json.loads(output)
    if isinstance(found, str):
        raise RequestError(found)
    return Table.load(found)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _tables(path: Path) -> list[Table]:
    headers: dict[Any, list[str]]
    match file_kind(path, "CSV or xlsx"):
        case "parquet":
            raise JobError(f"{path} is Parquet; save it as CSV or xlsx, or use `shoal batch`")
        case "workbook":
            from shoal.jobs.formats.workbook import guess_headers

            headers = guess_headers(path)
        case "text":
            headers = {None: guess_delimited_header(path, file_encoding(path))}
    _check(len(headers), _MAX_SHEETS, "sheets")
    tables = [table for sheet, names in headers.items() if (table := _table(path, sheet, names))]
    if not tables:
        raise JobError(f"{path} has no rows under a line of column names; check that it is the right file")
    return tables


def _table(path: Path, sheet: str | None, names: list[str]) -> Table | None:
    """Read a table as a job would, with a template that names every column."""
    _check(len(names), _MAX_COLUMNS, "columns")
    _check(max(map(len, names), default=0), _MAX_NAME_CHARS, "characters in a column's name")
    if not (template := "".join(f"{{{field}}}" for field in _fields(names) if field)):
        return None
    input = read_input(path, JobOptions(template=template, sheet=sheet))
    first_rows, count, size = [], 0, 0
    for count, row in enumerate(input.rows, 1):
        size += len(row.source)
        _check(count, _MAX_ROWS, "rows")
        _check(len(input.columns), _MAX_COLUMNS, "columns")
        _check(size, _MAX_STORED_CHARS, "characters")
        if count <= _FIRST_ROWS:
            first_rows.append([shortened(cell.text, _SHOWN_CHARS) for cell in parse_cells(row.source)])
    return Table(sheet, input.columns, _fields(input.columns), first_rows, count) if count else None


def _fields(columns: list[str]) -> list[str | None]:
    def field(name: str) -> str | None:
        name = " ".join(name.splitlines())
        return (
            name
            if PromptTemplate(f"{{{name}}}").fields == [name] and len(matching_columns(name, columns)) == 1
            else None
        )

    return [field(name) for name in columns]


def _check(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise JobError(f"the file has over {limit:,} {things}; split it, or use `shoal batch`")


if __name__ == "__main__":
    try:
        print(json.dumps([asdict(table) for table in _tables(Path(sys.argv[1]))]))
    except JobError as error:
        print(json.dumps(str(error)))
