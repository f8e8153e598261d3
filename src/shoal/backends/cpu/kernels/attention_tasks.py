"""Divides a step's attention into tasks, by chunks of queries and by partitions of the context.

This runs in Python before each step. How the work is divided doesn't affect the result.
"""

import math
from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal.backends.common.sizing import PAGE
from shoal.backends.contract import SEGMENT, Span
from shoal.backends.cpu.kernels.kv_cache import HeadShape
from shoal.backends.cpu.kernels.softmax import state_bytes

T = TypeVar("T")

PARTITION = 4 * SEGMENT
PARTIAL_BYTES = 8 << 20  # for the results of a step's partitions; a span that doesn't fit is divided only by queries
WHOLE = -1  # the `QueryChunk.slot` of a task that takes the whole context

_TILE_MULTIPLE = 12  # a multiple of every lowering's tile of queries
_TASK_QUERIES = 96
_TASK_BYTES = 128 << 10  # for a task's queries and outputs, which are on a stack that may have only 512 KB
_TASKS_PER_THREAD = 4  # a context is split if that is needed to give each thread this many tasks


def max_task_queries(heads: HeadShape) -> int:
    tiles = _TASK_BYTES // ((2 * (heads.size + SEGMENT) + state_bytes(heads)) * _TILE_MULTIPLE)
    return min(_TASK_QUERIES, max(1, tiles) * _TILE_MULTIPLE)


def query_unit(heads: HeadShape) -> int:
    """A task's query count is a multiple of this. A small unit lets threads share a KV head, but compiles slower."""
    return math.gcd(heads.group, 2 if heads.kv_heads <= 2 else _TILE_MULTIPLE)


def partial_slots(heads: HeadShape) -> int:
    """How many slots each KV head has. A slot holds one query's softmax state for one partition."""
    return PARTIAL_BYTES // (heads.kv_heads * state_bytes(heads))


class QueryRun(NamedTuple):
    """Consecutive rows of a span that have queries."""

    row: int
    rows: int
    position: int  # of the first
    end: int  # as in `QueryChunk`


# Runs whose queries may go into one task, because their sequences start with the same pages. Those that share the most
# are neighbours.
Family = list[QueryRun]


class QueryChunk(NamedTuple, Generic[T]):
    """Consecutive queries, as int32. For each KV head, query q is head q % group of the row `order[q // group]`."""

    first: T
    queries: T
    end: T  # in an encoder, the span's end position; in a decoder, the end of an image that the queries see whole, or 0
    slot: T  # where the first query's partial result goes, or `WHOLE` if the task takes every partition
    partition: T  # the first position of the task's partition, or 0 if it takes every one


class SplitQuery(NamedTuple, Generic[T]):
    """A query whose partitions were separate tasks, as int32. Their results are in slots range(start, stop, step)."""

    query: T
    start: T
    stop: T
    step: T


class TaskTable:
    """A table of int32 entries, and their count, at fixed addresses."""

    def __init__(self, fields: Sequence[str], capacity: int) -> None:
        self._fields = len(fields)
        self.entries, self.count = np.zeros(self._fields * capacity, np.int32), np.zeros(1, np.int64)

    def set(self, entries: "array[int]") -> None:
        self.entries[: len(entries)] = entries
        self.count[0] = len(entries) // self._fields


