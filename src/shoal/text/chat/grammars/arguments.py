"""Grammars for a tool's arguments, from its JSON schema, in the syntaxes that are not JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import llguidance

from shoal._errors import RequestError
from shoal.text.chat.formats.markers import KEY
from shoal.text.chat.formats.schemas import JSON_TYPES, Schema, json_type, resolved
from shoal.text.chat.formats.syntax import LiteralArguments, TaggedArguments
from shoal.text.chat.grammars.lark import ANY_TEXT, LarkBuilder, either, literal
from shoal.text.chat.tools import Tool
from shoal.text.constraints.constraint import json_rule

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
# Keywords that these grammars don't enforce.
_UNENFORCED = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "dependentRequired", "dependentSchemas"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "contains", "uniqueItems"),
)


def arguments_rule(lark: LarkBuilder, tool: Tool, syntax: TaggedArguments | LiteralArguments | None) -> str:
    schema = {"type": "object", **(tool.parameters or {"additionalProperties": False})}
    if syntax is None:
        return lark.rule(json_rule(schema, "tools", lenient=not tool.strict))
    if isinstance(syntax, TaggedArguments):
        return _TaggedGrammar(lark, tool, schema, syntax).arguments()
    return _LiteralGrammar(lark, tool, schema, syntax).arguments()


class _SchemaGrammar:
    """A strict tool is refused for a keyword that can't be enforced. For any other, the keyword is passed over."""

    def __init__(self, lark: LarkBuilder, tool: Tool, root: Schema) -> None:
        self._lark, self._tool, self._root = lark, tool, root

    def _members(self, schema: Schema, member: Callable[[str | None, Any], str], separator: str, *, sort: bool) -> str:
        """An object's members in the order of its properties. `member` is given None for any key."""
        self._check(schema, *_UNENFORCED)
        properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
        required = list(map(str, schema["required"])) if isinstance(schema.get("required"), list) else []
        others = schema.get("additionalProperties", True)
        keys = [key for key in dict.fromkeys([*properties, *required]) if properties.get(key) is not False]
        if not keys and others is not False:
            one = self._lark.rule(member(None, others))
            return self._lark.rule(f"({one} ({separator} {one})*)?")
        first = later = ""  # the members from a key on, when none has come before it and when one has
        for key in reversed(sorted(keys, key=str.lower) if sort else keys):
            one = self._lark.rule(member(key, properties.get(key, others)))
            first = self._lark.rule(either([f"{one} {later}", *([] if key in required else [first])]))
            later = self._lark.rule(f"({separator} {one}){'' if key in required else '?'} {later}")
        return first

    def _branches(self, schema: Any, depth: int = 8) -> list[Schema]:
        """The schema as alternatives that each have one type, and perhaps one `const`."""
        schema = resolved(schema, self._root)
        if "oneOf" in schema and "anyOf" not in schema:  # llguidance refuses one whose branches may overlap
            self._json(schema)
        for keyword in ("anyOf", "oneOf"):
            if depth and isinstance(options := schema.get(keyword), list) and options:
                rest = {key: value for key, value in schema.items() if key != keyword}
                merged = [self._merged(rest, resolved(option, self._root)) for option in options]
                return [branch for option in merged for branch in self._branches(option, depth - 1)]
        declared = schema.get("type")
        types = [kind for kind in JSON_TYPES if kind in (declared if isinstance(declared, list) else [declared])]
        if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list) and values:
            allowed = {*types, *["integer"] * ("number" in types)}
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
            return literal(schema["const"])
        self._check(schema, *_UNENFORCED)
        least, most = _count(schema, "minLength") or 0, _count(schema, "maxLength")
        patterns = [f"(?s:.{{{least},{'' if most is None else most}}})"] if least or most is not None else []
        patterns += [_FORMATS[schema["format"]]] if str(schema.get("format")) in _FORMATS else []
        if isinstance(pattern := schema.get("pattern"), str):
            patterns.append("|".join(map(_anchored, _alternatives(pattern))))
        terminals = [f"/{llguidance.regex_to_lark(each, use_ascii='dw')}/" for each in patterns]
        if terminals and llguidance.LLMatcher.validate_grammar(f"start: {terminals[-1]}"):
            self._refuse(f"the pattern {pattern!r:.60}")
            terminals.pop()
        return " & ".join(terminals) or ANY_TEXT

    def _json(self, schema: Schema) -> str:
        if '"$ref": "#' in json.dumps(schema):  # references are to the whole tool's schema, which so goes along
            whole = json.dumps({**schema, "$defs": {"root": self._root}})
            schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        rule = json_rule(schema, "tools", lenient=not self._tool.strict)
        if "oneOf" in schema and llguidance.LLMatcher.validate_grammar(f"start: {rule}"):
            self._refuse("oneOf")
        return rule

    def _check(self, schema: Schema, *keywords: str) -> None:
        for keyword in keywords:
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
        return self._members(resolved(self._root, self._root), self._member, separator, sort=self._syntax.sorts_keys)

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
            # Free text spells every other value already.
            if branch["type"] != "string" and not (ANY_TEXT in strings and starts["string"] == starts[branch["type"]]):
                alternatives.append(f"{start(branch['type'])} {self._value(branch)} {lark.marker(end, fills)}")
        return either(alternatives)

    def _value(self, schema: Schema) -> str:
        if schema["type"] in ("boolean", "null") and "const" not in schema:  # some templates write Python's
            return '("true" | "false" | "True" | "False")' if schema["type"] == "boolean" else '("null" | "None")'
        return self._lark.rule(self._json(schema))


