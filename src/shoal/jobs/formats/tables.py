"""Finds a table's header, and turns the lines under it into rows."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple
from itertools import islice

from shoal.jobs.formats.rows import Cell, Input, JobError, Line, Row
from shoal.jobs.formats.text_files import DAMAGED, is_damaged, replace_invalid
from shoal.jobs.template import Template, column_of, matches, missing, plain

SEARCHED_LINES = 50  # for the header, which may stand under a title


def names(line: Line) -> list[str]:
    found = [replace_invalid(cell.text).strip() for cell in line.cells]
    while found and not found[-1]:
        found.pop()
    return found


def filled(line: Line) -> int:
    return sum(bool(cell.text.strip()) for cell in line.cells)


def find_header(lines: Iterable[Line], template: Template | None) -> Line | None:
    """The first line that names every field. A title that is just the field's name gives way to a wider line."""
    first, fields = list(islice(filter(filled, lines), SEARCHED_LINES)), template.fields if template else ["prompt"]
    found = [line for line in first if all(matches(field, names(line)) for field in fields)]
    return next((line for line in found if filled(line) > 1), found[0]) if found else None


def no_header(candidates: Iterable[Iterable[Line]], template: Template | None) -> JobError:
    """Names the columns of the line that looks most like a header."""
    lines = [line for lines in candidates for line in islice(filter(filled, lines), SEARCHED_LINES // 5)]
    if not lines:
        return JobError("the input has no rows; check that it is the right file")
    if not template:
        return missing(None, names(max(lines, key=filled)))
    best = names(
        max(lines, key=lambda line: (sum(bool(matches(f, names(line))) for f in template.fields), filled(line)))
    )
    return missing(next(field for field in template.fields if not matches(field, best)), best)


def read_table(header: Line, lines: Iterable[Line], template: Template | None, *, is_strict: bool) -> Input:
    """If `is_strict`, a value beyond the header's last cell means that the line was split in the wrong places."""
    columns, template = names(header), template or Template("{prompt}")
    places = {field: column_of(field, columns) for field in template.fields}
    ids = [next(iter(matches(name, columns)), None) for name in ("custom_id", "id")]
    heading = [plain(name) for name in columns]

    def rows() -> Iterator[Row]:
        for line in lines:
            if line.number <= header.number or not (filled(line) or line.fault):
                continue
            if len(columns) > 1 and [plain(name) for name in names(line)] == heading:  # as where files were joined
                continue
            width, fault = len(names(line)), line.fault
            if is_strict and width > len(header.cells):
                way = "put quotes around any value with the separator in it"
                fault = fault or f"it has {width} values and the header has {len(header.cells)}; {way}"
            columns.extend([""] * (width - len(columns)))
            cells = [*line.cells[: len(columns)], *[Cell("")] * (len(columns) - len(line.cells))]
            values = {field: re.sub(r"\r\n?", "\n", cells[place].text) for field, place in places.items()}
            source = [astuple(cell) if cell.number is not None else replace_invalid(cell.text) for cell in cells]
            id, label = (None if at is None else replace_invalid(cells[at].text).strip() or None for at in ids)
            yield prompted(Row(line.number, json.dumps(source), id, fault=fault, label=label), template, values)

    return Input("table", columns, rows())


def prompted(row: Row, template: Template, values: dict[str, str]) -> Row:
    """The row with its chat, or with the reason that it has none."""
    prompt, fault = template.fill(values), row.fault
    if not any(value.strip() for value in values.values()):
        fault = fault or f"it has nothing in {', '.join(values)}"
    if is_damaged(prompt):
        fault = fault or DAMAGED
    body = None if fault else {"messages": [{"role": "user", "content": prompt}]}
    return Row(row.line, row.source, row.id, body=body, fault=fault, label=row.label)


def cells_of(source: str) -> Sequence[Cell]:
    return [Cell(each) if isinstance(each, str) else Cell(*each) for each in json.loads(source)]
