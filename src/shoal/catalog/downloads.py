"""Finds a model's files, and downloads them: at once, or on a server's threads where they can be cancelled."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shoal._errors import CheckpointError, ShoalError, first_line, spell_settings
from shoal.catalog.damage import damaged_files
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.draft_heads import is_head_file
from shoal.checkpoints.gguf_file import part_names
from shoal.checkpoints.locate import find_local, full_name, open_checkpoint, resolve
from shoal.checkpoints.remote import downloads, hub
from shoal.checkpoints.remote.hub_client import is_in_cache
from shoal.options import SERVER_FLAGS

log = logging.getLogger(__name__)

_MAX_ENDED = 16


@dataclass(frozen=True)
class ModelFiles:
    """A model's folder, GGUF file or Ollama manifest."""

    path: Path
    is_complete: bool = True  # if not, its weights are still on the hub, and its headers are read from there

    @staticmethod
    def find(source: str | os.PathLike[str]) -> "ModelFiles":
        """Look on this machine first, which needs no network, and then on the hub."""
        path = find_local(os.fspath(source))
        return ModelFiles(path) if path else ModelFiles.newest(os.fspath(source))

    @staticmethod
    def newest(name: str) -> "ModelFiles":
        """The newest revision of a Hugging Face id. Only its small files are downloaded.

        Its damaged files are deleted, so that they are fetched again.
        """
        path = resolve(name)
        if damaged := damaged_files(path):
            log.warning("checking %s, since these files can't be read: %s", name, ", ".join(f.name for f in damaged))
            hub.discard(damaged)
            path = resolve(name)
        return ModelFiles(path, is_complete=False)

    def open(self) -> Checkpoint:
        return open_checkpoint(self.path, partial=not self.is_complete)

    def download(self) -> "ModelFiles":
        if not self.is_complete:
            hub.download_weights(self.path)
        return ModelFiles(self.path)


def model_variants(name: str) -> dict[str, Path]:
    """The models that a name stands for, by the name that loads each. A GGUF repository has several."""
    local = find_local(name)
    name = name if Path(name).expanduser().exists() else full_name(name)
    is_gguf_repository = local and local.suffix == ".gguf" and is_in_cache(local) and ":" not in name
    if local and (not is_gguf_repository or Path(name).expanduser().exists()):
        return {name: local}
    try:
        return hub.resolve_all(name)
    except ShoalError:
        if not local:
            raise
    return {each: path for each, path in hub.cached_models().items() if each.startswith(f"{name}:")}  # with no network


def heads_beside(path: Path) -> list[str]:
    """The names of the draft heads in a model's repository or folder. Each may be for another model there."""
    if is_in_cache(path):
        return hub.heads_beside(path)
    files = (path if path.is_dir() else path.parent).glob("*.gguf")
    return sorted({str(file.with_name(part_names(file.name)[0])) for file in files if is_head_file(file.name)})


@dataclass(frozen=True)
class PullStatus:
    name: str
    phase: Literal["checking", "downloading", "cancelled", "failed"]
    done: int  # bytes
    total: int
    error: str | None = None
    can_cancel: bool = True


@dataclass
class _Pull:
    files: Future[ModelFiles] = field(default_factory=Future)
    watch: downloads.Watch = field(default_factory=downloads.Watch)

    def status(self, name: str) -> PullStatus:
        progress = self.watch.progress
        done, total = (progress.done, progress.total) if progress else (0, 0)
        if self.watch.stop_with:
            return PullStatus(name, "cancelled", done, total)
        if self.files.done() and (error := self.files.exception()):
            return PullStatus(
                name, "failed", done, total, spell_settings(hub.with_short_paths(str(error), name), SERVER_FLAGS)
            )
        return PullStatus(name, "downloading" if progress else "checking", done, total)


class Pulls:
    """A server's downloads. One that fails or is cancelled is listed until it is dismissed.

    The methods are thread-safe, and none waits for the network.
    """

    def __init__(self) -> None:
        self._pulls: dict[str, _Pull] = {}
        self._lock = threading.Lock()

    def start(self, name: str, download: Callable[[], ModelFiles]) -> Future[ModelFiles]:
        """Call `download` on a thread, unless that model is being downloaded already."""
        hub.repository_of(name)
        with self._lock:
            if name not in self._pulls or self._pulls[name].files.done():
                pull = self._pulls[name] = _Pull()
                threading.Thread(target=self._run, args=(name, pull, download), name="shoal-pull", daemon=True).start()
            return self._pulls[name].files

    def running(self) -> list[str]:
        return [name for name, pull in list(self._pulls.items()) if not pull.files.done()]

    def cancel(self, name: str) -> None:
        """Requests that wait for it fail at once. What has arrived stays on the disk, for the next attempt."""
        with self._lock:
            if (pull := self._pulls.get(name)) and not pull.files.done():
                pull.watch.stop_with = CheckpointError(f"the download of {name} was cancelled; start it again")
                pull.files.set_exception(pull.watch.stop_with)

    def dismiss(self, name: str) -> None:
        """Forget a download that failed or was cancelled."""
        with self._lock:
            if name in self._pulls and self._pulls[name].files.done():
                del self._pulls[name]

    def statuses(self) -> list[PullStatus]:
        """Includes the models that the server was started with, which can't be cancelled, since it would stop."""
        for name, pull in list(self._pulls.items()):
            if pull.files.done() and _is_downloaded(name):  # by other means, such as `shoal pull`
                self.dismiss(name)
        return [pull.status(name) for name, pull in list(self._pulls.items())] + [
            PullStatus(name, "downloading", done, total, can_cancel=False)
            for name, done, total in downloads.active_downloads()
        ]

    def close(self) -> None:
        for name in list(self._pulls):
            self.cancel(name)

    def _run(self, name: str, pull: _Pull, download: Callable[[], ModelFiles]) -> None:
        downloads.watching.set(pull.watch)
        try:
            self._end(name, pull, download())
        except ShoalError as error:
            log.warning("%s was not downloaded: %s", name, error)
            self._end(name, pull, type(error)(str(error)))  # its traceback holds the model's headers
        except BaseException as error:  # a Rust library's panic is no `Exception`
            log.exception("the download of %s failed", name)
            self._end(name, pull, ShoalError(f"can't download {name} ({first_line(error)}); see the server's log"))

    def _end(self, name: str, pull: _Pull, outcome: ModelFiles | ShoalError) -> None:
        with self._lock:
            if pull.files.done():  # it was cancelled
                return
            if isinstance(outcome, ModelFiles):
                del self._pulls[name]
                return pull.files.set_result(outcome)
            pull.files.set_exception(outcome)
            for old in [each for each, other in self._pulls.items() if other.files.done()][:-_MAX_ENDED]:
                del self._pulls[old]


def _is_downloaded(name: str) -> bool:
    try:
        path = hub.find_cached(name)
        return path is not None and not damaged_files(path)
    except OSError:  # a folder that is being deleted
        return False
