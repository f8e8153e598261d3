"""Decides which tokens each step computes. Prefill and decode are one operation here, and there are no tensors."""

import itertools
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

from shoal.backends.contract import CacheLayout
from shoal.engine.scheduling.pages import PagePool, page_key
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence, SequenceGroup

_MAX_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class Budget:
    """A step's allowance for prompt tokens. A token at position p costs 1 + p / attention_crossover."""

    cost: float
    tokens: int  # never more than this
    attention_crossover: float = float("inf")  # the position where attention costs as much as the matmuls
    min_chunk: int = 1  # a chunk may be this long whatever it costs
    unchunked: bool = False  # an encoder's sequences are never cut, and none has more than `tokens`

    def cost_of(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self.attention_crossover)

    def affordable_tokens(self, start: int, cost: float) -> int:
        return max(self.min_chunk, int(cost / (1 + (start + cost / 2) / self.attention_crossover)))


class Scheduler:
    """Every sequence that it is given must fit in the pool alone."""

    def __init__(self, layout: CacheLayout, parallel: int, depth: int = 1) -> None:
        self.pool = PagePool(layout.pages)
        self.running: list[Sequence] = []  # in order of admission
        self.waiting = 0
        self.preemptions = 0
        self.page_size, self._parallel, self.depth = layout.page_size, parallel, depth
        self._groups: dict[SequenceGroup, None] = {}  # those with waiting sequences
        self._claims: dict[bytes, Sequence] = {}  # keys of pages that running sequences have yet to compute
        self._numbers = itertools.count(1)

    def add(self, group: SequenceGroup, sequences: Iterable[Sequence]) -> None:
        group.arrival = next(self._numbers)
        group.waiting.extend(sequences)
        self.waiting += len(group.waiting)
        self._groups[group] = None

    def cancel(self, group: SequenceGroup) -> None:
        for sequence in [sequence for sequence in self.running if sequence.group is group]:
            self.finish(sequence)
        self.waiting -= len(group.waiting)
        group.waiting.clear()
        self._groups.pop(group, None)

    def finish(self, sequence: Sequence) -> None:
        """Take a running sequence out. Its full pages stay cached."""
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        for key in sequence.keys[sequence.published :]:
            self._unclaim(key, sequence)
        sequence.group.running -= 1
        sequence.pages = array("i")
        sequence.computed = sequence.published = sequence.admission = 0

    def plan(self, budget: Budget) -> list[ScheduledSpan]:
        """The next step: one token for each sequence that is decoding, and prompt chunks up to the budget."""
        for sequence in self.running[:]:
            while sequence.admission and len(sequence.pages) * self.page_size < len(sequence.tokens):
                if self.pool.available:
                    sequence.pages.append(self.pool.allocate())
                else:
                    self._preempt(max(self.running, key=_preemption_order))
        self._admit()
        active = [sequence for sequence in self.running if not sequence.group.paused]
        ready = [sequence for sequence in active if sequence.uncomputed > 0]
        # After a failed step its sequences go one at a time, so that the one at fault fails alone.
        ready = next(([sequence] for sequence in ready if sequence.failures), ready)
        share = -(-sum(sequence.uncomputed <= 1 for sequence in active) // self.depth)
        counts = dict.fromkeys([sequence for sequence in ready if sequence.uncomputed == 1][:share], 1)
        counts |= self._chunks([sequence for sequence in ready if sequence.uncomputed > 1], budget)
        plan = [
            ScheduledSpan(sequence, sequence.admission, sequence.computed, count) for sequence, count in counts.items()
        ]
        for scheduled in plan:
            scheduled.sequence.computed += scheduled.count
        return plan

    def reserve_drafts(self, sequence: Sequence, drafts: int) -> int:
        """Pages for as many drafts as fit without preempting anyone."""
        while len(sequence.pages) * self.page_size < len(sequence.tokens) + drafts and self.pool.available:
            sequence.pages.append(self.pool.allocate())
        return min(drafts, len(sequence.pages) * self.page_size - len(sequence.tokens))

    def complete(self, scheduled: ScheduledSpan, tokens: list[int]) -> None:
        """Record the end of a current span. `tokens` are its accepted drafts and its new token, if it sampled."""
        sequence, settled = scheduled.sequence, scheduled.start + scheduled.count
        if tokens:
            sequence.extend(tokens)
            sequence.failures = 0
            settled = sequence.computed = len(sequence.tokens) - 1
        while sequence.published < settled // self.page_size:
            key = self._key(sequence, sequence.published)
            self.pool.publish(sequence.pages[sequence.published], key)
            self._unclaim(key, sequence)
            sequence.published += 1

    def restart(self, failed: list[ScheduledSpan]) -> list[Sequence]:
        """Start again from no cache after a failed step. Returns the sequences that have failed too often."""
        suspects = [scheduled.sequence for scheduled in failed if scheduled.is_current]
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.pool.forget()
        for sequence in suspects:
            sequence.failures += 1
        return [sequence for sequence in suspects if sequence.failures >= _MAX_ATTEMPTS]

    def check_no_leaks(self) -> None:
        """Raise unless the running sequences hold every page that is in use."""
        self.pool.check(page for sequence in self.running for page in sequence.pages)

    def _chunks(self, sequences: list[Sequence], budget: Budget) -> dict[Sequence, int]:
        """The shortest prompts may spend half of the budget, so a newcomer isn't stuck; the oldest have the rest."""
        counts: dict[Sequence, int] = {}
        cost, tokens = budget.cost, budget.tokens
        shortest = sorted(sequences, key=lambda sequence: (sequence.group.priority, sequence.uncomputed))
        oldest = sorted(sequences, key=lambda sequence: (sequence.group.priority, sequence.admission))
        for order, reserved in ((shortest, budget.cost / 2), (oldest, 0.0)):
            for sequence in order:
                if tokens <= 0 or (cost - reserved < 1 and counts):
                    break
                done = counts.get(sequence, 0)
                start = sequence.computed + done
                count = min(sequence.uncomputed - done, budget.affordable_tokens(start, cost - reserved), tokens)
                if budget.unchunked and count < sequence.uncomputed - done:
                    if counts:
                        break
                    count = sequence.uncomputed
                counts[sequence] = done + count
                cost, tokens = cost - budget.cost_of(start, count), tokens - count
        return counts

    def _admit(self) -> None:
        candidates = [group for group in self._groups if not group.paused]
        while candidates:
            group = min(candidates, key=lambda group: (group.priority, group.running, group.arrival))
            if len(self.running) >= self._parallel and not self._victim(group):
                return
            # Looking a little way past blocked choices keeps the batch full without scanning a long queue.
            for sequence in itertools.islice(group.waiting, 2 * self._parallel):
                if (hits := self._cache_hits(sequence)) is not None:
                    break
            else:
                candidates.remove(group)
                continue
            if not self._make_room(sequence, hits):
                return  # if shorter prompts overtook it, a long one would starve
            self._start(sequence, hits)
            if not group.waiting:
                candidates.remove(group)
                del self._groups[group]

    def _cache_hits(self, sequence: Sequence) -> list[int] | None:
        """The cached pages that it starts with, or None if it should wait for one that another is computing."""
        if self._is_being_computed(sequence.blocked_on, sequence):
            return None
        first_read = len(sequence.tokens) - 1 if sequence.next_unscored is None else sequence.next_unscored
        hits: list[int] = []
        for index in range(first_read // self.page_size if sequence.group.reuses_prefixes else 0):
            key = self._key(sequence, index)
            if (page := self.pool.find(key)) is None:
                sequence.blocked_on = key
                return None if self._is_being_computed(key, sequence) else hits
            hits.append(page)
        return hits

    def _is_being_computed(self, key: bytes | None, waiter: Sequence) -> bool:
        owner = self._claims.get(key) if key else None
        return owner is not None and not owner.group.paused and owner.group.priority <= waiter.group.priority

    def _make_room(self, sequence: Sequence, hits: list[int]) -> bool:
        while True:
            needed = -(-len(sequence.tokens) // self.page_size) - sum(map(self.pool.is_referenced, hits))
            # A spare page for each running sequence, or the newcomer would be preempted at once.
            if len(self.running) < self._parallel and needed + len(self.running) <= self.pool.available:
                return True
            if not (victim := self._victim(sequence.group)):
                return False
            self._preempt(victim)

    def _victim(self, newcomer: SequenceGroup) -> Sequence | None:
        """A running sequence that should give way: paused, less urgent, or of a request with more than its share."""
        victim = max(self.running, key=_preemption_order, default=None)
        if victim is None or victim.group.paused:
            return victim
        outranked = (victim.group.priority, victim.group.running) > (newcomer.priority, newcomer.running + 1)
        return victim if outranked else None

    def _start(self, sequence: Sequence, hits: list[int]) -> None:
        for page in hits:
            self.pool.share(page)
        total = -(-len(sequence.tokens) // self.page_size)
        sequence.pages = array("i", [*hits, *(self.pool.allocate() for _ in range(total - len(hits)))])
        sequence.published, sequence.computed = len(hits), len(hits) * self.page_size
        sequence.admission = next(self._numbers)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        for index in range(len(hits), len(sequence.tokens) // self.page_size):
            self._claims[self._key(sequence, index)] = sequence
        sequence.group.waiting.remove(sequence)
        sequence.group.running += 1
        self.waiting -= 1
        self.running.append(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.finish(sequence)
        sequence.group.waiting.appendleft(sequence)
        self._groups[sequence.group] = None
        self.waiting += 1
        self.preemptions += 1

    def _key(self, sequence: Sequence, index: int) -> bytes:
        keys, size = sequence.keys, self.page_size
        while len(keys) <= index:
            start = len(keys) * size
            pictures = b"".join(digest for at, digest in sequence.pictures.items() if start <= at < start + size)
            keys.append(page_key((keys[-1] if keys else b"") + pictures, sequence.tokens[start : start + size]))
        return keys[index]

    def _unclaim(self, key: bytes, sequence: Sequence) -> None:
        if self._claims.get(key) is sequence:
            del self._claims[key]


def _preemption_order(sequence: Sequence) -> tuple[bool, int, int, int]:
    return sequence.group.paused, sequence.group.priority, sequence.group.running, sequence.admission
