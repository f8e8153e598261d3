"""Requests with the shapes that Codex 0.177 and Claude Code 2.1 send. tests/support/agents.py runs the programs."""

import re

import anthropic
import pytest

from tests.support.agents import NOTE, PASSWORD, TASK, find_the_password

RULES = "Work with care. " * 250
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string", "pattern": "^(?!rm)"}}, "required": ["cmd"]}
CALLS = ("shell", {"cmd": "ls"}), ("shell", {"cmd": f"cat {NOTE}"})
RESULTS = {"ls": NOTE, f"cat {NOTE}": PASSWORD}
USER = [{"role": "user", "content": "Hello"}]
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


@pytest.fixture
def agent_model(model):
    reply = find_the_password(CALLS)
    model.reply = lambda prompt: f"<think>Hm.</think>{reply(prompt)}"
    yield model
    assert len(model.turns) == 3 and model.prompt.count("<think>Hm.</think>") == 2
    assert all(turn.cached_tokens > 0.9 * turn.prompt_tokens for turn in model.turns[1:])


def test_codex_s_loop(agent_server, agent_model):
    patch = {"type": "grammar", "syntax": "lark", "definition": 'start: ("+" /(.*)/ LF)+\n%import common.LF\n'}
    options = {
        "model": "gpt-5.5",
        "instructions": RULES,
        "tools": [
            {"type": "function", "name": "shell", "strict": False, "parameters": SCHEMA},
            {"type": "custom", "name": "apply_patch", "description": "Edits files", "format": patch},
            {"type": "namespace", "name": "goals", "description": "", "tools": [{"type": "function", "name": "get"}]},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-session",
    }
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in (("developer", "The sandbox is read-only."), ("user", "<cwd>/</cwd>"), ("user", TASK))
    ]
    for _ in range(3):
        events = agent_server.openai.responses.create(input=items, stream=True, **options)
        items += [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
        if call_id := items[-1].get("call_id"):
            output = RESULTS[items[-1]["arguments"].split('"')[3]]
            items.append({"type": "function_call_output", "call_id": call_id, "output": output})
    assert items[-1]["content"][0]["text"] == f"It is {PASSWORD}." and "read-only" in agent_model.prompt


def test_claude_code_s_loop(agent_server, agent_model):
    client, cached = anthropic.Anthropic(base_url=agent_server.url, api_key="none"), {"type": "ephemeral"}
    options = {
        "model": "claude-opus-5-6",
        "max_tokens": 128000,
        "tools": [{"name": "shell", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
    }
    messages = [{"role": "user", "content": [{"type": "text", "text": TASK, "cache_control": cached}]}]
    for turn in range(3):
        messages.append({"role": "system", "content": f"Reminder {turn}", "output_config": {"effort": "medium"}})
        billing = f"x-anthropic-billing-header: cc_version=2.1.358.{turn}; cc_entrypoint=cli; cch=a514{turn};"
        system = [{"type": "text", "text": billing}, {"type": "text", "text": RULES, "cache_control": cached}]
        with client.beta.messages.stream(system=system, messages=messages, **options) as stream:
            reply = stream.get_final_message()
        messages.append({"role": "assistant", "content": reply.content})
        if reply.stop_reason == "tool_use":
            use = reply.content[-1]
            result = {"type": "tool_result", "tool_use_id": use.id, "content": RESULTS[use.input["cmd"]]}
            messages.append({"role": "user", "content": [result]})
    assert reply.content[-1].text == f"It is {PASSWORD}."
    assert all(text in agent_model.prompt for text in ("Reminder 0", "Reminder 2", "(effort: medium)"))
    assert "billing" not in agent_model.prompt and "web_search" not in agent_model.prompt


def post(server, path, fields):
    body = {"input": USER} if path == RESPONSES else {"messages": USER, "max_tokens": 200}
    response = server.post(path, **body | fields)
    assert response.status_code == 200, response.text
    return response


@pytest.mark.parametrize(
    ("path", "hints"),
    [
        (CHAT, {"reasoning_effort": "xhigh", "verbosity": "low", "store": True, "service_tier": "flex"}),
        (CHAT, {"web_search_options": {}, "tools": [{"type": "web_search"}], "thinking_budget_tokens": -1}),
        (CHAT, {"thinking": {"type": "enabled", "budget_tokens": 1}, "prediction": {"type": "content"}}),
        (RESPONSES, {"reasoning": {"effort": "new", "summary": "detailed"}, "text": {"verbosity": "high"}}),
        (RESPONSES, {"tools": [{"type": "mcp", "name": 1}, {"type": "tool_search"}], "include": ["new.thing"]}),
        (RESPONSES, {"context_management": [{"type": "compaction"}], "truncation": "auto", "max_tool_calls": 1}),
        (MESSAGES, {"thinking": {"type": "between_tools"}, "output_config": {"effort": "max"}, "speed": "fast"}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 9999}, "mcp_servers": [{"name": "a"}]}),
        (MESSAGES, {"tools": [{"type": "browser_toolset_20260801"}], "system": "x-anthropic-billing-header: cch=1;"}),
    ],
)
def test_a_hint_that_the_model_cannot_use_changes_nothing(tiny_server, model, path, hints):
    post(tiny_server, path, {})
    assert "Yes." in post(tiny_server, path, hints).text and model.prompt == model.turns[0].prompt


@pytest.mark.parametrize("effort", ["low", "none"])
def test_an_effort_reaches_the_template_in_every_form(agent_server, model, effort):
    thinking = "disabled" if effort == "none" else "adaptive"
    update = {"type": "configuration_update", "reasoning": {"effort": effort}}
    for path, fields in (
        (CHAT, {"reasoning_effort": effort}),
        (CHAT, {"reasoning": {"effort": "low", "enabled": effort != "none"}}),
        (RESPONSES, {"reasoning": {"effort": effort}}),
        (RESPONSES, {"reasoning": {"effort": "high"}, "input": [update, *USER]}),
        (MESSAGES, {"output_config": {"effort": "low"}, "thinking": {"type": thinking}}),
    ):
        post(agent_server, path, fields)
        assert ("(effort: low)" if effort == "low" else "<think></think>") in model.prompt


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"reasoning_budget_tokens": 4}),
        (CHAT, {"thinking_token_budget": 4, "thinking_budget_tokens": -1}),
        (RESPONSES, {"reasoning": {"max_tokens": 4}}),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 4}}),
    ],
)
def test_a_budget_closes_the_reasoning_in_every_form(agent_server, model, path, fields):
    model.reply = "<think>" + "~" * 40
    assert re.search(r'"(reasoning_content|text|thinking)":"~{4}"', post(agent_server, path, fields).text)


