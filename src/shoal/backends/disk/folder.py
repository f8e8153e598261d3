"""The folder that holds every model's cache files, under one size limit. Several servers may use it at once.

Files bypass the page cache, since copying through it would take a few percent of a busy server's time.
"""

import errno
import heapq
import os
import shutil
import stat
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path

from filelock import FileLock
from xxhash import xxh3_64_hexdigest

from shoal import _host
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.direct import aligned, padded

_LOCK, _UNFINISHED = "lock", "unfinished"
_LOCK_SECONDS = 10
_SPARE_BYTES = 1_000_000_000  # this much of the disk is always left free
_SPARE_BUFFERS = 2
_CLAIM_SECONDS = 7 * 86400  # a file that has not been used for so long is in no key's share


class CacheFolder:
    """Files appear whole and never change. A file's modification time is when it was last used.

    A file's name may end in @ and a tag of the API key that it belongs to. Room for such a file comes from the key that
    has the most, so one that is within an equal share of the cap loses nothing to another.
    """

    def __init__(self, path: Path, cap: int) -> None:
        self.path, self.cap = path, cap
        self._file_lock = FileLock(path / _LOCK, _LOCK_SECONDS, mode=0o600)
        # Each file's time, size and name at its last stat. Times only rise, so only the oldest need another stat.
        self._seen: dict[str, tuple[int, int, str]] = {}

    def names(self, prefix: str) -> set[str]:
        try:
            return {name for name in os.listdir(self.path) if name.startswith(prefix)}  # noqa: PTH208
        except OSError:
            return set()

    def write(self, name: str, parts: Sequence[Bytes], owner: str = "") -> None:
        """Add a file of aligned buffers, unless it alone exceeds the cap. Readers verify it, so there is no fsync."""
        if (size := sum(map(len, parts))) > self.cap:
            return
        tag = xxh3_64_hexdigest(owner.encode()) if owner else ""
        with self._lock():
            self._make_room(size, tag)
            if shutil.disk_usage(self.path).free < size + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, "the disk has under 1 GB free")
            unfinished = self.path / _UNFINISHED
            try:
                with open(unfinished, "wb", buffering=0, opener=_host.open_direct) as file:
                    if any(file.write(part.data) != len(part) for part in parts):
                        raise OSError(errno.ENOSPC, "a write was cut short")
                unfinished.replace(self.path / (f"{name}@{tag}" if tag else name))
            finally:
                unfinished.unlink(missing_ok=True)

    def trim(self) -> None:
        """Evict files down to the cap. An earlier server may have had a larger one."""
        with self._lock():
            self._make_room(0, "")

    def touch(self, names: Iterable[str]) -> None:
        """Mark files as used, so that the first of them is evicted last."""
        now = time.time_ns()
        for rank, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.path / name, ns=(now - 1000 * rank,) * 2)

    def _lock(self) -> FileLock:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        return self._file_lock

    def _make_room(self, size: int, tag: str) -> None:
        """Evict until a file of this size fits. For a file with no tag, the least recently used of all go first."""
        (self.path / _UNFINISHED).unlink(missing_ok=True)  # its writer held this lock, so it must have died
        names = set(os.listdir(self.path)) - {_LOCK}  # noqa: PTH208
        for name in self._seen.keys() - names:
            del self._seen[name]
        for name in names - self._seen.keys():
            self._stat(name)
        files, held = defaultdict[str, list[tuple[int, int, str]]](list), Counter({tag: size})
        expired = time.time_ns() - _CLAIM_SECONDS * 10**9

        def add(used: int, length: int, name: str) -> None:
            owner = name.partition("@")[2] if tag and used > expired else ""
            heapq.heappush(files[owner], (used, length, name))
            held[owner] += length

        if tag:
            for file in self._seen.values():
                add(*file)
        else:  # the usual case, without a step of Python for each of thousands of files
            files[""] += self._seen.values()
            heapq.heapify(files[""])
            held[""] += sum(map(itemgetter(1), files[""]))
        while held.total() > self.cap and (owners := [owner for owner in files if files[owner]]):
            largest = max(owners, key=lambda owner: (owner != "", held[owner]))
            owner = min({largest, ""} & {*owners}, key=lambda owner: files[owner][0])
            _, length, name = before = heapq.heappop(files[owner])
            held[owner] -= length
            if (now := self._stat(name)) and now != before:  # it has been used since
                add(*now)
            elif now:
                (self.path / name).unlink(missing_ok=True)
                del self._seen[name]

    def _stat(self, name: str) -> tuple[int, int, str] | None:
        self._seen.pop(name, None)
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := (self.path / name).stat()).st_mode):
                self._seen[name] = status.st_mtime_ns, status.st_size, name
        return self._seen.get(name)


def cache_folder(cap: int) -> CacheFolder:
    """This machine's folder, in SHOAL_HOME. The 1 is the version of the format."""
    return CacheFolder(_host.home() / "prompt-cache" / "1", cap)


def aligned_buffers(sizes: Sequence[int], within: Bytes | None = None) -> list[Bytes]:
    """Buffers of these sizes, each padded with zeros. They are cut end to end from `within`, or from new memory."""
    whole = aligned(sum(map(padded, sizes))) if within is None else within
    buffers, start = [], 0
    for size in sizes:
        buffers.append(whole[start : (start := start + padded(size))])
        buffers[-1][size:] = 0
    return buffers


class BufferPool:
    """Reuses aligned buffers, since faulting in new memory costs more than filling it. It is thread-safe."""

    def __init__(self) -> None:
        self._spare: deque[Bytes] = deque(maxlen=_SPARE_BUFFERS)
        self._given_back_at = 0.0

    def take(self, size: int) -> Bytes:
        """A buffer of at least `size` bytes."""
        with suppress(IndexError):
            while len(buffer := self._spare.pop()) < size:
                pass
            return buffer
        return aligned(1 << (size - 1).bit_length())  # round up, so that it suits later sizes; untouched pages are free

    def give_back(self, buffer: Bytes) -> None:
        self._given_back_at = time.monotonic()
        self._spare.append(buffer)

    def free(self, idle_seconds: float = 0) -> None:
        if time.monotonic() >= self._given_back_at + idle_seconds:
            self._spare.clear()
