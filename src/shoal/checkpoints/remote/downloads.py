"""Downloads weights into the hub's cache, over several connections, and resumes where an earlier command stopped.

`hf_hub_download` can't resume: it writes to a temporary file of its own process, and deletes that on any failure.
"""

import hashlib
import logging
import re
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import islice
from os.path import relpath
from pathlib import Path
from typing import Any

from shoal._errors import CheckpointError
from shoal._host import format_bytes
from shoal._progress import ByteProgress, run_in_threads
from shoal.checkpoints.remote.hub_client import (
    PARALLEL_REQUESTS,
    client,
    file_metadata,
    hub_location,
    pause_after,
    serves_ranges,
    snapshot_of,
    stream_range,
    translate_errors,
    with_retries,
)

log = logging.getLogger(__name__)

PARTIAL_SUFFIX = ".shoal-1.incomplete"  # the hub's own tools prune files that end in .incomplete

_PARALLEL_FILES = 4
_CONNECTIONS, _RANGE_BYTES = 8, 32 << 20  # for all files together; each holds a range in memory

_active: dict[ByteProgress, str] = {}


@dataclass
class Watch:
    """Lets another thread follow a download's progress and cancel it."""

    progress: ByteProgress | None = None  # set once the files' sizes are known
    stop_with: CheckpointError | None = None  # if set, the download raises this after its next piece

    def check(self) -> None:
        if self.stop_with:
            raise self.stop_with


watching: ContextVar[Watch | None] = ContextVar("watching", default=None)  # for the downloads that this thread starts


def active_downloads() -> list[tuple[str, int, int]]:
    """The name, the bytes received and the size of each download of this process that has no `Watch` of its own."""
    return [(name, progress.done, progress.total) for progress, name in list(_active.items())]


@dataclass(frozen=True)
class _RemoteFile:
    path: Path  # in a snapshot
    size: int
    etag: str  # for a large file, this is its SHA-256
    xet: Any  # huggingface_hub's XetFileData, or None

    @staticmethod
    def at(path: Path) -> "_RemoteFile":
        metadata = file_metadata(path)
        if not re.fullmatch(r"\w[\w.-]*", metadata.etag or ""):  # it becomes a file's name
            raise CheckpointError(f"the hub gave no usable ETag for {path.name}; check HF_ENDPOINT, or try again later")
        return _RemoteFile(path, metadata.size, metadata.etag, metadata.xet_file_data)

    @property
    def blob(self) -> Path:
        return snapshot_of(self.path).parents[1] / "blobs" / self.etag

    @property
    def partial(self) -> Path:
        """Where an unfinished download keeps the bytes received so far."""
        return self.blob.with_name(self.etag + PARTIAL_SUFFIX)

    @property
    def bytes_on_disk(self) -> int:
        return next((min(each.stat().st_size, self.size) for each in (self.blob, self.partial) if each.exists()), 0)


def fetch(*groups: Sequence[Path]) -> None:
    """Download those of a repository's files that are missing, one group after another. Raises if they won't fit."""
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        files = list(pool.map(_RemoteFile.at, [path for group in groups for path in group if not path.is_file()]))
    if not files:
        return
    repository, _, first = hub_location(files[0].path)
    name = f"{repository}/{first}" if len(files) == 1 else f"{repository} ({len(files)} files)"
    total, stored = sum(file.size for file in files), sum(file.bytes_on_disk for file in files)
    blobs = files[0].blob.parent
    with translate_errors(repository, name):
        blobs.mkdir(parents=True, exist_ok=True)
    if total - stored > (free := shutil.disk_usage(blobs).free):
        raise CheckpointError(
            f"{name} needs {format_bytes(total - stored)} more on the disk of {blobs.parents[1]}, and "
            f"{format_bytes(free)} is free; make room (`shoal list`, `shoal rm`), or set HF_HUB_CACHE to another disk"
        )
    resumed = f", resuming at {format_bytes(stored)}" if stored else ""
    log.info("downloading %s, %s%s", name, format_bytes(total), resumed)
    cancelled, bar = threading.Event(), not client().utils.are_progress_bars_disabled()
    watch = watching.get() or Watch()
    with ByteProgress(f"downloading {repository}", total, stored, bar=bar) as progress:
        watch.progress = progress
        if not watching.get():
            _active[progress] = name
        try:
            for group in groups:
                own = [file for file in files if file.path in group]
                transfer = _Transfer(watch, cancelled, _CONNECTIONS // min(max(len(own), 1), _PARALLEL_FILES))
                run_in_threads(partial(_fetch, transfer), own, _PARALLEL_FILES, "shoal-download")
        finally:
            cancelled.set()
            _active.pop(progress, None)


class _AbandonedError(Exception):
    """Ends a file's download because another has failed."""


@dataclass(frozen=True)
class _Transfer:
    """What the threads of one group of files share."""

    watch: Watch
    cancelled: threading.Event
    connections: int  # for each file

    def advance(self, size: int) -> None:
        """Count bytes that have arrived, and raise if the download should end."""
        assert self.watch.progress
        self.watch.progress.advance(size)
        self.watch.check()
        if self.cancelled.is_set():
            raise _AbandonedError

    def sleep(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.2))
            self.advance(0)


