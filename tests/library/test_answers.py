import json

import numpy as np
import pandas
import pytest
from pydantic import BaseModel, Field, field_validator

import shoal
from shoal.library import arguments
from tests.support.chats.scripted_chat import hermes_call
from tests.support.serving import serving
from tests.support.tiny_models.retrieval import QUERY, TEXTS, record, write_retriever

ASK = [{"role": "user", "content": "Hi"}]
GREEDY = shoal.Sampling(temperature=0, max_tokens=200)


@pytest.fixture(scope="module")
def engine(tiny):
    with shoal.Engine(tiny, threads=1) as engine:
        yield engine


class Fin(BaseModel):
    rays: int = Field(ge=1, le=9)


class Fish(BaseModel):
    fin: Fin
    is_wild: bool = Field(alias="wild")


def count(fish: bool) -> int:
    """Counts fish."""


def test_choices_have_the_servers_probabilities(engine, tiny_server, monkeypatch):
    monkeypatch.setattr(arguments, "_SLICE_ITEMS", 2)
    labels, texts = ["a", "ab", "c d"], ["one", "two", "three"]
    decisions = engine.choose(pandas.Series(texts), labels)
    question = {"type": "choice", "instructions": "", "choices": [{"value": label} for label in labels]}
    for text, decision in zip(texts, decisions, strict=True):
        (answer,) = tiny_server.post("/v1/decisions", input=text, questions=[question]).json()["answers"]
        assert (decision.choice, decision.confidence) == (answer["choice"], answer["confidence"])
        assert decision.probabilities == {each["value"]: each["probability"] for each in answer["probabilities"]}
    assert engine.choose("two", labels) == engine.choose([{"role": "user", "content": "two"}], labels) == decisions[1]
    assert engine.choose([], labels) == []


def test_a_pydantic_class_is_enforced_and_comes_back_parsed(engine):
    one = engine.parse("a", Fish, GREEDY)
    assert isinstance(one.fin, Fin) and engine.parse(["b", "a"], Fish, GREEDY)[1] == one
    with pytest.raises(shoal.ShoalError, match=r"cut off.*max_tokens"):
        engine.parse("a", Fish, shoal.Sampling(max_tokens=3))


def test_an_answer_that_a_validator_refuses_fails_alone(engine):
    seen = []

    class Picky(Fin):
        @field_validator("rays")
        @classmethod
        def check(cls, value):
            seen.append(value)
            assert len(seen) != 2, "not this one"
            return value

    first, second, third = engine.parse(["a", "b", "c"], Picky, GREEDY)
    assert (first.rays, third.rays) == (seen[0], seen[2])
    assert isinstance(second, shoal.ShoalError) and "Picky.rays" in str(second) and "not this one" in str(second)


def test_a_forced_tool_is_called_as_on_the_server(engine, tiny_server):
    schema = {"type": "object", "properties": {"fish": {"type": "boolean"}}, "required": ["fish"]}
    tools = [{"type": "function", "function": {"name": "count", "parameters": schema, "strict": True}}]
    reply = engine.chat(ASK, GREEDY, tools=tools, tool_choice="count")
    choice = {"type": "function", "function": {"name": "count"}}
    served = tiny_server.openai.chat.completions.create(
        model="default", messages=ASK, tools=tools, tool_choice=choice, temperature=0, max_tokens=200
    )
    (call,), (wanted,) = reply.tool_calls, served.choices[0].message.tool_calls
    assert (call.name, call.arguments) == ("count", json.loads(wanted.function.arguments))
    assert (reply.text, reply.usage.prompt_tokens) == ("", served.usage.prompt_tokens)
    assert engine.chat(ASK, GREEDY, tools=[count, Fin], tool_choice="Fin").tool_calls[0].arguments["rays"] in range(10)


