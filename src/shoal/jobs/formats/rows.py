"""The types that the readers return."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shoal._errors import ShoalError


class JobError(ShoalError):
    """A job can't start or go on. What it has done so far is kept."""


@dataclass(frozen=True, slots=True)
class Cell:
    """A job stores a numeric cell as a list of these fields, so their order is fixed."""

    text: str  # as a spreadsheet displays it
    number: float | None = None  # in a workbook: the value, with dates as serial day numbers
    format: str = "General"


@dataclass(frozen=True, slots=True)
class TableLine:
    """One line of a table as it was read: a title, the header or data."""

    number: int
    cells: Sequence[Cell]
    error: str | None = None


@dataclass(frozen=True, slots=True)
class InputRow:
    """One row of a job, and the request for it."""

    line: int
    source: str  # JSON to copy into the output: a table's cells, or a JSONL record as it was written
    id: str | None = None  # its custom_id, unique in the job
    url: str = "/v1/chat/completions"
    body: dict[str, Any] | None = None
    error: str | None = None  # why the row is invalid; it is then never sent
    label: str | None = None  # its `id` column, used only to warn of repeats


# requests: OpenAI's batch lines. records: any other JSON objects. A text file is a table of one column.
# typed: the rows of Parquet or from Python, stored as records are.
InputKind = Literal["requests", "records", "table", "typed"]


@dataclass(frozen=True)
class JobInput:
    kind: InputKind
    columns: list[str]  # for JSONL records, complete only once `rows` is exhausted
    rows: Iterator[InputRow]


def check_unique(columns: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise JobError(f"the input has two columns named {repeated[0]!r:.60}; rename one")
