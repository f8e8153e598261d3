"""The grammar of a whole reply in a model's own format: any reasoning, and then tool calls or an answer."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import llguidance

from shoal._errors import RequestError
from shoal.text.chat.markers import ID, KEY, NAME, TAG
from shoal.text.chat.syntax import (
    ChatFormat,
    LiteralArguments,
    ReasoningFormat,
    TaggedArguments,
    ToolFormat,
    is_unmarked,
)
from shoal.text.chat.tools import JSON_TYPES, Schema, Tool, json_type, resolve_schema, to_json
from shoal.text.constraints.constraint import Constraint, json_rule

_ANY_TEXT = r"/(?s:.*)/"

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_OCTET = r"(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HOST = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?)*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": r"P([0-9]+W|([0-9]+D)?T([0-9]+H([0-9]+M)?|[0-9]+M([0-9]+S)?|[0-9]+S)|[0-9]+[YMD])",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_HOST}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": r"[0-9a-fA-F]{1,4}(:[0-9a-fA-F]{1,4}){7}",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:([A-Za-z0-9._~:/?#@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*",
}
# Keywords that the grammars for arguments other than JSON don't enforce.
_UNENFORCED = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "dependentRequired", "dependentSchemas"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "contains", "uniqueItems"),
)


def _literal(text: str) -> str:
    return to_json(text)


def either(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(alternative or '""' for alternative in alternatives)) + ")"


class LarkBuilder:
    """Collects the rules of a grammar in llguidance's Lark syntax. A marker may be special tokens or plain text."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are those in the markers. llguidance matches them by id, and never as text."""
        self._special_tokens = special_tokens
        names = sorted(special_tokens, key=len, reverse=True)
        self._cuts = re.compile("(" + "|".join([*map(re.escape, names), ID]) + ")")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """A name for a rule that refers to itself, to be given its body by `define`."""
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or _literal('')}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def marker(self, text: str, fills: Mapping[str, str] | None = None) -> str:
        """Match a marker. `fills` replace its placeholders, always as plain text, since they come from the request."""
        return " ".join(self._piece(piece, fills or {}) for piece in self._cuts.split(text) if piece)

    def opening(self, marker: str) -> str:
        """Match a marker at the start of a reply, where other markers may begin with the same letters.

        llguidance's lexer never backtracks out of a longer terminal, so each character is a terminal of its own.
        """
        parts = []
        for index, piece in enumerate(self._cuts.split(marker.lstrip())):
            if index % 2:  # a special token or ID
                parts.append(piece)
            else:
                parts.extend(piece)
        return " ".join([r'(" " | "\n"){0,2}', *(self._piece(part, {}) for part in parts)])

    def without(self, markers: Iterable[str], body: str = _ANY_TEXT) -> str:
        """A terminal for the texts of `body` that contain none of the markers."""
        spelled = either(_literal(marker.strip()) for marker in markers)
        return self.terminal(body if spelled == "()" else f"({body}) & ~({_ANY_TEXT} {spelled} {_ANY_TEXT})")

    def until(self, marker: str, body: str, fills: Mapping[str, str] | None = None) -> str:
        """Text that fits the terminal `body`, and then the marker."""
        text, *rest = self._cuts.split(marker, maxsplit=1)
        whole = self.terminal(f"{body} {self._piece(text, fills or {})}" if text else body)
        # A special token ends the text by itself. A marker that is all plain text needs a lazy rule.
        return f"{whole} {self.marker(''.join(rest), fills)}" if rest else self._named("rule", whole, "[lazy]")

    def _piece(self, piece: str, fills: Mapping[str, str]) -> str:
        if piece in self._special_tokens:
            return f"<[{self._special_tokens[piece]}]>"
        return "/[A-Za-z0-9_-]{1,40}/" if piece == ID else _literal(piece.translate(str.maketrans(dict(fills))))

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if (key := (kind + options, body)) not in self._names:
            self._count += 1
            self._names[key] = f"{kind}_{self._count}"
            self.define(self._names[key] + options, body)
        return self._names[key]


