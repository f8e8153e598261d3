"""Rewrites a JSON schema in the keywords that llguidance enforces."""

import json
import re
from collections.abc import Mapping
from itertools import permutations
from typing import Any
from urllib.parse import unquote

from shoal.text.constraints import patterns

Schema = dict[str, Any]

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID_FORMATS = {f"uuid{version}": version for version in range(1, 9)}  # Pydantic's
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_KEY_FORMATS = {"uuid": _UUID.replace("VERSION", "[1-8]"), "date": r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])$"}
_DECIMAL = r"^(?!^[-+.]*$)"  # starts the pattern of Pydantic 2.12's Decimal as a string
_LARGEST = 9 * 10**18  # llguidance reads a bound's whole part as 64 bits
_MAX_PROPERTIES = 2000  # of one object; llguidance recurses on each, and its work on a key is quadratic
_MAX_SET = 4  # values whose every arrangement is listed: 65 arrays
_MAX_EXCLUSIVE = 5  # options of a oneOf that are each written out with the negation of the others

_TYPES: dict[type, tuple[str, ...]] = {
    **{str: ("string",), int: ("integer", "number"), float: ("number",), bool: ("boolean",)},
    **{list: ("array",), dict: ("object",), type(None): ("null",)},
}
_COPIES = "x-shoal-targets"
_ID = re.compile(r'"\$?id": "[^#]')
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/]*")

_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LISTS_KEYS = ("properties", "required")
_NOTES = ("deprecated", "contentSchema", "$vocabulary", "uniqueItems", "format")
_UNSUPPORTED = (
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
)


class TooLargeError(Exception):
    pass


def rewrite(schema: Mapping[str, Any], *, lenient: bool) -> Schema:
    """What can't be enforced is dropped if `lenient`, and is otherwise left for llguidance to refuse by name."""
    rewriter = _Rewriter(schema, lenient)
    rewritten: Schema = rewriter.rewrite(schema)
    copies: Schema = {}
    while rewriter.targets:
        name, target = rewriter.targets.pop()
        copies[name] = rewriter.rewrite(target)
    return rewritten | {_COPIES: copies} if copies else rewritten


class _Rewriter:
    def __init__(self, root: Mapping[str, Any], lenient: bool) -> None:
        self._root, self._lenient = root, lenient
        self.targets: list[tuple[str, Any]] = []  # of references, yet to be copied
        self._copied: dict[str, str] = {}
        # Below an `$id`, a reference starts from there and not from the root.
        self._has_one_base = not _ID.search(json.dumps({**root, "$id": None, "id": None}))

    def rewrite(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self.rewrite(each) for each in given]
        if not isinstance(given, Mapping):
            return given
        schema = dict(given)
        for step in (self._keys, self._sets, _dependencies, _exclusive, _negation, _decimals, _bounds, self._strings):
            step(schema)
        if any(isinstance(each := schema.get(key), list | dict) and len(each) > _MAX_PROPERTIES for key in _LISTS_KEYS):
            raise TooLargeError(f"has an object with over {_MAX_PROPERTIES:,} properties; group them in smaller ones")
        for key, value in schema.items():
            if key in _HOLDS_SCHEMAS:
                schema[key] = self.rewrite(value)
            elif key in _NAMES_SCHEMAS and isinstance(value, Mapping):
                schema[key] = {name: self.rewrite(each) for name, each in value.items()}
        self._repoint(schema)
        if self._lenient and "oneOf" in schema:
            _require(schema, {"anyOf": schema.pop("oneOf")})
        dropped = _NOTES + _UNSUPPORTED * self._lenient
        return {k: value for k, value in schema.items() if k not in dropped or (k == "format" and value in _FORMATS)}

    def _strings(self, schema: Schema) -> None:
        format, pattern = str(schema.get("format")), schema.get("pattern")
        if isinstance(pattern, str):
            found = patterns.equivalents(pattern, format)
            if found != [pattern] and (found or self._lenient):
                del schema["pattern"]
                _require(schema, *({"pattern": each} for each in found or ()))
        elif format in _UUID_FORMATS:
            schema["pattern"] = _UUID.replace("VERSION", str(_UUID_FORMATS[format]))

    def _keys(self, schema: Schema) -> None:
        """`propertyNames` as `properties` or `patternProperties`."""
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
        if values := _values(names):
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

    def _sets(self, schema: Schema) -> None:
        """No grammar can keep any items distinct, but it can list the arrangements of a few."""
        values = _values(self._resolved(schema.get("items")) or {})
        if not (values and schema.get("uniqueItems") and schema.get("type") == "array") or "prefixItems" in schema:
            return
        if len(values) > _MAX_SET:
            _require(schema, {"maxItems": len(values)})
            return
        distinct = list({repr(value): value for value in values}.values())
        arrays = [list(each) for count in range(len(distinct) + 1) for each in permutations(distinct, count)]
        _require(schema, {"enum": arrays})
        del schema["items"]

    def _repoint(self, schema: Schema) -> None:
        """A reference into the middle of a schema, as Zod 3 writes, gets a copy: rewriting may change that place."""
        pointer = schema.get("$ref")
        if (target := self._target(pointer)) is None or _DEFINITION.fullmatch(str(pointer)):
            return
        if pointer not in self._copied:
            self._copied[str(pointer)] = name = str(len(self._copied))
            self.targets.append((name, target))
        schema["$ref"] = f"#/{_COPIES}/{self._copied[str(pointer)]}"

    def _resolved(self, schema: Any) -> Mapping[str, Any] | None:
        """The schema, or the one that it only refers to."""
        if isinstance(schema, Mapping) and schema.keys() == {"$ref"}:
            schema = self._target(schema["$ref"]) or schema
        return schema if isinstance(schema, Mapping) else None

    def _target(self, pointer: Any) -> Any:
        if not (self._has_one_base and isinstance(pointer, str) and pointer.startswith("#/")):
            return None
        found: Any = self._root
        for key in unquote(pointer).split("/")[1:]:
            found = {str(index): each for index, each in enumerate(found)} if isinstance(found, list) else found
            found = found.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(found, Mapping) else None
        return found


