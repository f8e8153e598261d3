"""Parses a tool call's arguments in the model's own syntax, and emits them as JSON while they arrive."""

import ast
import codecs
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shoal.text.chat.markers import KEY, TAG, Cursor, Emit, MarkerSet, Parsing, split_units
from shoal.text.chat.syntax import LiteralArguments, TaggedArguments, ToolFormat
from shoal.text.chat.tools import Schema, argument_types, json_type, to_json
from shoal.text.tokenizers.detokenizer import first_match, partial_match_start

_MAX_DEPTH = 64
_ESCAPE = re.compile(
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}"
    r"""|x[0-9a-fA-F]{2}|[\\'"abfnrtv])"""
)
_LONGEST_ESCAPE = 12  # a surrogate pair


def read_arguments(cursor: Cursor, tool_format: ToolFormat, parameters: Schema, emit: Emit) -> Parsing[None]:
    """If the text ends inside the arguments, the JSON is left unfinished, so that no client acts on half a call."""
    if isinstance(tool_format.arguments, TaggedArguments):
        yield from _TaggedReader(cursor, tool_format, tool_format.arguments, emit).read(parameters)
    elif tool_format.arguments:
        yield from _LiteralReader(cursor, tool_format.arguments, emit).members(parameters, 0)
    elif (first := (yield from cursor.next_visible())) == "{":
        yield from cursor.skip_spaces()
        yield from read_json(cursor, JsonScanner(), emit)
    elif first:
        emit("{}")


def read_json(cursor: Cursor, scanner: "JsonScanner", emit: Emit) -> Parsing[None]:
    """Consume text up to the end of a JSON object."""
    while True:
        length = scanner.feed(cursor.text)
        emit(cursor.take(len(cursor.text) if length is None else length))
        if length is not None or cursor.ended:
            return
        yield


@dataclass
class JsonScanner:
    """Finds where a JSON object ends, without validating it."""

    depth: int = 0
    seen: int = 0
    quoted: bool = False
    escaped: bool = False

    def feed(self, text: str) -> int | None:
        """The length of the part of `text` that completes the object, or None if the object continues."""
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


class _TaggedReader:
    def __init__(self, cursor: Cursor, tool_format: ToolFormat, syntax: TaggedArguments, emit: Emit) -> None:
        self._cursor, self._syntax, self._emit = cursor, syntax, emit
        starts = list(syntax.starts.values())
        self._starts = MarkerSet([*starts, *(syntax.separator + start for start in starts)])
        self._call_end = MarkerSet([tool_format.call_end])
        ending = tool_format.call_end + tool_format.closer
        self._call_ends = MarkerSet([*split_units(ending.strip())[:1], *TAG.findall(ending)])

    def read(self, parameters: Schema) -> Parsing[None]:
        cursor, starts, comma = self._cursor, self._syntax.starts, ""
        self._emit("{")
        while not (yield from cursor.peek(self._call_end)) and (start := (yield from cursor.skip(self._starts))):
            self._emit(f"{comma}{to_json(start.name)}: ")
            comma, types = ", ", argument_types(parameters, start.name)
            if starts["string"] != starts["integer"] and len(types) != 1:  # the marker says whether it is a string
                types = {"string"} if start.marker.endswith(starts["string"]) else set()
            yield from cursor.skip_exactly(start.marker[len(start.marker.rstrip()) :])
            if types == {"string"}:
                self._emit('"')
                if not (yield from self._value(start.name, lambda text: self._emit(to_json(text)[1:-1]))):
                    return
                self._emit('"')
            else:
                pieces: list[str] = []
                if not (yield from self._value(start.name, pieces.append)):
                    return
                self._emit(to_json(_typed_value("".join(pieces), types)))
        rest = yield from cursor.next_visible()
        if rest and not (cursor.ended and self._is_cut_short()):
            self._emit("}")

    def _is_cut_short(self) -> bool:
        """Whether the text ends inside the marker that starts another argument."""
        rest = self._cursor.text.lstrip()
        return self._starts.find(rest, ended=False, at=0) == 0 and self._call_end.find(rest, ended=True, at=0) == -1

    def _value(self, key: str, emit: Emit) -> Parsing[bool]:
        """A value may contain its end marker. So the marker counts only before another argument or the call's end."""
        cursor, end = self._cursor, self._syntax.end.replace(KEY, key)
        if self._syntax.has_cdata and (yield from cursor.skip_exactly("<![CDATA[")):
            yield from _emit_before(cursor, ["]]>"], emit)
        while found := (yield from _emit_before(cursor, [end, end.lstrip()], emit)):
            is_last = not (yield from cursor.next_visible())
            if is_last or (yield from cursor.peek(self._starts)) or (yield from cursor.peek(self._call_ends)):
                return True
            emit(found)
        return False