def query_families(
    spans: Sequence[Span], counts: Sequence[int], *, causal: bool, bidirectional_images: bool
) -> list[Family]:
    """Group a step's queries. Each span has them for its last `count` tokens, in consecutive rows."""
    families: list[Family] = []
    sharing: dict[tuple[int, ...], list[tuple[array[int], QueryRun]]] = {}  # by the pages of the first segment
    row = 0
    for span, count in zip(spans, counts, strict=True):
        end = span.start + len(span.tokens)
        run, row = QueryRun(row, count, end - count, 0 if causal else end), row + count
        if bidirectional_images and span.images:
            families += ([each] for each in _cut_at_images(span, run) if each.rows > 0)
        elif count and span.start >= SEGMENT and len(spans) > 1:
            pages = array("i", span.pages[0])
            sharing.setdefault(tuple(pages[: SEGMENT // PAGE]), []).append((pages, run))
        elif count:
            families.append([run])
    return families + [[run for _, run in sorted(members)] for members in sharing.values()]


def _cut_at_images(span: Span, run: QueryRun) -> list[QueryRun]:
    """A run for each image and for the text around them. Those before the run's first position have no rows."""
    edges = [span.start + edge for each in span.images for edge in (each.offset, each.offset + len(each.rows))]
    pieces = pairwise(max(edge, run.position) for edge in (span.start, *edges, run.position + run.rows))
    return [
        QueryRun(run.row + start - run.position, stop - start, start, stop if index % 2 else 0)
        for index, (start, stop) in enumerate(pieces)
    ]


class QueryChunks:
    """The task tables of the kernels `attention` and `merge_partitions`. An entry is one task for each KV head."""

    def __init__(self, heads: HeadShape, step_tokens: int, threads: int, window: int | None = None) -> None:
        self._heads, self._threads, self._window = heads, threads, window
        self._unit, self._max_queries, self._slots = query_unit(heads), max_task_queries(heads), partial_slots(heads)
        self.order = np.zeros(step_tokens, np.int32)  # the rows, with each family's together
        self.chunks = TaskTable(QueryChunk._fields, (step_tokens * heads.group + self._slots) // self._unit)
        self.split_queries = TaskTable(SplitQuery._fields, step_tokens * heads.group)

    def load(self, families: Sequence[Family]) -> None:
        counts = [sum(run.rows for run in family) * self._heads.group for family in families]  # of queries
        splits, unit = self._splits(families, counts), self._unit
        # Each task reads its whole context or partition, so make tasks as large as possible with one for each thread.
        total = sum(counts) + sum(counts[index] * (len(starts) - 1) for index, starts in splits.items())
        most = min(self._max_queries, max(1, -(-total * self._heads.kv_heads // (unit * self._threads))) * unit)
        order, chunks, split_queries, slot = array("i"), array("i"), array("i"), 0
        for index, (family, queries) in enumerate(zip(families, counts, strict=True)):
            base, end, size = len(order) * self._heads.group, family[0].end, _even_size(queries, most, unit)
            for run in family:
                order.extend(range(run.row, run.row + run.rows))
            if index not in splits:
                for first in range(0, queries, size):
                    chunks.extend((base + first, min(size, queries - first), end, WHOLE, 0))
                continue
            first_slot = slot
            for partition in splits[index]:
                for first in range(0, queries, size):
                    chunks.extend((base + first, min(size, queries - first), end, slot + first, partition))
                slot += queries
            for query in range(queries):
                split_queries.extend((base + query, first_slot + query, slot, queries))
        self.order[: len(order)] = order
        self.chunks.set(chunks)
        self.split_queries.set(split_queries)

    def _splits(self, families: Sequence[Family], counts: Sequence[int]) -> dict[int, range]:
        """The families that would leave threads idle unless split: by each one's index, where its partitions start."""
        splits: dict[int, range] = {}
        if self._threads == 1 or all(run.position < PARTITION for family in families for run in family):
            return splits
        contexts = [self._context(family) for family in families]
        work = [queries * len(context) for queries, context in zip(counts, contexts, strict=True)]
        task_limit, free = sum(work) * self._heads.kv_heads / (_TASKS_PER_THREAD * self._threads), self._slots
        for index in sorted(range(len(families)), key=work.__getitem__, reverse=True):
            context, queries = contexts[index], counts[index]
            starts = range(context.start // PARTITION * PARTITION, context.stop, PARTITION)
            is_large = work[index] / -(-queries // self._max_queries) > task_limit
            if is_large and len(starts) > 1 and queries * len(starts) <= free and not families[index][0].end:
                splits[index], free = starts, free - queries * len(starts)
        return splits

    def _context(self, family: Family) -> range:
        """The positions that a decoder's queries see."""
        first = max(0, min(run.position for run in family) + 1 - self._window) if self._window else 0
        return range(first, max(run.position + run.rows for run in family))


def _even_size(queries: int, most: int, unit: int) -> int:
    """A size that divides queries into the fewest chunks, about equally, and into whole tiles if it can."""
    if queries <= most:
        return queries
    multiple = unit if most % _TILE_MULTIPLE else _TILE_MULTIPLE
    return -(-queries // (-(-queries // most) * multiple)) * multiple
