"""Stored responses, truncation, and custom and namespaced tools, through OpenAI's client."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import openai
import pytest
from openai.types.responses import Response, ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

from shoal.service.dialects.openai import response_store as store
from shoal.service.dialects.openai.tools import CustomInput
from tests.support.batches import ended, start
from tests.support.chats.scripted_chat import hermes_call

READ = {"type": "function", "name": "read", "parameters": {"properties": {"path": {"type": "string"}}}}
FILES = {"type": "namespace", "name": "files", "description": "On the disk", "tools": [READ]}
LINES = {"type": "grammar", "syntax": "lark", "definition": 'start: line+\nline: "+" /.*/ LF\n%import common.LF'}
PATCH = {"type": "custom", "name": "patch", "format": LINES}
NESTED = PATCH | {"format": LINES | {"definition": 'start: "(" start? ")"'}}


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "home", lambda: tmp_path)
    return tmp_path / "responses/responses.sqlite"


@pytest.fixture
def responses(agent_server, model):
    return agent_server.openai.responses


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_continues_from_its_previous_response_without_its_instructions(responses, model, stream):
    previous = None
    for word in ("one", "two", "three"):
        model.reply = f"<think>{word}?</think>{word}!"
        reply = responses.create(input=word, instructions=f"rule {word}", previous_response_id=previous, stream=stream)
        reply = list(reply)[-1].response if stream else reply
        assert responses.retrieve(reply.id).model_dump() == reply.model_dump()
        assert (reply.previous_response_id, reply.output_text) == (previous, f"{word}!")
        previous = reply.id
    chained, turns = model.prompt, [{"role": "system", "content": "rule three"}]
    for word in ("one", "two"):
        turns += [{"role": "user", "content": word}]
        turns += [{"role": "assistant", "content": f"{word}!", "reasoning_content": f"{word}?"}]
    responses._client.chat.completions.create(model="agent", messages=[*turns, {"role": "user", "content": "three"}])
    assert chained == model.prompt and "one!" in chained


def test_a_reference_stands_for_its_item(responses, model):
    model.reply = "<think>Hm.</think>Looking." + hermes_call("read", {"path": "a"})
    question, output = {"role": "user", "content": "Read a."}, responses.create(input="Read a.", tools=[READ]).output
    result = {"type": "function_call_output", "call_id": output[2].call_id, "output": "text"}
    references = [{"id": output[0].id}, *({"type": "item_reference", "id": item.id} for item in output[1:])]
    for items in (output, references):
        responses.create(input=[question, *items, result], tools=[READ])
    assert model.prompt == model.turns[-2].prompt and "<think>Hm.</think>Looking.<tool_call>" in model.prompt


def test_input_items_are_listed_in_pages_and_counted(responses, agent_server):
    first = responses.create(input=[{"role": "user", "content": str(number)} for number in range(3)])
    options = {"input": "3", "previous_response_id": first.id, "instructions": "Count.", "tools": [READ]}
    second = responses.create(**options)
    texts = [item.content[0].text for item in responses.input_items.list(second.id, limit=2)]
    assert texts == ["3", "Yes.", "2", "1", "0"]
    listed = agent_server.http.get(f"/v1/responses/{second.id}/input_items?order=asc&limit=4").json()
    assert ResponseItemList.model_validate(listed).data[-1].id == first.output[0].id and listed["has_more"]
    assert responses.input_tokens.count(**options).input_tokens == second.usage.input_tokens


def test_what_is_deleted_or_unstored_is_not_on_the_disk_and_is_never_skipped(responses, database):
    unstored, deleted = responses.create(input="secret", store=False), responses.create(input="secret")
    later = responses.create(input="next", previous_response_id=deleted.id)
    assert b"secret" in database.read_bytes()
    responses.delete(deleted.id)
    assert b"secret" not in database.read_bytes()
    for gone in (unstored, deleted):
        for method in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError):
                method(gone.id)
        with pytest.raises(openai.BadRequestError, match=gone.output[0].id):
            responses.create(input=[{"type": "item_reference", "id": gone.output[0].id}])
    with pytest.raises(openai.BadRequestError, match=deleted.id):
        responses.create(input="more", previous_response_id=later.id)


def test_the_store_is_bounded_in_size_and_age_and_keeps_what_is_in_use(responses, database, monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 200_000)
    used, unused = responses.create(input="a"), responses.create(input="b")
    for _ in range(8):
        latest = responses.create(input="c", previous_response_id=used.id, text={"padding": "x" * 40_000})
    assert database.stat().st_size < 250_000 and responses.retrieve(used.id) and responses.retrieve(latest.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(unused.id)
    later = time.time() + store.MAX_DAYS * 86400 + 1
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(latest.id)
    assert b"xxxx" not in database.read_bytes()


def test_an_answer_is_given_when_it_cannot_be_stored(responses, database, caplog):
    database.parent.mkdir()
    database.write_text("not a database " * 100)
    reply = responses.create(input="a")
    assert (reply.output_text, reply.store, "is damaged" in caplog.text) == ("Yes.", False, True)


def test_a_job_s_rows_are_not_stored(agent_server, model, database):
    batch = ended(
        agent_server,
        start(agent_server, json.dumps({"custom_id": "a", "url": "/v1/responses", "body": {"input": "a"}})),
    )
    response = json.loads(agent_server.openai.files.content(batch["output_file_id"]).text)["response"]
    assert (response["status_code"], response["body"]["store"], database.exists()) == (200, False, False)


def test_a_store_of_version_1_opens(responses, model, database):
    database.parent.mkdir()
    with closing(sqlite3.connect(database)) as sql:
        sql.executescript((Path(__file__).parents[2] / "expected/stored/responses-1.sql").read_text())
    responses.create(input="Again?", previous_response_id="resp_1")
    assert "Hello?" in model.prompt and responses.retrieve("resp_1").output_text in model.prompt


def test_truncation_drops_the_oldest_turns_in_steps_and_keeps_the_task(tiny_server, model):
    items = [{"role": "user", "content": "old"}, {"role": "assistant", "content": "done"}]
    items += [{"role": "developer", "content": "the rule"}, {"role": "user", "content": "the task"}]
    for number in range(14):
        items += [{"role": "assistant", "content": f"step {number:02} " * 10}, {"role": "user", "content": "go on"}]
        tiny_server.openai.responses.create(input=items, truncation="auto", store=False)
        assert "the rule" in model.prompt and f"step {number:02}" in model.prompt
    assert "old" in model.turns[0].prompt and "old" not in model.prompt
    assert all(500 < turn.prompt_tokens <= 1024 - 128 for turn in model.turns[7:])
    assert sum(turn.cached_tokens > 500 for turn in model.turns[7:]) >= 3
    with pytest.raises(openai.BadRequestError, match="too long"):
        tiny_server.openai.responses.create(input=items)
    del items[4:]
    for number in range(9):
        items += [{"type": "function_call", "call_id": str(number), "name": "read", "arguments": "{}"}]
        items += [{"type": "function_call_output", "call_id": str(number), "output": f"result {number}"}]
    tiny_server.openai.responses.create(input=items, truncation="auto")
    assert "the task" in model.prompt and "result 0" not in model.prompt
    assert model.prompt.count('"name": "read"') == model.prompt.count("result ") > 1


def test_custom_and_namespaced_calls_stream_as_the_client_s_types_say_and_come_back(agent_server, responses, model):
    text, tools = '+a "é"\\\n+b\n', [FILES, PATCH, {"type": "web_search"}]
    calls = hermes_call("files__read", {"path": "a"}), hermes_call("patch", {"input": text})
    model.reply = "\n".join(calls)
    lines = agent_server.post("/responses", input="Go.", tools=tools, stream=True).text.splitlines()
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert "".join(e.delta for e in events if e.type == "response.custom_tool_call_input.delta") == text
    read, patch = events[-1].response.output
    assert (read.namespace, read.name, patch.type, patch.input) == ("files", "read", "custom_tool_call", text)
    assert "On the disk" in model.prompt and "start: line+" in model.prompt and "web_search" not in model.prompt
    outputs = [{"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"} for call in (read, patch)]
    again = agent_server.post("/responses", input=outputs, tools=tools, previous_response_id=events[-1].response.id)
    assert Response.model_validate(again.json()).output[1].input == text and model.reply in model.prompt


@pytest.mark.parametrize("syntax", [("lark", 'start: "a" N "\\n"\nN: /[0-9]/~2'), ("regex", "a[0-9]{2}\\n")])
def test_a_custom_tool_s_grammar_holds_a_random_model(agent_server, syntax):
    tool = {"name": "code", "format": {"type": "grammar", "syntax": syntax[0], "definition": syntax[1]}}
    quick = {"extra_body": {"reasoning_effort": "none"}, "model": "agent"}
    (call,) = agent_server.openai.responses.create(
        input="a", tools=[{"type": "custom", **tool}], tool_choice={"type": "custom", "name": "code"}, **quick
    ).output
    assert call.input[0] + call.input[3:] == "a\n" and call.input[1:3].isdigit()


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_take_custom_tools_too(agent_server, model, stream):
    model.reply = hermes_call("note", {"input": "a\nb"})
    tools, messages = [{"type": "custom", "custom": {"name": "note"}}], [{"role": "user", "content": "Go."}]
    reply = agent_server.openai.chat.completions.create(model="agent", messages=messages, tools=tools, stream=stream)
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    calls = [call for part in parts for call in part.to_dict().get("tool_calls", [])]
    assert (calls[0]["type"], "".join(call["custom"]["input"] for call in calls)) == ("custom", "a\nb")
    messages += [{"role": "assistant", "tool_calls": [calls[0] | {"custom": {"name": "note", "input": "a\nb"}}]}]
    messages += [{"role": "tool", "tool_call_id": calls[0]["id"], "content": "ok"}]
    agent_server.openai.chat.completions.create(model="agent", messages=messages, tools=tools)
    assert model.reply in model.prompt


@pytest.mark.parametrize("size", [1, 2, 3, 100])
def test_custom_input_is_the_same_in_pieces_of_any_size(size):
    text = 'a\\"\n\t😀é\\u0041'
    cases = {json.dumps({"input": text}): text, '{"patch": "a"}': "a", '{"input": 3}': '{"input": 3}', "[]": "[]"}
    for arguments, wanted in (cases | {'{"input": "a\nb"}': "a\nb", '{"input": "cut': "cut"}).items():
        decoder = CustomInput()
        pieces = [decoder.feed(arguments[start : start + size]) for start in range(0, len(arguments), size)]
        assert "".join(pieces) + decoder.feed("", last=True) == wanted == CustomInput().feed(arguments, last=True)


def test_allowed_tools_narrow_what_is_offered(responses, model):
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "read"}]}
    extra = {"type": "additional_tools", "role": "developer", "tools": [FILES]}
    responses.create(input=[extra, {"role": "user", "content": "a"}], tools=[PATCH], tool_choice=choice)
    assert "files__read" in model.prompt and "patch" not in model.prompt


def test_tools_that_the_client_s_search_finds_can_be_called(responses, model):
    search = {"type": "tool_search", "execution": "client", "parameters": {"properties": {"query": {}}}}
    model.reply = hermes_call("tool_search", {"query": "files"})
    first = list(responses.create(input="a", tools=[search], stream=True))[-1].response
    (call,) = first.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "files"})
    model.reply = hermes_call("files__read", {"path": "a"})
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [FILES]}
    (call,) = responses.create(input=[found], tools=[search], previous_response_id=first.id).output
    assert (call.namespace, call.name) == ("files", "read") and "Tools found: files__read" in model.prompt


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tools": [NESTED], "tool_choice": {"type": "custom", "name": "patch"}}, "tool_choice"),
        ({"tools": [FILES, READ | {"name": "files__read"}]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0].type"),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused_by_name(agent_server, body, field):
    error = agent_server.post("/v1/responses", **{"input": "a"} | body).json()["error"]
    assert (error["code"], error["param"]) == ("invalid_request", field)
