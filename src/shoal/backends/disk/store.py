"""One model's cache entries on disk, and their index in memory.

A file is `_HEADER` with a `_RECORD` for each entry, and then the entries' bytes in that order. Each part is padded to
`ALIGNMENT`. A checksum covers the salt and the entry's pool and key as well as its bytes, so no damage to a name or a
record can pass one entry off as another.
"""

import logging
import struct
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from xxhash import xxh3_128

from shoal._host import open_direct
from shoal.backends.contract import CacheEntry
from shoal.backends.disk.folder import CacheFolder, aligned_buffers
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.direct import padded

log = logging.getLogger(__name__)

_MAGIC = b"shoalkv1"
_HEADER = struct.Struct("<8sH")  # the magic, and the number of entries
_RECORD = struct.Struct("<H20sQ16s")  # pool, key, size and checksum


class _Location(NamedTuple):
    name: str
    offset: int
    checksum: bytes


class EntryStore:
    """One thread may read while another writes and scans. `in` touches no file, and is safe on any thread.

    Entries are written from `aligned_buffers`, and read into them.
    """

    def __init__(
        self, folder: CacheFolder, salt: bytes, on_change: Callable[[Iterable[CacheEntry]], None] = lambda _: None
    ) -> None:
        """`on_change` is called, on any thread, with entries that may have been added or removed."""
        self._on_change = on_change
        self.folder, self._salt, self._prefix = folder, salt, f"{salt.hex()[:16]}-"
        self._locations: dict[CacheEntry, _Location] = {}
        self._files: dict[str, list[CacheEntry]] = {}
        self._lock = threading.Lock()  # held while either dict changes

    def __contains__(self, entry: CacheEntry) -> bool:
        return entry in self._locations

    def scan(self) -> None:
        """Update the index with the files that any server has added or removed."""
        names = self.folder.names(self._prefix)
        for name in self._files.keys() - names:
            self._forget(name)
        for name in names - self._files.keys():
            try:
                locations = self._read_records(name)
            except (OSError, ValueError, struct.error) as error:
                self._discard(name, error)
                continue
            with self._lock:
                self._files[name] = list(locations)
                self._locations |= locations
            self._on_change(locations)

    def write(self, entries: Sequence[tuple[CacheEntry, Bytes]], buffer: Bytes, owner: str = "") -> None:
        """Write entries that are end to end in `buffer`. One call writes all, since each interrupts a kernel thread."""
        records = [_RECORD.pack(*entry, len(data), self._checksum(entry, data)) for entry, data in entries]
        head = b"".join([_HEADER.pack(_MAGIC, len(records)), *records])
        (block,) = aligned_buffers([len(head)])
        block.data[: len(head)] = head
        body = buffer[: sum(len(data) for _, data in entries)]
        self.folder.write(f"{self._prefix}{uuid.uuid4().hex}.kv", [block, body], owner)
        self.scan()

    def read(self, entry: CacheEntry, data: Bytes) -> bool:
        """Read an entry into `data`. Returns False if it is missing or damaged."""
        if not (location := self._locations.get(entry)):
            return False
        try:
            with open(self.folder.path / location.name, "rb", buffering=0, opener=open_direct) as file:
                file.seek(location.offset)
                if file.readinto(data.data) != len(data) or self._checksum(entry, data) != location.checksum:
                    raise ValueError("a checksum is wrong")
        except (OSError, ValueError, OverflowError) as error:
            self._discard(location.name, error)
            return False
        return True

    def touch(self, entries: Iterable[CacheEntry]) -> None:
        self.folder.touch(dict.fromkeys(each.name for each in map(self._locations.get, entries) if each))

    def _checksum(self, entry: CacheEntry, data: Bytes) -> bytes:
        checksum = xxh3_128(self._salt + entry.pool.to_bytes(2) + entry.key)
        checksum.update(data.data)
        return checksum.digest()

    def _read_records(self, name: str) -> dict[CacheEntry, _Location]:
        locations = {}
        with (self.folder.path / name).open("rb") as file:
            magic, count = _HEADER.unpack(file.read(_HEADER.size))
            offset = padded(_HEADER.size + count * _RECORD.size)
            for pool, key, size, checksum in _RECORD.iter_unpack(file.read(count * _RECORD.size)):
                locations[CacheEntry(pool, key)], offset = _Location(name, offset, checksum), offset + size
            if magic != _MAGIC or file.seek(0, 2) != offset:
                raise ValueError("its header is wrong")
        return locations

    def _discard(self, name: str, error: Exception) -> None:
        """Delete a bad file, whose entries will be computed again. If it can't be deleted, later scans skip it."""
        self._forget(name)
        if not isinstance(error, FileNotFoundError):
            log.warning("dropping %s from the disk cache: %s", name, error)
            with self._lock:
                self._files[name] = []
            with suppress(OSError):
                (self.folder.path / name).unlink()

    def _forget(self, name: str) -> None:
        with self._lock:
            for entry in (entries := self._files.pop(name, [])):
                if (location := self._locations.get(entry)) and location.name == name:
                    del self._locations[entry]
        self._on_change(entries)
