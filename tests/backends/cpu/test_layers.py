"""Every kind of attention and feed-forward layer in whole models: against the reference, and for the same bits."""

import threading
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from tests.backends.cpu import hand_built
from tests.backends.cpu.support import CAPACITY, TARGETS, TOKENS, cpu_stage, logits, reference_stage, span

WINDOWED = replace(CAPACITY, sequences=4, window_limit=512)
MODELS = [hand_built.shared_kv, hand_built.sinks, hand_built.latent]
LONG = TOKENS * 2  # far enough for a window to lose pages


def paged(layout, tokens, start, stop, first_page=0):
    """A span whose groups number their pages differently, with -1 for those that a window has left behind."""
    tables = []
    for index, group in enumerate(layout.groups):
        gone = group.first_page(start, layout.page_size)
        tables.append([-1] * gone + [first_page + (page + 3 * index) % 20 for page in range(gone, 20)])
    return replace(span(tokens, start, stop, None), pages=tables)


def alone(stage, tokens=LONG):
    with closing(stage):
        return logits(stage, [paged(stage.layout, tokens, 0, len(tokens))])


def assert_close_to_reference(model, actual):
    expected = alone(reference_stage(model), LONG[: len(actual)])
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    # The cache is float16, and MXFP4 experts round their activations to int8. A few tokens then change an expert.
    assert np.quantile(errors, 0.95) < (0.01 if any(t.format == "MXFP4" for t in model.tensors()) else 0.002)


@pytest.mark.parametrize("build", MODELS)
def test_a_model_matches_the_reference(make, build):
    model = build(make)
    assert_close_to_reference(model, alone(cpu_stage(model, capacity=WINDOWED)))


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize("build", MODELS)
def test_bits_survive_any_chunks_threads_and_stages_beside_a_sequence_of_nan(make, build, threads):
    model, poison = build(make), [hand_built.NAN_TOKEN] * 320
    expected = alone(cpu_stage(model, threads=1))
    first, second = (cpu_stage(model, part, threads, WINDOWED) for part in (range(1), range(1, model.spec.layers)))

    def step(spans):
        return logits(second, spans, first.forward(spans, None))

    assert np.isnan(step([paged(first.layout, poison, 0, 320)])).all()  # now in every buffer, and in the pages
    for index, (a, b) in enumerate(pairwise([0, 1, 3, 23, 24, 25, 127, 128, 129, 170, 171, 258, 259, 260, 300])):
        others = [0, 1, 0, 5, 17][index % 5]
        before, after = ([paged(first.layout, poison, 0, others, page)] if others else [] for page in (20, 40))
        actual = step([*before, paged(first.layout, LONG, a, b), *after])[others:][: b - a]
        assert np.array_equal(actual, expected[a:b]), (a, b)
    first.close(), second.close()


@pytest.mark.slow
@pytest.mark.parametrize("build", MODELS)
def test_every_lowering_gives_the_same_bits(make, build):
    model = build(make)
    results = [alone(cpu_stage(model, target=target)) for target in TARGETS]
    assert all(np.array_equal(result, results[0]) for result in results)


@pytest.mark.slow
def test_128_latent_heads_run_on_a_small_stack(make):
    model, chunks = hand_built.wide_latent(make), []
    expected = alone(cpu_stage(model, threads=1), LONG[:40])
    assert_close_to_reference(model, expected)
    usual = threading.stack_size(256 << 10)
    try:
        with closing(cpu_stage(model, threads=3)) as stage:
            steps = [[paged(stage.layout, LONG, a, b)] for a, b in pairwise([0, 1, 38, 39, 40])]
            caller = threading.Thread(target=lambda: chunks.extend(logits(stage, spans) for spans in steps))
            caller.start(), caller.join()
    finally:
        threading.stack_size(usual)
    assert np.array_equal(np.concatenate(chunks), expected)


def test_a_page_that_a_window_still_covers_must_be_there(make):
    with closing(cpu_stage(hand_built.sinks(make), capacity=WINDOWED)) as stage:
        late = paged(stage.layout, LONG, 255, 256)
        assert late.pages[1][7] == -1
        with pytest.raises(ValueError, match="page number lies outside"):
            stage.forward([replace(late, start=254)], None)


def test_a_stage_cannot_start_between_layers_that_share_a_cache(make):
    with pytest.raises(ValueError, match="layer 3 reads layer 1's KV"):
        cpu_stage(hand_built.shared_kv(make), range(2, 5))
