"""Kernels that pick rows: of the embedding table, and of a step's activations."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, PANEL, FloatFormat, Format, IntegerFormat
from shoal.backends.cpu.kernels.gemm.unpack import Packed, PackedBlock, Panel, widen
from shoal.backends.jit.code import F32, I8, I32, Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class GatherArguments(NamedTuple, Generic[T]):
    indices: T  # int32
    source: T
    source_stride: T
    blocks: T
    out: T
    out_stride: T


class EmbedArguments(NamedTuple, Generic[T]):
    tokens: T  # int32
    table: T  # a `Packed`
    out: T
    out_stride: T


def embed(v: Simd, address: Value, first: Value, last: Value, *, format: Format, scale: float) -> None:
    """A task is a token. The table is a packed matrix, so a tied head is stored once."""
    arguments = v.record(address, EmbedArguments)
    table = v.record(arguments.table, Packed)
    for row in v.range(first, last):
        token = v.index(arguments.tokens, row)
        panel, lane = Panel.number(token // PANEL, table), token % PANEL
        for index in v.range(0, table.blocks):
            out = arguments.out + row * arguments.out_stride + index * (4 * BLOCK)
            if isinstance(format, FloatFormat):
                for column in v.range(0, BLOCK):
                    place = panel.quarter(format, index, column // 8) + (column % 8 * PANEL + lane) * (format.bits // 8)
                    v.store(out + column * 4, widen(v, format, place, 1))
            else:
                _dequantise(v, format, PackedBlock(v, format, panel, index), lane, out)
            if scale != 1:
                v.store(out, v.load_f32(out, BLOCK) * scale)


def _dequantise(v: Simd, format: IntegerFormat, block: PackedBlock, lane: Value, out: Value) -> None:
    for step in range(BLOCK // 4):
        part = 4 * step // format.part
        codes = block.step(step).bitcast(I32).lane(lane).splat(1).bitcast(I8)
        values = (codes.to(I32) - format.zero).to(F32) * block.scale(part).lane(lane)
        v.store(out + 16 * step, values + block.minimum(part).lane(lane) if format.has_minimum else values)


def gather(v: Simd, address: Value, first: Value, last: Value, *, scatter: bool) -> None:
    """A task is an index. It names a row of the source, or to scatter, a row of the result."""
    arguments = v.record(address, GatherArguments)
    for row in v.range(first, last):
        index = v.index(arguments.indices, row)
        source = arguments.source + (row if scatter else index) * arguments.source_stride
        out = arguments.out + (index if scatter else row) * arguments.out_stride
        for offset in v.range(0, arguments.blocks * (4 * BLOCK), 4 * BLOCK):
            v.store(out + offset, v.load_f32(source + offset, BLOCK))
