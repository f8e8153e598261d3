"""Gives sequences their KV pages and recurrent states, and finds the cached prefixes that they can start from.

Full attention can resume from any page boundary. Windows and recurrent layers can resume only from a *resume point*:
a boundary for which the window's pages, and a snapshot of the state, were kept. A sequence leaves one where other
prompts are likely to diverge from it, and one at its latest boundary. Boundaries are counted in pages.
"""

from array import array
from collections import OrderedDict
from collections.abc import Collection, Iterable

from shoal.backends.common.sizing import window_tokens
from shoal.backends.contract import MAX_SAVES, CacheEntry, CacheLayout, StateUse
from shoal.engine.scheduling.sequence import Sequence

_GONE = -1  # in a page table, before the window


class PagePool:
    """A page is held by sequences, cached (indexed, with no holder), or free. State slots are pooled alike."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.touched = 0  # pages from here on were never used, so their memory isn't committed
        self._free: list[int] = []
        self._references: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.size - self.held

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def get(self, key: bytes) -> int:
        return self._by_key[key]

    def is_referenced(self, page: int) -> bool:
        return page in self._references

    def share(self, page: int) -> int:
        self._cached.pop(page, None)
        self._references[page] = self._references.get(page, 0) + 1
        return page

    def allocate(self) -> int:
        """Take a page to write to, evicting a cached one if need be. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page, self.touched = self.touched, self.touched + 1
        else:
            page = self._cached.popitem(last=False)[0]
            del self._by_key[self._key_of.pop(page)]
        self._references[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Add a full page to the prefix cache, in place of an unused one with its key. One that is in use stays."""
        self.evict(key)
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def evict(self, key: bytes) -> None:
        """Free the page with this key, if it is cached and nobody holds it."""
        if (page := self._by_key.get(key)) is not None and page in self._cached:
            del self._cached[page], self._by_key[key], self._key_of[page]
            self._free.append(page)

    def release(self, pages: "array[int] | list[int]") -> None:
        # Last first, so that the start of a prefix, which more requests share, is evicted last.
        for page in reversed(pages):
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
                if page in self._key_of:
                    self._cached[page] = None
                else:
                    self._free.append(page)

    def forget(self) -> None:
        """Empty the index, when what the pages hold can't be trusted."""
        self._free += self._cached
        self._cached.clear()
        self._by_key.clear()
        self._key_of.clear()

    def check(self, held: Iterable[int]) -> None:
        """Raise unless exactly these pages are held and every other is accounted for."""
        if set(held) != self._references.keys() or len(self._free) + len(self._cached) + self.held != self.touched:
            raise AssertionError("KV pages have leaked")


class CacheAllocator:
    def __init__(self, layout: CacheLayout, depth: int) -> None:
        """`depth` is how many of a prompt's chunks may be in flight."""
        self.page_size, self._groups = layout.page_size, layout.groups
        self.pools = [PagePool(group.pages) for group in layout.groups]
        self.states = PagePool(layout.state_slots)  # a snapshot has the key of the page that ends at its boundary
        self.is_recurrent, self._state_slots = layout.state_slots > 0, layout.state_slots
        self._windows = range(1, len(layout.groups))
        self.needs_resume_points = self.is_recurrent or bool(self._windows)
        self._max_held = [
            min(group.pages, (window_tokens(group.window) + depth * group.lookahead) // self.page_size)
            if group.window
            else group.pages
            for group in layout.groups
        ]
        self._rolling: set[bytes] = set()  # keys of snapshots that their sequences' next ones will replace

    def match(self, sequence: Sequence, limit: int) -> tuple[int, int]:
        """Of a sequence's first `limit` pages: how many are cached, and after how many it can resume."""
        matched = 0
        while matched < limit and self.pools[0].find(sequence.key(matched, self.page_size)) is not None:
            matched += 1
        return matched, next((end for end in range(matched, 0, -1) if self._can_resume(sequence, end)), 0)

    def resume_entries(self, sequence: Sequence, boundary: int) -> list[CacheEntry]:
        """The cache entries that resuming at a boundary needs, besides the first group's pages."""
        entries = [CacheEntry(len(self.pools), sequence.keys[boundary - 1])] if self.is_recurrent else []
        for group in self._windows:
            entries += [CacheEntry(group, key) for key in sequence.keys[self._first_page(group, boundary) : boundary]]
        return entries

    def can_admit(self, sequence: Sequence, hit: int, running: int) -> bool:
        """Whether a sequence fits, with a page to spare for each running one, so that it isn't preempted at once."""
        for group, pool in enumerate(self.pools):
            first = self._first_page(group, hit)
            shared = sum(pool.is_referenced(pool.get(key)) for key in sequence.keys[first:hit])
            if self._table_length(group, first, len(sequence.tokens)) - first - shared + running > pool.available:
                return False
        return not self.is_recurrent or self.states.available >= _own_slots(sequence) + (hit > 0)

    def admit(self, sequence: Sequence, hit: int) -> None:
        """Start a sequence from its first `hit` pages, which `can_admit` has allowed."""
        sequence.first_pages = [self._first_page(group, hit) for group in range(len(self.pools))]
        for pool, first in zip(self.pools, sequence.first_pages, strict=True):
            shared = [pool.share(pool.get(key)) for key in sequence.keys[first:hit]]
            sequence.pages.append(array("i", [_GONE] * first + shared))
        self.grow(sequence, len(sequence.tokens))
        sequence.published, sequence.computed = hit, hit * self.page_size
        sequence.resume_points = {position // self.page_size for position in sequence.likely_branches}
        if self.is_recurrent:
            if hit:
                sequence.source_slot = self.states.share(self.states.get(sequence.keys[hit - 1]))
                self._rolling.discard(sequence.keys[hit - 1])
            sequence.state_slot = self.states.allocate()
            sequence.prompt_slot = None if sequence.label_start is None else self.states.allocate()

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Allocate pages for its first `tokens`, as far as its windows may reach. False if a pool runs out."""
        for group, table in enumerate(sequence.pages):
            if len(table) * self.page_size < tokens:
                pool = self.pools[group]
                for _ in range(len(table), self._table_length(group, sequence.first_pages[group], tokens)):
                    if not pool.available:
                        return False
                    table.append(pool.allocate())
        return True

    def reach(self, sequence: Sequence) -> int:
        """The positions for which it has pages in every group."""
        return min(map(len, sequence.pages)) * self.page_size

    def use_state(self, sequence: Sequence, start: int, count: int) -> StateUse | None:
        """The slots for its next span, with a snapshot at each resume point that it passes, while slots last."""
        if sequence.state_slot is None:
            return None
        first, latest = start // self.page_size + 1, sequence.cacheable(start + count) // self.page_size
        wanted = sorted(each for each in sequence.resume_points if first <= each < latest)[
            : MAX_SAVES - 1 - _own_slots(sequence)
        ]
        saves = []
        if first <= latest and sequence.generated:
            # A prompt keeps its last snapshot until the next is done, in case it is cancelled. An answer needn't.
            self._evict_rolling(sequence)
        for boundary in [*wanted, latest]:
            if first <= boundary and self.states.available:
                slot = sequence.snapshots[boundary] = self.states.allocate()
                saves.append((boundary * self.page_size - start, slot))
        resumes = sequence.source_slot is not None and start == sequence.published * self.page_size
        source = sequence.source_slot if resumes else sequence.state_slot if start else None
        if sequence.label_start is not None and sequence.prompt_slot is not None:
            source = sequence.prompt_slot if start == sequence.label_start else source
            if start < sequence.label_start <= start + count:
                saves.append((sequence.label_start - start, sequence.prompt_slot))
        return StateUse(source, [*saves, (count, sequence.state_slot)])

    def settle(self, sequence: Sequence, tokens: int) -> None:
        """Publish the full pages and snapshots of a sequence's first `tokens`, now computed, and slide its windows."""
        self._release_source(sequence)
        boundary = sequence.cacheable(tokens) // self.page_size
        if boundary <= sequence.published:
            return
        for index in range(sequence.published, boundary):
            self.pools[0].publish(sequence.pages[0][index], sequence.key(index, self.page_size))
            is_resume_point = index + 1 in sequence.resume_points
            if is_resume_point:
                self._publish_windows(sequence, index + 1)
            if (slot := sequence.snapshots.pop(index + 1, None)) is not None:
                self._publish_snapshot(sequence, slot, sequence.keys[index], is_resume_point=is_resume_point)
        sequence.published = boundary
        for group in self._windows:
            table, old, new = sequence.pages[group], sequence.first_pages[group], self._first_page(group, boundary)
            self.pools[group].release(table[old:new])
            table[old:new], sequence.first_pages[group] = array("i", [_GONE] * (new - old)), new

    def release(self, sequence: Sequence) -> None:
        """Take back a sequence's pages and slots. Those that it has published stay cached."""
        self._publish_windows(sequence, sequence.published)
        for pool, table, first in zip(self.pools, sequence.pages, sequence.first_pages, strict=True):
            pool.release(table[first:])
        self.states.release(sequence.slots())
        self._rolling.discard(sequence.rolling_key)
        sequence.pages, sequence.snapshots, sequence.rolling_key = [], {}, b""
        sequence.state_slot = sequence.source_slot = sequence.prompt_slot = None
        sequence.computed = sequence.published = 0

    def forget(self) -> None:
        """Empty the prefix cache, when what it holds can't be trusted."""
        for pool in (*self.pools, self.states):
            pool.forget()

    def check(self, running: Collection[Sequence]) -> None:
        """Raise unless these sequences hold every page and slot that is in use."""
        for group, pool in enumerate(self.pools):
            pool.check(page for each in running for page in each.pages[group][each.first_pages[group] :])
        self.states.check(slot for each in running for slot in each.slots())

    def _first_page(self, group: int, boundary: int) -> int:
        return self._groups[group].first_page(boundary * self.page_size, self.page_size)

    def _table_length(self, group: int, first: int, tokens: int) -> int:
        return min(-(-tokens // self.page_size), first + self._max_held[group])

    def _can_resume(self, sequence: Sequence, boundary: int) -> bool:
        has_spare_slot = self._state_slots > _own_slots(sequence)  # for the snapshot, until its first span has ended
        if self.is_recurrent and (not has_spare_slot or self.states.find(sequence.keys[boundary - 1]) is None):
            return False
        return all(
            self.pools[group].find(sequence.keys[index]) is not None
            for group in self._windows
            for index in reversed(range(self._first_page(group, boundary), boundary))
        )

    def _publish_windows(self, sequence: Sequence, boundary: int) -> None:
        """Only these pages stay cached when a window slides past them. Any other is free at once."""
        for group in self._windows:
            for index in range(self._first_page(group, boundary), boundary):
                self.pools[group].publish(sequence.pages[group][index], sequence.keys[index])

    def _publish_snapshot(self, sequence: Sequence, slot: int, key: bytes, *, is_resume_point: bool) -> None:
        self._evict_rolling(sequence)
        is_new = self.states.find(key) is None
        self.states.publish(slot, key)
        self.states.release([slot])
        sequence.rolling_key = key if is_new and not is_resume_point else b""
        if sequence.rolling_key:
            self._rolling.add(key)
        else:
            self._rolling.discard(key)

    def _evict_rolling(self, sequence: Sequence) -> None:
        if sequence.rolling_key in self._rolling:
            self._rolling.remove(sequence.rolling_key)
            self.states.evict(sequence.rolling_key)

    def _release_source(self, sequence: Sequence) -> None:
        if sequence.source_slot is not None:
            self.states.release([sequence.source_slot])
            sequence.source_slot = None


def _own_slots(sequence: Sequence) -> int:
    return 1 if sequence.label_start is None else 2
