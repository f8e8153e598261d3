"""The matmul kernels. They call the microkernel by its address, so one copy of each serves every weight format."""

import math
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, LINE, ActivationFormat
from shoal.backends.cpu.kernels.gemm.microkernel import TOTALS_BYTES
from shoal.backends.cpu.kernels.gemm.quantise import MAX_GROUP_ROWS, RowGroup, RowLayout, store_activation_block
from shoal.backends.cpu.kernels.gemm.unpack import MatrixLayout, Panel
from shoal.backends.jit.code import Value
from shoal.backends.jit.simd import Simd
from shoal.models.primitives import Activation

T = TypeVar("T")

# Abramowitz and Stegun's 7.1.26, highest power first: erfc(z) = t P(t) exp(-z**2) within 1.5e-7, t = 1 / (1 + pz).
_ERFC, _ERFC_P = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592), 0.3275911


class MatmulOperands(NamedTuple, Generic[T]):
    """A repacked matrix, and the quantised activations to multiply it with."""

    microkernel: T
    matrix: T  # a `MatrixLayout`
    activations: T
    activation_block_bytes: T
    bias: T  # padded as the matrix's rows are, or 0
    expert_pairs: T  # pairs of panels in each expert; the matrix holds one expert after another


def _multiply(v: Simd, operands: MatmulOperands[Value], pair: Value, group: RowGroup, totals: Value) -> None:
    matrix = v.load_struct(operands.matrix, MatrixLayout)
    panel = Panel.at((pair + group.expert * operands.expert_pairs) * 2, matrix)
    activations = group.activations_at(operands.activations, matrix.blocks, operands.activation_block_bytes)
    v.call(
        operands.microkernel,
        panel.planes,
        panel.plane_stride,
        panel.metadata,
        matrix.blocks,
        activations,
        group.rows,
        totals,
    )
    with v.when(operands.bias.differs(0)):
        bias = v.load_f32(operands.bias + pair * TOTALS_BYTES, BLOCK)
        for at in v.range(totals, totals + group.rows * TOTALS_BYTES, TOTALS_BYTES):
            v.store(at, v.load_f32(at, BLOCK) + bias)


class LinearArguments(NamedTuple, Generic[T]):
    row_layout: T
    operands: T
    pairs: T
    out: T
    residual: T  # laid out as `out`, or 0
    stride: T


def linear(v: Simd, address: Value, first: Value, last: Value) -> None:
    """A task is one pair of panels for one group of tokens."""
    arguments = v.load_struct(address, LinearArguments)
    layout, operands = v.load_struct(arguments.row_layout, RowLayout), v.load_struct(arguments.operands, MatmulOperands)
    totals = v.scratch(MAX_GROUP_ROWS * TOTALS_BYTES)
    for task in v.range(first, last):
        group, pair = RowGroup.at(v, task // arguments.pairs, layout), task % arguments.pairs
        _multiply(v, operands, pair, group, totals)
        for token in v.range(0, group.rows):
            offset = (group.first + token) * arguments.stride + pair * TOTALS_BYTES
            result = v.variable(v.load_f32(totals + token * TOTALS_BYTES, BLOCK))
            with v.when(arguments.residual.differs(0)):
                result.set(result.get() + v.load_f32(arguments.residual + offset, BLOCK))
            v.store(arguments.out + offset, result.get())


class GateUpArguments(NamedTuple, Generic[T]):
    row_layout: T
    activated: T  # the gate, or with none the up projection
    up: T
    blocks: T  # of the result
    out: T


def gate_up(
    v: Simd,
    address: Value,
    first: Value,
    last: Value,
    *,
    out_format: ActivationFormat,
    activation: Activation,
    gated: bool,
) -> None:
    """activation(gate(x)) * up(x), quantised for the down projection. Without a gate, activation(up(x)).

    A task is one block of the result for one group of tokens.
    """
    arguments = v.load_struct(address, GateUpArguments)
    layout = v.load_struct(arguments.row_layout, RowLayout)
    projections = [v.load_struct(at, MatmulOperands) for at in (arguments.activated, arguments.up)[: 1 + gated]]
    products = [v.scratch(MAX_GROUP_ROWS * TOTALS_BYTES) for _ in projections]
    for task in v.range(first, last):
        group, block = RowGroup.at(v, task // arguments.blocks, layout), task % arguments.blocks
        for operands, totals in zip(projections, products, strict=True):
            _multiply(v, operands, block, group, totals)
        # Two loops, each short enough for the processor to overlap several tokens.
        for offset in v.range(0, group.rows * TOTALS_BYTES, TOTALS_BYTES):
            for at in (offset, offset + LINE):
                x = _activate(v, activation, v.load_f32(products[0] + at))
                v.store(products[0] + at, x * v.load_f32(products[-1] + at) if gated else x)
        out = group.activations_at(arguments.out, arguments.blocks, out_format.block_bytes)
        for token in v.range(0, group.rows):
            out_block = out + (block * group.rows + token) * out_format.block_bytes
            halves = [v.load_f32(products[0] + token * TOTALS_BYTES + half) for half in (0, LINE)]
            store_activation_block(v, out_format, out_block, halves)


def _activate(v: Simd, activation: Activation, x: Value) -> Value:
    def exp(power: Value, multiplier: float) -> Value:
        return v.exp2((power * (multiplier * math.log2(math.e))).at_least(-100.0).at_most(100.0))

    if activation == "gelu":
        t = 1.0 / v.fma(x.at_least(0.0 - x), _ERFC_P / math.sqrt(2), 1.0)
        series = t.coerce(_ERFC[0] / 2)
        for coefficient in _ERFC[1:]:
            series = v.fma(series, t, coefficient / 2)
        tail = series * t * exp(x * x, -0.5)
        return x * (1.0 - tail).where(x > 0.0, tail)
    if activation == "gelu_tanh":
        return x / (1.0 + exp(x * v.fma(x * x, 0.044715, 1.0), -2 * math.sqrt(2 / math.pi)))
    return x / (1.0 + exp(x, -1.702 if activation == "quick_gelu" else -1.0))
