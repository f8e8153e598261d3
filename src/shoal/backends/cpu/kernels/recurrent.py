"""The kernels that carry a state from token to token: a causal convolution, and the scan of a recurrent layer.

Each takes one token at a time, with the same operations in prefill and decode, so chunking changes no bit. A task
keeps its part of one sequence's state in registers or the L1 cache for all of a span's tokens.

The gated delta rule and Mamba-2's scan are one recurrence on each head's state S, of shape [keys, values]:

    S = decay * S + outer(key, update)
    out = query @ S

In Mamba-2 the key is B, the query is C, and the update is dt * x. In the delta rule the update is the error of the
decayed state's prediction, beta * (value - key @ S). The columns of S don't affect each other, so they are cut into
*tiles* that fit the L1 cache, and a state is laid out as [head][tile][key][column].
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.common.step_tables import ENTRY_LENGTH, NO_SLOT
from shoal.backends.cpu.kernels.activations import activate
from shoal.backends.packing.formats import BLOCK
from shoal.jit.code import F32, Value
from shoal.jit.simd import LANES, Simd, vector_slices
from shoal.models import maths
from shoal.models.parts import Activation

T = TypeVar("T")

# A task reads down a column, which the processor's own prefetcher doesn't follow.
_CONVOLUTION_PREFETCH_ROWS, _SCAN_PREFETCH_ROWS = 4, 2
_BLOCK_BYTES = 4 * BLOCK
_MIN_EXPONENT = -64.0  # a decay under 2**this becomes 0, which keeps subnormal numbers out of the state


class StatePool(NamedTuple, Generic[T]):
    """The state slots of one operator in one layer, with the step's `state_runs`."""

    base: T
    slot_stride: T
    table: T


@dataclass(frozen=True)
class _SpanEntry:
    """Reads one span's entry in the step's table."""

    v: Simd
    pool: StatePool[Value]
    index: Value

    @property
    def source(self) -> Value:
        return self._field(1)

    def runs(self) -> Iterator[tuple[Value, Value, Value]]:
        """Emit a loop over (first row, end row, slot to save to). A run may be empty."""
        start = self.v.variable(self._field(0))
        for run in self.v.range(0, self._field(2)):
            end = self._field(3 + 2 * run)
            yield start.get(), end, self._field(4 + 2 * run)
            start.set(end)

    def state_at(self, slot: Value, offset: Value) -> Value:
        return self.pool.base + slot * self.pool.slot_stride + offset

    def _field(self, index: Value | int) -> Value:
        return self.v.load_index(self.pool.table, self.index * ENTRY_LENGTH + index)


class ConvolutionArguments(NamedTuple, Generic[T]):
    pool: T  # a `StatePool`
    blocks: T
    weights: T
    bias: T  # padded to whole blocks
    source: T
    source_stride: T
    out: T
    out_stride: T


