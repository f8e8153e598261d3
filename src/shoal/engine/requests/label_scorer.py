"""Scores several replies to one prompt, which is computed once."""

from array import array
from collections.abc import Sequence as Items

from shoal.backends.contract import Readout, Span, SpanResult
from shoal.engine.requests.choice import Choice, OutputRules
from shoal.engine.requests.results import Chunk, Usage
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence
from shoal.models import maths
from shoal.text.chat.labels import Label


class LabelScorer(Choice):
    """Its sequence is the prompt and one label. The next label takes that one's place, in the same pages.

    The prompt's last row scores every label's first token, and a label's own rows score its other tokens and its end.
    """

    def __init__(self, index: int, sequence: Sequence, rules: OutputRules, labels: Items[Label]) -> None:
        super().__init__(index, sequence, rules, seed=0, number=0, limit=0)
        self._labels, self._current = labels, 0
        self._logprobs: list[float] = []  # of each label, as far as it is scored
        self._next_row = self.prompt_length - 1  # the first position whose logits are still needed
        sequence.label_start, sequence.tokens = self.prompt_length, sequence.tokens + array("i", labels[0].tokens)

    def fit_within(self, tokens: int) -> bool:
        return self.prompt_length + max(len(label.tokens) for label in self._labels) <= tokens

    def span(self, scheduled: ScheduledSpan, drafts: list[int]) -> Span:
        sequence, start, end = self.sequence, scheduled.start, scheduled.start + scheduled.count
        candidates = [self._candidates(row) for row in range(max(start, self._next_row), end)]
        readout = Readout(self._rules.params, samples=0, candidates=candidates) if candidates else None
        tokens, pages = sequence.tokens[start:end], [table[:] for table in sequence.pages]
        span = Span(start, tokens, pages, readout, state=scheduled.state, adapter=sequence.group.adapter)
        return self.pictures.applied_to(span) if self.pictures else span

    def advance(self, scheduled: ScheduledSpan, result: SpanResult, now: float) -> Chunk | None:
        """The only chunk comes after the last label."""
        sequence = self.sequence
        for logprobs in result.candidate_logprobs:
            if self._next_row < self.prompt_length:
                self._logprobs = list(logprobs)
            else:
                self._logprobs[self._current] += maths.log_sum_exp(logprobs)
            self._next_row += 1
        if self._next_row < len(sequence.tokens):
            return None
        self._current += 1
        if self._current < len(self._labels):
            sequence.tokens[self.prompt_length :] = array("i", self._labels[self._current].tokens)
            sequence.computed = self._next_row = self.prompt_length
            sequence.failures = 0
            return None
        usage = Usage(self.prompt_length, sequence.cached or 0, 0, now - self.began, 0.0)
        return Chunk(self.index, "", (), usage, "stop", _label_logprobs=self._logprobs)

    def _candidates(self, row: int) -> Items[int]:
        if row < self.prompt_length:
            return [label.tokens[0] for label in self._labels]
        return self.sequence.tokens[row + 1 : row + 2] or self._labels[self._current].ends
