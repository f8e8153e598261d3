"""The samplers of vLLM and llama.cpp: against recordings of their origin, in any batch, and over HTTP."""

import json
import math
import re
from array import array
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal.backends.contract import SampleReadout, SamplingParams
from shoal.backends.sampling.sampler import Draw, Drawer, Sampler
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.discouraging import bias_rules, biases
from shoal.text.tokenizers.tokenizer import read_vocabulary
from tests.support.models import END

RECORDED = json.loads((Path(__file__).parents[1] / "expected/samplers.json").read_text())
USER = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def engine(tiny):
    with shoal.Engine(tiny, ctx_size=512, threads=2) as engine:
        yield engine


@pytest.mark.parametrize("row", RECORDED["filters"], ids=["story", "list", "code"])
def test_each_filter_keeps_the_tokens_that_llama_cpp_keeps(row):
    logits = np.array(row["logits"] + [-math.inf] * 77, np.float32)
    drawer = Drawer(len(logits))
    for settings, kept in row["kept"]:
        # The middle of each kept token's share must give that token, and the two ends the first and the last.
        chances = np.exp(logits[kept].astype(np.float64))
        quantiles = [0.0, *((chances.cumsum() - chances / 2) / chances.sum()), 1.0]
        params = SamplingParams(1.0, **settings)
        drawn = [drawer.draw([Draw(logits, params, each, "xtc_threshold" in settings)])[0] for each in quantiles]
        assert drawn == [kept[0], *kept, kept[-1]], settings


def test_xtc_applies_as_often_as_it_is_told_to():
    sampler, logits = Sampler(3), np.log(np.array([0.7, 0.29, 0.01], np.float32))
    readout = SampleReadout(SamplingParams(1.0, xtc_probability=0.4), seed=3)
    share = np.mean([sampler.sample(logits, readout, position, []) == 0 for position in range(4000)])
    assert share == pytest.approx(0.6 * 0.7, abs=0.03)


def test_dry_gives_llama_cpps_penalties(smol):
    vocabulary = read_vocabulary(open_checkpoint(smol))
    assert sum(bool(penalties) for *_, penalties in RECORDED["dry"]) > 12
    for tokens, settings, penalties in RECORDED["dry"]:
        (bias,) = biases(bias_rules(shoal.Sampling(**settings), vocabulary, ()), array("i", tokens), 0, ())
        assert bias == pytest.approx({int(token): value for token, value in penalties.items()}, rel=1e-5), settings


# Two likely tokens repeat, so drafts are made and often accepted.
REPETITIVE = shoal.Sampling(max_tokens=120, seed=5, logit_bias={97: 7, 98: 7, 99: 5}, logprobs=1, ignore_eos=True)
SETTINGS = [
    {"typical_p": 0.6},
    {"top_n_sigma": 1.5},
    {"xtc_probability": 0.2, "xtc_threshold": 0.01},
    {"dry_multiplier": 0.3, "dry_base": 1.1},
    {"bad_words": ["aab", "bb"]},
    {"allowed_token_ids": [97, 99, 100]},
    {"min_tokens": 50, "stop_token_ids": [98]},
]


def test_each_has_the_same_bits_alone_in_a_batch_and_with_drafts(tiny, engine):
    samplings = [replace(REPETITIVE, **each) for each in SETTINGS]
    with shoal.Engine(tiny, ctx_size=512, threads=1, drafts=False) as plain:
        alone = [plain.generate("abab" * 5, each)[0] for each in samplings]
    assert len({tuple(each.tokens) for each in alone}) == len(SETTINGS)
    with shoal.Engine(tiny, ctx_size=512, threads=2, draft=tiny) as drafted:
        for runs in (drafted, engine, engine):
            together = runs.generate(["abab" * 5] * len(samplings), samplings)
            one_by_one = [runs.generate("abab" * 5, each)[0] for each in samplings]
            assert [each.logprobs for each in together + one_by_one] == [each.logprobs for each in alone * 2]
    *_, banned, allowed, least = alone
    assert "aab" not in banned.text and "bb" not in banned.text and "aa" in banned.text
    assert set(allowed.tokens) <= {97, 99, 100}
    assert 98 not in least.tokens[:50] and least.tokens[-1] == 98


def test_a_stop_string_waits_for_min_tokens_and_can_stay_in_the_text(engine, script):
    script("a.b.c.d")
    texts = [
        engine.generate("x", shoal.Sampling(stop=".", **each))[0].text
        for each in ({}, {"min_tokens": 2}, {"min_tokens": 4, "include_stop_str_in_output": True})
    ]
    assert texts == ["a", "a.b", "a.b.c."]


