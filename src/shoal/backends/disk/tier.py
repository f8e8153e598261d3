"""A stage's `DiskTier`. The stage's thread only copies between its pools and buffers, and two others do the I/O."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from shoal._errors import first_line
from shoal.backends.contract import CacheEntry, CopyingStage
from shoal.backends.disk.direct_io import SpareRoom, aligned_buffers, padded
from shoal.backends.disk.store import EntryStore
from shoal.checkpoints.blocks import Bytes

log = logging.getLogger(__name__)

_SCAN_SECONDS = 1.0  # how soon another server's entries are seen
_RETRY_SECONDS = 60.0  # after a write has failed
_CLOSE_SECONDS = 2.0
_SPARE_SECONDS = 30.0  # for which unused buffers are kept


class _IoThread:
    """Unlike a thread pool's, it doesn't keep the process from ending when the disk hangs."""

    def __init__(self, name: str, when_idle: Callable[[], None] | None = None) -> None:
        self._tasks: SimpleQueue[tuple[Callable[[], None], Future[None]] | None] = SimpleQueue()
        self._when_idle = when_idle
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def submit(self, task: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._tasks.put((task, future))
        return future

    def stop(self) -> None:
        self._tasks.put(None)

    def _run(self) -> None:
        while True:
            try:
                item = self._tasks.get(timeout=_SCAN_SECONDS if self._when_idle else None)
            except Empty:
                item = (self._when_idle, Future()) if self._when_idle else None
            if item is None:
                return
            try:
                item[0]()
            except Exception:
                log.exception("the disk cache has met an error")
            future, item = item[1], None  # the task's buffers go before any more are made
            future.set_result(None)


@dataclass(slots=True)
class _Fetch:
    room: Bytes
    future: Future[None]
    entries: dict[CacheEntry, Bytes]  # those read so far


class StageDiskTier:
    def __init__(self, stage: CopyingStage, store: EntryStore) -> None:
        self._stage, self._store = stage, store
        self.capacity, self.entry_bytes = store.folder.cap, stage.entry_bytes
        self._fetched: deque[_Fetch] = deque()
        self._spare = SpareRoom()
        self._unwritten: set[CacheEntry] = set()
        self._failed_at: float | None = None
        self.warning: str | None = None  # about the first write that failed
        with suppress(OSError):  # a folder that can't be written may still be read
            store.folder.trim()
        store.scan()
        self._reader, self._writer = _IoThread("shoal-disk-read"), _IoThread("shoal-disk-write", self._idle)

    @property
    def is_failing(self) -> bool:
        return self._failed_at is not None and time.monotonic() < self._failed_at + _RETRY_SECONDS

    def holds(self, entry: CacheEntry) -> bool:
        return entry in self._store

    def wants(self, entry: CacheEntry) -> bool:
        return not (self.is_failing or entry in self._unwritten or entry in self._store)

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry]) -> Future[None]:
        room, copies = self._buffers(list(sources))
        for entry, data in copies:
            self._stage.copy_out(entry.pool, sources[entry], data)
        self._unwritten.update(sources)
        return self._writer.submit(partial(self._write, room, copies, prefix))

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        (room, buffers), fetched = self._buffers(entries), dict[CacheEntry, Bytes]()
        self._fetched.append(_Fetch(room, self._reader.submit(partial(self._read, buffers, fetched)), fetched))
        return self._fetched[-1].future

    def is_fetched(self, entry: CacheEntry) -> bool:
        return entry in self._fetched[0].entries

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        fetch = self._fetched.popleft()
        for entry, index in targets.items():
            self._stage.copy_in(entry.pool, index, fetch.entries[entry])
        if fetch.future.done():  # a dropped one may still be filling its room
            self._spare.give_back(fetch.room)

    def close(self) -> None:
        wait([self._writer.submit(lambda: None)], _CLOSE_SECONDS)
        self._reader.stop()
        self._writer.stop()
        self._spare.free()

    def _idle(self) -> None:
        self._spare.free(_SPARE_SECONDS)
        self._store.scan()

    def _buffers(self, entries: Sequence[CacheEntry]) -> tuple[Bytes, list[tuple[CacheEntry, Bytes]]]:
        sizes = [self.entry_bytes[entry.pool] for entry in entries]
        room = self._spare.take(sum(map(padded, sizes)))
        return room, list(zip(entries, aligned_buffers(sizes, room), strict=True))

    def _read(self, buffers: list[tuple[CacheEntry, Bytes]], fetched: dict[CacheEntry, Bytes]) -> None:
        for entry, data in buffers:
            if not self._store.read(entry, data):
                return
            fetched[entry] = data

    def _write(self, room: Bytes, copies: list[tuple[CacheEntry, Bytes]], prefix: Sequence[CacheEntry]) -> None:
        try:
            self._store.touch(prefix)  # or making room for its end could evict its start
            if copies:
                self._store.write(copies, room)
                self._store.touch(prefix)
        except OSError as error:
            if self._failed_at is None:
                where, cause = self._store.folder.path, error.strerror or first_line(error)
                self.warning = f"the disk cache can't write to {where} ({cause}); it will try again each minute"
                log.warning("%s", self.warning)
            self._failed_at = time.monotonic()
        finally:
            self._unwritten.difference_update([entry for entry, _ in copies])
            self._spare.give_back(room)
