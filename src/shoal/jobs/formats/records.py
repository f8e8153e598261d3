"""Reads rows whose values have names: JSONL records, OpenAI's batch requests, and rows from Python."""

import datetime
import hashlib
import io
import json
import math
import sys
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from shoal.jobs.formats.headers import HEADER_SEARCH_LINES
from shoal.jobs.formats.reading import LineCounts, Reading
from shoal.jobs.formats.rows import (
    InputRow,
    JobError,
    JobInput,
    RowPrompts,
    check_unique,
    find_column,
    matching_columns,
    picture_url,
)
from shoal.text.encodings import DAMAGED_MESSAGE, is_damaged, open_text, replace_invalid

_MAX_COLUMNS = 2000
_matching = lru_cache(256)(matching_columns)  # most records have the same keys
BATCH_ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/decisions")
_MAX_DEPTH = 200


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    text: str  # a JSON object, unless there is an error
    values: Mapping[str, Any]  # as they were read, so bytes are still bytes
    error: str | None = None

    @staticmethod
    def of(line: int, values: Mapping[str, Any]) -> "Record":
        text = json.dumps(_plain(values), ensure_ascii=False)
        return Record(line, text.encode(errors="backslashreplace").decode(), values)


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


def record_rows(records: Iterable[Record], prompts: RowPrompts, columns: list[str]) -> Iterator[InputRow]:
    """Adds each new key to `columns`. As records may differ, a field is known to be missing only at the end."""
    known = set(columns)
    for record in records:
        if record.error:
            yield InputRow(record.line, json.dumps({"input": replace_invalid(record.text)}), error=record.error)
            continue
        texts = field_texts(record.text)
        keys = tuple(texts)
        columns += [key for key in keys if key not in known]
        known.update(keys)
        if len(columns) > _MAX_COLUMNS:
            raise JobError(f"the records have over {_MAX_COLUMNS:,} different keys by line {record.line}; nest some")
        id, label = (
            next((replace_invalid(texts[keys[index]]) or None for index in _matching(name, keys)), None)
            for name in ("custom_id", "id")
        )
        row = InputRow(record.line, record.text, id, label=label)
        if _is_chat(prompts, keys):
            yield replace(row, body={"messages": json.loads(record.text)["messages"]})
        elif absent := [field for field in prompts.fields if not _matching(field, keys)]:
            yield replace(row, error=f"it has no {absent[0]}")
        else:
            yield _with_request(row, record, texts, prompts)
    if columns:
        check_columns(prompts, columns)


def check_columns(prompts: RowPrompts, columns: list[str]) -> None:
    for field in [] if _is_chat(prompts, tuple(columns)) else prompts.fields:
        if not matching_columns(field, columns):
            raise prompts.missing_error(field, columns)


def _is_chat(prompts: RowPrompts, keys: tuple[str, ...]) -> bool:
    return not (prompts.has_template or prompts.file_columns) and "messages" in keys and not _matching("prompt", keys)


def _with_request(row: InputRow, record: Record, texts: dict[str, str], prompts: RowPrompts) -> InputRow:
    keys, values = tuple(texts), {}
    for field in prompts.fields:
        found = _matching(field, keys)
        key = keys[found[0] if len(found) == 1 else find_column(field, keys)]
        value, text = record.values[key], texts[key]
        if isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:  # a Hugging Face data set's picture
            value, text = value["bytes"], str(value["path"] or "")
        if isinstance(value, bytes) and field not in prompts.text_fields:
            text = picture_url(value) if value else ""
        elif isinstance(value, bytes):
            try:
                text = value.decode()  # Hive and Impala store text as binary
            except UnicodeDecodeError:
                advice = "if it is a picture, take it out of the template and name it with `image_column`"
                return replace(row, error=f"its {key} is binary and not text; {advice}")
        values[field] = text
    return prompts.with_request(row, values)


def _plain(value: Any) -> Any:
    """Convert a value to one that JSON can hold. Bytes become base64, and NaN null."""
    match value:
        case None | str() | int():
            return value
        case float():
            return value if math.isfinite(value) else None if math.isnan(value) else str(value)
        case Mapping():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
        case bytes():
            return b64encode(value).decode()
        case Decimal():
            return f"{value:f}"
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
    return str(value)


