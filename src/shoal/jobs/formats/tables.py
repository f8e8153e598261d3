"""Finds a table's header, and turns the lines under it into rows."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import islice

from shoal.jobs.formats.rows import Cell, InputRow, JobError, JobInput, TableLine
from shoal.jobs.formats.text_files import DAMAGED_MESSAGE, is_damaged, replace_invalid
from shoal.jobs.template import PromptTemplate, find_column, matching_columns, missing_column_error, normalise_name

HEADER_SEARCH_LINES = 50  # the header may come after a title


def cell_texts(line: TableLine) -> list[str]:
    """Stripped, and without trailing empty cells."""
    found = [replace_invalid(cell.text).strip() for cell in line.cells]
    while found and not found[-1]:
        found.pop()
    return found


def count_filled(line: TableLine) -> int:
    return sum(bool(cell.text.strip()) for cell in line.cells)


def find_header(lines: Iterable[TableLine], template: PromptTemplate | None) -> TableLine | None:
    """The first line that names every field. A line with several cells is preferred to a one-cell title."""
    first, fields = (
        list(islice(filter(count_filled, lines), HEADER_SEARCH_LINES)),
        template.fields if template else ["prompt"],
    )
    found = [line for line in first if all(matching_columns(field, cell_texts(line)) for field in fields)]
    return next((line for line in found if count_filled(line) > 1), found[0]) if found else None


def no_header_error(candidates: Iterable[Iterable[TableLine]], template: PromptTemplate | None) -> JobError:
    """Names the columns of the line that looks most like a header."""
    lines = [line for lines in candidates for line in islice(filter(count_filled, lines), HEADER_SEARCH_LINES // 5)]
    if not lines:
        return JobError("the input has no rows; check that it is the right file")
    if not template:
        return missing_column_error(None, cell_texts(max(lines, key=count_filled)))
    best = cell_texts(
        max(
            lines,
            key=lambda line: (
                sum(bool(matching_columns(f, cell_texts(line))) for f in template.fields),
                count_filled(line),
            ),
        )
    )
    return missing_column_error(next(field for field in template.fields if not matching_columns(field, best)), best)


def read_table(
    header: TableLine, lines: Iterable[TableLine], template: PromptTemplate | None, *, is_strict: bool
) -> JobInput:
    """If `is_strict`, a value beyond the header's last cell means that the line was split in the wrong places."""
    columns, template = cell_texts(header), template or PromptTemplate("{prompt}")
    indexes = {field: find_column(field, columns) for field in template.fields}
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
            yield with_prompt(InputRow(line.number, json.dumps(source), id, error=error, label=label), template, values)

    return JobInput("table", columns, rows())


def with_prompt(row: InputRow, template: PromptTemplate, values: dict[str, str]) -> InputRow:
    """The row with a chat request made from the template, or with an error if it can't have one."""
    prompt, error = template.fill(values), row.error
    if not any(value.strip() for value in values.values()):
        error = error or f"it has nothing in {', '.join(values)}"
    if is_damaged(prompt):
        error = error or DAMAGED_MESSAGE
    body = None if error else {"messages": [{"role": "user", "content": prompt}]}
    return InputRow(row.line, row.source, row.id, body=body, error=error, label=row.label)


def parse_cells(source: str) -> Sequence[Cell]:
    """The cells in a table row's stored `source`."""
    return [Cell(each) if isinstance(each, str) else Cell(*each) for each in json.loads(source)]
