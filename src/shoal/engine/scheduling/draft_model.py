"""Drafts from a small model with the same vocabulary.

A draft model samples with the request's own seed at the same position, so where its probabilities are near the target's
it draws the same token. It reads only a sequence's last tokens, which bounds its memory and the cost of catching up.
It scores only a shortlist of tokens, since its output matrix is a large part of what it reads.
How far it drafts follows from the acceptance rates and step times that have been measured.
"""

import math
import time
from array import array
from collections.abc import Iterable, Mapping
from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shoal.backends.contract import SHORTLIST_RUN, SampleReadout, Span, SpanResult, StateUse
from shoal.backends.local import LocalExecutor
from shoal.engine.scheduling.drafts import MAX_STEP_DRAFTS, Draft, DraftingPace, DraftPrice, TextDrafter, least_chance
from shoal.engine.scheduling.sequence import Sequence

_BUCKETS = 10
_SHARE_WEIGHT, _RATE_WEIGHT = 0.02, 0.03  # of one token in the moving averages
SLOTS = 8  # sequences that a draft model serves at once; a larger batch has little time to spare
CONTEXT = 1024
STEP_TOKENS = 256
KEPT = 384  # tokens that a draft model reads of a long prompt, and again each time that its context is full
_MOST_DRAFTS = 6
_ENOUGH_FROM_TEXT = 2  # tokens expected of a text's draft, from which the model isn't run
_COMMON_TOKENS = range(8192, 32768)  # the bounds on a quarter of the vocabulary
_MOST_RARE = 0.35  # English and code have under a fifth
_SAVED_SHARE = 0.3  # of an answer's time, when drafts do well
_TRIAL_STEPS = 64  # after so many steps without drafts, one sequence is tried, to measure whether drafting pays


class Acceptance:
    """The chance that the target draws a drafted token, by the probability that the drafter gave it."""

    def __init__(self) -> None:
        self._rates = [0.3 + 0.07 * bucket for bucket in range(_BUCKETS)]
        self._counts = [4] * _BUCKETS  # the first guess weighs as much as so many tokens
        self._shares = [1 / _BUCKETS] * _BUCKETS

    def chance(self, probability: float) -> float:
        return self._rates[_bucket(probability)]

    def expected_gain(self, worth: float, cost: float) -> float:
        """Seconds that the next drafted token should save. It saves `worth` if accepted, and `cost` is to verify it."""
        return sum(share * max(0, rate * worth - cost) for share, rate in zip(self._shares, self._rates, strict=True))

    def observe(self, probability: float, *, accepted: bool) -> None:
        bucket = _bucket(probability)
        self._counts[bucket] += 1
        self._rates[bucket] += max(_RATE_WEIGHT, 1 / self._counts[bucket]) * (accepted - self._rates[bucket])
        self._shares = [share + _SHARE_WEIGHT * ((index == bucket) - share) for index, share in enumerate(self._shares)]


