"""Reads and writes Parquet, a few rows at a time. This needs the `parquet` extra, so import it only when it is used."""

import datetime
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shoal._errors import first_line
from shoal.jobs.formats.records import MemoryRows, Record, check_columns, record_rows
from shoal.jobs.formats.rows import JobError, JobInput, RowPrompts, check_unique
from shoal.text.encodings import decode_utf8, is_damaged, replace_invalid

_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 16  # for each column. With no buffer, a whole row group is read at once.
_EMPTY_TIME = re.compile(r" 00:00:00(\.0+)?$|\.0+(?!\d)")
_MAX_DEPTH = 20
_MAX_FIELDS = 2000
_SCALARS = {
    bool: pa.bool_(),
    str: pa.string(),
    float: pa.float64(),
    datetime.datetime: pa.timestamp("us"),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}
Row = tuple[int, Sequence[Any]]  # a line, and its values
Original = tuple[Any, Iterable[Any]]  # an input's Arrow schema, and its batches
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


def read_parquet(path: Path, prompts: RowPrompts) -> JobInput:
    """A row's line is its position, from 1."""
    columns: list[str] = read_schema(path).names
    check_unique(columns)
    check_columns(prompts, columns)

    def records() -> Iterator[Record]:
        rows = (row for batch in read_batches(path) for row in batch_values(batch))
        yield from (Record.of(line, row) for line, row in enumerate(rows, 1))

    return JobInput("typed", columns, record_rows(records(), prompts, columns))


def read_schema(path: Path) -> Any:
    with _open(path) as file:
        return file.schema_arrow


def read_batches(path: Path) -> Iterator[Any]:
    with _open(path) as file:
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            rows = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            yield from file.iter_batches(min(max(rows, 1), _BATCH_ROWS), [index], use_threads=False)


def batch_values(batch: Any) -> list[dict[str, Any]]:
    """The rows of a RecordBatch or a Table."""
    names, columns = batch.schema.names, []
    for name, column in zip(names, batch.columns, strict=True):
        try:
            columns.append(_values(column))
        except pa.ArrowException as error:
            raise JobError(f"the column {name!r:.60} can't be read ({first_line(error)}); convert or drop it") from None
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        # Opened here, since pyarrow takes some names for the addresses of remote stores.
        with path.open("rb") as file, pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise JobError(f"{path} can't be read as Parquet ({first_line(error)}); copy or export it again") from None


def _values(array: Any) -> list[Any]:
    """Unlike `to_pylist`, this holds for nanoseconds, any year and invalid UTF-8, and keeps a float32's digits."""
    kind, types = array.type, pa.types
    if isinstance(array, pa.ChunkedArray):
        return [value for chunk in array.chunks for value in _values(chunk)]
    if types.is_dictionary(kind):
        return _values(array.dictionary_decode())
    if isinstance(kind, pa.BaseExtensionType) and kind != pa.uuid():
        return _values(array.storage)
    if types.is_struct(kind):
        rows = zip(array.is_valid().to_pylist(), *map(_values, array.flatten()), strict=True)
        return [dict(zip(kind.names, row, strict=True)) if is_valid else None for is_valid, *row in rows]
    if types.is_map(kind):
        maps = _values(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        return [None if each is None else {str(key): item for key, item in map(dict.values, each)} for each in maps]
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        items = iter(_values(array.flatten()))
        return [None if n is None else list(islice(items, n)) for n in pc.list_value_length(array).to_pylist()]
    if types.is_string(kind) or types.is_large_string(kind):
        return _converted(array, pa.large_binary(), decode_utf8)
    if types.is_float32(kind):
        return _converted(array, pa.string(), float)
    if types.is_duration(kind):
        return _converted(array, pa.int64(), lambda count: f"{count} {kind.unit}")
    if types.is_temporal(kind) and not types.is_interval(kind):
        return _converted(array, pa.string(), lambda text: _EMPTY_TIME.sub("", text))
    return list(array.to_pylist())


def _converted(array: Any, kind: Any, convert: Callable[[Any], Any]) -> list[Any]:
    return [None if each is None else convert(each) for each in array.cast(kind).to_pylist()]


class ColumnType:
    """Finds the Arrow type that holds every value of a column exactly.

    pyarrow's own inference needs the whole column at once, rounds long integers among floats, and takes a string among
    lists for a list of its letters.
    """

    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._widest = 0  # of the integers, in bits
        self._children: dict[str, ColumnType] = {}  # a list's items are under ""
        self._is_irregular = False

    def add(self, value: Any, depth: int = 0) -> None:
        if value is None or self._is_irregular:
            return
        self._kinds.add(type(value))
        if isinstance(value, int):
            self._widest = max(self._widest, value.bit_length())
        elif isinstance(value, str):
            self._is_irregular = is_damaged(value)
        elif depth > _MAX_DEPTH or len(self._children) > _MAX_FIELDS:
            self._is_irregular = True
        elif isinstance(value, list | dict):
            for key, item in value.items() if isinstance(value, dict) else (("", item) for item in value):
                if key not in self._children:
                    self._children[key] = ColumnType()
                self._children[key].add(item, depth + 1)

    def arrow(self) -> Any:
        """None if no one type holds the values, so that they have to be written as text."""
        children = {key: child.arrow() for key, child in self._children.items()}
        if self._is_irregular or any(each is None or is_damaged(key) for key, each in children.items()):
            return None
        if self._kinds == {int, float}:
            return pa.float64() if self._widest <= 53 else None
        if len(self._kinds) != 1:
            return None if self._kinds else pa.string()
        (kind,) = self._kinds
        if kind is int:
            return pa.int64() if self._widest < 64 else None
        if kind is list:
            return pa.list_(children.get("", pa.string()))
        return pa.struct(children) if children else _SCALARS.get(kind)  # Parquet has no empty struct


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
