"""What the readers give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from shoal._errors import ShoalError


class JobError(ShoalError):
    """A job can't start or go on. What it has done so far is kept."""


@dataclass(frozen=True, slots=True)
class Cell:
    text: str  # as its author saw it
    number: float | None = None  # in a workbook: the value, with dates as its day numbers
    format: str = "General"


@dataclass(frozen=True, slots=True)
class Line:
    """A table's row."""

    number: int
    cells: Sequence[Cell]
    fault: str | None = None


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    source: str  # JSON that gives the row back in the output: a table's cells, or a record as it was written
    id: str | None = None  # unique in its job
    url: str = "/v1/chat/completions"
    body: dict[str, Any] | None = None
    fault: str | None = None  # why it has no body
    label: str | None = None  # an id that the output doesn't depend on


# requests: OpenAI's batch lines. records: any other JSON objects. A text file is a table of one column.
Kind = Literal["requests", "records", "table"]


@dataclass(frozen=True)
class Input:
    kind: Kind
    columns: list[str]  # of records, complete only once `rows` has ended
    rows: Iterator[Row]
