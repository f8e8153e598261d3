"""Finds out what a chat template accepts, by rendering small conversations and looking for their words."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from shoal._errors import RequestError
from shoal.text.chat.history.messages import Message
from shoal.text.chat.history.shape import MessageShape
from shoal.text.chat.template import render_source

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_TOKENS = {"bos_token": "", "eos_token": ""}


@dataclass(frozen=True)
class Capabilities:
    """What a template renders whole and in its place. The defaults are what every template can do."""

    shape: MessageShape
    system: bool = False  # one system message, at the start
    system_after_any: bool = False  # Mistral Nemo's shows it only if the last message is the user's
    several_systems: bool = False
    later_system: bool = False
    repeated_roles: bool = False  # two messages in a row from the user, or from the assistant
    no_user_first: bool = False  # a conversation that starts with the assistant
    calls_first: bool = False  # the same where it has tools
    no_user: bool = False  # a conversation with no message from the user
    names: bool = False
    tools: bool = False  # it lists the tools that are offered
    bare_tools: bool = False  # a tool with no description and no parameters
    calls: bool = False
    results: bool = False
    parallel_calls: bool = False
    text_before_calls: bool = False
    text_before_old_calls: bool = False  # those that an answer has followed
    text_beside_reasoning: bool = False  # in a message with calls
    user_after_result: bool = False
    unpaired: bool = False  # a call with no result, and a result with no call
    sample: str = ""  # a chat with all that it can render

    def plain(self) -> "Capabilities":
        """For a history that the template refuses in spite of its probes: the user and the assistant, in turns."""
        return Capabilities(self.shape, system=self.system, system_after_any=self.system_after_any)


def _tool(name: str) -> dict[str, Any]:
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
    return {"type": "function", "function": {"name": name, "description": f"About_{name}", "parameters": schema}}


def _says(role: str, number: int) -> Message:
    return {"role": role, "content": f"Word{number}"}


def _calls(*numbers: int, **fields: str) -> Message:
    functions = {n: {"name": "find", "arguments": {"key": f"Word{n}"}} for n in numbers}
    calls = [{"id": f"call_0000000000{n}", "type": "function", "function": each} for n, each in functions.items()]
    return {"role": "assistant", "content": "", "tool_calls": calls, **fields}


def _result(number: int, call: int) -> Message:
    return _says("tool", number) | {"tool_call_id": f"call_0000000000{call}", "name": "find"}


_USER, _LOOP = _says("user", 1), [_says("user", 1), _calls(3), _result(5, 3)]
_CALLED = [*_LOOP[:2], _LOOP[2] | {"content": "Done"}]  # a result whose words are not looked for
_UNPAIRED = (
    _LOOP[:2],
    [*_LOOP[:2], _says("user", 4)],
    [*_LOOP, _says("tool", 6)],
    [_USER, _says("tool", 2)],
    [*_LOOP, _says("assistant", 6), _says("tool", 7)],
)


@dataclass(frozen=True)
class _Prober:
    source: str
    shape: MessageShape

    def render(self, messages: Sequence[Message], *, tools: bool = False, bare: bool = False) -> str:
        offered = [{"type": "function", "function": {"name": "find"}} if bare else _tool("find")] if tools else []
        try:
            return render_source(
                self.source, self.shape.apply(messages), offered, {**_TOKENS, **self.shape.tool_variables(offered)}
            )
        except RequestError:
            return ""

    def shows(self, *messages: Message, ordered: bool = True) -> bool:
        """Whether each numbered word of the messages is rendered, in the order of their numbers if `ordered`."""
        text = self.render(messages, tools=any(m["role"] == "tool" or "tool_calls" in m for m in messages))
        places = [text.find(word) for word in sorted(set(re.findall(r"Word\d", repr(messages))))]
        return -1 not in places and (not ordered or places == sorted(places))

    def shaped(self, **changes: Any) -> "_Prober":
        return _Prober(self.source, replace(self.shape, **changes))


@lru_cache(maxsize=16)
def capabilities_of(source: str, *, reads_pictures: bool) -> Capabilities:
    probe = _find_shape(source, reads_pictures)
    shows, system = probe.shows, _says("system", 0)
    answered = [_USER, _says("assistant", 2)]
    has_system = shows(system, _USER, ordered=False)
    calls = shows(*_CALLED)
    sample = [system, *answered, _USER, _calls(3, reasoning_content="Hm"), _result(5, 3)]
    return Capabilities(
        probe.shape,
        system=has_system,
        system_after_any=shows(system, *answered, ordered=False),
        several_systems=shows(system, _says("system", 2), _says("user", 3)),
        later_system=shows(*answered, _says("system", 3), _says("user", 4)) and shows(_USER, _says("system", 2)),
        repeated_roles=shows(_USER, _says("user", 2), _says("assistant", 3), _says("assistant", 4), _says("user", 5)),
        no_user_first=shows(*[system] * has_system, answered[1], _says("user", 3), ordered=False),
        calls_first=not calls or shows(*[system] * has_system, *_LOOP[1:], _says("assistant", 6), _says("user", 7)),
        no_user=shows(system) and shows(system, _says("assistant", 1)),
        names=shows(_USER | {"name": "Word0"}, ordered=False),
        tools="About_find" in probe.render([_USER], tools=True),
        bare_tools=bool(probe.render([_USER], tools=True, bare=True)),
        calls=calls,
        results=shows(*_LOOP) if calls else shows(*answered, _result(5, 3)),
        parallel_calls=shows(_USER, _calls(3, 4), _result(5, 3), _result(6, 4)),
        text_before_calls=shows(_USER, _calls(3, content="Word2"), _result(5, 3)),
        text_before_old_calls=shows(_USER, _calls(3, content="Word2"), _result(5, 3), _says("assistant", 6)),
        text_beside_reasoning=shows(_USER, _calls(3, content="Word2", reasoning_content="Hm"), _result(5, 3)),
        user_after_result=shows(*_LOOP, _says("user", 6), _says("assistant", 7), _says("user", 8)),
        unpaired=all(shows(*each) for each in _UNPAIRED),
        sample="".join(probe.render(each, tools=True) for each in (sample, sample[1:], [*answered, _USER])),
    )


def _find_shape(source: str, reads_pictures: bool) -> _Prober:
    """Tries the forms in which templates want a field, one field after another, and keeps the first that works."""
    probe = _Prober(source, MessageShape())

    def choose(field: str, values: Sequence[Any], messages: Sequence[Message]) -> _Prober:
        candidates = (probe.shaped(**{field: value}) for value in values)
        return next((each for each in candidates if each.shows(*messages, ordered=False)), probe)

    chat = [_USER, _says("assistant", 2), _says("user", 3)]
    in_parts = probe.shaped(parts=True)
    if reads_pictures and in_parts.shows(_USER) and "'text'" not in in_parts.render([_USER]):
        probe = in_parts
    probe = choose("always_tools", (False, True), [_USER])
    probe = choose("always_reasoning", (False, True), chat)
    probe = choose("parts", (probe.shape.parts, True), [_USER])
    forms = [probe.shaped(short_ids=ids, json_arguments=as_json) for as_json in (False, True) for ids in (False, True)]
    probe = next((each for each in forms if each.shows(*_CALLED)), probe)
    if "{'key'" in probe.render(_LOOP, tools=True) and probe.shaped(json_arguments=True).shows(*_LOOP):
        probe = probe.shaped(json_arguments=True)  # it prints the arguments as they come
    probe = choose("reasoning_field", _REASONING_FIELDS, [_USER, _calls(3, reasoning_content="Word2"), _result(5, 3)])
    for variable in (None, "xml_tools"):
        if "About_find" in probe.shaped(tools_variable=variable).render([_USER], tools=True):
            return probe.shaped(tools_variable=variable)
    return probe
