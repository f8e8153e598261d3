"""The scheduler, through the step loop and a scripted executor."""

import random
from array import array

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import ShoalError
from shoal.backends.contract import Logprob
from shoal.engine.results import join
from shoal.engine.scheduling.drafts import find_match
from tests.support.scripted import POISON, Harness, expected


@settings(max_examples=300)
@given(
    seed=st.integers(0, 10**6),
    pages=st.integers(12, 40),
    parallel=st.integers(1, 6),
    depth=st.integers(1, 3),
    budget=st.integers(1, 20),
    drafts=st.booleans(),
    slots=st.sampled_from([0, 0, 2, 3, 8, 30]),
)
def test_every_request_gets_its_own_tokens_whatever_happens_around_it(
    seed, pages, parallel, depth, budget, drafts, slots
):
    rng, harness = random.Random(seed), Harness(pages, parallel, depth, budget, drafts, slots=slots)
    stems, live, failures = [rng.choices(range(3), k=24) for _ in range(2)], [], 2
    for _ in range(60):
        action = rng.random()
        if action < 0.2:
            prompts = [
                rng.choice(stems)[: rng.randrange(25)] + rng.choices(range(3), k=rng.randint(1, 4)) for _ in "ab"
            ]
            prompts, limit, scored = rng.choices(prompts, k=rng.randint(1, 4)), rng.randint(0, 20), rng.random() < 0.2
            sender = {"key": rng.choice("aab"), "user": rng.choice("uv"), "rank": rng.choice([0, 0, -1])}
            live.append((harness.add(prompts, limit, rng.choice([0, 0, 1]), scored, **sender), prompts, limit, scored))
        elif action < 0.23 and live:
            harness.loop.end(live.pop(rng.randrange(len(live)))[0])
        elif action < 0.3 and live:
            handle = rng.choice(live)[0]
            handle.set_paused(not handle.group.paused)
        fail = action > 0.98 and failures > 0
        failures -= fail
        harness.tick(fail)
        assert len(harness.scheduler.running) <= parallel
    for handle, *_ in live:
        handle.set_paused(False)
    harness.drain()
    for handle, prompts, limit, scored in live:
        results = join(handle.mailbox.take())
        assert [result.tokens for result in results] == [expected(prompt, limit) for prompt in prompts]
        for prompt, result in zip(prompts, results, strict=True):
            assert result.prompt_logprobs == [Logprob(token, i) for i, token in enumerate(prompt) if i and scored]


def test_simultaneous_requests_compute_their_prefix_once():
    harness = Harness()
    for own in range(8):
        harness.add([[1] * 400 + [own]], 1)
    harness.drain()
    assert harness.computed == 400 + 8


def test_prompt_chunks_share_steps_with_decodes_and_never_hold_them_up():
    harness = Harness()
    harness.add([[1]], 50)
    harness.tick()
    harness.add([[2] * 160], 1)
    harness.drain()
    assert [[len(span.tokens) for span in spans] for spans in harness.executor.steps[1:11]] == [[1, 16]] * 10


@pytest.mark.parametrize("crowd", [[[2] * 2000], [[index % 90, index // 90] for index in range(1000)]])
@pytest.mark.parametrize("pages", [502, 5000])
def test_a_newcomer_is_not_starved_by_a_long_prompt_or_an_array(crowd, pages):
    harness = Harness(pages + 2)
    harness.add(crowd, 8 if len(crowd) == 1 else 500)
    harness.tick(), harness.tick()
    assert harness.ticks_until_done(harness.add([[1, 2, 3]], 1)) <= 2


def test_a_lower_priority_number_takes_the_place_of_a_running_request():
    harness = Harness(parallel=1)
    slow = harness.add([[1]], 100)
    harness.tick()
    assert harness.ticks_until_done(harness.add([[2]], 3, priority=-1)) <= 4
    harness.drain()
    assert join(slow.mailbox.take())[0].tokens == expected([1], 100)


def test_a_request_that_breaks_its_step_fails_alone():
    harness = Harness()
    good, bad = harness.add([[1], [2]], 30), harness.add([[0] * 40 + [POISON]], 5)
    harness.drain()
    assert [result.tokens for result in join(good.mailbox.take())] == [expected([1], 30), expected([2], 30)]
    with pytest.raises(ShoalError, match="failed on this request"):
        bad.mailbox.take()


def test_decodes_are_spread_over_the_steps_in_flight():
    harness = Harness(depth=2)
    harness.add([[index] for index in range(6)], 10)
    harness.drain()
    assert {len(spans) for spans in harness.executor.steps[1:]} == {3}


@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=40))
def test_an_ngram_draft_is_what_followed_an_earlier_match(tokens):
    found = find_match(array("i", tokens))
    ends = [end for end in range(2, len(tokens)) if tokens[end - 2 : end] == tokens[-2:]]
    assert bool(found) == bool(ends)
    if found:
        matches = [end for end in ends if tokens[:end][-found.length :] == tokens[-found.length :]]
        assert tokens[matches[-1] :][:15] == found.tokens
        assert found.length == 16 or all(
            tokens[:end][-found.length - 1 :] != tokens[-found.length - 1 :] for end in ends
        )