class ReplyGrammar:
    """Each method returns a Lark expression, whose rules are collected in `lark`."""

    def __init__(self, lark: LarkBuilder, syntax: ChatFormat) -> None:
        self._lark, self._syntax = lark, syntax

    def after_reasoning(self, answer: str, reasoning: ReasoningFormat, *, is_open: bool, is_free: bool) -> str:
        """`is_free` says that the answer may start with any text."""
        lark = self._lark
        start, body = "" if is_open else lark.opening(reasoning.start), lark.without([reasoning.end])
        if start and is_free and lark.marker(reasoning.start) == _literal(reasoning.start):
            # Free text would swallow a start that is plain text, unless one terminal has both it and the body.
            start, body = "", lark.terminal(rf"/\s*/ {_literal(reasoning.start)} {body}")
        thought = f"{start} {lark.until(reasoning.end, body)} {lark.marker(reasoning.after_end)}"
        return f"({thought}){'' if is_open else '?'} {answer}"

    def content(self, constraint: Constraint, *, has_started: bool) -> str:
        """A constrained answer. The reply ends with it, with no end marker."""
        starts = () if has_started else self._syntax.content_starts[:1]
        return " ".join([*map(self._lark.opening, starts), self._lark.rule(constraint.rule)])

    def calls(self, tool_format: ToolFormat, tools: Sequence[Tool], *, parallel: bool) -> str:
        """One or more calls, starting at the first one's name, after the opener."""
        lark, alternatives = self._lark, []
        for tool in tools:
            heads = either(lark.marker(head, {NAME: tool.name}) for head in tool_format.heads)
            arguments = _arguments_rule(lark, tool, tool_format.arguments)
            alternatives.append(f"{heads} {arguments} {lark.marker(tool_format.call_end, {NAME: tool.name})}")
        call = lark.rule(either(alternatives))
        more = f"({either(map(lark.marker, tool_format.joiners))} {call})*" if parallel else ""
        return lark.rule(f"{call} {more} {lark.marker(tool_format.closer)}")

    def only_calls(self, tool_format: ToolFormat, calls: str) -> str:
        return f"{either(map(self._lark.opening, tool_format.openers))} {calls}"

    def text_or_calls(self, tool_format: ToolFormat, calls: str, names: Sequence[str], *, has_started: bool) -> str:
        """Free text, in which anything that starts like a call must continue as a well-formed one."""
        lark, syntax = self._lark, self._syntax
        openers = [opener.lstrip() for opener in tool_format.openers]
        marked = {opener: _trigger(opener) for opener in openers if not is_unmarked(opener)}
        if syntax.content_starts:  # a call is a message of its own, and its opener may be ordinary words
            marked = {opener: trigger for opener, trigger in marked.items() if TAG.search(trigger)}
        text = lark.without([*marked.values(), *syntax.content_ends])
        starts = () if has_started else syntax.content_starts
        excluded = [_literal(syntax.reasoning.start)] if syntax.reasoning else []
        for opener in openers:
            if opener not in marked and not starts:
                excluded += [_literal(opener[0])] if opener else [_literal(name) + r" /\s/" for name in names]
        if excluded and not starts:
            text = lark.terminal(rf"{text} & ~(/\s*/ {either(excluded)} {_ANY_TEXT})")
        only_calls = self.only_calls(tool_format, calls)
        endings = [f"{text}?"]
        endings += [f"{lark.until(end, text)} ({only_calls})?" for end in syntax.content_ends]
        for opener, trigger in marked.items():
            endings.append(f"{lark.until(trigger, text)} {lark.marker(opener.removeprefix(trigger))} {calls}")
        if starts:
            return either([only_calls, f"{either(map(lark.opening, starts))} {either(endings)}"])
        unmarked = [f"{lark.opening(opener)} {calls}" for opener in openers if opener not in marked]
        return either([*endings, *unmarked])


def _trigger(opener: str) -> str:
    """The prefix of an opener that tells it apart from ordinary text."""
    tag = TAG.search(opener)
    return re.split(ID, opener[: tag.end()] if tag else opener)[0]


def _arguments_rule(lark: LarkBuilder, tool: Tool, syntax: TaggedArguments | LiteralArguments | None) -> str:
    schema = {"type": "object", **(tool.parameters or {"additionalProperties": False})}
    if syntax is None:
        return lark.rule(json_rule(schema, "tools", lenient=not tool.strict))
    if isinstance(syntax, TaggedArguments):
        return _TaggedGrammar(lark, tool, schema, syntax).arguments()
    return _LiteralGrammar(lark, tool, schema, syntax).arguments()


