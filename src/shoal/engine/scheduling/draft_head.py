"""Drafts from a head that reads its target's hidden states."""

from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from shoal.backends.contract import SampleReadout, SamplingParams, Span, SpanResult
from shoal.backends.draft_head import HeadExecutor
from shoal.checkpoints.blocks import Floats
from shoal.engine.scheduling.draft_model import KEPT, SLOTS, ModelDrafter, Proposal
from shoal.engine.scheduling.sequence import Sequence
from shoal.models.spec import DraftHead


def kept_rows(head: DraftHead) -> int:
    """How many of the target's latest rows a head needs for each sequence."""
    return 1 if head.reads_target_kv else KEPT


class _HiddenStates:
    """A ring with the target's last rows for one sequence: those of the positions from `first` up to `end`."""

    def __init__(self, count: int, width: int) -> None:
        self._rows = np.zeros((count, width), np.float32)
        self.first = self.end = 0

    def write(self, start: int, rows: Floats) -> None:
        first, self.end = self.first if self.first <= start <= self.end else start, start + len(rows)
        self.first, rows = max(first, self.end - len(self._rows)), rows[-len(self._rows) :]
        self._rows[np.arange(self.end - len(rows), self.end) % len(self._rows)] = rows

    def read(self, start: int, count: int) -> Floats:
        return self._rows[np.arange(start, start + count) % len(self._rows)]


class HeadDrafter(ModelDrafter):
    """The head reads each token together with the target's hidden state at the position before it.

    For each further draft, the head's own output stands in for that state.
    """

    _keeps_guesses = False  # an accepted draft is read again, with the target's own state

    def __init__(self, head: HeadExecutor, vocabulary: int) -> None:
        super().__init__(head, vocabulary)
        self.name, self._head, self._kept = head.part.name, head, kept_rows(head.part)
        self._states: dict[Sequence, _HiddenStates] = {}  # the least recently written first
        self._outputs: dict[int, Floats] = {}  # the head's latest row, by slot

    def annotate(self, sequence: Sequence, span: Span, running: int) -> Span:
        """Asks for the hidden states of a sequence's last tokens, unless the batch is too large for drafts."""
        count = min(len(span.tokens), span.start + len(span.tokens) - (len(sequence.tokens) - self._kept))
        return _with_hidden_rows(span, count) if count > 0 and running <= SLOTS and sequence.sampling else span

    def read_hidden(self, sequence: Sequence, span: Span, result: SpanResult) -> None:
        samples = span.readout.samples if isinstance(span.readout, SampleReadout) else 0
        rejected = samples - len(result.tokens) if result.tokens else 0
        if (rows := result.hidden) is not None and len(rows) > rejected:
            start = span.start + len(span.tokens) - len(rows)
            if taps := len(self._head.part.target_taps):
                rows = rows[:, rows.shape[1] // (1 + taps) :]
            self._states_of(sequence, rows.shape[1]).write(start, rows[: len(rows) - rejected])

    def _states_of(self, sequence: Sequence, width: int) -> _HiddenStates:
        states = self._states.pop(sequence) if sequence in self._states else _HiddenStates(self._kept, width)
        self._states[sequence] = states
        if len(self._states) > SLOTS:  # one that has stopped running goes before one that has not
            del self._states[min(self._states, key=lambda each: each.admission > 0)]
        return states

    def _first_readable(self, sequence: Sequence) -> int:
        states, length = self._states.get(sequence), len(sequence.tokens)
        return states.first + 1 if states and states.end == length - 1 else length

    def _run(self, proposals: Items[Proposal], spans: Items[Span]) -> Future[list[SpanResult]]:
        pairs = list(zip(proposals, spans, strict=True))
        rows = [
            self._outputs[each.slot.number]
            if each.tokens
            else self._states[each.sequence].read(each.slot.offset + span.start - 1, len(span.tokens))
            for each, span in pairs
        ]
        if self._head.part.reads_target_kv:
            spans = [_over_target_pages(each.sequence, span) for each, span in pairs]
        are_own = [bool(each.tokens) for each in proposals]
        step = self._head.draft([_with_hidden_rows(span, 1) for span in spans], rows, are_own)
        results = zip(proposals, () if step.exception() else step.result(), strict=False)
        self._outputs = {each.slot.number: result.hidden for each, result in results if result.hidden is not None}
        return step


def _over_target_pages(sequence: Sequence, span: Span) -> Span:
    """A span of one token, moved to where a head that has no KV of its own reads all of a step's drafts.

    It attends from the last position that the target has computed, and RoPE turns it as the one after.
    """
    assert isinstance(span.readout, SampleReadout)
    position = len(sequence.tokens) - 1
    readout = replace(span.readout, position_offset=span.readout.position_offset + span.start - (position - 1))
    return Span(position - 1, span.tokens, sequence.pages, readout, coordinates=np.full((1, 3), position, np.int32))


def _with_hidden_rows(span: Span, count: int) -> Span:
    readout = span.readout or SampleReadout(SamplingParams(), samples=0)
    assert isinstance(readout, SampleReadout)
    return replace(span, readout=replace(readout, hidden_rows=count))
