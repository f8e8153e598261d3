"""Finds a table's header, and turns the lines under it into rows."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import islice
from statistics import median_low

from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.rows import Cell, InputRow, JobError, JobInput, TableLine
from shoal.jobs.formats.text_files import replace_invalid
from shoal.jobs.template import find_column, matching_columns, normalise_name

HEADER_SEARCH_LINES = 50  # the header may come after a title


def cell_texts(line: TableLine) -> list[str]:
    """Stripped, and without trailing empty cells."""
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
