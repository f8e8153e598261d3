"""The matmul kernels. They call the microkernel by its address, so one copy of each serves every weight format."""

import math
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.activations import activate
from shoal.backends.cpu.kernels.microkernel import TOTALS_BYTES
from shoal.backends.cpu.kernels.quantise import MAX_GROUP_ROWS, RowGroup, RowLayout, store_activation_block
from shoal.backends.cpu.kernels.unpack import Panel
from shoal.backends.packing.formats import BLOCK, LINE, ActivationFormat, MatrixLayout, blocks_in
from shoal.jit.code import Value
from shoal.jit.simd import Simd
from shoal.models.parts import Activation

T = TypeVar("T")


class MatmulOperands(NamedTuple, Generic[T]):
    """A repacked matrix, and the quantised activations to multiply it with."""

    microkernel: T
    matrix: T  # a `MatrixLayout`
    activations: T
    activation_block_bytes: T
    bias: T  # padded like the matrix's rows, or 0
    expert_pairs: T  # pairs of panels in each expert; the matrix holds one expert after another
    slots: T  # or 0: an int32 for each expert, which is its place in the matrix
    expand: T  # LoRA's kernel, or 0
    lora: T  # that kernel's arguments


def _multiply(v: Simd, operands: MatmulOperands[Value], pair: Value, group: RowGroup, totals: Value) -> None:
    matrix = v.load_struct(operands.matrix, MatrixLayout)
    slot = v.variable(group.expert)
    with v.when(operands.slots.differs(0)):
        slot.set(v.load_index(operands.slots, group.expert))
    panel = Panel.at((pair + slot.get() * operands.expert_pairs) * 2, matrix)
    pair += group.expert * operands.expert_pairs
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
    with v.when(operands.expand.differs(0)):
        v.call(operands.expand, operands.lora, pair, group.first, group.rows, totals)


class LinearArguments(NamedTuple, Generic[T]):
    row_layout: T
    operands: T
    pairs: T
    out: T
    stride: T
    residual: T  # or 0
    residual_stride: T


def linear(v: Simd, address: Value, first: Value, last: Value) -> None:
    """A task is one pair of panels for one group of tokens."""
    arguments = v.load_struct(address, LinearArguments)
    layout, operands = v.load_struct(arguments.row_layout, RowLayout), v.load_struct(arguments.operands, MatmulOperands)
    totals = v.scratch(MAX_GROUP_ROWS * TOTALS_BYTES)
    for task in v.range(first, last):
        group, pair = RowGroup.at(v, task // arguments.pairs, layout), task % arguments.pairs
        _multiply(v, operands, pair, group, totals)
        for token in v.range(0, group.rows):
            row, offset = group.first + token, pair * TOTALS_BYTES
            result = v.variable(v.load_f32(totals + token * TOTALS_BYTES, BLOCK))
            with v.when(arguments.residual.differs(0)):
                result.set(
                    result.get() + v.load_f32(arguments.residual + row * arguments.residual_stride + offset, BLOCK)
                )
            v.store(arguments.out + row * arguments.stride + offset, result.get())


def shortlisted(v: Simd, address: Value, first: Value, last: Value) -> None:
    """Like `linear`, but in place of a residual it has an int64 for each pair, with a bit for each row that wants it.

    The other rows get -inf, and a pair that no row wants is not read.
    """
    arguments = v.load_struct(address, LinearArguments)
    layout, operands = v.load_struct(arguments.row_layout, RowLayout), v.load_struct(arguments.operands, MatmulOperands)
    totals = v.scratch(MAX_GROUP_ROWS * TOTALS_BYTES)
    for task in v.range(first, last):
        group, pair = RowGroup.at(v, task // arguments.pairs, layout), task % arguments.pairs
        wanted = v.load(arguments.residual + pair * 8)
        with v.when(wanted.differs(0)):
            _multiply(v, operands, pair, group, totals)
        for token in v.range(0, group.rows):
            row = group.first + token
            result = v.load_f32(totals + token * TOTALS_BYTES, BLOCK).where((wanted >> row & 1).differs(0), -math.inf)
            v.store(arguments.out + row * arguments.stride + pair * TOTALS_BYTES, result)


def head_linear(v: Simd, address: Value, first: Value, last: Value, *, heads: int, outputs: int) -> None:
    """Like `linear`, but each head has its own activations and `outputs` rows of the matrix. It adds no residual."""
    arguments = v.load_struct(address, LinearArguments)
    layout, operands = v.load_struct(arguments.row_layout, RowLayout), v.load_struct(arguments.operands, MatmulOperands)
    totals, pairs = v.scratch(MAX_GROUP_ROWS * TOTALS_BYTES), blocks_in(outputs)
    for task in v.range(first, last):
        group, head, pair = RowGroup.at(v, task // (heads * pairs), layout), task // pairs % heads, task % pairs
        _multiply(v, operands, pair, group.of_head(head, heads), totals)
        out = arguments.out + group.first * arguments.stride + head * (4 * outputs) + pair * TOTALS_BYTES
        for lanes in v.switch((outputs - pair * BLOCK).at_most(BLOCK), sorted({BLOCK, outputs % BLOCK} - {0})):
            for token in v.range(0, group.rows):
                v.store(out + token * arguments.stride, v.load_f32(totals + token * TOTALS_BYTES, lanes))


class GateUpArguments(NamedTuple, Generic[T]):
    row_layout: T
    activated: T  # the `MatmulOperands` of the gate, or of the up projection if there is no gate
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
    clamp: float | None,
) -> None:
    """activation(gate(x)) * up(x), quantised for the down projection. Without a gate, activation(up(x)).

    `clamp` is `Mlp.clamp`. A task is one block of the result for one group of tokens.
    """
    arguments = v.load_struct(address, GateUpArguments)
    layout = v.load_struct(arguments.row_layout, RowLayout)
    addresses = (arguments.activated, arguments.up) if gated else (arguments.activated,)
    projections = [v.load_struct(at, MatmulOperands) for at in addresses]
    products = [v.scratch(MAX_GROUP_ROWS * TOTALS_BYTES) for _ in projections]
    for task in v.range(first, last):
        group, block = RowGroup.at(v, task // arguments.blocks, layout), task % arguments.blocks
        for operands, totals in zip(projections, products, strict=True):
            _multiply(v, operands, block, group, totals)
        # Two loops, each short enough for the processor to overlap several tokens.
        for offset in v.range(0, group.rows * TOTALS_BYTES, TOTALS_BYTES):
            for at in (offset, offset + LINE):
                x, up = v.load_f32(products[0] + at), v.load_f32(products[-1] + at)
                if gated and clamp:
                    x, up = x.at_most(float(clamp)), up.at_least(-float(clamp)).at_most(float(clamp)) + 1.0
                x = activate(v, activation, x)
                v.store(products[0] + at, x * up if gated else x)
        out = group.activations_at(arguments.out, arguments.blocks, out_format.block_bytes)
        for token in v.range(0, group.rows):
            out_block = out + (block * group.rows + token) * out_format.block_bytes
            halves = [v.load_f32(products[0] + token * TOTALS_BYTES + half) for half in (0, LINE)]
            store_activation_block(v, out_format, out_block, halves)
