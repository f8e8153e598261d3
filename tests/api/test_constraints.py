"""Constraints through the routes, on a model that knows nothing, so that only the constraint can make an answer fit."""

import json

import httpx
import pytest

SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green"]}, "ok": {"type": "boolean"}},
    "required": ["colour", "ok"],
    "additionalProperties": False,
}
CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def ask(server, route, prefill, **fields):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}]
    more = {"continue_final_message": True} if route == CHAT else {}
    return httpx.post(server.url + route, json={"model": "tiny", "messages": messages, **more, **fields}, timeout=60)


@pytest.mark.parametrize(
    ("route", "fields", "text"),
    [
        (CHAT, {"json_schema": SCHEMA}, lambda reply: reply["choices"][0]["message"]["content"]),
        (
            "/v1/messages",
            {"max_tokens": 50, "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            lambda reply: reply["content"][0]["text"],
        ),
        ("/api/chat", {"format": SCHEMA, "stream": False}, lambda reply: reply["message"]["content"]),
    ],
    ids=["openai", "anthropic", "ollama"],
)
def test_a_prefill_and_its_continuation_fit_the_schema_together(tiny_server, route, fields, text):
    prefill = '{\n  "colour": "gr'
    value = json.loads(prefill + text(ask(tiny_server, route, prefill, **fields).json()))
    assert value in ({"colour": "green", "ok": True}, {"colour": "green", "ok": False})


@pytest.mark.parametrize("more", [{}, {"tools": TOOLS}], ids=["alone", "beside tools"])
@pytest.mark.parametrize(("prefill", "rest"), [("((", "x))"), ("((x))", "")])
def test_a_grammar_goes_on_from_a_prefill(tiny_server, prefill, rest, more):
    grammar = 'root ::= "((" inner "))"\ninner ::= "x" | "[" inner "]"'
    bias = {ord("["): -100}
    choice = ask(tiny_server, CHAT, prefill, grammar=grammar, logit_bias=bias, **more).json()["choices"][0]
    assert (choice["message"]["content"] or "", choice["finish_reason"]) == (rest, "stop")


def test_a_prefill_that_breaks_the_schema_is_a_400(tiny_server):
    response = ask(tiny_server, CHAT, '{"colour": "blue', json_schema=SCHEMA)
    assert response.status_code == 400 and "prefilled answer" in response.json()["error"]["message"]


def test_a_model_that_only_wants_digits_ends_its_number(tiny_server):
    schema, bias = {"type": "number", "minimum": 0, "maximum": 1}, {ord("0"): 60, ord("."): 50, ord("7"): 90}
    body = {"prompt": "a", "json_schema": schema, "logit_bias": bias, "max_tokens": 100, "temperature": 0}
    choice = httpx.post(tiny_server.url + "/v1/completions", json=body, timeout=60).json()["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("0." + "7" * 20, "stop")
