"""The official clients against the real server."""

import json
from typing import Literal

import anthropic
import ollama
import openai
import pydantic
import pytest

from tests.support.models import SMOL

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": WEATHER}
TOOLS = [{"type": "function", "function": FUNCTION}]
SCRIPT = '<think>Hm.</think>Looking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


class CityAnswer(pydantic.BaseModel):
    city: Literal["Paris", "Oslo"]
    certain: bool


@pytest.fixture(scope="module")
def greedy(smol_server):
    reply = smol_server.openai.chat.completions.create(model=SMOL, messages=QUESTION, temperature=0, max_tokens=20)
    assert "Paris" in reply.choices[0].message.content
    return reply.choices[0].message.content


def anthropic_messages(served):
    return anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0).messages


def test_openai_streams_with_usage_and_logprobs(smol_server, greedy):
    options = {"temperature": 0, "max_completion_tokens": 20, "logprobs": True, "top_logprobs": 3, "stop": None}
    create = smol_server.openai.chat.completions.create
    whole = create(model=SMOL, messages=QUESTION, **options)
    *chunks, last = create(
        model=SMOL, messages=QUESTION, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == greedy
    entries = [entry for chunk in chunks if chunk.choices[0].logprobs for entry in chunk.choices[0].logprobs.content]
    assert entries == whole.choices[0].logprobs.content
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries)
    end_tokens = int(whole.choices[0].finish_reason == "stop")  # which count, and have no entry
    assert (last.choices, last.usage.completion_tokens) == ([], len(entries) + end_tokens)
    assert smol_server.openai.models.list().data[0].id == smol_server.openai.models.retrieve(SMOL).id


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "weather"}}])
def test_openai_forces_a_call_from_a_model_that_knows_no_tools(smol_server, choice):
    options = {"model": SMOL, "tools": TOOLS, "temperature": 0, "max_tokens": 60}
    chat = smol_server.openai.chat.completions
    reply = chat.create(messages=QUESTION, tool_choice=choice, parallel_tool_calls=False, **options).choices[0]
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Oslo")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    assert (
        chat.create(messages=[*QUESTION, reply.message, result], tool_choice="none", **options)
        .choices[0]
        .message.content
    )


def test_openai_parses_structured_output_in_both_apis(smol_server):
    client = smol_server.openai
    assert (
        client.chat.completions.parse(model=SMOL, messages=QUESTION, response_format=CityAnswer)
        .choices[0]
        .message.parsed
    )
    assert isinstance(
        client.responses.parse(model=SMOL, input=QUESTION, text_format=CityAnswer).output_parsed, CityAnswer
    )


def test_openai_separates_reasoning(tiny_server, script):
    script(SCRIPT)
    message = (
        tiny_server.openai.chat.completions.create(model="tiny", messages=QUESTION, tools=TOOLS).choices[0].message
    )
    assert (message.reasoning_content, message.content) == ("Hm.", "Looking.")


def test_echo_scores_prompts_as_lm_eval_needs(smol_server):
    prompts = [[504, 3575, 282, 4649, 314, 7042], [504, 3575]]
    create = smol_server.openai.completions.create
    choices = create(model=SMOL, prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0).choices
    for prompt, choice in zip(prompts, choices, strict=True):
        columns = choice.logprobs
        assert (len(columns.tokens), columns.token_logprobs[0], columns.top_logprobs[0]) == (
            len(prompt) + 1,
            None,
            None,
        )
        assert [
            choice.text[at:].startswith(t) for at, t in zip(columns.text_offset, columns.tokens, strict=True)
        ].count(False) == 0
    generated = create(model=SMOL, prompt=prompts[0][:5], logprobs=1, max_tokens=1, temperature=0).choices[0]
    assert (generated.text, generated.logprobs.token_logprobs) == (" Paris", choices[0].logprobs.token_logprobs[5:6])


