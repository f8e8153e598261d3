"""Kernels that work on each row by itself: pointwise operators, and the norms that aren't fused into another kernel.

Unless a kernel says otherwise, a task is `TASK_COLUMNS` columns of a row.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.activations import activate, tanh
from shoal.backends.cpu.kernels.quantise import norm_weight_of, row_mean
from shoal.jit.code import F32, Value
from shoal.jit.simd import LANES, Simd
from shoal.models.parts import Activation

T = TypeVar("T")

TASK_COLUMNS = 4096


class PointwiseArguments(NamedTuple, Generic[T]):
    x: T
    x_stride: T
    y: T
    y_stride: T  # 0 for a constant
    out: T
    out_stride: T
    width: T


def _tasks(v: Simd, address: Value, first: Value, last: Value) -> Iterator[tuple[Value, Value, Value, Iterator[Value]]]:
    """For each task: its row's address in x, y and the result, and a loop over the offsets of its vectors."""
    arguments = v.load_struct(address, PointwiseArguments)
    parts = (arguments.width + (TASK_COLUMNS - 1)) // TASK_COLUMNS
    for task in v.range(first, last):
        row, start = task // parts, task % parts * TASK_COLUMNS
        offsets = v.range(4 * start, 4 * (start + TASK_COLUMNS).at_most(arguments.width), 4 * LANES)
        x, y = arguments.x + row * arguments.x_stride, arguments.y + row * arguments.y_stride
        yield x, y, arguments.out + row * arguments.out_stride, offsets


def add(v: Simd, address: Value, first: Value, last: Value) -> None:
    for x, y, out, offsets in _tasks(v, address, first, last):
        for at in offsets:
            v.store(out + at, v.load_f32(x + at) + v.load_f32(y + at))


def scale(v: Simd, address: Value, first: Value, last: Value) -> None:
    for x, y, out, offsets in _tasks(v, address, first, last):
        factor = v.load(y, F32)
        for at in offsets:
            v.store(out + at, v.load_f32(x + at) * factor)


def soft_cap(v: Simd, address: Value, first: Value, last: Value) -> None:
    for x, y, out, offsets in _tasks(v, address, first, last):
        cap = v.load(y, F32)
        inverse = 1.0 / cap
        for at in offsets:
            v.store(out + at, tanh(v, v.load_f32(x + at) * inverse) * cap)


def clip(v: Simd, address: Value, first: Value, last: Value) -> None:
    """y holds the lower bound and then the upper bound."""
    for x, y, out, offsets in _tasks(v, address, first, last):
        low, high = (v.load(y + at, F32).splat(LANES) for at in (0, 4))
        for at in offsets:
            v.store(out + at, v.load_f32(x + at).at_least(low).at_most(high))


def activation_of(v: Simd, address: Value, first: Value, last: Value, *, activation: Activation) -> None:
    for x, _, out, offsets in _tasks(v, address, first, last):
        for at in offsets:
            v.store(out + at, activate(v, activation, v.load_f32(x + at)))


def gate(v: Simd, address: Value, first: Value, last: Value, *, activation: Activation | None) -> None:
    """x * activation(y)"""
    for x, y, out, offsets in _tasks(v, address, first, last):
        for at in offsets:
            v.store(out + at, v.load_f32(x + at) * activate(v, activation, v.load_f32(y + at)))


def gate_runs(v: Simd, address: Value, first: Value, last: Value, *, activation: Activation | None, size: int) -> None:
    """x * activation(y), where y has a column for each run of `size` columns. A task is one run."""
    arguments = v.load_struct(address, PointwiseArguments)
    runs = arguments.width // size
    for task in v.range(first, last):
        row, run = task // runs, task % runs
        factor = activate(v, activation, v.load(arguments.y + row * arguments.y_stride + 4 * run, F32).splat(1)).lane(0)
        x, out = arguments.x + row * arguments.x_stride, arguments.out + row * arguments.out_stride
        for start, lanes in v.slices(size):
            at = 4 * (run * size + start)
            v.store(out + at, v.load_f32(x + at, lanes) * factor)


def concatenate(v: Simd, address: Value, first: Value, last: Value, *, heads: int, widths: tuple[int, int]) -> None:
    """A task is one head of one row. `widths` are a head's columns in x and in y."""
    arguments = v.load_struct(address, PointwiseArguments)
    for task in v.range(first, last):
        row, head = task // heads, task % heads
        out = arguments.out + row * arguments.out_stride + head * (4 * sum(widths))
        sources = arguments.x + row * arguments.x_stride, arguments.y + row * arguments.y_stride
        for source, width, destination in zip(sources, widths, (out, out + 4 * widths[0]), strict=True):
            for start, lanes in v.slices(width):
                v.store(destination + 4 * start, v.load_f32(source + 4 * (head * width + start), lanes))


class NormArguments(NamedTuple, Generic[T]):
    source: T
    source_stride: T
    groups: T  # in each row
    weights: T  # a `NormWeights`, as wide as a whole row, like the bias
    bias: T
    out: T
    out_stride: T


def normalise(v: Simd, address: Value, first: Value, last: Value, *, width: int, epsilon: float, centred: bool) -> None:
    """RMS norm, or layer norm with a bias if `centred`. A task is one group of `width` columns of a row."""
    arguments = v.load_struct(address, NormArguments)
    for task in v.range(first, last):
        row, group_offset = task // arguments.groups, task % arguments.groups * (4 * width)
        source, out = arguments.source + row * arguments.source_stride, arguments.out + row * arguments.out_stride
        centre = row_mean(v, source + group_offset, width, squared=False) if centred else None
        factor = 1.0 / v.sqrt(row_mean(v, source + group_offset, width, squared=True, centre=centre) + epsilon)
        weight = norm_weight_of(v, arguments.weights, row)
        for start, lanes in v.slices(width):
            at = group_offset + 4 * start
            x = v.load_f32(source + at, lanes)
            x = (x if centre is None else x - centre) * factor * v.load_f32(weight + at, lanes)
            v.store(out + at, x + v.load_f32(arguments.bias + at, lanes) if centred else x)
