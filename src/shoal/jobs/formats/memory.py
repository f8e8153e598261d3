"""A job's rows from Python: strings, dicts, chats, or a table of pandas, Polars or pyarrow."""

import hashlib
import io
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from shoal.jobs.formats.prompts import RowPrompts
from shoal.jobs.formats.records import Record, record_rows
from shoal.jobs.formats.rows import JobError, JobInput, check_unique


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
            from shoal.jobs.formats.parquet.reading import batch_values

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
