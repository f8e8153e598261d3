"""Fetches the tensors of one stage to its node, from the head or from the hub.

Tensors from the head are saved unconverted, one to a file, in SHOAL_HOME/layers/1/MODEL/VERSION/. The 1 is the
version of this layout, and each of a model's adapters counts as a MODEL of its own. A file has its final name only once
its SHA-256 has matched the head's. A rank of a tensor split saves only its own rows, in a sub-folder rank-N.
"""

import copyreg
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Protocol

from filelock import FileLock

from shoal import _host
from shoal._errors import CheckpointError
from shoal.checkpoints.excerpt import Excerpt, excerpts_for
from shoal.checkpoints.lora import is_lora_tensor
from shoal.checkpoints.remote import hub
from shoal.checkpoints.tensor import FileTensor, Tensor
from shoal.models.sharding import ShardedModel
from shoal.models.spec import Model

CHUNK_BYTES = 4 << 20


class WeightsChangedError(CheckpointError):
    """A file is no longer the one that its model was opened from."""


@dataclass(frozen=True)
class FileIdentity:
    """Ties a deployment to the weight file that it started with."""

    path: Path
    size: int
    modified: int  # nanoseconds
    inode: int  # differs in a replacement that has kept the size and the time

    @staticmethod
    def of(path: Path) -> "FileIdentity":
        try:
            status = path.stat()
        except OSError as error:
            raise _changed(path, f"can't be read ({error.strerror})") from None
        return FileIdentity(path, status.st_size, status.st_mtime_ns, status.st_ino)

    def check(self) -> None:
        """Raises `WeightsChangedError`. Only the head, which has the file, can call it."""
        if FileIdentity.of(self.path) != self:
            raise _changed(self.path, "has changed")


def _changed(path: Path, how: str) -> WeightsChangedError:
    return WeightsChangedError(
        f"{path} {how} since the model was loaded; move the original back, or unload the model and load it again"
    )


class TensorSource(Protocol):
    """The head's files: it reads an excerpt's bytes from an offset on, and returns the whole excerpt's SHA-256."""

    def read(self, excerpt: Excerpt, start: int) -> Iterable[bytes]: ...

    def digest(self, excerpt: Excerpt) -> str: ...


@dataclass(frozen=True)
class SourceFiles:
    """Identifies a model's weight files, and says which of them a node downloads from the hub."""

    name: str
    version: str  # changes when any file does, except for an adapter's
    identities: Mapping[Path, FileIdentity]  # except for files in the hub's cache, whose paths name their revision
    from_hub: frozenset[Path] = frozenset()  # files that the head neither has nor needs

    @staticmethod
    def of(name: str, model: Model) -> "SourceFiles":
        """Record the identity of the model's files as they are now."""
        paths = sorted({tensor.path for tensor in stored_tensors(model)})
        own = {path: FileIdentity.of(path) for path in paths if not hub.is_snapshot_file(path)}
        adapters = {tensor.path for tensor in stored_tensors(model) if is_lora_tensor(tensor)}
        return SourceFiles(name, _version([path for path in paths if path not in adapters], own), own)

    def folder_of(self, tensor: FileTensor) -> Path:
        """MODEL/VERSION. Each adapter has its own, so that similar ones don't clash and a new one keeps the base."""
        if is_lora_tensor(tensor):
            return Path(_short_hash((self.name, str(tensor.path))), _version([tensor.path], self.identities))
        return Path(_short_hash(self.name), self.version)

    def with_head_layers(self, model: Model, head_layers: range | None) -> "SourceFiles":
        """A copy with `from_hub` set, for a placement in which the head needs `head_layers`."""
        needed = {tensor.path for tensor in stored_tensors(model, head_layers)} if head_layers else set()
        others = {tensor.path for tensor in stored_tensors(model)} - needed - self.identities.keys()
        return replace(self, from_hub=frozenset(path for path in others if not path.exists()))

    def check(self) -> None:
        """Raises `WeightsChangedError`. Only the head can call it."""
        for identity in self.identities.values():
            identity.check()


def stored_tensors(model: Model, layers: range | None = None) -> list[FileTensor]:
    return list(dict.fromkeys(stored for tensor in model.tensors(layers) for stored in tensor.file_tensors()))


def read_chunk(excerpt: Excerpt, start: int) -> bytes:
    """Runs on the head, and waits if the file is still downloading."""
    parts = []
    with hub.ensure_downloaded(excerpt.tensor.path).open("rb") as file:
        for offset, size in excerpt.extents(start, start + CHUNK_BYTES):
            file.seek(offset)
            parts.append(file.read(size))
    return b"".join(parts)


def digest(excerpt: Excerpt, identity: FileIdentity | None = None) -> str:
    """The excerpt's SHA-256. Raises if the file has changed, so that no node keeps new weights as the old version."""
    sha256 = hashlib.sha256()
    for start in range(0, excerpt.size, CHUNK_BYTES):
        sha256.update(read_chunk(excerpt, start))
    if identity:
        identity.check()
    return sha256.hexdigest()


