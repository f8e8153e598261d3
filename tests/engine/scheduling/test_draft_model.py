from dataclasses import replace

import numpy as np
import pytest

import shoal
from shoal.backends.contract import SHORTLIST_RUN
from shoal.engine.load import load_alone
from shoal.engine.request import GenerateRequest
from shoal.engine.scheduling import draft_model, drafts
from shoal.engine.scheduling.pacing import Pacer
from shoal.options import LoadOptions
from tests.support.local_cluster import LocalCluster, pipeline
from tests.support.models import write_folder
from tests.support.serving import wait_until
from tests.support.tiny_models.recorded import write_safetensors

SAMPLED = shoal.Sampling(max_tokens=60, temperature=0.9, seed=3, ignore_eos=True, top_logprobs=2)


@pytest.fixture(autouse=True)
def _always_from_the_model(monkeypatch):
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.001)
    monkeypatch.setattr(Pacer, "decode_seconds", lambda *_: 100.0)
    monkeypatch.setattr(Pacer, "verifying_seconds", lambda *_: 0.0)
    monkeypatch.setattr(drafts.TextDrafter, "propose", lambda *_: {})


def run(model, prompts, samplings, **options):
    with shoal.Engine(model, threads=1, ctx_size=768, **options) as engine:
        results = [(each.tokens, each.logprobs) for s in samplings for each in engine.generate(prompts, s)]
        return results, engine._runner.stats


@pytest.mark.parametrize("kind", ["dense", "qwen3_5_moe_text"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, tmp_path, kind):
    model = tiny if kind == "dense" else write_safetensors(tmp_path, kind)
    prompts = [list(range(40, 40 + length)) for length in (1, 17, 150)]
    samplings = [SAMPLED, replace(SAMPLED, temperature=0), replace(SAMPLED, n=2, frequency_penalty=0.5, top_k=5)]
    results, stats = run(model, prompts, samplings, draft=model)
    assert results == run(model, prompts, samplings, drafts=False)[0]
    assert stats.accepted_drafts == stats.drafted_tokens > 400


def test_a_wrong_draft_model_changes_no_bit_past_its_own_context(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(draft_model, "CONTEXT", 64)
    monkeypatch.setattr(draft_model, "KEPT", 32)
    few = replace(SAMPLED, max_tokens=150, logit_bias={97: 12, 98: 11})
    prompts, samplings = [[5] * 100, [7]], [few, replace(few, regex="(aab|ab)*c", max_tokens=30), replace(few, n=6)]
    results, stats = run(tiny, prompts, samplings, draft=write_folder(tmp_path, seed=1, vocab_size=288))
    assert results == run(tiny, prompts, samplings, drafts=False)[0]
    assert stats.drafted_tokens > stats.accepted_drafts > 50 and not stats.failed_steps


def test_it_rests_while_a_pipelines_steps_have_more_sequences_between_them_than_it_has_slots(tiny):
    options, short = LoadOptions(threads=1, ctx_size=768, draft=tiny), replace(SAMPLED, max_tokens=20)
    with LocalCluster(pipeline(1)).running(tiny, options) as runner:
        crowd = runner.submit(GenerateRequest([[n] for n in range(12)], replace(SAMPLED, max_tokens=700)))
        wait_until(lambda: runner.stats.generated_tokens > 120)
        assert not runner.stats.drafted_tokens
        crowd.cancel()
        runner.submit(GenerateRequest([[7]], short, streamed=False)).mailbox.take()
        assert runner.stats.accepted_drafts > 10


def test_a_draft_model_that_does_not_fit_is_refused_by_name(tiny, smol):
    with pytest.raises(shoal.ShoalError, match=r"`draft` .*tiny has another vocabulary"):
        shoal.Engine(smol, draft=tiny)
    with pytest.raises(shoal.ShoalError, match="can't be used with `drafts=False`"):
        shoal.Engine(tiny, draft=tiny, drafts=False)


def test_a_shortlist_gives_each_row_its_own_logits_and_bans_the_rest(tiny):
    resources = load_alone("m", tiny, LoadOptions(backend="cpu", threads=2, ctx_size=64))
    stage, rng = resources.executors.stage, np.random.default_rng(0)
    rows = rng.standard_normal((3, resources.model.card.spec.width), np.float32)
    whole = stage.logits(rows).copy()
    wanted = rng.random((3, -(-whole.shape[1] // SHORTLIST_RUN))) < 0.4
    stage.shortlist(wanted)
    expected = np.where(wanted.repeat(SHORTLIST_RUN, 1)[:, : whole.shape[1]], whole, -np.inf)
    np.testing.assert_array_equal(stage.logits(rows), expected)
    resources.close()


def test_a_shortlist_has_the_common_tokens_and_those_of_the_text_until_most_are_rare():
    shortlist = draft_model.Shortlist(150_000)
    shortlist.add([5] * 50 + [100_000])
    assert shortlist.runs.nonzero()[0].tolist() == [*range(32768 // SHORTLIST_RUN), 100_000 // SHORTLIST_RUN]
    shortlist.add([120_000, 5] * 30)
    assert shortlist.runs.all()


def test_it_reads_no_prompt_for_an_answer_that_is_about_to_end(tiny, monkeypatch):
    monkeypatch.setattr(Pacer, "decode_seconds", lambda *_: 0.1)
    with shoal.Engine(tiny, draft=tiny, threads=1, ctx_size=768) as engine:
        engine._runner._loop._drafter._token_seconds = 0.01
        engine.generate([[5] * 100], replace(SAMPLED, max_tokens=10))
        assert not engine._runner.stats.drafted_tokens
        engine.generate([[6] * 100], replace(SAMPLED, max_tokens=100))
        assert engine._runner.stats.accepted_drafts
