"""Splits a reply into reasoning, content and tool calls as it arrives. The result doesn't depend on the chunking."""

import json
import re
import secrets
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from shoal.text.chat.tools import HERMES, MISTRAL, MISTRAL_NAMED, ToolFormat
from shoal.text.tokenizers.detokenizer import first_match, partial_match_start

T = TypeVar("T")
Parsing = Generator[None, None, T]  # a parsing step: yields when it needs more text, and returns a T

_JSON_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"((?:[^"\\]|\\.)*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_NAMED_HEAD = re.compile(r"\s*([^\[\]{]+)(?:\[CALL_ID\]\w*)?\[ARGS\]\s*\{")


@dataclass(frozen=True)
class ReplyFormat:
    """What to look for in a reply."""

    tool_format: ToolFormat | None = None  # None turns tool-call parsing off
    tool_names: frozenset[str] = frozenset()
    parallel: bool = True
    thinking: bool | None = False  # whether the prompt has opened a <think>; None turns reasoning parsing off


@dataclass(slots=True)  # one is made for each token, and a frozen one is slower to make
class TextDelta:
    kind: Literal["content", "reasoning", "arguments"]  # arguments belong to the latest call
    text: str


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
        return _json_object(self.arguments)

    def as_text(self) -> str:
        return f"{self.name}({self.arguments})"


@dataclass
class Reply:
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


