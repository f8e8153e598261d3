import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.backends.contract import SampleReadout, SamplingParams
from shoal.backends.sampling.sampler import Draw, Drawer, Sampler, SamplingError, TopK


def plain_distribution(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """The textbook way: sort everything."""
    order = np.argsort(-logits)
    chances = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    chances[top_k or len(chances) :] = 0
    chances /= chances.sum()
    chances[1:][chances.cumsum()[:-1] >= top_p] = 0
    chances[chances < min_p * chances[0]] = 0
    return (chances / chances.sum())[np.argsort(order)]


def choose(logits, history=(), prompt_length=0, masks=(), **params):
    readout = SampleReadout(SamplingParams(**params), history=history, prompt_length=prompt_length, masks=masks)
    return Sampler(len(logits)).sample(np.array(logits, np.float32), readout, 0, [])


@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 5}, {"top_k": 300}, {"top_p": 0.7}, {"top_p": 0.0}, {"min_p": 0.1}, {"top_k": 9, "top_p": 0.8}],
)
@pytest.mark.parametrize("temperature", [0.6, 1.5])
def test_tokens_come_as_often_as_they_should(options, temperature):
    logits = np.random.default_rng(0).normal(0, 3, 3000).astype(np.float32)
    sampler, readout, draws = Sampler(3000), SampleReadout(SamplingParams(temperature, **options), seed=7), 6000
    counts = np.bincount([sampler.sample(logits, readout, position, []) for position in range(draws)], minlength=3000)
    expected = plain_distribution(logits, temperature, **options)
    assert not counts[expected == 0].any()
    assert np.abs(counts.cumsum() / draws - expected.cumsum()).max() < 2 / math.sqrt(draws)  # Kolmogorov, p = 0.001


@given(
    seed=st.integers(0, 1000),
    size=st.integers(2, 5000),
    spread=st.sampled_from([0.5, 3, 10]),
    top_k=st.sampled_from([0, 2, 19, 40, 10**6]),
    top_p=st.sampled_from([0.1, 0.9, 0.99]),
    min_p=st.sampled_from([0, 1e-4, 0.05, 1]),
)
def test_truncation_keeps_the_tokens_that_a_full_sort_keeps(seed, size, spread, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, spread, size).astype(np.float32)
    drawer, expected = Drawer(size), plain_distribution(logits, 1.0, top_k, top_p, min_p)
    (last,) = drawer.draw([Draw(logits, SamplingParams(1.0, top_k, top_p, min_p), 1.0)])
    assert last == expected.nonzero()[0][-1]
    values, candidates = (array[0] for array in drawer._memory[2:])
    weights = values[: candidates.tolist().index(last) + 1]
    np.testing.assert_allclose(weights[weights > 0] / weights.sum(), expected[expected > 0], rtol=1e-4)


@given(st.lists(st.sampled_from([-math.inf, -1.0, 0.0, 2.0, 3.0]), min_size=1, max_size=200), st.integers(1, 70))
def test_the_leaders_have_the_top_tokens_and_their_ties_and_no_banned_one(values, count):
    logits = np.array(values, np.float32)
    found, allowed = TopK(len(logits)).find(logits, count).tolist(), logits > -math.inf
    assert found == sorted(set(found)) and allowed[found].all()
    assert set(np.flatnonzero(allowed & (logits >= np.sort(logits)[-count:][0]))) <= set(found)


def test_penalties_count_what_they_should():
    assert choose([2.0, 1.9], [0], 1, repetition_penalty=1.1) == 1
    assert choose([-2.0, -2.1], [0], 1, repetition_penalty=1.1) == 1
    assert choose([2.0, 1.9, 0.0], [0, 2], 2, repetition_penalty=1.1, repetition_window=1) == 0
    assert choose([2.0, 1.9], [0], 1, presence_penalty=1.0, frequency_penalty=1.0) == 0  # the prompt doesn't count
    assert choose([2.0, 1.5], [0, 0], 0, presence_penalty=0.3) == 0
    assert choose([2.0, 1.5], [0, 0], 0, frequency_penalty=0.3) == 1


def test_bias_and_masks_decide_before_truncation():
    assert choose([9.0, 1.0, 0.0], bias={0: -math.inf}) == 1
    assert choose([9.0, 1.0, 0.0], bias={2: 100}, temperature=1.0, top_k=2) == 2
    assert choose([9.0, 1.0, 0.0], masks=[bytes([0b100])], temperature=1.0, top_p=0.1) == 2


@pytest.mark.parametrize("top_k", [0, 2])
def test_a_tiny_temperature_is_greedy(top_k):
    assert choose([1.0, 3.0, 2.0], temperature=1e-320, top_k=top_k) == 1


@pytest.mark.parametrize(
    ("logits", "params"), [([0, math.nan], {}), ([math.inf, 0], {}), ([1], {"bias": {0: -math.inf}})]
)
def test_no_token_is_made_up_from_broken_logits(logits, params):
    with pytest.raises(SamplingError):
        choose(logits, **params)


@pytest.mark.parametrize("size", [10, 9000])
def test_logprobs_match_a_plain_log_softmax(size):
    logits = np.random.default_rng(0).normal(0, 30, size).astype(np.float32)
    expected = logits - np.logaddexp.reduce(logits.astype(np.float64))
    score = Sampler(size).score(logits, 3, 20)
    best = np.argsort(-logits)[:20]
    assert [token for token, _ in score.top] == best.tolist()
    np.testing.assert_allclose([score.logprob, *(value for _, value in score.top)], expected[[3, *best]], atol=1e-5)