def test_anthropic_s_documents_and_search_results_reach_the_prompt(tiny_server, model):
    content = [
        {"type": "document", "title": "one", "source": {"type": "text", "media_type": "text/plain", "data": "two"}},
        {"type": "search_result", "title": "three", "source": "four", "content": [{"type": "text", "text": "five"}]},
    ]
    billed = "x-anthropic-billing-header: cc_version=2.1.101.e51; cch=a5145;You are kind."
    post(tiny_server, MESSAGES, {"system": billed, "messages": [{"role": "user", "content": content}]})
    assert "system\nYou are kind." in model.prompt and "one\ntwo\nthree\nfour\nfive" in model.prompt
    content[0]["source"] = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
    assert (
        "one is a damaged PDF"
        in tiny_server.post(MESSAGES, max_tokens=1, messages=[{"role": "user", "content": content}]).text
    )


def test_anthropic_s_system_messages_change_the_tools_and_can_expire(agent_server, model):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": "new", "input_schema": {}}},
        },
    ]
    brief = [{"role": "system", "content": text, "clear_at": "next_user_message"} for text in ("expired", "current")]
    messages = [*USER, brief[0], {"role": "assistant", "content": "Hi"}, *USER, brief[1]]
    messages.append({"role": "system", "content": changes})
    post(agent_server, MESSAGES, {"messages": messages, "tools": [{"name": "old", "input_schema": {}}]})
    assert [text in model.prompt for text in ('"new"', '"old"', "current", "expired")] == [True, False, True, False]
