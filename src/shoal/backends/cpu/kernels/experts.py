"""Routing for a mixture of experts: choose, sort a step's tokens by expert, and add the results up again.

A *pick* is one of a token's chosen experts, numbered token x active + rank. Sorted by expert, picks are the rows that
the ordinary products work on. A token's results are added in the order of rank, so its company changes no bit.
"""

import math
from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import BLOCK
from shoal.backends.cpu.kernels.gemm.quantise import GROUP, Extent
from shoal.backends.jit.code import F32, I32, Value
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class Picks(NamedTuple, Generic[T]):
    experts: T  # int32
    shares: T  # float32
    rows: T  # int32: where each lies once sorted
    tokens: T  # the address of their count
    extent: T  # of the sorted rows


class ChooseArguments(NamedTuple, Generic[T]):
    picks: T
    scores: T  # overwritten
    stride: T


def choose(v: Simd, address: Value, first: Value, last: Value, *, experts: int, active: int, normalised: bool) -> None:
    """A task is a token. Of equal scores the first wins."""
    arguments = v.record(address, ChooseArguments)
    picks = v.record(arguments.picks, Picks)
    for token in v.range(first, last):
        scores, shares = arguments.scores + token * arguments.stride, picks.shares + token * (4 * active)
        for rank in v.range(0, active):
            best, highest = v.variable(0), v.variable(v.load(scores, F32))
            for expert in v.range(1, experts):
                score = v.load(scores + expert * 4, F32)
                best.set(expert.where(score > highest.get(), best.get()))
                highest.set(highest.get().at_least(score))
            v.store(picks.experts + (token * active + rank) * 4, best.get().to(I32))
            v.store(shares + rank * 4, highest.get())
            v.store(scores + best.get() * 4, v.constant(-math.inf, F32))
        peak, total = v.load(shares, F32), v.variable(v.constant(0.0, F32))
        for base, count in [(shares, active)] if normalised else [(shares, active), (scores, experts)]:
            for place in v.range(base, base + 4 * count, 4):
                weight = v.exp2(((v.load(place, F32) - peak) * math.log2(math.e)).at_least(-100.0).splat(1)).lane(0)
                v.store(place, weight)
                total.set(total.get() + weight)
        for place in v.range(shares, shares + 4 * active, 4):
            v.store(place, v.load(place, F32) / total.get())


def sort(v: Simd, address: Value, first: Value, last: Value, *, experts: int, active: int) -> None:
    """One task: a counting sort of all picks, which also cuts each expert's rows into groups."""
    picks = v.record(address, Picks)
    size, count = v.record(picks.extent, Extent), v.load(picks.tokens) * active
    counts, first_rows, first_groups = (v.scratch(8 * experts) for _ in range(3))
    for expert in v.range(0, experts):
        v.store(counts + expert * 8, v.constant(0))
    for pick in v.range(0, count):
        place = counts + v.index(picks.experts, pick) * 8
        v.store(place, v.load(place) + 1)
    row, group = v.variable(0), v.variable(0)
    for expert in v.range(0, experts):
        rows = v.load(counts + expert * 8)
        for table, value in ((counts, v.constant(0)), (first_rows, row.get()), (first_groups, group.get())):
            v.store(table + expert * 8, value)
        for start in v.range(0, rows, GROUP):
            for offset, value in enumerate((row.get() + start, (rows - start).at_most(GROUP), expert)):
                v.store(size.group_table + group.get() * 12 + 4 * offset, value.to(I32))
            group.set(group.get() + 1)
        row.set(row.get() + rows)
    for pick in v.range(0, count):
        entry = v.index(picks.experts, pick) * 8
        before = v.load(counts + entry)
        own = v.load(first_rows + entry) + before
        v.store(counts + entry, before + 1)
        v.store(picks.rows + pick * 4, own.to(I32))
        v.store(size.row_table + own * 8, (pick // active).to(I32))
        v.store(size.row_table + own * 8 + 4, (v.load(first_groups + entry) + before // GROUP).to(I32))
    v.store(picks.extent + 8 * Extent._fields.index("rows"), count)
    v.store(picks.extent + 8 * Extent._fields.index("groups"), group.get())


class CombineArguments(NamedTuple, Generic[T]):
    picks: T
    results: T  # a row for each pick, sorted
    blocks: T
    out: T
    residual: T  # or 0
    stride: T


def combine(v: Simd, address: Value, first: Value, last: Value, *, active: int) -> None:
    """A task is a token."""
    arguments = v.record(address, CombineArguments)
    picks = v.record(arguments.picks, Picks)
    for token in v.range(first, last):
        for offset in v.range(0, arguments.blocks * (4 * BLOCK), 4 * BLOCK):
            total, place = v.variable(v.zeros(BLOCK)), token * arguments.stride + offset
            for pick in v.range(token * active, (token + 1) * active):
                result = v.load_f32(arguments.results + v.index(picks.rows, pick) * arguments.stride + offset, BLOCK)
                total.set(v.fma(result, v.load(picks.shares + pick * 4, F32), total.get()))
            with v.when(arguments.residual.differs(0)):
                total.set(total.get() + v.load_f32(arguments.residual + place, BLOCK))
            v.store(arguments.out + place, total.get())
