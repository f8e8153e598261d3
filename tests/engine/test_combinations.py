"""Features compose: whatever is drawn around a request, it gets the bits that it gets alone."""

import random
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest

import shoal
from shoal.backends.contract import ExecutorLostError
from shoal.backends.sampling.readout import read_out
from shoal.backends.sampling.sampler import Sampler
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.hosting import loading
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.runner import Runner
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import join
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.scheduler import Budget
from tests.support.models import END
from tests.support.tiny_models.recorded import write_safetensors

CASES = {
    "recurrent": "qwen3_5_moe_text",
    "windowed": "gemma4_e2b",
    "latent": "glm4_moe_lite",
    "mamba": "nemotron_h_moe",
}
CONTEXT = 768
# Two likely tokens make an answer repeat itself, so that drafts are proposed and some are accepted.
PLAIN = shoal.Sampling(max_tokens=24, temperature=1.0, ignore_eos=True, top_logprobs=3, logit_bias={97: 14, 98: 12})
SCHEMA = {"type": "array", "items": {"enum": ["aaaa", "abab"]}, "minItems": 3}
SAMPLINGS = [PLAIN, replace(PLAIN, n=3), replace(PLAIN, json_schema=SCHEMA), replace(PLAIN, prompt_logprobs=True)]


class LocalPipeline:
    """Stages in this process, which are lost after a number of steps."""

    speed = 1.0

    def __init__(self, model, runtime, capacity, cuts, steps_left):
        self.layout, self.depth, self.steps_left = capacity.layout(model), len(cuts) - 1, steps_left
        self.stages = [runtime.open(model, range(a, b), capacity) for a, b in pairwise(cuts)]
        self.sampler = Sampler(model.spec.vocabulary)

    def submit(self, spans):
        future, hidden = Future(), None
        self.steps_left -= 1
        if self.steps_left < 0:
            future.set_exception(ExecutorLostError())
            return future
        for stage in self.stages:
            hidden = stage.forward(spans, hidden)
        future.set_result(read_out(self.stages[-1], self.sampler, spans, hidden))
        return future


class DrawnCluster:
    """Two replicas with small pools, each cut into stages at random. The first is lost in mid-stream."""

    def __init__(self, rng):
        self.rng = rng

    def place(self, model, sizing, runtime):
        rng, layers = self.rng, model.spec.layers
        capacity = replace(sizing.fit([]), pages=rng.choice([48, 64, 200]), sequences=rng.choice([1, 2, 8]))
        allowed = [layer for layer in range(1, layers) if model.can_split_before(layer)]
        cuts = [
            [0, *sorted(rng.sample(allowed, min(count, len(allowed)))), layers] for count in rng.sample(range(3), 2)
        ]
        self.replicas = [
            LocalPipeline(model, runtime, capacity, *each)
            for each in zip(cuts, [rng.randint(5, 40), 10**9], strict=True)
        ]
        return self, capacity, "here"

    def watch(self, watcher):
        watcher(self.replicas, None)

    def close(self):
        for replica in self.replicas:
            for stage in replica.stages:
                stage.close()


def outcome(handle):
    return [(each.tokens, each.logprobs, each.prompt_logprobs) for each in join(handle.mailbox.take())]


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("kind", CASES)
def test_chunks_hits_choices_drafts_schemas_preemption_pipelines_and_a_lost_node_change_no_bit(
    kind, seeds, tmp_path, monkeypatch
):
    folder, totals = write_safetensors(tmp_path, CASES[kind]), []
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.001)
    base = LoadOptions(ctx_size=CONTEXT, kv_type="q8_0" if kind == "windowed" else "f16")
    with closing(Runner.local(folder, replace(base, threads=1, parallel=1, drafts=False))) as alone:
        for seed in seeds:
            rng = random.Random(f"{kind} {seed}")
            system = [*rng.choices(range(256), k=rng.randint(40, 300)), END]
            first = [[*system, *rng.choices(range(256), k=rng.randint(1, 300))] for _ in range(4)]
            requests = [Request([each], replace(rng.choice(SAMPLINGS), seed=seed), streamed=False) for each in first]
            expected = [outcome(alone.submit(replace(each, reuses_prefixes=False))) for each in requests]
            for request, answer in zip(requests[:], expected[:], strict=True):  # each chat's next turn
                prompt = [*request.prompts[0], *answer[0][0], 10, 11]
                requests.append(
                    Request([prompt], replace(PLAIN, seed=seed), streamed=False, priority=-rng.randrange(2))
                )
                expected.append(outcome(alone.submit(replace(requests[-1], reuses_prefixes=False))))
            options = replace(base, threads=rng.choice([1, 2]), parallel=rng.choice([2, 8]))
            options = replace(options, draft=folder if seed % 2 else None)
            with monkeypatch.context() as patch:
                patch.setattr(Pacer, "budget", lambda *_, draw=rng.randint: Budget(draw(20, 256), 256))
                place, checkpoint = DrawnCluster(rng).place, open_checkpoint(folder)
                with closing(Runner(kind, options, partial(loading.load, checkpoint, kind, options, place))) as runner:
                    assert [outcome(each) for each in [*map(runner.submit, requests)]] == expected
                    totals.append((runner.stats.cached_tokens, runner.stats.accepted_drafts, runner.stats.failed_steps))
    cached, accepted, failed = map(sum, zip(*totals, strict=True))
    assert cached and accepted and not failed


@pytest.mark.parametrize("kind", CASES)
def test_a_chats_next_turn_and_its_system_prompt_hit_the_cache(kind, tmp_path):
    system = {"role": "system", "content": "Be brief. " * 30}
    chat, short = [system, {"role": "user", "content": "Hello. " * 40}], replace(PLAIN, max_tokens=4)
    with shoal.Engine(write_safetensors(tmp_path, CASES[kind]), ctx_size=CONTEXT, threads=1) as engine:
        first = engine.chat(chat, short)
        second = engine.chat([*chat, {"role": "assistant", "content": "Edited"}, chat[1] | {"content": "More"}], short)
        other = engine.chat([system, {"role": "user", "content": "Goodbye"}], short)
    assert second.usage.cached_tokens > first.usage.prompt_tokens - 24
    assert other.usage.cached_tokens > len(system["content"]) - 16


def test_an_8_bit_kv_takes_about_half_the_memory_and_is_refused_where_there_is_none(smol, tmp_path):
    def scored(kv_type):
        with shoal.Engine(smol, kv_type=kv_type, ctx_size=256) as engine:
            (result,) = engine.generate("The capital of France is", shoal.Sampling(temperature=0, max_tokens=2))
            return result.text, engine._runner.model.pools[0][1]

    (text, size), (plain_text, plain_size) = scored("q8_0"), scored("f16")
    assert text == plain_text and "Paris" in text and size < 0.56 * plain_size
    with pytest.raises(shoal.ShoalError, match="leave out --kv-type"):
        shoal.Engine(write_safetensors(tmp_path, CASES["latent"]), kv_type="q8_0")
    with pytest.raises(shoal.ShoalError, match="mlx back end has no --kv-type q8_0"):
        shoal.Engine(smol, kv_type="q8_0", backend="mlx")