def test_a_replys_parts_are_split_and_go_back_as_a_message(engine, script):
    script(text := "<think>Hm.</think>Wait." + hermes_call("count", {"fish": True}))
    reply = engine.chat(ASK, tools=[{"name": "count"}])
    function = {"name": "count", "arguments": '{"fish": true}'}
    calls = [{"id": reply.tool_calls[0].id, "type": "function", "function": function}]
    assert reply.message == {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls}
    no_tools = engine.chat(ASK)
    assert (no_tools.reasoning, no_tools.text, no_tools.tool_calls) == ("Hm.", text.partition("</think>")[2], [])
    script('<tool_call>\n{"name": "count", "arguments": {"fi')
    cut = engine.chat(ASK, tools=[{"name": "count"}])
    assert not cut.tool_calls and '{"fi' in cut.text


def test_embeddings_are_the_servers(tmp_path, monkeypatch):
    monkeypatch.setattr(arguments, "_SLICE_ITEMS", 3)
    folder = write_retriever(tmp_path, "bert")
    with shoal.Engine(folder, threads=1) as engine, serving(folder, threads=1) as served:
        for options in ({}, {"input_type": "query", "dimensions": 8}):
            wanted = [
                each["embedding"] for each in served.post("/v1/embeddings", input=TEXTS, **options).json()["data"]
            ]
            assert engine.embed(iter(TEXTS), **options).tolist() == wanted
            assert engine.embed(TEXTS[1], **options).tolist() == wanted[1]
        assert engine.embed([], dimensions=8).shape == (0, 8)
        with pytest.raises(shoal.ShoalError, match=r"counting from item 3: input\[1\] has"):
            engine.embed([*TEXTS, "fish " * 999])
        assert engine.embed("fish " * 999, truncate=True).dtype == np.float32
        with pytest.raises(shoal.ShoalError, match="dimensions is invalid"):
            engine.embed("a", dimensions="8")


def test_reranking_matches_sentence_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(arguments, "_SLICE_ITEMS", 3)
    wanted = sorted(enumerate(record("bert_reranker")["scores"][: len(TEXTS)]), key=lambda pair: -pair[1])
    with shoal.Engine(write_retriever(tmp_path, "bert_reranker"), threads=1) as engine:
        np.testing.assert_allclose(engine.rerank(QUERY, TEXTS), wanted, atol=5e-4)
        assert engine.rerank(QUERY, TEXTS, top_n=2) == engine.rerank(QUERY, TEXTS)[:2]


@pytest.mark.parametrize(
    ("words", "call"),
    [
        ("gives no embeddings", lambda engine: engine.embed("a")),
        ("is no reranker", lambda engine: engine.rerank("a", ["b"])),
        ("documents must be a list", lambda engine: engine.rerank("a", "b")),
        ("texts must be a list", lambda engine: engine.embed(pandas.DataFrame({"a": ["b"]}))),
        ("choices must be a list", lambda engine: engine.choose("a", "yes,no")),
        (r"prompts\[1\] is None", lambda engine: engine.choose(["a", None], ["b", "c"])),
        ("must be a Pydantic class", lambda engine: engine.parse("a", {"type": "object"})),
        ("leave out n", lambda engine: engine.parse("a", Fish, shoal.Sampling(regex="a"))),
        ("tools must be a list", lambda engine: engine.chat(ASK, tools=count)),
        (r"tools\[0\].name is required", lambda engine: engine.chat(ASK, tools=[{"type": "web_search"}])),
        ("doesn't list", lambda engine: engine.chat(ASK, tool_choice="required")),
    ],
)
def test_bad_arguments_are_refused_by_name(engine, words, call):
    with pytest.raises(shoal.ShoalError, match=words):
        call(engine)


@pytest.mark.parametrize(("given", "count"), [(5, 5), (0, 0), (True, 0), (None, None), (False, None)])
def test_sampling_takes_vllms_forms(tiny, given, count):
    with shoal.Engine(tiny) as engine:
        (result,) = engine.generate("a", shoal.Sampling(logprobs=given, top_k=-1, max_tokens=1))
    assert [len(each.top) for each in result.logprobs] == ([] if count is None else [count])
    for wrong in ({"logprobs": 21}, {"logprobs": "5"}, {"logprobs": 2, "top_logprobs": 3}, {"ignore_eos": "no"}):
        with pytest.raises(shoal.ShoalError, match=next(iter(wrong))):
            shoal.Sampling(**wrong)
