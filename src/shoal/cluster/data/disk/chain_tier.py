"""A chain's `DiskTier`, on the head. An entry counts as held only where every node has its own part of it."""

import logging
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from shoal.backends.contract import CacheEntry, ExecutorLostError
from shoal.cluster.data.disk import node_tier
from shoal.cluster.data.disk.node_tier import DiskReport
from shoal.cluster.data.executor import ChainExecutor

log = logging.getLogger(__name__)

_FIRST_POLL_SECONDS = 0.002  # the pause grows from this while a save or a fetch lasts
_BUSY_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 1.0  # how soon evictions by a node's other models are seen
_CLOSE_SECONDS = 2.0


@dataclass
class _Operation:
    entries: Sequence[CacheEntry]
    future: Future[None] = field(default_factory=Future)


class ChainDiskTier:
    """The model's thread sends the commands. Another asks the nodes for reports, since no stage may wait for a disk."""

    def __init__(self, executor: ChainExecutor, salt: bytes, cap: int) -> None:
        """Blocks until each node has opened its tier of at most `cap` bytes. Raises `ExecutorLostError`."""
        reports: list[DiskReport] = executor.call(partial(node_tier.open_tier, salt, cap)).result()
        pools = list(zip(*(each.entry_bytes for each in reports), strict=True))
        self.entry_bytes: Sequence[int] = [sum(sizes) for sizes in pools]
        # The node with the largest part of an entry is full first.
        self.capacity = min((cap * sum(sizes) // max(sizes) for sizes in pools if any(sizes)), default=cap)
        self._executor, self._held = executor, [set[CacheEntry]() for _ in reports]
        self._saves: deque[_Operation] = deque()  # that some node has yet to end
        self._fetches: deque[_Operation] = deque()  # that have yet to be loaded
        self._saves_ended = self._loads = 0
        self._unwritten: set[CacheEntry] = set()
        self._fetched: set[CacheEntry] = set()  # by the oldest fetch, on every node
        self._warned: set[str] = set()  # about these hosts
        self._is_failing = self._is_closed = False
        self._lock, self._woken = threading.Lock(), threading.Event()  # the lock is over `_fetches` and `_loads`
        self._take(reports)
        threading.Thread(target=self._poll, name="shoal-disk-reports", daemon=True).start()

    def holds(self, entry: CacheEntry) -> bool:
        return all(entry in held for held in self._held)

    def wants(self, entry: CacheEntry) -> bool:
        return not (self._is_failing or entry in self._unwritten or self.holds(entry))

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry]) -> Future[None]:
        self._unwritten.update(sources)
        self._saves.append(save := _Operation(list(sources)))
        self._send(partial(node_tier.save, sources, prefix))
        return save.future

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        with self._lock:
            self._fetches.append(fetch := _Operation(entries))
        self._send(partial(node_tier.fetch, entries))
        return fetch.future

    def is_fetched(self, entry: CacheEntry) -> bool:
        return entry in self._fetched

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        with self._lock:
            self._fetches.popleft()
            self._loads += 1
        self._send(partial(node_tier.load, targets))

    def close(self) -> None:
        """Call it while the chain still runs, which would otherwise drop the saves that are on their way."""
        wait([each.future for each in self._saves.copy()], _CLOSE_SECONDS)
        self._is_closed = True
        self._woken.set()

    def _send(self, command: "partial[None]") -> None:
        self._executor.call(command)
        self._woken.set()

    def _poll(self) -> None:
        pause = _FIRST_POLL_SECONDS
        with suppress(ExecutorLostError):
            while not self._is_closed:
                if self._woken.wait(pause if self._saves or self._fetches else _IDLE_POLL_SECONDS):
                    self._woken.clear()
                    pause = _FIRST_POLL_SECONDS
                self._take(self._executor.call(node_tier.report).result())
                pause = min(1.5 * pause, _BUSY_POLL_SECONDS)
        self._is_failing = True

    def _take(self, reports: Sequence[DiskReport]) -> None:
        for host, held, report in zip(self._executor.hosts, self._held, reports, strict=True):
            if report.warning and host not in self._warned:
                log.warning("on node %s, %s", host, report.warning)
                self._warned.add(host)
            held.update(entry for entry, is_held in report.changes.items() if is_held)
            held.difference_update(entry for entry, is_held in report.changes.items() if not is_held)
        self._is_failing = any(each.is_failing for each in reports)
        while self._saves_ended < min(each.saves for each in reports):
            save, self._saves_ended = self._saves.popleft(), self._saves_ended + 1
            self._unwritten.difference_update(save.entries)
            save.future.set_result(None)
        with self._lock:
            # A report from before the latest load speaks of a fetch that is gone.
            counts = [each.fetched for each in reports if each.fetched is not None and each.loads == self._loads]
            if len(counts) == len(reports) and not (fetch := self._fetches[0]).future.done():
                self._fetched = set(fetch.entries[: min(counts)])
                fetch.future.set_result(None)
