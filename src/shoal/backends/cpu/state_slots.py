"""A stage's recurrent states, and the table that tells kernels which slots a step's spans use."""

from array import array
from collections.abc import Sequence

import numpy as np

from shoal.backends.contract import Span
from shoal.backends.cpu import memory
from shoal.backends.cpu.kernels.recurrent import ENTRY_LENGTH, NO_SLOT, StatePool
from shoal.checkpoints.blocks import Bytes


class StateSlots:
    def __init__(self, slots: int, max_spans: int) -> None:
        self._slots = slots
        self._table, self._span_count = np.zeros((max_spans, ENTRY_LENGTH), np.int32), np.zeros(1, np.int64)
        self.span_count_address = memory.address(self._span_count)
        self._memory: list[memory.Pool] = []

    def reserve(self, size: int) -> StatePool[int]:
        """So many bytes in each slot, for one operator of one layer."""
        self._memory.append(memory.Pool(self._slots, size))
        return StatePool(self._memory[-1].address, size, memory.address(self._table))

    def parts(self, slot: int) -> list[Bytes]:
        """A slot's memory, for each operator."""
        return [each.entry(slot) for each in self._memory]

    def load(self, spans: Sequence[Span]) -> None:
        """`check_span` must have passed each of them."""
        first = highest = 0
        for entry, span in zip(self._table, spans if self._memory else (), strict=False):
            assert span.state
            runs, source = [*span.state.saves], span.state.source
            if not runs or runs[-1][0] < len(span.tokens):
                runs.append((len(span.tokens), NO_SLOT))
            fields = array("i", [first, NO_SLOT if source is None else source, len(runs)])
            for count, slot in runs:
                fields.extend((first + count, slot))
            entry[: len(fields)] = fields
            first, highest = first + len(span.tokens), max(highest, source or 0, *(slot for _, slot in runs))
        for each in self._memory:
            each.commit(highest + 1)
        self._span_count[0] = len(spans)