def _values(schema: Mapping[str, Any]) -> list[Any] | None:
    """All the values that fit a schema, if it is only a list of them."""
    if schema.keys() - {"enum", "const", "type", "title", "description", "default", "examples"}:
        return None
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(values, list):
        return None
    types = schema.get("type")
    allowed = [types] if isinstance(types, str) else types
    return [each for each in values if not allowed or any(name in allowed for name in _TYPES[type(each)])]


def _require(schema: Schema, *more: Any) -> None:
    if more and isinstance(present := schema.get("allOf", []), list):
        schema["allOf"] = [*present, *more]


def _dependencies(schema: Schema) -> None:
    """Either the property is absent, or what depends on it holds."""
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        if isinstance(schema.get(keyword), Mapping):
            for name, needs in schema.pop(keyword).items():
                present = {"required": needs} if isinstance(needs, list) else needs
                _require(schema, {"anyOf": [{"properties": {name: False}}, present]})


def _exclusive(schema: Schema) -> None:
    """A `oneOf` that only says which properties are required."""
    options = schema.get("oneOf")
    if not isinstance(options, list) or not 1 < len(options) <= _MAX_EXCLUSIVE:
        return
    if all(isinstance(each, Mapping) and each.keys() == {"required"} for each in options):
        alone = [{"allOf": [each if each is own else {"not": each} for each in options]} for own in options]
        _require(schema, {"anyOf": alone})
        del schema["oneOf"]


def _negation(schema: Schema) -> None:
    negated = schema.get("not")
    if negated in ({}, True):  # Zod's never and undefined
        _require(schema, False)
    elif isinstance(negated, Mapping) and negated.keys() == {"required"} and isinstance(negated["required"], list):
        absent = [{"properties": {str(name): False}} for name in negated["required"]]
        _require(schema, {"type": "object", "anyOf": absent})
    else:
        return
    del schema["not"]


def _decimals(schema: Schema) -> None:
    """A Decimal may be a number or a string, and only the number can be enforced."""
    options = schema.get("anyOf")
    if not isinstance(options, list) or not all(isinstance(each, Mapping) for each in options):
        return
    if any(each.get("type") == "number" for each in options):
        schema["anyOf"] = [each for each in options if not str(each.get("pattern")).startswith(_DECIMAL)]


def _bounds(schema: Schema) -> None:
    for keyword, sign in {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}.items():
        if isinstance(bound := schema.get(keyword), int | float) and sign * bound > _LARGEST:
            schema[keyword] = sign * _LARGEST
