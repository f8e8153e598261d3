"""A job's results as lines of JSON, or as a table."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import IO, Any

from shoal.jobs.formats.jsonl import texts_of
from shoal.jobs.formats.rows import Cell
from shoal.jobs.formats.tables import cells_of
from shoal.jobs.formats.text_files import replace_invalid
from shoal.jobs.job_store import Outcome
from shoal.jobs.template import plain

TABLES = (".csv", ".tsv", ".xlsx")

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?%?")


class Layout:
    """The input's own columns, then `output`, one for each field of the schema, and `error`."""

    def __init__(self, facts: Mapping[str, Any], schema: Mapping[str, Any] | None = None) -> None:
        self._kind, self._columns = facts["kind"], facts["columns"]
        properties = (schema or {}).get("properties")
        self._fields = list(properties) if isinstance(properties, dict) else []
        taken = {plain(name) for name in self._columns}

        def free(name: str) -> str:
            name = next(each for n in count(1) if plain(each := f"{name}_{n}" if n > 1 else name) not in taken)
            taken.add(plain(name))
            return name

        output, error = free("output"), free("error")
        self._added = [output, *map(free, self._fields), error]
        self.renamed = [(a, b) for a, b in zip(["output", *self._fields, "error"], self._added, strict=True) if a != b]

    def line(self, outcome: Outcome) -> bytes:
        if self._kind == "requests":
            return _encoded(json.dumps(_batch_line(outcome), ensure_ascii=False))
        added, own = dict(zip(self._added, self._values(outcome), strict=True)), outcome.source
        if self._kind == "table":
            names = [
                name if name and name not in self._columns[:at] else f"{name or 'column'}_{at + 1}"
                for at, name in enumerate(self._columns)
            ]
            own = json.dumps(
                {name: cell.text for name, cell in zip(names, cells_of(own), strict=False)}, ensure_ascii=False
            )
        # A record's own text stays, with its numbers as they were written.
        opening = own[:-1].rstrip()
        return _encoded(opening + ", " * (opening != "{") + json.dumps(added, ensure_ascii=False)[1:])

    def write_table(self, file: IO[bytes], ending: str, outcomes: Iterable[Outcome]) -> None:
        if ending == ".xlsx":
            from shoal.jobs.formats.workbook import write_workbook

            return write_workbook(file, self._table(outcomes))
        text = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text, delimiter="\t" if ending == ".tsv" else ",")
        writer.writerows([_inert(cell) for cell in cells] for cells in self._table(outcomes))
        text.detach()

    def _table(self, outcomes: Iterable[Outcome]) -> Iterator[Sequence[Cell]]:
        yield [Cell(replace_invalid(name)) for name in (*self._columns, *self._added)]
        for outcome in outcomes:
            if self._kind == "table":
                own = [*cells_of(outcome.source), *[Cell("")] * len(self._columns)][: len(self._columns)]
            else:
                texts = texts_of(outcome.source)
                own = [Cell(replace_invalid(texts.get(name, ""))) for name in self._columns]
            yield [*own, *map(_cell, self._values(outcome))]

    def _values(self, outcome: Outcome) -> list[Any]:
        text, fields = _text(outcome.body), None
        if self._fields and outcome.status == 200:
            with suppress(ValueError, RecursionError):
                fields = json.loads(text or "")
        values = [fields.get(name) if isinstance(fields, dict) else None for name in self._fields]
        return [text, *values, error_of(outcome)]


def error_of(outcome: Outcome) -> str | None:
    return None if outcome.status == 200 else f"line {outcome.line}: {outcome.body['error']['message']}"


def _batch_line(outcome: Outcome) -> dict[str, Any]:
    response = {"status_code": outcome.status, "request_id": f"req_{outcome.line}", "body": outcome.body}
    message = error_of(outcome)
    return {
        "id": f"batch_req_{outcome.line}",
        "custom_id": json.loads(outcome.source)["custom_id"],
        "response": response if outcome.status else None,
        "error": message and {"code": outcome.body["error"]["type"], "message": message, "line": outcome.line},
    }


def _text(body: Mapping[str, Any]) -> str | None:
    """The answer in any route's response. What is not one text comes as JSON."""
    if "data" in body:
        answers = [each["embedding"] for each in body["data"]]
    elif "output" in body:
        said = [item for item in body["output"] if item["type"] != "reasoning"]
        answers = ["".join(part["text"] for part in item["content"]) if "content" in item else item for item in said]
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


def _inert(cell: Cell) -> str:
    """A spreadsheet shows what follows an apostrophe, and never runs it."""
    return f"'{cell.text}" if _FORMULA.match(cell.text) and not _NUMBER.fullmatch(cell.text) else cell.text


def _encoded(line: str) -> bytes:
    """What some readers take for a line's end is escaped, and so is half a surrogate pair."""
    return re.sub("[\x85\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", line).encode() + b"\n"
