"""A conversation, and the prompt, grammar and reply parser that it needs."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from shoal._errors import RequestError
from shoal.text import template, tools
from shoal.text.grammar import Constraint
from shoal.text.replies import ReplyFormat
from shoal.text.tools import Convention, Tool
from shoal.text.vocabulary import Vocabulary

_ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    constraint: Constraint | None
    reply: ReplyFormat

    def tokens(self, vocabulary: Vocabulary) -> list[int]:
        # The template writes BOS itself if the model wants one.
        return vocabulary.encode(self.text, add_special=False)


@dataclass(frozen=True)
class Conversation:
    """Messages are in OpenAI's form, with text for content."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    named_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    answer: Constraint | None = None  # on a reply that is no call
    continues: bool = False  # the last message is the start of the reply
    generation_prompt: bool = True
    think: bool | str | None = None  # off, on, or an effort; None leaves it to the template
    think_field: str = "think"
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template

    def prompt(self, vocabulary: Vocabulary) -> ChatPrompt:
        messages = [_checked(message, index) for index, message in enumerate(self.messages)]
        begun = messages.pop()["content"] if self.continues and messages else ""
        if not messages:
            raise RequestError("messages is empty; send at least one from the user", "messages")
        offered = self.tools if self.tool_choice != "none" else ()
        source = template.template_source(vocabulary.conventions, tools=bool(offered))
        native = tools.convention_of(source)
        if native is None:
            messages = _as_plain_text(messages, offered)
        elif native in (tools.MISTRAL, tools.MISTRAL_NAMED):
            messages = [_with_short_ids(message) for message in messages]
        text = template.render(
            vocabulary.conventions,
            messages,
            tools=[tool.for_template() for tool in offered] if native else (),
            variables={**self._thinking_variables(source), **self.variables},
            generation_prompt=self.generation_prompt or self.continues,
        )
        convention = native or tools.HERMES
        constraint = self._constraint(convention, offered)
        thinking = text.rstrip().endswith("<think>")
        if thinking and (constraint or begun or self.think is False):
            text, thinking = text + "</think>\n\n", False
        only_answer = constraint is not None and constraint is self.answer
        reply = ReplyFormat(
            convention=convention if offered else None,
            names=frozenset(tool.name for tool in offered),
            parallel=self.parallel_calls,
            thinking=None if only_answer else thinking,
        )
        return ChatPrompt(text + begun, constraint, reply)

    def _thinking_variables(self, source: str) -> dict[str, Any]:
        if self.think is None:
            return {}
        if self.think is True and not template.can_think(source):
            raise RequestError(f"{self.think_field} asks a model that doesn't think to; leave it out", self.think_field)
        if isinstance(self.think, bool):
            return {"enable_thinking": self.think}
        if "reasoning_effort" not in source:
            raise RequestError(
                f"{self.think_field} sets an effort, and this model has none; leave it out", self.think_field
            )
        return {"enable_thinking": True, "reasoning_effort": self.think}

    def _constraint(self, convention: Convention, offered: Sequence[Tool]) -> Constraint | None:
        required = self.tool_choice == "required" or self.named_tool is not None
        callable_tools = [tool for tool in offered if self.named_tool in (None, tool.name)]
        if required and not callable_tools:
            wanted = f"the tool {self.named_tool!r:.80}" if self.named_tool else "a tool"
            raise RequestError(f"tool_choice asks for {wanted}, which tools doesn't list; add it there", "tool_choice")
        if not required and not (offered and (self.answer or any(tool.strict for tool in offered))):
            return self.answer
        parallel = self.parallel_calls and self.named_tool is None
        return tools.call_grammar(
            convention, callable_tools, parallel=parallel, optional=not required, answer=self.answer
        )


def _checked(message: Any, index: int) -> dict[str, Any]:
    """The message as templates expect it: text for content, and objects for the arguments of calls."""
    place = f"messages[{index}]"
    if not isinstance(message, Mapping):
        raise RequestError(f"{place} must be an object with a role and content", place)
    role = "system" if message.get("role") == "developer" else message.get("role")
    if role not in _ROLES:
        raise RequestError(f"{place}.role is {role!r:.40}; use one of {', '.join(_ROLES)}", f"{place}.role")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "\n".join(str(part.get("text", "")) for part in content)
    if not isinstance(content, str) and (content is not None or role != "assistant"):
        raise RequestError(f"{place}.content must be text; this model reads nothing else", f"{place}.content")
    checked = {key: value for key, value in message.items() if value is not None and value != []}
    if "tool_calls" in checked:
        checked["tool_calls"] = [_checked_call(call, f"{place}.tool_calls") for call in checked["tool_calls"]]
    return checked | {"role": role, "content": content or ""}


def _checked_call(call: Any, place: str) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
    except (KeyError, TypeError, AttributeError):
        raise RequestError(f"each of {place} needs function.name and function.arguments", place) from None
    except (ValueError, RecursionError):
        pass  # a call that a model wrote badly is still part of the conversation
    return {"id": call.get("id") or "", "type": "function", "function": {"name": str(name), "arguments": arguments}}


def _as_plain_text(messages: list[dict[str, Any]], offered: Sequence[Tool]) -> list[dict[str, Any]]:
    """Tools, calls and results inside ordinary messages, for a template that would drop them."""
    plain: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before.get("role") == "tool":
                plain[-1]["content"] += "\n" + result
            else:
                plain.append({"role": "user", "content": result})
        elif calls := message.get("tool_calls"):
            written = tools.HERMES.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            plain.append({"role": "assistant", "content": f"{message['content']}\n{written}".lstrip("\n")})
        else:
            plain.append(message)
    if not offered:
        return plain
    system = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
    return [{"role": "system", "content": system + tools.instructions(offered)}, *plain]


def _with_short_ids(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates refuse any call id but nine letters and digits."""

    def short(name: object) -> str:
        text = str(name)
        return text if re.fullmatch(r"[A-Za-z0-9]{9}", text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
