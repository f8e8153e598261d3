"""Which positions a task's queries see, and what is added to their scores."""

import math
from dataclasses import dataclass

from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import SEGMENT
from shoal.backends.cpu.kernels.attention.chunks import QueryChunk
from shoal.backends.jit.code import I32, Value
from shoal.backends.jit.simd import Simd
from shoal.models.maths import LOG2_E


@dataclass(frozen=True)
class Mask:
    """Which positions a query attends to, and the scale of its scores."""

    scale: float
    window: int | None
    causal: bool
    bias_columns: int = 0  # of a relative position bias


@dataclass(frozen=True)
class ChunkMask:
    """A mask for one KV head of a chunk, whose queries it numbers from 0."""

    v: Simd
    mask: Mask
    group: int
    chunk: QueryChunk[Value]
    head: Value
    span_start: Value
    biases: Value

    @property
    def is_ragged(self) -> bool:
        """Whether the queries' last positions differ."""
        return self.mask.causal or bool(self.mask.window)

    def first_segment(self) -> Value:
        """One wholly before a query's window leaves its result unchanged, so it may be processed or skipped."""
        window = self.mask.window
        return (self._position(0) + 1 - window).at_least(0) // SEGMENT * SEGMENT if window else self.v.constant(0)

    def end(self, query: Value) -> Value:
        """The position after the last that a query may see."""
        if self.mask.causal:
            return (self._position(query) + 1).at_least(self.chunk.end)
        window = self.mask.window
        return (self._position(query) + window).at_most(self.chunk.end) if window else self.chunk.end

    def visible(self, segment: Value, query: Value) -> Value:
        """How many of the segment's positions lie before that."""
        return (self.end(query) - segment).at_least(0).at_most(SEGMENT)

    def apply(self, segment: Value, query: Value, scores: Value) -> None:
        """Add any position bias to a query's scores, and mask those before any window."""
        v, offset = self.v, segment - self._position(query)
        if columns := self.mask.bias_columns:
            query_head = self.head * self.group + (self.chunk.first + query) % self.group
            biases = self.biases + (query_head * columns + columns // 2 + offset) * 4
            for start in v.range(0, self.visible(segment, query), PAGE):
                at = scores + start * 4
                v.store(at, v.load_f32(at) + v.load_f32(biases + start * 4) * LOG2_E)
        if self.mask.window:
            masked_count = (1 - self.mask.window - offset).at_most(SEGMENT)
            for start in v.range(0, masked_count, PAGE):
                at = scores + start * 4
                v.store(at, v.load_f32(at).where(v.lane_numbers() >= (masked_count - start).to(I32), -math.inf))

    def _position(self, query: Value | int) -> Value:
        return self.span_start + (self.chunk.first + query) // self.group
