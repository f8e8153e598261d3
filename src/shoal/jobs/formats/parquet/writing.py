"""Writes Parquet, a row group at a time."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from shoal.jobs.formats.memory import MemoryRows
from shoal.jobs.formats.parquet.column_types import ColumnType
from shoal.jobs.formats.parquet.reading import read_batches, read_schema
from shoal.jobs.formats.text_files import replace_invalid

Row = tuple[int, Sequence[Any]]  # a line, and its values
Original = tuple[Any, Iterable[Any]]  # an input's Arrow schema, and its batches

_BATCH_ROWS = 256
_GROUP_ROWS = 1 << 16
_GROUP_BYTES = 8 << 20
# By JSON Schema's names for them. A column keeps its type even if no row has a value in it.
_DECLARED = {
    "string": pa.string(),
    "number": pa.float64(),
    "integer": pa.int64(),
    "boolean": pa.bool_(),
    "vector": pa.list_(pa.float32()),
}


def original_table(source: Path | MemoryRows) -> Original | None:
    """None for rows that have no Arrow types."""
    if isinstance(source, Path):
        return read_schema(source), read_batches(source)
    if source.frame is None:
        return None
    try:
        table = pa.table(source.frame)
        pq.write_table(table.slice(0, 0), pa.BufferOutputStream())
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # such as a column of objects of mixed types
        return None
    return table.schema, table.to_batches(_BATCH_ROWS)


def write_parquet(
    file: IO[bytes], columns: Mapping[str, str | None], rows: Callable[[], Iterable[Row]], original: Original | None
) -> None:
    """`columns` has each one's declared type, if any. They follow those of `original`, whose row n is line n + 1."""
    added = _schema(columns, rows())
    if original is None:
        schema, ordered = added, iter(rows())
        chunks = iter(lambda: list(islice(ordered, _BATCH_ROWS)), [])
        batches = (pa.record_batch(_arrays(chunk, added), schema=schema) for chunk in chunks)
    else:
        schema = pa.schema([*original[0], *added], original[0].metadata)
        batches = (
            pa.record_batch([*batch.columns, *_arrays(chunk, added)], schema=schema)
            for batch, chunk in _paired(original[1], iter(rows()))
        )
    with pq.ParquetWriter(file, schema) as writer:
        group, count, size = [], 0, 0
        for batch in batches:
            group.append(batch)
            count, size = count + batch.num_rows, size + batch.nbytes
            if count >= _GROUP_ROWS or size >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, count, size = [], 0, 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _schema(columns: Mapping[str, str | None], rows: Iterable[Row]) -> Any:
    found = {index: ColumnType() for index, declared in enumerate(columns.values()) if declared != "vector"}
    has_values = set()
    for _, values in rows:
        for index, column in found.items():
            if values[index] is not None:
                column.add(values[index])
                has_values.add(index)
    fields = []
    for index, (name, declared) in enumerate(columns.items()):
        kind = found[index].arrow() if index in has_values else _DECLARED.get(declared or "")
        if declared == "number" and kind == pa.int64():
            found[index].add(0.0)
            kind = found[index].arrow()
        fields.append((replace_invalid(name), pa.string() if kind is None else kind))
    return pa.schema(fields)


def _arrays(rows: Sequence[Row], schema: Any) -> list[Any]:
    columns = zip(*(values for _, values in rows), strict=True)
    return [
        pa.array([_text(value) for value in column] if kind == pa.string() else column, kind)
        for column, kind in zip(columns, schema.types, strict=True)
    ]


def _text(value: Any) -> str | None:
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return None if value is None else replace_invalid(str(value))


def _paired(batches: Iterable[Any], rows: Iterator[Row]) -> Iterator[tuple[Any, list[Row]]]:
    """Each run of consecutive lines, with its slice of the input. A trial or a stopped job has only some lines."""
    row, first = next(rows, None), 1
    for batch in batches:
        while row and row[0] < first + batch.num_rows:
            run: list[Row] = []
            start = row[0]
            while row and row[0] == start + len(run) < first + batch.num_rows:
                run.append(row)
                row = next(rows, None)
            yield batch.slice(start - first, len(run)), run
        if not row:
            return
        first += batch.num_rows
