"""Drafts from a head that reads its target's hidden states."""

from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from shoal.backends.contract import SampleReadout, SamplingParams, Span, SpanResult
from shoal.backends.local import LocalExecutor
from shoal.checkpoints.blocks import Floats
from shoal.engine.scheduling.draft_model import KEPT, SLOTS, ModelDrafter, Proposal
from shoal.engine.scheduling.sequence import Sequence
from shoal.models.parts import Norm


class _HiddenStates:
    """A ring with the target's last rows for one sequence: those of the positions from `first` up to `end`."""

    def __init__(self, width: int) -> None:
        self._rows = np.zeros((KEPT, width), np.float32)
        self.first = self.end = 0

    def write(self, start: int, rows: Floats) -> None:
        first, self.end = self.first if self.first <= start <= self.end else start, start + len(rows)
        self.first = max(first, self.end - KEPT)
        self._rows[np.arange(start, self.end) % KEPT] = rows

    def read(self, start: int, count: int) -> Floats:
        return self._rows[np.arange(start, start + count) % KEPT]


class _HostNorm:
    """Applies a final norm on the host. A stage returns rows before that norm, and the head expects them after it."""

    def __init__(self, norm: Norm) -> None:
        self._weight, self._epsilon = norm.weight.dense().ravel(), norm.epsilon

    def __call__(self, rows: Floats) -> Floats:
        with np.errstate(all="ignore"):  # the sampler reports a damaged model
            scale = (np.square(rows).mean(axis=1, keepdims=True) + self._epsilon) ** -0.5
            return np.asarray(rows * scale * self._weight, np.float32)


class MtpDrafter(ModelDrafter):
    """The head reads each token together with the target's hidden state at the position before it.

    For each further draft, the head's own output stands in for that state.
    """

    _keeps_guesses = False  # an accepted draft is read again, with the target's own state

    def __init__(self, head: LocalExecutor, vocabulary: int, target_norm: Norm, head_norm: Norm) -> None:
        super().__init__(head, vocabulary)
        self._head, self._target_norm, self._head_norm = head, _HostNorm(target_norm), _HostNorm(head_norm)
        self._states: dict[Sequence, _HiddenStates] = {}  # the least recently written first
        self._outputs: dict[int, Floats] = {}  # the head's latest row, by slot

    def annotate(self, sequence: Sequence, span: Span, running: int) -> Span:
        """Asks for the hidden states of a sequence's last tokens, unless the batch is too large for drafts."""
        count = min(len(span.tokens), span.start + len(span.tokens) - (len(sequence.tokens) - KEPT), KEPT)
        return _with_hidden_rows(span, count) if count > 0 and running <= SLOTS and sequence.sampling else span

    def read_hidden(self, sequence: Sequence, span: Span, result: SpanResult) -> None:
        samples = span.readout.samples if isinstance(span.readout, SampleReadout) else 0
        rejected = samples - len(result.tokens) if result.tokens else 0
        if (rows := result.hidden) is not None and len(rows) > rejected:
            start = span.start + len(span.tokens) - len(rows)
            self._states_of(sequence, rows.shape[1]).write(start, rows[: len(rows) - rejected])

    def _states_of(self, sequence: Sequence, width: int) -> _HiddenStates:
        states = self._states.pop(sequence) if sequence in self._states else _HiddenStates(width)
        self._states[sequence] = states
        if len(self._states) > SLOTS:  # one that has stopped running goes before one that has not
            del self._states[min(self._states, key=lambda each: each.admission > 0)]
        return states

    def _first_readable(self, sequence: Sequence) -> int:
        states, length = self._states.get(sequence), len(sequence.tokens)
        return states.first + 1 if states and states.end == length - 1 else length

    def _run(self, proposals: Items[Proposal], spans: Items[Span]) -> Future[list[SpanResult]]:
        hidden = [
            self._head_norm(self._outputs[each.slot.number])
            if each.tokens
            else self._target_norm(
                self._states[each.sequence].read(each.slot.offset + span.start - 1, len(span.tokens))
            )
            for each, span in zip(proposals, spans, strict=True)
        ]
        step = self._head.submit([_with_hidden_rows(span, 1) for span in spans], np.concatenate(hidden))
        results = zip(proposals, () if step.exception() else step.result(), strict=False)
        self._outputs = {each.slot.number: result.hidden for each, result in results if result.hidden is not None}
        return step


def _with_hidden_rows(span: Span, count: int) -> Span:
    readout = span.readout or SampleReadout(SamplingParams(), samples=0)
    assert isinstance(readout, SampleReadout)
    return replace(span, readout=replace(readout, hidden_rows=count))
