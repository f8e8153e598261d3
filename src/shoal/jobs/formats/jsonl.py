"""Reads JSONL: OpenAI's batch requests, or records of any shape."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from shoal.jobs.formats.rows import Input, JobError, Row
from shoal.jobs.formats.tables import SEARCHED_LINES, prompted
from shoal.jobs.formats.text_files import DAMAGED, is_damaged, open_text, replace_invalid
from shoal.jobs.template import Template, column_of, matches, missing

ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses")

_MOST_COLUMNS = 2000
_DEEPEST = 200


@dataclass(frozen=True, slots=True)
class _Record:
    line: int
    text: str
    values: dict[str, Any]
    fault: str | None = None


def read_jsonl(path: Path, encoding: str, template: Template | None) -> Input:
    first = list(islice(_records(path, encoding), SEARCHED_LINES))
    good = [record.values for record in first if not record.fault]
    if first and (not good or first[0].text in ("{", "[")):
        raise JobError(
            f"{path} is not JSONL: line {first[0].line}: {first[0].fault}. Write one object on each line, "
            "as `jq -c .` does for objects and `jq -c '.[]'` for a list of them"
        )
    if not any(isinstance(values.get("body"), dict) and values.keys() & {"custom_id", "url"} for values in good):
        columns: list[str] = []
        return Input("records", columns, _plain_rows(_records(path, encoding), template, columns))
    if template:
        raise JobError("OpenAI's batch lines hold whole requests; leave out --template")
    return read_requests(path, encoding)


def read_requests(path: Path, encoding: str) -> Input:
    return Input("requests", ["custom_id"], map(_request, _records(path, encoding)))


def texts_of(source: str) -> dict[str, str]:
    """A record's values as they were written: 1.50 keeps its 0, and null is nothing."""
    values, as_written = json.loads(source), json.loads(source, parse_float=str, parse_int=str)
    return {
        key: as_written[key]
        if isinstance(as_written[key], str)
        else ""
        if value is None
        else json.dumps(value, ensure_ascii=False)
        for key, value in values.items()
    }


def _records(path: Path, encoding: str) -> Iterator[_Record]:
    with open_text(path, encoding) as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().strip("\ufeff\x1a"):
                try:
                    yield _Record(number, text, _parse(text))
                except (ValueError, RecursionError) as error:
                    fault = (
                        f"it is not JSON ({error.msg} at column {error.colno})"
                        if isinstance(error, json.JSONDecodeError)
                        else str(error)
                    )
                    yield _Record(number, text, {}, fault)


def _parse(text: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            raise ValueError("it has a key twice in one object; keep one")
        return values

    if is_damaged(text):
        raise ValueError(DAMAGED)
    if not isinstance(values := json.loads(text, object_pairs_hook=without_repeats), dict):
        raise ValueError("it is not a JSON object")
    level: list[Any] = [values]
    for _ in range(_DEEPEST):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return values
    raise ValueError(f"it nests more than {_DEEPEST} levels deep")


def _request(record: _Record) -> Row:
    values, fault = record.values, record.fault
    id, url, body = values.get("custom_id"), values.get("url") or ENDPOINTS[0], values.get("body")
    if type(id) not in (str, int) or id == "":
        id, fault = None, fault or "it needs a custom_id, which is text"
    url = "/v1/" + url.strip().removeprefix("/").removeprefix("v1/").rstrip("/") if isinstance(url, str) else url
    if str(values.get("method") or "POST").strip().upper() != "POST" or url not in ENDPOINTS:
        fault = fault or f"it must POST to one of {', '.join(ENDPOINTS)}"
    if not isinstance(body, dict):
        fault = fault or "it needs a body, which is an object"
    row = Row(record.line, json.dumps({"custom_id": id}), None if id is None else replace_invalid(str(id)), fault=fault)
    return row if fault else replace(row, url=url, body=body)


def _plain_rows(records: Iterator[_Record], template: Template | None, columns: list[str]) -> Iterator[Row]:
    """Records may differ in their keys, so a field is known to be missing only at the end."""
    known: set[str] = set()
    for record in records:
        if record.fault:
            yield Row(record.line, json.dumps({"input": replace_invalid(record.text)}), fault=record.fault)
            continue
        texts = texts_of(record.text)
        keys = list(texts)
        columns += [key for key in keys if key not in known]
        known.update(keys)
        if len(columns) > _MOST_COLUMNS:
            raise JobError(f"the records have over {_MOST_COLUMNS:,} different keys by line {record.line}; nest some")
        id, label = (
            next((replace_invalid(texts[keys[at]]) or None for at in matches(name, keys)), None)
            for name in ("custom_id", "id")
        )
        row = Row(record.line, record.text, id, label=label)
        if not template and "messages" in keys and not matches("prompt", keys):
            yield replace(row, body={"messages": record.values["messages"]})
            continue
        own = template or Template("{prompt}")
        if absent := [field for field in own.fields if not matches(field, keys)]:
            yield replace(row, fault=f"it has no {absent[0]}")
        else:
            yield prompted(row, own, {field: texts[keys[column_of(field, keys)]] for field in own.fields})
    for field in template.fields if template else ["prompt"] * ("messages" not in known):
        if columns and not matches(field, columns):
            raise missing(field if template else None, columns)
