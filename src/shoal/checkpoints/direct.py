"""Reads files without the page cache, so that weights which pass through memory push nothing else out of it."""

import os
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shoal import _host
from shoal._progress import run_in_threads
from shoal.checkpoints.blocks import Bytes

ALIGNMENT = 4096  # direct I/O needs addresses, offsets and lengths to be multiples of this
READERS = 8  # threads, which keep a fast disk's queue full

_PIECE_BYTES = 1 << 20
_MEASURED_BYTES, _MEASURED_SECONDS = 1 << 30, 0.5  # a measurement stops at whichever comes first


class FileStamp(NamedTuple):
    """It changes if a file is written or replaced, even if its mtime is set back."""

    inode: int
    size: int
    modified: int
    changed: int

    @staticmethod
    def of(path: Path) -> "FileStamp":
        status = path.stat()
        return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns, _host.change_time(path))


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def aligned(size: int) -> Bytes:
    whole = np.empty(size + ALIGNMENT, np.uint8)
    return whole[-whole.ctypes.data % ALIGNMENT :][:size]


def room_for(size: int) -> int:
    """The bytes that `read_direct` needs, to read so many from any offset."""
    return padded(size) + ALIGNMENT


def open_direct(path: Path) -> FileIO:
    return FileIO(path, opener=_host.open_direct)


def read_direct(file: FileIO, offset: int, size: int, room: Bytes | None = None) -> Bytes:
    """A file's bytes, as a view of the aligned `room` or of new memory. There are fewer if the file ends first."""
    skipped = offset % ALIGNMENT
    room = (aligned(room_for(size)) if room is None else room)[: padded(skipped + size)]
    file.seek(offset - skipped)
    done = 0
    while done % ALIGNMENT == 0 and done < len(room) and (count := file.readinto(room[done:].data)):
        done += count
    return room[skipped : min(done, skipped + size)]


def disk_rate(paths: Sequence[Path]) -> float:
    """Bytes a second, in reads of an expert's size from random places in these files.

    If none has been downloaded, it writes a temporary file on the disk that they are bound for.
    """
    if present := [path for path in paths if path.is_file()]:
        return _reading_rate(max(present, key=lambda path: path.stat().st_size))
    with tempfile.TemporaryDirectory(dir=next(each for each in paths[0].parents if each.is_dir())) as folder:
        path, noise = Path(folder, "probe"), aligned(_PIECE_BYTES)
        noise.data[:] = os.urandom(_PIECE_BYTES)
        with open(path, "wb", buffering=0, opener=_host.open_direct) as file:
            for _ in _until_measured(_MEASURED_BYTES // 16):
                file.write(noise.data)
            with suppress(OSError):
                os.fsync(file.fileno())
        return _reading_rate(path)


def _reading_rate(path: Path) -> float:
    size, done = path.stat().st_size, list[int]()
    rooms = aligned(READERS * room_for(_PIECE_BYTES)).reshape(READERS, -1)
    rooms[:] = 0  # so that page faults aren't timed

    def read(reader: int) -> None:
        with open_direct(path) as file:
            for _ in _until_measured(min(_MEASURED_BYTES // READERS, size)):
                offset = random.randint(0, max(0, size - _PIECE_BYTES))
                done.append(len(read_direct(file, offset, _PIECE_BYTES, rooms[reader])))

    began = time.perf_counter()
    run_in_threads(read, range(READERS), READERS, "shoal-read")
    return sum(done) / (time.perf_counter() - began)


def _until_measured(size: int) -> Iterator[int]:
    deadline = time.perf_counter() + _MEASURED_SECONDS
    for offset in range(0, size, _PIECE_BYTES):
        yield offset
        if time.perf_counter() > deadline:
            return
