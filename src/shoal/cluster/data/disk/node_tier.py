"""A node's part of a chain's disk tier, and the commands that the head sends it."""

from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import cast

from shoal.backends.contract import CacheEntry, CopyingStage
from shoal.backends.disk.folder import CacheFolder
from shoal.backends.disk.salt import part_salt
from shoal.backends.disk.store import EntryStore
from shoal.backends.disk.tier import StageDiskTier
from shoal.backends.offloading import arithmetic_of, cache_folder
from shoal.cluster.data.stage_worker import StageWorker


@dataclass(frozen=True)
class DiskReport:
    entry_bytes: Sequence[int]  # for each pool
    changes: Mapping[CacheEntry, bool]  # since the last report: whether it holds the entry now
    saves: int  # that have ended, ever
    loads: int  # ever
    fetched: int | None  # how many entries the oldest fetch has read, if it has ended
    is_failing: bool
    warning: str | None  # for the head's log, since nobody reads a stage's


class NodeDiskTier(StageDiskTier):
    def __init__(self, stage: CopyingStage, folder: CacheFolder, salt: bytes) -> None:
        self._changed: deque[CacheEntry] = deque()
        self._writes: deque[Future[None]] = deque()
        self._reads: deque[tuple[Sequence[CacheEntry], Future[None]]] = deque()
        self._saves = self._loads = 0
        super().__init__(stage, EntryStore(folder, salt, on_change=self._changed.extend))

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry]) -> Future[None]:
        """The head sends whatever any node lacks."""
        self._writes.append(super().save({each: at for each, at in sources.items() if self.wants(each)}, prefix))
        return self._writes[-1]

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        self._reads.append((entries, super().fetch(entries)))
        return self._reads[-1][1]

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        super().load(targets)
        self._reads.popleft()
        self._loads += 1

    def report(self) -> DiskReport:
        """The changes are read last, so that they cover all that it says has ended."""
        while self._writes and self._writes[0].done():
            self._writes.popleft()
            self._saves += 1
        fetched = sum(map(self.is_fetched, self._reads[0][0])) if self._reads and self._reads[0][1].done() else None
        changed = [self._changed.popleft() for _ in range(len(self._changed))]
        changes = {entry: self.holds(entry) for entry in changed}
        return DiskReport(self.entry_bytes, changes, self._saves, self._loads, fetched, self.is_failing, self.warning)


def arithmetic(worker: StageWorker) -> str | None:
    return arithmetic_of(worker.stage)


def open_tier(salt: bytes, cap: int, worker: StageWorker) -> DiskReport:
    own = part_salt(salt, (worker.assignment.layers, worker.assignment.shard))
    worker.disk = NodeDiskTier(cast(CopyingStage, worker.stage), cache_folder(cap), own)
    return report(worker)


def report(worker: StageWorker) -> DiskReport:
    return _tier(worker).report()


def save(sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry], worker: StageWorker) -> None:
    _tier(worker).save(sources, prefix)


def fetch(entries: Sequence[CacheEntry], worker: StageWorker) -> None:
    _tier(worker).fetch(entries)


def load(targets: Mapping[CacheEntry, int], worker: StageWorker) -> None:
    _tier(worker).load(targets)


def _tier(worker: StageWorker) -> NodeDiskTier:
    return cast(NodeDiskTier, worker.disk)
