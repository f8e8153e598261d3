"""Decides what the prefix cache saves to its disk tier, and what it loads back for a sequence that is about to start.

It holds no page between steps, so a slow disk takes nothing from running sequences: a page that is evicted before its
turn is not saved. The model's thread copies at most `_BATCH_BYTES` each way between two steps.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from shoal.backends.contract import CacheEntry, DiskTier
from shoal.engine.scheduling.cache import CacheAllocator
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup

MIN_PROMPT_TOKENS = 512  # a shorter prompt is quick to compute, and not worth the wear on the disk
_SAVE_TOKENS = 256  # a running sequence is saved this many tokens at a time
_MIN_LOAD_TOKENS = 64
_BATCH_BYTES = 64 << 20
_BATCH_ENTRIES = 4096
_MAX_WRITES = 2  # batches on their way to the disk
_MAX_FETCHES = 2  # so that one batch is read while another is copied
_MAX_BACKLOG = 64  # prefixes that wait to be saved
_MAX_LOADS = 2  # for one admission: a second is needed if the first met a bad entry, or its pages were evicted


@dataclass(slots=True)
class _Load:
    sequence: Sequence
    entries: list[CacheEntry]  # all that the sequence needs, in memory or not
    position: int = 0  # the entries before this one have been fetched
    fetches: deque[tuple[list[CacheEntry], Future[None]]] = field(default_factory=deque)


class Offloader:
    def __init__(self, cache: CacheAllocator, disk: DiskTier) -> None:
        self.hit_tokens = self.saved_bytes = 0  # since `Stats` last collected them
        self._cache, self._disk, self._pools = cache, disk, [*cache.pools, cache.states]
        # The end of a longer prefix could only be saved by evicting its start.
        self._max_pages = disk.capacity * 3 // 4 // max(1, disk.entry_bytes[0])
        # Each item is a prefix's owner, its entries, and those of them that are still to be saved.
        self._backlog: deque[tuple[str, list[CacheEntry], list[CacheEntry]]] = deque(maxlen=_MAX_BACKLOG)
        self._writes: deque[Future[None]] = deque()
        # Loads run one at a time, once there is room to admit the sequence, or they would evict each other's pages.
        self._loading: _Load | None = None
        self._parked: set[Sequence] = set()  # sequences that wait for the current load to end

    def offer(self, sequence: Sequence, *, is_leaving: bool = False) -> None:
        """Queue a running sequence's new pages for saving. One that is leaving gets a resume point at its end."""
        group, size, end = sequence.group, self._cache.page_size, min(sequence.published, self._max_pages)
        is_long = len(sequence.tokens) - sequence.generated >= MIN_PROMPT_TOKENS
        if not (is_long and group.reuses_prefixes and group.is_causal and group.priority <= 0):
            return
        resume_points = {each for each in sequence.resume_points if sequence.offered < each <= end}
        if is_leaving:
            resume_points.add(end)
        elif not (resume_points or (end - sequence.offered) * size >= _SAVE_TOKENS):
            return
        entries = [CacheEntry(0, key) for key in sequence.keys[:end]]
        for boundary in sorted(resume_points):
            entries += self._cache.resume_entries(sequence, boundary) if boundary * size >= _SAVE_TOKENS else []
        sequence.offered = end
        self._backlog.append((group.sender.cache_owner, entries, entries))

    @property
    def blocks_admission(self) -> bool:
        """Others may be admitted during a first load, but not a second, or a full pool would never get a disk hit."""
        return self._loading is not None and self._loading.sequence.disk_loads > 1

    def is_loading(self, sequence: Sequence) -> bool:
        return self._loading is not None and (sequence is self._loading.sequence or sequence in self._parked)

    def begin_load(self, sequence: Sequence, hit: int) -> bool:
        """Start a load if the disk has more of the prefix than the `hit` pages in memory, and return whether it did."""
        size, known = self._cache.page_size, 0
        limit = sequence.reusable_pages(size) if sequence.disk_loads < _MAX_LOADS else 0
        while known < limit and self._is_known(CacheEntry(0, sequence.key(known, size))):
            known += 1
        ends = range(known, hit + _MIN_LOAD_TOKENS // size - 1, -1)
        if ends and known < limit and known * size not in sequence.likely_branches:
            sequence.likely_branches += (known * size,)  # it diverges from a saved prompt here, and so may the next
        for end in ends:
            if all(map(self._is_known, entries := self._cache.resume_entries(sequence, end))):
                if self._loading:
                    self._parked.add(sequence)
                    return True
                self._loading = _Load(sequence, [*(CacheEntry(0, key) for key in sequence.keys[:end]), *entries])
                sequence.memory_hit = sequence.memory_hit if sequence.disk_loads else hit
                sequence.disk_loads += 1
                return True
        return False

    def admitted(self, sequence: Sequence, hit: int) -> None:
        if sequence.disk_loads and sequence.cached is None:
            self.hit_tokens += max(0, hit - sequence.memory_hit) * self._cache.page_size
        sequence.disk_loads, sequence.offered = 0, min(hit, self._max_pages)

    def cancel(self, group: SequenceGroup) -> None:
        if self._loading and self._loading.sequence.group is group:
            self._end_load(self._loading)

    def advance(self, wake: Callable[[], None]) -> bool:
        """Do the copies that are due between two steps. If it returns False, `wake` is called when more are due."""
        saved = self._save(wake)  # first, since a load evicts pages
        return self._load(wake) or saved

    def flush(self, running: Iterable[Sequence], seconds: float) -> None:
        """Before the model is unloaded, save as much as the time allows."""
        deadline = time.monotonic() + seconds
        for sequence in running:
            self.offer(sequence, is_leaving=True)
        while self._backlog and (left := deadline - time.monotonic()) > 0:
            if not self._save(lambda: None) and self._writes:
                wait([self._writes[0]], left)

    def _save(self, wake: Callable[[], None]) -> bool:
        while self._writes and self._writes[0].done():
            self._writes.popleft()
        if not self._backlog or len(self._writes) >= _MAX_WRITES:
            return False
        # Several short runs share a file, so that a busy server's backlog doesn't grow by more than it shrinks.
        unsaved: dict[CacheEntry, int] = {}
        prefixes: list[CacheEntry] = []
        owner = self._backlog[0][0]
        while self._backlog and self._backlog[0][0] == owner and len(self._batch(unsaved)) == len(unsaved):
            _, prefix, rest = self._backlog.popleft()
            prefixes += prefix
            for entry in filter(self._disk.wants, rest):
                if (index := self._find(entry)) is not None:
                    unsaved[entry] = index
                elif entry.pool == 0:
                    break  # nothing past a gap could be used
        if len(batch := self._batch(unsaved)) < len(unsaved):
            self._backlog.appendleft((owner, prefix, list(unsaved)[len(batch) :]))
        self.saved_bytes += sum(self._disk.entry_bytes[entry.pool] for entry in batch)
        self._writes.append(self._disk.save({entry: unsaved[entry] for entry in batch}, prefixes, owner))
        self._writes[-1].add_done_callback(lambda _: wake())
        return True

    def _load(self, wake: Callable[[], None]) -> bool:
        load = self._loading
        if load is None or (load.fetches and not load.fetches[0][1].done()):
            return False
        is_whole = not load.fetches or self._install(load.fetches.popleft()[0], load.entries)
        while is_whole and len(load.fetches) < _MAX_FETCHES:
            if not (batch := self._batch(each for each in load.entries[load.position :] if self._find(each) is None)):
                break
            load.position = load.entries.index(batch[-1], load.position) + 1
            load.fetches.append((batch, fetch := self._disk.fetch(batch)))
            fetch.add_done_callback(lambda _: wake())
        if not (is_whole and load.fetches):
            self._end_load(load)
        return True

    def _end_load(self, load: _Load) -> None:
        for _ in load.fetches:
            self._disk.load({})
        self._loading, self._parked = None, set()

    def _install(self, batch: list[CacheEntry], needed: list[CacheEntry]) -> bool:
        """Put fetched entries in the prefix cache, evicting none of `needed`. False if one is bad or has no room."""
        held: list[list[int]] = [[] for _ in self._pools]
        for entry in needed:
            if (index := self._find(entry)) is not None:
                held[entry.pool].append(self._pools[entry.pool].share(index))
        missing, targets = [entry for entry in batch if self._find(entry) is None], dict[CacheEntry, int]()
        for entry in missing:
            if not (self._disk.is_fetched(entry) and self._pools[entry.pool].available):
                break
            targets[entry] = self._pools[entry.pool].allocate()
        self._disk.load(targets)
        for entry, index in targets.items():
            self._pools[entry.pool].publish(index, entry.key)
            held[entry.pool].append(index)
        for pool, indices in zip(self._pools, held, strict=True):
            pool.release(indices)
        return len(targets) == len(missing)

    def _batch(self, entries: Iterable[CacheEntry]) -> list[CacheEntry]:
        """The first entries: as many as may be copied at once, and at least one."""
        batch, room = list[CacheEntry](), min(_BATCH_BYTES, self._disk.capacity // 8)
        for entry in entries:
            room -= self._disk.entry_bytes[entry.pool]
            if batch and (room < 0 or len(batch) == _BATCH_ENTRIES):
                break
            batch.append(entry)
        return batch

    def _find(self, entry: CacheEntry) -> int | None:
        return self._pools[entry.pool].find(entry.key)

    def _is_known(self, entry: CacheEntry) -> bool:
        return self._find(entry) is not None or self._disk.holds(entry)
