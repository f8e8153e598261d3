"""Reads and writes xlsx."""

import datetime
import logging
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.cell import column_index_from_string
from openpyxl.utils.datetime import from_excel, to_excel
from openpyxl.utils.escape import unescape

from shoal._errors import first_line
from shoal.jobs.formats import headers
from shoal.jobs.formats.reading import Reading
from shoal.jobs.formats.rows import Cell, JobError, RowPrompts, TableLine, listed_names, matching_columns
from shoal.jobs.formats.tables import Table
from shoal.text.encodings import replace_invalid

log = logging.getLogger(__name__)

_MAX_ROWS = 1 << 20
_MAX_CELL_CHARS = 32_767
_MAX_BYTES = 1 << 30  # unpacked
_NUMBER_FORMAT = re.compile(r"(?P<before>[^#0?]*)(?P<whole>[#,0]*0)(?:\.(?P<decimals>0+))?(?P<after>[^#0?eE/]*)")
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")
_STRICT_NAMESPACE = b"http://purl.oclc.org/ooxml/spreadsheetml/main"
_NO_VALUE = "a formula has no saved value; open the workbook in a spreadsheet program and save it again"


def find_worksheet(path: Path, given: Reading, prompts: RowPrompts | None) -> Table:
    """The sheet that is asked for, or else the one visible sheet that has the template's columns."""
    every, visible = sheet_titles(path)
    titles = visible if given.sheet is None else [_find_sheet(given.sheet, every, visible)]
    first = {title: headers.first_lines(_lines(path, title, given.header_row)) for title in titles}
    found = {
        title: each for title in titles if (each := headers.choose_header(first[title], given.header_row, prompts))
    }
    if not found:
        raise headers.no_header_error(first.values(), given.header_row, prompts)
    if len(found) > 1:
        both = " and ".join(f"{title!r}" for title in list(found)[:2])
        raise JobError(f"the sheets {both} both have the columns; choose one with `sheet`")
    ((title, header),) = found.items()
    return Table(Reading(title), header, _lines(path, title, header.number))


def visible_tables(path: Path, titles: Sequence[str]) -> Iterator[Table]:
    """The table of each of these sheets that isn't empty."""
    for title in titles:
        if header := headers.choose_header(headers.first_lines(_lines(path, title, None)), None, None):
            yield Table(Reading(title), header, _lines(path, title, header.number))


def sheet_titles(path: Path) -> tuple[list[str], list[str]]:
    """Every sheet's name, and those of the visible ones."""
    with _open_workbook(path) as (book, _):
        sheets = book.worksheets
    return [each.title for each in sheets], [each.title for each in sheets if each.sheet_state == "visible"]


