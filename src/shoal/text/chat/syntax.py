"""Describes how a model writes reasoning and tool calls. Most formats are detected, and a few are defined here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.text.chat.markers import ID, KEY, NAME
from shoal.text.chat.tools import json_type, to_json


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments in XML-like tags, as Qwen3.5 writes them. A string is bare text, and any other value is JSON."""

    starts: Mapping[str, str]  # the marker before a value, by its JSON type; it contains KEY
    end: str  # the marker after a value; it may contain KEY
    separator: str
    sorts_keys: bool = False
    has_cdata: bool = False  # a string may be wrapped in XML's <![CDATA[ ]]>

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(
            self.starts[json_type(value)].replace(KEY, key)
            + (value if isinstance(value, str) else to_json(value))
            + self.end.replace(KEY, key)
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class LiteralArguments:
    """Bare keys with values as in a programming language: Python's `k='v', n=1`, or Gemma's `k:<|"|>v<|"|>,n:1`."""

    assign: str
    separator: str
    quote: str
    sorts_keys: bool = False

    @property
    def is_python(self) -> bool:
        """Strings have escapes and either quote, nested keys are quoted, and the constants are True, False and None."""
        return self.quote in "'\""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return self.separator.join(key + self.assign + self.write_value(value) for key, value in arguments.items())

    def write_value(self, value: Any) -> str:
        if self.is_python:
            return to_json(value) if isinstance(value, str) and self.quote == '"' else repr(value)
        if isinstance(value, dict):
            return "{" + self.write(value) + "}"
        if isinstance(value, list):
            return "[" + self.separator.join(map(self.write_value, value)) + "]"
        return self.quote + value + self.quote if isinstance(value, str) else to_json(value)


@dataclass(frozen=True)
class ToolFormat:
    """Calls are written as: opener head arguments call_end (joiner head arguments call_end)* closer.

    Where there are alternatives, the first is the template's own.
    """

    openers: tuple[str, ...]
    heads: tuple[str, ...]  # each starts with NAME
    call_end: str
    joiners: tuple[str, ...]
    closer: str = ""
    arguments: TaggedArguments | LiteralArguments | None = None  # None is a JSON object

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        text = ""
        for index, (name, values) in enumerate(calls):
            start = (self.joiners if index else self.openers)[0] + self.heads[0]
            text += start.replace(ID, str(index)).replace(NAME, name)
            text += self.arguments.write(values) if self.arguments and isinstance(values, dict) else to_json(values)
            text += self.call_end.replace(ID, str(index)).replace(NAME, name)
        return text + self.closer

    @property
    def markers(self) -> list[str]:
        markers = [*self.openers, *self.heads, self.call_end, *self.joiners, self.closer]
        if isinstance(self.arguments, TaggedArguments):
            return [*markers, *self.arguments.starts.values(), self.arguments.end, self.arguments.separator]
        return [*markers, self.arguments.quote] if self.arguments else markers


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    before_end: str = ""  # the whitespace that the template writes on each side of `end`
    after_end: str = ""


@dataclass(frozen=True)
class ChatFormat:
    """How a model writes a reply, as far as its chat template shows."""

    reasoning: ReasoningFormat | None = None
    calls: ToolFormat | None = None
    content_starts: tuple[str, ...] = ()  # most models write their answer with no markers around it
    content_ends: tuple[str, ...] = ()


def is_unmarked(opener: str) -> bool:
    """Whether an opener looks like ordinary text or JSON. Such a call is recognised only at the start of an answer."""
    return opener.lstrip("[ \n")[:1] in ("", "{")


THINK = ReasoningFormat("<think>", "</think>", "\n", "\n\n")
HERMES = ToolFormat(
    openers=('<tool_call>\n{"name": "',),
    heads=(f'{NAME}", "arguments": ',),
    call_end="}\n</tool_call>",
    joiners=('\n<tool_call>\n{"name": "',),
)
# LFM2's earlier templates list the tools, but don't render past calls, so this format can't be detected.
LFM2 = ToolFormat(
    ("<|tool_call_start|>[",), (f"{NAME}(",), ")", (", ",), "]<|tool_call_end|>", LiteralArguments("=", ", ", '"')
)

# gpt-oss's template puts the recipient before the channel. The model mostly puts it after, and varies the content type.
_NEXT_MESSAGE = "<|end|><|start|>assistant"
_RECIPIENTS = (" to=functions.", "<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.")
HARMONY = ChatFormat(
    ReasoningFormat("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    ToolFormat(
        openers=_RECIPIENTS,
        heads=tuple(
            f"{NAME}{channel}{content_type}<|message|>"
            for channel in ("<|channel|>commentary", "")
            for content_type in (" json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " code", "")
        ),
        call_end="",
        joiners=tuple(_NEXT_MESSAGE + recipient for recipient in _RECIPIENTS),
    ),
    content_starts=(
        "<|channel|>final<|message|>",
        f"<|channel|>final <|constrain|>{ID}<|message|>",
        "<|channel|>commentary<|message|>",
    ),
    content_ends=(_NEXT_MESSAGE, "<|end|>"),
)
