"""An input's rows, and the prompt that each one makes from a template, its values and any picture."""

import json
import logging
import re
import stat
import unicodedata
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any, Literal, NamedTuple

from shoal._errors import ShoalError
from shoal.jobs.formats.reading import LineCounts, Reading
from shoal.text import documents
from shoal.text.encodings import DAMAGED_MESSAGE, is_damaged, replace_invalid
from shoal.text.picture_source import MAX_BYTES, data_url

log = logging.getLogger(__name__)

# requests: OpenAI's batch lines. records: any other JSON objects. A text file is a table of one column.
# typed: the rows of Parquet or from Python, stored as records are.
InputKind = Literal["requests", "records", "table", "typed"]
# A field has no quote in it, so a template can show JSON as it is.
_FIELD = r"\{([^{}\"\n]*[^{}\"\s][^{}\"\n]*)\}"
# With more spaces than this, it is likelier to be a sentence that ends in a file's name.
_PICTURE_PATH = re.compile(r"\S+(?: \S+){0,7}\.(?:png|jpe?g|webp|gif|bmp|tiff?|heic)", re.IGNORECASE)
_MAX_PATH_CHARS = 500
_REQUEST_FIELD = re.compile(r"^(messages|input)\[\d+\]\.content\[0\]\S*")


class JobError(ShoalError):
    """A job can't start or go on. What it has done so far is kept."""

    code = "job_error"


@dataclass(frozen=True, slots=True)
class Cell:
    """A job stores a numeric cell as a list of these fields, so their order is fixed."""

    text: str  # as a spreadsheet displays it
    number: float | None = None  # in a workbook: the value, with dates as serial day numbers
    format: str = "General"


@dataclass(frozen=True)
class TableLine:
    """One line of a table as it was read: a title, the header or data."""

    number: int
    cells: Sequence[Cell]
    error: str | None = None
    span: int = 1  # the lines of the file that it takes, since a quoted value may have line breaks

    @cached_property
    def texts(self) -> list[str]:
        """Stripped, and without trailing empty cells."""
        found = [replace_invalid(cell.text).strip() for cell in self.cells]
        while found and not found[-1]:
            found.pop()
        return found

    @cached_property
    def names(self) -> list[str]:
        return list(map(normalise_name, self.texts))

    @property
    def filled(self) -> int:
        return sum(map(bool, self.texts))


@dataclass(frozen=True, slots=True)
class InputRow:
    """One row of a job, and the request for it."""

    line: int
    source: str  # JSON to copy into the output: a table's cells, or a JSONL record as it was written
    id: str | None = None  # its custom_id, unique in the job
    url: str = "/v1/chat/completions"
    body: dict[str, Any] | None = None
    error: str | None = None  # why the row is invalid; it is then never sent
    label: str | None = None  # its `id` column, used only to warn of repeats


@dataclass(frozen=True)
class JobInput:
    kind: InputKind
    columns: list[str]  # for JSONL records, complete only once `rows` is exhausted
    rows: Iterator[InputRow]
    reading: Reading | None = None  # this and `lines` are for text files and workbooks
    lines: LineCounts | None = None


def check_unique(columns: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(columns).items() if count > 1]:
        raise JobError(f"the input has two columns named {repeated[0]!r:.60}; rename one")


def normalise_name(name: str) -> str:
    """A column's name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name).casefold())


def matching_columns(field: str, columns: Sequence[str]) -> list[int]:
    """The columns that a field may mean: those with exactly its name, or else those that match once normalised."""
    exact = [index for index, name in enumerate(columns) if name == field]
    return exact or [index for index, name in enumerate(columns) if normalise_name(name) == normalise_name(field)]


def find_column(field: str, columns: Sequence[str]) -> int:
    found = matching_columns(field, columns)
    if len(found) > 1:
        names = " and ".join(f"{columns[index]!r:.60} (column {index + 1})" for index in found[:3])
        raise JobError(f"{{{field}}} could mean {names}; rename one")
    if not found:
        raise missing_column_error(field, columns)
    return found[0]


def listed_names(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.60}" for name in names[:30] if name) or "none"


def missing_column_error(field: str | None, columns: Sequence[str]) -> JobError:
    """`field` is None when there is no template, and so the missing column is `prompt`."""
    names = listed_names(columns)
    if field is None:
        return JobError(
            f'no column is named prompt, so give `template`, as in "Classify: {{review}}"; the columns are {names}'
        )
    return JobError(f"`template` has {{{field}}}, and the input has no such column; its columns are {names}")


class PromptTemplate:
    """`{name}` is a column's value. In a template with `{{`, each doubled brace stands for one."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._pattern = re.compile(rf"\{{\{{|\}}\}}|{_FIELD}" if "{{" in text else _FIELD)
        self.uses = Counter(match[1] for match in self._pattern.finditer(text) if match[1])
        self.fields = list(self.uses)

    def fill(self, values: Mapping[str, str]) -> str:
        return self._pattern.sub(lambda match: values[match[1]] if match[1] else match[0][0], self._text)


