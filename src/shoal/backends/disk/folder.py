"""The folder that holds every model's cache files, under one cap. Several servers may use it at once."""

import errno
import os
import shutil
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
        return FileLock(self.path / _LOCK, _LOCK_SECONDS, mode=0o600)

    def _evict_down_to(self, size: int) -> None:
        (self.path / _UNFINISHED).unlink(missing_ok=True)  # its writer held the lock, and so has died
        files = []
        for each in os.scandir(self.path):
            with suppress(FileNotFoundError):
                if each.name != _LOCK and each.is_file():
                    files.append((each.stat().st_mtime_ns, each.stat().st_size, each.name))
        total = sum(length for _, length, _ in files)
        for _, length, name in sorted(files):
            if total <= size:
                break
            (self.path / name).unlink(missing_ok=True)
            total -= length
