"""The folder that holds every model's cache files, under one cap. Several servers may use it at once."""

import errno
import heapq
import os
import shutil
import stat
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from shoal.backends.disk.direct_io import open_direct
from shoal.checkpoints.blocks import Bytes

_LOCK, _UNFINISHED = "lock", "unfinished"
_LOCK_SECONDS = 10
_SPARE_BYTES = 1_000_000_000  # of the disk, left to whatever else needs it


class CacheFolder:
    """Files appear whole and never change. A file's modification time is when it was last used."""

    def __init__(self, path: Path, cap: int) -> None:
        self.path, self.cap = path, cap
        self._file_lock = FileLock(path / _LOCK, _LOCK_SECONDS, mode=0o600)
        # Each file's time, size and name when last looked at. Times only rise, so only the oldest need another look.
        self._seen: dict[str, tuple[int, int, str]] = {}

    def names(self, prefix: str) -> set[str]:
        try:
            return {name for name in os.listdir(self.path) if name.startswith(prefix)}  # noqa: PTH208
        except OSError:
            return set()

    def write(self, name: str, parts: Sequence[Bytes]) -> None:
        """Make room, and add a file of aligned buffers unless it is over the cap. Readers check it, so no fsync."""
        if (size := sum(map(len, parts))) > self.cap:
            return
        with self._lock():
            self._evict_down_to(self.cap - size)
            if shutil.disk_usage(self.path).free < size + _SPARE_BYTES:
                raise OSError(errno.ENOSPC, "the disk has under 1 GB free")
            unfinished = self.path / _UNFINISHED
            try:
                with open(unfinished, "wb", buffering=0, opener=open_direct) as file:
                    if any(file.write(part.data) != len(part) for part in parts):
                        raise OSError(errno.ENOSPC, "a write was cut short")
                unfinished.replace(self.path / name)
            finally:
                unfinished.unlink(missing_ok=True)

    def trim(self) -> None:
        """An earlier server may have had a larger cap."""
        with self._lock():
            self._evict_down_to(self.cap)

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

    def _evict_down_to(self, size: int) -> None:
        (self.path / _UNFINISHED).unlink(missing_ok=True)  # its writer held the lock, and so has died
        names = set(os.listdir(self.path)) - {_LOCK}  # noqa: PTH208
        for name in self._seen.keys() - names:
            del self._seen[name]
        for name in names - self._seen.keys():
            self._look_at(name)
        total = sum(length for _, length, _ in self._seen.values())
        oldest = list(self._seen.values())
        heapq.heapify(oldest)
        while total > size and oldest:
            _, length, name = before = heapq.heappop(oldest)
            if (now := self._look_at(name)) and now != before:  # it has been used since
                heapq.heappush(oldest, now)
                total += now[1]
            elif now:
                (self.path / name).unlink(missing_ok=True)
                del self._seen[name]
            total -= length

    def _look_at(self, name: str) -> tuple[int, int, str] | None:
        self._seen.pop(name, None)
        with suppress(FileNotFoundError):
            if stat.S_ISREG((status := (self.path / name).stat()).st_mode):
                self._seen[name] = status.st_mtime_ns, status.st_size, name
        return self._seen.get(name)
