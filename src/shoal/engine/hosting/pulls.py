"""A server's downloads. Each can be cancelled, and one that ends early is remembered until it is dismissed."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shoal._errors import CheckpointError, ShoalError, first_line
from shoal.checkpoints.remote import downloads, hub

log = logging.getLogger(__name__)

_MAX_ENDED = 16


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
    path: Future[Path] = field(default_factory=Future)
    watch: downloads.Watch = field(default_factory=downloads.Watch)

    def status(self, name: str) -> PullStatus:
        progress = self.watch.progress
        done, total = (progress.done, progress.total) if progress else (0, 0)
        if self.watch.stop_with:
            return PullStatus(name, "cancelled", done, total)
        if self.path.done() and (error := self.path.exception()):
            return PullStatus(name, "failed", done, total, hub.with_short_paths(str(error), name))
        return PullStatus(name, "downloading" if progress else "checking", done, total)


class Pulls:
    """Its methods are thread-safe, and none waits for the network."""

    def __init__(self) -> None:
        self._pulls: dict[str, _Pull] = {}
        self._lock = threading.Lock()

    def start(self, name: str, download: Callable[[], Path]) -> Future[Path]:
        """Call `download` on a thread, unless that model is on its way already."""
        hub.repository_of(name)
        with self._lock:
            if name not in self._pulls or self._pulls[name].path.done():
                pull = self._pulls[name] = _Pull()
                threading.Thread(target=self._run, args=(name, pull, download), name="shoal-pull", daemon=True).start()
            return self._pulls[name].path

    def cancel(self, name: str) -> None:
        """Requests that wait for it fail at once. What has arrived stays on the disk, for the next attempt."""
        with self._lock:
            if (pull := self._pulls.get(name)) and not pull.path.done():
                pull.watch.stop_with = CheckpointError(f"the download of {name} was cancelled; start it again")
                pull.path.set_exception(pull.watch.stop_with)

    def dismiss(self, name: str) -> None:
        """Forget one that failed or was cancelled."""
        with self._lock:
            if name in self._pulls and self._pulls[name].path.done():
                del self._pulls[name]

    def statuses(self) -> list[PullStatus]:
        """Those of the operator's own models are among them, but can't be cancelled: the server would stop."""
        for name, pull in list(self._pulls.items()):
            if pull.path.done() and _is_downloaded(name):  # by other means, such as `shoal pull`
                self.dismiss(name)
        return [pull.status(name) for name, pull in list(self._pulls.items())] + [
            PullStatus(name, "downloading", done, total, can_cancel=False)
            for name, done, total in downloads.active_downloads()
        ]

    def close(self) -> None:
        for name in list(self._pulls):
            self.cancel(name)

    def _run(self, name: str, pull: _Pull, download: Callable[[], Path]) -> None:
        downloads.watching.set(pull.watch)
        try:
            self._end(name, pull, download())
        except ShoalError as error:
            log.warning("%s was not downloaded: %s", name, error)
            self._end(name, pull, type(error)(str(error)))  # its traceback holds the model's headers
        except BaseException as error:  # a Rust library's panic is no `Exception`
            log.exception("the download of %s failed", name)
            self._end(name, pull, ShoalError(f"can't download {name} ({first_line(error)}); see the server's log"))

    def _end(self, name: str, pull: _Pull, outcome: Path | ShoalError) -> None:
        with self._lock:
            if pull.path.done():  # it was cancelled
                return
            if isinstance(outcome, Path):
                del self._pulls[name]
                return pull.path.set_result(outcome)
            pull.path.set_exception(outcome)
            for old in [each for each, other in self._pulls.items() if other.path.done()][:-_MAX_ENDED]:
                del self._pulls[old]


def _is_downloaded(name: str) -> bool:
    try:
        return hub.find_cached(name) is not None
    except (ShoalError, OSError):  # a damaged index, or a folder that is being deleted
        return False
