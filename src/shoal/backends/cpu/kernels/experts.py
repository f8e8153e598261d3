"""Sorts a step's tokens by the experts that the router chose, and combines the experts' results.

An *assignment* is one token with one of its chosen experts, numbered token x active + rank. Sorted by expert,
assignments are the rows that the ordinary matmul kernels work on. A token's results are added in order of rank, so
they don't depend on the other tokens in the batch.
"""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK
from shoal.backends.cpu.kernels.gemm.quantise import MAX_GROUP_ROWS, RowLayout
from shoal.backends.jit.code import F32, I32, Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class Routing(NamedTuple, Generic[T]):
    """The first three are arrays with an entry for each assignment."""

    experts: T  # int32
    weights: T  # float32
    rows: T  # int32: its row once sorted
    tokens: T  # the address of the step's token count
    row_layout: T  # of the sorted rows


def sort_by_expert(v: Simd, address: Value, first: Value, last: Value, *, experts: int, active: int) -> None:
    """One task: a counting sort of all assignments, which also cuts each expert's rows into groups."""
    routing = v.load_struct(address, Routing)
    layout, count = v.load_struct(routing.row_layout, RowLayout), v.load(routing.tokens) * active
    counts, first_rows, first_groups = (v.scratch(8 * experts) for _ in range(3))
    for expert in v.range(0, experts):
        v.store(counts + expert * 8, v.constant(0))
    for assignment in v.range(0, count):
        at = counts + v.load_index(routing.experts, assignment) * 8
        v.store(at, v.load(at) + 1)
    row, group = v.variable(0), v.variable(0)
    for expert in v.range(0, experts):
        rows = v.load(counts + expert * 8)
        for table, value in ((counts, v.constant(0)), (first_rows, row.get()), (first_groups, group.get())):
            v.store(table + expert * 8, value)
        for start in v.range(0, rows, MAX_GROUP_ROWS):
            for offset, value in enumerate((row.get() + start, (rows - start).at_most(MAX_GROUP_ROWS), expert)):
                v.store(layout.group_table + group.get() * 12 + 4 * offset, value.to(I32))
            group.set(group.get() + 1)
        row.set(row.get() + rows)
    for assignment in v.range(0, count):
        entry = v.load_index(routing.experts, assignment) * 8
        earlier_rows = v.load(counts + entry)
        sorted_row = v.load(first_rows + entry) + earlier_rows
        v.store(counts + entry, earlier_rows + 1)
        v.store(routing.rows + assignment * 4, sorted_row.to(I32))
        v.store(layout.row_table + sorted_row * 8, (assignment // active).to(I32))
        v.store(
            layout.row_table + sorted_row * 8 + 4,
            (v.load(first_groups + entry) + earlier_rows // MAX_GROUP_ROWS).to(I32),
        )
    v.store(routing.row_layout + 8 * RowLayout._fields.index("rows"), count)
    v.store(routing.row_layout + 8 * RowLayout._fields.index("groups"), group.get())


class CombineArguments(NamedTuple, Generic[T]):
    routing: T
    results: T  # a row for each assignment, sorted
    blocks: T
    out: T
    stride: T  # also of the results
    residual: T  # or 0
    residual_stride: T


def combine(v: Simd, address: Value, first: Value, last: Value, *, active: int) -> None:
    """The weighted sum of each token's expert outputs, plus the residual. A task is one block of a token."""
    arguments = v.load_struct(address, CombineArguments)
    routing = v.load_struct(arguments.routing, Routing)
    for task in v.range(first, last):
        token, offset = task // arguments.blocks, task % arguments.blocks * (4 * BLOCK)
        total, at = v.variable(v.zeros(BLOCK)), token * arguments.stride + offset
        for assignment in v.range(token * active, (token + 1) * active):
            result = v.load_f32(
                arguments.results + v.load_index(routing.rows, assignment) * arguments.stride + offset, BLOCK
            )
            total.set(v.fma(result, v.load(routing.weights + assignment * 4, F32), total.get()))
        with v.when(arguments.residual.differs(0)):
            total.set(total.get() + v.load_f32(arguments.residual + token * arguments.residual_stride + offset, BLOCK))
        v.store(arguments.out + at, total.get())
