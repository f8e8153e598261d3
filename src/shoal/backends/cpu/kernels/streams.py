"""Kernels for several residual streams, which lie side by side in a row. `StreamOps` has their mathematics."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.activations import activate
from shoal.backends.cpu.kernels.pointwise import PointwiseArguments
from shoal.jit.code import F32, Value
from shoal.jit.simd import LANES, Simd
from shoal.models import maths

T = TypeVar("T")


class SpreadArguments(NamedTuple, Generic[T]):
    x: T
    x_stride: T
    gates: T
    gate_stride: T
    residual: T
    residual_stride: T
    out: T
    out_stride: T


def mix(v: Simd, address: Value, first: Value, last: Value, *, streams: int, width: int) -> None:
    """A task is a row. y has the gates."""
    arguments = v.load_struct(address, PointwiseArguments)
    for row in v.range(first, last):
        x, gates = arguments.x + row * arguments.x_stride, arguments.y + row * arguments.y_stride
        for start, lanes in v.slices(width):
            total = v.zeros(lanes)
            for at in (4 * (start + stream * width) for stream in range(streams)):
                total = v.fma(v.load_f32(x + at, lanes), activate(v, "sigmoid", v.load_f32(gates + at, lanes)), total)
            v.store(arguments.out + row * arguments.out_stride + 4 * start, total * (1 / streams))


def spread(
    v: Simd, address: Value, first: Value, last: Value, *, streams: int, width: int, factor: float, adds: bool
) -> None:
    """A task is one stream of a row."""
    arguments = v.load_struct(address, SpreadArguments)
    for task in v.range(first, last):
        row, stream = task // streams, task % streams
        gate = v.load(arguments.gates + row * arguments.gate_stride + 4 * stream, F32)
        weight = activate(v, "sigmoid", gate.splat(1)).lane(0) * float(factor)
        for start, lanes in v.slices(width):
            at, x = 4 * (stream * width + start), v.load_f32(arguments.x + row * arguments.x_stride + 4 * start, lanes)
            addend = v.load_f32(arguments.residual + row * arguments.residual_stride + at, lanes) if adds else 0.0
            v.store(arguments.out + row * arguments.out_stride + at, v.fma(x, weight, addend))


def match(v: Simd, address: Value, first: Value, last: Value, *, streams: int, width: int) -> None:
    """A task is one stream of a row."""
    arguments = v.load_struct(address, PointwiseArguments)
    for task in v.range(first, last):
        row, stream, sums = task // streams, task % streams, v.variable(v.zeros())
        x, y = arguments.x + row * arguments.x_stride, arguments.y + row * arguments.y_stride
        for start in v.range(0, width, LANES):
            products = v.load_f32(x + 4 * (stream * width + start)) * v.load_f32(y + 4 * (stream * width + start))
            sums.set(sums.get() + products)
        total = v.reduce(sums.get(), Value.__add__) * maths.inverse_sqrt(width)
        root = v.sqrt(total.at_least(0.0 - total).at_least(1e-6))
        v.store(arguments.out + row * arguments.out_stride + 4 * stream, (0.0 - root).where(total < 0.0, root))