class Shortlist:
    """The tokens that a drafter scores for one sequence: the commonest, and the neighbours of those in its text.

    A tokenizer gives its lowest ids to its commonest tokens. Text that has many others, as in another script, gets all.
    """

    def __init__(self, vocabulary: int) -> None:
        self._runs = np.zeros(-(-vocabulary // SHORTLIST_RUN), np.bool_)
        self._common = min(max(vocabulary // 4, _COMMON_TOKENS.start), _COMMON_TOKENS.stop)
        self._runs[: self._common // SHORTLIST_RUN] = True
        self._rare_share = 0.0  # of its recent tokens

    @property
    def runs(self) -> NDArray[np.bool_]:
        return self._runs if self._rare_share < _MOST_RARE else np.ones_like(self._runs)

    def add(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            self._runs[token // SHORTLIST_RUN] = True
            self._rare_share += _RATE_WEIGHT * ((token >= self._common) - self._rare_share)


def _better(first: Draft, second: Draft) -> Draft:
    """The draft that should yield more. Both sources learn from what is generated."""

    def observe(generated: list[int]) -> None:
        first.observe(generated)
        second.observe(generated)

    return replace(second if second.expected > first.expected else first, observe=observe)


def _bucket(probability: float) -> int:
    return min(int(probability * _BUCKETS), _BUCKETS - 1)


@dataclass(eq=False)
class _Slot:
    """The draft model's cache for one sequence."""

    number: int
    shortlist: Shortlist
    owner: Sequence | None = None
    offset: int = 0  # the owner's position that is position 0 here
    computed: int = 0  # the owner's tokens before this position are in the cache
    guesses: list[int] = field(default_factory=list)  # drafts after those, whose KV is in the cache too
    readout: SampleReadout | None = None  # the owner's, adapted to the draft model


@dataclass(eq=False)
class Proposal:
    slot: _Slot
    sequence: Sequence
    tokens: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # that the draft model gave each token
    chances: list[float] = field(default_factory=list)  # that each token is accepted, with all before it

    @property
    def chance(self) -> float:
        return self.chances[-1] if self.chances else 1.0


class ModelDrafter(TextDrafter):
    """For each sequence, it proposes the model's draft or the text's, whichever should yield more."""

    _keeps_guesses = True  # the KV of a draft is that of the same token once it is accepted

    def __init__(self, executor: LocalExecutor, vocabulary: int) -> None:
        """Both models know the first `vocabulary` ids."""
        super().__init__()
        self._executor, self._vocabulary = executor, vocabulary
        self._slots = [_Slot(n, Shortlist(vocabulary)) for n in range(SLOTS)]  # the least recently used first
        executor.stage.shortlist(self._slots[0].shortlist.runs[None])  # so that no request waits for its kernel
        self._is_recurrent = executor.layout.state_slots > 0
        self._greedy, self._sampled = Acceptance(), Acceptance()
        self._step_seconds = [0.0] * (SLOTS + 1)  # of the draft model, by batch size
        self._token_seconds = 0.0  # that it takes to read a token of a prompt
        self._idle_steps, self._pace = 0, DraftingPace()

    def propose(self, sequences: Items[Sequence], price: DraftPrice) -> Mapping[Sequence, Draft]:
        drafts = dict(super().propose(sequences, price))
        if price.running > SLOTS:
            return drafts
        wanted = [each for each in sequences if each not in drafts or drafts[each].expected < _ENOUGH_FROM_TEXT]
        worth = self._pace.worth(len(sequences), price)
        wanted = [each for each in wanted if self._is_worth_reading(each, worth)]
        self._idle_steps += 1
        if not wanted:
            return drafts
        if not self._pays(dict.fromkeys(wanted, worth), 0, price):
            if self._idle_steps <= _TRIAL_STEPS:
                self._pace.observe([], len(sequences), price)
                return drafts
            self._step_seconds[len(wanted)] *= 0.8  # it may have been measured during a stall
            wanted = wanted[:1]
        self._idle_steps = 0
        proposals = active = [Proposal(self._slot_for(each, sequences), each) for each in wanted]
        least, seconds = 2.0, 0.0
        for _ in range(min(_MOST_DRAFTS, MAX_STEP_DRAFTS // len(sequences))):
            seconds, active = seconds + self._step_seconds[len(active)], self._extend(active)
            chances = [chance for each in proposals for chance in each.chances]
            least = least_chance(chances, worth, price)
            active = [each for each in active if each.chance >= least]
            verified = [chance for chance in chances if chance >= least]
            worths = {each.sequence: each.chance * worth for each in active}
            if not active or not self._pays(worths, len(verified), price):
                break
        self._pace.observe(verified, len(sequences), price, seconds)
        for each in proposals:
            chances = [chance for chance in each.chances if chance >= least]
            own = Draft(each.tokens[: len(chances)], partial(self._observe, each), sum(chances))
            drafts[each.sequence] = _better(own, drafts[each.sequence]) if each.sequence in drafts else own
        return drafts

    def _is_worth_reading(self, sequence: Sequence, worth: float) -> bool:
        """Whether drafts could save more in the rest of an answer than it takes to catch up with its text."""
        length = len(sequence.tokens)
        read = max([self._first_readable(sequence), *(slot.computed for slot in self._slots if slot.owner is sequence)])
        unread, left = min(length - read, KEPT), sequence.most_generated - sequence.generated - 1
        return unread > 0 and (unread - _MOST_DRAFTS) * self._token_seconds < left * worth * _SAVED_SHARE and left > 0

    def _pays(self, worths: Mapping[Sequence, float], drafts: int, price: DraftPrice) -> bool:
        """Whether one more token for each of these sequences should save more than the step that drafts it."""
        cost = (price.verifying_seconds(drafts + len(worths)) - price.verifying_seconds(drafts)) / len(worths)
        gain = sum(self._acceptance(each).expected_gain(worth, max(cost, 0)) for each, worth in worths.items())
        return gain > self._step_seconds[len(worths)]

    def _acceptance(self, sequence: Sequence) -> Acceptance:
        return self._sampled if sequence.sampling and sequence.sampling.params.temperature else self._greedy

    def _first_readable(self, sequence: Sequence) -> int:
        """The earliest position of a sequence that the draft model can start from."""
        return 0

    def _run(self, proposals: Items[Proposal], spans: Items[Span]) -> Future[list[SpanResult]]:
        return self._executor.submit(spans)

    def _slot_for(self, sequence: Sequence, running: Items[Sequence]) -> _Slot:
        held = next((slot for slot in self._slots if slot.owner is sequence), None)
        slot = held or next(slot for slot in self._slots if slot.owner not in running)
        self._slots.remove(slot)
        self._slots.append(slot)
        length = len(sequence.tokens)
        first = max(self._first_readable(sequence), length - KEPT)
        if not held or length + _MOST_DRAFTS - slot.offset > CONTEXT or not first <= slot.computed < length:
            slot.owner, slot.offset, slot.guesses = sequence, first, []
            slot.computed, slot.readout = slot.offset, self._adapted(sequence, slot.offset)
            slot.shortlist = Shortlist(self._vocabulary)
        slot.shortlist.add(each for each in sequence.tokens[slot.computed :] if each < self._vocabulary)
        for guess, token in zip(slot.guesses, sequence.tokens[slot.computed : -1], strict=False):
            if guess != token:
                break
            slot.computed += 1
        slot.guesses = []
        return slot

    def _extend(self, proposals: list[Proposal]) -> list[Proposal]:
        """Run one step of the draft model, and return the proposals that grew by a token."""
        spans = [self._span(each, STEP_TOKENS // len(proposals)) for each in proposals]
        began, extended = time.perf_counter(), []
        if shortlists := [
            each.slot.shortlist.runs for each, span in zip(proposals, spans, strict=True) if span.readout
        ]:
            self._executor.stage.shortlist(np.stack(shortlists))
        step = self._run(proposals, spans)
        if step.exception():  # drafts are never needed, so no request fails with them
            for each in proposals:
                each.slot.owner = None
            return []
        seconds, old = time.perf_counter() - began, self._step_seconds[len(spans)]
        if all(len(span.tokens) <= _MOST_DRAFTS for span in spans):
            self._step_seconds[len(spans)] += 0.2 * (min(seconds, 4 * old or seconds) - old)
        else:  # the least, so that a stall can't stop it from ever reading again
            self._token_seconds = min(self._token_seconds or math.inf, seconds / sum(len(s.tokens) for s in spans))
        for each, span, result in zip(proposals, spans, step.result(), strict=True):
            if span.readout and result.tokens and result.tokens[0] < self._vocabulary:
                each.tokens.append(result.tokens[0])
                each.probabilities.append(math.exp(result.logprobs[0].logprob))
                each.chances.append(each.chance * self._acceptance(each.sequence).chance(each.probabilities[-1]))
                extended.append(each)
        return extended

    def _span(self, proposal: Proposal, most: int) -> Span:
        """A span of the sequence's new tokens, or else of its latest draft. Drafts advance a copy of any state."""
        slot, known = proposal.slot, proposal.sequence.tokens
        settled, copy = 2 * slot.number, 2 * slot.number + 1
        if proposal.tokens:
            start, tokens = len(known) + len(proposal.tokens) - 1, proposal.tokens[-1:]
            source, target = copy if len(proposal.tokens) > 1 else settled, copy
            slot.guesses += tokens if self._keeps_guesses and not self._is_recurrent else []
        else:
            start, tokens = slot.computed, known[slot.computed : slot.computed + most].tolist()
            source, target = settled, settled
            slot.computed += len(tokens)
        start -= slot.offset
        state = StateUse(source if start else None, [(len(tokens), target)]) if self._is_recurrent else None
        pages = CONTEXT // self._executor.layout.page_size
        return Span(
            start,
            [token if token < self._vocabulary else 0 for token in tokens],
            [range(slot.number * pages, (slot.number + 1) * pages)],
            self._readout(proposal) if slot.computed == len(known) else None,
            state=state,
        )

    def _adapted(self, sequence: Sequence, offset: int) -> SampleReadout | None:
        if not sequence.sampling:
            return None
        params = sequence.sampling.params
        bias = {token: value for token, value in params.bias.items() if token < self._vocabulary}
        return replace(
            sequence.sampling,
            params=replace(params, bias=bias, logprobs=0, ranked_targets=None),
            prompt_length=len(sequence.tokens) - sequence.generated,
            position_offset=offset,
        )

    def _readout(self, proposal: Proposal) -> SampleReadout | None:
        readout = proposal.slot.readout
        if not (readout and readout.params.needs_history):
            return readout
        tokens = *proposal.sequence.tokens, *proposal.tokens
        return replace(readout, history=array("i", (each % self._vocabulary for each in tokens)))

    def _observe(self, proposal: Proposal, generated: list[int]) -> None:
        for drafted, probability, token in zip(proposal.tokens, proposal.probabilities, generated, strict=False):
            self._acceptance(proposal.sequence).observe(probability, accepted=drafted == token)
            if drafted != token:
                break
