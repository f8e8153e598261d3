"""Opens GGUF files, whole or split.

The header is parsed here because `gguf.GGUFReader` makes NumPy views for every token of the vocabulary,
which takes longer than the rest of a start.
"""

import mmap
import re
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import FileTensor, Tensor

SPLIT_NAME = re.compile(r"(?P<stem>.+)-(?P<part>\d{5})-of-(?P<parts>\d{5})\.gguf")

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


def stem(name: str) -> str:
    """A GGUF file's name without its suffix and any part number."""
    split = SPLIT_NAME.fullmatch(name)
    return split["stem"] if split else Path(name).stem


def part_names(name: str) -> list[str]:
    """The names of all files of the model that `name` is a part of, in order."""
    split = SPLIT_NAME.fullmatch(name)
    if not split:
        return [name]
    return [f"{split['stem']}-{part:05}-of-{split['parts']}.gguf" for part in range(1, max(int(split["parts"]), 1) + 1)]


def open_gguf(path: Path) -> Checkpoint:
    paths = [path.with_name(name) for name in part_names(path.name)]
    for part in paths:
        if not part.is_file():
            raise CheckpointError(f"{part} is missing; put all {len(paths)} parts of the model in one folder")
    metadata, tensors = _read_file(paths[0])
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise CheckpointError(f"{path} is one of {count} parts; keep their names as NAME-00001-of-0000N.gguf")
    for part in paths[1:]:
        tensors |= _read_file(part)[1]
    return Checkpoint("gguf", paths[0], metadata, tensors)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise CheckpointError(f"{path} is not a GGUF file; give a .gguf file, a model folder or a Hugging Face id")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _HeaderReader(path, data).parse()
            except (struct.error, ValueError, KeyError, OverflowError):
                raise CheckpointError(
                    f"{path} is cut off or damaged in its header; download or copy it again"
                ) from None


class _HeaderReader:
    """A cursor over a file. Every count is checked against the bytes that remain before it is used."""

    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path = path
        self._data = data
        self._position = 4

    def parse(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        version = self._scalar("I")
        if version not in (2, 3):
            raise CheckpointError(f"{self._path} is GGUF version {version}; Shoal reads little-endian versions 2 and 3")
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value(self._scalar("I")) for _ in range(key_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(alignment)
        start = -(-self._position // alignment) * alignment
        tensors = [
            FileTensor(name, format, shape, self._path, start + offset) for name, format, shape, offset in entries
        ]
        needed = max((tensor.offset + tensor.size for tensor in tensors), default=0)
        if needed > len(self._data):
            raise CheckpointError(
                f"{self._path} is cut off: it has {len(self._data):,} of {needed:,} bytes; download or copy it again"
            )
        return metadata, {tensor.name: tensor for tensor in tensors}

    def _tensor_entry(self) -> tuple[str, str, tuple[int, ...], int]:
        name, rank = self._string(), self._scalar("I")
        if not 1 <= rank <= 4:
            raise ValueError(rank)
        shape = tuple(reversed([self._scalar("Q") for _ in range(rank)]))
        number = self._scalar("I")
        if number not in gguf.GGML_QUANT_SIZES:
            raise CheckpointError(f"{self._path} stores {name} in unknown type {number}; use a Q4_K_M or Q8_0 file")
        format = gguf.GGMLQuantizationType(number).name
        if shape[-1] % blocks.block_shape(format)[0]:
            raise ValueError(shape)
        return name, format, shape, self._scalar("Q")

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._scalar(_SCALARS[kind])
        kind, count = self._scalar("I"), self._count()
        if kind == _STRING:
            return self._strings(count)
        item = np.dtype("<" + _SCALARS[kind])
        return np.frombuffer(self._take(count * item.itemsize), item).tolist()

    def _scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self._take(struct.calcsize("<" + code)))[0]

    def _count(self) -> int:
        count: int = _LENGTH.unpack_from(self._data, self._position)[0]
        self._position += 8
        if count > len(self._data) - self._position:
            raise ValueError(count)
        return count

    def _string(self) -> str:
        return self._take(self._count()).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        """`_string` unrolled: a vocabulary and its merges can be most of a million strings."""
        data, end, length_at, strings = self._data, self._position, _LENGTH.unpack_from, []
        for _ in range(count):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "replace"))
        self._take(end - self._position)
        return strings

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > len(self._data):
            raise ValueError(size)
        return self._data[self._position - size : self._position]
