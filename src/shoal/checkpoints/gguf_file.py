"""Opens GGUF files, whole or split, and tells a model's files from its mmproj and other companions by their names.

The header is parsed here because `gguf.GGUFReader` makes NumPy views for every token of the vocabulary,
which takes longer than the rest of start-up.
"""

import re
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.quantised.scaled import with_gguf_scales_applied
from shoal.checkpoints.remote.hub_client import HubTensor, file_size, is_in_cache, read_range, snapshot_of
from shoal.checkpoints.tensor import FileTensor, Tensor

_SPLIT_NAME = re.compile(r"(?P<stem>.+)-(?P<part>\d{5})-of-(?P<parts>\d{5})\.gguf")

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
# GGUF doesn't state its header's length, so the header is read in pieces that double between these sizes.
_FIRST_REQUEST_BYTES, _MAX_REQUEST_BYTES = 32 << 10, 4 << 20
_MAX_HEADER_BYTES = 256 << 20  # Gemma 4's has 16 MB
# A vision tower, a draft head and an importance matrix are GGUF files too. macOS leaves ._NAME files.
_COMPANION = re.compile(
    r"mmproj|(^|/)((mtp|eagle3|dflash\d?|dspark)[-/]|(draft|speculative)/|imatrix|\._)[^/]*$|\.imatrix\.gguf$",
    re.IGNORECASE,
)
_IMATRIX = re.compile(r"(?!.*[-._]I?Q\d).*[-_]imatrix\.gguf", re.IGNORECASE)  # NAME-Q4_0-imatrix.gguf is a model
# In order of preference. Q8_0 is the fastest and smallest, and is what a vision tower in safetensors is quantised to.
_MMPROJ_PRECISIONS = ("q8_0", "f16", "bf16", "f32")
# Words in a file's name that don't tell which model it belongs to.
_GENERIC_WORD = re.compile(r"mmproj|model|gguf|ud|(i?q|tq)\d\w*|(b?f|fp)(16|32)|mxfp4\w*")


class UnsupportedGgufError(CheckpointError):
    """A GGUF file has a version or a type that Shoal doesn't read. Other programs may, so it is not damaged."""


def is_model(name: str) -> bool:
    """Whether a file's name is that of a GGUF model, or of a part of one."""
    return name.endswith(".gguf") and not (_COMPANION.search(name) or _IMATRIX.fullmatch(name))


def stem(name: str) -> str:
    """A GGUF file's name without its suffix and any part number."""
    split = _SPLIT_NAME.fullmatch(name)
    return split["stem"] if split else Path(name).stem


def part_names(name: str) -> list[str]:
    """The names of all files of the model that `name` is a part of, in order."""
    split = _SPLIT_NAME.fullmatch(name)
    if not split:
        return [name]
    return [f"{split['stem']}-{part:05}-of-{split['parts']}.gguf" for part in range(1, max(int(split["parts"]), 1) + 1)]


def open_gguf(path: Path, *, partial: bool = False) -> Checkpoint:
    """Open a model from any one of its parts.

    With `partial`, the path is in the hub's cache, and the headers of missing parts are read from the hub.
    """
    paths = [path.with_name(name) for name in part_names(path.name)]
    for part in paths:
        if not (partial or part.is_file()):
            raise CheckpointError(f"{part} is missing; put all {len(paths)} parts of the model in one folder")
    return open_parts(paths)


def open_parts(paths: Sequence[Path]) -> Checkpoint:
    """Open a model from all of its files, given in order. Their names don't matter."""
    metadata, tensors = _read_file(paths[0])
    if (count := metadata.get("split.count") or 1) != len(paths):
        raise CheckpointError(f"{paths[0]} is one of {count} parts; keep their names as NAME-00001-of-0000N.gguf")
    for part in paths[1:]:
        tensors |= _read_file(part)[1]
    return with_gguf_scales_applied(Checkpoint("gguf", paths[0], metadata, tensors))


def check_file(path: Path) -> None:
    """Raise unless a file on this disk, which may be one part of a model, has all that its header describes."""
    _HeaderReader(path, path.stat().st_size).read()


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    if not path.is_file():
        return _RemoteHeaderReader(path, file_size(path)).read()
    return _HeaderReader(path, path.stat().st_size).read()


