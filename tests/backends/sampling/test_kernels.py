"""The compiled draw, against sorting and summing the whole row in float64."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest

from shoal.backends.contract import SampleReadout, SamplingParams, Span
from shoal.backends.cpu.threads import ThreadPool
from shoal.backends.sampling.readout import read_out
from shoal.backends.sampling.sampler import Sampler, uniform
from shoal.jit.compiler import Compiler
from shoal.jit.target import host_targets


def by_sorting(logits, params, quantile):
    if params.temperature == 0 or params.top_k == 1:
        return logits.argmax()
    weights = np.exp((logits.astype(np.float64) - logits.max()) / params.temperature)
    ranked = np.sort(weights)[::-1][: params.top_k or None]
    last = ranked.cumsum().searchsorted(params.top_p * ranked.cumsum()[-1])
    mass = (weights * (weights >= max(params.min_p, ranked[last]))).cumsum()
    return mass.searchsorted(quantile * mass[-1], side="right")


def random_case(rng, size):
    logits = rng.standard_normal(size, np.float32) * float(rng.choice([0.1, 3, 40])) + float(rng.choice([-50, 0, 20]))
    logits = logits.round() if rng.random() < 0.3 else logits  # ties
    logits[1:][rng.random(size - 1) < rng.choice([0, 0, 0.5, 0.999])] = -np.inf
    choices = [0, 0.3, 0.8, 2], [0, 0, 0, 1, 2, 40, 300, 10**20], [1, 1, 0.999, 0.93, 0.47, 0], [0, 0, 0.05, 1e-6, 1]
    return logits, SamplingParams(*(each[rng.integers(len(each))] for each in choices))


@pytest.mark.parametrize("size", [1, 17, 256, 300, 12_345])
def test_a_draw_gives_the_token_that_sorting_the_row_gives(size):
    rng, sampler = np.random.default_rng(size), Sampler(size)
    for seed in range(300):
        logits, params = random_case(rng, size)
        token = sampler.sample(logits, SampleReadout(params, seed), 5, [])
        assert token == by_sorting(logits, params, uniform(seed, 0, 5)), (seed, params)


@pytest.mark.parametrize("threads", [1, 5])
def test_a_stages_threads_give_what_one_row_at_a_time_gives(threads):
    rng, size, spans, rows = np.random.default_rng(0), 5001, [], []
    for seed in range(60):
        logits, params = random_case(rng, size)
        if seed % 7 == 0:
            params = SamplingParams(0.8, bias={int(logits.argmax()): -100.0}, logprobs=2)
        if seed % 13 == 1:
            logits[-1 if seed % 2 else slice(None)] = np.nan if seed % 2 else -np.inf
        readout = SampleReadout(params, seed, samples=1 + seed % 3, targets=[] if seed % 4 else [0])
        spans += [Span(seed, [int(logits.argmax())] * 4, [], readout), Span(0, [1], [], None)]
        rows += [logits] * readout.rows
    with closing(ThreadPool(Compiler(host_targets()[0]), threads)) as pool:
        stages = [
            SimpleNamespace(logits=lambda rows, _: rows.copy(), kernel_runner=runner, device_sampler=None)
            for runner in (pool, None)
        ]
        shared, alone = (read_out(stage, Sampler(size), spans, np.array(rows)) for stage in stages)
    assert shared == alone
    assert {len(result.tokens) for result in shared} == {0, 1, 2, 3}
    assert len({result.error for result in shared}) == 3
