"""The table that tells recurrent kernels each span's rows, and the state slots that it reads and writes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.contract import MAX_SAVES
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")

# An entry is int32: the span's first row, its source slot, its number of runs, and for each run its end row and the
# slot that gets the state after it. A slot of NO_SLOT is zeros as a source, and nowhere as a destination.
NO_SLOT = -1
ENTRY_LENGTH = 3 + 2 * (MAX_SAVES + 1)


class StatePool(NamedTuple, Generic[T]):
    """One operator's part of the slots, with the step's table."""

    base: T
    slot_stride: T
    table: T


@dataclass(frozen=True)
class SpanEntry:
    v: Simd
    pool: StatePool[Value]
    index: Value

    @property
    def source(self) -> Value:
        return self._field(1)

    def runs(self) -> Iterator[tuple[Value, Value, Value]]:
        """Emits a loop over (first row, end row, slot to save to). A run may be empty."""
        start = self.v.variable(self._field(0))
        for run in self.v.range(0, self._field(2)):
            end = self._field(3 + 2 * run)
            yield start.get(), end, self._field(4 + 2 * run)
            start.set(end)

    def state_at(self, slot: Value, offset: Value) -> Value:
        return self.pool.base + slot * self.pool.slot_stride + offset

    def _field(self, index: Value | int) -> Value:
        return self.v.load_index(self.pool.table, self.index * ENTRY_LENGTH + index)
