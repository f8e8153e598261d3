"""The step loop with a scripted executor: no model, and a cache that shows any page used wrongly."""

import random
import zlib
from array import array
from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import ShoalError
from shoal.backends.contract import CacheLayout, Logprob, SamplingParams, SpanResult
from shoal.engine.loop import StepLoop
from shoal.engine.requests.choice import Choice, OutputRules
from shoal.engine.requests.mailbox import Mailbox
from shoal.engine.requests.request import RequestHandle
from shoal.engine.requests.results import join
from shoal.engine.scheduling.drafts import NgramDrafter, NoDrafter, find_match
from shoal.engine.scheduling.scheduler import Budget
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup
from shoal.engine.stats import Trace

PAGE, POISON = 4, 99
VOCABULARY = SimpleNamespace(hidden=(), piece=lambda token: b"x", strips_first_space=False)


def successor(tokens):
    return zlib.crc32(bytes(tokens)) % 3


def expected(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(successor(tokens))
    return tokens[len(prompt) :]


class ScriptedExecutor:
    """Each slot holds the whole prefix that it was computed from, so a stale or foreign one is caught."""

    speed = 1.0

    def __init__(self, pages, depth):
        self.layout, self.depth = CacheLayout(PAGE, pages), depth
        self.slots, self.queue, self.steps = {}, deque(), []

    def submit(self, spans):
        self.queue.append((spans, Future()))
        self.steps.append(spans)
        return self.queue[-1][1]

    def finish_one(self, fail=False):
        spans, future = self.queue.popleft()
        if fail or any(POISON in span.tokens for span in spans):
            self.slots.clear()
            self.queue.clear()
            future.set_exception(RuntimeError("scripted"))
        else:
            future.set_result([self.run(span) for span in spans])

    def run(self, span):
        def slot(position):
            return span.pages[position // PAGE], position % PAGE

        prefix = self.slots[slot(span.start - 1)] if span.start else ()
        assert len(prefix) == span.start and all(self.slots[slot(i)] == prefix[: i + 1] for i in range(span.start))
        rows = []
        for position, token in enumerate(span.tokens, span.start):
            rows.append(prefix := (*prefix, token))
            self.slots[slot(position)] = prefix
        if not span.readout:
            return SpanResult()
        read, tokens = rows[len(rows) - span.readout.rows :], []
        scores = [Logprob(target, len(row)) for target, row in zip(span.readout.targets, read, strict=False)]
        for row in read[len(scores) :]:
            tokens.append(successor(row))
            if prefix[len(row) : len(row) + 1] != (tokens[-1],):
                break
        return SpanResult(tokens, scores=scores)


class Harness:
    def __init__(self, pages=1000, parallel=8, depth=1, budget=16, drafts=False):
        self.executor = ScriptedExecutor(pages, depth)
        pacer = SimpleNamespace(
            budget=lambda _: Budget(budget, budget), draft_threshold=lambda _: 0.01, observe=lambda *_, **__: None
        )
        self.loop = StepLoop(lambda: pacer, [], NgramDrafter() if drafts else NoDrafter(), parallel)
        self.loop.router.set_executors([self.executor], None)
        self.scheduler = self.loop.router.replicas[0].scheduler

    def add(self, prompts, limit, priority=0, scored=False):
        group, rules = (
            SequenceGroup(priority),
            OutputRules(SamplingParams(), VOCABULARY, (), frozenset(), None, None, False),
        )
        sequences = [Sequence(group, array("i", prompt), 0 if scored else None) for prompt in prompts]
        choices = [Choice(index, each, rules, seed=0, number=0, limit=limit) for index, each in enumerate(sequences)]
        handle = RequestHandle(group, choices, Mailbox(streamed=False, on_drained=None), None, Trace(0))
        self.loop.add(handle)
        return handle

    def tick(self, fail=False):
        while self.loop.step():
            pass
        self.scheduler.check_no_leaks()
        busy = bool(self.executor.queue)
        if busy:
            self.executor.finish_one(fail)
        return busy

    def ticks_until_done(self, handle):
        return next(count for count in range(10_000) if not self.tick() or not handle.choices)

    def drain(self):
        assert any(not self.tick() for _ in range(20_000))
        assert (self.scheduler.pool.held, self.scheduler.waiting) == (0, 0)

    @property
    def computed(self):
        return sum(len(span.tokens) for spans in self.executor.steps for span in spans)


@settings(max_examples=400)
@given(
    seed=st.integers(0, 10**6),
    pages=st.integers(12, 40),
    parallel=st.integers(1, 6),
    depth=st.integers(1, 3),
    budget=st.integers(1, 20),
    drafts=st.booleans(),
)
def test_every_request_gets_its_own_tokens_whatever_happens_around_it(seed, pages, parallel, depth, budget, drafts):
    rng, harness = random.Random(seed), Harness(pages, parallel, depth, budget, drafts)
    stems, live, failures = [rng.choices(range(3), k=24) for _ in range(2)], [], 2
    for _ in range(60):
        action = rng.random()
        if action < 0.2:
            prompts = [
                rng.choice(stems)[: rng.randrange(25)] + rng.choices(range(3), k=rng.randint(1, 4)) for _ in "ab"
            ]
            prompts, limit, scored = rng.choices(prompts, k=rng.randint(1, 4)), rng.randint(0, 20), rng.random() < 0.2
            live.append((harness.add(prompts, limit, rng.choice([0, 0, 1]), scored), prompts, limit, scored))
        elif action < 0.23 and live:
            harness.loop.cancel(live.pop(rng.randrange(len(live)))[0])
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
        assert any(tokens[end : end + 15] == found.tokens[: len(tokens) - end] for end in matches)