class Transfer:
    """One stage's fetch. Other threads may read its progress and set `cancelled`."""

    def __init__(self, model: Model, layers: range, files: SourceFiles, on_bytes: Callable[[int], None]) -> None:
        self._model, self._files, self._on_bytes = model, files, on_bytes
        if isinstance(model, ShardedModel):
            self._excerpts, self._rank_folder = excerpts_for(model.tensors(layers)), f"rank-{model.shard.rank}"
        else:
            self._excerpts, self._rank_folder = list(map(Excerpt.whole, stored_tensors(model, layers))), ""
        self.total_bytes = sum(excerpt.size for excerpt in self._excerpts)
        self.done_bytes = 0
        self.cancelled = False

    def run(self, head: TensorSource | None) -> Model:
        """Return the model with this stage's tensors pointing at local files. `head` is None on the head itself."""
        copies: dict[FileTensor, Tensor] = {}
        if head and self._rank_folder:
            self._drop_other_rows()
        for excerpt in self._excerpts:
            before, tensor = self.done_bytes, excerpt.tensor
            if head and tensor.path not in self._files.from_hub:
                copies[tensor] = self._copy(excerpt, head)
            else:
                copies[tensor] = replace(tensor, path=self._download(tensor.path, on_head=not head))
            self.done_bytes = before + excerpt.size
        return self._model.map(lambda tensor: tensor.relocated(copies))

    def _download(self, path: Path, *, on_head: bool) -> Path:
        local = path if on_head else hub.in_this_cache(path)
        if not local.exists():
            self._on_bytes(hub.ensure_downloaded(local).stat().st_size)
        return local

    def _path(self, excerpt: Excerpt) -> Path:
        tensor = excerpt.tensor
        folder = _host.home() / "layers" / "1" / self._files.folder_of(tensor)
        # An embedder's dense layers are each in a folder of their own, in files with the same name and size.
        module = tensor.path.parent.name if tensor.path.parent.name.endswith("_Dense") else ""
        key = module + tensor.path.name, tensor.offset, tensor.size
        if excerpt.is_whole:
            return folder / _short_hash(key)
        return folder / self._rank_folder / _short_hash((key, tensor.rows, excerpt.runs))

    def _drop_other_rows(self) -> None:
        """Delete the rows of this rank's earlier shares, which would fill the disk as nodes come and go."""
        paths = {self._path(excerpt) for excerpt in self._excerpts if not excerpt.is_whole}
        for folder in {path.parent for path in paths}:
            for path in folder.glob("*"):
                if path.with_suffix("") not in paths:
                    path.unlink(missing_ok=True)

    def _copy(self, excerpt: Excerpt, head: TensorSource) -> Tensor:
        whole = Excerpt.whole(excerpt.tensor)
        if _is_saved(whole, whole_path := self._path(whole)):  # an earlier pipeline may have fetched it
            return whole.saved_at(whole_path)
        path, folder = self._path(excerpt), whole_path.parent
        if not folder.exists():
            for outdated in folder.parent.glob("*"):
                if outdated != folder:
                    shutil.rmtree(outdated, ignore_errors=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            # The first attempt may resume a corrupt partial file, so a mismatch gets one retry from the start.
            for _ in range(2):
                if _is_saved(excerpt, path):
                    return excerpt.saved_at(path)
                partial = path.with_suffix(".partial")
                if self._receive(excerpt, head, partial) == head.digest(excerpt):
                    return excerpt.saved_at(partial.replace(path))
                partial.unlink()
        raise CheckpointError(f"{excerpt.tensor.name} arrived damaged twice; check the network and this machine's disk")

    def _receive(self, excerpt: Excerpt, head: TensorSource, partial: Path) -> str:
        """Append the missing bytes to `partial`, and return the SHA-256 of the whole file."""
        with partial.open("a+b") as file:
            file.seek(0)
            sha256, before = hashlib.file_digest(file, "sha256"), self.done_bytes
            self.done_bytes += file.tell()
            for chunk in head.read(excerpt, file.tell()):
                if self.cancelled:
                    raise CheckpointError("the transfer was cancelled")
                file.write(chunk)
                sha256.update(chunk)
                self.done_bytes += len(chunk)
                self._on_bytes(len(chunk))
            file.flush()
            os.fsync(file.fileno())
        self.done_bytes = before
        return sha256.hexdigest()


def _is_saved(excerpt: Excerpt, path: Path) -> bool:
    return path.exists() and path.stat().st_size == excerpt.size


def _version(paths: Iterable[Path], own: Mapping[Path, FileIdentity]) -> str:
    return _short_hash([(str(p), own[p].size, own[p].modified) if p in own else str(p) for p in paths])


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:20]


def make_paths_portable() -> None:
    """Change how this process pickles paths, so that a node with another operating system can unpickle them."""
    for kind in PosixPath, PurePosixPath, WindowsPath, PureWindowsPath:
        copyreg.pickle(kind, lambda path: (_unpickle_path, (str(path), isinstance(path, PureWindowsPath))))


def _unpickle_path(text: str, is_windows: bool) -> PurePath:
    """A node uses the head's paths only as names, so it needn't be able to open them."""
    if is_windows == (os.name == "nt"):
        return Path(text)
    return PureWindowsPath(text) if is_windows else PurePosixPath(text)
