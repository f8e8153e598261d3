"""Reads JSONL: OpenAI's batch requests, or records of any shape."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from shoal.jobs.formats.rows import InputRow, JobError, JobInput
from shoal.jobs.formats.tables import HEADER_SEARCH_LINES, with_prompt
from shoal.jobs.formats.text_files import DAMAGED_MESSAGE, is_damaged, open_text, replace_invalid
from shoal.jobs.template import PromptTemplate, find_column, matching_columns, missing_column_error

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")

_MAX_COLUMNS = 2000
_MAX_DEPTH = 200


@dataclass(frozen=True, slots=True)
class _JsonLine:
    line: int
    text: str
    values: dict[str, Any]
    error: str | None = None


def read_jsonl(path: Path, encoding: str, template: PromptTemplate | None) -> JobInput:
    first = list(islice(_records(path, encoding), HEADER_SEARCH_LINES))
    valid = [record.values for record in first if not record.error]
    if first and (not valid or first[0].text in ("{", "[")):
        raise JobError(
            f"{path} is not JSONL: line {first[0].line}: {first[0].error}. Write one object on each line, "
            "as `jq -c .` does for objects and `jq -c '.[]'` for a list of them"
        )
    if not any(isinstance(values.get("body"), dict) and values.keys() & {"custom_id", "url"} for values in valid):
        columns: list[str] = []
        return JobInput("records", columns, _record_rows(_records(path, encoding), template, columns))
    if template:
        raise JobError("OpenAI's batch lines hold whole requests; leave out --template")
    return read_requests(path, encoding)


def read_requests(path: Path, encoding: str) -> JobInput:
    return JobInput("requests", ["custom_id"], map(_request_row, _records(path, encoding)))


def field_texts(source: str) -> dict[str, str]:
    """A record's values as they were written: 1.50 keeps its 0, and null is empty text."""
    values, as_written = json.loads(source), json.loads(source, parse_float=str, parse_int=str)
    return {
        key: as_written[key]
        if isinstance(as_written[key], str)
        else ""
        if value is None
        else json.dumps(value, ensure_ascii=False)
        for key, value in values.items()
    }


def _records(path: Path, encoding: str) -> Iterator[_JsonLine]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().strip("\ufeff\x1a"):
                try:
                    yield _JsonLine(number, text, _parse(text))
                except (ValueError, RecursionError) as cause:
                    error = (
                        f"it is not JSON ({cause.msg} at column {cause.colno})"
                        if isinstance(cause, json.JSONDecodeError)
                        else str(cause)
                    )
                    yield _JsonLine(number, text, {}, error)


def _parse(text: str) -> dict[str, Any]:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            raise ValueError("it has a key twice in one object; keep one")
        return values

    if is_damaged(text):
        raise ValueError(DAMAGED_MESSAGE)
    if not isinstance(values := json.loads(text, object_pairs_hook=reject_duplicate_keys), dict):
        raise ValueError("it is not a JSON object")
    level: list[Any] = [values]
    for _ in range(_MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return values
    raise ValueError(f"it nests more than {_MAX_DEPTH} levels deep")


def _request_row(record: _JsonLine) -> InputRow:
    values, error = record.values, record.error
    id, url, body = values.get("custom_id"), values.get("url") or ENDPOINTS[0], values.get("body")
    if type(id) not in (str, int) or id == "":
        id, error = None, error or "it needs a custom_id, which is text"
    url = "/v1/" + url.strip().removeprefix("/").removeprefix("v1/").rstrip("/") if isinstance(url, str) else url
    if str(values.get("method") or "POST").strip().upper() != "POST" or url not in ENDPOINTS:
        error = error or f"it must POST to one of {', '.join(ENDPOINTS)}"
    if not isinstance(body, dict):
        error = error or "it needs a body, which is an object"
    row = InputRow(
        record.line, json.dumps({"custom_id": id}), None if id is None else replace_invalid(str(id)), error=error
    )
    return row if error else replace(row, url=url, body=body)


def _record_rows(
    records: Iterator[_JsonLine], template: PromptTemplate | None, columns: list[str]
) -> Iterator[InputRow]:
    """Records may differ in their keys, so a field is known to be missing only at the end."""
    known: set[str] = set()
    for record in records:
        if record.error:
            yield InputRow(record.line, json.dumps({"input": replace_invalid(record.text)}), error=record.error)
            continue
        texts = field_texts(record.text)
        keys = list(texts)
        columns += [key for key in keys if key not in known]
        known.update(keys)
        if len(columns) > _MAX_COLUMNS:
            raise JobError(f"the records have over {_MAX_COLUMNS:,} different keys by line {record.line}; nest some")
        id, label = (
            next((replace_invalid(texts[keys[index]]) or None for index in matching_columns(name, keys)), None)
            for name in ("custom_id", "id")
        )
        row = InputRow(record.line, record.text, id, label=label)
        if not template and "messages" in keys and not matching_columns("prompt", keys):
            yield replace(row, body={"messages": record.values["messages"]})
            continue
        row_template = template or PromptTemplate("{prompt}")
        if absent := [field for field in row_template.fields if not matching_columns(field, keys)]:
            yield replace(row, error=f"it has no {absent[0]}")
        else:
            yield with_prompt(
                row, row_template, {field: texts[keys[find_column(field, keys)]] for field in row_template.fields}
            )
    for field in template.fields if template else ["prompt"] * ("messages" not in known):
        if columns and not matching_columns(field, columns):
            raise missing_column_error(field if template else None, columns)
