"""The indices with which all of a step's spans go through a recurrent layer together."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from shoal.backends.common.eager.library import Array
from shoal.backends.common.eager.step_inputs import ToDevice
from shoal.backends.common.step_tables import StepTables
from shoal.backends.contract import StateUse

CHUNK = 64  # the most tokens that a scan takes at once

_SHORT_SPAN = 8  # a token and its drafts


@dataclass(frozen=True)
class StateSources:
    slots: Array  # [spans]
    is_stored: Array  # [spans, 1], false where the state is zeros


@dataclass(frozen=True)
class ScanRound:
    """The next chunk of each span that has one left."""

    rows: Array  # [spans, tokens], among the step's. A short chunk is padded with the row after the step's last.
    saves: tuple[Array, Array] | None  # the spans whose state is saved after it, and their slots


@dataclass(frozen=True)
class ScanBatch:
    """Spans of a similar length. Those with the most chunks come first, so each round has a prefix of them."""

    sources: StateSources
    rounds: list[ScanRound]


@dataclass(frozen=True)
class TapTables:
    """Indices among each span's earlier inputs, one span after another, followed by the step's rows."""

    sources: StateSources
    taps: Array  # [tokens, taps]
    saves: tuple[Array, Array] | None  # [saves, taps - 1], and their slots


def slots_used(step: StepTables) -> int:
    """The step uses no slot from this one on."""
    uses = [span.state for span in step.spans if span.state]
    return 1 + max(slot for use in uses for slot in (use.source or 0, *(slot for _, slot in use.saves)))


class StateTables:
    def __init__(self, step: StepTables, to_device: ToDevice) -> None:
        self._firsts, self._counts = step.firsts.tolist(), np.diff(step.firsts).tolist()
        self._uses: list[StateUse] = [span.state for span in step.spans if span.state]
        self._to_device = to_device

    def taps(self, count: int) -> TapTables:
        kept, taps, saves, slots = count - 1, [], [], []
        for span, use in enumerate(self._uses):
            own = len(self._uses) * kept + np.arange(self._firsts[span], self._firsts[span + 1])
            inputs = np.concatenate([span * kept + np.arange(kept), own])
            taps.append(inputs[np.add.outer(np.arange(len(own)), np.arange(count))])
            for slot, done in {slot: done for done, slot in use.saves}.items():  # a slot's last save stands
                saves.append(inputs[done : done + kept])
                slots.append(slot)
        saved = (self._to_device(np.array(saves)), self._to_device(np.array(slots))) if saves else None
        return TapTables(self._sources(list(range(len(self._uses)))), self._to_device(np.concatenate(taps)), saved)

    def batches(self) -> tuple[list[ScanBatch], Array]:
        """Also where each token is among the padded rows of all their rounds."""
        alike: dict[tuple[bool, bool], list[int]] = {}
        for span, count in enumerate(self._counts):
            alike.setdefault((count > 1, count > _SHORT_SPAN), []).append(span)
        padded_rows: list[int] = []
        batches = [self._batch(spans, padded_rows) for spans in alike.values()]
        return batches, self._to_device(np.argsort(padded_rows)[: self._firsts[-1]])

    def _batch(self, spans: list[int], padded_rows: list[int]) -> ScanBatch:
        chunks = {span: self._chunks(span) for span in spans}
        spans, rounds = sorted(spans, key=lambda span: -len(chunks[span])), []
        for index in range(len(chunks[spans[0]])):
            own = [(span, chunks[span][index]) for span in spans if index < len(chunks[span])]
            rows, saves = np.full((len(own), max(len(chunk) for _, chunk in own)), self._firsts[-1]), []
            for place, (span, chunk) in enumerate(own):
                rows[place, : len(chunk)] = self._firsts[span] + np.array(chunk)
                saves += [(place, slot) for done, slot in self._uses[span].saves if done == chunk.stop]
            padded_rows += rows.ravel().tolist()
            places, slots = np.array(saves).reshape(-1, 2).T
            saved = (self._to_device(places), self._to_device(slots)) if saves else None
            rounds.append(ScanRound(self._to_device(rows), saved))
        return ScanBatch(self._sources(spans), rounds)

    def _chunks(self, span: int) -> list[range]:
        """A state exists only between chunks, so one ends at each save."""
        cuts = sorted({0, *(done for done, _ in self._uses[span].saves), self._counts[span]})
        return [range(at, min(at + CHUNK, stop)) for start, stop in pairwise(cuts) for at in range(start, stop, CHUNK)]

    def _sources(self, spans: list[int]) -> StateSources:
        sources = [self._uses[span].source for span in spans]
        slots, is_stored = np.array([each or 0 for each in sources]), np.array([[each is not None] for each in sources])
        return StateSources(self._to_device(slots), self._to_device(is_stored))