def convolve(
    v: Simd, address: Value, first: Value, last: Value, *, taps: int, biased: bool, activation: Activation | None
) -> None:
    """The causal depthwise convolution. A task is one block of columns of one span.

    Weights are laid out as [block][tap][column], and a state as [block][tap - 1][column].
    """
    arguments = v.load_struct(address, ConvolutionArguments)
    pool = v.load_struct(arguments.pool, StatePool)
    for task in v.range(first, last):
        span, block = _SpanEntry(v, pool, task // arguments.blocks), task % arguments.blocks
        column, state = block * _BLOCK_BYTES, block * ((taps - 1) * _BLOCK_BYTES)
        weights = [v.load_f32(arguments.weights + column * taps + tap * _BLOCK_BYTES, BLOCK) for tap in range(taps)]
        bias = v.load_f32(arguments.bias + column, BLOCK) if biased else v.zeros(BLOCK)
        earlier = [v.variable(v.zeros(BLOCK)) for _ in range(taps - 1)]
        with v.when(span.source.differs(NO_SLOT)):
            for tap, each in enumerate(earlier):
                each.set(v.load_f32(span.state_at(span.source, state + tap * _BLOCK_BYTES), BLOCK))
        for start, end, slot in span.runs():
            for row in v.range(start, end):
                source = arguments.source + row * arguments.source_stride + column
                for line in (0, 64):
                    v.prefetch(source + arguments.source_stride * _CONVOLUTION_PREFETCH_ROWS + line)
                inputs, total = [*(each.get() for each in earlier), v.load_f32(source, BLOCK)], bias
                for x, weight in zip(inputs, weights, strict=True):
                    total = v.fma(x, weight, total)
                out = arguments.out + row * arguments.out_stride + column
                v.store(out, activate(v, activation, total))
                for each, x in zip(earlier, inputs[1:], strict=True):
                    each.set(x)
            with v.when(slot.differs(NO_SLOT)):
                for tap, each in enumerate(earlier):
                    v.store(span.state_at(slot, state + tap * _BLOCK_BYTES), each.get())


@dataclass(frozen=True, kw_only=True)
class ScanShape:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    tiled: bool = False  # as `DeltaRule.tiled`
    epsilon: float | None = None  # of the delta rule's l2norm; None in Mamba-2
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def is_delta(self) -> bool:
        return self.epsilon is not None

    @property
    def first_columns(self) -> tuple[int, int, int]:
        """Where the queries, the keys and the values start in an input row."""
        keys, values = self.key_heads * self.key_size, self.heads * self.value_size
        return (0, keys, 2 * keys) if self.is_delta else (values + keys, values, 0)

    @property
    def coefficients(self) -> int:
        """The scalars of one row: each head's decay, then its beta or dt, then each key head's query and key scales."""
        return 2 * self.heads + 2 * self.key_heads

    @property
    def tile_columns(self) -> int:
        return math.gcd(self.value_size, 2 * LANES)

    @property
    def tiles(self) -> int:
        """The number of tiles in all heads together."""
        return self.heads * self.value_size // self.tile_columns

    @property
    def tile_bytes(self) -> int:
        return 4 * self.key_size * self.tile_columns


class CoefficientArguments(NamedTuple, Generic[T]):
    source: T
    source_stride: T
    step: T
    step_stride: T
    beta: T
    beta_stride: T
    decay_rate: T
    step_bias: T
    out: T
    out_stride: T


def scan_coefficients(v: Simd, address: Value, first: Value, last: Value, *, shape: ScanShape) -> None:
    """Compute the scalars that all tiles of a head share. A task is a row."""
    arguments = v.load_struct(address, CoefficientArguments)
    for row in v.range(first, last):
        out = arguments.out + row * arguments.out_stride
        for head, lanes in vector_slices(shape.heads):
            step = v.load_f32(arguments.step + row * arguments.step_stride + 4 * head, lanes)
            step = activate(v, "softplus", step + v.load_f32(arguments.step_bias + 4 * head, lanes))
            step = step.at_least(shape.step_limits[0]).at_most(shape.step_limits[1])
            exponent = step * v.load_f32(arguments.decay_rate + 4 * head, lanes) * maths.LOG2_E
            v.store(out + 4 * head, v.zeros(lanes).where(exponent < _MIN_EXPONENT, v.exp2(exponent)))
            if shape.is_delta:
                step = activate(
                    v, "sigmoid", v.load_f32(arguments.beta + row * arguments.beta_stride + 4 * head, lanes)
                )
            v.store(out + 4 * (shape.heads + head), step)
        if shape.epsilon is not None:
            width = math.gcd(shape.key_size, LANES)
            for vector in v.range(0, 2 * shape.key_heads):  # the queries, and then the keys
                start = arguments.source + row * arguments.source_stride + vector * (4 * shape.key_size)
                squares = v.variable(v.zeros(width))
                for at in v.range(start, start + 4 * shape.key_size, 4 * width):
                    x = v.load_f32(at, width)
                    squares.set(v.fma(x, x, squares.get()))
                length = v.sqrt(v.reduce(squares.get(), Value.__add__) + shape.epsilon)
                v.store(out + 4 * 2 * shape.heads + vector * 4, 1.0 / length)


class ScanArguments(NamedTuple, Generic[T]):
    pool: T  # a `StatePool`
    source: T
    source_stride: T
    coefficients: T
    coefficient_stride: T
    skip: T  # Mamba-2's D
    out: T
    out_stride: T


def scan(v: Simd, address: Value, first: Value, last: Value, *, shape: ScanShape) -> None:
    """A task is one tile of one span."""
    arguments = v.load_struct(address, ScanArguments)
    pool, unsaved = v.load_struct(arguments.pool, StatePool), v.scratch(shape.tile_bytes)
    columns, row_bytes = shape.tile_columns, 4 * shape.tile_columns
    for task in v.range(first, last):
        span, tile = _SpanEntry(v, pool, task // shape.tiles), task % shape.tiles
        state = v.variable(span.state_at(span.source, tile * shape.tile_bytes))
        with v.when(span.source.equals(NO_SLOT)):
            state.set(unsaved)
            for at in v.range(unsaved, unsaved + shape.tile_bytes, row_bytes):
                v.store(at, v.zeros(columns))
        for start, end, slot in span.runs():
            target = unsaved.where(slot.equals(NO_SLOT), span.state_at(slot, tile * shape.tile_bytes))
            for row in v.range(start, end):
                _advance(v, shape, arguments, tile, row, state.get(), target)
                state.set(target)
            with v.when(state.get().differs(target)):
                for offset in v.range(0, shape.tile_bytes, row_bytes):
                    v.store(target + offset, v.load_f32(state.get() + offset, columns))


def _advance(
    v: Simd, shape: ScanShape, arguments: ScanArguments[Value], tile: Value, row: Value, old: Value, new: Value
) -> None:
    """Advance one tile by one token, from the state at `old` to the one at `new`, which may be the same."""
    columns, row_bytes = shape.tile_columns, 4 * shape.tile_columns
    head = tile // (shape.value_size // columns)
    key_head = head % shape.key_heads if shape.tiled else head // (shape.heads // shape.key_heads)
    source = arguments.source + row * arguments.source_stride
    query, key = (source + (key_head * shape.key_size + start) * 4 for start in shape.first_columns[:2])
    value_at = source + 4 * shape.first_columns[2] + tile * row_bytes
    for start, size in ((query, 4 * shape.key_size), (key, 4 * shape.key_size), (value_at, row_bytes)):
        for line in range(0, size, 64):
            v.prefetch(start + arguments.source_stride * _SCAN_PREFETCH_ROWS + line)

    def coefficient(index: Value) -> Value:
        return v.load(arguments.coefficients + row * arguments.coefficient_stride + index * 4, F32)

    value, decay, strength = v.load_f32(value_at, columns), coefficient(head), coefficient(shape.heads + head)
    chains = math.gcd(shape.key_size, 2)  # independent sums, to hide the latency of a multiply-add
    if shape.is_delta:
        key_scale = coefficient(2 * shape.heads + shape.key_heads + key_head)
        sums = [v.variable(v.zeros(columns)) for _ in range(chains)]
        for index in v.range(0, shape.key_size, chains):
            for chain, total in enumerate(sums):
                entry = v.load_f32(old + (index + chain) * row_bytes, columns)
                total.set(v.fma(entry, v.load(key + (index + chain) * 4, F32), total.get()))
        predicted = sum((total.get() for total in sums[1:]), sums[0].get()) * (key_scale * decay)
        update = (value - predicted) * (strength * key_scale)
    else:
        update = value * strength
    sums = [v.variable(v.zeros(columns)) for _ in range(chains)]
    for index in v.range(0, shape.key_size, chains):
        for chain, total in enumerate(sums):
            offset = (index + chain) * row_bytes
            for line in range(0, row_bytes, 64):  # in a decode step, the next task's tile
                v.prefetch(old + offset + (shape.tile_bytes + line))
            entry = v.fma(update, v.load(key + (index + chain) * 4, F32), v.load_f32(old + offset, columns) * decay)
            v.store(new + offset, entry)
            total.set(v.fma(entry, v.load(query + (index + chain) * 4, F32), total.get()))
    result = sum((total.get() for total in sums[1:]), sums[0].get())
    if shape.is_delta:
        result = result * (coefficient(2 * shape.heads + key_head) * maths.inverse_sqrt(shape.key_size))
    else:
        result = v.fma(value, v.load(arguments.skip + head * 4, F32), result)
    v.store(arguments.out + row * arguments.out_stride + tile * row_bytes, result)