class _SchemaGrammar:
    """The grammar of a tool's arguments in a syntax other than JSON, from its JSON schema.

    A keyword that can't be enforced is an error in a strict tool, and is ignored in any other.
    """

    def __init__(self, lark: LarkBuilder, tool: Tool, root: Schema) -> None:
        self._lark, self._tool, self._root = lark, tool, root

    def _members(self, schema: Schema, member: Callable[[str | None, Any], str], separator: str, *, sort: bool) -> str:
        """An object's members in the order of its properties. `member` gets None to mean any key."""
        self._refuse_unenforced(schema)
        properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
        required = list(map(str, schema["required"])) if isinstance(schema.get("required"), list) else []
        others = schema.get("additionalProperties", True)
        keys = [key for key in dict.fromkeys([*properties, *required]) if properties.get(key) is not False]
        if not keys and others is not False:
            one = self._lark.rule(member(None, others))
            return self._lark.rule(f"({one} ({separator} {one})*)?")
        # Both are rules for the members from a key on: `first` if no member precedes them, and `later` if one does.
        first = later = ""
        for key in reversed(sorted(keys, key=str.lower) if sort else keys):
            one = self._lark.rule(member(key, properties.get(key, others)))
            first = self._lark.rule(either([f"{one} {later}", *([] if key in required else [first])]))
            later = self._lark.rule(f"({separator} {one}){'' if key in required else '?'} {later}")
        return first

    def _branches(self, schema: Any, depth: int = 8) -> list[Schema]:
        """The schema as alternatives that each have one type, and perhaps one `const`."""
        schema = resolve_schema(schema, self._root)
        if "oneOf" in schema and "anyOf" not in schema:  # llguidance refuses one whose branches may overlap
            self._json(schema)
        for keyword in ("anyOf", "oneOf"):
            if depth and isinstance(options := schema.get(keyword), list) and options:
                rest = {key: value for key, value in schema.items() if key != keyword}
                merged = [self._merged(rest, resolve_schema(option, self._root)) for option in options]
                return [branch for option in merged for branch in self._branches(option, depth - 1)]
        declared = schema.get("type")
        types = [kind for kind in JSON_TYPES if kind in (declared if isinstance(declared, list) else [declared])]
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list) and values:
            allowed = {*types, "integer"} if "number" in types else set(types)
            fitting = [value for value in values if json_type(value) in allowed] or values
            return [{"type": json_type(value), "const": value} for value in fitting]
        return [{**schema, "type": kind} for kind in types or JSON_TYPES]

    def _merged(self, outer: Schema, branch: Schema) -> Schema:
        if any(
            key in branch and branch[key] != outer[key] for key in outer.keys() - {"title", "description", "default"}
        ):
            self._refuse("anyOf beside keywords that its branches also have")
        return {**outer, **branch}

    def _string(self, schema: Schema) -> str:
        """A terminal for a string's own characters, with no quotes or escapes."""
        if "const" in schema:
            return _literal(schema["const"])
        self._refuse_unenforced(schema)
        least, most = _count_keyword(schema, "minLength") or 0, _count_keyword(schema, "maxLength")
        patterns = [f"(?s:.{{{least},{'' if most is None else most}}})"] if least or most is not None else []
        if str(schema.get("format")) in _FORMATS:
            patterns.append(_FORMATS[schema["format"]])
        if isinstance(pattern := schema.get("pattern"), str):
            patterns.append("|".join(map(_anchored, _top_level_alternatives(pattern))))
        terminals = [f"/{llguidance.regex_to_lark(each, use_ascii='dw')}/" for each in patterns]
        if terminals and llguidance.LLMatcher.validate_grammar(f"start: {terminals[-1]}"):
            self._refuse(f"the pattern {pattern!r:.60}")
            terminals.pop()
        return " & ".join(terminals) or _ANY_TEXT

    def _json(self, schema: Schema) -> str:
        if '"$ref": "#' in json.dumps(schema):  # references point into the tool's whole schema, so include it
            whole = json.dumps({**schema, "$defs": {"root": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        rule = json_rule(schema, "tools", lenient=not self._tool.strict)
        if "oneOf" in schema and llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
            self._refuse("oneOf")
        return rule

    def _refuse_unenforced(self, schema: Schema) -> None:
        for keyword in _UNENFORCED:
            if schema.get(keyword):
                self._refuse(keyword)

    def _refuse(self, what: str) -> None:
        if self._tool.strict:
            raise RequestError(
                f"tools: {what} in the strict tool {self._tool.name!r:.80} can't be enforced in this model's format of "
                "calls; simplify the schema, or set strict to false",
                "tools",
            )


class _TaggedGrammar(_SchemaGrammar):
    def __init__(self, lark: LarkBuilder, tool: Tool, root: Schema, syntax: TaggedArguments) -> None:
        super().__init__(lark, tool, root)
        self._syntax = syntax

    def arguments(self) -> str:
        separator = self._lark.marker(self._syntax.separator)
        return self._members(
            resolve_schema(self._root, self._root), self._member, separator, sort=self._syntax.sorts_keys
        )

    def _member(self, key: str | None, schema: Any) -> str:
        lark, starts, end = self._lark, self._syntax.starts, self._syntax.end
        if key is None and KEY in end:  # no grammar can make two free keys agree
            return ""
        fills, branches = {KEY: key or ""}, self._branches(schema)

        def start(kind: str) -> str:
            before, _, after = starts[kind].partition(KEY)
            return lark.marker(starts[kind], fills) if key else f"{lark.marker(before)} {_ANY_KEY} {lark.marker(after)}"

        strings = [self._string(branch) for branch in branches if branch["type"] == "string"]
        alternatives = []
        if strings:
            body = lark.without([end.replace(KEY, key or "")], either(f"({each})" for each in strings))
            alternatives.append(f"{start('string')} {lark.until(end, body, fills)}")
        for branch in branches:
            # If a string may be any text, that already covers the other types.
            if branch["type"] != "string" and not (_ANY_TEXT in strings and starts["string"] == starts[branch["type"]]):
                alternatives.append(f"{start(branch['type'])} {self._value(branch)} {lark.marker(end, fills)}")
        return either(alternatives)

    def _value(self, schema: Schema) -> str:
        if schema["type"] in ("boolean", "null") and "const" not in schema:  # some templates write Python's
            return '("true" | "false" | "True" | "False")' if schema["type"] == "boolean" else '("null" | "None")'
        return self._lark.rule(self._json(schema))


class _LiteralGrammar(_SchemaGrammar):
    def __init__(self, lark: LarkBuilder, tool: Tool, root: Schema, syntax: LiteralArguments) -> None:
        super().__init__(lark, tool, root)
        self._syntax, self._comma = syntax, _literal(syntax.separator)
        self._rules: dict[str, str] = {}  # by schema, so that a schema that refers to itself reuses its rule

    def arguments(self) -> str:
        return self._object(resolve_schema(self._root, self._root), quotes_keys=False)

    def _object(self, schema: Schema, *, quotes_keys: bool) -> str:
        def member(key: str | None, value: Any) -> str:
            if quotes_keys:
                name = self._quoted({}) if key is None else either([_literal(repr(key)), _literal(_literal(key))])
                return f'{name} ": " {self._value(value)}'
            return f"{_ANY_KEY if key is None else _literal(key)} {_literal(self._syntax.assign)} {self._value(value)}"

        return self._members(schema, member, self._comma, sort=self._syntax.sorts_keys)

    def _value(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = self._lark.reserve()
            self._lark.define(self._rules[key], either(map(self._branch, self._branches(schema))))
        return self._rules[key]

    def _branch(self, schema: Schema) -> str:
        kind, write = schema["type"], self._syntax.write_value
        if kind == "string":
            return self._quoted(schema)
        if "const" in schema:
            return self._lark.marker(write(schema["const"]))
        if kind == "object":
            return f'"{{" {self._object(schema, quotes_keys=self._syntax.is_python)} "}}"'
        if kind == "array":
            return f'"[" {self._items(schema)} "]"'
        if kind == "boolean":
            return either([_literal(write(True)), _literal(write(False))])
        if kind == "null":
            return either([_literal(write(None))])
        return self._lark.rule(self._json(schema))

    def _items(self, schema: Schema) -> str:
        self._refuse_unenforced(schema)
        if isinstance(fixed := schema.get("prefixItems"), list) and fixed:
            if (_count_keyword(schema, "minItems") or 0) > len(fixed):
                self._refuse("minItems beyond prefixItems")
            return f" {self._comma} ".join(map(self._value, fixed[: _count_keyword(schema, "maxItems")]))
        least, most = _count_keyword(schema, "minItems") or 0, _count_keyword(schema, "maxItems")
        item = self._value(schema.get("items"))
        if most == 0:
            return ""
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else max(most, least) - 1}}}"
        more = "" if repeats == "{0,0}" else f"({self._comma} {item}){repeats}"
        return f"({item} {more}){'' if least else '?'}"

    def _quoted(self, schema: Schema) -> str:
        lark, body = self._lark, self._string(schema)
        if not self._syntax.is_python:
            quote = self._syntax.quote
            return f"{lark.marker(quote)} {lark.until(quote, lark.without([quote], body))}"
        if "const" in schema:
            return either([_literal(repr(schema["const"])), body])
        # Escapes would upset a pattern or a count of characters, so only a free string may have them.
        plain = r"/[^{0}\\]*/ & " + body
        inner = r"""/([^{0}\\]|\\[\\'"nrt]|\\u[0-9a-fA-F]{4})*/""" if body == _ANY_TEXT else plain
        return lark.terminal(either(f"{_literal(q)} ({inner.replace('{0}', q, 1)}) {_literal(q)}" for q in "'\""))


def _count_keyword(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if type(value) is int and 0 <= value < 1 << 31 else None


def _top_level_alternatives(pattern: str) -> list[str]:
    """Split a regex at each `|` that is outside groups and character classes."""
    parts, depth, in_class, escaped = [""], 0, False, False
    for character in pattern:
        if not escaped and character in "[]":
            in_class = character == "["
        elif not escaped and not in_class:
            if character == "(":
                depth += 1
            elif character == ")":
                depth -= 1
            elif character == "|" and not depth:
                parts.append("")
                continue
        escaped = not escaped and character == "\\"
        parts[-1] += character
    return parts


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    start = pattern[1:] if pattern.startswith("^") else "(?s:.*)" + pattern
    return start[:-1] if pattern.endswith("$") and not pattern.endswith(r"\$") else start + "(?s:.*)"
