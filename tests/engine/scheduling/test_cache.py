"""Windows and recurrent states, through the step loop and a scripted executor."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal.engine.results import join
from tests.support.scripted import Harness, expected

each_kind = pytest.mark.parametrize(
    "kind",
    [{"slots": 16}, {"window": (200, 400)}, {"slots": 16, "window": (200, 400)}],
    ids=["state", "window", "both"],
)


def text(seed, length):
    return random.Random(seed).choices(range(3), k=length)


def answer(harness, prompt, limit=1, **options):
    handle = harness.add([prompt], limit, **options)
    harness.drain()
    (result,) = join(handle.mailbox.take())
    assert result.tokens == expected(prompt, limit)
    return result


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    pages=st.integers(64, 150),
    window=st.sampled_from([1, 100, 128]),
    window_pages=st.integers(32, 100),
    slots=st.sampled_from([0, 2, 12]),
    depth=st.integers(1, 3),
    budget=st.integers(50, 300),
)
def test_windows_slide_under_sharing_preemption_drafts_and_failures(
    seed, pages, window, window_pages, slots, depth, budget
):
    rng, live = random.Random(seed), []
    harness = Harness(pages, 4, depth, budget, drafts=True, page=16, window=(window, window_pages), slots=slots)
    for turn in range(40):
        if rng.random() < 0.2:
            prompt = text(rng.randrange(2), rng.randrange(900)) + text(rng.random(), rng.randint(1, 40))
            prompts, limit = [prompt] * rng.randint(1, 3), rng.randint(0, 50)
            live.append((harness.add(prompts, limit, rng.choice([0, 1]), branches=(300, len(prompt))), prompts, limit))
        elif rng.random() < 0.05 and live:
            harness.loop.end(live.pop(rng.randrange(len(live)))[0])
        harness.tick(fail=turn == seed % 80)
    harness.drain()
    for handle, prompts, limit in live:
        assert [result.tokens for result in join(handle.mailbox.take())] == [expected(prompts[0], limit)] * len(prompts)


def test_a_window_holds_no_more_however_long_the_sequence():
    harness = Harness(pages=400, budget=128, page=16, window=(512, 400))
    answer(harness, text(0, 5000), 300)
    full, window = harness.scheduler.cache.pools
    assert (full.touched, window.touched) == (-(-5299 // 16), (512 + 128 + 256) // 16)


@each_kind
def test_a_next_turn_resumes_at_the_end_of_the_answer(kind):
    harness, prompt = Harness(budget=100, page=16, **kind), text(0, 1000)
    history = prompt + answer(harness, prompt, 300).tokens
    assert answer(harness, [*history, 5, 6]).usage.cached_tokens == 1296


@each_kind
def test_a_next_turn_without_the_reasoning_resumes_at_the_end_of_the_prompt(kind):
    harness, prompt = Harness(budget=100, page=16, **kind), text(0, 1010)
    answer(harness, prompt, 400, branches=(1002,))
    assert answer(harness, [*prompt[:-4], 5, 6]).usage.cached_tokens == 992


@each_kind
def test_a_prefix_that_two_prompts_shared_is_there_for_the_third(kind):
    harness = Harness(budget=100, page=16, **kind)
    hits = [answer(harness, text(0, 500) + [own] * 500).usage.cached_tokens for own in (5, 6, 7)]
    assert hits == [0, 0, 496]


@each_kind
def test_simultaneous_requests_and_choices_compute_their_prefix_once(kind):
    harness = Harness(budget=100, page=16, **kind)
    for own in range(4):
        harness.add([text(0, 800) + [5 + own] * 401] * 2, 1)
    harness.drain()
    assert harness.computed == 800 + 4 * 400 + 8


@each_kind
def test_a_preempted_sequence_resumes_at_its_latest_boundary(kind):
    harness = Harness(parallel=1, budget=100, page=16, **kind)
    slow = harness.add([text(0, 600)], 100)
    for _ in range(50):
        harness.tick()
    harness.add([[5]], 1, priority=-1)
    harness.drain()
    assert join(slow.mailbox.take())[0].tokens == expected(text(0, 600), 100)
    assert harness.loop.stats.preemptions == 1 and harness.computed <= 700 + 16


def test_a_long_answer_keeps_one_snapshot():
    harness = Harness(page=16, slots=100)
    answer(harness, [1], 500)
    assert harness.scheduler.cache.states.touched == 2  # with its own state


def test_a_recurrent_state_takes_in_accepted_drafts_a_step_late():
    harness = Harness(drafts=True, slots=4)
    answer(harness, text(0, 200), 200)
    assert 0 < harness.loop.stats.accepted_drafts < harness.loop.stats.drafted_tokens
