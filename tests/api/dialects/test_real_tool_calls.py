"""SmolLM3-3B, on its real weights, calls a tool and answers from the result, through each dialect's own client."""

import json

import anthropic
import ollama
import pytest

from tests.support.serving import serving

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM3-3B"
QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": SCHEMA}
RESULT = '{"temperature": 23, "sky": "foggy"}'


@pytest.fixture(scope="module")
def server():
    with serving(MODEL, ctx_size=2048, parallel=2) as served:
        yield served


def chat(server, effort):
    def ask(*more):
        tools = [{"type": "function", "function": TOOL}]
        options = {"tools": tools, "temperature": 0, "reasoning_effort": effort, "max_tokens": 400, "timeout": 600}
        return server.openai.chat.completions.create(model=MODEL, messages=[QUESTION, *more], **options).choices[0]

    first = ask().message
    (call,) = first.tool_calls
    second = ask(first, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    assert bool(getattr(first, "reasoning_content", None)) == (effort != "none")
    return call.function.name, json.loads(call.function.arguments), second.message.content


def responses(server):
    options = {"tools": [{"type": "function", **TOOL}], "temperature": 0, "reasoning": {"effort": "none"}}
    options |= {"model": MODEL, "max_output_tokens": 100, "timeout": 600}
    first = server.openai.responses.create(input=[QUESTION], **options)
    (call,) = [item for item in first.output if item.type == "function_call"]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    second = server.openai.responses.create(input=[result], previous_response_id=first.id, **options)
    return call.name, json.loads(call.arguments), second.output_text


def messages(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none")
    tool = {"name": TOOL["name"], "description": TOOL["description"], "input_schema": SCHEMA}

    def ask(*more):
        options = {"tools": [tool], "thinking": {"type": "disabled"}, "extra_body": {"temperature": 0}}
        with client.messages.stream(model=MODEL, messages=[QUESTION, *more], max_tokens=100, **options) as stream:
            return stream.get_final_message().content

    first = ask()
    (call,) = [block for block in first if block.type == "tool_use"]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    second = ask({"role": "assistant", "content": first}, {"role": "user", "content": [result]})
    return call.name, call.input, second[0].text


def ollama_chat(server):
    def ask(*more):
        options = {"tools": [{"type": "function", "function": TOOL}], "options": {"temperature": 0, "num_predict": 100}}
        return ollama.Client(server.url).chat(MODEL, [QUESTION, *more], think=False, **options).message

    first = ask()
    (call,) = first.tool_calls
    second = ask(first, {"role": "tool", "tool_name": call.function.name, "content": RESULT})
    return call.function.name, call.function.arguments, second.content


LOOPS = {
    "chat": lambda server: chat(server, "none"),
    "responses": responses,
    "anthropic": messages,
    "ollama": ollama_chat,
    "chat with reasoning": lambda server: chat(server, "medium"),
}


@pytest.mark.parametrize("dialect", LOOPS)
def test_a_real_model_calls_a_tool_and_answers_from_its_result(server, dialect):
    name, arguments, answer = LOOPS[dialect](server)
    assert (name, arguments) == ("get_weather", {"city": "Paris"})
    assert "23" in answer and "fog" in answer
