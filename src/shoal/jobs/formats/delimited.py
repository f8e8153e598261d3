"""Reads CSV and TSV, and text with a prompt on each line."""

import csv
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from shoal.jobs.formats import tables
from shoal.jobs.formats.rows import Cell, Input, Line
from shoal.jobs.formats.text_files import open_text
from shoal.jobs.template import Template

_SEPARATORS = ",;\t|"
_NONE = "\x1f"  # for a table of one column, whose commas are text
_LONGEST_VALUE = 1 << 22
_BAD_QUOTES = 'a quoted value is not closed properly; write each " inside one as ""'


def read_delimited(path: Path, encoding: str, template: Template | None) -> Input:
    """The separator is the one that makes the widest header with the template's columns."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_VALUE))
    headers = {each: tables.find_header(_lines(path, encoding, each), template) for each in _SEPARATORS}
    found = [(header, separator) for separator, header in headers.items() if header]
    if not found:
        raise tables.no_header((_lines(path, encoding, each) for each in _SEPARATORS), template)
    header, separator = max(found, key=lambda each: (len(each[0].cells), -each[0].number))
    is_spaced = len(header.cells) > 1 and all(cell.text[:1] == " " for cell in header.cells[1:])
    lines = _lines(path, encoding, separator if len(header.cells) > 1 else _NONE, is_spaced=is_spaced)
    return tables.read_table(header, lines, template, is_strict=True)


def read_lines(path: Path, encoding: str, template: Template | None) -> Input:
    """One column, under the name that the template gives it."""

    def lines() -> Iterator[Line]:
        with open_text(path, encoding) as file:
            for number, text in enumerate(file, 1):
                yield Line(number, [Cell(text.removesuffix("\n"))])

    header = Line(0, [Cell(template.fields[0] if template else "prompt")])
    return tables.read_table(header, lines(), template, is_strict=True)


def _lines(path: Path, encoding: str, separator: str, *, is_spaced: bool = False) -> Iterator[Line]:
    """A bad quote spoils only its own line: those that it swallowed are read again."""
    with open_text(path, encoding) as file:
        again: deque[str] = deque()
        taken: list[str] = []

        def texts() -> Iterator[str]:
            while text := again.popleft() if again else file.readline():
                taken.append(text)
                yield text

        number = 1
        while True:
            try:
                for values in csv.reader(texts(), delimiter=separator, strict=True, skipinitialspace=is_spaced):
                    yield Line(number, [Cell(value) for value in values])
                    number += len(taken)
                    taken.clear()
                return
            except csv.Error:
                # Where no value needs quotes to hold the separator, they are most likely part of the text.
                values = taken[0].removesuffix("\n").split(separator)
                yield Line(
                    number, [Cell(value) for value in values], None if separator in ("\t", _NONE) else _BAD_QUOTES
                )
                again.extendleft(reversed(taken[1:]))
                taken.clear()
                number += 1
