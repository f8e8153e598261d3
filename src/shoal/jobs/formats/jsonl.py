"""Reads JSONL: OpenAI's batch requests, or records of any shape."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.records import Record, record_rows
from shoal.jobs.formats.rows import InputRow, JobError, JobInput
from shoal.jobs.formats.tables import HEADER_SEARCH_LINES
from shoal.jobs.formats.text_files import DAMAGED_MESSAGE, is_damaged, open_text, replace_invalid

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/decisions")

_MAX_DEPTH = 200


def read_jsonl(path: Path, encoding: str, prompts: RowPrompts) -> JobInput:
    first = list(islice(_records(path, encoding), HEADER_SEARCH_LINES))
    valid = [record.values for record in first if not record.error]
    if first and (not valid or first[0].text in ("{", "[")):
        raise JobError(
            f"{path} is not JSONL: line {first[0].line}: {first[0].error}. Write one object on each line, "
            "as `jq -c .` does for objects and `jq -c '.[]'` for a list of them"
        )
    if not any(isinstance(values.get("body"), dict) and values.keys() & {"custom_id", "url"} for values in valid):
        columns: list[str] = []
        return JobInput("records", columns, record_rows(_records(path, encoding), prompts, columns))
    if prompts.has_template or prompts.image_column:
        flag = "--template" if prompts.has_template else "--image-column"
        raise JobError(f"OpenAI's batch lines hold whole requests; leave out {flag}")
    return read_requests(path, encoding)


def read_requests(path: Path, encoding: str) -> JobInput:
    return JobInput("requests", ["custom_id"], map(_request_row, _records(path, encoding)))


def _records(path: Path, encoding: str) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().strip("\ufeff\x1a"):
                try:
                    yield Record(number, text, _parse(text))
                except (ValueError, RecursionError) as cause:
                    error = (
                        f"it is not JSON ({cause.msg} at column {cause.colno})"
                        if isinstance(cause, json.JSONDecodeError)
                        else str(cause)
                    )
                    yield Record(number, text, {}, error)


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


def _request_row(record: Record) -> InputRow:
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
