"""A label's score is what its own prompt's log probabilities add up to, however the engine came by it."""

import random
from contextlib import closing
from dataclasses import replace

import pytest

from shoal import Sampling
from shoal.engine.request import GenerateRequest, ScoreRequest
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.scheduler import Budget
from shoal.options import LoadOptions
from shoal.text.chat.questions import Label
from tests.engine.test_combinations import ADAPTED, CASES, CONTEXT, drawn_cluster
from tests.support.adapters import write_adapter
from tests.support.models import END
from tests.support.tiny_models.recorded import write_safetensors


def scored(handle):
    return join(handle.mailbox.take())[0]._label_logprobs


def one_by_one(runner, request):
    (prompt,), (labels,) = request.prompts, request.labels
    whole = [[*prompt, *label.tokens, END] for label in labels]
    plain = GenerateRequest(
        whole, Sampling(max_tokens=0, prompt_logprobs=True), streamed=False, adapter=request.adapter
    )
    results = join(runner.submit(plain).mailbox.take())
    return [sum(each.logprob for each in result.prompt_logprobs[len(prompt) - 1 :]) for result in results]


def drawn_request(rng, system):
    """Its labels share a start, one is the start of another, and some cross pages. Half the prompts end on a page."""
    prompt = [*system, *rng.choices(range(256), k=rng.randint(17, 150))]
    prompt = prompt[: len(prompt) // 16 * 16] if rng.random() < 0.5 else prompt
    long = rng.choices(range(256), k=rng.randint(4, 150))
    labels = [Label(each, [END]) for each in rng.sample([long, long[:1], long[:3], [long[0], 7], [9]], 5)]
    return ScoreRequest([prompt], labels=[labels], adapter=rng.choice([None, "a"]))


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 12), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("kind", CASES)
def test_chunks_hits_adapters_preemption_splits_and_a_lost_node_change_no_score(kind, seeds, tmp_path, monkeypatch):
    folder = write_safetensors(tmp_path / "model", CASES[kind])
    options = LoadOptions(
        ctx_size=CONTEXT, threads=1, adapters={"a": write_adapter(tmp_path / "a", folder, modules=ADAPTED)}
    )
    with closing(Runner.local(folder, options)) as alone:
        for seed in seeds:
            rng = random.Random(f"{kind} {seed}")
            system = [*rng.choices(range(256), k=rng.randint(40, 300)), END]
            requests = [drawn_request(rng, system) for _ in range(4)]
            expected = [one_by_one(alone, request) for request in requests]
            with monkeypatch.context() as patch, (cluster := drawn_cluster(rng)).running(folder, options) as runner:
                patch.setattr(Pacer, "budget", lambda *_, draw=rng.randint, **__: Budget(draw(5, 256), 256))
                cluster.chains[0].steps_left = rng.randint(5, 40)
                assert [*map(scored, [*map(runner.submit, requests * 2)])] == expected * 2
                # No label is left in the cache for a prompt that goes on with one.
                first = requests[0]
                longer = replace(first, prompts=[[*first.prompts[0], *first.labels[0][0].tokens[:40]]])
                assert scored(runner.submit(longer)) == one_by_one(alone, longer)
                assert not runner.stats.failed_steps


@pytest.mark.parametrize("kind", ["recurrent", "windowed"])
def test_a_prompt_is_computed_once_and_its_start_is_shared(kind, tmp_path, steps):
    system, labels = [*range(95), END], [Label(each, [END]) for each in ([1], [1, 2], [3, 4, 5])]
    with closing(Runner.local(write_safetensors(tmp_path, CASES[kind]), LoadOptions(ctx_size=256))) as runner:
        runner.loaded.result()
        steps.seen.clear()
        for row in range(3):
            scored(runner.submit(ScoreRequest([[*system, *[row] * 13]], labels=[labels])))
    assert sum(len(span.tokens) for spans in steps.seen for span in spans) == len(system) + 3 * (13 + 6)
