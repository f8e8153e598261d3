"""Drafts from a small model with the same vocabulary.

It samples with the request's own seed at the same position, so where its probabilities are near the target's it draws
the same token. It reads only a sequence's last tokens, which bounds its memory and the cost of catching up.
"""

import math
import time
from array import array
from collections.abc import Mapping
from collections.abc import Sequence as Items
from dataclasses import dataclass, field, replace
from functools import partial

from shoal.backends.contract import Executor, Readout, Span, StateUse
from shoal.engine.scheduling.drafts import MAX_STEP_DRAFTS, Draft, DraftPrice, NgramDrafter
from shoal.engine.scheduling.sequence import Sequence

SLOTS = 8  # sequences that it drafts for at once; a larger batch has little time to spare
CONTEXT = 1024
STEP_TOKENS = 256

_KEPT = 384  # the tokens that it reads of a long prompt, and again each time that its context is full
_MOST_DRAFTS = 6
_OVERLAP = 0.55  # a step's first few drafts cost this share of the usual, since it waits on memory anyway
_BUCKETS = 10


@dataclass(eq=False)
class _Slot:
    """The draft model's cache for one sequence."""

    number: int
    owner: Sequence | None = None
    offset: int = 0  # the owner's position that is position 0 here
    computed: int = 0  # the owner's tokens before this position are in the cache
    guesses: list[int] = field(default_factory=list)  # drafts after those, whose KV is in the cache too


@dataclass(eq=False)
class _Proposal:
    slot: _Slot
    sequence: Sequence
    tokens: list[int] = field(default_factory=list)
    buckets: list[int] = field(default_factory=list)  # of the draft model's confidence in each token
    likely: int = 0  # how many of the tokens are worth verifying
    chance: float = 1.0  # that all the tokens are accepted


class ModelDrafter:
    def __init__(self, executor: Executor, vocabulary: int) -> None:
        """`executor` keeps every page, and runs a step before `submit` returns. Both models have `vocabulary` ids."""
        self._executor, self._vocabulary = executor, vocabulary
        self._ngrams = NgramDrafter()
        self._slots = [_Slot(number) for number in range(SLOTS)]  # the least recently used first
        self._is_recurrent = executor.layout.state_slots > 0
        # For greedy requests and then for the others, by the draft model's probability of its token.
        self._acceptance_rates = [0.3 + 0.065 * bucket for bucket in range(_BUCKETS)] * 2
        self._mean_acceptance = 0.7
        self._step_seconds = 0.0
        self._idle_steps = 0

    def propose(self, sequences: Items[Sequence], price: DraftPrice) -> Mapping[Sequence, Draft]:
        drafts = dict(self._ngrams.propose(sequences, price))
        # A draft must also pay for the step that makes it, and a long copy is better left to the n-grams.
        verifying = _OVERLAP * price.threshold
        threshold = verifying + self._step_seconds / price.step_seconds
        wanted = [each for each in sequences if each not in drafts or len(drafts[each].tokens) < 3]
        self._idle_steps += 1
        is_trial = self._idle_steps > 64  # the rates and the times are learnt only by drafting
        if not wanted or len(sequences) > SLOTS or (self._mean_acceptance < threshold and not is_trial):
            return drafts
        self._idle_steps = 0
        proposals = active = [_Proposal(self._slot_for(each, sequences), each) for each in wanted]
        for _ in range(min(_MOST_DRAFTS, MAX_STEP_DRAFTS // len(sequences))):
            active = self._extend(active, verifying)
            if not (active := [each for each in active if each.chance * self._mean_acceptance >= threshold]):
                break
        own = {each.sequence: Draft(each.tokens[: each.likely], partial(self._observe, each)) for each in proposals}
        return drafts | {sequence: draft for sequence, draft in own.items() if draft.tokens or sequence not in drafts}

    def _slot_for(self, sequence: Sequence, running: Items[Sequence]) -> _Slot:
        held = next((slot for slot in self._slots if slot.owner is sequence), None)
        slot = held or next(slot for slot in self._slots if slot.owner not in running)
        self._slots.remove(slot)
        self._slots.append(slot)
        length = len(sequence.tokens)
        if not held or length + _MOST_DRAFTS - slot.offset > CONTEXT or not 0 < length - slot.computed <= _KEPT:
            slot.owner, slot.offset, slot.guesses = sequence, max(0, length - _KEPT), []
            slot.computed = slot.offset
        for guess, token in zip(slot.guesses, sequence.tokens[slot.computed : -1], strict=False):
            if guess != token:
                break
            slot.computed += 1
        slot.guesses = []
        return slot

    def _extend(self, proposals: list[_Proposal], threshold: float) -> list[_Proposal]:
        """One step of the draft model. Gives the proposals that it has made one token longer."""
        spans = [self._span(each, STEP_TOKENS // len(proposals)) for each in proposals]
        began, extended = time.perf_counter(), []
        step = self._executor.submit(spans)
        if step.exception():  # drafts are never needed, so no request fails with them
            for each in proposals:
                each.slot.owner = None
            return []
        if all(len(span.tokens) <= 2 for span in spans):
            seconds = time.perf_counter() - began
            self._step_seconds += 0.2 * (min(seconds, 4 * self._step_seconds or seconds) - self._step_seconds)
        for each, span, result in zip(proposals, spans, step.result(), strict=True):
            if span.readout and result.tokens and result.tokens[0] < self._vocabulary:
                bucket = min(int(math.exp(result.logprobs[0].logprob) * _BUCKETS), _BUCKETS - 1)
                each.buckets.append(bucket + _BUCKETS * (span.readout.params.temperature > 0))
                each.tokens.append(result.tokens[0])
                each.chance *= self._acceptance_rates[each.buckets[-1]]
                each.likely += each.chance >= threshold
                extended.append(each)
        return extended

    def _span(self, proposal: _Proposal, most: int) -> Span:
        """The sequence's new tokens, or after those the latest draft. A recurrent state takes drafts in a copy."""
        slot, known = proposal.slot, proposal.sequence.tokens
        settled, copy = 2 * slot.number, 2 * slot.number + 1
        if proposal.tokens:
            start, tokens = len(known) + len(proposal.tokens) - 1, proposal.tokens[-1:]
            source, target = copy if len(proposal.tokens) > 1 else settled, copy
            slot.guesses += [] if self._is_recurrent else tokens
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

    def _readout(self, proposal: _Proposal) -> Readout | None:
        sequence = proposal.sequence
        if not sequence.sampling:
            return None
        params, history = sequence.sampling.params, array("i")
        if params.needs_history:
            history = array("i", (each % self._vocabulary for each in (*sequence.tokens, *proposal.tokens)))
        bias = {token: value for token, value in params.bias.items() if token < self._vocabulary}
        return replace(
            sequence.sampling,
            params=replace(params, bias=bias, logprobs=0),
            history=history,
            prompt_length=len(sequence.tokens) - sequence.generated,
            position_offset=proposal.slot.offset,
        )

    def _observe(self, proposal: _Proposal, generated: list[int]) -> None:
        for drafted, bucket, token in zip(proposal.tokens, proposal.buckets, generated, strict=False):
            self._acceptance_rates[bucket] += 0.04 * ((drafted == token) - self._acceptance_rates[bucket])
            self._mean_acceptance += 0.02 * ((drafted == token) - self._mean_acceptance)
            if drafted != token:
                break
