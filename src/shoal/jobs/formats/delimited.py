"""Reads tables that are text: CSV, TSV, and a prompt on each line. Finds the separator, and catches stray quotes."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from statistics import mode

from shoal.jobs.formats import headers
from shoal.jobs.formats.reading import Reading
from shoal.jobs.formats.rows import Cell, JobError, RowPrompts, TableLine
from shoal.jobs.formats.tables import Table
from shoal.text.encodings import open_text

_ONE_COLUMN = "none"
_SEPARATORS = "\t|;,"  # where two fit equally well, the one that is rarer in prose comes first
_MAX_FIELD_CHARS = 1 << 22
_BAD_QUOTES = 'a quoted value is not closed properly; write each " inside one as ""'
_STRAY_QUOTES = (
    'lines {} to {} look like rows, but a " at each end makes them one value; '
    "take those quotes out, or if it is one value, save the file as xlsx"
)


@dataclass(frozen=True)
class _Split:
    """A file's first lines under one separator, with the header that their shapes suggest."""

    separator: str
    lines: Sequence[TableLine]
    header: TableLine

    @property
    def body(self) -> list[TableLine]:
        return [line for line in self.lines if line.number > self.header.number]

    @property
    def fit(self) -> tuple[bool, int, int]:
        """Higher for a likelier separator: whether it makes a table, how many lines it splits, and into how many."""
        width, body = len(self.header.cells), self.body
        split_alike = [line for line in body if 1 < len(line.cells) <= width]
        alike, covered = len(split_alike), 1 + sum(line.span for line in split_alike if not line.error)
        if width == 1 or (self.header.error and self.header is not self.lines[0]):
            return False, 0, 0
        if self.header is self.lines[0]:
            return not _is_spaced(self.header) or 2 * alike >= len(body), covered, width
        if not self.header.number:
            is_table = all(len(line.cells) == width for line in body)
        elif _is_spaced(self.header):  # sentences have commas too, but seldom the same number of them
            is_table = width > 2 and {len(line.cells) for line in body} == {width}
        else:
            is_table = 2 * alike >= len(body) > 0 and not self.header.texts[0][:1].isdigit()
        return is_table, covered, width


def find_delimited(path: Path, given: Reading, prompts: RowPrompts | None) -> Table:
    """`given` has the encoding, and whatever else the user has said. The rest is found."""
    splits = _splits(path, given)
    found = [each for each in splits if any(headers.has_fields(line, prompts) for line in (each.header, *each.lines))]
    split = _choose_split(found, prompts) if found and prompts and given.header_row is None else next(iter(found), None)
    if not (split and (header := headers.choose_header(split.lines, given.header_row, prompts))):
        raise headers.no_header_error((each.lines for each in splits), given.header_row, prompts)
    separator = given.separator or (split.separator if len(header.cells) > 1 else _ONE_COLUMN)
    reading = replace(given, separator=separator)
    lines = _lines(path, reading, max(header.number, 1), len(header.cells), skip_spaces=_is_spaced(header))
    return Table(reading, header, lines)


def prompt_lines(path: Path, given: Reading, name: str) -> Table:
    """A text file as one column of that name. Its quotes and commas are text."""

    def lines() -> Iterator[TableLine]:
        with open_text(path, given.encoding) as file:
            for number, text in enumerate(file, 1):
                yield TableLine(number, [Cell(text.removesuffix("\n"))])

    return Table(replace(given, separator=_ONE_COLUMN), TableLine(0, [Cell(name)]), lines())


def _splits(path: Path, given: Reading) -> list[_Split]:
    """The likeliest first. One column comes after the separators that make a table, and before the others."""
    start, splits = given.header_row or 1, []
    for separator in [given.separator] if given.separator else [*_SEPARATORS, _ONE_COLUMN]:
        reading = replace(given, separator=separator)
        # Stray quotes are told by the table's width, so the usual width is measured first.
        widths = (len(line.cells) for line in reversed(headers.first_lines(_lines(path, reading, start, 1))))
        width = mode([each for each in widths if each > 1] or [2])
        lines = headers.first_lines(_lines(path, reading, start, width))
        if header := headers.choose_header(lines, given.header_row, None):
            splits.append(_Split(separator, lines, header))
    return sorted(splits, key=lambda each: (each.fit[0], each.separator == _ONE_COLUMN, each.fit), reverse=True)


