"""Excerpts: the rows of a stored tensor that one node needs, so that it fetches no others."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.tensor import DerivedTensor, FileTensor, Tensor


@dataclass(frozen=True)
class Excerpt:
    """Ranges of a tensor's rows, concatenated. The ranges are in rising order, and no two are adjacent."""

    tensor: FileTensor
    runs: tuple[range, ...]

    @staticmethod
    def whole(tensor: FileTensor) -> "Excerpt":
        return Excerpt(tensor, (range(tensor.rows),))

    @property
    def rows(self) -> int:
        return sum(map(len, self.runs))

    @property
    def size(self) -> int:
        return self.rows * self._row_bytes

    @property
    def is_whole(self) -> bool:
        return self.rows == self.tensor.rows

    @property
    def _row_bytes(self) -> int:
        return blocks.row_bytes(self.tensor.format, self.tensor.columns)

    def extents(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where the excerpt's bytes [start, stop) lie in the tensor's file, as offsets and sizes."""
        row_bytes = self._row_bytes
        for run in self.runs:
            size = len(run) * row_bytes
            if (first := max(start, 0)) < (last := min(stop, size)):
                yield self.tensor.offset + run.start * row_bytes + first, last - first
            start, stop = start - size, stop - size

    def saved_at(self, path: Path) -> Tensor:
        """A stand-in for the tensor, which reads from a file that holds just the excerpt."""
        name, format, shape = self.tensor.name, self.tensor.format, self.tensor.shape
        if self.is_whole:
            return FileTensor(name, format, shape, path, 0)
        saved = FileTensor(name, format, (self.rows, self.tensor.columns), path, 0)
        return _SavedRows(name, format, shape, (saved,), self.runs, (0, *accumulate(map(len, self.runs))))


def excerpts_for(tensors: Iterable[Tensor]) -> list[Excerpt]:
    """An excerpt of each stored tensor that these tensors are made from, with just the rows that they read."""
    wanted = defaultdict[FileTensor, list[range]](list)
    for tensor in tensors:
        for stored, rows in tensor.stored_rows(0, tensor.rows):
            wanted[stored].append(rows)
    return [Excerpt(stored, _merged(runs)) for stored, runs in wanted.items()]


def _merged(runs: Iterable[range]) -> tuple[range, ...]:
    merged: list[range] = []
    for run in sorted(runs, key=lambda run: run.start):
        if merged and run.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, run.stop))
        else:
            merged.append(run)
    return tuple(merged)


@dataclass(frozen=True, eq=False)
class _SavedRows(DerivedTensor):
    """Has the shape of the whole tensor, but can read only the rows of a saved excerpt."""

    runs: tuple[range, ...]
    firsts: tuple[int, ...]  # each run's first row in the source

    def read(self, start: int, stop: int) -> Bytes:
        ((source, first, last),) = self.source_rows(start, stop)
        return source.read(first, last)

    def source_rows(self, start: int, stop: int) -> Iterable[tuple[Tensor, int, int]]:
        index = bisect_right(self.runs, start, key=lambda run: run.start) - 1
        if index < 0 or stop > self.runs[index].stop:
            raise ValueError(f"rows {start} to {stop} of {self.name} were not fetched")
        shift = self.firsts[index] - self.runs[index].start
        return [(self.sources[0], start + shift, stop + shift)]
