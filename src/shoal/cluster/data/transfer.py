"""Brings a stage's tensors to its node, and nothing else of the model.

Tensors from the head are kept as they were stored, one to a file, in SHOAL_HOME/layers/1/MODEL/VERSION/. The 1 is the
version of this layout. A file has its final name only once its SHA-256 has matched the head's.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from filelock import FileLock

from shoal import _host
from shoal._errors import CheckpointError
from shoal.checkpoints import hub
from shoal.checkpoints.tensor import FileTensor
from shoal.models.spec import Model

PIECE = 4 << 20


class Origin(Protocol):
    """The head's files."""

    def read(self, tensor: FileTensor, start: int) -> Iterable[bytes]: ...

    def digest(self, tensor: FileTensor) -> str: ...


@dataclass(frozen=True)
class Sources:
    """Where a node finds the files that a model's tensors name."""

    name: str
    version: str  # changes with the files
    from_hub: frozenset[Path]  # those that the head neither has nor needs

    @staticmethod
    def of(name: str, model: Model, head_layers: range | None) -> "Sources":
        paths = sorted({tensor.path for tensor in stored_tensors(model)})
        needed = {tensor.path for tensor in stored_tensors(model, head_layers)} if head_layers else set()
        # A path in the hub's cache names its revision. Any other file may be rewritten.
        marks = [str(p) if hub.is_cached_path(p) else (str(p), p.stat().st_size, p.stat().st_mtime_ns) for p in paths]
        return Sources(name, _short(marks), frozenset(path for path in paths if not (path in needed or path.exists())))


def stored_tensors(model: Model, layers: range | None = None) -> list[FileTensor]:
    return list(dict.fromkeys(stored for tensor in model.tensors(layers) for stored in tensor.file_tensors()))


def read_piece(tensor: FileTensor, start: int) -> bytes:
    """On the head, which may still be downloading the file."""
    with hub.ensure_downloaded(tensor.path).open("rb") as file:
        file.seek(tensor.offset + start)
        return file.read(min(PIECE, tensor.size - start))


def digest(tensor: FileTensor) -> str:
    total = hashlib.sha256()
    for start in range(0, tensor.size, PIECE):
        total.update(read_piece(tensor, start))
    return total.hexdigest()


class Transfer:
    def __init__(self, model: Model, layers: range, sources: Sources, on_bytes: Callable[[int], None]) -> None:
        self._model, self._sources, self._on_bytes = model, sources, on_bytes
        self._tensors = stored_tensors(model, layers)
        self.total = sum(tensor.size for tensor in self._tensors)
        self.done = 0
        self.cancelled = False

    def run(self, head: Origin | None) -> Model:
        """The model, with this stage's tensors in files here. `head` is None on the head itself."""
        copies: dict[FileTensor, FileTensor] = {}
        for tensor in self._tensors:
            before = self.done
            if head and tensor.path not in self._sources.from_hub:
                copies[tensor] = replace(tensor, path=self._copy(tensor, head), offset=0)
            else:
                copies[tensor] = replace(tensor, path=self._download(tensor.path, on_head=not head))
            self.done = before + tensor.size
        return self._model.map(lambda tensor: tensor.relocated(copies))

    def _download(self, path: Path, *, on_head: bool) -> Path:
        local = path if on_head else hub.in_this_cache(path)
        if not local.exists():
            self._on_bytes(hub.ensure_downloaded(local).stat().st_size)
        return local

    def _copy(self, tensor: FileTensor, head: Origin) -> Path:
        folder = _host.home() / "layers" / "1" / _short(self._sources.name) / self._sources.version
        path = folder / _short((tensor.path.name, tensor.offset, tensor.size))
        if not folder.exists():
            for outdated in folder.parent.glob("*"):
                if outdated != folder:
                    shutil.rmtree(outdated, ignore_errors=True)
            folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            # Twice, since what an interrupted transfer left may be what is wrong.
            for _ in range(2):
                if path.exists() and path.stat().st_size == tensor.size:
                    return path
                partial = path.with_suffix(".partial")
                if self._receive(tensor, head, partial) == head.digest(tensor):
                    return partial.replace(path)
                partial.unlink()
        raise CheckpointError(f"{tensor.name} arrived damaged twice; check the network and this machine's disk")

    def _receive(self, tensor: FileTensor, head: Origin, partial: Path) -> str:
        with partial.open("a+b") as file:
            file.seek(0)
            total, before = hashlib.file_digest(file, "sha256"), self.done
            self.done += file.tell()
            for piece in head.read(tensor, file.tell()):
                if self.cancelled:
                    raise CheckpointError("the transfer was cancelled")
                file.write(piece)
                total.update(piece)
                self.done += len(piece)
                self._on_bytes(len(piece))
            file.flush()
            os.fsync(file.fileno())
        self.done = before
        return total.hexdigest()


def _short(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]