def read_jsonl(path: Path, reading: Reading, prompts: RowPrompts) -> JobInput:
    first = list(islice(_records(path, reading, LineCounts()), HEADER_SEARCH_LINES))
    valid = [record.values for record in first if not record.error]
    if first and (not valid or first[0].text in ("{", "[")):
        raise JobError(
            f"{path} is not JSONL: line {first[0].line}: {first[0].error}. Write one object on each line, "
            "as `jq -c .` does for objects and `jq -c '.[]'` for a list of them"
        )
    if not any(isinstance(values.get("body"), dict) and values.keys() & {"custom_id", "url"} for values in valid):
        columns: list[str] = []
        records = _records(path, reading, counts := LineCounts())
        return JobInput("records", columns, record_rows(records, prompts, columns), reading, counts)
    if prompts.has_template or prompts.file_columns:
        option = "template" if prompts.has_template else next(iter(prompts.file_columns)).option
        raise JobError(f"OpenAI's batch lines hold whole requests; leave out `{option}`", option)
    return read_requests(path, reading)


def read_requests(path: Path, reading: Reading) -> JobInput:
    records = _records(path, reading, counts := LineCounts())
    return JobInput("requests", ["custom_id"], map(_request_row, records), reading, counts)


def _records(path: Path, reading: Reading, counts: LineCounts) -> Iterator[Record]:
    with open_text(path, reading.encoding) as file:
        for number, line in enumerate(file, 1):
            if not (text := line.strip().strip("\ufeff\x1a")):
                counts.empty += 1
            else:
                counts.rows += 1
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
    id, url, body = values.get("custom_id"), values.get("url") or BATCH_ENDPOINTS[0], values.get("body")
    if type(id) not in (str, int) or id == "":
        id, error = None, error or "it needs a custom_id, which is text"
    url = "/v1/" + url.strip().removeprefix("/").removeprefix("v1/").rstrip("/") if isinstance(url, str) else url
    if str(values.get("method") or "POST").strip().upper() != "POST" or url not in BATCH_ENDPOINTS:
        error = error or f"it must POST to one of {', '.join(BATCH_ENDPOINTS)}"
    if not isinstance(body, dict):
        error = error or "it needs a body, which is an object"
    row = InputRow(
        record.line, json.dumps({"custom_id": id}), None if id is None else replace_invalid(str(id)), error=error
    )
    return row if error else replace(row, url=url, body=body)


class MemoryRows:
    """A row's line is its position, from 1. `frame` is the table that the rows came from, if they did."""

    def __init__(self, rows: Any) -> None:
        self.frame = rows
        if hasattr(rows, "itertuples"):  # pandas. By columns, since only then does a float32 stay one.
            names = [str(name) for name in rows.columns]
            check_unique(names)
            columns = (rows.iloc[:, index].array for index in range(len(names)))
            rows = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
        elif hasattr(rows, "to_dicts"):  # Polars
            rows = rows.to_dicts()
        elif hasattr(rows, "to_pylist") and hasattr(rows, "schema"):
            from shoal.jobs.formats.parquet import batch_values

            rows = batch_values(rows)
        elif isinstance(rows, Iterable) and not isinstance(rows, str | bytes | Mapping):
            self.frame = None
        else:
            raise JobError(f"the rows are one {type(rows).__name__}; give a list of strings or dicts, or a DataFrame")
        self._rows = [_builtin(row) for row in rows]

    def digest(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for record in self._records("prompt"):
            digest.update(record.text.encode() + b"\n")
        return digest.hexdigest()

    def read(self, prompts: RowPrompts) -> JobInput:
        """Any one name in the template stands for a row that is a string."""
        columns: list[str] = []
        return JobInput("typed", columns, record_rows(self._records(prompts.fields[0]), prompts, columns))

    def _records(self, name: str) -> Iterator[Record]:
        for line, row in enumerate(self._rows, 1):
            is_chat = isinstance(row, list) and row and isinstance(row[0], dict)
            yield Record.of(line, row if isinstance(row, dict) else {"messages" if is_chat else name: row})


def _builtin(value: Any) -> Any:
    """A copy without the types of NumPy and pandas, and with a picture as its PNG."""
    pandas = sys.modules.get("pandas")
    match value:
        case _ if pandas and (value is pandas.NA or value is pandas.NaT):
            return None
        case Mapping():
            return {str(key): _builtin(each) for key, each in value.items()}
        case set() | frozenset():  # whose order changes from one process to the next
            return sorted(map(_builtin, value), key=str)
        case list() | tuple():
            return [_builtin(each) for each in value]
        case np.ndarray():
            return [_builtin(each) for each in value] if value.ndim else _builtin(value[()])
        case np.floating():
            return float(str(value))  # a float32's 0.1, and not 0.10000000149
        case np.datetime64() | np.timedelta64():
            return None if np.isnat(value) else str(value)
        case np.generic():
            return value.item()
        case bytearray() | memoryview():
            return bytes(value)
        case Image.Image():
            (value.convert("RGB") if value.mode == "CMYK" else value).save(
                file := io.BytesIO(), "PNG", exif=value.getexif()
            )
            return file.getvalue()
    return value
