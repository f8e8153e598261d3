"""A job's results as lines of JSON, or as a table."""

import csv
import io
import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import IO, Any

from shoal.jobs.formats.inputs import Source, check_parquet_installed, source_digest
from shoal.jobs.formats.records import field_texts
from shoal.jobs.formats.rows import Cell, JobError, normalise_name
from shoal.jobs.formats.tables import parse_cells
from shoal.jobs.store import RowResult
from shoal.text.encodings import replace_invalid

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d[\d.,]*([eE][+-]?\d+)?%?")


def check_output_name(output: Path) -> None:
    if (suffix := output.suffix.lower()) in (".xls", ".ods"):
        raise JobError(f"Shoal writes no {suffix}; end the output's name in .jsonl, .csv, .tsv, .xlsx or .parquet")
    if suffix == ".parquet":
        check_parquet_installed()


class OutputLayout:
    """The input's own columns, then `output`, `confidence` or the schema's fields, `error`, and `cut_off` if any is."""

    def __init__(self, metadata: Mapping[str, Any], schema: Mapping[str, Any] | None = None) -> None:
        self._kind, self._columns, self._task = metadata["kind"], metadata["columns"], metadata.get("task")
        self._input_digest = metadata.get("given", {}).get("input")
        # Excel reads a CSV as UTF-8 only if it has a byte order mark. An input in plain UTF-8 did without one.
        self.has_bom = metadata.get("reading", {}).get("encoding") not in (None, "utf-8", "ascii")
        properties = (schema or {}).get("properties")
        self._fields: dict[str, Any] = properties if isinstance(properties, dict) else {}
        # Each added column's name and its type in Parquet. Where two have the same name, the first keeps it.
        wanted = [
            ("output", "vector" if self._task == "embed" else "string"),
            ("error", "string"),
            *([("confidence", "number")] if self._task == "choose" else []),
            *((name, _declared_type(field)) for name, field in self._fields.items()),
            ("cut_off", "boolean"),
        ]
        taken = {normalise_name(name) for name in self._columns}

        def unused_name(name: str) -> str:
            name = next(each for n in count(1) if normalise_name(each := f"{name}_{n}" if n > 1 else name) not in taken)
            taken.add(normalise_name(name))
            return name

        output, error, *details, cut_off = [(name, unused_name(name), kind) for name, kind in wanted]
        added = [output, *details, error, *([cut_off] if metadata.get("has_cut_off") else [])]
        self._added_types, self._cut_off = {name: kind for _, name, kind in added}, cut_off[1]
        self._added_columns = [name for _, name, _ in (output, *details, error)]
        self.renamed = [(asked, name) for asked, name, _ in added if asked != name]

    def added(self, result: RowResult) -> dict[str, Any]:
        """What the job adds to a row. `cut_off` is there only if it is true."""
        values = dict(zip(self._added_columns, self._values(result), strict=True))
        return values | {self._cut_off: True} if result.is_cut_off and result.status == 200 else values

    def cells(self, result: RowResult) -> list[Cell]:
        """The row's own cells, one for each of the input's columns."""
        if self._kind == "table":
            return [*parse_cells(result.source), *[Cell("")] * len(self._columns)][: len(self._columns)]
        if self._kind == "typed":
            values = json.loads(result.source)
            return [_cell(values.get(name)) for name in self._columns]
        texts = field_texts(result.source)
        return [Cell(replace_invalid(texts.get(name, ""))) for name in self._columns]

    def line(self, result: RowResult) -> bytes:
        if self._kind == "requests":
            return _encode_line(json.dumps(_batch_line(result), ensure_ascii=False))
        source = result.source
        if self._kind == "table":
            cells = zip(self._keys(), parse_cells(source), strict=False)
            source = json.dumps({name: cell.text for name, cell in cells}, ensure_ascii=False)
        # Splice into the record's original text, so that its numbers stay as they were written.
        opening = source[:-1].rstrip()
        return _encode_line(
            opening + ("" if opening == "{" else ", ") + json.dumps(self.added(result), ensure_ascii=False)[1:]
        )

    def write_table(
        self, file: IO[bytes], suffix: str, results: Callable[[], Iterable[RowResult]], source: Source
    ) -> None:
        """`results` gives them in the input's order, each time that it is called."""
        if suffix == ".parquet":
            return self._write_parquet(file, results, source)
        if suffix == ".xlsx":
            from shoal.jobs.formats.workbook import write_workbook

            return write_workbook(file, self._table(results()))
        text = io.TextIOWrapper(file, "utf-8-sig" if self.has_bom else "utf-8", newline="")
        writer = csv.writer(text, delimiter="\t" if suffix == ".tsv" else ",")
        writer.writerows([_escape_formula(cell) for cell in cells] for cells in self._table(results()))
        text.detach()

    def _table(self, results: Iterable[RowResult]) -> Iterator[Sequence[Cell]]:
        yield [Cell(replace_invalid(name)) for name in (*self._columns, *self._added_types)]
        for result in results:
            yield [*self.cells(result), *map(_cell, self._added_row(result))]

    def _write_parquet(self, file: IO[bytes], results: Callable[[], Iterable[RowResult]], source: Source) -> None:
        """The store has a typed input's values only as JSON, so their columns are copied from the input itself."""
        from shoal.jobs.formats.parquet import Row, original_table, write_parquet

        original = None
        if self._kind == "typed" and isinstance(source, Path) and not self._is_unchanged(source):
            log.warning("%s has changed since the job read it, so its dates, decimals and bytes become text", source)
        elif self._kind == "typed":
            original = original_table(source)

        def rows() -> Iterator[Row]:
            for result in results():
                yield result.line, ([] if original else self._input_values(result)) + self._added_row(result)

        write_parquet(file, dict.fromkeys([] if original else self._keys()) | self._added_types, rows, original)

    def _is_unchanged(self, source: Path) -> bool:
        return source.is_file() and source_digest(source) == self._input_digest

    def _keys(self) -> list[str]:
        """The input's columns, with a name of its own for each one of a table's that is blank or repeated."""
        if self._kind != "table":
            return list(self._columns)
        keys: list[str] = []
        for index, name in enumerate(self._columns):
            if not name or name in keys:
                name = f"{name or 'column'}_{index + 1}"
                while name in self._columns or name in self._added_types:
                    name += "_"
            keys.append(name)
        return keys

    def _input_values(self, result: RowResult) -> list[Any]:
        if self._kind == "table":
            from shoal.jobs.formats.workbook import cell_value

            return [cell_value(cell) if cell.text else None for cell in self.cells(result)]
        return list(map(json.loads(result.source).get, self._columns))

    def _added_row(self, result: RowResult) -> list[Any]:
        added = self.added(result)
        return [added.get(name, False) for name in self._added_types]

    def _values(self, result: RowResult) -> list[Any]:
        body, error = result.body, error_message(result)
        if self._task == "choose":
            answer = {} if error else body["answers"][0]
            return [answer.get("choice"), answer.get("confidence"), error]
        if self._task == "embed":
            return [None if error else body["data"][0]["embedding"], error]
        text, fields = answer_text(body), None
        if self._fields and not error:
            with suppress(ValueError, RecursionError):
                fields = json.loads(text or "")
        return [text, *(fields.get(name) if isinstance(fields, dict) else None for name in self._fields), error]


def _declared_type(field: Any) -> str | None:
    kind = field.get("type") if isinstance(field, dict) else None
    return kind if kind in ("string", "number", "integer", "boolean") else None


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
    """The answer in any endpoint's response. Anything but a single string is returned as JSON."""
    if "data" in body:
        answers = [each["embedding"] for each in body["data"]]
    elif "answers" in body:
        answers = body["answers"]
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