def _fetch(transfer: _Transfer, file: _RemoteFile) -> None:
    repository, _, name = hub_location(file.path)
    folder = file.blob.parents[1]
    lock = folder.parent / ".locks" / folder.name / f"{file.etag}.lock"  # the one that huggingface_hub takes
    try:
        with translate_errors(repository, name):
            for each in (lock, file.path):
                each.parent.mkdir(parents=True, exist_ok=True)
            with client().utils.WeakFileLock(lock):
                transfer.advance(0)
                if not file.path.is_file():
                    if not file.blob.exists():
                        _complete_blob(file, transfer)
                    _link(file)
    except _AbandonedError:
        pass
    except BaseException:
        transfer.cancelled.set()
        raise


def _complete_blob(file: _RemoteFile, transfer: _Transfer) -> None:
    """Download the rest of a blob, and verify it."""
    with file.partial.open("a+b") as out:
        out.seek(0)
        digest = hashlib.file_digest(out, "sha256")
        for piece in _pieces(file, out.tell(), transfer):
            out.write(piece)
            digest.update(piece)
        size = out.tell()
    if size != file.size or (len(file.etag) == 64 and digest.hexdigest() != file.etag):
        file.partial.unlink()
        raise CheckpointError(f"{file.path.name} arrived damaged and was deleted; try again")
    file.partial.replace(file.blob)


def _link(file: _RemoteFile) -> None:
    file.path.unlink(missing_ok=True)  # a link whose blob was deleted
    with suppress(OSError):
        file.path.symlink_to(relpath(file.blob, file.path.parent))
    if not file.path.is_file():  # on a file system with no symlinks, the cache keeps its files in the snapshots
        file.blob.replace(file.path)


def _pieces(file: _RemoteFile, position: int, transfer: _Transfer) -> Iterator[bytes]:
    """The file from `position` on, in order. So what an interrupted download leaves is always the file's start."""
    if position < file.size and file.xet and file.size > client().constants.MAX_HTTP_DOWNLOAD_SIZE:
        yield from _xet_pieces(file, position, transfer)
    elif file.size - position <= _RANGE_BYTES or not with_retries(lambda: serves_ranges(file.path)):
        yield from _range(file, position, file.size, transfer)
    else:
        yield from _ranges_at_once(file, position, transfer)


def _ranges_at_once(file: _RemoteFile, position: int, transfer: _Transfer) -> Iterator[bytes]:
    def whole(start: int) -> list[bytes]:
        return list(_range(file, start, min(start + _RANGE_BYTES, file.size), transfer))

    with ThreadPoolExecutor(transfer.connections, "shoal-download") as pool:
        requests = (pool.submit(whole, start) for start in range(position, file.size, _RANGE_BYTES))
        arriving = deque(islice(requests, transfer.connections))
        try:
            while arriving:
                pieces = arriving.popleft().result()
                arriving.extend(islice(requests, 1))
                yield from pieces
        except BaseException:
            transfer.cancelled.set()  # so that the other ranges end at once
            raise


def _range(file: _RemoteFile, position: int, stop: int, transfer: _Transfer) -> Iterator[bytes]:
    """Bytes [position, stop), over as many connections in turn as it takes."""
    import httpx2

    failures = 0
    while position < stop:
        try:
            for piece in stream_range(file.path, position, stop if stop < file.size else None):
                position, failures = position + len(piece), 0
                yield piece
                transfer.advance(len(piece))
            return
        except httpx2.HTTPError as error:
            transfer.sleep(pause_after(error, failures := failures + 1))


def _xet_pieces(file: _RemoteFile, position: int, transfer: _Transfer) -> Iterator[bytes]:
    """Stream a file through Xet, which is the only way that the hub serves one over 50 GB. Xet does its own retries."""
    from hf_xet import XetFileInfo, XetSession

    group = XetSession().new_download_stream_group(
        token_refresh_url=file.xet.refresh_route, token_refresh_headers=client().utils.build_hf_headers()
    )
    stream = group.download_stream(XetFileInfo(file.xet.file_hash, file.size), start=position or None)
    try:
        for piece in stream:
            yield piece
            transfer.advance(len(piece))
    finally:
        stream.cancel()
