"""Splits a reply into reasoning, content and tool calls as it arrives. The result doesn't depend on the chunking."""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from shoal.text.chat.call_arguments import JsonScanner, json_object, read_arguments, read_json
from shoal.text.chat.markers import Cursor, Emit, MarkerSet, Parsing, split_units
from shoal.text.chat.reasoning import ReasoningRules
from shoal.text.chat.syntax import ChatFormat, ToolFormat, is_unmarked
from shoal.text.chat.tools import Schema, to_json

_OPEN_OBJECT = re.compile(r'\{\s*"[^{}]*\Z')  # matches an opener that ends inside a JSON object


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in a reply. By default, nothing."""

    syntax: ChatFormat = field(default_factory=ChatFormat)
    tools: Mapping[str, Schema] = field(default_factory=dict)  # each tool's parameters, by name
    parallel: bool = True
    in_reasoning: bool = False  # the prompt ends inside the reasoning
    is_constrained: bool = False  # a grammar shapes the answer, so its leading whitespace is kept
    # For the engine: special tokens that must stay in the text, and how to treat the reasoning.
    marker_tokens: frozenset[int] = frozenset()
    reasoning_rules: ReasoningRules | None = None


@dataclass(slots=True)  # one is made for each token, and a frozen one is slower to make
class TextDelta:
    kind: Literal["content", "reasoning", "arguments"]  # arguments belong to the latest call
    text: str
    end: int = field(default=0, compare=False)  # of content or reasoning: where it ends in the reply as generated


@dataclass(frozen=True, slots=True)
class ToolCallStart:
    index: int
    id: str
    name: str


ReplyEvent = TextDelta | ToolCallStart


@dataclass
class ParsedToolCall:
    id: str
    name: str
    arguments: str = ""

    def parsed(self) -> dict[str, Any] | None:
        """The arguments, or None if they are malformed or truncated."""
        return json_object(self.arguments)

    def as_text(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass
class ParsedReply:
    """A reply accumulated from its events."""

    content: str = ""
    reasoning: str = ""
    calls: list[ParsedToolCall] = field(default_factory=list)

    def add(self, events: Iterable[ReplyEvent]) -> None:
        for event in events:
            if isinstance(event, ToolCallStart):
                self.calls.append(ParsedToolCall(event.id, event.name))
            elif event.kind == "arguments":
                self.calls[-1].arguments += event.text
            else:
                setattr(self, event.kind, getattr(self, event.kind) + event.text)


class _CallStarts:
    """The markers with which a call may start. `leads` are a format's openers or its joiners."""

    def __init__(self, leads: Iterable[str], tool_format: ToolFormat, names: Iterable[str]) -> None:
        leads = list(leads)
        self.named = [lead + head for lead in leads for head in tool_format.heads]
        # A model may write a JSON call's keys in another order than its template, so it is also read as a whole object.
        self.objects = [lead[: found.start() + 1] for lead in leads if (found := _OPEN_OBJECT.search(lead))]
        self.up_to_arguments, self.up_to_object = MarkerSet(self.named, names), MarkerSet(self.objects)