def write_workbook(file: IO[bytes], rows: Iterable[Sequence[Cell]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def output_cell(cell: Cell) -> Any:
        out = WriteOnlyCell(sheet, cell.number)
        if cell.number is not None:
            out.number_format = cell.format
        elif cell.text:
            out.value = _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", cell.text[:_MAX_CELL_CHARS])
            out.data_type = "s"  # a string, never a formula
        return out

    for number, cells in enumerate(rows, 1):
        overflow = [
            (cell.text, start) for cell in cells for start in range(_MAX_CELL_CHARS, len(cell.text), _MAX_CELL_CHARS)
        ]
        if overflow:
            log.warning("row %d has more text than a cell holds; the rest follows its last column", number)
        sheet.append([output_cell(cell) for cell in (*cells, *(Cell(text[start:]) for text, start in overflow))])
    book.save(file)


def cell_value(cell: Cell) -> Any:
    """A number, a date or a time as it was in the workbook, and otherwise the text."""
    if cell.number is None or not is_date_format(cell.format):
        return cell.text if cell.number is None else cell.number
    return from_excel(cell.number, timedelta=is_timedelta_format(cell.format))


def _find_sheet(name: str, titles: list[str], visible: list[str]) -> str:
    """Find a sheet by its name, or else by its position among the visible tabs, from 1."""
    if len(found := matching_columns(name, titles)) == 1:
        return titles[found[0]]
    if name.isdecimal() and 1 <= int(name) <= len(visible):
        return visible[int(name) - 1]
    raise JobError(f"`sheet` is {name!r:.60}; give one of the workbook's sheets, which are {listed_names(titles)}")


@contextmanager
def _open_workbook(path: Path) -> Iterator[tuple[Any, Any]]:
    """The workbook opened twice: with its formulas' saved values, and with the formulas themselves."""
    try:
        with ExitStack() as stack:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MAX_BYTES:
                    raise JobError(f"{path} unpacks to more than 1 GB; save it as CSV")
                parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
                if any(_STRICT_NAMESPACE in part for part in parts):  # openpyxl would find no sheet in it
                    raise JobError(f"{path} is a Strict Open XML workbook; save it as an Excel Workbook (xlsx) or CSV")
            warnings.filterwarnings("ignore", module="openpyxl")  # about the styles and extensions that it drops
            values, formulas = (
                stack.enter_context(
                    closing(openpyxl.load_workbook(stack.enter_context(path.open("rb")), True, data_only=only))
                )
                for only in (True, False)
            )
            yield values, formulas
    except JobError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise JobError(
            f"{path} is not a valid xlsx workbook ({first_line(error)}); save it again as xlsx or CSV"
        ) from None


def _lines(path: Path, title: str, start: int | None) -> Iterator[TableLine]:
    """The sheet's rows from the one numbered `start`."""
    with _open_workbook(path) as books:
        for book in books:
            book[title].reset_dimensions()  # some programs write a wrong size
        both = zip(range(1, _MAX_ROWS + 1), *(book[title].iter_rows() for book in books), strict=False)
        lines = _with_merged((_line(*each) for each in both), _merged_ranges(books[0][title]))
        yield from islice(lines, (start or 1) - 1, None)


def _line(number: int, values: Sequence[Any], formulas: Sequence[Any]) -> TableLine:
    pairs = zip(values, formulas, strict=True)
    lacks_value = any(
        each.value is None and each.data_type == "n" and formula.data_type == "f" for each, formula in pairs
    )
    cells = [_cell(each.value, each.number_format) for each in values]
    return TableLine(number, cells, _NO_VALUE if lacks_value else None)


def _merged_ranges(sheet: Any) -> dict[int, dict[int, int]]:
    """The last row of each merged cell, by its first row and the index of its first column.

    openpyxl gives these only if it loads the whole sheet into memory, so they are taken from the sheet's XML.
    """
    ranges: dict[int, dict[int, int]] = defaultdict(dict)
    with sheet._get_source() as file:
        rest = b""
        while chunk := file.read(1 << 20):
            for column, first, last in _MERGED.findall(rest + chunk):
                ranges[int(first)][column_index_from_string(column.decode()) - 1] = int(last)
            rest = chunk[-200:]
    return ranges


def _with_merged(lines: Iterable[TableLine], ranges: dict[int, dict[int, int]]) -> Iterator[TableLine]:
    """Gives a merged cell's value to each row that it covers. A row with no value of its own stays empty."""
    covering: dict[int, tuple[TableLine, int]] = {}  # by column: the line with the value, and the last row
    for line in lines:
        covering = {column: each for column, each in covering.items() if each[1] >= line.number}
        if covering and line.filled:
            cells, error = [*line.cells, *[Cell("")] * (max(covering) + 1 - len(line.cells))], line.error
            for column, (first, _) in covering.items():
                cells[column] = first.cells[column]
                error = error or (None if cells[column].text else first.error)
            line = TableLine(line.number, cells, error)
        starting = ranges.get(line.number, {})
        covering |= {column: (line, last) for column, last in starting.items() if column < len(line.cells)}
        yield line


def _cell(value: Any, format: str | None) -> Cell:
    format = format or "General"
    if value is None or isinstance(value, str):
        # A character beyond 16 bits may be escaped as a surrogate pair.
        return Cell(
            replace_invalid(unescape(value or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        )
    if isinstance(value, bool):
        return Cell(str(value).upper())
    if isinstance(value, int | float):
        return Cell(_format_number(value, format), value, format)
    text = str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)
    return Cell(text, to_excel(value), format)


def _format_number(value: float, format: str) -> str:
    """The number with the zeros, separators and signs of its format, but never rounded."""
    number, pattern = Decimal(f"{value:.15g}"), re.sub(r'\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', r"\1", format)
    if not (parts := _NUMBER_FORMAT.fullmatch(pattern.partition(";")[0])) or not number.is_finite():
        return f"{number:f}"
    number = (number * 100 if "%" in pattern else number).normalize()
    decimals = max(len(parts["decimals"] or ""), -int(number.as_tuple().exponent))
    whole, point, fraction = f"{abs(number):{',' * (',' in parts['whole'])}.{decimals}f}".partition(".")
    whole = whole.zfill(parts["whole"].count("0"))
    return f"{'-' * (number < 0)}{parts['before']}{whole}{point}{fraction}{parts['after']}"
