"""Reads Parquet a few rows at a time."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shoal._errors import first_line
from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.records import Record, check_columns, record_rows
from shoal.jobs.formats.rows import JobError, JobInput, check_unique
from shoal.jobs.formats.text_files import decode_utf8

_BATCH_ROWS = 256
_BATCH_BYTES = 4 << 20
_BUFFER_BYTES = 1 << 16  # for each column. With no buffer, a whole row group is read at once.
_EMPTY_TIME = re.compile(r" 00:00:00(\.0+)?$|\.0+(?!\d)")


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
