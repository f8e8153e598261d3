"""The disk cache on a cluster.

Each node stores the KV of its own layers or share in a `NodeDiskTier`. The head's `ChainDiskTier` has only an index. It
sends the `_node_...` functions to the nodes as commands, which run in order with the steps.
"""

import logging
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from shoal._errors import ShoalError
from shoal.backends.contract import CacheEntry, ClusterExecutors, Executor, ExecutorLostError, Stage, Watcher
from shoal.backends.disk.folder import CacheFolder, cache_folder
from shoal.backends.disk.salt import arithmetic_of, part_salt
from shoal.backends.disk.store import EntryStore
from shoal.backends.disk.tier import StageDiskTier
from shoal.cluster.data.executor import ChainExecutor
from shoal.cluster.data.stage_worker import StageWorker

log = logging.getLogger(__name__)

_FIRST_POLL_SECONDS = 0.002  # while a save or a fetch is in progress, the pause grows from this
_BUSY_POLL_SECONDS = 0.05  # up to this
_IDLE_POLL_SECONDS = 1.0  # how soon evictions by a node's other models are seen
_CLOSE_SECONDS = 2.0


@dataclass(frozen=True)
class DiskReport:
    entry_bytes: Sequence[int]  # for each pool
    changes: Mapping[CacheEntry, bool]  # for each entry that changed since the last report, whether it is held
    saves: int  # finished in all
    loads: int  # finished in all
    fetched: int | None  # how many entries the oldest fetch has read, once it has finished
    is_failing: bool
    warning: str | None  # for the head's log, since nobody reads a stage's


class NodeDiskTier(StageDiskTier):
    def __init__(self, stage: Stage, folder: CacheFolder, salt: bytes) -> None:
        self._changed: deque[CacheEntry] = deque()
        self._writes: deque[Future[None]] = deque()
        self._reads: deque[tuple[Sequence[CacheEntry], Future[None]]] = deque()
        self._saves = self._loads = 0
        super().__init__(stage, EntryStore(folder, salt, on_change=self._changed.extend))

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry], owner: str) -> Future[None]:
        """The head sends every entry that any node lacks, so this skips those that this node has."""
        wanted = {each: at for each, at in sources.items() if self.wants(each)}
        self._writes.append(super().save(wanted, prefix, owner))
        return self._writes[-1]

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        self._reads.append((entries, super().fetch(entries)))
        return self._reads[-1][1]

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        super().load(targets)
        self._reads.popleft()
        self._loads += 1

    def report(self) -> DiskReport:
        """The changes are read last, so that they include those of every operation that it reports as finished."""
        while self._writes and self._writes[0].done():
            self._writes.popleft()
            self._saves += 1
        fetched = sum(map(self.is_fetched, self._reads[0][0])) if self._reads and self._reads[0][1].done() else None
        changed = [self._changed.popleft() for _ in range(len(self._changed))]
        changes = {entry: self.holds(entry) for entry in changed}
        return DiskReport(self.entry_bytes, changes, self._saves, self._loads, fetched, self.is_failing, self.warning)


def _node_arithmetic(worker: StageWorker) -> str | None:
    return arithmetic_of(worker.stage)


def _node_open(salt: bytes, cap: int, worker: StageWorker) -> DiskReport:
    own = part_salt(salt, (worker.assignment.layers, worker.assignment.shard))
    worker.disk = NodeDiskTier(worker.stage, cache_folder(cap), own)
    return _node_report(worker)


def _node_report(worker: StageWorker) -> DiskReport:
    return _tier(worker).report()


def _node_save(
    sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry], owner: str, worker: StageWorker
) -> None:
    _tier(worker).save(sources, prefix, owner)


def _node_fetch(entries: Sequence[CacheEntry], worker: StageWorker) -> None:
    _tier(worker).fetch(entries)


def _node_load(targets: Mapping[CacheEntry, int], worker: StageWorker) -> None:
    _tier(worker).load(targets)


def _tier(worker: StageWorker) -> NodeDiskTier:
    return cast(NodeDiskTier, worker.disk)


@dataclass
class _Operation:
    entries: Sequence[CacheEntry]
    future: Future[None] = field(default_factory=Future)


