"""Finds a table's header among its first lines, under any titles, notes and headings that group columns.

The lines' shapes give a first choice, which is all that the dashboard's preview has. A template's names confirm or
correct it. Where the two point to different lines that could each be the header, the user is asked.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import chain, islice, pairwise

from shoal.jobs.formats.rows import Cell, JobError, RowPrompts, TableLine, matching_columns, normalise_name

HEADER_SEARCH_LINES = 50
_MAX_NOTES = 4  # more lines than this, each as full as a header under them, are a table of their own
_NUMBER = re.compile(r"[^\w]*\d[\d\W]*")  # or a date, a time or an amount
_DIRECTIVE = re.compile(r"sep=.?|```\w*")
_USUAL_NAME = re.compile(
    r"(answer|body|comment|content|description|feedback|message|name|note|prompt|question|review|sentence|text)s?|\w+_\w+",
    re.IGNORECASE,
)
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}|\b\d{1,2},? (\w+ )?20\d\d\b")


def first_lines(lines: Iterable[TableLine]) -> list[TableLine]:
    """The lines among which a header is looked for. None is empty."""
    return list(islice((line for line in lines if line.filled), HEADER_SEARCH_LINES))


def choose_header(lines: Sequence[TableLine], header_row: int | None, prompts: RowPrompts | None) -> TableLine | None:
    """None if no line has the template's columns. With a `header_row`, `lines` start there."""
    if not lines:
        return None
    if header_row == 0:
        width = max(len(line.texts) for line in lines)
        header = TableLine(0, [Cell(f"column {index + 1}") for index in range(width)])
    elif header_row is not None:
        header = lines[0]
    else:
        header = guess_header(lines)
        if prompts and (named := [line for line in lines if has_fields(line, prompts)]):
            return _named_header(lines, header, named, prompts)
    return header if header_row in (None, header.number) and has_fields(header, prompts) else None


def has_fields(line: TableLine, prompts: RowPrompts | None) -> bool:
    return not prompts or all(matching_columns(field, line.texts) for field in prompts.fields)


def guess_header(lines: Sequence[TableLine]) -> TableLine:
    """The first line, unless a later one shows it to be a title or a note."""
    after_gaps = {line.number for above, line in pairwise(lines) if line.number > above.number + above.span}
    lines = [line for line in lines if not _is_note(line)] or lines
    if all(line.filled == 1 for line in lines):
        return _one_column_header(lines, after_gaps)
    best = 0
    for index, line in enumerate(lines[1:], 1):
        has_rows_above = any(each.filled >= line.filled for each in lines[best + 1 : index])
        if not has_rows_above and _is_above(lines[best], line, lines[index + 1 :], line.number in after_gaps):
            best = index
    return lines[best]


def is_names(line: TableLine) -> bool:
    """Whether its cells could all be columns' names."""
    texts = list(filter(None, line.texts))
    return len(set(texts)) == len(texts) and not any(map(_NUMBER.fullmatch, texts))


def heads_numbers(line: TableLine, below: Sequence[TableLine]) -> bool:
    """Whether a cell with no digit stands over cells that mostly have one, as `ID` does."""
    for index, name in enumerate(line.texts):
        values = [text for each in below if each.filled > 1 for text in each.texts[index : index + 1] if text]
        if name and not _has_digit(name) and 2 * sum(map(_has_digit, values)) > len(values):
            return True
    return False


def two_headers_error(first: TableLine, second: TableLine) -> JobError:
    shown = (f"line {each.number} ({', '.join(filter(None, each.texts))!r:.60})" for each in (first, second))
    return JobError(f"the header could be {' or '.join(shown)}; say which with `header_row`", "header_row")


def no_header_error(
    candidates: Iterable[Sequence[TableLine]], header_row: int | None, prompts: RowPrompts | None
) -> JobError:
    """Names the columns of the likeliest header. `candidates` are the first lines of each way to read the file."""
    headers = list(filter(None, (choose_header(lines, header_row, None) for lines in candidates)))
    if not headers and header_row:
        return JobError(f"`header_row` is {header_row}, and that line is empty; give the line with the columns' names")
    if not (headers and prompts):
        return JobError("the input has no rows; check that it is the right file")
    best = max(headers, key=lambda line: sum(bool(matching_columns(each, line.texts)) for each in prompts.fields)).texts
    return prompts.missing_error(next(field for field in prompts.fields if not matching_columns(field, best)), best)


