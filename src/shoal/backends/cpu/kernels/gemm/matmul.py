"""Matrix products. They call `pair` by its address, so one copy serves every weight format."""

import math
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, WORD, Encoding
from shoal.backends.cpu.kernels.gemm.microkernel import TOTAL
from shoal.backends.cpu.kernels.gemm.quantise import GROUP, Extent, Group, write_record
from shoal.backends.cpu.kernels.gemm.unpack import Packed, Panel
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd
from shoal.models.spec import Activation

T = TypeVar("T")

# Abramowitz and Stegun's 7.1.26, highest power first: erfc(z) = t P(t) exp(-z**2) within 1.5e-7, t = 1 / (1 + pz).
_ERFC, _ERFC_P = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592), 0.3275911


class Factor(NamedTuple, Generic[T]):
    """A packed matrix with the records that it multiplies."""

    pair_kernel: T
    matrix: T  # a `Packed`
    records: T
    record_bytes: T
    bias: T  # padded as the matrix's rows are, or 0
    expert_pairs: T  # the matrix holds one expert after another


def _multiply(v: Simd, factor: Factor[Value], pair: Value, group: Group, totals: Value) -> None:
    matrix = v.record(factor.matrix, Packed)
    at = Panel.number((pair + group.expert * factor.expert_pairs) * 2, matrix)
    records = group.records(factor.records, matrix.blocks, factor.record_bytes)
    v.call(factor.pair_kernel, at.planes, at.plane_stride, at.rest, matrix.blocks, records, group.rows, totals)
    with v.when(factor.bias.differs(0)):
        bias = v.load_f32(factor.bias + pair * TOTAL, BLOCK)
        for place in v.range(totals, totals + group.rows * TOTAL, TOTAL):
            v.store(place, v.load_f32(place, BLOCK) + bias)


class LinearArguments(NamedTuple, Generic[T]):
    extent: T
    factor: T
    pairs: T
    out: T
    residual: T  # laid out as `out`, or 0
    stride: T


def linear(v: Simd, address: Value, first: Value, last: Value) -> None:
    """A task is one pair of panels for one group of tokens."""
    arguments = v.record(address, LinearArguments)
    size, factor = v.record(arguments.extent, Extent), v.record(arguments.factor, Factor)
    totals = v.scratch(GROUP * TOTAL)
    for task in v.range(first, last):
        group, pair = Group.number(v, task // arguments.pairs, size), task % arguments.pairs
        _multiply(v, factor, pair, group, totals)
        for token in v.range(0, group.rows):
            offset = (group.first + token) * arguments.stride + pair * TOTAL
            result = v.variable(v.load_f32(totals + token * TOTAL, BLOCK))
            with v.when(arguments.residual.differs(0)):
                result.set(result.get() + v.load_f32(arguments.residual + offset, BLOCK))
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
    products = [v.scratch(GROUP * TOTAL) for _ in factors]
    for task in v.range(first, last):
        group, block = Group.number(v, task // arguments.blocks, size), task % arguments.blocks
        for factor, totals in zip(factors, products, strict=True):
            _multiply(v, factor, block, group, totals)
        # Two loops, each short enough for the processor to overlap several tokens.
        for offset in v.range(0, group.rows * TOTAL, TOTAL):
            for place in (offset, offset + WORD):
                x = _activate(v, activation, v.load_f32(products[0] + place))
                v.store(products[0] + place, x * v.load_f32(products[-1] + place) if gated else x)
        records = group.records(arguments.records, arguments.blocks, encoding.size)
        for token in v.range(0, group.rows):
            record = records + (block * group.rows + token) * encoding.size
            write_record(v, encoding, record, [v.load_f32(products[0] + token * TOTAL + half) for half in (0, WORD)])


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
