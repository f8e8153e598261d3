"""Matrix products. They call `panel` by its address, so one copy serves every weight format."""

import math
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, PANEL, WORD, Encoding
from shoal.backends.cpu.kernels.records import GROUP, Extent, Group, write_record
from shoal.backends.cpu.kernels.unpack import Packed, Panel
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class Factor(NamedTuple, Generic[T]):
    """A packed matrix with the records that it multiplies."""

    panel_kernel: T
    matrix: T  # a `Packed`
    records: T
    record_bytes: T


def _multiply(v: Simd, factor: Factor[Value], panel: Value, group: Group, totals: Value) -> None:
    matrix = v.record(factor.matrix, Packed)
    at, records = Panel.number(panel, matrix), group.records(factor.records, matrix.blocks, factor.record_bytes)
    v.call(factor.panel_kernel, at.planes, at.plane_stride, at.rest, matrix.blocks, records, group.rows, totals)


class LinearArguments(NamedTuple, Generic[T]):
    extent: T
    factor: T
    panels: T
    out: T
    residual: T  # laid out as `out`, or 0
    stride: T


def linear(v: Simd, address: Value, first: Value, last: Value) -> None:
    """A task is one panel for one group of tokens."""
    arguments = v.record(address, LinearArguments)
    size, factor = v.record(arguments.extent, Extent), v.record(arguments.factor, Factor)
    totals = v.scratch(GROUP * WORD)
    for task in v.range(first, last):
        group, panel = Group.number(task // arguments.panels, size), task % arguments.panels
        _multiply(v, factor, panel, group, totals)
        for token in v.range(0, group.rows):
            offset = (group.first + token) * arguments.stride + panel * WORD
            result = v.variable(v.floats(totals + token * WORD))
            with v.when(arguments.residual.differs(0)):
                result.set(result.get() + v.floats(arguments.residual + offset))
            v.store(arguments.out + offset, result.get())


class GatedArguments(NamedTuple, Generic[T]):
    extent: T
    gate: T
    up: T
    blocks: T  # of the result
    records: T


def gated(v: Simd, address: Value, first: Value, last: Value, *, encoding: Encoding) -> None:
    """silu(gate) x up, written as records for the next product. A task is one block for one group of tokens."""
    arguments = v.record(address, GatedArguments)
    size = v.record(arguments.extent, Extent)
    gate, up = v.record(arguments.gate, Factor), v.record(arguments.up, Factor)
    gates, ups = ([v.scratch(GROUP * WORD) for _ in range(BLOCK // PANEL)] for _ in range(2))
    for task in v.range(first, last):
        group, block = Group.number(task // arguments.blocks, size), task % arguments.blocks
        for factor, halves in ((gate, gates), (up, ups)):
            for half, totals in enumerate(halves):
                _multiply(v, factor, block * 2 + half, group, totals)
        # Two loops, each short enough for the processor to overlap several tokens.
        for offset in v.range(0, group.rows * WORD, WORD):
            for g, u in zip(gates, ups, strict=True):
                v.store(g + offset, _silu(v, v.floats(g + offset)) * v.floats(u + offset))
        records = group.records(arguments.records, arguments.blocks, encoding.size)
        for token in v.range(0, group.rows):
            record = records + (block * group.rows + token) * encoding.size
            write_record(v, encoding, record, [v.floats(g + token * WORD) for g in gates])


def _silu(v: Simd, x: Value) -> Value:
    return x / (1.0 + v.exp2((x * -math.log2(math.e)).at_least(-100.0).at_most(100.0)))
