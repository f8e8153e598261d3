"""Rewrites a JSON schema so that it uses only the keywords and regexes that llguidance enforces."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import permutations
from typing import Any
from urllib.parse import unquote

import jsonpointer
import llguidance

_Schema = dict[str, Any]

jsonpointer.VERBOSE_EXCEPTIONS = False  # or each reference that fails to resolve would format the whole schema

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID_FORMATS = {f"uuid{version}": version for version in range(1, 9)}  # Pydantic's
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_KEY_FORMATS = {"uuid": _UUID.replace("VERSION", "[1-8]"), "date": r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])$"}
_DECIMAL = r"^(?!^[-+.]*$)"  # the start of Pydantic 2.12's pattern for a Decimal in a string
_MAX_BOUND = 9 * 10**18  # llguidance stores a bound's integer part in 64 bits
_MAX_PROPERTIES = 2000  # of one object; llguidance recurses on each, and its work on a key is quadratic
_MAX_UNIQUE_ITEMS = 4  # with up to this many possible items, every array of distinct ones is listed: 65 arrays
_MAX_EXCLUSIVE = 5  # with up to this many options, a oneOf is written out as "this one and none of the others"

_TYPES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
_COPIES_KEY = "x-shoal-targets"
_ID = re.compile(r'"\$?id": "[^#]')
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/]*")
_UNESCAPED_TILDE = re.compile("~(?![01])")  # not valid in a JSON pointer, but llguidance accepts it

_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LISTS_KEYS = ("properties", "required")
_IGNORED = ("deprecated", "contentSchema", "$vocabulary", "uniqueItems", "format")
_UNSUPPORTED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)

# By format: look-aheads in Zod's patterns that the format itself already enforces.
_IMPLIED = {"email": (r"(?!\.)", r"(?!.*\.\.)"), "duration": (r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)")}
_PIECE = re.compile(r"\\[pPu]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{\d+(?:,\d*)?\}|\(\?=|.", re.DOTALL)
_IN_CLASS = re.compile(r"(\\[dDsSwW])-|-(?=\\[dDsSwW])|\\.|[\[&~]", re.DOTALL)
_RESPELLED = {"[^]": r"[\s\S]", "[]": r"[^\s\S]", "{": r"\{", "}": r"\}", r"\0": r"\x00", r"\<": "<", r"\>": ">"}


class SchemaTooLargeError(Exception):
    pass


def rewrite_schema(schema: Mapping[str, Any], *, lenient: bool) -> _Schema:
    """A keyword that can't be enforced is dropped if `lenient`. Otherwise it stays, and llguidance's error names it."""
    rewriter = _Rewriter(schema, lenient)
    rewritten: _Schema = rewriter.rewrite(schema)
    copies: _Schema = {}
    while rewriter.targets:
        name, target = rewriter.targets.pop()
        copies[name] = rewriter.rewrite(target)
    return rewritten | {_COPIES_KEY: copies} if copies else rewritten


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], lenient: bool) -> None:
        self._root, self._lenient = root, lenient
        self.targets: list[tuple[str, Any]] = []  # the targets of references that are still to be copied
        self._copied: dict[str, str] = {}
        # Under a nested `$id`, references are relative to that subschema. This class resolves them only from the root.
        self._has_one_base = not _ID.search(json.dumps({**root, "$id": None, "id": None}))

    def rewrite(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.rewrite(each) for each in given]
        if not isinstance(given, Mapping):
            return given
        schema = dict(given)
        self._rewrite_property_names(schema)
        self._rewrite_unique_items(schema)
        _rewrite_dependencies(schema)
        _rewrite_one_of_required(schema)
        _rewrite_not(schema)
        _drop_decimal_strings(schema)
        _clamp_bounds(schema)
        self._rewrite_pattern(schema)
        if any(isinstance(each := schema.get(key), list | dict) and len(each) > _MAX_PROPERTIES for key in _LISTS_KEYS):
            raise SchemaTooLargeError(f"has an object with over {_MAX_PROPERTIES:,} properties; split it up")
        for key, value in schema.items():
            if key in _HOLDS_SCHEMAS:
                schema[key] = self.rewrite(value)
            elif key in _NAMES_SCHEMAS and isinstance(value, Mapping):
                schema[key] = {name: self.rewrite(each) for name, each in value.items()}
        self._copy_reference_target(schema)
        if self._lenient and "oneOf" in schema:
            _add_all_of(schema, {"anyOf": schema.pop("oneOf")})
        dropped = _IGNORED + _UNSUPPORTED if self._lenient else _IGNORED
        return {k: value for k, value in schema.items() if k not in dropped or (k == "format" and value in _FORMATS)}

    def _rewrite_pattern(self, schema: _Schema) -> None:
        format, pattern = str(schema.get("format")), schema.get("pattern")
        if isinstance(pattern, str):
            found = _equivalent_patterns(pattern, format)
            if found != [pattern] and (found or self._lenient):
                del schema["pattern"]
                _add_all_of(schema, *({"pattern": each} for each in found or ()))
        elif format in _UUID_FORMATS:
            schema["pattern"] = _UUID.replace("VERSION", str(_UUID_FORMATS[format]))

    def _rewrite_property_names(self, schema: _Schema) -> None:
        """Express `propertyNames` as `properties` or `patternProperties`."""
        names = self._resolved(schema.get("propertyNames"))
        if names is None:
            return
        rules = names.keys() - {"type", "title", "description", "default", "examples", "format"}
        own, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        key_pattern = names.get("pattern") or _KEY_FORMATS.get(str(names.get("format")))
        if not rules and not key_pattern:
            del schema["propertyNames"]
            return
        if schema.get("patternProperties") or not isinstance(own, Mapping):
            return
        if values := _listed_values(names):
            keys = [each for each in values if isinstance(each, str)]
            schema["properties"] = {key: own.get(key, others) for key in [*own, *keys] if key in keys}
        elif own:
            return
        elif key_pattern and rules <= {"pattern"}:
            schema["patternProperties"] = {key_pattern: others}
        elif rules <= {"minLength", "maxLength"}:
            counts = f"{{{names.get('minLength', 0)},{names.get('maxLength', '')}}}"
            schema["patternProperties"] = {rf"^[\s\S]{counts}$": others}
        else:
            return
        schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _rewrite_unique_items(self, schema: _Schema) -> None:
        """A grammar can't enforce `uniqueItems` in general, but it can list the permutations of a few values."""
        values = _listed_values(self._resolved(schema.get("items")) or {})
        if not (values and schema.get("uniqueItems") and schema.get("type") == "array") or "prefixItems" in schema:
            return
        if len(values) > _MAX_UNIQUE_ITEMS:
            _add_all_of(schema, {"maxItems": len(values)})
            return
        distinct = list({repr(value): value for value in values}.values())
        arrays = [list(each) for count in range(len(distinct) + 1) for each in permutations(distinct, count)]
        _add_all_of(schema, {"enum": arrays})
        del schema["items"]

    def _copy_reference_target(self, schema: _Schema) -> None:
        """Zod 3 writes references into the middle of a schema. Rewriting may change that place, so refer to a copy."""
        pointer = schema.get("$ref")
        if (target := self._target(pointer)) is None or _DEFINITION.fullmatch(str(pointer)):
            return
        if pointer not in self._copied:
            self._copied[str(pointer)] = name = str(len(self._copied))
            self.targets.append((name, target))
        schema["$ref"] = f"#/{_COPIES_KEY}/{self._copied[str(pointer)]}"

    def _resolved(self, schema: Any) -> Mapping[str, Any] | None:
        """The schema, or its target if it is nothing but a reference."""
        if isinstance(schema, Mapping) and schema.keys() == {"$ref"}:
            schema = self._target(schema["$ref"]) or schema
        return schema if isinstance(schema, Mapping) else None

    def _target(self, pointer: Any) -> Any:
        if not (self._has_one_base and isinstance(pointer, str) and pointer.startswith("#/")):
            return None
        found = jsonpointer.resolve_pointer(self._root, _UNESCAPED_TILDE.sub("~0", unquote(pointer[1:])), None)
        return None if isinstance(found, jsonpointer.EndOfList) else found