def test_special_tokens_stay_if_asked(engine):
    forced = shoal.Sampling(max_tokens=2, allowed_token_ids=[END], ignore_eos=True)
    name = engine._runner.model.vocabulary.piece(END).decode()
    shown = replace(forced, skip_special_tokens=False)
    ending = replace(shown, ignore_eos=False)
    samplings = [forced, shown, ending, replace(ending, include_stop_str_in_output=True)]
    assert [each.text for each in engine.generate(["x"] * 4, samplings)] == ["", name * 2, "", name]


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"choice": ['a "b"', "é|c", "x\ny"]}, 'a "b"|é\\|c|x\ny'),
        ({"regex": "[0-9]{3}", "json": None, "disable_fallback": True}, r"\d\d\d"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
        ({"grammar": 'root ::= "p" | "q"'}, "p|q"),
    ],
)
def test_structured_outputs_work_in_python_and_in_a_dialect(engine, tiny_server, outputs, pattern):
    (result,) = engine.generate("x", shoal.Sampling(structured_outputs=outputs, seed=1))
    answer = tiny_server.post("/v1/completions", prompt="x", structured_outputs=outputs, seed=1).json()
    assert re.fullmatch(pattern, result.text) and answer["choices"][0]["text"] == result.text


def test_allowed_tokens_narrow_a_grammar(engine):
    sampling = shoal.Sampling(regex="[a-z]{20}", allowed_token_ids=[48, 98, 99, END], seed=0)
    assert re.fullmatch("[bc]{20}", engine.generate("x", sampling)[0].text)


@pytest.mark.parametrize(
    "bad",
    [
        {"min_tokens": 9, "max_tokens": 3},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [10**6]},
        {"typical_p": 2},
        {"structured_outputs": {"structural_tag": "{}"}},
        {"structured_outputs": {"choice": []}},
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
    ],
)
def test_a_bad_value_is_refused_by_name(tiny_server, bad):
    response = tiny_server.post("/v1/completions", prompt="x", **bad)
    assert response.status_code == 400 and next(iter(bad)) in response.json()["error"]["message"]


def test_every_dialect_samples_as_python_does(engine, tiny_server):
    fields = {"typical_p": 0.9, "dry_multiplier": 1.0, "xtc_probability": 0.5, "top_n_sigma": 2.0, "min_tokens": 20}
    fields |= {"bad_words": ["ab"], "allowed_token_ids": [97, 98, 99, 100], "seed": 2, "max_tokens": 20}
    text = engine.chat(USER, shoal.Sampling(**fields)).text
    post = tiny_server.post
    assert post("/v1/chat/completions", messages=USER, **fields).json()["choices"][0]["message"]["content"] == text
    assert post("/v1/messages", messages=USER, **fields).json()["content"][0]["text"] == text
    assert post("/v1/responses", input="hi", **fields).json()["output"][0]["content"][0]["text"] == text
    assert post("/api/chat", messages=USER, stream=False, options=fields).json()["message"]["content"] == text
    assert (
        post("/completion", prompt="x", **fields).json()["content"]
        == engine.generate("x", shoal.Sampling(**fields))[0].text
    )


@pytest.mark.parametrize("is_chat", [False, True])
@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_token_ids_and_ranked_prompt_logprobs_where_vllm_has_them(engine, tiny_server, is_chat, stream):
    sampling = shoal.Sampling(max_tokens=9, seed=1, prompt_logprobs=20, logprobs=True)
    (own,) = engine.generate([USER] if is_chat else "hello", sampling)
    body = {"messages": USER, "logprobs": True} if is_chat else {"prompt": "hello", "logprobs": 0}
    body |= {"max_tokens": 9, "seed": 1, "stream": stream, "prompt_logprobs": 2}
    path = "/v1/chat/completions" if is_chat else "/v1/completions"
    text = tiny_server.post(path, **body, return_token_ids=True, return_tokens_as_token_ids=True).text
    events = [json.loads(line.removeprefix("data: ")) for line in text.splitlines() if "{" in line]
    choices = [event["choices"][0] for event in events]
    first = events[0] if is_chat else choices[0]
    assert first["prompt_token_ids"] == own.prompt_token_ids
    assert [token for each in choices for token in each.get("token_ids", ())] == own.tokens
    scored = [each["logprobs"] for each in choices if each["logprobs"]]
    names = (
        [e["token"] for each in scored for e in each["content"]]
        if is_chat
        else [n for each in scored for n in each["tokens"]]
    )
    assert names == [f"token_id:{token}" for token in own.tokens]
    assert first["prompt_logprobs"][0] is None
    for entries, expected in zip(first["prompt_logprobs"][1:], own.prompt_logprobs, strict=True):
        likeliest, entry = [token for token, _ in expected.top], entries[str(expected.token)]
        assert set(map(int, entries)) == {expected.token, *likeliest[:2]} and entry["logprob"] == expected.logprob
        assert (
            entry["rank"] == likeliest.index(expected.token) + 1 if expected.token in likeliest else entry["rank"] > 20
        )
