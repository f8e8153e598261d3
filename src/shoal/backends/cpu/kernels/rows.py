"""Kernels that copy rows by index: from the embedding table, and among a step's activations."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.kernels.unpack import PackedBlock, Panel, load_float_weights, packed_block
from shoal.backends.packing.formats import BLOCK, PANEL, FloatFormat, Format, IntegerFormat, MatrixLayout
from shoal.jit.code import F32, I8, I32, Value
from shoal.jit.simd import Simd

T = TypeVar("T")


class CopyRowsArguments(NamedTuple, Generic[T]):
    indices: T  # int32
    source: T
    source_stride: T
    blocks: T
    out: T
    out_stride: T


class EmbedArguments(NamedTuple, Generic[T]):
    tokens: T  # int32
    table: T  # a `MatrixLayout`
    out: T
    out_stride: T


def embed(v: Simd, address: Value, first: Value, last: Value, *, format: Format, scale: float) -> None:
    """A task is a token. The table is a repacked matrix, so a tied LM head is stored only once."""
    arguments = v.load_struct(address, EmbedArguments)
    table = v.load_struct(arguments.table, MatrixLayout)
    for row in v.range(first, last):
        token = v.load_index(arguments.tokens, row)
        panel, lane = Panel.at(token // PANEL, table), token % PANEL
        for index in v.range(0, table.blocks):
            out = arguments.out + row * arguments.out_stride + index * (4 * BLOCK)
            if isinstance(format, FloatFormat):
                for column in v.range(0, BLOCK):
                    at = panel.quarter(format, index, column // 8) + (column % 8 * PANEL + lane) * (format.bits // 8)
                    v.store(out + column * 4, load_float_weights(v, format, at, 1))
            else:
                assert isinstance(format, IntegerFormat)
                _dequantise(v, format, packed_block(v, format, panel, index), lane, out)
            if scale != 1:
                v.store(out, v.load_f32(out, BLOCK) * scale)


def _dequantise(v: Simd, format: IntegerFormat, block: PackedBlock, lane: Value, out: Value) -> None:
    for quad in range(BLOCK // 4):
        sub_block = 4 * quad // format.sub_block_columns
        codes = block.quad(quad).bitcast(I32).lane(lane).splat(1).bitcast(I8)
        values = (codes.to(F32) - float(format.zero_point)) * block.scale(sub_block).lane(lane)
        v.store(out + 16 * quad, values + block.minimum(sub_block).lane(lane) if format.has_minimum else values)


def copy_rows(v: Simd, address: Value, first: Value, last: Value, *, scatter: bool, adds: bool) -> None:
    """out[i] = source[indices[i]], or with `scatter`, out[indices[i]] = source[i]. With `adds`, it is +=.

    A task is one index.
    """
    arguments = v.load_struct(address, CopyRowsArguments)
    for row in v.range(first, last):
        index = v.load_index(arguments.indices, row)
        source = arguments.source + (row if scatter else index) * arguments.source_stride
        out = arguments.out + (index if scatter else row) * arguments.out_stride
        for offset in v.range(0, arguments.blocks * (4 * BLOCK), 4 * BLOCK):
            values = v.load_f32(source + offset, BLOCK)
            v.store(out + offset, values + v.load_f32(out + offset, BLOCK) if adds else values)
