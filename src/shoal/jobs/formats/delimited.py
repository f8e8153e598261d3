"""Reads CSV and TSV, and text with a prompt on each line."""

import csv
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from shoal.jobs.formats import tables
from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.rows import Cell, JobInput, TableLine
from shoal.jobs.formats.text_files import open_text

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a table of one column, whose commas are text
_MAX_FIELD_CHARS = 1 << 22
_BAD_QUOTES = 'a quoted value is not closed properly; write each " inside one as ""'


def read_delimited(path: Path, encoding: str, prompts: RowPrompts) -> JobInput:
    """The separator is the one that makes the widest header with the template's columns."""
    headers = {each: tables.find_header(_lines(path, encoding, each), prompts) for each in _SEPARATORS}
    found = [(header, separator) for separator, header in headers.items() if header]
    if not found:
        raise tables.no_header_error((_lines(path, encoding, each) for each in _SEPARATORS), prompts)
    header, separator = max(found, key=lambda each: (len(each[0].cells), -each[0].number))
    skip_spaces = len(header.cells) > 1 and all(cell.text[:1] == " " for cell in header.cells[1:])
    lines = _lines(path, encoding, separator if len(header.cells) > 1 else _NO_SEPARATOR, skip_spaces=skip_spaces)
    return tables.read_table(header, lines, prompts, is_strict=True)


def guess_header(path: Path, encoding: str) -> list[str]:
    """The separator is the one that splits the most lines alike. If none splits over half, there is one column."""

    def agreement(separator: str) -> tuple[float, int]:
        first = list(islice(filter(tables.count_filled, _lines(path, encoding, separator)), tables.HEADER_SEARCH_LINES))
        widths = Counter(len(line.cells) for line in first if len(line.cells) > 1 and not line.error)
        return max(((count / len(first), width) for width, count in widths.items()), default=(0, 0))

    (share, _), separator = max((agreement(each), each) for each in _SEPARATORS)
    return tables.guess_header(_lines(path, encoding, separator if share > 0.5 else _NO_SEPARATOR))


def read_lines(path: Path, encoding: str, prompts: RowPrompts) -> JobInput:
    """One column, under the name that the template gives it."""

    def lines() -> Iterator[TableLine]:
        with open_text(path, encoding) as file:
            for number, text in enumerate(file, 1):
                yield TableLine(number, [Cell(text.removesuffix("\n"))])

    header = TableLine(0, [Cell(prompts.fields[0])])
    return tables.read_table(header, lines(), prompts, is_strict=True)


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
