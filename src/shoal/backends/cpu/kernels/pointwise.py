"""Kernels that combine two buffers value by value. Unless one says otherwise, a task is `TASK_COLUMNS` of a row."""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.activations import activate, tanh
from shoal.backends.jit.code import F32, Value
from shoal.backends.jit.simd import LANES, Simd
from shoal.models.primitives import Activation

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
    """y has the lower bound, and then the upper."""
    for x, y, out, offsets in _tasks(v, address, first, last):
        low, high = (v.load(y + at, F32).splat(LANES) for at in (0, 4))
        for at in offsets:
            v.store(out + at, v.load_f32(x + at).at_least(low).at_most(high))


def gate(
    v: Simd, address: Value, first: Value, last: Value, *, activation: Activation | None, one_column: bool
) -> None:
    """x * activation(y)"""
    for x, y, out, offsets in _tasks(v, address, first, last):
        shared = activate(v, activation, v.load(y, F32).splat(LANES)) if one_column else None
        for at in offsets:
            factor = activate(v, activation, v.load_f32(y + at)) if shared is None else shared
            v.store(out + at, v.load_f32(x + at) * factor)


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
