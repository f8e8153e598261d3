"""Turns activations into records, with the norm before it fused in.

A step's tokens form equal groups of at most 64, and a group's records lie together as [block][token]. A group stays
in the level 2 cache while every panel meets it.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK, Encoding, blocks_in
from shoal.backends.jit.code import F32, I8, I32, Value, joined
from shoal.backends.jit.simd import LANES, Simd

T = TypeVar("T")

GROUP = 64


class Extent(NamedTuple, Generic[T]):
    """How many rows a step has, and how they are grouped."""

    rows: T
    groups: T
    group_rows: T
    # Rows that are sorted by expert have groups of uneven size, and these tables of int32. Otherwise they are 0.
    group_table: T  # for each group: its first row, its row count and its expert
    row_table: T  # for each row: the token that it copies, and its group


def extent(rows: int) -> Extent[int]:
    groups = -(-rows // GROUP)
    group_rows = -(-rows // (8 * groups)) * 8 if rows else 0  # whole tiles
    return Extent(rows, -(-rows // group_rows) if rows else 0, group_rows, 0, 0)


@dataclass(frozen=True)
class Group:
    first: Value  # row
    rows: Value
    expert: Value

    @staticmethod
    def number(v: Simd, index: Value, size: Extent[Value]) -> "Group":
        first = index * size.group_rows
        fields = [v.variable(first), v.variable((size.rows - first).at_most(size.group_rows)), v.variable(0)]
        with v.when(size.group_table.differs(0)):
            for offset, field in enumerate(fields):
                field.set(v.index(size.group_table, 3 * index + offset))
        return Group(*(field.get() for field in fields))

    def records(self, base: Value, blocks: Value | int, size: Value | int) -> Value:
        return base + self.first * blocks * size


class EncodeArguments(NamedTuple, Generic[T]):
    extent: T
    source: T
    source_stride: T
    norm_weight: T  # padded to whole blocks
    records: T


def encode(
    v: Simd, address: Value, first: Value, last: Value, *, encoding: Encoding, width: int, epsilon: float | None
) -> None:
    """A task is a row. It is RMS-normalised first unless `epsilon` is None."""
    arguments = v.record(address, EncodeArguments)
    size, blocks = v.record(arguments.extent, Extent), blocks_in(width)
    for row in v.range(first, last):
        token, number = v.variable(row), v.variable(row // size.group_rows)
        with v.when(size.row_table.differs(0)):
            token.set(v.index(size.row_table, 2 * row))
            number.set(v.index(size.row_table, 2 * row + 1))
        source, group = arguments.source + token.get() * arguments.source_stride, Group.number(v, number.get(), size)
        if epsilon is not None:
            factor = 1.0 / v.sqrt(row_mean(v, source, width, squared=True) + epsilon)
        records = group.records(arguments.records, blocks, encoding.size) + (row - group.first) * encoding.size
        for block in v.range(0, blocks):
            halves = _read_block(v, source, block, width)
            if epsilon is not None:
                weights = _read_block(v, arguments.norm_weight, block, width)
                halves = [x * factor * weight for x, weight in zip(halves, weights, strict=True)]
            write_record(v, encoding, records + block * group.rows * encoding.size, halves)


def row_mean(v: Simd, row: Value, width: int, *, squared: bool, centre: Value | None = None) -> Value:
    totals = [v.variable(v.zeros()) for _ in range(2)]
    for block in v.range(0, blocks_in(width)):
        for total, x in zip(totals, _read_block(v, row, block, width, centre), strict=True):
            total.set(v.fma(x, x, total.get()) if squared else total.get() + x)
    return v.reduce(totals[0].get() + totals[1].get(), Value.__add__) / float(width)


def _read_block(v: Simd, row: Value, block: Value, width: int, centre: Value | None = None) -> list[Value]:
    """A block as two vectors, with zeros past the row's end."""
    columns = [block * BLOCK, block * BLOCK + LANES]
    halves = [v.load_f32(row + column * 4) for column in columns]
    halves = halves if centre is None else [x - centre for x in halves]
    if width % BLOCK == 0:
        return halves
    return [x.where(v.lane_numbers() + c.to(I32) < width, 0.0) for x, c in zip(halves, columns, strict=True)]


def write_record(v: Simd, encoding: Encoding, record: Value, halves: list[Value]) -> None:
    """The one routine that quantises activations."""
    x = joined(halves)
    if not encoding.integer:
        v.store(record, x)
        return
    # Magnitudes compare as integers, where NaN is the largest: it reaches the logits instead of turning into a number.
    peak = v.reduce(x.bitcast(I32) & 0x7FFFFFFF, Value.at_least).bitcast(F32)
    scale = peak * (1 / 127)
    codes = v.nearest(x * (127.0 / peak).where(peak > 1e-30, 0.0))
    v.store(record, codes.to(I8))
    v.store(record + BLOCK, scale)
    for part, start in enumerate(range(0, BLOCK, encoding.part)):
        total = v.reduce(codes.pick(range(start, start + encoding.part)), Value.__add__)
        correction = (total * encoding.sum_factor).to(F32) * scale if encoding.sum_factor else total * -128
        v.store(record + (BLOCK + 4 + 4 * part), correction)
