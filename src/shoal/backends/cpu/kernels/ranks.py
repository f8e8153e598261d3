"""Gathers the results of a tensor split's ranks, and puts their columns in place."""

from typing import Generic, NamedTuple, TypeVar

from shoal.backends.cpu.formats import LINE
from shoal.backends.cpu.kernels.quantise import RowGroup, RowLayout
from shoal.backends.jit.code import I32, Value
from shoal.backends.jit.simd import LANES, Simd

T = TypeVar("T")


class GatherArguments(NamedTuple, Generic[T]):
    attempt: T  # a `GatherAttempt`'s function, or 0
    state: T
    fallback: T  # a kernel that calls `all_gather`
    has_failed: T  # the address of a flag
    parts: T  # for each rank: its rows' address, the address of their count, and their stride


def gather(v: Simd, address: Value, first: Value, last: Value, *, ranks: int) -> None:
    """All tasks at once. With none, or after a failure, there is no gather."""
    arguments = v.load_struct(address, GatherArguments)
    parts, is_done = v.scratch(16 * ranks), v.scratch(8)
    with v.when((last > 0) & v.load(arguments.has_failed).equals(0)):
        v.store(is_done, v.constant(0))
        for rank in v.range(0, ranks):
            data, count, stride = (v.load(arguments.parts + 24 * rank + at) for at in (0, 8, 16))
            v.store(parts + 16 * rank, data)
            v.store(parts + 16 * rank + 8, v.load(count) * stride)
        with v.when(arguments.attempt.differs(0)):
            v.call(arguments.attempt, arguments.state, parts, is_done)
        with v.when(v.load(is_done).equals(0)):
            v.call(arguments.fallback, 0, first, last)


class Piece(NamedTuple, Generic[T]):
    """A run of one rank's columns. All but the address are bytes for each row, in multiples of 4."""

    source: T
    source_stride: T
    source_offset: T
    out_offset: T
    size: T


class JoinArguments(NamedTuple, Generic[T]):
    row_layout: T
    pieces: T
    piece_count: T
    out: T
    out_stride: T


def join(v: Simd, address: Value, first: Value, last: Value, *, grouped: bool) -> None:
    """A task is one piece of a row, or if `grouped` of a group's activation blocks, which lie as [block][token]."""
    arguments = v.load_struct(address, JoinArguments)
    layout = v.load_struct(arguments.row_layout, RowLayout)
    for task in v.range(first, last):
        piece = v.load_struct(arguments.pieces + task % arguments.piece_count * (8 * len(Piece._fields)), Piece)
        row, rows = task // arguments.piece_count, v.constant(1)
        if grouped:
            group = RowGroup.at(v, row, layout)
            row, rows = group.first, group.rows
        source = piece.source + row * piece.source_stride + rows * piece.source_offset
        out, size = arguments.out + row * arguments.out_stride + rows * piece.out_offset, rows * piece.size
        for at in v.range(0, size & -LINE, LINE):
            v.store(out + at, v.load(source + at, I32, LANES))
        for at in v.range(size & -LINE, size, 4):
            v.store(out + at, v.load(source + at, I32))
