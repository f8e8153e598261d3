"""Previews the tables in an upload. A small file can unpack to any size, so a process with limits reads it."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from shoal._errors import RequestError
from shoal.jobs.formats.inputs import file_kind, find_table
from shoal.jobs.formats.reading import Reading
from shoal.jobs.formats.rows import JobError, PromptTemplate, matching_columns
from shoal.jobs.formats.tables import Table
from shoal.options import JobOptions
from shoal.text.encodings import DAMAGED_MESSAGE, is_damaged, replace_invalid

MAX_MEMORY = 400 << 20
_MAX_SECONDS = 300
_MAX_SHEETS, _MAX_ROWS, _MAX_COLUMNS, _MAX_NAME_CHARS = 100, 500_000, 500, 1000
_MAX_STORED_CHARS = 256 << 20
_CELL_OVERHEAD = 4  # the characters of JSON around each stored cell
_FIRST_ROWS, _SHOWN_CHARS = 5, 200
_TURNS: dict[str, threading.Lock] = {}  # each API key has one file read at a time


@dataclass(frozen=True)
class TablePreview:
    reading: Reading
    columns: list[str]
    fields: list[str | None]  # what a template calls each column; None if it can't name it
    first_rows: list[list[str]]
    rows: int
    lines: str  # what became of each line of the file
    faults: int  # rows that can't be read
    first_fault: str | None

    @staticmethod
    def load(values: list[dict[str, Any]]) -> list["TablePreview"]:
        return [replace(TablePreview(**each), reading=Reading(**each["reading"])) for each in values]


def survey(path: Path, key_name: str, reading: Mapping[str, Any]) -> list[TablePreview]:
    """`reading` has any of the options of a `Reading`. With a sheet, or for a text file, there is one preview."""
    command = [sys.executable, "-P", "-m", __name__, str(path), json.dumps(reading)]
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
    return TablePreview.load(found)


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _previews(path: Path, reading: Mapping[str, Any]) -> list[TablePreview]:
    options, kind = JobOptions(**reading), file_kind(path, "CSV or xlsx")
    if kind == "parquet":
        raise JobError(f"{path} is Parquet; save it as CSV or xlsx, or use `shoal batch`")
    if kind == "workbook" and not any(each is not None for each in reading.values()):
        from shoal.jobs.formats.workbook import sheet_titles, visible_tables

        _, titles = sheet_titles(path)
        _check(len(titles), _MAX_SHEETS, "sheets")
        tables = visible_tables(path, titles)
    else:
        tables = iter([find_table(path, options, None)])
    if not (previews := [each for each in map(_preview, tables) if each.rows]):
        raise JobError(f"{path} has no rows under its header; check that it is the right file, and the right header")
    return previews


def _preview(table: Table) -> TablePreview:
    _check(len(table.columns), _MAX_COLUMNS, "columns")
    _check(max(map(len, table.columns), default=0), _MAX_NAME_CHARS, "characters in a column's name")
    first_rows, size, faults, first_fault = [], 0, 0, None
    for count, line in enumerate(table.rows(), 1):
        texts = [cell.text for cell in line.cells]
        size += sum(len(text) + _CELL_OVERHEAD for text in texts)
        _check(count, _MAX_ROWS, "rows")
        _check(len(table.columns), _MAX_COLUMNS, "columns")
        _check(size, _MAX_STORED_CHARS, "characters")
        if count <= _FIRST_ROWS:
            first_rows.append([shortened(replace_invalid(text), _SHOWN_CHARS) for text in texts])
        if error := line.error or (is_damaged("".join(texts)) and DAMAGED_MESSAGE):
            faults, first_fault = faults + 1, first_fault or f"line {line.number}: {error}"
    columns, counts = table.columns, table.counts
    return TablePreview(
        table.reading, columns, _fields(columns), first_rows, counts.rows, str(counts), faults, first_fault
    )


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
        print(json.dumps([asdict(each) for each in _previews(Path(sys.argv[1]), json.loads(sys.argv[2]))]))
    except JobError as error:
        print(json.dumps(str(error)))
