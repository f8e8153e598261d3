"""The indexer's choice, and attention over it, for the sizes and ties that the recorded cases don't reach."""

import random
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from shoal.backends.contract import StateUse
from shoal.backends.cpu.kernels import indexer
from shoal.models.parts import Attention
from tests.backends.cpu.support import TARGETS, cpu_stage, logits, reference_stage, span
from tests.backends.support import load, row_errors
from tests.support.tiny_models.recorded import write_safetensors

TOKENS = random.Random(0).choices(range(256), k=310)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write_safetensors(tmp_path_factory.mktemp("sparse"), "qwen4"))


def with_indexer(model, change):
    def changed(layer):
        if not isinstance(mixer := layer.mixer, Attention):
            return layer
        return replace(layer, mixer=replace(mixer, heads=replace(mixer.heads, indexer=change(mixer.heads.indexer))))

    return replace(model, layers=tuple(map(changed, model.layers)))


def in_steps(stage, ends=(310,)):
    with closing(stage):
        steps = (
            replace(span(TOKENS, a, b, range(20)), state=StateUse(0 if a else None, [(b - a, 0)]))
            for a, b in pairwise([0, *ends])
        )
        return np.concatenate([logits(stage, [each]) for each in steps])


@pytest.mark.parametrize("block", [2, 16])
def test_each_size_of_block_matches_the_reference_and_differs_from_full_attention(model, block):
    sparse, full = (with_indexer(model, lambda x, n=n: replace(x, block=block, chosen=n // block)) for n in (80, 320))
    expected = in_steps(reference_stage(sparse))
    assert np.quantile(row_errors(in_steps(cpu_stage(sparse)), expected), 0.7) < 0.002  # rounding tips near ties
    assert np.median(row_errors(in_steps(reference_stage(full)), expected)[100:]) > 0.05


def test_equal_scores_choose_the_earliest_blocks(model):
    def with_no_query(own):
        return replace(own, query_norm=replace(own.query_norm, weight=own.query_norm.weight.computed(np.zeros_like)))

    tied = with_indexer(model, with_no_query)
    assert row_errors(in_steps(cpu_stage(tied)), in_steps(reference_stage(tied))).max() < 0.002


def test_the_bits_are_the_same_in_any_parts_chunks_threads_and_lowering(model, monkeypatch):
    expected = in_steps(cpu_stage(model, threads=1))
    monkeypatch.setattr(indexer, "_PART", 16)  # so 310 positions have three parts, of which the last is not full
    for target in TARGETS:
        actual = in_steps(cpu_stage(model, threads=3, target=target), [1, 7, 8, 100, 127, 128, 129, 256, 257, 310])
        assert np.array_equal(actual, expected), target
