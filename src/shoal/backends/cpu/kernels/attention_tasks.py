"""Divides a step's attention into tasks, by chunks of queries and by partitions of the context.

This runs in Python before each step. How the work is divided doesn't affect the result.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shoal.backends.contract import SEGMENT, Span
from shoal.backends.cpu.kernels.kv_cache import HeadShape
from shoal.backends.jit.simd import LANES

T = TypeVar("T")

PARTITION = 4 * SEGMENT
PARTIAL_BYTES = 8 << 20  # for the results of a step's partitions; a span that doesn't fit is divided only by queries
WHOLE = -1  # the `QueryChunk.slot` of a task that takes the whole context

_TILE_MULTIPLE = 12  # a multiple of every lowering's `float_tile`
_TASK_QUERIES = 96
_TASK_BYTES = 128 << 10  # for a task's queries and outputs, which are on a stack that may have only 512 KB
_TASKS_PER_THREAD = 4  # a context is split if that is needed to give each thread this many tasks


def softmax_state_bytes(heads: HeadShape) -> int:
    """The size of one query's online softmax for one partition, in whole cache lines."""
    return 4 * LANES * (2 + -(-heads.value_size // LANES))


def max_task_queries(heads: HeadShape) -> int:
    tiles = _TASK_BYTES // ((4 * heads.size + softmax_state_bytes(heads)) * _TILE_MULTIPLE)
    return min(_TASK_QUERIES, max(1, tiles) * _TILE_MULTIPLE)


def query_unit(heads: HeadShape) -> int:
    """A task's query count is a multiple of this. A small unit lets threads share a KV head, but compiles slower."""
    return math.gcd(heads.group, 2 if heads.kv_heads <= 2 else _TILE_MULTIPLE)


def partial_slots(heads: HeadShape) -> int:
    """How many slots each KV head has. A slot holds one query's softmax state for one partition."""
    return PARTIAL_BYTES // (heads.kv_heads * softmax_state_bytes(heads))


class QueryChunk(NamedTuple, Generic[T]):
    """Consecutive queries of a span, as int32. For each KV head, query q is head q % group of token q // group."""

    row: T  # the span's first row
    first: T  # the chunk's first query
    queries: T
    end: T  # in an encoder, the span's end position; in a decoder, the end of an image that the queries see whole, or 0
    slot: T  # where the first query's partial result goes, or `WHOLE` if the task takes every partition
    partition: T  # unless `slot` is `WHOLE`, the first position of the task's partition


class SplitQuery(NamedTuple, Generic[T]):
    """A query whose partitions were separate tasks, as int32. Their results are in slots range(start, stop, step)."""

    row: T
    query: T  # within its span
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


class QueryChunks:
    """The task tables of the kernels `attention` and `merge_partitions`. An entry is one task for each KV head."""

    def __init__(
        self,
        heads: HeadShape,
        step_tokens: int,
        threads: int,
        *,
        window: int | None = None,
        causal: bool = True,
        bidirectional_images: bool = False,
    ) -> None:
        self._window, self._causal, self._bidirectional_images = window, causal, bidirectional_images
        self._heads, self._threads, self._unit, self._max_queries = (
            heads,
            threads,
            query_unit(heads),
            max_task_queries(heads),
        )
        self._slots = partial_slots(heads)
        self.chunks = TaskTable(QueryChunk._fields, (step_tokens * heads.group + self._slots) // self._unit)
        self.split_queries = TaskTable(SplitQuery._fields, step_tokens * heads.group)

    def load(self, spans: Sequence[Span], tokens: int) -> None:
        group, splits = self._heads.group, self._splits(spans)
        # Each task reads its whole context or partition, so make tasks as large as possible with one for each thread.
        tokens += sum(len(spans[index].tokens) * (len(starts) - 1) for index, starts in splits.items())
        units = tokens * group * self._heads.kv_heads // self._unit
        size = min(self._max_queries, max(1, -(-units // self._threads)) * self._unit)
        chunks, split_queries, row, slot = array("i"), array("i"), 0, 0
        for index, span in enumerate(spans):
            if index in splits:
                queries, first_slot = len(span.tokens) * group, slot
                for partition in splits[index]:
                    for first in range(0, queries, size):
                        chunks.extend((row, first, min(size, queries - first), 0, slot + first, partition))
                    slot += queries
                for query in range(queries):
                    split_queries.extend((row, query, first_slot + query, slot, queries))
            else:
                for start, stop, end in self._runs(span):
                    for first in range(start * group, stop * group, size):
                        chunks.extend((row, first, min(size, stop * group - first), end, WHOLE, 0))
            row += len(span.tokens)
        self.chunks.set(chunks)
        self.split_queries.set(split_queries)

    def _splits(self, spans: Sequence[Span]) -> dict[int, range]:
        """The spans that would leave threads idle unless split: for each one's index, where its partitions start."""
        splits: dict[int, range] = {}
        if self._threads == 1 or not self._causal or all(span.start < PARTITION for span in spans):
            return splits
        firsts = [max(0, span.start + 1 - self._window) if self._window else 0 for span in spans]
        ends = [span.start + len(span.tokens) for span in spans]
        work = [len(span.tokens) * (end - first) for span, first, end in zip(spans, firsts, ends, strict=True)]
        task_limit, free = sum(work) * self._heads.kv_heads / (_TASKS_PER_THREAD * self._threads), self._slots
        for index in sorted(range(len(spans)), key=work.__getitem__, reverse=True):
            if work[index] <= task_limit:
                break
            starts = range(firsts[index] // PARTITION * PARTITION, ends[index], PARTITION)
            queries = len(spans[index].tokens) * self._heads.group
            if (
                queries <= self._max_queries
                and len(starts) > 1
                and queries * len(starts) <= free
                and not spans[index].images
            ):
                splits[index], free = starts, free - queries * len(starts)
        return splits

    def _runs(self, span: Span) -> Iterator[tuple[int, int, int]]:
        """(start, stop, end) for each run of a span's tokens that have the same `QueryChunk.end`."""
        start = 0
        if self._bidirectional_images:
            for image in span.images:
                yield start, image.offset, 0
                start = image.offset + len(image.rows)
                yield image.offset, start, span.start + start
        yield start, len(span.tokens), 0 if self._causal else span.start + len(span.tokens)
