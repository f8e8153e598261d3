"""Norms and additions that can't be fused into a matmul."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, blocks_in
from shoal.backends.cpu.kernels.gemm.quantise import row_mean
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class NormArguments(NamedTuple, Generic[T]):
    source: T
    source_stride: T
    weight: T  # padded to whole blocks
    bias: T
    out: T
    out_stride: T


def normalise(v: Simd, address: Value, first: Value, last: Value, *, width: int, epsilon: float, centred: bool) -> None:
    """RMS norm, or if `centred` layer norm, which alone has a bias. A task is a row."""
    arguments = v.load_struct(address, NormArguments)
    for row in v.range(first, last):
        source, out = arguments.source + row * arguments.source_stride, arguments.out + row * arguments.out_stride
        centre = row_mean(v, source, width, squared=False) if centred else None
        factor = 1.0 / v.sqrt(row_mean(v, source, width, squared=True, centre=centre) + epsilon)
        for offset in v.range(0, blocks_in(width) * 4 * BLOCK, 4 * BLOCK):
            x = v.load_f32(source + offset, BLOCK)
            x = (x if centre is None else x - centre) * factor * v.load_f32(arguments.weight + offset, BLOCK)
            v.store(out + offset, x + v.load_f32(arguments.bias + offset, BLOCK) if centred else x)


class AddArguments(NamedTuple, Generic[T]):
    first: T
    second: T
    out: T
    stride: T  # of all three


def add(v: Simd, address: Value, first: Value, last: Value) -> None:
    """A task is a row."""
    arguments = v.load_struct(address, AddArguments)
    for offset in v.range(first * arguments.stride, last * arguments.stride, 64):
        v.store(arguments.out + offset, v.load_f32(arguments.first + offset) + v.load_f32(arguments.second + offset))
