"""Finds out what a chat template supports, by rendering small conversations and looking for their words.

That covers roles, tools and calls, the form in which it wants each field, and the variables that control reasoning.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from shoal.text.chat.messages import Message, has_pictures, with_content_parts
from shoal.text.chat.template import probe_source

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_EFFORT_ALIASES = {"no_think": "none"}
# Variables that switch reasoning, each with its values for off and on.
_SWITCHES = ("thinking", False, True), ("thinking_mode", "disabled", "enabled"), ("thinking_budget", 0, -1)


@dataclass(frozen=True)
class MessageShape:
    """The names and forms in which a template wants the fields of a message."""

    parts: bool = False  # content is a list of parts even where it is only text
    short_ids: bool = False  # Mistral's templates refuse any call id but nine letters and digits
    json_arguments: bool = False  # a call's arguments are JSON text
    reasoning_field: str | None = None  # the field from which the template reads an answer's reasoning
    always_reasoning: bool = False  # the template fails on an answer without that field
    always_tools: bool = False  # the template fails unless `tools` is a list
    tools_variable: str | None = None  # the variable from which the template reads the tools, if not `tools`

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        return [self._shaped(dict(message)) for message in messages]

    def tool_variables(self, tools: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        if not tools:
            return {"tools": []} if self.always_tools else {}
        return {self.tools_variable: tools} if self.tools_variable else {}

    def _shaped(self, message: Message) -> Message:
        if message["role"] == "assistant" and self.always_reasoning:
            message.setdefault("reasoning_content", "")
        if self.reasoning_field and "reasoning_content" in message:
            message[self.reasoning_field] = message["reasoning_content"]
        if "tool_calls" in message:
            message["tool_calls"] = [self._shaped_call(call) for call in message["tool_calls"]]
        if message["role"] == "tool":
            message["tool_call_id"] = self._id(message.get("tool_call_id", ""))
        return with_content_parts(message) if self.parts or has_pictures(message) else message

    def _shaped_call(self, call: Mapping[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if self.json_arguments:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        return {**call, "id": self._id(call["id"]), "function": function}

    def _id(self, name: object) -> str:
        text = str(name)
        if not self.short_ids or re.fullmatch(r"[A-Za-z0-9]{9}", text):
            return text
        return hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


@dataclass(frozen=True)
class TemplateCapabilities:
    """What a template renders completely and in order. The defaults are what every template supports."""

    shape: MessageShape
    system: bool = False  # one system message, at the start
    system_without_final_user: bool = False  # Mistral Nemo's drops it unless the last message is the user's
    several_systems: bool = False
    later_system: bool = False  # a system message after the start
    repeated_roles: bool = False  # two messages in a row from the user, or from the assistant
    assistant_first: bool = False  # a conversation that starts with the assistant
    assistant_first_with_tools: bool = False
    no_user: bool = False  # a conversation with no message from the user
    names: bool = False  # a message's `name`
    tools: bool = False  # the template lists the tools that are offered
    bare_tools: bool = False  # a tool with no description and no parameters
    calls: bool = False
    results: bool = False
    parallel_calls: bool = False
    text_before_calls: bool = False
    text_before_old_calls: bool = False  # calls that an answer has since followed
    text_beside_reasoning: bool = False  # in a message with calls
    user_after_result: bool = False
    unpaired: bool = False  # a call with no result, and a result with no call
    sample: str = ""  # a rendered chat that uses everything that the template supports

    def plain(self) -> "TemplateCapabilities":
        """The fallback if a template refuses a history despite the probes: only user and assistant, alternating."""
        return TemplateCapabilities(
            self.shape, system=self.system, system_without_final_user=self.system_without_final_user
        )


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
        tool = {"type": "function", "function": {"name": "find"}} if bare else _tool("find")
        offered = [tool] if tools else []
        return probe_source(self.source, self.shape.apply(messages), offered, self.shape.tool_variables(offered)) or ""

    def shows(self, *messages: Message, ordered: bool = True) -> bool:
        """Whether each numbered word of the messages is rendered, in the order of their numbers if `ordered`."""
        text = self.render(messages, tools=any(m["role"] == "tool" or "tool_calls" in m for m in messages))
        places = [text.find(word) for word in sorted(set(re.findall(r"Word\d", repr(messages))))]
        return -1 not in places and (not ordered or places == sorted(places))

    def shaped(self, **changes: Any) -> "_Prober":
        return _Prober(self.source, replace(self.shape, **changes))


@lru_cache(maxsize=16)
def capabilities_of(source: str, *, reads_pictures: bool) -> TemplateCapabilities:
    probe = _find_shape(source, reads_pictures)
    shows, system = probe.shows, _says("system", 0)
    answered = [_USER, _says("assistant", 2)]
    has_system = shows(system, _USER, ordered=False)
    opening = [system] if has_system else []
    calls = shows(*_CALLED)
    sample = [system, *answered, _USER, _calls(3, reasoning_content="Hm"), _result(5, 3)]
    return TemplateCapabilities(
        probe.shape,
        system=has_system,
        system_without_final_user=shows(system, *answered, ordered=False),
        several_systems=shows(system, _says("system", 2), _says("user", 3)),
        later_system=shows(*answered, _says("system", 3), _says("user", 4)) and shows(_USER, _says("system", 2)),
        repeated_roles=shows(_USER, _says("user", 2), _says("assistant", 3), _says("assistant", 4), _says("user", 5)),
        assistant_first=shows(*opening, answered[1], _says("user", 3), ordered=False),
        assistant_first_with_tools=not calls or shows(*opening, *_LOOP[1:], _says("assistant", 6), _says("user", 7)),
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
    """For one field after another, try each form that templates use, and keep the first that works."""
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
        probe = probe.shaped(json_arguments=True)  # the template prints the arguments without converting them
    probe = choose("reasoning_field", _REASONING_FIELDS, [_USER, _calls(3, reasoning_content="Word2"), _result(5, 3)])
    for variable in (None, "xml_tools"):
        if "About_find" in probe.shaped(tools_variable=variable).render([_USER], tools=True):
            return probe.shaped(tools_variable=variable)
    return probe


@dataclass(frozen=True)
class _ReasoningControls:
    switches: tuple[tuple[str, Any, Any], ...]
    efforts: tuple[str, ...]  # the values of reasoning_effort that the template accepts


def can_think(source: str) -> bool:
    controls = _reasoning_controls(source)
    return bool(controls.switches or controls.efforts or re.search(r"<think>|\[THINK]|enable_thinking", source))


def thinking_variables(source: str, think: bool | str | None, budget: int | None) -> dict[str, Any]:
    """The template's variables for `think` and `budget`.

    Both are hints. An effort becomes the nearest that the template has, and a control that it lacks is ignored.
    """
    controls = _reasoning_controls(source)
    effort = think.lower() if isinstance(think, str) else None
    variables: dict[str, Any] = {}
    if think is not None or budget == 0:
        on = not (think is False or budget == 0 or effort == "none" or (effort == "minimal" and not controls.efforts))
        variables = {"enable_thinking": on} | {name: yes if on else no for name, no, yes in controls.switches}
        if controls.efforts and (not on or effort in _EFFORTS):
            variables["reasoning_effort"] = _nearest_effort(effort if on and effort else "none", controls.efforts)
    if budget and variables.get("enable_thinking", True) and _SWITCHES[-1] in controls.switches:
        variables["thinking_budget"] = budget
    return variables


def _nearest_effort(effort: str, known: tuple[str, ...]) -> str:
    """A tie goes to the higher effort. Only `none` maps to an effort that switches reasoning off."""
    ranks = {name: _EFFORTS.index(_EFFORT_ALIASES.get(name, name)) for name in known}
    wanted = _EFFORTS.index(effort)
    return min(known, key=lambda name: (wanted > 0 and ranks[name] == 0, abs(ranks[name] - wanted), -ranks[name]))


@lru_cache(maxsize=16)
def _reasoning_controls(source: str) -> _ReasoningControls:
    def rendered(**variables: Any) -> str | None:
        return probe_source(source, [{"role": "user", "content": "Hi"}], (), variables)

    def differs(name: str, off: Any, on: Any) -> bool:
        texts = {rendered(**{name: off}), rendered(**{name: on})}
        return len(texts) == 2 and None not in texts

    # A template that just prints the effort lists no values. Its model knows the usual three.
    named = {"low", "medium", "high", *re.findall(r"""['"](\w+)['"]""", source)}
    candidates = [name for name in (*_EFFORTS, *_EFFORT_ALIASES) if name in named and "reasoning_effort" in source]
    return _ReasoningControls(
        tuple(switch for switch in _SWITCHES if differs(*switch)),
        tuple(name for name in candidates if rendered(enable_thinking=True, reasoning_effort=name) is not None),
    )
