"""A job's results as lines of JSON, or as a table."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import IO, Any

from shoal.jobs.formats.jsonl import field_texts
from shoal.jobs.formats.rows import Cell
from shoal.jobs.formats.tables import parse_cells
from shoal.jobs.formats.text_files import replace_invalid
from shoal.jobs.job_store import RowResult
from shoal.jobs.template import normalise_name

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?%?")


class OutputLayout:
    """The input's own columns, then `output`, one for each field of the schema, and `error`."""

    def __init__(self, metadata: Mapping[str, Any], schema: Mapping[str, Any] | None = None) -> None:
        self._kind, self._columns = metadata["kind"], metadata["columns"]
        properties = (schema or {}).get("properties")
        self._fields = list(properties) if isinstance(properties, dict) else []
        taken = {normalise_name(name) for name in self._columns}

        def unused_name(name: str) -> str:
            name = next(each for n in count(1) if normalise_name(each := f"{name}_{n}" if n > 1 else name) not in taken)
            taken.add(normalise_name(name))
            return name

        output, error = unused_name("output"), unused_name("error")
        self._added_columns = [output, *map(unused_name, self._fields), error]
        self.renamed = [
            (a, b) for a, b in zip(["output", *self._fields, "error"], self._added_columns, strict=True) if a != b
        ]

    def line(self, result: RowResult) -> bytes:
        if self._kind == "requests":
            return _encode_line(json.dumps(_batch_line(result), ensure_ascii=False))
        added, source = dict(zip(self._added_columns, self._values(result), strict=True)), result.source
        if self._kind == "table":
            names = [
                name if name and name not in self._columns[:index] else f"{name or 'column'}_{index + 1}"
                for index, name in enumerate(self._columns)
            ]
            source = json.dumps(
                {name: cell.text for name, cell in zip(names, parse_cells(source), strict=False)}, ensure_ascii=False
            )
        # Splice into the record's original text, so that its numbers stay as they were written.
        opening = source[:-1].rstrip()
        return _encode_line(opening + ", " * (opening != "{") + json.dumps(added, ensure_ascii=False)[1:])

    def write_table(self, file: IO[bytes], suffix: str, results: Iterable[RowResult]) -> None:
        if suffix == ".xlsx":
            from shoal.jobs.formats.workbook import write_workbook

            return write_workbook(file, self._table(results))
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",")
        writer.writerows([_escape_formula(cell) for cell in cells] for cells in self._table(results))
        text.detach()

    def _table(self, results: Iterable[RowResult]) -> Iterator[Sequence[Cell]]:
        yield [Cell(replace_invalid(name)) for name in (*self._columns, *self._added_columns)]
        for result in results:
            if self._kind == "table":
                source = [*parse_cells(result.source), *[Cell("")] * len(self._columns)][: len(self._columns)]
            else:
                texts = field_texts(result.source)
                source = [Cell(replace_invalid(texts.get(name, ""))) for name in self._columns]
            yield [*source, *map(_cell, self._values(result))]

    def _values(self, result: RowResult) -> list[Any]:
        text, fields = answer_text(result.body), None
        if self._fields and result.status == 200:
            with suppress(ValueError, RecursionError):
                fields = json.loads(text or "")
        values = [fields.get(name) if isinstance(fields, dict) else None for name in self._fields]
        return [text, *values, error_message(result)]


def error_message(result: RowResult) -> str | None:
    return None if result.status == 200 else f"line {result.line}: {result.body['error']['message']}"


def _batch_line(result: RowResult) -> dict[str, Any]:
    response = {"status_code": result.status, "request_id": f"req_{result.line}", "body": result.body}
    message = error_message(result)
    return {
        "id": f"batch_req_{result.line}",
        "custom_id": json.loads(result.source)["custom_id"],
        "response": response if result.status else None,
        "error": message and {"code": result.body["error"]["type"], "message": message, "line": result.line},
    }


def answer_text(body: Mapping[str, Any]) -> str | None:
    """The answer in any route's response. Anything but a single string is returned as JSON."""
    if "data" in body:
        answers = [each["embedding"] for each in body["data"]]
    elif "output" in body:
        items = [item for item in body["output"] if item["type"] != "reasoning"]
        answers = ["".join(part["text"] for part in item["content"]) if "content" in item else item for item in items]
    else:
        messages = [each.get("message") or {"content": each["text"]} for each in body.get("choices", ())]
        answers = [message.get("tool_calls") or message["content"] for message in messages]
    answer = answers[0] if len(answers) == 1 else answers or None
    return answer if isinstance(answer, str | None) else json.dumps(answer, ensure_ascii=False)


def _cell(value: Any) -> Cell:
    if isinstance(value, str | None):
        return Cell(replace_invalid(value or ""))
    is_number = type(value) in (int, float) and abs(value) < 1e15
    return Cell(replace_invalid(json.dumps(value, ensure_ascii=False)), value if is_number else None)


def _escape_formula(cell: Cell) -> str:
    """A spreadsheet shows what follows an apostrophe, and never runs it."""
    return f"'{cell.text}" if _FORMULA.match(cell.text) and not _NUMBER.fullmatch(cell.text) else cell.text


def _encode_line(line: str) -> bytes:
    """Escape lone surrogates, and the characters that some readers take for a line's end."""
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", line).encode() + b"\n"
