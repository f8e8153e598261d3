"""Quantises activations for a matmul, with the preceding RMS norm fused in.

A step's rows are split into groups of at most 64, and a group's activation blocks are laid out as [block][token].
A group stays in the L2 cache while it is multiplied with every panel.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.packing.formats import BLOCK, CORRECTIONS, ActivationFormat, blocks_in
from shoal.jit.code import F32, I8, I16, I32, Value, concat
from shoal.jit.simd import LANES, ROUNDING_MAGIC, ROUNDING_MAGIC_BITS, Simd

T = TypeVar("T")

MAX_GROUP_ROWS = 64


class RowLayout(NamedTuple, Generic[T]):
    """How many rows a step has, and how they are grouped."""

    rows: T
    groups: T
    group_rows: T
    # Rows that are sorted by expert have groups of uneven size, and these tables of int32. Otherwise they are 0.
    group_table: T  # for each group: its first row, its row count and its expert
    row_table: T  # for each row: the token that it copies, and its group


def row_layout(rows: int) -> RowLayout[int]:
    groups = -(-rows // MAX_GROUP_ROWS)
    group_rows = -(-rows // (8 * groups)) * 8 if rows else 0  # whole tiles
    return RowLayout(rows, -(-rows // group_rows) if rows else 0, group_rows, 0, 0)


@dataclass(frozen=True)
class RowGroup:
    """The rows that one matmul task works on. They all use the same expert."""

    first: Value  # row
    rows: Value
    expert: Value

    @staticmethod
    def at(v: Simd, index: Value, layout: RowLayout[Value]) -> "RowGroup":
        first = index * layout.group_rows
        fields = [v.variable(first), v.variable((layout.rows - first).at_most(layout.group_rows)), v.variable(0)]
        with v.when(layout.group_table.differs(0)):
            for offset, field in enumerate(fields):
                field.set(v.load_index(layout.group_table, 3 * index + offset))
        return RowGroup(*(field.get() for field in fields))

    def of_head(self, head: Value, heads: int) -> "RowGroup":
        """One head's part of the group. Heads' activations follow one another in memory, like their weights."""
        return RowGroup(self.first * heads + head * self.rows, self.rows, head)

    def activations_at(self, base: Value, blocks: Value | int, block_bytes: Value | int) -> Value:
        """Where the group's activation blocks start."""
        return base + self.first * blocks * block_bytes


class NormWeights(NamedTuple, Generic[T]):
    weights: T  # padded to whole blocks: the model's own, and then each adapter's
    stride: T
    numbers: T  # int32: each row's adapter plus one, or 0; or no address, if no adapter has weights of its own


def norm_weight_of(v: Simd, address: Value, row: Value) -> Value:
    """Where a row's weight is, given a `NormWeights`."""
    table = v.load_struct(address, NormWeights)
    weight = v.variable(table.weights)
    with v.when(table.numbers.differs(0)):
        weight.set(table.weights + v.load_index(table.numbers, row) * table.stride)
    return weight.get()


class QuantiseArguments(NamedTuple, Generic[T]):
    row_layout: T
    source: T
    source_stride: T
    norm_weights: T
    out: T


def quantise_rows(
    v: Simd,
    address: Value,
    first: Value,
    last: Value,
    *,
    format: ActivationFormat,
    width: int,
    heads: int,
    epsilon: float | None,
) -> None:
    """A task is one head's `width` columns of a row. Unless `epsilon` is None, an RMS norm comes first."""
    arguments = v.load_struct(address, QuantiseArguments)
    layout, blocks = v.load_struct(arguments.row_layout, RowLayout), blocks_in(width)
    for task in v.range(first, last):
        row, head = task // heads, task % heads
        token, group_index = v.variable(row), v.variable(row // layout.group_rows)
        with v.when(layout.row_table.differs(0)):
            token.set(v.load_index(layout.row_table, 2 * row))
            group_index.set(v.load_index(layout.row_table, 2 * row + 1))
        source = arguments.source + token.get() * arguments.source_stride + head * (4 * width)
        group = RowGroup.at(v, group_index.get(), layout)
        if epsilon is not None:
            inverse_rms = 1.0 / v.sqrt(row_mean(v, source, width, squared=True) + epsilon)
            norm_weight = norm_weight_of(v, arguments.norm_weights, token.get())
        out = group.of_head(head, heads).activations_at(arguments.out, blocks, format.block_bytes)
        out += (row - group.first) * format.block_bytes
        for block in v.range(0, blocks):
            halves = _read_block(v, source, block, width)
            if epsilon is not None:
                weights = _read_block(v, norm_weight, block, width)
                halves = [x * inverse_rms * weight for x, weight in zip(halves, weights, strict=True)]
            store_activation_block(v, format, out + block * group.rows * format.block_bytes, halves)


def row_mean(v: Simd, row: Value, width: int, *, squared: bool, centre: Value | None = None) -> Value:
    """The mean of a row's values or of their squares, after subtracting `centre`."""
    totals = [v.variable(v.zeros()) for _ in range(2)]
    for block in v.range(0, blocks_in(width)):
        for total, x in zip(totals, _read_block(v, row, block, width, centre), strict=True):
            total.set(v.fma(x, x, total.get()) if squared else total.get() + x)
    return v.reduce(totals[0].get() + totals[1].get(), Value.__add__) / float(width)


def _read_block(v: Simd, row: Value, block: Value, width: int, centre: Value | None = None) -> list[Value]:
    """One block of a row as two vectors, with zeros past the row's end."""
    columns = [block * BLOCK, block * BLOCK + LANES]
    halves = [v.load_f32(row + column * 4) for column in columns]
    halves = halves if centre is None else [x - centre for x in halves]
    if width % BLOCK == 0:
        return halves
    return [x.where(v.lane_numbers() + c.to(I32) < width, 0.0) for x, c in zip(halves, columns, strict=True)]


def store_activation_block(v: Simd, format: ActivationFormat, out: Value, halves: list[Value]) -> None:
    """Store 32 activations, given as two vectors. All quantisation of activations goes through here."""
    x = concat(halves)
    if not format.integer:
        v.store(out, x)
        return
    # As integers NaN is the largest magnitude, so it propagates through the scale to the logits.
    absmax = v.reduce(x.bitcast(I32) & 0x7FFFFFFF, Value.at_least).bitcast(F32)
    scale = ((absmax * (1 / format.largest)).bitcast(I32) & -4).bitcast(F32)  # so scale x ROUNDING_MAGIC is exact
    codes = v.round_to_int(x * (float(format.largest) / absmax).where(absmax > 1e-30, 0.0))
    if format.is_wide:
        v.store(out, codes.to(I16))
        v.store(out + 2 * BLOCK, scale)
        return
    v.store(out, codes.to(I8))
    v.store(out + BLOCK, scale)
    v.store(out + (BLOCK + 4), scale * -ROUNDING_MAGIC)
    for sub_block, start in enumerate(range(0, BLOCK, format.sub_block_columns)):
        total = v.reduce(codes.shuffle(range(start, start + format.sub_block_columns)), Value.__add__)
        if format.sum_factor:
            correction = total.to(F32) * float(format.sum_factor) * scale
        else:
            correction = ROUNDING_MAGIC_BITS - total * format.zero_point
        v.store(out + (CORRECTIONS + 4 * sub_block), correction)
