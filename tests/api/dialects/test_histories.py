"""A chat that began with another model or provider goes on, whatever the official SDKs let its history hold."""

import base64
from typing import get_args

import anthropic
import ollama
import openai
import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from PIL import Image

from shoal.text.picture_source import data_url
from tests.support.pictures import encoded
from tests.support.sdk_types import example, kind_of, members

PICTURE = base64.b64encode(encoded(Image.new("RGB", (8, 8)))).decode()
NOTE = "[A picture was here, which this model can't see.]"
ASKS, ANSWERS = ({"role": role, "content": "Hello"} for role in ("user", "assistant"))

# What the model reads of each kind of item, with the fields' names in brackets for their texts.
RESPONSE_ITEMS = {
    "message": ["(content)", "(text)"],
    "reasoning": ["(text)"],
    "function_call": ["(arguments)"],
    "custom_tool_call": ["(input)"],
    "tool_search_call": ["(arguments)"],
    "tool_search_output": ["Tools found"],
    "additional_tools": ["(description)"],
    "shell_call": ['"name": "shell", "arguments": {"commands": ["(commands)"]'],
    "shell_call_output": ['"stdout": "(stdout)"'],
    "local_shell_call": ['"command": ["(command)"]'],
    "apply_patch_call": ['"name": "apply_patch", "arguments": {"diff": "(diff)", "path": "(path)"'],
    "computer_call": ['"name": "computer"'],
    "computer_call_output": [NOTE],
    "clock_call": ['"name": "clock"'],
    "program": ["(code)"],
    "program_output": ["(result)"],
    "web_search_call": ["(query)"],
    "file_search_call": ["(queries)"],
    "code_interpreter_call": ["(logs)"],
    "image_generation_call": ["A picture was generated."],
    "mcp_call": ["(output)"],
    "compaction": ["was compacted"],
    "current_time_reminder": ["(current_time)"],
    **{
        f"{call}_call_output": ["(output)"]
        for call in ("function", "custom_tool", "local_shell", "apply_patch", "clock")
    },
    **{f"mcp_{kind}": [] for kind in ("list_tools", "approval_request", "approval_response")},
    "reasoning_deadline": [],
}
RESPONSE_ITEMS["custom_tool_call_output"].append("(text)")
# A reference to nothing, two demands, and video.
REFUSED_ITEMS = ("item_reference", "compaction_trigger", "configuration_update", "video_")
BLOCKS = {
    "document": "A file was here",
    "text": "(text)",
    "image": NOTE,
    "search_result": "(text)",
    "thinking": "(thinking)",
    "compaction": "(content)",
    "tool_addition": "now available",
    "tool_removal": "no longer available",
    **dict.fromkeys(("tool_use", "server_tool_use", "mcp_tool_use"), "(input)"),
    **dict.fromkeys(("tool_result", "mcp_tool_result"), "(content)"),
    "web_search_tool_result": '"title": "(title)"',
    **{
        f"{tool}_tool_result": "error_code"
        for tool in (
            "web_fetch",
            "advisor",
            "tool_search",
            *(f"{k}code_execution" for k in ("", "bash_", "text_editor_")),
        )
    },
    **dict.fromkeys(("redacted_thinking", "container_upload", "mcp_tool_listing", "fallback"), ""),
}


def claude(served):
    return anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0).beta.messages


@pytest.mark.parametrize("item_type", get_args(ResponseInputItemParam), ids=lambda each: each.__name__)
def test_each_of_responses_items_is_rendered_or_passed_over_or_refused(agent_server, model, item_type):
    kind, item = kind_of(item_type), example(item_type)
    item |= {"name": "f", "namespace": None} if "name" in item else {}
    item |= {"tools": [{"type": "function", "name": "f", "description": "(description)"}]} if "tools" in item else {}
    if kind == "computer_call_output":
        item["output"] = {"type": "computer_screenshot", "image_url": data_url(PICTURE)}
    create = agent_server.openai.responses.create
    if kind.startswith(REFUSED_ITEMS):
        with pytest.raises(openai.BadRequestError) as refusal:
            create(input=[ASKS, item | {"id": "unknown"}, ANSWERS, ASKS])
        assert refusal.value.param.startswith("input")
        return
    create(input=[ASKS, ANSWERS, ASKS])
    first = create(input=[ASKS, item, ANSWERS, ASKS])
    without, prompt = (turn.prompt for turn in model.turns)
    assert any(text in prompt for text in RESPONSE_ITEMS[kind]) if RESPONSE_ITEMS[kind] else prompt == without
    assert "encrypted" not in prompt
    create(input="More", previous_response_id=first.id)
    assert model.prompt.startswith(prompt)
    assert agent_server.http.get(f"/v1/responses/{first.id}/input_items").json()["data"][2]["type"] == kind


def test_a_hosted_call_s_result_follows_it(agent_server, model):
    call = {"type": "apply_patch_call", "call_id": "1", "operation": {"type": "delete_file", "path": "a"}}
    result = {"type": "apply_patch_call_output", "call_id": "1", "status": "failed", "output": "No such file"}
    agent_server.openai.responses.create(input=[ASKS, call | {"status": "completed"}, result])
    assert '"path": "a"}}\n</tool_call><|im_end|>\n<|im_start|>tool\nError: No such file<|im_end|>' in model.prompt


