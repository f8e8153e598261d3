"""Log probabilities line up with the text that the client gets."""

import json
import unicodedata
from pathlib import Path

import ollama
import pytest

from shoal.service.dialects.logprobs import token_offsets
from shoal.text.tokenizers.tokenizer import read_folder_vocabulary
from tests.support.chats.scripted_chat import hermes_call
from tests.support.models import write_folder
from tests.support.serving import serving
from tests.support.tiny_models.retrieval import write_retriever

# From transformers, by tests/expected/make_loglikelihoods.py.
SCORES = json.loads((Path(__file__).parents[2] / "expected" / "loglikelihoods.json").read_text(encoding="utf-8"))
USER = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def bos_server(tmp_path_factory):
    with serving(write_folder(tmp_path_factory.mktemp("models") / "bos", adds_bos=True), quant="none") as served:
        yield served


def complete(served, prompt, **fields):
    return served.openai.completions.create(model="default", prompt=prompt, logprobs=1, **fields)


@pytest.mark.parametrize(("context", "continuation", "expected"), SCORES)
def test_both_of_lm_eval_s_ways_to_score_match_transformers(bos_server, context, continuation, expected):
    """Its gguf client finds the continuation by its offset, and local-completions by a count of tokens."""
    options = {"echo": True, "max_tokens": 1, "temperature": 0}
    scored = complete(bos_server, context + continuation, **options).choices[0].logprobs
    first = next(index for index, offset in enumerate(scored.text_offset) if offset >= len(context))
    assert sum(scored.token_logprobs[first:-1]) == pytest.approx(expected, abs=0.02)
    ids, start = (
        bos_server.post("/tokenize", content=t, add_special=True).json() for t in (context + continuation, context)
    )
    scored = complete(bos_server, [ids["tokens"]], **options).choices[0].logprobs
    assert sum(scored.token_logprobs[start["count"] : -1]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prompt", "echoed", "offsets"),
    [
        ("aé b", "aé b", [0, 0, 1, 1, 2, 3]),
        ("<s>a<s>", "<s>a<s>", [0, 3, 4]),
        ([258, 97], "<s>a", [0, 3]),
    ],
)
def test_offsets_are_positions_in_the_prompt_and_its_completion(bos_server, model, stream, prompt, echoed, offsets):
    model.reply = "x<s>北y"
    generated = [len(echoed) + at for at in (0, 1, 1, 1, 1, 2, 3)]
    for echo in (False, True):
        reply = complete(bos_server, prompt, echo=echo, stream=stream)
        choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
        assert "".join(choice.text for choice in choices) == (echoed if echo else "") + "x北y"
        assert [at for choice in choices for at in choice.logprobs.text_offset] == (offsets if echo else []) + generated


def test_offsets_survive_a_tokenizer_that_adds_a_space_and_normalises(tmp_path):
    vocabulary = read_folder_vocabulary(write_retriever(tmp_path, "xlm_roberta"))
    text = unicodedata.normalize("NFD", "Déjà  vu ﬁsh") + " swim"
    tokens = vocabulary.encode(text)
    offsets = token_offsets(vocabulary, tokens, text)
    assert (offsets[:2], offsets[-1]) == ([0, 0], len(text)) and offsets == sorted(offsets)
    first_of_last_word = len(vocabulary.encode(text.removesuffix(" swim"))) - 1
    assert offsets[first_of_last_word] == text.index(" swim")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reply", "stop", "content"),
    [
        ("Yes é北.", [], "Yes é北."),
        ("One<s> two. Three", [". T"], "One two"),
        ("a  b", [" b"], "a "),  # the two spaces are one token
        ("<think>Yes?</think>\n\nYes.", [], "Yes."),
        (f"Look.\n{hermes_call('f', {'a': 1})}", [], "Look."),
    ],
)
def test_a_chat_s_logprobs_spell_its_content(agent_server, model, stream, reply, stop, content):
    model.reply, tools = reply, [{"type": "function", "function": {"name": "f"}}]
    common = {"model": "agent", "messages": USER, "tools": tools, "logprobs": True, "stream": stream}
    answer = agent_server.openai.chat.completions.create(stop=stop, **common)
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join((choice.delta if stream else choice.message).content or "" for choice in choices) == content
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == content
    answer = ollama.Client(agent_server.url).chat(options={"stop": stop}, **common)
    theirs = [entry for chunk in (answer if stream else [answer]) for entry in chunk.logprobs or ()]
    assert [(entry.token, entry.logprob) for entry in theirs] == [(entry.token, entry.logprob) for entry in entries]
