"""Lazy tensors. Rows are read on demand and never mapped, so a file's pages don't count as the process's memory."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes, Floats


@dataclass(frozen=True, eq=False)
class Tensor(ABC):
    name: str
    format: str
    shape: tuple[int, ...]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def size(self) -> int:
        """Bytes in all."""
        return self.rows * blocks.row_bytes(self.format, self.columns)

    @abstractmethod
    def read(self, start: int, stop: int) -> Bytes:
        """Rows [start, stop) in this tensor's format, as [rows, bytes]. Safe to call from several threads."""

    @property
    @abstractmethod
    def stored(self) -> "FileTensor":
        """The tensor in a file that this one is made from."""

    @abstractmethod
    def moved(self, stored: "FileTensor") -> "Tensor":
        """The same tensor, made from a copy of `self.stored`."""

    def dense(self) -> Floats:
        return blocks.dequantise(self.read(0, self.rows), self.format).reshape(self.shape)

    def quantised(self, format: str) -> "Tensor":
        return _Quantised(self.name, format, self.shape, self)

    def reordered(self, order: tuple[int, ...]) -> "Tensor":
        """The same tensor with each run of `len(order)` rows permuted."""
        return _Reordered(self.name, self.format, self.shape, self, order)


@dataclass(frozen=True, eq=False)
class FileTensor(Tensor):
    path: Path
    offset: int

    def read(self, start: int, stop: int) -> Bytes:
        rows = np.empty((stop - start, blocks.row_bytes(self.format, self.columns)), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * rows.shape[1])
            if file.readinto(rows.data) != rows.size:
                raise CheckpointError(f"{self.path} is cut off inside {self.name}; download or copy it again")
        return rows

    @property
    def stored(self) -> "FileTensor":
        return self

    def moved(self, stored: "FileTensor") -> Tensor:
        return stored


@dataclass(frozen=True, eq=False)
class _Derived(Tensor):
    source: Tensor

    @property
    def stored(self) -> FileTensor:
        return self.source.stored

    def moved(self, stored: FileTensor) -> Tensor:
        return replace(self, source=self.source.moved(stored))


@dataclass(frozen=True, eq=False)
class _Quantised(_Derived):
    def read(self, start: int, stop: int) -> Bytes:
        return blocks.quantise(blocks.dequantise(self.source.read(start, stop), self.source.format), self.format)


@dataclass(frozen=True, eq=False)
class _Reordered(_Derived):
    order: tuple[int, ...]

    def read(self, start: int, stop: int) -> Bytes:
        run = len(self.order)
        first = start // run * run
        wanted = np.arange(start - first, stop - first)
        rows = self.source.read(first, -(-stop // run) * run)
        reordered: Bytes = rows[wanted // run * run + np.take(self.order, wanted % run)]
        return reordered
