"""Scores, perplexity, and the ways in which a program gives and awaits its prompts."""

import asyncio
import json
import math

import numpy as np
import pytest
from typer.testing import CliRunner

import shoal
from shoal.cli import build_app
from tests.backends.support import needs
from tests.support.models import write_folder
from tests.support.scoring import load, reference_hidden
from tests.support.serving import wait_until
from tests.support.tiny_models.recorded import write_safetensors

CONTEXT = list(range(40, 77))
USER = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def engine(tiny):
    with shoal.Engine(tiny, ctx_size=512, quant="none") as engine:
        yield engine


@pytest.mark.parametrize("case", ["llama", "qwen3_5", pytest.param("torch", marks=needs("torch"))])
def test_scores_are_the_prompts_own_log_probabilities(tiny, tmp_path, case):
    path = write_safetensors(tmp_path, case) if case == "qwen3_5" else tiny
    with shoal.Engine(path, ctx_size=256, backend="torch" if case == "torch" else "cpu") as engine:
        greedy = engine.generate(CONTEXT, shoal.Sampling(max_tokens=20, temperature=0, ignore_eos=True))[0].tokens
        continuations = [[5], greedy, greedy[:1], [*greedy[:7], greedy[7] ^ 1], [9, 8]]
        scores = engine.score(CONTEXT, continuations)
        assert [each.is_greedy for each in scores] == [False, True, True, False, False]
        for own, tokens in zip(scores, continuations, strict=True):
            (whole,) = engine.generate(CONTEXT + tokens, shoal.Sampling(max_tokens=0, prompt_logprobs=True))
            expected = [each.logprob for each in whole.prompt_logprobs[-len(tokens) :]]
            assert own.token_logprobs == pytest.approx(expected, abs=1e-4 * (case == "torch"), rel=0)
            assert own.tokens == tokens and own.logprob == pytest.approx(sum(expected), abs=1e-3)


def test_a_context_is_computed_once_and_no_last_token_at_all(engine, steps):
    engine.reset_prefix_cache()
    engine.score(CONTEXT, [[1], [2, 3, 4], [5, 6]])
    assert sum(len(span.tokens) for spans in steps.seen for span in spans) == len(CONTEXT) + 2 + 1


def test_texts_are_tokenised_together_and_a_chat_is_continued_as_a_reply(smol):
    with shoal.Engine(smol, ctx_size=256) as engine:
        paris, rome = engine.score("The capital of France is", [" Paris", " Rome"])
        assert paris.logprob > rome.logprob and len(paris.tokens) == 1
        assert engine.score("The capital of France is ", "Paris") == paris
        assert engine.score("The capital of France is Par", "is") == paris
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        reply = engine.chat(chat, shoal.Sampling(max_tokens=6, temperature=0, logprobs=True))
        (own,), (alone,) = engine.score_many([(chat, [reply.text]), ("", ["Hello"])])
        assert own.is_greedy and own.token_logprobs == [each.logprob for each in reply.logprobs]
        assert -20 < alone.logprob < 0 and engine.score("a", []) == []
        for bad in ([""], [[]], [[10**6]], [3], ["a " * 300]):
            with pytest.raises(shoal.ShoalError, match=r"continuation|ctx_size"):
                engine.score("a", bad)


def test_perplexity_and_divergence_are_the_references(tmp_path):
    paths, text = [write_folder(tmp_path / str(seed), seed=seed) for seed in range(2)], "The quick brown fox. " * 7
    (tmp_path / "text").write_text(text)
    words = ["perplexity", paths[0], tmp_path / "text", "--quant", "none", "--window", "64", "--against", paths[1]]
    run = CliRunner().invoke(build_app(["perplexity"]), [*map(str, words), "--json"], catch_exceptions=False)
    figures, windows = json.loads(run.stdout), np.array(list(text.encode()[:128])).reshape(2, 64)

    def logprobs(path):
        logits = np.concatenate([reference_hidden(load(path), each.tolist())[1][32:63] for each in windows])
        return logits - np.log(np.exp(logits.astype(np.float64)).sum(1, keepdims=True))

    own, base = map(logprobs, paths)
    assert figures["perplexity"] == pytest.approx(math.exp(-own[range(62), windows[:, 33:].ravel()].mean()), rel=2e-3)
    assert figures["kl_divergence"] == pytest.approx((np.exp(base) * (base - own)).sum(1).mean(), rel=2e-3)
    assert (figures["tokens"], figures["same_top_token"]) == (62, (own.argmax(1) == base.argmax(1)).mean())


def test_each_prompt_may_have_its_own_sampling(engine, capsys):
    samplings = [shoal.Sampling(max_tokens=3, n=2, seed=1), shoal.Sampling(max_tokens=5, regex="a+b", seed=2)]
    results = engine.generate(["x", USER], samplings, progress=True)
    alone = engine.generate("x", samplings[0]) + engine.generate([USER], samplings[1])
    assert [(each.index, each.tokens) for each in results] == [(index, each.tokens) for index, each in enumerate(alone)]
    assert (
        results[1].prompt_token_ids == [120]
        and results[2].prompt_token_ids == engine.chat(USER, samplings[1]).prompt_token_ids
    )
    assert "3/3" in capsys.readouterr().err
    with pytest.raises(shoal.ShoalError, match="one for each"):
        engine.generate(["x"], samplings)


def test_awaited_calls_share_a_batch_and_a_cancelled_one_ends(engine, steps):
    sampling = shoal.Sampling(max_tokens=30, seed=1, ignore_eos=True)

    async def main():
        steps.hold()
        calls = [asyncio.ensure_future(engine.achat(USER, sampling)) for _ in range(20)]
        stats, before = engine._runner.stats, engine._runner.stats.submitted
        await asyncio.to_thread(wait_until, lambda: stats.submitted == before + 20)
        calls[0].cancel()
        await asyncio.wait(calls[:1])
        steps.resume()
        return await asyncio.gather(*calls[1:]), await engine.ascore("a", "b")

    replies, score = asyncio.run(main())
    assert max(len(spans) for spans in steps.seen[3:]) == 19
    assert {each.text for each in replies} == {engine.chat(USER, sampling).text} and score == engine.score("a", "b")


def test_reasoning_and_template_variables_reach_the_template(tmp_path, steps):
    template = "{{ messages[0].content }}|{{ enable_thinking }}|{{ tone }}"
    model, one = write_folder(tmp_path / "model", template=template), shoal.Sampling(max_tokens=1)
    with shoal.Engine(model, ctx_size=128) as engine:
        reply = engine.chat(USER, one, think=False, chat_template_kwargs={"tone": "dry"})
        assert bytes(reply.prompt_token_ids) == b"hi|False|dry"
        assert bytes(engine.generate([USER], one, think=True)[0].prompt_token_ids) == b"hi|True|"
        engine.batch(
            ["row"],
            tmp_path / "out.jsonl",
            sampling=one,
            think=False,
            chat_template_kwargs={"tone": "wry"},
            progress=False,
        )
        assert bytes(steps.seen[-1][0].tokens.tolist()) == b"row|False|wry"
    words = ["run", str(model), "q", "--no-think", "--chat-template-kwargs", '{"tone": "shy"}', "--max-tokens", "1"]
    CliRunner().invoke(build_app(["run"]), words, catch_exceptions=False)
    assert bytes(steps.seen[-1][0].tokens.tolist()) == b"q|False|shy"