def _named_header(
    lines: Sequence[TableLine], guess: TableLine, named: Sequence[TableLine], prompts: RowPrompts
) -> TableLine:
    """`named` are the lines that have the template's columns."""
    header = guess if guess in named else max(named, key=lambda line: line.filled > 1)
    as_full_above = sum(line.number < header.number and line.filled >= header.filled for line in lines)
    if header.number < guess.number and header.filled < guess.filled:  # a title or a heading has the names
        raise two_headers_error(header, guess)
    if header.number > guess.number and as_full_above:  # a row may have them
        fields = set(map(normalise_name, prompts.fields))
        has_number = any(_NUMBER.fullmatch(text) and normalise_name(text) not in fields for text in header.texts)
        if has_number or as_full_above > _MAX_NOTES:
            raise two_headers_error(guess, header)
    for line in named:
        is_rival = line.filled >= max(header.filled, 2) and is_names(line) and line.names != header.names
        if is_rival and line.number > header.number and line in lines[: lines.index(header) + _MAX_NOTES + 2]:
            raise two_headers_error(header, line)
    return header


def _is_note(line: TableLine) -> bool:
    """A comment, Excel's `sep=;`, Markdown's fence, or a label and its value, such as `Exported by:, Ann`."""
    first, *others = filter(None, line.texts)
    if _DIRECTIVE.fullmatch(first) and not others:
        return True
    if first.startswith("# ") and all(cell.text[:1] in ("", " ") for cell in line.cells[1:]):
        return True
    return first.endswith(":") and len(others) == 1 and not others[0].endswith(":")


def _is_above(line: TableLine, later: TableLine, below: Sequence[TableLine], is_apart: bool) -> bool:
    """Whether `later`, which `is_apart` if an empty line is before it, is a likelier header than `line`."""
    if later.filled < max(line.filled, 2) or later.names == line.names:
        return False
    is_usual_width = 2 * sum(len(each.cells) >= len(later.texts) for each in below) >= len(below) > 0
    if not (is_usual_width or (is_names(later) and below and (is_apart or line.filled == 1) and later.filled > 2)):
        return False  # a row with a remark beside it, or with a separator in a value
    if line.filled == 1:
        lacks_one_name = len(line.cells) == len(later.texts) == 2 and not is_apart
        return not lacks_one_name or (bool(line.texts[0]) and _could_head(later, below))
    if not _could_head(later, below):
        return False
    if any(map(_DATE.search, line.texts)):
        return True
    if later.filled == line.filled:
        if line.texts[0] and not later.texts[0] and below and all(each.texts[0] for each in below):
            return True  # only the header leaves the first column empty, as pandas does
        return (is_apart or not (is_names(line) or any(map(_has_digit, later.texts)))) and heads_numbers(later, below)
    is_sparse = "" in line.texts[1:] or 2 * line.filled <= later.filled
    shares_a_name = bool(set(line.names) & set(later.names) - {""})
    return is_apart or is_sparse or shares_a_name or not is_names(line) or heads_numbers(later, below)


def _could_head(line: TableLine, below: Sequence[TableLine]) -> bool:
    """Codes such as A17 are names only beside a plain name that stands over numbers."""
    return is_names(line) and (not any(map(_has_digit, line.texts)) or heads_numbers(line, below))


def _one_column_header(lines: Sequence[TableLine], after_gaps: set[int]) -> TableLine:
    """Every line has the same shape, so only the words and an empty line can tell a title from the header."""
    candidates = lines[:-1][:_MAX_NOTES]
    set_apart = [line for line in candidates[1:2] if after_gaps == {line.number}]
    usual = (line for line in (*set_apart, *candidates) if _USUAL_NAME.fullmatch(line.texts[-1]))
    short = (line for line in set_apart if re.fullmatch(r"\w+( \w+)?", line.texts[-1]))
    return next(chain(usual, short), lines[0])


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
