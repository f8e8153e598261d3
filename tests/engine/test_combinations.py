"""Features compose: whatever is drawn around a request, it gets the bits that it gets alone."""

import random
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

import shoal
from shoal.backends.contract import OnDisk
from shoal.backends.select import installed_backends
from shoal.engine.request import GenerateRequest
from shoal.engine.results import join
from shoal.engine.runner import Runner
from shoal.engine.scheduling import offload
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.scheduler import Budget
from shoal.options import LoadOptions
from tests.support.adapters import write_adapter
from tests.support.local_cluster import LocalCluster, pipeline, tensor
from tests.support.models import END
from tests.support.tiny_models.recorded import write_safetensors

CASES = {
    "recurrent": "qwen3_5_moe_text",
    "windowed": "gemma4_e2b",
    "latent": "glm4_moe_lite",
    "mamba": "nemotron_h_moe",
    "sparse": "qwen4_exp",
}
CONTEXT = 768
ADAPTED = r"^(?!mtp).*layers\.[01]\.(self_attn|mlp|linear_attn|mixer)\.(o|out|down|q)_proj$"
# Two likely tokens make an answer repeat itself, so that drafts are proposed and some are accepted.
PLAIN = shoal.Sampling(max_tokens=24, temperature=1.0, ignore_eos=True, top_logprobs=3, logit_bias={97: 14, 98: 12})
SCHEMA = {"type": "array", "items": {"enum": ["aaaa", "abab"]}, "minItems": 3}
SAMPLINGS = [PLAIN, replace(PLAIN, n=3), replace(PLAIN, json_schema=SCHEMA), replace(PLAIN, prompt_logprobs=True)]


def drawn_split(rng, model):
    allowed = [layer for layer in range(1, model.spec.layers) if model.can_split_before(layer)]
    cuts = sorted(rng.sample(allowed, min(rng.randrange(3), len(allowed))))
    return pipeline(*cuts)(model)


def drawn_cluster(rng, expert_share=1):
    """A pipeline of up to three stages, which may leave experts on the disk, and a tensor group, with small pools."""
    splits = rng.sample([partial(drawn_split, rng), tensor(*rng.choices(range(1, 4), k=rng.randint(2, 3)))], 2)
    on_disk = OnDisk(expert_share, False, 256) if expert_share < 1 else None
    return LocalCluster(*splits, pages=rng.choice([48, 64, 200]), sequences=rng.choice([1, 2, 8]), on_disk=on_disk)


def outcome(handle):
    return [(each.tokens, each.logprobs, each.prompt_logprobs) for each in join(handle.mailbox.take())]


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 30), marks=pytest.mark.slow)], ids=["few", "many"])
@pytest.mark.parametrize("kind", CASES)
def test_chunks_hits_drafts_schemas_adapters_the_disk_preemption_splits_and_a_lost_node_change_no_bit(
    kind, seeds, tmp_path, prompt_cache, monkeypatch
):
    folder, totals = write_safetensors(tmp_path / "model", CASES[kind]), []
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.001)
    monkeypatch.setattr(offload, "MIN_PROMPT_TOKENS", 0)
    monkeypatch.setattr(offload, "_SAVE_TOKENS", 32)
    adapters = {str(n): write_adapter(tmp_path / str(n), folder, seed=n, modules=ADAPTED) for n in range(2)}
    base = LoadOptions(ctx_size=CONTEXT, kv_type="q8_0" if kind == "windowed" else "f16", adapters=adapters)
    with closing(Runner.local(folder, base.replace(threads=1, parallel=1, drafts=False))) as alone:
        for seed in seeds:
            rng = random.Random(f"{kind} {seed}")
            system = [*rng.choices(range(256), k=rng.randint(40, 300)), END]
            requests = [
                GenerateRequest(
                    [[*system, *rng.choices(range(256), k=rng.randint(1, 300))]],
                    replace(rng.choice(SAMPLINGS), seed=seed),
                    streamed=False,
                    adapter=rng.choice([None, None, *adapters]),
                )
                for _ in range(4)
            ]
            expected = [outcome(alone.submit(replace(each, uses_cache=False))) for each in requests]
            for request, answer in zip(requests[:], expected[:], strict=True):  # each chat's next turn
                prompt, sampling = [*request.prompts[0], *answer[0][0], 10, 11], replace(PLAIN, seed=seed)
                requests.append(
                    GenerateRequest(
                        [prompt], sampling, streamed=False, priority=-rng.randrange(2), adapter=request.adapter
                    )
                )
                expected.append(outcome(alone.submit(replace(requests[-1], uses_cache=False))))
            options = base.replace(threads=rng.choice([1, 2]), parallel=rng.choice([2, 8]), disk_cache=10**8)
            options = options.replace(draft=folder if seed % 2 else None)  # or else any MTP head drafts
            cluster = drawn_cluster(rng, (0.4, 0, 1)[seed % 3])
            with monkeypatch.context() as patch, cluster.running(folder, options) as runner:
                patch.setattr(Pacer, "budget", lambda *_, draw=rng.randint, **__: Budget(draw(20, 256), 256))
                cluster.chains[0].steps_left = rng.randint(5, 40)
                assert [outcome(each) for each in [*map(runner.submit, requests)]] == expected
                # The replica that is left takes them all again, from its disk where its pools are too small.
                assert [outcome(each) for each in [*map(runner.submit, requests[4:])]] == expected[4:]
                stats = runner.stats
                assert not stats.failed_steps
                is_lost = cluster.chains[0].fault is not None
                totals.append((stats.cached_tokens, stats.disk_hit_tokens, stats.accepted_drafts, is_lost))
    assert all(map(any, zip(*totals, strict=True))), totals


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
    with pytest.raises(shoal.ShoalError, match="leave out `kv_type`"):
        shoal.Engine(write_safetensors(tmp_path, CASES["latent"]), kv_type="q8_0")
    if "mlx" in installed_backends():
        with pytest.raises(shoal.ShoalError, match="mlx back end has no `kv_type='q8_0'`"):
            shoal.Engine(smol, kv_type="q8_0", backend="mlx")