class _LiteralGrammar(_SchemaGrammar):
    def __init__(self, lark: LarkBuilder, tool: Tool, root: Schema, syntax: LiteralArguments) -> None:
        super().__init__(lark, tool, root)
        self._syntax, self._comma = syntax, literal(syntax.separator)
        self._rules: dict[str, str] = {}  # by schema, which ends the recursion of one that refers to itself

    def arguments(self) -> str:
        return self._object(resolved(self._root, self._root), quotes_keys=False)

    def _object(self, schema: Schema, *, quotes_keys: bool) -> str:
        def member(key: str | None, value: Any) -> str:
            if quotes_keys:
                name = self._quoted({}) if key is None else either([literal(repr(key)), literal(literal(key))])
                return f'{name} ": " {self._value(value)}'
            return f"{_ANY_KEY if key is None else literal(key)} {literal(self._syntax.assign)} {self._value(value)}"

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
        if kind in ("boolean", "null"):
            return either(literal(write(value)) for value in ([True, False] if kind == "boolean" else [None]))
        return self._lark.rule(self._json(schema))

    def _items(self, schema: Schema) -> str:
        self._check(schema, *_UNENFORCED)
        if isinstance(fixed := schema.get("prefixItems"), list) and fixed:
            if (_count(schema, "minItems") or 0) > len(fixed):
                self._refuse("minItems beyond prefixItems")
            return f" {self._comma} ".join(map(self._value, fixed[: _count(schema, "maxItems")]))
        least, most, item = (
            _count(schema, "minItems") or 0,
            _count(schema, "maxItems"),
            self._value(schema.get("items")),
        )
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
            return either([literal(repr(schema["const"])), body])
        # Escapes would upset a pattern or a count of characters, so only a free string may have them.
        plain = r"/[^{0}\\]*/ & " + body
        inner = r"""/([^{0}\\]|\\[\\'"nrt]|\\u[0-9a-fA-F]{4})*/""" if body == ANY_TEXT else plain
        return lark.terminal(either(f"{literal(q)} ({inner.replace('{0}', q, 1)}) {literal(q)}" for q in "'\""))


def _count(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if type(value) is int and 0 <= value < 1 << 31 else None


def _alternatives(pattern: str) -> list[str]:
    """A regular expression cut at each `|` that is outside groups and classes."""
    parts, depth, in_class, escaped = [""], 0, False, False
    for character in pattern:
        if not escaped and character in "[]":
            in_class = character == "["
        elif not escaped and not in_class:
            depth += (character == "(") - (character == ")")
            if character == "|" and not depth:
                parts.append("")
                continue
        escaped = not escaped and character == "\\"
        parts[-1] += character
    return parts


def _anchored(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, and a terminal must match all of it."""
    start = pattern[1:] if pattern.startswith("^") else "(?s:.*)" + pattern
    return start[:-1] if pattern.endswith("$") and not pattern.endswith(r"\$") else start + "(?s:.*)"
