"""Contexts of several partitions, which a decode step splits among threads, and which sequences may share."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Span
from shoal.backends.cpu.batch import Batch
from shoal.backends.cpu.kernels.attention_tasks import WHOLE, QueryChunk, QueryChunks, partial_slots, query_families
from shoal.backends.cpu.kernels.kv_cache import HeadShape
from shoal.backends.cpu.program import Program
from shoal.backends.cpu.recorder import Recorder
from shoal.backends.cpu.threads import ThreadPool
from shoal.backends.packing.weights import PackedWeights
from shoal.jit.compiler import Compiler
from shoal.models.parts import Attention, Heads
from tests.backends.cpu.kernels.test_attention import TOLERANCES
from tests.backends.cpu.support import TARGETS, assert_close, one_layer_model

LENGTH, PAGES = 1600, 100
PLAIN = Heads(count=6, kv_count=2, size=24, scale=0.3)


def attend(heads, inputs, steps, threads):
    """Each step has (start, stop, page table, first row of `inputs`) for each span. Gives its outputs and tasks."""
    model = one_layer_model(Attention(heads=heads, query=None, key=None, value=None, output=None))
    compiler, program = Compiler(TARGETS[0]), Program()
    batch = Batch(model, range(1), Capacity(20 * PAGES, LENGTH, LENGTH, window_limit=0), threads)
    ops = Recorder(compiler, program, PackedWeights([]), batch)
    buffers = [ops.buffer(batch.all_rows, x.shape[1]) for x in inputs]
    out, calls = ops.attention(*buffers, heads, 0), program.end()
    chunks = batch.query_chunks(heads, batch.all_rows)
    with closing(ThreadPool(compiler, threads)) as pool:
        for step in steps:
            batch.load([Span(a, [0] * (b - a), [pages], None) for a, b, pages, _ in step])
            rows = [row for a, b, _, first in step for row in range(first, first + b - a)]
            for buffer, x in zip(buffers, inputs, strict=True):
                buffer.view()[: len(rows)] = x[rows]
            out.view()[:] = np.nan
            pool.run(calls)
            yield rows, out.view()[: len(rows)].copy(), entries(chunks)


def last_rows_in_float64(heads, inputs, count):
    query, key, value = (x.reshape(LENGTH, -1, heads.size) for x in inputs)
    key, value = (x.astype(np.float64).repeat(heads.count // heads.kv_count, axis=1) for x in (key, value))
    scores = np.einsum("thd,shd->hts", query[-count:], key) * heads.scale
    distance = np.subtract.outer(range(LENGTH - count, LENGTH), range(LENGTH))
    scores[:, (distance < 0) | (distance >= (heads.window or LENGTH))] = -np.inf
    weights = np.exp(scores)
    sums = weights.sum(axis=2, keepdims=True) + (np.exp(heads.sinks.dense()).reshape(-1, 1, 1) if heads.sinks else 0)
    return np.einsum("hts,shd->thd", weights / sums, value).reshape(count, -1)


@pytest.mark.parametrize("kind", ["f16", "q8_0 with a window and sinks"])
def test_a_split_context_gives_the_bits_of_one_prefill(make, kind):
    heads = PLAIN if kind == "f16" else replace(PLAIN, kv_type="q8_0", window=513, sinks=make.vector(6))
    inputs = [3 * make.rng.standard_normal((LENGTH, count * 24), np.float32) for count in (6, 2, 2)]
    [(_, expected, _)] = attend(heads, inputs, [[(0, LENGTH, range(PAGES), 0)]], threads=1)
    assert_close(expected[-80:], last_rows_in_float64(heads, inputs, 80), 4 * TOLERANCES[heads.kv_type])
    # Around the ends of partitions, for the last position and for the window's first.
    cuts = [0, 510, 511, 512, 513, 514, 1020, 1027, 1028, 1151, 1153, 1535, 1536, 1537, 1568, 1599, 1600]
    other = [0, 1, 2, 600, 601, 603, 604, 1023, 1024, 1025, 1026, 1030, 1530, 1540, 1541]
    spans = list(pairwise(cuts))
    steps = [*zip(spans, pairwise(other), strict=False), *([span] for span in spans[len(other) - 1 :])]
    steps = [[(a, b, range(own, 2 * PAGES, 2), a) for own, (a, b) in enumerate(step)] for step in steps]
    for threads in (2, 16):
        results = list(attend(heads, inputs, steps, threads))
        assert all(np.array_equal(actual, expected[rows]) for rows, actual, _ in results)
        assert sum(any(chunk.slot != WHOLE for chunk in chunks) for _, _, chunks in results) >= 6


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("window", [None, 300])
def test_sequences_that_share_pages_have_the_bits_that_each_has_alone(make, window, threads):
    heads, trunk = replace(PLAIN, window=window), list(range(PAGES))
    inputs = [3 * make.rng.standard_normal((2 * LENGTH, count * 24), np.float32) for count in (6, 2, 2)]
    # Where each leaves the trunk, and the tokens that it has then and in the last step. The last has no pages of it.
    branches = [(1296, 1, 1), (640, 200, 1), (1296, 9, 30), (1280, 0, 2), (144, 700, 1), (1296, 140, 1), (0, 600, 3)]
    setup, last = [[(0, 1296, trunk, 0)]], []
    for index, (fork, earlier, count) in enumerate(branches, 1):
        pages, first = trunk[: fork // 16] + list(range(index * PAGES, (index + 1) * PAGES)), LENGTH + 7 * index
        setup += [[(fork, fork + earlier, pages, first)]] if earlier else []
        last.append((fork + earlier, fork + earlier + count, pages, first + earlier))
    *_, (_, together, chunks) = attend(heads, inputs, [*setup, last], threads)
    alone = [rows for _, rows, _ in attend(heads, inputs, setup + [[each] for each in last], 1)][len(setup) :]
    assert np.array_equal(together, np.vstack(alone))
    assert max(chunk.queries for chunk in chunks) > 3 * 15  # which is half of the longest span


def test_a_prefix_that_16_sequences_share_is_in_one_task_for_each_head():
    chunks = chunks_for(HeadShape(32, 1, 64), 2, [2048] * 16, shared_pages=128)
    assert [(chunk.queries, chunk.slot) for chunk in chunks] == [(16, WHOLE)]


def entries(chunks):
    table = chunks.chunks.entries.reshape(-1, len(QueryChunk._fields))
    return [QueryChunk(*entry) for entry in table[: chunks.chunks.count[0]].tolist()]


def chunks_for(heads, threads, starts, window=None, shared_pages=0):
    chunks = QueryChunks(heads, step_tokens=16, threads=threads, window=window)
    spans = [Span(start, [0], [[*range(shared_pages), 1000 + own]], None) for own, start in enumerate(starts)]
    chunks.load(query_families(spans, [1] * len(spans), causal=True, bidirectional_images=False))
    return entries(chunks)


@pytest.mark.parametrize(
    ("kv_heads", "group", "threads", "position", "tasks"),
    [
        (1, 8, 4, 100, 4),
        (2, 4, 8, 100, 4),
        (2, 4, 2, 100, 2),
        (8, 4, 8, 100, 8),
        (4, 8, 32, 2047, 32),
        (4, 8, 32, 4095, 32),
        (1, 8, 32, 32767, 64),
        (4, 8, 1, 32767, 4),
        (32, 1, 2, 32767, 32),
    ],
)
def test_one_tokens_attention_is_shared_among_threads(kv_heads, group, threads, position, tasks):
    assert len(chunks_for(HeadShape(kv_heads, group, 128), threads, [position])) * kv_heads == tasks


def test_only_the_long_context_of_a_batch_is_split():
    chunks = chunks_for(HeadShape(4, 8, 128), 8, [600] * 15 + [30_000])
    assert {chunk.first // 8 for chunk in chunks if chunk.slot != WHOLE} == {15}


def test_a_window_has_tasks_only_for_its_own_partitions():
    chunks = chunks_for(HeadShape(4, 8, 128), 8, [30_000], window=1024)
    assert [chunk.partition for chunk in chunks] == [28_672, 29_184, 29_696]


def test_contexts_whose_partial_results_do_not_fit_stay_whole():
    heads = HeadShape(4, 8, 128)
    chunks = chunks_for(heads, 64, [100_000] * 16)
    assert {chunk.first // 8 for chunk in chunks} == set(range(16))
    assert WHOLE in {chunk.slot for chunk in chunks}
    assert 0 < max(chunk.slot + chunk.queries for chunk in chunks) <= partial_slots(heads)
