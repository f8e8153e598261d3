"""Reads and writes xlsx."""

import datetime
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.datetime import from_excel, to_excel
from openpyxl.utils.escape import unescape

from shoal._errors import first_line
from shoal.jobs.formats import tables
from shoal.jobs.formats.rows import Cell, JobError, JobInput, RowPrompts, TableLine, listed_names, matching_columns
from shoal.jobs.formats.text_files import replace_invalid

log = logging.getLogger(__name__)

_MAX_ROWS = 1 << 20
_MAX_CELL_CHARS = 32_767
_MAX_BYTES = 1 << 30  # unpacked
_NUMBER_FORMAT = re.compile(r"(?P<before>[^#0?]*)(?P<whole>[#,0]*0)(?:\.(?P<decimals>0+))?(?P<after>[^#0?eE/]*)")
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_NO_VALUE = "a formula has no saved value; open the workbook in a spreadsheet program and save it again"


def read_workbook(path: Path, prompts: RowPrompts, sheet: str | None) -> JobInput:
    """The sheet that is asked for, or else the one visible sheet that has the template's columns."""
    with _open_workbook(path) as (book, _):
        states = {each.title: each.sheet_state for each in book.worksheets}
    visible = [title for title, state in states.items() if state == "visible"]
    titles = visible if sheet is None else [_find_sheet(sheet, list(states), visible)]
    headers = {title: header for title in titles if (header := tables.find_header(_lines(path, title), prompts))}
    if not headers:
        raise tables.no_header_error((_lines(path, title) for title in titles), prompts)
    if len(headers) > 1:
        both = " and ".join(f"{title!r}" for title in list(headers)[:2])
        raise JobError(f"the sheets {both} both have the columns; choose one with `sheet`")
    ((title, header),) = headers.items()
    return tables.read_table(header, _lines(path, title), prompts, is_strict=False)


def guess_headers(path: Path) -> dict[str, list[str]]:
    """The column names of each visible sheet, by the sheet's name."""
    with _open_workbook(path) as (book, _):
        titles = [each.title for each in book.worksheets if each.sheet_state == "visible"]
    return {title: tables.guess_header(_lines(path, title)) for title in titles}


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


def _lines(path: Path, title: str) -> Iterator[TableLine]:
    with _open_workbook(path) as books:
        for book in books:
            book[title].reset_dimensions()  # some programs write a wrong size
        both = zip(range(1, _MAX_ROWS + 1), *(book[title].iter_rows() for book in books), strict=False)
        for number, values, formulas in both:
            pairs = zip(values, formulas, strict=True)
            lacks_value = any(
                each.value is None and each.data_type == "n" and formula.data_type == "f" for each, formula in pairs
            )
            yield TableLine(
                number, [_cell(each.value, each.number_format) for each in values], _NO_VALUE if lacks_value else None
            )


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
