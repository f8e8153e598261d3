"""Decides which tokens each step computes. Prefill and decode are one operation here, and there are no tensors."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from shoal.backends.contract import CacheLayout, DiskTier
from shoal.engine.scheduling.cache import CacheAllocator
from shoal.engine.scheduling.fairness import Shares
from shoal.engine.scheduling.offload import Offloader
from shoal.engine.scheduling.scores import ScoreCache
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence, SequenceGroup

_MAX_ATTEMPTS = 3


@dataclass(frozen=True, slots=True)
class Budget:
    """A step's allowance for prompt tokens. A token at position p costs 1 + p / attention_crossover."""

    cost: float
    tokens: int  # never more than this, but for the rest of a picture that must not be split
    attention_crossover: float = float("inf")  # the position where attention costs as much as the matmuls
    min_chunk: int = 1  # a chunk may be this long whatever it costs
    unchunked: bool = False  # an encoder's sequences are never cut, and none has more than `tokens`

    def cost_of(self, start: int, count: int) -> float:
        return count * (1 + (start + count / 2) / self.attention_crossover)

    def affordable_tokens(self, start: int, cost: float) -> int:
        return max(self.min_chunk, int(cost / (1 + (start + cost / 2) / self.attention_crossover)))


class Scheduler:
    """Each sequence must fit in the KV pool by itself."""

    def __init__(self, layout: CacheLayout, parallel: int, depth: int = 1, disk: DiskTier | None = None) -> None:
        self.cache = CacheAllocator(layout, depth)
        self.offloader = Offloader(self.cache, disk) if disk else None
        self.running: list[Sequence] = []  # in order of admission
        self.waiting = 0
        self.preemptions = 0
        # For the image encoder to take: waiting sequences that lack pictures, and where each would start.
        self.unencoded: dict[Sequence, int] = {}
        self.page_size, self._parallel, self.depth = layout.page_size, parallel, depth
        self._groups: dict[SequenceGroup, None] = {}  # those with waiting sequences
        self._claims: dict[bytes, Sequence] = {}  # keys of pages that running sequences have yet to compute
        self._numbers = itertools.count(1)
        self._shares, self._scores = Shares(), ScoreCache(layout.page_size)

    def add(self, group: SequenceGroup, sequences: Iterable[Sequence]) -> None:
        group.arrival = next(self._numbers)
        group.key_share = self._shares.find(group.priority, group.sender.key_name)
        group.user_share = self._shares.find(group.priority, group.sender.key_name, group.sender.user)
        group.waiting.extend(sequences)
        self.waiting += len(group.waiting)
        self._groups[group] = None

    def cancel(self, group: SequenceGroup) -> None:
        for sequence in [sequence for sequence in self.running if sequence.group is group]:
            self.finish(sequence)
        self.waiting -= len(group.waiting)
        group.waiting.clear()
        self._groups.pop(group, None)
        if self.offloader:
            self.offloader.cancel(group)

    def finish(self, sequence: Sequence) -> None:
        """Take a running sequence out. Its full pages stay cached."""
        self.running.remove(sequence)
        self._unclaim(sequence, sequence.keys[sequence.published :])
        if self.offloader:
            self.offloader.offer(sequence, is_leaving=True)
        self.cache.release(sequence)
        sequence.group.add_running(-1)
        sequence.admission = 0

    def plan(self, budget: Budget) -> list[ScheduledSpan]:
        """The next step: one token for each sequence that is decoding, and prompt chunks up to the budget."""
        for sequence in self.running[:]:
            while sequence.admission and not self.cache.grow(sequence, len(sequence.tokens)):
                self._preempt(max(self.running, key=_preemption_order))
        self._admit()
        active = [sequence for sequence in self.running if not sequence.group.paused]
        ready = [sequence for sequence in active if self._computable(sequence) > 0 and not sequence.awaits_mask]
        # After a failed step its sequences go one at a time, so that the one at fault fails alone.
        ready = next(([sequence] for sequence in ready if sequence.failures), ready)
        share = -(-sum(sequence.uncomputed <= 1 for sequence in active) // self.depth)
        counts = dict.fromkeys([sequence for sequence in ready if sequence.uncomputed == 1][:share], 1)
        counts |= self._chunks([sequence for sequence in ready if sequence.uncomputed > 1], budget)
        plan = []
        for sequence, count in counts.items():
            state = self.cache.use_state(sequence, sequence.computed, count)
            plan.append(ScheduledSpan(sequence, sequence.admission, sequence.computed, count, state))
            sequence.computed += count
            self._shares.charge(sequence.group.key_share, count)
            self._shares.charge(sequence.group.user_share, count)
        self._shares.decay(sum(counts.values()))
        return plan

    def reserve_drafts(self, sequence: Sequence, drafts: int) -> int:
        """Allocate pages for as many drafts as fit without preemption, and return that number."""
        self.cache.grow(sequence, len(sequence.tokens) + drafts)
        return min(drafts, self.cache.reach(sequence) - len(sequence.tokens))

    def complete(self, scheduled: ScheduledSpan, tokens: list[int]) -> None:
        """Record the end of a current span. `tokens` are its accepted drafts and its new token, if it sampled."""
        sequence, settled = scheduled.sequence, scheduled.start + scheduled.count
        if tokens:
            sequence.extend(tokens)
            sequence.failures = 0
            # A recurrent state is kept from before the drafts, so the next span takes the accepted ones again.
            settled = sequence.computed = settled if self.cache.is_recurrent else len(sequence.tokens) - 1
        if sequence.scores:
            self._scores.keep(sequence, scheduled.start)
            if sequence.next_unscored is None:
                sequence.scores = []
        published = sequence.published
        self.cache.settle(sequence, settled)
        self._unclaim(sequence, sequence.keys[published : sequence.published])
        if self.offloader and sequence.published > published:
            self.offloader.offer(sequence)

    def restart(self, failed: list[ScheduledSpan]) -> list[Sequence]:
        """Start again from no cache after a failed step. Returns the sequences that have failed too often."""
        suspects = [scheduled.sequence for scheduled in failed if scheduled.is_current]
        for sequence in self.running[::-1]:
            self._preempt(sequence)
        self.cache.forget()
        self._scores = ScoreCache(self.page_size)
        for sequence in suspects:
            sequence.failures += 1
        return [sequence for sequence in suspects if sequence.failures >= _MAX_ATTEMPTS]

    def check_no_leaks(self) -> None:
        """Raise unless the running sequences hold every page and state that is in use."""
        self.cache.check(self.running)

    def _computable(self, sequence: Sequence) -> int:
        """Tokens that a sequence can compute now. A sliding window has pages for only part of a long prompt."""
        end = min(len(sequence.tokens), self.cache.reach(sequence))
        if sequence.unsplit and (picture := sequence.unsplit_at(end)):
            end = picture.start
        return end - sequence.computed

    def _chunks(self, sequences: list[Sequence], budget: Budget) -> dict[Sequence, int]:
        """Divide the budget: up to half for the shortest prompts, so they aren't stuck, and the rest by age.

        Before either, the key that has had the fewest tokens lately goes first.
        """
        counts: dict[Sequence, int] = {}
        cost, tokens = budget.cost, budget.tokens
        shortest = sorted(
            sequences, key=lambda each: (*step_order(each), each.group.user_share.tokens, each.uncomputed)
        )
        oldest = sorted(sequences, key=lambda each: (*step_order(each), each.admission))
        for order, reserved in ((shortest, budget.cost / 2), (oldest, 0.0)):
            for sequence in order:
                if tokens <= 0 or (cost - reserved < 1 and counts):
                    break
                done = counts.get(sequence, 0)
                start = sequence.computed + done
                count = min(self._computable(sequence) - done, budget.affordable_tokens(start, cost - reserved), tokens)
                if budget.unchunked and count < sequence.uncomputed - done:
                    if counts:
                        break
                    count = sequence.uncomputed
                if picture := sequence.unsplit_at(start + count):
                    count = picture.stop - start
                counts[sequence] = done + count
                cost, tokens = cost - budget.cost_of(start, count), tokens - count
        return counts

    def _admit(self) -> None:
        candidates = [group for group in self._groups if not group.paused]
        while candidates and not (self.offloader and self.offloader.blocks_admission):
            group = min(candidates, key=_admission_order)
            if len(self.running) >= self._parallel and not self._victim(group):
                return
            # Looking a little way past blocked choices keeps the batch full without scanning a long queue.
            for sequence in itertools.islice(group.waiting, 2 * self._parallel):
                if (match := self._match(sequence)) is not None:
                    break
            else:
                candidates.remove(group)
                continue
            if not self._make_room(sequence, match[1]):
                return  # if shorter prompts overtook it, a long one would starve
            if self._begins_load(sequence, match[1]):
                continue
            self._start(sequence, *match)
            if not group.waiting:
                candidates.remove(group)
                del self._groups[group]

    def _match(self, sequence: Sequence) -> tuple[int, int] | None:
        """As `CacheAllocator.match`, or None if it waits for another to compute a prefix, the disk, or pictures."""
        is_loading = self.offloader and self.offloader.is_loading(sequence)
        if is_loading or self._is_being_computed(sequence.blocked_on, sequence):
            return None
        self._scores.give(sequence)
        limit = sequence.reusable_pages(self.page_size)
        matched, hit = self.cache.match(sequence, limit)
        while self._is_being_scored(limit, sequence):
            limit += 1
        shared = matched
        while shared < limit and self._is_being_computed(sequence.key(shared, self.page_size), sequence):
            shared += 1
        if shared > hit and self._is_being_computed(last := sequence.keys[shared - 1], sequence):
            owner = self._claims[last]
            if owner.computed < shared * self.page_size:
                owner.resume_points.add(shared)
            if shared in owner.resume_points or not self.cache.needs_resume_points:
                sequence.blocked_on = last
                return None
        if hit * self.page_size < sequence.unencoded_end:
            if not self._begins_load(sequence, hit):  # a hit on the disk may make encoding unnecessary
                self.unencoded[sequence] = hit * self.page_size
            return None
        return shared, hit

    def _begins_load(self, sequence: Sequence, hit: int) -> bool:
        return self.offloader is not None and self.offloader.begin_load(sequence, hit)

    def _is_being_computed(self, key: bytes | None, waiter: Sequence) -> bool:
        owner = self._claims.get(key) if key else None
        return owner is not None and not owner.group.paused and _urgency(owner.group) <= _urgency(waiter.group)

    def _is_being_scored(self, page: int, waiter: Sequence) -> bool:
        """Whether a running sequence is about to compute the scores that a waiting one needs from a page's rows."""
        key = self._scores.key(waiter, page)
        owner = self._claims.get(key[0]) if key else None
        return owner is not None and self._scores.key(owner, page) == key

    def _make_room(self, sequence: Sequence, hit: int) -> bool:
        while len(self.running) >= self._parallel or not self.cache.can_admit(sequence, hit, len(self.running)):
            if not (victim := self._victim(sequence.group)):
                return False
            self._preempt(victim)
        return True

    def _victim(self, newcomer: SequenceGroup) -> Sequence | None:
        """A running sequence that should give way: paused, less urgent, or of a key or request over its share."""
        victim = max(self.running, key=_preemption_order, default=None)
        if victim is None or victim.group.paused:
            return victim
        other = victim.group
        if other.key_share is newcomer.key_share:
            outranked = (other.sender.priority, other.running) > (newcomer.sender.priority, newcomer.running + 1)
        else:
            outranked = (other.priority, other.key_share.running) > (newcomer.priority, newcomer.key_share.running + 1)
        return victim if outranked else None

    def _start(self, sequence: Sequence, shared: int, hit: int) -> None:
        self.cache.admit(sequence, hit)
        if self.offloader:
            self.offloader.admitted(sequence, hit)
        sequence.resume_points.add(shared)  # it diverges from an earlier prompt here, and so may the next
        sequence.admission = next(self._numbers)
        if sequence.cached is None:
            sequence.cached = sequence.computed
        for index in range(hit, sequence.cacheable(len(sequence.tokens)) // self.page_size):
            self._claims[sequence.key(index, self.page_size)] = sequence
        sequence.group.waiting.remove(sequence)
        sequence.group.add_running(1)
        self.waiting -= 1
        self.running.append(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self.finish(sequence)
        sequence.group.waiting.appendleft(sequence)
        self._groups[sequence.group] = None
        self.waiting += 1
        self.preemptions += 1

    def _unclaim(self, sequence: Sequence, keys: Iterable[bytes]) -> None:
        for key in keys:
            if self._claims.get(key) is sequence:
                del self._claims[key]


def step_order(sequence: Sequence) -> tuple[int, float, int]:
    """Who gets work done first, where a step can't do everyone's."""
    return sequence.group.priority, sequence.group.key_share.tokens, sequence.group.sender.priority


def _urgency(group: SequenceGroup) -> tuple[int, int]:
    return group.priority, group.sender.priority


def _admission_order(group: SequenceGroup) -> tuple[float, ...]:
    """The key with the fewest slots goes first, and then its user with the fewest. Recent tokens break the ties."""
    key, user = group.key_share, group.user_share
    own = group.sender.priority, user.running, user.tokens, group.running, group.arrival
    return group.priority, key.running, key.tokens, *own


def _preemption_order(sequence: Sequence) -> tuple[int, ...]:
    group = sequence.group
    own = group.sender.priority, group.running, sequence.admission
    return group.paused, group.priority, group.key_share.running, *own