def test_responses_chat_and_stream(smol_server, greedy):
    options = {"model": SMOL, "input": QUESTION[0]["content"], "temperature": 0, "max_output_tokens": 20}
    assert smol_server.openai.responses.create(**options).output_text == greedy
    events = list(smol_server.openai.responses.create(stream=True, **options))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == events[-1].response.output_text
        == greedy
    )
    cut = smol_server.openai.responses.create(**options | {"max_output_tokens": 2})
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_responses_call_tools_and_take_their_results(tiny_server, script, steps):
    script(SCRIPT)
    options = {"model": "tiny", "tools": [{"type": "function", **FUNCTION}], "store": False}
    with tiny_server.openai.responses.stream(input=QUESTION, **options) as stream:
        reasoning, message, call = stream.get_final_response().output
    assert (reasoning.content[0].text, message.content[0].text, call.arguments) == (
        "Hm.",
        "Looking.",
        '{"city": "Oslo"}',
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    tiny_server.openai.responses.create(input=[*QUESTION, reasoning, message, call, result], **options)
    assert b"Sunny" in bytes(token for spans in steps.seen for token in spans[0].tokens if token < 256)


def test_anthropic_chats_streams_and_counts(smol_server, greedy):
    messages, options = (
        anthropic_messages(smol_server),
        {"model": SMOL, "max_tokens": 20, "extra_body": {"temperature": 0}},
    )
    reply = messages.create(messages=QUESTION, **options)
    with messages.stream(messages=QUESTION, **options) as stream:
        assert "".join(stream.text_stream) == reply.content[0].text == greedy
        assert stream.get_final_message().usage.output_tokens == reply.usage.output_tokens
    counted = messages.count_tokens(model=SMOL, messages=QUESTION).input_tokens
    assert counted == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    stopped = messages.create(messages=QUESTION, stop_sequences=["Paris"], **options)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    begun = greedy[: greedy.index(" Paris")]
    assert (
        messages.create(messages=[*QUESTION, {"role": "assistant", "content": begun}], **options)
        .content[0]
        .text.startswith(" Paris")
    )
    with pytest.raises(anthropic.NotFoundError):
        messages.create(messages=QUESTION, **options | {"model": "absent"})


def test_anthropic_forces_a_tool_and_takes_its_result(smol_server):
    options = {"model": SMOL, "max_tokens": 60, "tools": [{"name": "weather", "input_schema": WEATHER}]}
    reply = anthropic_messages(smol_server).create(
        messages=QUESTION, tool_choice={"type": "tool", "name": "weather"}, **options
    )
    (use,) = reply.content
    assert (reply.stop_reason, use.input["city"] in ("Paris", "Oslo")) == ("tool_use", True)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use.id, "content": "Sunny"}]}
    later = [
        *QUESTION,
        {"role": "assistant", "content": reply.content},
        result,
        {"role": "system", "content": "Be brief."},
    ]
    assert anthropic_messages(smol_server).create(messages=later, **options).usage.output_tokens


def test_anthropic_streams_blocks_with_consecutive_indices(tiny_server, script):
    script(SCRIPT)
    tools = [{"name": "weather", "input_schema": WEATHER}]
    with anthropic_messages(tiny_server).stream(model="tiny", max_tokens=200, messages=QUESTION, tools=tools) as stream:
        assert [event.index for event in stream if event.type == "content_block_start"] == [0, 1, 2]
        thinking, text, use = stream.get_final_message().content
    assert (thinking.thinking, text.text, use.input) == ("Hm.", "Looking.", {"city": "Oslo"})


def test_ollama_chats_generates_and_lists(smol_server, greedy):
    client, options = ollama.Client(smol_server.url), {"temperature": 0, "num_predict": 20}
    assert client.chat(SMOL, QUESTION, options=options).message.content == greedy
    parts = list(client.generate(f"{SMOL}:latest", QUESTION[0]["content"], options=options, stream=True))
    assert "".join(part.response for part in parts) == greedy
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert len(parts[-1].context) == parts[-1].prompt_eval_count + parts[-1].eval_count
    assert client.generate(SMOL, "And Norway?", context=parts[-1].context, options=options).prompt_eval_count > len(
        parts[-1].context
    )
    assert CityAnswer.model_validate_json(
        client.chat(SMOL, QUESTION, format=CityAnswer.model_json_schema()).message.content
    )
    assert [client.list().models[0].model] == [m.model for m in client.ps().models] == [SMOL]
    assert client.show(SMOL).modelinfo["llama.context_length"] == 8192
    assert all(part.isdigit() for part in smol_server.http.get("/api/version").json()["version"].split("."))
    with pytest.raises(ollama.ResponseError, match=r"^mirostat is not supported"):
        client.chat(SMOL, QUESTION, options={"mirostat": 2})


@pytest.mark.parametrize("stream", [False, True])
def test_ollama_calls_tools(tiny_server, script, stream):
    script(SCRIPT)
    client = ollama.Client(tiny_server.url)
    reply = client.chat("tiny", QUESTION, tools=TOOLS, stream=stream)
    messages = [part.message for part in (reply if stream else [reply])]
    assert [call.function.arguments for m in messages for call in m.tool_calls or []] == [{"city": "Oslo"}]
    assert ("".join(m.thinking or "" for m in messages), "".join(m.content for m in messages)) == ("Hm.", "Looking.")
    asked = next(message for message in messages if message.tool_calls)
    assert client.chat("tiny", [*QUESTION, asked, {"role": "tool", "tool_name": "weather", "content": "Sunny"}]).done


def test_an_error_in_mid_stream_reaches_each_client(tiny_server, steps, caplog):
    def fail(spans):
        raise RuntimeError("scripted")

    steps.check = fail
    with pytest.raises(openai.APIError, match="scripted"):
        list(tiny_server.openai.completions.create(model="tiny", prompt="a", stream=True))
    with pytest.raises(anthropic.APIError, match="scripted"):
        list(anthropic_messages(tiny_server).create(model="tiny", max_tokens=5, messages=QUESTION, stream=True))
    with pytest.raises(ollama.ResponseError, match="scripted"):
        list(ollama.Client(tiny_server.url).chat("tiny", QUESTION, stream=True))
    assert list(tiny_server.openai.responses.create(model="tiny", input="a", stream=True))[-1].type == "response.failed"
