"""Drafts from grammars, earlier answers and predictions: they are accepted, stay private and change no bit."""

from dataclasses import replace

import openai
import pytest

import shoal
from shoal.engine import masks
from shoal.engine.request import MAX_PREDICTION_CHARACTERS
from shoal.engine.scheduling.pacing import Pacer
from tests.support.models import write_folder
from tests.support.team import team
from tests.support.tiny_models.recorded import write_safetensors

SAMPLED = shoal.Sampling(max_tokens=80, temperature=1.0, seed=3, top_logprobs=2, ignore_eos=True)
FIELDS = {"colour_of_the_sky": {"enum": ["bright_blue", "pale_grey"]}, "is_raining_today": {"type": "boolean"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
TOOL = {"name": "report_the_weather", "parameters": SCHEMA, "strict": True}
USER = [{"role": "user", "content": "a"}]
# The tiny model's answer is then random letters, each a token.
LETTERS = dict.fromkeys(range(ord("A"), ord("z")), 30)


@pytest.fixture(autouse=True)
def _whatever_the_clock_says(monkeypatch):
    monkeypatch.setattr(Pacer, "draft_threshold", lambda *_: 0.05)
    monkeypatch.setattr(Pacer, "decode_seconds", lambda *_: 100.0)
    monkeypatch.setattr(Pacer, "verifying_seconds", lambda *_: 0.0)
    monkeypatch.setattr(masks, "_MIN_WAIT_SECONDS", 60)


def edited(text):
    return text[:20] + "123" + text[25:]


@pytest.mark.parametrize("has_draft_model", [False, True])
@pytest.mark.parametrize("kind", ["dense", "qwen3_5_moe_text"])
@pytest.mark.parametrize("temperature", [0, 1.0])
def test_each_source_is_accepted_and_changes_no_bit(tiny, tmp_path, kind, temperature, has_draft_model):
    model = tiny if kind == "dense" else write_safetensors(tmp_path, kind)
    sampling = replace(SAMPLED, temperature=temperature)
    letters = replace(sampling, logit_bias=LETTERS, frequency_penalty=1.0)
    draft = write_folder(tmp_path / "draft", seed=1, vocab_size=288) if has_draft_model else None
    with (
        shoal.Engine(model, threads=1, ctx_size=768, drafts=False) as plain,
        shoal.Engine(model, threads=1, ctx_size=768, draft=draft) as drafting,
    ):
        prediction, stats = edited(plain.generate("p", letters)[0].text), drafting._runner.stats
        for prompt, each, predicted in [
            ("s", replace(sampling, json_schema=SCHEMA), ""),
            ("r", replace(sampling, regex=r"The time is \d\d:\d\d in (London|Paris), my friend"), ""),
            ("g", replace(sampling, grammar='root ::= ("Quite right" | "Not at all") ", said " [a-z] " quickly"'), ""),
            ("p", letters, prediction),
            ("p", letters, ""),  # as an earlier answer
            ("n", replace(sampling, json_schema=SCHEMA, n=3), '{"colour_of_the_sea": 1}'),
        ]:
            before = stats.accepted_drafts
            found, expected = (
                [(r.tokens, r.logprobs, r.usage.accepted_prediction_tokens) for r in results]
                for results in (side.generate(prompt, each, prediction=predicted) for side in (drafting, plain))
            )
            assert found == expected
            assert stats.accepted_drafts - before > 0.6 * sum(len(tokens) for tokens, *_ in found), prompt


def test_a_tools_format_is_drafted(smol):
    replies, sampling = [], replace(SAMPLED, ignore_eos=False)
    for drafts in (False, True):
        with shoal.Engine(smol, threads=1, drafts=drafts) as engine:
            reply = engine.chat(USER, sampling, tools=[TOOL], tool_choice="required")
            replies.append((reply.tokens, reply.logprobs, reply.tool_calls[0].arguments))
    assert replies[0] == replies[1] and engine._runner.stats.accepted_drafts > len(reply.tokens) / 2


@pytest.mark.parametrize("shares_cache", [False, True])
def test_an_answer_is_drafted_only_for_its_own_key_and_salt(tiny, shares_cache):
    with team(tiny, access={"share_cache": shares_cache}) as (ann, bob, root):

        def is_drafted(caller, seed=1, **fields):
            before = ann.stats.accepted_drafts
            body = {"prompt": "a", "max_tokens": 60, "seed": seed, "logit_bias": LETTERS, "frequency_penalty": 2}
            caller.post("/v1/completions", **body, **fields).raise_for_status()
            return ann.stats.accepted_drafts - before > 20

        assert [is_drafted(each) for each in (ann, ann, bob, root, bob)] == [False, True, False, False, True]
        assert [is_drafted(ann, cache_salt=salt) for salt in "xyx"] == [False, False, True]
        assert not is_drafted(ann, cache_prompt=False)
        assert not is_drafted(ann, seed=2, cache_prompt=False) and not is_drafted(ann, seed=2)


def test_openais_client_sends_a_prediction_and_reads_its_counts(tiny_server):
    def create(**fields):
        body = {"model": "default", "messages": USER, "max_tokens": 60, "seed": 1, "logit_bias": LETTERS}
        return tiny_server.openai.chat.completions.create(**body, **fields, extra_body={"cache_prompt": False})

    def counts(usage):
        details = usage.completion_tokens_details
        return details.accepted_prediction_tokens, details.rejected_prediction_tokens

    plain = create()
    text, before = plain.choices[0].message.content, tiny_server.stats.accepted_drafts
    exact = create(prediction={"type": "content", "content": text})
    assert exact.choices == plain.choices and plain.usage.completion_tokens_details is None
    assert counts(exact.usage) == (60, 0) and tiny_server.stats.accepted_drafts - before > 50
    assert counts(create(prediction={"type": "content", "content": "0123"}, n=2).usage) == (0, 8)
    parts = [{"type": "text", "text": each} for each in (edited(text)[:30], edited(text)[30:])]
    *_, last = create(
        prediction={"type": "content", "content": parts}, stream=True, stream_options={"include_usage": True}
    )
    accepted, rejected = counts(last.usage)
    assert 50 < accepted <= 55 and accepted + rejected == 58

    for content in ("a" * (MAX_PREDICTION_CHARACTERS + 1), [{"type": "image_url"}], 1):
        with pytest.raises(openai.BadRequestError, match="prediction"):
            create(prediction={"type": "content", "content": content})


@pytest.mark.parametrize("prediction", [["a"], None, "\ud800"])
def test_python_refuses_a_prediction_that_is_not_text(tiny, prediction):
    with shoal.Engine(tiny, threads=1) as engine:
        for method in (engine.generate, engine.stream, engine.chat):
            with pytest.raises(shoal.ShoalError, match="prediction"):
                method(USER, prediction=prediction)
