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
from openpyxl.utils.datetime import to_excel
from openpyxl.utils.escape import unescape

from shoal._errors import first_line
from shoal.jobs.formats import tables
from shoal.jobs.formats.rows import Cell, Input, JobError, Line
from shoal.jobs.formats.text_files import replace_invalid
from shoal.jobs.template import Template

log = logging.getLogger(__name__)

_LAST_ROW = 1 << 20
_LONGEST_CELL = 32_767
_MOST_BYTES = 1 << 30  # unpacked
_NUMBER_FORMAT = re.compile(r"(?P<before>[^#0?]*)(?P<whole>[#,0]*0)(?:\.(?P<decimals>0+))?(?P<after>[^#0?eE/]*)")
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_NO_VALUE = "a formula has no saved value; open the workbook in a spreadsheet program and save it again"


def read_workbook(path: Path, template: Template | None) -> Input:
    """The one visible sheet that has the template's columns."""
    with _opened(path) as (book, _):
        titles = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
    headers = {title: header for title in titles if (header := tables.find_header(_lines(path, title), template))}
    if not headers:
        raise tables.no_header((_lines(path, title) for title in titles), template)
    if len(headers) > 1:
        both = " and ".join(f"{title!r}" for title in list(headers)[:2])
        raise JobError(f"the sheets {both} both have the columns; hide or delete one, or save the right one as CSV")
    ((title, header),) = headers.items()
    return tables.read_table(header, _lines(path, title), template, is_strict=False)


def write_workbook(file: IO[bytes], rows: Iterable[Sequence[Cell]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()

    def written(cell: Cell) -> Any:
        own = WriteOnlyCell(sheet, cell.number)
        if cell.number is not None:
            own.number_format = cell.format
        elif cell.text:
            own.value = _UNWRITABLE.sub(lambda match: f"_x{ord(match[0]):04X}_", cell.text[:_LONGEST_CELL])
            own.data_type = "s"  # whatever it starts with
        return own

    for number, cells in enumerate(rows, 1):
        cuts = [(cell.text, at) for cell in cells for at in range(_LONGEST_CELL, len(cell.text), _LONGEST_CELL)]
        if cuts:
            log.warning("row %d has more text than a cell holds; the rest follows its last column", number)
        sheet.append([written(cell) for cell in (*cells, *(Cell(text[at:]) for text, at in cuts))])
    book.save(file)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """With the formulas' saved values, and with the formulas."""
    try:
        with ExitStack() as stack:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > _MOST_BYTES:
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
            f"{path} is not a whole xlsx workbook ({first_line(error)}); save it again as xlsx or CSV"
        ) from None


def _lines(path: Path, title: str) -> Iterator[Line]:
    with _opened(path) as books:
        for book in books:
            book[title].reset_dimensions()  # some programs write a wrong size
        both = zip(range(1, _LAST_ROW + 1), *(book[title].iter_rows() for book in books), strict=False)
        for number, values, formulas in both:
            pairs = zip(values, formulas, strict=True)
            unknown = any(each.value is None and each.data_type == "n" and own.data_type == "f" for each, own in pairs)
            yield Line(
                number, [_cell(each.value, each.number_format) for each in values], _NO_VALUE if unknown else None
            )


def _cell(value: Any, format: str | None) -> Cell:
    format = format or "General"
    if value is None or isinstance(value, str):
        # A character beyond 16 bits may be escaped as two halves.
        return Cell(
            replace_invalid(unescape(value or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
        )
    if isinstance(value, bool):
        return Cell(str(value).upper())
    if isinstance(value, int | float):
        return Cell(_shown(value, format), value, format)
    text = str(value).removesuffix(" 00:00:00") if isinstance(value, datetime.datetime) else str(value)
    return Cell(text, to_excel(value), format)


def _shown(value: float, format: str) -> str:
    """With the zeros, separators and signs that its format adds, but never with fewer digits than it has."""
    number, shown = Decimal(f"{value:.15g}"), re.sub(r'\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|[_*].|["\\]', r"\1", format)
    if not (parts := _NUMBER_FORMAT.fullmatch(shown.partition(";")[0])) or not number.is_finite():
        return f"{number:f}"
    number = (number * 100 if "%" in shown else number).normalize()
    decimals = max(len(parts["decimals"] or ""), -int(number.as_tuple().exponent))
    whole, point, fraction = f"{abs(number):{',' * (',' in parts['whole'])}.{decimals}f}".partition(".")
    whole = whole.zfill(parts["whole"].count("0"))
    return f"{'-' * (number < 0)}{parts['before']}{whole}{point}{fraction}{parts['after']}"