def _listed_values(schema: Mapping[str, Any]) -> list[Any] | None:
    """All the values that fit a schema, if it is only an `enum` or a `const`."""
    if schema.keys() - {"enum", "const", "type", "title", "description", "default", "examples"}:
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return None
    types = schema.get("type")
    allowed = [types] if isinstance(types, str) else types
    return [each for each in values if not allowed or any(name in allowed for name in _TYPES[type(each)])]


def _add_all_of(schema: _Schema, *more: Any) -> None:
    if more and isinstance(present := schema.get("allOf", []), list):
        schema["allOf"] = [*present, *more]


def _rewrite_dependencies(schema: _Schema) -> None:
    """Express each dependency as an `anyOf`: either the property is absent, or its dependency holds."""
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        if isinstance(schema.get(keyword), Mapping):
            for name, needs in schema.pop(keyword).items():
                present = {"required": needs} if isinstance(needs, list) else needs
                _add_all_of(schema, {"anyOf": [{"properties": {name: False}}, present]})


def _rewrite_one_of_required(schema: _Schema) -> None:
    """Express a `oneOf` whose options only list required properties as an `anyOf`."""
    options = schema.get("oneOf")
    if not isinstance(options, list) or not 1 < len(options) <= _MAX_EXCLUSIVE:
        return
    if all(isinstance(each, Mapping) and each.keys() == {"required"} for each in options):
        alone = [{"allOf": [each if each is own else {"not": each} for each in options]} for own in options]
        _add_all_of(schema, {"anyOf": alone})
        del schema["oneOf"]


