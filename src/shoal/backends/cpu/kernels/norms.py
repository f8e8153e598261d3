"""Norms that aren't fused into a matmul or into attention."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.gemm.quantise import row_mean
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class NormArguments(NamedTuple, Generic[T]):
    source: T
    source_stride: T
    groups: T  # in a row
    weight: T  # for a whole row, as the bias is
    bias: T
    out: T
    out_stride: T


def normalise(v: Simd, address: Value, first: Value, last: Value, *, width: int, epsilon: float, centred: bool) -> None:
    """RMS norm, or if `centred` layer norm, which alone has a bias. A task is one group of `width` columns of a row."""
    arguments = v.load_struct(address, NormArguments)
    for task in v.range(first, last):
        row, group_offset = task // arguments.groups, task % arguments.groups * (4 * width)
        source, out = arguments.source + row * arguments.source_stride, arguments.out + row * arguments.out_stride
        centre = row_mean(v, source + group_offset, width, squared=False) if centred else None
        factor = 1.0 / v.sqrt(row_mean(v, source + group_offset, width, squared=True, centre=centre) + epsilon)
        for start, lanes in v.slices(width):
            at = group_offset + 4 * start
            x = v.load_f32(source + at, lanes)
            x = (x if centre is None else x - centre) * factor * v.load_f32(arguments.weight + at, lanes)
            v.store(out + at, x + v.load_f32(arguments.bias + at, lanes) if centred else x)
