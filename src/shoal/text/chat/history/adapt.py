"""Rewrites what a template can't render into what it can.

Each rewrite looks only at a message and those just beside it, so a longer history starts with the same prompt, and
finds it in the prefix cache.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shoal.text.chat.history import taught_tools
from shoal.text.chat.history.capabilities import Capabilities
from shoal.text.chat.history.messages import Message, has_pictures, without_pictures
from shoal.text.chat.history.taught_tools import WriteCalls

Call = dict[str, Any]


@dataclass
class _Exchange:
    """A message, and the results that answer its calls."""

    message: Message
    results: list[tuple[Call | None, Message]] = field(default_factory=list)
    is_old: bool = False  # an answer without calls comes later


def adapt(
    messages: Sequence[Message], can: Capabilities, tools: Sequence[Mapping[str, Any]], write: WriteCalls
) -> list[Message]:
    """`tools` are those offered. Where the template doesn't list them, the system prompt does."""
    adapted = [each for exchange in _exchanges(messages) for each in _written(exchange, can, write, bool(tools))]
    if not can.system_after_any and (tools or adapted[-1]["role"] != "user"):
        can = replace(can, system=False)
    if not can.calls_first and (tools or any("tool_calls" in message for message in adapted)):
        can = replace(can, no_user_first=False)
    adapted = _with_one_system(adapted, can, taught_tools.instructions(tools, write) if tools and not can.tools else "")
    return _in_turns(adapted, can)


def _exchanges(messages: Sequence[Message]) -> list[_Exchange]:
    """Pairs each result with its call. A message that came between the two goes after the result."""
    exchanges: list[_Exchange] = []
    caller, unanswered = None, list[Call]()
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


def _call_of(result: Message, unanswered: Sequence[Call]) -> Call | None:
    """By its id; or where there are no ids, as in Ollama's API, by the tool's name or the order."""
    by_id = [call for call in unanswered if call["id"] == result["tool_call_id"]]
    by_name = [call for call in unanswered if call["function"]["name"] == result.get("name")]
    return next(iter(by_id or by_name or unanswered), None)


def _written(exchange: _Exchange, can: Capabilities, write: WriteCalls, offers_tools: bool) -> Iterator[Message]:
    message = exchange.message
    if message["role"] == "tool":
        yield message if can.calls and can.results and can.unpaired else taught_tools.plain_results([message])
        return
    if message["role"] != "assistant" and message.get("name") and not can.names:
        message = message | {"content": f"{message['name']}: {message['content']}"}
    if not (calls := message.get("tool_calls")):
        yield message
        return
    # Most templates leave out the ids, so only the order tells the model which result is which.
    by_call = {id(call): result for call, result in exchange.results}
    results = [by_call[id(call)] for call in calls if id(call) in by_call]
    if any(has_pictures(result) for result in results):
        results = [result for _, result in exchange.results]  # the pictures keep the request's order
    if not (can.calls and can.results):
        yield _calls_as_text(message, write)
        if can.tools and can.results and not any(map(has_pictures, results)):
            yield from results
        elif results and can.tools:
            yield taught_tools.tagged_results(results)
        elif results:
            yield taught_tools.plain_results(results, invites_answer=offers_tools)
        return
    if not can.unpaired:
        results += [_no_result(call) for call in calls if id(call) not in by_call]
    split = [without_pictures(result) for result in results]
    if message["content"] and not (can.text_before_old_calls if exchange.is_old else can.text_before_calls):
        yield {"role": "assistant", "content": message["content"]}
        message = message | {"content": ""}
    yield from _native_calls(message, [result for result, _ in split], can)
    if pictures := "".join(pictures for _, pictures in split):  # few templates show a picture in a result
        yield {"role": "user", "content": pictures}


def _native_calls(message: Message, results: list[Message], can: Capabilities) -> Iterator[Message]:
    if message["content"] and message.get("reasoning_content") and not can.text_beside_reasoning:
        message = _without(message, "reasoning_content") | {
            "content": f"{message['reasoning_content']}\n\n{message['content']}"
        }
    if can.parallel_calls or len(message["tool_calls"]) == 1:
        yield from (message, *results)
        return
    for index, call in enumerate(message["tool_calls"]):
        yield (message if index == 0 else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
        answers = [i for i, result in enumerate(results) if result["tool_call_id"] == call["id"]]
        if answers:
            yield results.pop(answers[0])


def _calls_as_text(message: Message, write: WriteCalls) -> Message:
    written = write([(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]])
    content = f"{message['content']}\n{written}".lstrip("\n")
    return _without(message, "tool_calls") | {"content": content}


def _no_result(call: Call) -> Message:
    return {"role": "tool", "content": "", "tool_call_id": call["id"], "name": call["function"]["name"]}


def _with_one_system(messages: list[Message], can: Capabilities, instructions: str) -> list[Message]:
    """Leading system messages are merged. A later one stays where it is, as the user's if need be."""
    count = next((index for index, message in enumerate(messages) if message["role"] != "system"), len(messages))
    leading, rest = messages[:count], messages[count:]
    if instructions:
        leading = [_joined([*leading, {"role": "system", "content": instructions}])]
    if len(leading) > 1 and not can.several_systems:
        leading = [_joined(leading)]
    if not can.later_system:
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if leading and (not can.system or not (rest or can.no_user)):
        first = _joined(leading) | {"role": "user"}
        return [_joined([first, rest[0]]), *rest[1:]] if rest and rest[0]["role"] == "user" else [first, *rest]
    roles = [message["role"] for message in rest]
    if rest and roles[0] != "user" and not (can.no_user_first and (can.no_user or "user" in roles)):
        rest = [{"role": "user", "content": ""}, *rest]
    return [*leading, *rest]


def _in_turns(messages: list[Message], can: Capabilities) -> list[Message]:
    """Where the user and the assistant must take turns, neighbours are joined, and others get a turn between them."""
    turns: list[list[Message]] = []  # each is joined once, at the end
    speaker = None
    for message in messages:
        turn, after_result = _turn_of(message), bool(turns) and turns[-1][-1]["role"] == "tool"
        repeats = turn is not None and turn == speaker and not can.repeated_roles
        if repeats and _turn_of(turns[-1][-1]) == turn:
            turns[-1].append(message)
            continue
        if repeats or (turn == "user" and after_result and not can.user_after_result and speaker == "user"):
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
