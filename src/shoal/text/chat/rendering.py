"""Renders a chat's history through a template, after rewriting whatever that template doesn't support.

Each rewrite looks only at a message and its neighbours. So a longer history starts with the same prompt, and hits the
prefix cache.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from shoal._errors import RequestError
from shoal.text.chat.capabilities import TemplateCapabilities
from shoal.text.chat.messages import Message, has_pictures, without_pictures
from shoal.text.chat.template import render_source

_Call = dict[str, Any]
_WriteCalls = Callable[[Sequence[tuple[str, Any]]], str]  # writes calls, each a name and arguments, as the model would

RESULT_MARKERS = ("<tool_response>", "</tool_response>")

_EXAMPLES = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def render_history(
    source: str,
    supports: TemplateCapabilities,
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]],
    write: _WriteCalls,
    variables: Mapping[str, Any],
) -> str:
    """A template may fail on something that no probe had, such as a tool's schema. Then fewer features are used."""

    def render(level: TemplateCapabilities) -> str:
        listed = [_with_required_fields(tool, level) for tool in tools] if level.tools else []
        shaped = level.shape.apply(_rewrite_history(messages, level, tools, write))
        return render_source(source, shaped, listed, {**level.shape.tool_variables(listed), **variables})

    try:
        return render(supports)
    except RequestError:
        for level in (replace(supports, tools=False), supports.plain()):
            with suppress(RequestError):
                return render(level)
        raise


def _with_required_fields(tool: Mapping[str, Any], supports: TemplateCapabilities) -> Mapping[str, Any]:
    if supports.bare_tools:
        return tool
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return {**tool, "function": {"name": "", **empty, **tool["function"]}}


@dataclass
class _Exchange:
    """A message, and the results that answer its calls."""

    message: Message
    results: list[tuple[_Call | None, Message]] = field(default_factory=list)
    is_old: bool = False  # an answer without calls comes later


def _rewrite_history(
    messages: Sequence[Message], supports: TemplateCapabilities, tools: Sequence[Mapping[str, Any]], write: _WriteCalls
) -> list[Message]:
    """If the template doesn't list the offered `tools`, the system prompt does."""
    rewritten = [
        each for exchange in _exchanges(messages) for each in _rewrite_exchange(exchange, supports, write, bool(tools))
    ]
    if not supports.system_without_final_user and (tools or rewritten[-1]["role"] != "user"):
        supports = replace(supports, system=False)
    if not supports.assistant_first_with_tools and (tools or any("tool_calls" in message for message in rewritten)):
        supports = replace(supports, assistant_first=False)
    instructions = _tool_instructions(tools, write) if tools and not supports.tools else ""
    return _alternating(_rewrite_system_messages(rewritten, supports, instructions), supports)


def _exchanges(messages: Sequence[Message]) -> list[_Exchange]:
    """Pairs each result with its call. A message that came between the two goes after the result."""
    exchanges: list[_Exchange] = []
    caller, unanswered = None, list[_Call]()
    for message in messages:
        if message["role"] == "tool" and (call := _call_of(message, unanswered)) and caller:
            unanswered[:] = [each for each in unanswered if each is not call]
            caller.results.append((call, {"name": call["function"]["name"], **message, "tool_call_id": call["id"]}))
            continue
        if message["role"] == "assistant" and unanswered and caller and caller is exchanges[-1] and not caller.results:
            # Some clients send each call of one turn as a message of its own.
            caller.message = _joined([caller.message, message])
            unanswered += message.get("tool_calls", [])
            continue
        exchanges.append(_Exchange(message))
        if message["role"] == "assistant":
            caller, unanswered = exchanges[-1], list(message.get("tool_calls", []))
    answers = [i for i, each in enumerate(exchanges) if _turn_of(each.message) == "assistant"]
    for exchange in exchanges[: max(answers, default=0)]:
        exchange.is_old = True
    return exchanges


def _call_of(result: Message, unanswered: Sequence[_Call]) -> _Call | None:
    """The call that a result answers, found by id. Without ids, as in Ollama's API, by the tool's name or by order."""
    by_id = [call for call in unanswered if call["id"] == result["tool_call_id"]]
    by_name = [call for call in unanswered if call["function"]["name"] == result.get("name")]
    return next(iter(by_id or by_name or unanswered), None)


def _rewrite_exchange(
    exchange: _Exchange, supports: TemplateCapabilities, write: _WriteCalls, offers_tools: bool
) -> Iterator[Message]:
    message = exchange.message
    if message["role"] == "tool":
        yield message if supports.calls and supports.results and supports.unpaired else _plain_results([message])
        return
    if message["role"] != "assistant" and message.get("name") and not supports.names:
        message = message | {"content": f"{message['name']}: {message['content']}"}
    if not (calls := message.get("tool_calls")):
        yield message
        return
    # Most templates leave out the ids, so only the order tells the model which result is which.
    by_call = {id(call): result for call, result in exchange.results}
    results = [by_call[id(call)] for call in calls if id(call) in by_call]
    if any(has_pictures(result) for result in results):
        results = [result for _, result in exchange.results]  # the pictures keep the request's order
    if not (supports.calls and supports.results):
        yield _calls_as_text(message, write)
        if supports.tools and supports.results and not any(map(has_pictures, results)):
            yield from results
        elif results and supports.tools:
            yield _tagged_results(results)
        elif results:
            yield _plain_results(results, invites_answer=offers_tools)
        return
    if not supports.unpaired:
        results += [_no_result(call) for call in calls if id(call) not in by_call]
    split = [without_pictures(result) for result in results]
    if message["content"] and not (supports.text_before_old_calls if exchange.is_old else supports.text_before_calls):
        yield {"role": "assistant", "content": message["content"]}
        message = message | {"content": ""}
    yield from _native_calls(message, [result for result, _ in split], supports)
    if pictures := "".join(pictures for _, pictures in split):  # few templates show a picture in a result
        yield {"role": "user", "content": pictures}


