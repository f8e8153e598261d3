"""How an input file was read, and what became of each of its lines. A job stores and shows both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from shoal.options import SEPARATOR_NAMES

READING_OPTIONS = ("sheet", "header_row", "separator", "encoding")


@dataclass(frozen=True)
class Reading:
    """Given back as the `JobOptions` of the same names, the first four read the file in the same way again."""

    sheet: str | None = None  # in a workbook
    header_row: int | None = None  # 0 if the table has no header, and None for JSONL
    separator: str | None = None  # one character, or "none" for a text file of one column
    encoding: str | None = None  # Python's name for it
    sample: str | None = None  # text that shows whether the encoding is right

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in READING_OPTIONS}

    def __str__(self) -> str:
        names = {character: name for name, character in SEPARATOR_NAMES.items()}
        parts = []
        if self.sheet is not None:
            parts.append(f"the sheet {self.sheet!r}")
        if self.header_row is not None:
            parts.append(f"the header on line {self.header_row:,}" if self.header_row else "no header")
        if self.separator is not None:
            name = names.get(self.separator, repr(self.separator))
            parts.append("one column" if self.separator == "none" else f"the separator {name}")
        if self.encoding is not None:
            parts.append(f"the encoding {self.encoding}" + (f", as in {self.sample!r}" if self.sample else ""))
        return ", ".join(parts)


@dataclass
class LineCounts:
    """Each line of a file is in exactly one count. They are complete once every row has been read."""

    rows: int = 0
    continued: int = 0  # the later lines of rows that have a line break in a quoted value
    header: int = 0  # with any repeats of it
    above_header: int = 0
    empty: int = 0
    first_continued_row: int | None = None  # its line

    @property
    def total(self) -> int:
        return self.rows + self.continued + self.header + self.above_header + self.empty

    def __str__(self) -> str:
        counts = {
            f"continuing a quoted value (first in the row on line {self.first_continued_row})": self.continued,
            "of header": self.header,
            "above the header": self.above_header,
            "empty": self.empty,
        }
        parts = [_counted(self.rows, "row"), *(f"{count:,} {kind}" for kind, count in counts.items() if count)]
        return f"{_counted(self.total, 'line')}: {', '.join(parts)}"


def describe_reading(metadata: Mapping[str, Any]) -> str | None:
    """From a job's metadata. None for Parquet and rows from Python, here and in `describe_lines`."""
    return f"the input is read with {Reading(**metadata['reading'])}" if "reading" in metadata else None


def describe_lines(metadata: Mapping[str, Any]) -> str | None:
    return f"the input has {LineCounts(**metadata['lines'])}" if "lines" in metadata else None


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