class _HeaderReader:
    """A cursor over a file. Every count is checked against the bytes that remain before it is used."""

    _tensor_type: type[FileTensor] = FileTensor
    _advice = "download or copy it again"

    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        self._data = bytearray()  # the start of the file. Mapping all of it could exceed `ulimit -v`.
        self._size = size
        self._position = 0

    def read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if self._size < 4 or self._take(4) != b"GGUF":
            raise CheckpointError(
                f"{self._path} is not a GGUF file; give a .gguf file, a model folder or a Hugging Face id"
            )
        try:
            return self._parse()
        except (struct.error, ValueError, KeyError, OverflowError):
            raise CheckpointError(f"{self._path} is cut off or damaged in its header; {self._advice}") from None

    def _extend(self, stop: int) -> None:
        """Read on until `_data` has at least `stop` bytes. It grows in place, since `_strings` holds a reference."""
        if stop > min(self._size, _MAX_HEADER_BYTES):
            raise ValueError(stop)
        start = len(self._data)
        end = min(max(stop, start + min(max(start, _FIRST_REQUEST_BYTES), _MAX_REQUEST_BYTES)), self._size)
        self._data.extend(self._fetch(start, end))
        if len(self._data) != end:
            raise ValueError(end)

    def _fetch(self, start: int, end: int) -> bytes:
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def _parse(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        version = self._scalar("I")
        if version not in (2, 3):
            raise UnsupportedGgufError(
                f"{self._path} is GGUF version {version}; Shoal reads little-endian versions 2 and 3"
            )
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value(self._scalar("I")) for _ in range(key_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError(alignment)
        start = -(-self._position // alignment) * alignment
        tensors = [
            self._tensor_type(name, format, shape, self._path, start + offset)
            for name, format, shape, offset in entries
        ]
        needed = max((tensor.offset + tensor.size for tensor in tensors), default=0)
        if needed > self._size:
            raise CheckpointError(f"{self._path} is cut off: it has {self._size:,} of {needed:,} bytes; {self._advice}")
        return metadata, {tensor.name: tensor for tensor in tensors}

    def _tensor_entry(self) -> tuple[str, str, tuple[int, ...], int]:
        name, rank = self._string(), self._scalar("I")
        if not 1 <= rank <= 4:
            raise ValueError(rank)
        shape = tuple(reversed([self._scalar("Q") for _ in range(rank)]))
        number = self._scalar("I")
        if number not in blocks.GGUF_TYPES:
            raise UnsupportedGgufError(
                f"{self._path} stores {name} in unknown type {number}; use a Q4_K_M or Q8_0 file"
            )
        format = blocks.GGUF_TYPES[number]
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
        count: int = _LENGTH.unpack(self._take(8))[0]
        if count > self._size - self._position:
            raise ValueError(count)
        return count

    def _string(self) -> str:
        return self._take(self._count()).decode(errors="replace")

    def _strings(self, count: int) -> list[str]:
        """`_string` inlined for speed, since a vocabulary and its merges can be nearly a million strings."""
        data, end, length_at, strings = self._data, self._position, _LENGTH.unpack_from, []
        available = len(data)
        for _ in range(count):
            start = end + 8
            if start <= available and (end := start + length_at(data, end)[0]) <= available:
                strings.append(data[start:end].decode("utf-8", "replace"))
            else:
                self._position = start - 8
                strings.append(self._string())
                end, available = self._position, len(data)
        self._position = end
        return strings

    def _take(self, size: int) -> bytearray:
        self._position += size
        if self._position > len(self._data):
            self._extend(self._position)
        return self._data[self._position - size : self._position]


class _RemoteHeaderReader(_HeaderReader):
    _tensor_type = HubTensor
    _advice = "use another file or repository"

    def _fetch(self, start: int, end: int) -> bytes:
        if len(data := bytes(read_range(self._path, start, end))) != end - start:
            raise CheckpointError(f"the hub sent too little of {self._path.name}; try again")
        return data


def find_mmproj(model: Path) -> tuple[Path, ...]:
    """The mmproj files on this disk that may hold a model's vision tower, the likeliest first."""
    files = (file for folder in _mmproj_folders(model) for file in folder.glob("*.gguf") if file.is_file())
    return rank_mmproj(model, files)


def rank_mmproj(model: Path, files: Iterable[Path]) -> tuple[Path, ...]:
    """The model's likely mmproj files among `files`, the likeliest first. It goes by names, so they need not exist."""
    folders, own_words = _mmproj_folders(model), _name_words(model)
    near = [file for file in files if file.parent in folders]
    models_words = [_name_words(file) for file in near if is_model(file.name)]

    def is_candidate(file: Path) -> bool:
        words = _name_words(file)
        is_for_another_model = not words <= own_words and any(words <= other for other in models_words)
        return "mmproj" in file.name.lower() and not file.name.startswith(".") and not is_for_another_model

    def order(file: Path) -> tuple[object, ...]:
        parts, words = re.split(r"[-.]", file.name.lower()), _name_words(file)
        ranks = (rank for rank, precision in enumerate(_MMPROJ_PRECISIONS) if precision in parts)
        precision_rank = next(ranks, len(_MMPROJ_PRECISIONS))
        return folders.index(file.parent), len(words - own_words), -len(words), precision_rank, file.name

    return tuple(sorted((file for file in near if file.name.endswith(".gguf") and is_candidate(file)), key=order))


def _mmproj_folders(model: Path) -> list[Path]:
    """Where a model's mmproj may lie, nearest first.

    A repository keeps a split model in a folder that is named after its quantisation, and the mmproj above that.
    """
    if is_in_cache(model):
        return list(model.parents[: model.parents.index(snapshot_of(model)) + 1])
    is_nested = model.parent.name and stem(model.name).lower().endswith(f"-{model.parent.name}".lower())
    return list(model.parents[: 2 if is_nested else 1])


def _name_words(file: Path) -> set[str]:
    """The words of a file's name that tell which model it belongs to."""
    words = re.split(r"[-. ]|_(?=mmproj|b?f\d\d|i?q\d)|(?<=mmproj)_", stem(file.name).lower())
    return {word for word in words if word and not _GENERIC_WORD.fullmatch(word)}