class ChainDiskTier:
    """A chain's `DiskTier` on the head. It holds an entry only if every node has its own part of that entry.

    The model's thread sends the commands. Another thread polls for their results, since no stage may wait for a disk.
    """

    def __init__(self, executor: ChainExecutor, salt: bytes, cap: int) -> None:
        """Blocks until each node has opened its tier of at most `cap` bytes. Raises `ExecutorLostError`."""
        reports: list[DiskReport] = executor.call(partial(_node_open, salt, cap)).result()
        pools = list(zip(*(each.entry_bytes for each in reports), strict=True))
        self.entry_bytes: Sequence[int] = [sum(sizes) for sizes in pools]
        # The node with the largest part of an entry is full first.
        self.capacity = min((cap * sum(sizes) // max(sizes) for sizes in pools if any(sizes)), default=cap)
        self._executor, self._held = executor, [set[CacheEntry]() for _ in reports]
        self._saves: deque[_Operation] = deque()  # not yet finished on every node
        self._fetches: deque[_Operation] = deque()  # not yet loaded
        self._saves_ended = self._loads = 0
        self._unwritten: set[CacheEntry] = set()
        self._fetched: set[CacheEntry] = set()  # what the oldest fetch has read on every node
        self._warned: set[str] = set()  # the hosts whose warnings have been logged
        self._is_failing = self._is_closed = False
        self._lock, self._woken = threading.Lock(), threading.Event()  # the lock guards `_fetches` and `_loads`
        self._apply(reports)
        threading.Thread(target=self._poll, name="shoal-disk-reports", daemon=True).start()

    def holds(self, entry: CacheEntry) -> bool:
        return all(entry in held for held in self._held)

    def wants(self, entry: CacheEntry) -> bool:
        return not (self._is_failing or entry in self._unwritten or self.holds(entry))

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry], owner: str) -> Future[None]:
        self._unwritten.update(sources)
        self._saves.append(save := _Operation(list(sources)))
        self._send(partial(_node_save, sources, prefix, owner))
        return save.future

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        with self._lock:
            self._fetches.append(fetch := _Operation(entries))
        self._send(partial(_node_fetch, entries))
        return fetch.future

    def is_fetched(self, entry: CacheEntry) -> bool:
        return entry in self._fetched

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        with self._lock:
            self._fetches.popleft()
            self._loads += 1
        self._send(partial(_node_load, targets))

    def close(self) -> None:
        """Wait briefly for the saves in progress. Call it before the chain is aborted, which would drop them."""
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
                self._apply(self._executor.call(_node_report).result())
                pause = min(1.5 * pause, _BUSY_POLL_SECONDS)
        self._is_failing = True

    def _apply(self, reports: Sequence[DiskReport]) -> None:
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
            # A report from before the latest load is about a fetch that is already gone.
            counts = [each.fetched for each in reports if each.fetched is not None and each.loads == self._loads]
            if len(counts) == len(reports) and not (fetch := self._fetches[0]).future.done():
                self._fetched = set(fetch.entries[: min(counts)])
                fetch.future.set_result(None)


class DiskCachedExecutors:
    """Wraps a model's `ClusterExecutors`, and gives each chain a disk tier before the engine sees that chain.

    A chain runs without a tier if one of its nodes has a back end with no disk cache.
    """

    def __init__(self, chains: ClusterExecutors, salt: bytes, cap: int, *, is_demanded: bool) -> None:
        """Blocks until the present chains have their tiers. `salt` is the model's, and `cap` is for each node."""
        self.lacks_tier = False  # some chain can't have one
        self._chains, self._salt, self._cap = chains, salt, cap
        self._warns = False  # of later chains without a tier; the caller reports the first ones through `lacks_tier`
        self._openings: dict[Executor, Future[None]] = {}  # for each ready chain, in order: the opening of its tier
        self._error: ShoalError | None = None
        self._watcher: Watcher = lambda *_: None
        self._threads = ThreadPoolExecutor(thread_name_prefix="shoal-disk-open")
        self._lock = threading.RLock()  # keeps the watcher's calls in order
        chains.watch(self._change)
        for opening in list(self._openings.values()):
            opening.result()
        self._warns = is_demanded

    def watch(self, watcher: Watcher) -> None:
        with self._lock:
            self._watcher = watcher
            self._notify()

    def reserve_on_head(self, size: int) -> bool:
        return self._chains.reserve_on_head(size)

    def close(self) -> None:
        self._chains.watch(lambda *_: None)
        for chain in cast(list[ChainExecutor], list(self._openings)):
            if chain.disk:
                chain.disk.close()
            chain.abort()  # or an opening could wait for ever on a frozen node
        self._chains.close()
        self._threads.shutdown(wait=False)

    def _change(self, ready: Sequence[Executor], error: ShoalError | None) -> None:
        with self._lock:
            new = {each: self._threads.submit(self._open, each) for each in ready if each not in self._openings}
            self._openings, self._error = {each: new.get(each) or self._openings[each] for each in ready}, error
            self._notify()
            for opening in new.values():
                opening.add_done_callback(lambda _: self._notify())

    def _open(self, executor: Executor) -> None:
        chain = cast(ChainExecutor, executor)
        with suppress(ExecutorLostError):
            # A stage's KV depends on the arithmetic of the chain's other stages too.
            if all(arithmetic := chain.call(_node_arithmetic).result()):
                chain.disk = ChainDiskTier(chain, part_salt(self._salt, arithmetic), self._cap)
                return
            self.lacks_tier = True
            if self._warns:
                log.warning("a replica runs without the disk cache, since one of its nodes is not on the cpu back end")

    def _notify(self) -> None:
        with self._lock:
            self._watcher([chain for chain, opening in self._openings.items() if opening.done()], self._error)