def _rewrite_not(schema: _Schema) -> None:
    negated = schema.get("not")
    if negated in ({}, True):  # Zod's never and undefined
        _add_all_of(schema, False)
    elif isinstance(negated, Mapping) and negated.keys() == {"required"} and isinstance(negated["required"], list):
        absent = [{"properties": {str(name): False}} for name in negated["required"]]
        _add_all_of(schema, {"type": "object", "anyOf": absent})
    else:
        return
    del schema["not"]


def _drop_decimal_strings(schema: _Schema) -> None:
    """A Decimal may be a number or a string, and only the number can be enforced."""
    options = schema.get("anyOf")
    if not isinstance(options, list) or not all(isinstance(each, Mapping) for each in options):
        return
    if any(each.get("type") == "number" for each in options):
        schema["anyOf"] = [each for each in options if not str(each.get("pattern")).startswith(_DECIMAL)]


def _clamp_bounds(schema: _Schema) -> None:
    for keyword, sign in {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}.items():
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _MAX_BOUND:
            schema[keyword] = sign * _MAX_BOUND


def _equivalent_patterns(pattern: str, format: str = "") -> list[str] | None:
    """Patterns for llguidance whose intersection equals `pattern`, or None if there are none.

    A schema's pattern is a JavaScript regex. llguidance reads Rust's syntax, which has no look-arounds.
    """
    if _compiles(pattern):
        return [pattern]
    for implied in _IMPLIED.get(format, ()):
        pattern = pattern.replace(implied, "")
    patterns = _split_look_aheads([_respelled(piece) for piece in _PIECE.findall(pattern)])
    return patterns if all(map(_compiles, patterns)) else None


@lru_cache(maxsize=256)
def _compiles(pattern: str) -> bool:
    return not llguidance.LLMatcher.validate_grammar(f"start: %json {json.dumps({'pattern': pattern})}")


def _respelled(piece: str) -> str:
    """A piece of a JavaScript regex, in Rust's syntax."""
    if piece in _RESPELLED or not piece.startswith("[") or len(piece) == 1:
        return _RESPELLED.get(piece, piece)

    def escaped(found: re.Match[str]) -> str:
        return found[1] + r"\-" if found[1] else found[0].rjust(2, "\\")

    return "[" + _IN_CLASS.sub(escaped, piece[1:])


def _split_look_aheads(pieces: list[str]) -> list[str]:
    """Split `^(?=a)(?=b)c` into `^(?:a)`, `^(?:b)` and `^c`."""
    whole, patterns, depth, start = "".join(pieces), [], 0, 1
    if pieces[:1] != ["^"]:
        return [whole]
    for index, piece in enumerate(pieces):
        if piece in ("(", "(?="):
            depth += 1
        elif piece == ")":
            depth -= 1
        if depth == 0 and piece == "|":
            return [whole]
        if depth == 0 and piece == ")" and pieces[start] == "(?=":
            patterns.append(f"^(?:{''.join(pieces[start + 1 : index])})")
            start = index + 1
    return [*patterns, "^" + "".join(pieces[start:])]