@pytest.mark.parametrize("block_type", [each for each in members(BetaContentBlockParam) if hasattr(each, "__total__")])
def test_each_of_anthropic_s_blocks_is_rendered_or_passed_over_or_refused(agent_server, model, block_type):
    kind, block = kind_of(block_type), example(block_type)
    messages = [ASKS, {"role": "assistant", "content": [block]}, ASKS, ANSWERS, ASKS]
    claude(agent_server).create(model="agent", max_tokens=9, messages=messages)
    assert BLOCKS[kind] in model.prompt if BLOCKS[kind] else "(" not in model.prompt
    assert "encrypted" not in model.prompt


def test_a_server_tool_s_turn_keeps_its_order_and_loses_its_base64(agent_server, model):
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0"}}
    blocks = [
        {"type": "text", "text": "one"},
        {"type": "server_tool_use", "id": "1", "name": "web_fetch", "input": {"url": "two"}},
        {"type": "web_fetch_tool_result", "tool_use_id": "1", "content": {"url": "three", "content": pdf}},
        {"type": "text", "text": "four"},
    ]
    claude(agent_server).create(model="agent", max_tokens=9, messages=[ASKS, ANSWERS | {"content": blocks}, ASKS])
    places = [model.prompt.index(text) for text in ("one", "two", "<|im_start|>tool", "three", "assistant\nfour")]
    assert places == sorted(places) and "JVBERi0" not in model.prompt


@pytest.mark.parametrize("summary", ["We spoke.", None])
def test_a_compaction_s_summary_replaces_what_came_before_it(agent_server, model, summary):
    blocks = [{"type": "compaction", "content": summary}, {"type": "text", "text": "later"}]
    messages = [{"role": "user", "content": "earlier"}, ANSWERS | {"content": blocks}, ASKS]
    claude(agent_server).create(model="agent", max_tokens=9, system="Be kind.", messages=messages)
    shown = [text in model.prompt for text in ("Be kind.", "earlier", "We spoke.", "later")]
    assert shown == [True, not summary, bool(summary), True]


@pytest.mark.parametrize("message_type", get_args(ChatCompletionMessageParam), ids=kind_of)
def test_each_of_a_chat_s_messages_is_rendered(agent_server, model, message_type):
    agent_server.openai.chat.completions.create(model="agent", messages=[ASKS, example(message_type), ASKS])
    assert "(content)" in model.prompt


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"content": [{"type": "refusal", "refusal": "I can't."}]}, "assistant\nI can't."),
        ({"content": None, "refusal": "I can't."}, "assistant\nI can't."),
        ({"content": None, "function_call": {"name": "f", "arguments": '{"a": 1}'}}, '"f", "arguments": {"a": 1}'),
    ],
)
def test_a_refusal_and_an_older_call_are_the_assistant_s_words(agent_server, model, fields, text):
    agent_server.openai.chat.completions.create(model="agent", messages=[ASKS, ANSWERS | fields, ASKS])
    assert text in model.prompt


def _chat(served, *later):
    content = [{"type": "image_url", "image_url": {"url": data_url(PICTURE)}}]
    served.openai.chat.completions.create(model="tiny", messages=[ASKS | {"content": content}, *later])


def _response(served, *later):
    content = [{"type": "input_image", "image_url": data_url(PICTURE)}]
    served.openai.responses.create(input=[ASKS | {"content": content}, *later])


def _message(served, *later):
    content = [{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PICTURE}}]
    claude(served).create(model="tiny", max_tokens=9, messages=[ASKS | {"content": content}, *later])


def _ollama_chat(served, *later):
    ollama.Client(served.url).chat("tiny", [ASKS | {"images": [PICTURE]}, *later])


@pytest.mark.parametrize("ask", [_chat, _response, _message, _ollama_chat])
def test_a_text_model_gets_a_note_for_an_earlier_picture_and_refuses_one_in_the_last_turn(tiny_server, model, ask):
    for later in ([ANSWERS, ASKS], [ASKS]):
        ask(tiny_server, *later)
        assert f"user\n{NOTE}" in model.prompt
    # Anthropic and Ollama take a last message from the assistant as the start of the reply.
    for later in ([], *([[ANSWERS]] if ask in (_message, _ollama_chat) else [])):
        with pytest.raises((openai.APIError, anthropic.APIError, ollama.ResponseError), match="reads no pictures"):
            ask(tiny_server, *later)


def test_a_tool_s_picture_is_refused_until_the_user_writes_again(agent_server, model):
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    result = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": data_url(PICTURE)}],
    }
    assert "reads no pictures" in agent_server.post("/v1/responses", input=[ASKS, call, result]).text
    assert agent_server.post("/v1/responses", input=[ASKS, call, result, ASKS]).is_success and NOTE in model.prompt


def test_no_label_is_chosen_for_a_picture_that_the_model_cannot_see(tiny_server):
    shows = ASKS | {"content": [{"type": "input_image", "image_url": data_url(PICTURE)}]}
    questions = [{"type": "predicate", "instructions": "A cat?"}]
    assert "reads no pictures" in tiny_server.post("/v1/decisions", input=[shows, ASKS], questions=questions).text
