"""Turns records, whose values have names, into rows: those of JSONL, of Parquet and from Python."""

import datetime
import json
import math
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from typing import Any

from shoal.jobs.formats.pictures import picture_url
from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.rows import InputRow, JobError
from shoal.jobs.formats.text_files import replace_invalid
from shoal.jobs.template import find_column, matching_columns

_MAX_COLUMNS = 2000

_matching = lru_cache(256)(matching_columns)  # most records have the same keys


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
    return not (prompts.has_template or prompts.image_column) and "messages" in keys and not _matching("prompt", keys)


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
                advice = "if it is a picture, take it out of the template and name it with --image-column"
                return replace(row, error=f"its {key} is binary and not text; {advice}")
        values[field] = text
    return prompts.with_request(row, values)


def _plain(value: Any) -> Any:
    """What JSON can hold. Bytes become base64, and NaN null."""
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
