"""A stage's disk cache. The stage's thread only copies between its pools and buffers, and two others do the I/O."""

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
from shoal.backends.contract import CacheEntry, Stage
from shoal.backends.disk.folder import BufferPool, aligned_buffers
from shoal.backends.disk.store import EntryStore
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.direct import padded

log = logging.getLogger(__name__)

_SCAN_SECONDS = 1.0  # how soon another server's entries are seen
_RETRY_SECONDS = 60.0  # after a write has failed
_CLOSE_SECONDS = 2.0
_SPARE_SECONDS = 30.0  # how long unused buffers are kept


class _IoThread:
    """A daemon thread that runs tasks. A `ThreadPoolExecutor` would keep the process from exiting if the disk hung."""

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
            future, item = item[1], None  # free the task's buffers before a waiter allocates more
            future.set_result(None)


@dataclass(slots=True)
class _Fetch:
    buffer: Bytes
    future: Future[None]
    entries: dict[CacheEntry, Bytes]  # those read so far


class StageDiskTier:
    """The `DiskTier` of one stage, which must have a `cache_copier`."""

    def __init__(self, stage: Stage, store: EntryStore) -> None:
        assert stage.cache_copier
        self._copier, self._store = stage.cache_copier, store
        self.capacity, self.entry_bytes = store.folder.cap, self._copier.entry_bytes
        self._fetched: deque[_Fetch] = deque()
        self._buffer_pool = BufferPool()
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

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry], owner: str) -> Future[None]:
        buffer, copies = self._buffers(list(sources))
        for entry, data in copies:
            self._copier.copy_out(entry.pool, sources[entry], data)
        self._unwritten.update(sources)
        return self._writer.submit(partial(self._write, buffer, copies, prefix, owner))

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        (buffer, buffers), fetched = self._buffers(entries), dict[CacheEntry, Bytes]()
        self._fetched.append(_Fetch(buffer, self._reader.submit(partial(self._read, buffers, fetched)), fetched))
        return self._fetched[-1].future

    def is_fetched(self, entry: CacheEntry) -> bool:
        return entry in self._fetched[0].entries

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        fetch = self._fetched.popleft()
        for entry, index in targets.items():
            self._copier.copy_in(entry.pool, index, fetch.entries[entry])
        if fetch.future.done():  # an abandoned fetch may still be filling its buffer
            self._buffer_pool.give_back(fetch.buffer)

    def close(self) -> None:
        wait([self._writer.submit(lambda: None)], _CLOSE_SECONDS)
        self._reader.stop()
        self._writer.stop()
        self._buffer_pool.free()

    def _idle(self) -> None:
        self._buffer_pool.free(_SPARE_SECONDS)
        self._store.scan()

    def _buffers(self, entries: Sequence[CacheEntry]) -> tuple[Bytes, list[tuple[CacheEntry, Bytes]]]:
        sizes = [self.entry_bytes[entry.pool] for entry in entries]
        buffer = self._buffer_pool.take(sum(map(padded, sizes)))
        return buffer, list(zip(entries, aligned_buffers(sizes, buffer), strict=True))

    def _read(self, buffers: list[tuple[CacheEntry, Bytes]], fetched: dict[CacheEntry, Bytes]) -> None:
        for entry, data in buffers:
            if not self._store.read(entry, data):
                return
            fetched[entry] = data

    def _write(
        self, buffer: Bytes, copies: list[tuple[CacheEntry, Bytes]], prefix: Sequence[CacheEntry], owner: str
    ) -> None:
        try:
            self._store.touch(prefix)  # otherwise making room for its end could evict its start
            if copies:
                self._store.write(copies, buffer, owner)
                self._store.touch(prefix)
        except OSError as error:
            if self._failed_at is None:
                where, cause = self._store.folder.path, error.strerror or first_line(error)
                self.warning = f"the disk cache can't write to {where} ({cause}); it will try again each minute"
                log.warning("%s", self.warning)
            self._failed_at = time.monotonic()
        finally:
            self._unwritten.difference_update([entry for entry, _ in copies])
            self._buffer_pool.give_back(buffer)
