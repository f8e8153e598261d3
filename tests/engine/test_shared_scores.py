"""Prompts that are scored compute a shared context once, and get the scores that each gets alone."""

import random
from contextlib import closing
from dataclasses import replace

import pytest

from shoal import Sampling
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.engine.scheduling import scores
from shoal.engine.scheduling.fairness import Sender
from shoal.options import LoadOptions
from tests.engine.test_combinations import CASES, CONTEXT
from tests.support.tiny_models.recorded import write_safetensors

SCORED = Sampling(max_tokens=0, prompt_logprobs=True, top_logprobs=1)


@pytest.fixture
def runner(request, tmp_path):
    folder = write_safetensors(tmp_path, CASES[getattr(request, "param", "latent")])
    with closing(Runner.local(folder, LoadOptions(ctx_size=CONTEXT, threads=1))) as runner:
        yield runner


def endings(length):
    rng = random.Random(length)
    context = rng.choices(range(256), k=length)
    return [[*context, index, *rng.choices(range(256), k=rng.randrange(20))] for index in range(8)]


def score(runner, prompts, sampling=SCORED, **options):
    """Each prompt's scores, and how many tokens were computed for all."""
    before = runner.stats.prefilled_tokens
    results = join(runner.submit(GenerateRequest(prompts, sampling, streamed=False, **options)).mailbox.take())
    return [each.prompt_logprobs for each in results], runner.stats.prefilled_tokens - before


@pytest.mark.parametrize("length", [299, 304], ids=["inside a page", "at a page's end"])
@pytest.mark.parametrize("runner", ["latent", "windowed", "recurrent"], indirect=True)
def test_eight_endings_take_one_pass_over_their_context(runner, length):
    prompts = endings(length)
    expected, _ = score(runner, prompts, uses_cache=False)
    own = sum(len(prompt) - length + 16 for prompt in prompts)
    together, tokens = score(runner, prompts)
    assert together == expected
    assert tokens <= length + own
    in_turn = [score(runner, [prompt], sender=Sender(cache_salt="other")) for prompt in prompts]
    assert [each for (each,), _ in in_turn] == expected
    # Windows and states are kept for the point where prompts diverge only once a second prompt has shown it.
    passes = 1 if runner.model.card.spec.architecture == "glm4_moe_lite" else 2
    assert length <= in_turn[0][1] and sum(tokens for _, tokens in in_turn) <= passes * length + own


def test_scores_with_other_alternatives_or_after_an_unscored_prompt_are_computed(runner):
    prompts, more = endings(100)[:2], replace(SCORED, top_logprobs=3)
    score(runner, prompts, Sampling(max_tokens=1))
    for sampling in (SCORED, more, SCORED):
        assert score(runner, prompts, sampling)[0] == score(runner, prompts, sampling, uses_cache=False)[0]


def test_the_oldest_scores_are_dropped(runner, monkeypatch):
    monkeypatch.setattr(scores, "_CAPACITY", 300)
    first, second = endings(100)[:1], endings(140)[:1]
    counts = [score(runner, prompts)[1] for prompts in (first, first, second, first)]
    assert counts[1] <= 16 and counts[3] == counts[0]