class ReplyParser:
    """An incremental parser for one choice. It holds back text that may turn out to be a marker."""

    def __init__(self, format: ReplyFormat) -> None:
        self.calls = 0
        self._format = format
        self._text = ""  # received, but not yet emitted
        self._ended = False
        self._events: list[ReplyEvent] = []
        self._parse = self._reply()

    def feed(self, text: str, *, last: bool = False) -> list[ReplyEvent]:
        self._text += text
        self._ended = last
        next(self._parse, None)
        events, self._events = self._events, []
        return events

    def _reply(self) -> Parsing[None]:
        thinking, tool_format = self._format.thinking, self._format.tool_format
        if thinking or (thinking is not None and (yield from self._skip("<think>"))):
            yield from self._skip_spaces()
            yield from self._emit_until("reasoning", ["</think>"])
            yield from self._skip_spaces()
        if tool_format and not tool_format.start_marker:
            yield from self._skip("<|python_tag|>")
            while (yield from self._json_call()):
                yield from self._skip(";")
                yield from self._skip_spaces()
        start_markers = [tool_format.start_marker] if tool_format and tool_format.start_marker else []
        while consumed := (yield from self._emit_until("content", start_markers)):
            if not (yield from self._calls(tool_format)):
                self._emit("content", consumed)

    def _calls(self, tool_format: ToolFormat | None) -> Parsing[bool]:
        """Parse the calls after a start marker. If there are none, nothing is consumed."""
        if tool_format is HERMES:
            if not (yield from self._json_call()):
                return False
            yield from self._skip("</tool_call>")
        elif tool_format in (MISTRAL, MISTRAL_NAMED) and (yield from self._peek("[")):
            if not (yield from self._json_call(after=self._text.index("[") + 1)):
                return False
            while (yield from self._skip(",")) and (yield from self._json_call()):
                pass
            yield from self._skip("]")
        elif not (yield from self._named_call()):
            return False
        yield from self._skip_spaces()
        return True

    def _named_call(self) -> Parsing[bool]:
        while "{" not in self._text and not self._ended:
            yield
        head = _NAMED_HEAD.match(self._text)
        if not head or head[1] not in self._format.tool_names:
            return False
        self._text = self._text[head.end() - 1 :]
        yield from self._arguments(head[1])
        return True

    def _json_call(self, after: int = 0) -> Parsing[bool]:
        """A call as one JSON object, streamed if its name comes first. If it is not a call, nothing is consumed."""
        if not (yield from self._peek("{", after)):
            return False
        start, scanner = self._text.index("{", after), _JsonScanner()
        while True:
            head = _JSON_HEAD.match(self._text, start)
            name = (_json_object(f'{{"name": "{head[1]}"}}') or {}).get("name") if head else None
            if head and name in self._format.tool_names:
                self._text = self._text[head.end() - 1 :]
                yield from self._arguments(name)
                yield from self._object(_JsonScanner(depth=1), emit=False)
                return True
            if (length := scanner.feed(self._text[start + scanner.seen :])) is not None or self._ended:
                break
            yield
        call = (_json_object(self._text[start : start + scanner.seen]) if length is not None else None) or {}
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = _json_object(arguments) if isinstance(arguments, str) else arguments
        if (
            not isinstance(call.get("name"), str)
            or call["name"] not in self._format.tool_names
            or type(arguments) is not dict
        ):
            return False
        self._text = json.dumps(arguments, ensure_ascii=False) + self._text[start + scanner.seen :]
        yield from self._arguments(call["name"])
        return True

    def _arguments(self, name: str) -> Parsing[None]:
        wanted = self._format.parallel or not self.calls
        if wanted:
            self._events.append(ToolCallStart(self.calls, f"call_{secrets.token_hex(12)}", name))
            self.calls += 1
        yield from self._object(_JsonScanner(), emit=wanted)

    def _object(self, scanner: "_JsonScanner", *, emit: bool) -> Parsing[None]:
        """Consume text up to the end of a JSON object."""
        while True:
            length = scanner.feed(self._text)
            piece, self._text = self._text[:length], "" if length is None else self._text[length:]
            self._emit("arguments", piece if emit else "")
            if length is not None or self._ended:
                return
            yield

    def _emit_until(self, kind: Literal["content", "reasoning"], markers: Sequence[str]) -> Parsing[str]:
        """Emit text up to a marker. Returns the marker with the spaces before it, or nothing at the end."""
        while not (found := first_match(self._text, markers)):
            safe_end = len(self._text)
            if markers and not self._ended:
                safe_end = len(self._text[: partial_match_start(self._text, markers)].rstrip())
            self._emit(kind, self._text[:safe_end])
            self._text = self._text[safe_end:]
            if self._ended:
                return ""
            yield
        start, end = len(self._text[: found[0]].rstrip()), found[0] + len(found[1])
        self._emit(kind, self._text[:start])
        consumed, self._text = self._text[start:end], self._text[end:]
        return consumed

    def _peek(self, marker: str, after: int = 0) -> Parsing[bool]:
        """Whether the marker comes next, after any spaces."""
        while not (rest := self._text[after:].lstrip()).startswith(marker):
            if self._ended or not marker.startswith(rest):
                return False
            yield
        return True

    def _skip(self, marker: str) -> Parsing[bool]:
        found = yield from self._peek(marker)
        if found:
            self._text = self._text.lstrip().removeprefix(marker)
        return found

    def _skip_spaces(self) -> Parsing[None]:
        while not self._text.strip() and not self._ended:
            yield
        self._text = self._text.lstrip()

    def _emit(self, kind: Literal["content", "reasoning", "arguments"], text: str) -> None:
        if text:
            self._events.append(TextDelta(kind, text))


@dataclass
class _JsonScanner:
    """Finds where a JSON object ends, without validating it."""

    depth: int = 0
    seen: int = 0
    quoted: bool = False
    escaped: bool = False

    def feed(self, text: str) -> int | None:
        """How much of `text` completes the object, or None if all of it doesn't."""
        for length, character in enumerate(text, 1):
            self.seen += 1
            if self.quoted:
                self.quoted = self.escaped or character != '"'
                self.escaped = not self.escaped and character == "\\"
            elif character == '"':
                self.quoted = True
            elif character in "{}":
                self.depth += 1 if character == "{" else -1
                if not self.depth:
                    return length
        return None


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
        # NaN and unpaired surrogates parse, but can't be serialised in a response.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