def _choose_split(found: Sequence[_Split], prompts: RowPrompts) -> _Split:
    """`found` each have a line with the template's columns. Raises if two of them are plausible."""
    best, *others = found
    tied = [each for each in found if each.fit[0] and each.fit == best.fit and headers.has_fields(each.header, prompts)]
    if len(tied) > 1:
        both = " or at ".join(repr(each.separator) for each in tied[:2])
        raise JobError(f"line {best.header.number} could be split at {both}; say which with `separator`", "separator")
    column = next((each for each in others if each.separator == _ONE_COLUMN), None)
    if not (column and len(column.lines) > 1 and headers.has_fields(name := column.lines[0], prompts)):
        return best
    # The first line is the template's one name. It is a title, or the header of a column that has separators in it.
    is_apart = column.lines[1].number > name.number + name.span
    if is_apart or headers.heads_numbers(best.header, best.body):
        return best
    if headers.has_fields(best.header, prompts):
        raise headers.two_headers_error(name, best.header)
    return column


def _is_spaced(line: TableLine) -> bool:
    """Whether a space follows each separator."""
    return len(line.cells) > 1 and all(cell.text[:1] == " " for cell in line.cells[1:])


def _lines(path: Path, reading: Reading, start: int, width: int, *, skip_spaces: bool = False) -> Iterator[TableLine]:
    """The file from the line `start`, as a table of `width` columns. A stray quote swallows no other line."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_FIELD_CHARS))
    separator = "\x1f" if reading.separator in (None, _ONE_COLUMN) else str(reading.separator)
    quotes_are_text = separator in "\t\x1f"  # since no value needs them to hold the separator

    def unquoted(number: int, text: str, error: str) -> TableLine:
        cells = [Cell(value) for value in text.removesuffix("\n").split(separator)]
        return TableLine(number, cells, None if quotes_are_text or not text.replace(separator, "").strip() else error)

    with open_text(path, reading.encoding) as file:
        unread = islice(file, start - 1, None)
        to_reread: deque[str] = deque()
        consumed: list[str] = []

        def text_lines() -> Iterator[str]:
            while text := to_reread.popleft() if to_reread else next(unread, ""):
                consumed.append(text)
                yield text

        number = start
        while True:
            try:
                for values in csv.reader(text_lines(), delimiter=separator, strict=True, skipinitialspace=skip_spaces):
                    if len(consumed) > 1 and _joins_rows(values, separator, width, skip_spaces):
                        error = _STRAY_QUOTES.format(number, number + len(consumed) - 1)
                        yield from (unquoted(each, text, error) for each, text in enumerate(consumed, number))
                    else:
                        yield TableLine(number, [Cell(value) for value in values], span=len(consumed))
                    number += len(consumed)
                    consumed.clear()
                return
            except csv.Error:
                yield unquoted(number, consumed[0], _BAD_QUOTES)
                to_reread.extendleft(reversed(consumed[1:]))
                consumed.clear()
                number += 1


def _joins_rows(values: Sequence[str], separator: str, width: int, is_spaced: bool) -> bool:
    """Whether the lines of a quoted value would be rows of the table, if its quotes were text."""

    def separators(text: str) -> int:
        """A comma before a space is prose, and so is a line's only one at its end. A tab may be an indent."""
        count = text.lstrip("\t").count(separator)
        if separator not in ",;" or is_spaced:
            return count
        return count - text.count(f"{separator} ") - (count == 1 and text.endswith(separator))

    for index, value in enumerate(values):
        if "\n" in value and width > 1:
            first, *middle, last = value.split("\n")
            between = [separators(text) >= width - 1 for text in middle if text.strip()]
            starts_as_row = index + separators(first) >= width - 1
            ends_as_row = separators(last) + len(values) - index >= width
            # Either end may be a title or a note, but then the lines between, or the count of values, must tell.
            signs = starts_as_row + ends_as_row + min(sum(between), 2) + (len(values) < width)
            if signs >= (2 if starts_as_row and ends_as_row else 3) and 2 * sum(between) >= len(between):
                return True
    return False