class _LiteralReader:
    """Its methods that return a bool return False if the text ends or is malformed."""

    def __init__(self, cursor: Cursor, syntax: LiteralArguments, emit: Emit) -> None:
        self._cursor, self._syntax, self._emit = cursor, syntax, emit
        self._quotes = ["'", '"'] if syntax.is_python else [syntax.quote]

    def members(self, parameters: Schema, depth: int) -> Parsing[bool]:
        """Read keys and values up to a closing bracket, which is not consumed."""
        cursor, comma = self._cursor, ""
        self._emit("{")
        while (first := (yield from self._next_item())) and first not in ")}":
            key: list[str] = []
            if quote := (yield from self._opening_quote()):
                yield from self._string(quote, key.append)
            if not (yield from _emit_before(cursor, [":", self._syntax.assign.strip()], key.append)):
                return False
            name = "".join(key) if quote else "".join(key).strip()
            self._emit(f"{comma}{to_json(name)}: ")
            comma = ", "
            if not (yield from self._value(argument_types(parameters, name), depth)):
                return False
        if first:
            self._emit("}")
        return bool(first)

    def _value(self, types: set[str], depth: int) -> Parsing[bool]:
        cursor = self._cursor
        yield from cursor.skip_spaces()
        if quote := (yield from self._opening_quote()):
            self._emit('"')
            is_whole = yield from self._string(quote, lambda text: self._emit(to_json(text)[1:-1]))
            if is_whole:
                self._emit('"')
            return is_whole
        if cursor.text[:1] in ("{", "[", "("):
            if depth >= _MAX_DEPTH:
                return False
            is_whole = yield from (self.members({}, depth + 1) if cursor.take(1) == "{" else self._items(depth + 1))
            if is_whole:
                cursor.take(1)  # the closing bracket
            return is_whole
        word: list[str] = []
        end = yield from _emit_before(cursor, ",)]}", word.append)
        cursor.text = end + cursor.text
        if not (end and (text := "".join(word).strip())):
            return False
        self._emit(to_json(_typed_value(text, types)))
        return True

    def _items(self, depth: int) -> Parsing[bool]:
        comma = ""
        self._emit("[")
        while (first := (yield from self._next_item())) and first not in ")]":
            self._emit(comma)
            comma = ", "
            if not (yield from self._value(set(), depth)):
                return False
        if first:
            self._emit("]")
        return bool(first)

    def _next_item(self) -> Parsing[str]:
        """Skip any comma, and return the next character."""
        yield from self._cursor.skip_spaces()
        yield from self._cursor.skip_exactly(",")
        yield from self._cursor.skip_spaces()
        return self._cursor.text[:1]

    def _opening_quote(self) -> Parsing[str]:
        for quote in self._quotes:
            if (yield from self._cursor.skip_exactly(quote)):
                return quote
        return ""

    def _string(self, quote: str, emit: Emit) -> Parsing[bool]:
        cursor, is_python = self._cursor, self._syntax.is_python
        while found := (yield from _emit_before(cursor, [quote, "\\"] if is_python else [quote], emit)):
            if found == "\\":
                cursor.text = found + cursor.text
                yield from cursor.need(_LONGEST_ESCAPE)
                escape = _ESCAPE.match(cursor.text)
                emit(_unescaped(cursor.take(escape.end())) if escape else cursor.take(1))
            elif not is_python or (yield from cursor.next_visible()) in ",:)]}":
                return True
            else:  # some templates don't escape quotes, so their models don't either
                emit(found)
        return False


def _emit_before(cursor: Cursor, ends: Iterable[str], emit: Emit) -> Parsing[str]:
    """Emit the text up to one of `ends`, and consume and return that end. Returns "" if the text ends first."""
    needles = list(ends)
    while not (found := first_match(cursor.text, needles)):
        emit(cursor.take(len(cursor.text) if cursor.ended else partial_match_start(cursor.text, needles)))
        if cursor.ended:
            return ""
        yield
    emit(cursor.take(found[0]))
    return cursor.take(len(found[1]))


def _unescaped(escape: str) -> str:
    """The character of a Python escape. An unpaired surrogate becomes U+FFFD."""
    return codecs.decode(escape, "unicode_escape").encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _typed_value(text: str, types: set[str]) -> Any:
    """Read unquoted text as JSON or a Python literal if it is one, unless `types` calls for a string."""
    for read in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(text.strip()), ensure_ascii=False, allow_nan=False).encode().decode())
            kind = json_type(value)
            fits = kind in types or (kind == "integer" and "number" in types)
            if kind != "string" and (fits or "string" not in types):
                return value
    return text


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python warns of escapes that it doesn't know
        return ast.literal_eval(text)


def json_object(text: str) -> dict[str, Any] | None:
    """The JSON object in `text`, or None if it is anything else."""
    try:
        value = json.loads(text)
        # NaN and unpaired surrogates parse, but can't be serialised in a response.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
