"""Matrix products. They call `panel` by its address, so one copy serves every weight format."""

import math
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, PANEL, WORD, Encoding
from shoal.backends.cpu.kernels.records import GROUP, Extent, Group, write_record
from shoal.backends.cpu.kernels.unpack import Packed, Panel
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd
from shoal.models.spec import Activation

T = TypeVar("T")

# Abramowitz and Stegun's 7.1.26, highest power first: erfc(z) = t P(t) exp(-z**2) within 1.5e-7, t = 1 / (1 + pz).
_ERFC, _ERFC_P = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592), 0.3275911


class Factor(NamedTuple, Generic[T]):
    """A packed matrix with the records that it multiplies."""

    panel_kernel: T
    matrix: T  # a `Packed`
    records: T
    record_bytes: T
    bias: T  # padded as the matrix's rows are, or 0
    expert_panels: T  # the matrix holds one expert after another


def _multiply(v: Simd, factor: Factor[Value], panel: Value, group: Group, totals: Value) -> None:
    matrix = v.record(factor.matrix, Packed)
    at = Panel.number(panel + group.expert * factor.expert_panels, matrix)
    records = group.records(factor.records, matrix.blocks, factor.record_bytes)
    v.call(factor.panel_kernel, at.planes, at.plane_stride, at.rest, matrix.blocks, records, group.rows, totals)
    with v.when(factor.bias.differs(0)):
        bias = v.floats(factor.bias + panel * WORD)
        for place in v.range(totals, totals + group.rows * WORD, WORD):
            v.store(place, v.floats(place) + bias)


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
        group, panel = Group.number(v, task // arguments.panels, size), task % arguments.panels
        _multiply(v, factor, panel, group, totals)
        for token in v.range(0, group.rows):
            offset = (group.first + token) * arguments.stride + panel * WORD
            result = v.variable(v.floats(totals + token * WORD))
            with v.when(arguments.residual.differs(0)):
                result.set(result.get() + v.floats(arguments.residual + offset))
            v.store(arguments.out + offset, result.get())


class InnerArguments(NamedTuple, Generic[T]):
    extent: T
    activated: T  # the gate, or with none the up projection
    up: T
    blocks: T  # of the result
    records: T


def inner(
    v: Simd, address: Value, first: Value, last: Value, *, encoding: Encoding, activation: Activation, gated: bool
) -> None:
    """An MLP's inner values, written as records for the next product. A task is one block for one group of tokens."""
    arguments = v.record(address, InnerArguments)
    size = v.record(arguments.extent, Extent)
    factors = [v.record(place, Factor) for place in (arguments.activated, arguments.up)[: 1 + gated]]
    products = [[v.scratch(GROUP * WORD) for _ in range(BLOCK // PANEL)] for _ in factors]
    for task in v.range(first, last):
        group, block = Group.number(v, task // arguments.blocks, size), task % arguments.blocks
        for factor, halves in zip(factors, products, strict=True):
            for half, totals in enumerate(halves):
                _multiply(v, factor, block * 2 + half, group, totals)
        # Two loops, each short enough for the processor to overlap several tokens.
        for offset in v.range(0, group.rows * WORD, WORD):
            for place, up in zip(products[0], products[-1], strict=True):
                x = _activate(v, activation, v.floats(place + offset))
                v.store(place + offset, x * v.floats(up + offset) if gated else x)
        records = group.records(arguments.records, arguments.blocks, encoding.size)
        for token in v.range(0, group.rows):
            record = records + (block * group.rows + token) * encoding.size
            write_record(v, encoding, record, [v.floats(place + token * WORD) for place in products[0]])


def _activate(v: Simd, activation: Activation, x: Value) -> Value:
    def exp(power: Value, factor: float) -> Value:
        return v.exp2((power * (factor * math.log2(math.e))).at_least(-100.0).at_most(100.0))

    if activation == "gelu":
        t = 1.0 / v.fma(x.at_least(0.0 - x), _ERFC_P / math.sqrt(2), 1.0)
        series = t.like(_ERFC[0] / 2)
        for coefficient in _ERFC[1:]:
            series = v.fma(series, t, coefficient / 2)
        tail = series * t * exp(x * x, -0.5)
        return x * (1.0 - tail).where(x > 0.0, tail)
    if activation == "gelu_tanh":
        return x / (1.0 + exp(x * v.fma(x * x, 0.044715, 1.0), -2 * math.sqrt(2 / math.pi)))
    return x / (1.0 + exp(x, -1.702 if activation == "quick_gelu" else -1.0))
