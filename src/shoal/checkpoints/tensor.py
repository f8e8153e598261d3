"""Lazy tensors. Rows are read on demand and never mapped, so a file's pages don't count as the process's memory."""

import math
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal._progress import ByteProgress
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.checkpoints.direct import open_direct, read_direct

_CHUNK_VALUES = 1 << 19

ReadObserver = Callable[["FileTensor", int, Bytes], None]  # takes the number of the first row, and the rows

_observers: dict["FileTensor", list[ReadObserver]] = {}
_direct, _direct_lock = Counter[Path](), threading.Lock()  # the files that are read without the page cache


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    """A lazy tensor, read as a matrix: the last axis is the columns, and all others are flattened into rows."""

    name: str
    format: str  # as GGUF names it: F32, BF16, Q4_0 and so on
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def size(self) -> int:
        """In bytes."""
        return self.rows * blocks.row_bytes(self.format, self.columns)

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Rows [start, stop) in this tensor's format, as [rows, bytes]. Safe to call from several threads."""

    @abstractmethod
    def file_tensors(self) -> Iterator["FileTensor"]:
        """The tensors in files that this one is made from."""

    @abstractmethod
    def relocated(self, copies: Mapping["FileTensor", "Tensor"]) -> "Tensor":
        """The same tensor, reading from a file tensor's copy wherever `copies` has one."""

    @abstractmethod
    def stored_rows(self, start: int, stop: int) -> Iterator[tuple["FileTensor", range]]:
        """The rows of stored tensors that are needed to read rows [start, stop), or any part of them."""

    def gather(self, indices: NDArray[np.int32]) -> Bytes:
        """Some rows that lie far apart, by their rising indices."""
        return np.concatenate([self.read(index, index + 1) for index in indices.tolist()])

    def row_chunks(self) -> Iterator[tuple[slice, Bytes]]:
        """All rows, a few at a time, so that no conversion needs much memory."""
        step = max(1, _CHUNK_VALUES // self.columns)
        for start in range(0, self.rows, step):
            stop = min(start + step, self.rows)
            yield slice(start, stop), self.read(start, stop)

    def read_all(self) -> Bytes:
        rows = np.empty((self.rows, blocks.row_bytes(self.format, self.columns)), np.uint8)
        for span, chunk in self.row_chunks():
            rows[span] = chunk
        return rows

    def dense(self) -> Floats:
        """The whole tensor as float32, in its own shape."""
        return blocks.dequantise(self.read(0, self.rows), self.format).reshape(self.shape)

    def quantised(self, format: str) -> "Tensor":
        return _QuantisedTensor(self.name, format, self.shape, (self,))

    def take_rows(self, rows: Sequence[int]) -> "Tensor":
        """These rows, in this order. A read fetches all rows between those that it needs, so they should lie close."""
        return _TakenRows(self.name, self.format, (len(rows), self.columns), (self,), np.array(rows, np.int32))

    def row_slice(self, first: int, rows: int, step: int = 1) -> "Tensor":
        return _RowSlice(self.name, self.format, (rows, self.columns), (self,), first, step)

    def take_runs(self, runs: Sequence[range]) -> "Tensor":
        """These ranges of rows, concatenated."""
        return stacked_rows([self.row_slice(run.start, len(run)) for run in runs])

    def unstack(self) -> list["Tensor"]:
        """Each matrix of a stack of [count, rows, columns], such as a layer's experts."""
        count, rows, _ = self.shape
        return [self.row_slice(index * rows, rows) for index in range(count)]

    def transposed(self) -> "Tensor":
        """The last two axes swapped. Blocks run along rows, so a quantised tensor becomes float32."""
        format = self.format if self.format in blocks.FLOAT_FORMATS else "F32"
        return _TransposedTensor(self.name, format, (*self.shape[:-2], self.columns, self.shape[-2]), (self,))

    def computed(
        self, function: Callable[..., Floats], *others: "Tensor", shape: tuple[int, ...] | None = None
    ) -> "Tensor":
        """A float32 tensor that is `function(self, *others)`, computed from their whole values when it is read.

        Models are pickled for a cluster's nodes, so the function must be importable by name.
        """
        return _ComputedTensor(self.name, "F32", shape or self.shape, (self, *others), function)


@dataclass(frozen=True, eq=False)
class FileTensor(Tensor):
    path: Path
    offset: int

    def read(self, start: int, stop: int) -> Bytes:
        if _direct[self.path]:
            with open_direct(self.path) as direct:
                rows = self.read_directly(direct, start, stop)
        else:
            rows = np.empty((stop - start, blocks.row_bytes(self.format, self.columns)), np.uint8)
            with self.path.open("rb") as file:
                file.seek(self.offset + start * rows.shape[1])
                self._check_length(file.readinto(rows.data), rows.size)
        self.refuse_nan(rows)
        for observer in _observers.get(self, ()):
            observer(self, start, rows)
        return rows

    def gather(self, indices: NDArray[np.int32]) -> Bytes:
        if not _direct[self.path]:
            return super().gather(indices)
        with open_direct(self.path) as direct:
            rows = np.concatenate([self.read_directly(direct, index, index + 1).copy() for index in indices.tolist()])
        self.refuse_nan(rows)
        return rows

    def read_directly(self, file: FileIO, start: int, stop: int, room: Bytes | None = None) -> Bytes:
        """Rows as `read_direct` gives them, without the check for NaN."""
        width = blocks.row_bytes(self.format, self.columns)
        data = read_direct(file, self.offset + start * width, (stop - start) * width, room)
        self._check_length(len(data), (stop - start) * width)
        return data.reshape(stop - start, width)

    def refuse_nan(self, rows: Bytes) -> None:
        refuse_nan(rows, self.format, f"{self.name} in {self.path}")

    def _check_length(self, length: int, wanted: int) -> None:
        if length != wanted:
            raise CheckpointError(f"{self.path} is cut off inside {self.name}; download or copy it again")

    def file_tensors(self) -> Iterator["FileTensor"]:
        yield self

    def relocated(self, copies: Mapping["FileTensor", "Tensor"]) -> Tensor:
        return copies.get(self, self)

    def stored_rows(self, start: int, stop: int) -> Iterator[tuple["FileTensor", range]]:
        yield self, range(start, stop)


def refuse_nan(rows: Bytes, format: str, where: str) -> None:
    if blocks.holds_nan(rows, format):
        raise CheckpointError(f"{where} holds NaN; download or convert the model again")


@contextmanager
def observing_reads(tensors: Collection[FileTensor], observer: ReadObserver) -> Iterator[None]:
    """Show `observer` each read of one of these tensors, on the thread that makes it."""
    for stored in tensors:
        _observers.setdefault(stored, []).append(observer)
    try:
        yield
    finally:
        for stored in tensors:
            _observers[stored].remove(observer)
            if not _observers[stored]:
                del _observers[stored]


def files_of(tensors: Iterable[Tensor]) -> list[Path]:
    return list(dict.fromkeys(stored.path for tensor in tensors for stored in tensor.file_tensors()))


@contextmanager
def bypassing_page_cache(paths: Collection[Path]) -> Iterator[None]:
    """Read every tensor in these files directly, on any thread."""
    with _direct_lock:
        _direct.update(paths)
    try:
        yield
    finally:
        with _direct_lock:
            _direct.subtract(paths)


def stored_run(tensor: Tensor) -> tuple[FileTensor, int] | None:
    """If a tensor is just a run of a file's rows, the tensor that has them, and the number of the first."""
    if isinstance(tensor, _RowSlice) and tensor.step == 1 and (run := stored_run(tensor.sources[0])):
        return run[0], run[1] + tensor.first
    return (tensor, 0) if isinstance(tensor, FileTensor) else None


@contextmanager
def reading_progress(label: str, tensors: Iterable[Tensor], skipped: int = 0) -> Iterator[ByteProgress]:
    """Show a progress bar of how much of these tensors has been read, on any thread. `skipped` bytes won't be."""
    unread = {stored: stored.size for tensor in tensors for stored in tensor.file_tensors()}
    lock = threading.Lock()

    def count(stored: FileTensor, _: int, rows: Bytes) -> None:
        with lock:
            size = min(rows.size, unread[stored])  # some are read twice
            unread[stored] -= size
        progress.advance(size)

    with ByteProgress(label, sum(unread.values()) - skipped) as progress, observing_reads(unread, count):
        yield progress


def row_origin(tensor: Tensor, stored: Container[Tensor]) -> tuple[Tensor, list[int] | None]:
    """Trace a tensor back through row selections and quantisation to one of `stored`.

    Returns that tensor and the indices of the selected rows in it, which are None if all rows were kept.
    """
    if tensor in stored or not isinstance(tensor, _QuantisedTensor | HeldTensor | _TakenRows | _RowSlice):
        return tensor, None
    origin, rows = row_origin(tensor.sources[0], stored)
    if isinstance(tensor, _QuantisedTensor | HeldTensor):
        return origin, rows
    own = tensor.indices if isinstance(tensor, _TakenRows) else tensor.first + tensor.step * np.arange(tensor.rows)
    return origin, (own if rows is None else np.take(rows, own)).tolist()


def stacked_rows(parts: Sequence[Tensor]) -> Tensor:
    """The rows of several matrices with one format and width, in turn."""
    first, rows = parts[0], sum(part.rows for part in parts)
    return first if len(parts) == 1 else _StackedRows(first.name, first.format, (rows, first.columns), tuple(parts))


def constant(value: float, size: int) -> Tensor:
    """A vector with one value throughout."""
    return _ConstantTensor("constant", "F32", (size,), (), value)


def identity(size: int) -> Tensor:
    return _IdentityTensor("identity", "F32", (size, size), ())


def difference(first: Tensor, second: Tensor) -> Tensor:
    """One matrix less another, in float32."""
    return _DifferenceTensor(first.name, "F32", first.shape, (first, second))


@dataclass(frozen=True, eq=False)
class DerivedTensor(Tensor):
    """A tensor that is computed from other tensors as it is read."""

    sources: tuple[Tensor, ...]

    def file_tensors(self) -> Iterator[FileTensor]:
        return (stored for source in self.sources for stored in source.file_tensors())

    def relocated(self, copies: Mapping[FileTensor, Tensor]) -> Tensor:
        return replace(self, sources=tuple(source.relocated(copies) for source in self.sources))

    def stored_rows(self, start: int, stop: int) -> Iterator[tuple[FileTensor, range]]:
        return (rows for source, *own in self.source_rows(start, stop) for rows in source.stored_rows(*own))

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        """Each source, with the start and stop of the rows that `read` needs from it."""
        return [(source, 0, source.rows) for source in self.sources]


@dataclass(frozen=True, eq=False)
class RowwiseTensor(DerivedTensor):
    """Each row is made from the same row of its sources."""

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        return [(source, start, stop) for source in self.sources]


@dataclass(frozen=True, eq=False)
class _ConstantTensor(DerivedTensor):
    value: float

    def read(self, start: int, stop: int) -> Bytes:
        return np.full((stop - start, self.columns), self.value, np.float32).view(np.uint8)


@dataclass(frozen=True, eq=False)
class _IdentityTensor(DerivedTensor):
    def read(self, start: int, stop: int) -> Bytes:
        return np.eye(stop - start, self.columns, start, np.float32).view(np.uint8)


@dataclass(frozen=True, eq=False)
class _DifferenceTensor(RowwiseTensor):
    def read(self, start: int, stop: int) -> Bytes:
        first, second = (blocks.dequantise(each.read(start, stop), each.format) for each in self.sources)
        return (first - second).view(np.uint8)


@dataclass(frozen=True, eq=False)
class HeldTensor(DerivedTensor):
    """A tensor whose rows are in memory. Any source only says what it was made from, and is never read."""

    data: Bytes

    @staticmethod
    def of(tensor: Tensor) -> "HeldTensor":
        return HeldTensor(tensor.name, tensor.format, tensor.shape, (tensor,), tensor.read_all())

    def read(self, start: int, stop: int) -> Bytes:
        return self.data[start:stop]

    def file_tensors(self) -> Iterator[FileTensor]:
        return iter(())

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        return ()


@dataclass(frozen=True, eq=False)
class _QuantisedTensor(RowwiseTensor):
    def read(self, start: int, stop: int) -> Bytes:
        (source,) = self.sources
        return blocks.quantise(source.read(start, stop), source.format, self.format)

    def gather(self, indices: NDArray[np.int32]) -> Bytes:
        (source,) = self.sources
        return blocks.quantise(source.gather(indices), source.format, self.format)


@dataclass(frozen=True, eq=False)
class _TakenRows(DerivedTensor):
    indices: NDArray[np.int32]

    def read(self, start: int, stop: int) -> Bytes:
        wanted = self.indices[start:stop]
        first = int(wanted.min())
        rows: Bytes = self.sources[0].read(first, int(wanted.max()) + 1)[wanted - first]
        return rows

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        wanted = self.indices[start:stop]
        return [(self.sources[0], int(wanted.min()), int(wanted.max()) + 1)]


@dataclass(frozen=True, eq=False)
class _RowSlice(DerivedTensor):
    first: int
    step: int

    def read(self, start: int, stop: int) -> Bytes:
        ((source, first, last),) = self.source_rows(start, stop)
        return np.ascontiguousarray(source.read(first, last)[:: self.step])

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        return [(self.sources[0], self.first + start * self.step, self.first + (stop - 1) * self.step + 1)]


@dataclass(frozen=True, eq=False)
class _StackedRows(DerivedTensor):
    def read(self, start: int, stop: int) -> Bytes:
        return np.concatenate([source.read(first, last) for source, first, last in self.source_rows(start, stop)])

    def gather(self, indices: NDArray[np.int32]) -> Bytes:
        starts = np.cumsum([0, *(source.rows for source in self.sources)], dtype=np.int32)
        owners = np.searchsorted(starts, indices, "right") - 1
        parts = [self.sources[each].gather(indices[owners == each] - starts[each]) for each in np.unique(owners)]
        return np.concatenate(parts)

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        for source in self.sources:
            if start < source.rows and stop > 0:
                yield source, max(start, 0), min(stop, source.rows)
            start, stop = start - source.rows, stop - source.rows


@dataclass(frozen=True, eq=False)
class _TransposedTensor(DerivedTensor):
    """A matrix or a stack of them, transposed. A read fetches only the matrices that its rows come from."""

    def read(self, start: int, stop: int) -> Bytes:
        (source,), height = self.sources, self.shape[-2]
        result = np.empty((stop - start, self.columns), f"u{blocks.row_bytes(self.format, 1)}")
        for top in range(start - start % height, stop, height):
            first, last = max(start, top), min(stop, top + height)
            for span, chunk in source.row_slice(top // height * self.columns, self.columns).row_chunks():
                values = chunk if source.format == self.format else blocks.dequantise(chunk, source.format)
                result[first - start : last - start, span] = values.view(result.dtype)[:, first - top : last - top].T
        return result.view(np.uint8)

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        height = self.shape[-2]
        return [(self.sources[0], start // height * self.columns, -(-stop // height) * self.columns)]


@dataclass(frozen=True, eq=False)
class _ComputedTensor(DerivedTensor):
    function: Callable[..., Floats]

    def read(self, start: int, stop: int) -> Bytes:
        values = self.function(*(source.dense() for source in self.sources)).reshape(self.rows, self.columns)
        return np.ascontiguousarray(values[start:stop], np.float32).view(np.uint8)


def selects_rows(tensor: Tensor) -> bool:
    """Whether a tensor only chooses rows of its sources, and so would do the same for any others with as many."""
    return isinstance(tensor, _TakenRows | _RowSlice | _StackedRows)
