"""Finds a table's header and turns the lines under it into rows. Reads CSV, TSV, and text with a prompt a line."""

import csv
import json
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import islice
from pathlib import Path
from statistics import median_low

from shoal.jobs.formats.rows import (
    Cell,
    InputRow,
    JobError,
    JobInput,
    RowPrompts,
    TableLine,
    find_column,
    matching_columns,
    normalise_name,
)
from shoal.jobs.formats.text_files import open_text, replace_invalid

HEADER_SEARCH_LINES = 50  # the header may come after a title
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
_MAX_FIELD_CHARS = 1 << 22
_BAD_QUOTES = 'a quoted value is not closed properly; write each " inside one as ""'


def cell_texts(line: TableLine) -> list[str]:
    """A line's texts, stripped, and without trailing empty cells."""
    found = [replace_invalid(cell.text).strip() for cell in line.cells]
    while found and not found[-1]:
        found.pop()
    return found


def count_filled(line: TableLine) -> int:
    return sum(bool(cell.text.strip()) for cell in line.cells)


def find_header(lines: Iterable[TableLine], prompts: RowPrompts) -> TableLine | None:
    """The first line that names every field. A line with several cells is preferred to a one-cell title."""
    first = list(islice(filter(count_filled, lines), HEADER_SEARCH_LINES))
    found = [line for line in first if all(matching_columns(field, cell_texts(line)) for field in prompts.fields)]
    return next((line for line in found if count_filled(line) > 1), found[0]) if found else None


def guess_header(lines: Iterable[TableLine]) -> list[str]:
    """The names in the first line that is as wide as most, for when no template names a column yet."""
    first = [cell_texts(line) for line in islice(filter(count_filled, lines), HEADER_SEARCH_LINES)]
    wide = [len(names) for names in first if len(names) > 1]
    width = median_low(wide) if wide else 1
    return next((names for names in first if len(names) >= width), [])


def no_header_error(candidates: Iterable[Iterable[TableLine]], prompts: RowPrompts) -> JobError:
    """Names the columns of the line that looks most like a header."""
    lines = [line for lines in candidates for line in islice(filter(count_filled, lines), HEADER_SEARCH_LINES // 5)]
    if not lines:
        return JobError("the input has no rows; check that it is the right file")
    best = cell_texts(
        max(
            lines,
            key=lambda line: (
                sum(bool(matching_columns(f, cell_texts(line))) for f in prompts.fields),
                count_filled(line),
            ),
        )
    )
    return prompts.missing_error(next(field for field in prompts.fields if not matching_columns(field, best)), best)


def read_table(header: TableLine, lines: Iterable[TableLine], prompts: RowPrompts, *, is_strict: bool) -> JobInput:
    """If `is_strict`, a value beyond the header's last cell means that the line was split in the wrong places."""
    columns = cell_texts(header)
    indexes = {field: find_column(field, columns) for field in prompts.fields}
    ids = [next(iter(matching_columns(name, columns)), None) for name in ("custom_id", "id")]
    heading = [normalise_name(name) for name in columns]

    def rows() -> Iterator[InputRow]:
        for line in lines:
            if line.number <= header.number or not (count_filled(line) or line.error):
                continue
            if len(columns) > 1 and [normalise_name(name) for name in cell_texts(line)] == heading:  # a repeated header
                continue
            width, error = len(cell_texts(line)), line.error
            if is_strict and width > len(header.cells):
                advice = "put quotes around any value with the separator in it"
                error = error or f"it has {width} values and the header has {len(header.cells)}; {advice}"
            columns.extend([""] * (width - len(columns)))
            cells = [*line.cells[: len(columns)], *[Cell("")] * (len(columns) - len(line.cells))]
            values = {field: re.sub(r"\r\n?", "\n", cells[index].text) for field, index in indexes.items()}
            source = [astuple(cell) if cell.number is not None else replace_invalid(cell.text) for cell in cells]
            id, label = (None if index is None else replace_invalid(cells[index].text).strip() or None for index in ids)
            yield prompts.with_request(InputRow(line.number, json.dumps(source), id, error=error, label=label), values)

    return JobInput("table", columns, rows())


def parse_cells(source: str) -> Sequence[Cell]:
    """The cells in a table row's stored `source`."""
    return [Cell(each) if isinstance(each, str) else Cell(*each) for each in json.loads(source)]


def read_delimited(path: Path, encoding: str, prompts: RowPrompts) -> JobInput:
    """The separator is the one that makes the widest header with the template's columns."""
    headers = {each: find_header(_lines(path, encoding, each), prompts) for each in _SEPARATORS}
    found = [(header, separator) for separator, header in headers.items() if header]
    if not found:
        raise no_header_error((_lines(path, encoding, each) for each in _SEPARATORS), prompts)
    header, separator = max(found, key=lambda each: (len(each[0].cells), -each[0].number))
    skip_spaces = len(header.cells) > 1 and all(cell.text[:1] == " " for cell in header.cells[1:])
    lines = _lines(path, encoding, separator if len(header.cells) > 1 else _NO_SEPARATOR, skip_spaces=skip_spaces)
    return read_table(header, lines, prompts, is_strict=True)


def guess_delimited_header(path: Path, encoding: str) -> list[str]:
    """The separator is the one that splits the most lines alike. If none splits over half, there is one column."""

    def agreement(separator: str) -> tuple[float, int]:
        first = list(islice(filter(count_filled, _lines(path, encoding, separator)), HEADER_SEARCH_LINES))
        widths = Counter(len(line.cells) for line in first if len(line.cells) > 1 and not line.error)
        return max(((count / len(first), width) for width, count in widths.items()), default=(0, 0))

    (share, _), separator = max((agreement(each), each) for each in _SEPARATORS)
    return guess_header(_lines(path, encoding, separator if share > 0.5 else _NO_SEPARATOR))


def read_lines(path: Path, encoding: str, prompts: RowPrompts) -> JobInput:
    """Read a text file as one column, under the name that the template gives it."""

    def lines() -> Iterator[TableLine]:
        with open_text(path, encoding) as file:
            for number, text in enumerate(file, 1):
                yield TableLine(number, [Cell(text.removesuffix("\n"))])

    header = TableLine(0, [Cell(prompts.fields[0])])
    return read_table(header, lines(), prompts, is_strict=True)


def _lines(path: Path, encoding: str, separator: str, *, skip_spaces: bool = False) -> Iterator[TableLine]:
    """An unclosed quote fails only its own line: the lines that the CSV reader consumed after it are read again."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARS))
    with open_text(path, encoding) as file:
        to_reread: deque[str] = deque()
        consumed: list[str] = []

        def text_lines() -> Iterator[str]:
            while text := to_reread.popleft() if to_reread else file.readline():
                consumed.append(text)
                yield text

        number = 1
        while True:
            try:
                for values in csv.reader(text_lines(), delimiter=separator, strict=True, skipinitialspace=skip_spaces):
                    yield TableLine(number, [Cell(value) for value in values])
                    number += len(consumed)
                    consumed.clear()
                return
            except csv.Error:
                # Where no value needs quotes to hold the separator, they are most likely part of the text.
                values = consumed[0].removesuffix("\n").split(separator)
                yield TableLine(
                    number,
                    [Cell(value) for value in values],
                    None if separator in ("\t", _NO_SEPARATOR) else _BAD_QUOTES,
                )
                to_reread.extendleft(reversed(consumed[1:]))
                consumed.clear()
                number += 1