class ReplyParser:
    """An incremental parser for one choice. It holds back text that may turn out to be a marker."""

    def __init__(self, format: ReplyFormat) -> None:
        self.calls = 0
        self._received = 0  # characters
        self._format = format
        self._cursor = Cursor()
        self._events: list[ReplyEvent] = []
        self._parse = self._reply()

    @property
    def consumed(self) -> int:
        """The characters of the reply that are parsed. No later content comes from them."""
        return self._received - len(self._cursor.text)

    def feed(self, text: str, *, last: bool = False) -> list[ReplyEvent]:
        self._received += len(text)
        self._cursor.text += text
        self._cursor.ended = last
        next(self._parse, None)
        events, self._events = self._events, []
        return events

    def _reply(self) -> Parsing[None]:
        cursor, syntax, emit = self._cursor, self._format.syntax, partial(self._emit, "content")
        starts, ends = MarkerSet(syntax.content_starts), MarkerSet(syntax.content_ends)
        breaks, openers = list(syntax.content_ends), None
        if syntax.calls:
            openers = _CallStarts(syntax.calls.openers, syntax.calls, self._format.tools)
            marked = [opener for opener in syntax.calls.openers if not is_unmarked(opener)]
            inside_text = _CallStarts(marked, syntax.calls, ())
            breaks += inside_text.objects or inside_text.named
        content_breaks = MarkerSet(breaks, self._format.tools)
        yield from self._reasoning(is_open=self._format.in_reasoning)
        while True:  # once for each message; only formats such as Harmony have several in a reply
            if not (yield from self._calls(openers)) and (start := (yield from cursor.skip(starts))):
                yield from cursor.skip_exactly(start.marker[len(start.marker.rstrip()) :])
            while True:
                if not (yield from cursor.emit_until(content_breaks, emit)):
                    return
                if (yield from self._calls(openers)):
                    continue
                if (yield from cursor.skip(ends)):
                    break
                emit(cursor.take(len(cursor.text) - len(cursor.text.lstrip()) + 1))
            yield from self._reasoning(is_open=False)

    def _reasoning(self, *, is_open: bool) -> Parsing[None]:
        cursor, reasoning = self._cursor, self._format.syntax.reasoning
        if not reasoning:
            return
        end = MarkerSet([reasoning.end])
        if is_open or (yield from cursor.skip(MarkerSet([reasoning.start]))):
            yield from cursor.skip_spaces()
            yield from cursor.emit_until(end, partial(self._emit, "reasoning"))
        if (yield from cursor.skip(end)):  # some models write only this when they don't reason
            if self._format.is_constrained:
                yield from cursor.skip_exactly(reasoning.after_end)
            else:
                yield from cursor.skip_spaces()

    def _calls(self, openers: _CallStarts | None) -> Parsing[bool]:
        """Parse any calls that come next. If there are none, nothing is consumed."""
        tool_format = self._format.syntax.calls
        if not (tool_format and openers and (yield from self._call(openers, tool_format))):
            return False
        joiners = _CallStarts(tool_format.joiners, tool_format, self._format.tools)
        while (yield from self._call(joiners, tool_format)):
            pass
        yield from self._skip_ending(tool_format.closer)
        yield from self._cursor.skip_spaces()
        markup = [*split_units(tool_format.call_end), *split_units(tool_format.closer), *joiners.named, *openers.named]
        yield from self._cursor.skip_cut_off(MarkerSet(markup, self._format.tools))
        return True

    def _call(self, starts: _CallStarts, tool_format: ToolFormat) -> Parsing[bool]:
        cursor, tools = self._cursor, self._format.tools
        head = yield from cursor.peek(starts.up_to_arguments)
        if head and head.name in tools:
            cursor.take(head.end)
            if starts.objects and (yield from cursor.next_visible()) == '"':
                yield from self._quoted_arguments(head.name)
            else:
                yield from read_arguments(cursor, tool_format, tools[head.name], self._start_call(head.name))
                if starts.objects:
                    yield from read_json(cursor, JsonScanner(depth=1), _discard)
        elif not (yield from self._whole_object(starts.up_to_object)):
            return False
        yield from self._skip_ending(tool_format.call_end.partition("}")[2] if starts.objects else tool_format.call_end)
        return True

    def _quoted_arguments(self, name: str) -> Parsing[None]:
        """Parse arguments that a model wrote as a string of JSON, as in OpenAI's API."""
        pieces = ['{"arguments": ']
        yield from read_json(self._cursor, JsonScanner(depth=1), pieces.append)
        self._start_call(name)((json_object("".join(pieces)) or {}).get("arguments", ""))

    def _whole_object(self, starts: MarkerSet) -> Parsing[bool]:
        """Parse a call that is one JSON object with its keys in any order. If it is not a call, nothing is consumed."""
        cursor, scanner = self._cursor, JsonScanner()
        if not (found := (yield from cursor.peek(starts))):
            return False
        start = found.end - 1
        while scanner.feed(cursor.text[start + scanner.seen :]) is None and not cursor.ended:
            yield
        call = json_object(cursor.text[start : start + scanner.seen]) or {}
        name = call.get("name", call.get("tool_name"))
        arguments: Any = next((call[key] for key in ("arguments", "parameters", "args") if key in call), {})
        arguments = json_object(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or name not in self._format.tools or type(arguments) is not dict:
            return False
        cursor.take(start + scanner.seen)
        self._start_call(name)(to_json(arguments))
        return True

    def _skip_ending(self, marker: str) -> Parsing[None]:
        """Models leave out parts of what closes a call, so each part is optional."""
        for unit in split_units(marker):
            yield from self._cursor.skip(MarkerSet([unit], self._format.tools))

    def _start_call(self, name: str) -> Emit:
        """Emit the start of a call, and return the function that emits its arguments."""
        if self.calls and not self._format.parallel:
            return _discard
        self._events.append(ToolCallStart(self.calls, f"call_{secrets.token_hex(12)}", name))
        self.calls += 1
        return partial(self._emit, "arguments")

    def _emit(self, kind: Literal["content", "reasoning", "arguments"], text: str) -> None:
        if text:
            self._events.append(TextDelta(kind, text, self.consumed))


def _discard(text: str) -> None:
    pass
