"""The Arrow type that holds every value of a column exactly.

pyarrow's own inference needs the whole column at once, rounds long integers among floats, and takes a string among
lists for a list of its letters.
"""

import datetime
from typing import Any

import pyarrow as pa

from shoal.jobs.formats.text_files import is_damaged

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


class ColumnType:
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