class _FileKind(NamedTuple):
    word: str
    option: str
    key: str  # a stored request has the file's path under this, until the row is sent
    max_bytes: int


_PICTURE = _FileKind("picture", "image_column", "picture", MAX_BYTES)
_DOCUMENT = _FileKind("document", "document_column", "document", documents.MAX_BYTES)


class RowPrompts:
    """Makes each row's chat request from the template, or else its column `prompt`, and any picture or document."""

    def __init__(
        self, template: PromptTemplate | None, image_column: str | None = None, document_column: str | None = None
    ) -> None:
        named = (_PICTURE, image_column), (_DOCUMENT, document_column)
        self.file_columns = {kind: column for kind, column in named if column is not None}
        for kind, column in self.file_columns.items():
            if not column.strip():
                raise JobError(f"`{kind.option}` is empty; give the name of the column that has the {kind.word}s")
        if template and not template.fields and not self.file_columns:
            raise JobError("`template` names no column, so every row would be the same; add one, as in {review}")
        self.has_template, self._template = template is not None, template or PromptTemplate("{prompt}")
        self.text_fields = self._template.fields
        self.fields = list(dict.fromkeys([*self.text_fields, *self.file_columns.values()]))
        self._unwarned = [] if self.file_columns else list(self.text_fields)

    def missing_error(self, field: str, columns: Sequence[str]) -> JobError:
        if field not in self.text_fields:
            option = next(kind.option for kind, column in self.file_columns.items() if column == field)
            return JobError(
                f"`{option}` is {field!r}, and there is no such column; the columns are {listed_names(columns)}"
            )
        return missing_column_error(field if self.has_template else None, columns)

    def with_request(self, row: InputRow, values: Mapping[str, str]) -> InputRow:
        """The row with its request, or with an error if it can't have one. `values` has each of `fields`."""
        prompt, error, files = self._template.fill(values), row.error, {}
        for kind, column in self.file_columns.items():
            files[kind.key] = values[column].strip()
            error = error or (None if files[kind.key] else f"it has no {kind.word} in {column}")
        if not any(value.strip() for value in values.values()):
            error = error or f"it has nothing in {', '.join(values)}"
        if is_damaged("".join([prompt, *files.values()])):
            error = error or DAMAGED_MESSAGE
        if error:
            return replace(row, error=error)
        self._warn_of_paths(row.line, values)
        return replace(row, body={"messages": [{"role": "user", "content": prompt}], **files})

    def _warn_of_paths(self, line: int, values: Mapping[str, str]) -> None:
        for field in self._unwarned:
            if len(value := values[field].strip()) > _MAX_PATH_CHARS:
                continue
            is_pdf = value.lower().endswith(".pdf") and "://" not in value and len(value.split()) <= 3
            if kind := _PICTURE if _PICTURE_PATH.fullmatch(value) else _DOCUMENT if is_pdf else None:
                self._unwarned = [each for each in self._unwarned if each != field]
                log.warning(
                    "line %d has %.80r in {%s}, and the model gets only that text; to show it the %s, give %r as `%s`",
                    *(line, value, field, kind.word, field, kind.option),
                )


def picture_url(data: bytes) -> str:
    return data_url(b64encode(data).decode())


def attach_files(body: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The request with its files before its prompt. This reads local files, so it is not for a client's request."""
    body, (message,), parts = dict(body), body["messages"], list[dict[str, Any]]()
    if name := body.pop(_PICTURE.key, None):
        url = name if name.startswith("data:") else picture_url(_read(name, folder, _PICTURE))
        parts.append({"type": "image_url", "image_url": {"url": url}})
    if name := body.pop(_DOCUMENT.key, None):
        parts.append(documents.file_part(PureWindowsPath(name.strip('"')).name, _read(name, folder, _DOCUMENT)))
    return body | {"messages": [message | {"content": [*parts, {"type": "text", "text": message["content"]}]}]}


def name_picture(message: str, stored_body: str) -> str:
    """An endpoint's error, with the picture's path in place of its field in a request that the user never saw."""
    if not (name := json.loads(stored_body).get(_PICTURE.key)):
        return message
    subject = "its picture" if name.startswith("data:") else f"its picture {name!r:.200}"
    return _REQUEST_FIELD.sub(lambda _: subject, message)


def _read(name: str, folder: Path, kind: _FileKind) -> bytes:
    if name.lower().startswith(("http://", "https://")):
        raise JobError(f"its {kind.word} {name!r:.200} is a URL; download it, and give its path")
    try:
        if not (path := folder / name).exists():
            path = folder / Path(name.strip('"').replace("\\", "/")).expanduser()  # as Windows and shells write it
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise JobError(f"its {kind.word} {name!r:.200} is not a file; give the path of a {kind.word}")
        if status.st_size > kind.max_bytes:
            raise JobError(f"its {kind.word} {name!r:.200} is over {kind.max_bytes >> 20} MiB; use a smaller one")
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:  # the last two are for a NUL and for an unknown ~user
        cause = getattr(error, "strerror", None) or error
        raise JobError(f"its {kind.word} {name!r:.200} can't be read ({cause}); paths start from {folder}") from None