def _native_calls(message: Message, results: list[Message], supports: TemplateCapabilities) -> Iterator[Message]:
    if message["content"] and message.get("reasoning_content") and not supports.text_beside_reasoning:
        message = _without(message, "reasoning_content") | {
            "content": f"{message['reasoning_content']}\n\n{message['content']}"
        }
    if supports.parallel_calls or len(message["tool_calls"]) == 1:
        yield from (message, *results)
        return
    for index, call in enumerate(message["tool_calls"]):
        yield (message if index == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
        answers = [i for i, result in enumerate(results) if result["tool_call_id"] == call["id"]]
        if answers:
            yield results.pop(answers[0])


def _calls_as_text(message: Message, write: _WriteCalls) -> Message:
    written = write([(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]])
    content = f"{message['content']}\n{written}".lstrip("\n")
    return _without(message, "tool_calls") | {"content": content}


def _no_result(call: _Call) -> Message:
    return {"role": "tool", "content": "", "tool_call_id": call["id"], "name": call["function"]["name"]}


def _rewrite_system_messages(
    messages: list[Message], supports: TemplateCapabilities, instructions: str
) -> list[Message]:
    """Leading system messages are merged. A later one stays in its place, as a user message if need be."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    leading, rest = messages[:count], messages[count:]
    if instructions:
        leading = [_joined([*leading, {"role": "system", "content": instructions}])]
    if len(leading) > 1 and not supports.several_systems:
        leading = [_joined(leading)]
    if not supports.later_system:
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if leading and (not supports.system or not (rest or supports.no_user)):
        first = _joined(leading) | {"role": "user"}
        return [_joined([first, rest[0]]), *rest[1:]] if rest and rest[0]["role"] == "user" else [first, *rest]
    roles = [message["role"] for message in rest]
    if rest and roles[0] != "user" and not (supports.assistant_first and (supports.no_user or "user" in roles)):
        rest = [{"role": "user", "content": ""}, *rest]
    return [*leading, *rest]


def _alternating(messages: list[Message], supports: TemplateCapabilities) -> list[Message]:
    """If roles must alternate, join neighbours that have the same role, or else put a filler turn between them."""
    turns: list[list[Message]] = []  # each is joined once, at the end
    speaker = None
    for message in messages:
        turn, after_result = _turn_of(message), bool(turns) and turns[-1][-1]["role"] == "tool"
        repeats = turn is not None and turn == speaker and not supports.repeated_roles
        if repeats and _turn_of(turns[-1][-1]) == turn:
            turns[-1].append(message)
            continue
        if repeats or (turn == "user" and after_result and not supports.user_after_result and speaker == "user"):
            filler = {"role": "assistant", "content": "..."} if turn == "user" else {"role": "user", "content": ""}
            turns.append([filler])
        turns.append([message])
        speaker = turn or speaker
    return [_joined(run) if len(run) > 1 else run[0] for run in turns]


def _turn_of(message: Message) -> str | None:
    """Whose turn a message is. Templates that count turns leave out calls and results."""
    return str(message["role"]) if message["role"] in ("user", "assistant") and "tool_calls" not in message else None


def _joined(messages: Sequence[Message]) -> Message:
    joined = {key: value for message in messages for key, value in message.items()}
    for key in joined.keys() & {"content", "reasoning_content"}:
        joined[key] = "\n\n".join(message[key] for message in messages if message.get(key))
    if "tool_calls" in joined:
        joined["tool_calls"] = [call for message in messages for call in message.get("tool_calls", [])]
    return joined


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}


def _tool_instructions(tools: Sequence[Mapping[str, Any]], write: _WriteCalls) -> str:
    """Describe the tools in plain text. The example calls a real tool, since a small model would copy a dummy name."""
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    function = tools[0]["function"]
    example = write([(function["name"], _example_arguments(function.get("parameters") or {}))])
    return (
        f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, reply in this form, with the name and the arguments that you need:\n{example}\n"
        "When you have the result that you need, answer in plain words."
    )


def _tagged_results(results: Sequence[Message]) -> Message:
    """Tool results as a user message in Hermes's tags, for a model that was trained on tools."""
    start, end = RESULT_MARKERS
    return {"role": "user", "content": "\n".join(f"{start}\n{result['content']}\n{end}" for result in results)}


def _plain_results(results: Sequence[Message], *, invites_answer: bool = False) -> Message:
    """Tool results as a user message without tags, which a small model that wasn't trained on tools would copy."""
    paragraphs = [f"Result of {result.get('name') or 'an earlier call'}: {result['content']}" for result in results]
    if invites_answer:  # or such a model calls the tool again for ever
        paragraphs.append("Now answer in plain words.")
    return {"role": "user", "content": "\n\n".join(paragraphs)}


def _example_arguments(schema: Mapping[str, Any]) -> dict[str, Any]:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, Mapping):
        return {}
    return {
        name: _EXAMPLES.get(str(each.get("type")), "...") if isinstance(each, Mapping) else "..."
        for name, each in properties.items()
        if not isinstance(required, list) or name in required
    }
