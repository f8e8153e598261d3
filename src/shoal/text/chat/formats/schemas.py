"""What a tool's JSON schema says about the types of its arguments."""

import ast
import json
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

Schema = Mapping[str, Any]

JSON_TYPES = {
    "string": str,
    "boolean": bool,
    "integer": int,
    "number": float,
    "array": list,
    "object": dict,
    "null": type(None),
}
_MAX_REFERENCES = 8  # followed in a row; a schema may refer to itself


def json_type(value: Any) -> str:
    return next(name for name, kind in JSON_TYPES.items() if isinstance(value, kind))


def resolved(schema: Any, root: Schema) -> Schema:
    """The schema with a local `$ref`, or an `allOf` of one, replaced by its target. What is no schema allows all."""
    target: Any
    for _ in range(_MAX_REFERENCES):
        if not isinstance(schema, Mapping):
            return {}
        if str(schema.get("$ref")).startswith("#"):
            keyword, target = "$ref", root
            for step in schema["$ref"].split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
            keyword, target = "allOf", schema["allOf"][0]
        else:
            break
        if not isinstance(target, Mapping):
            break
        schema = {**target, **{key: value for key, value in schema.items() if key != keyword}}
    return dict(schema)


def types_of(schema: Any, root: Schema, depth: int = 3) -> set[str]:
    """The JSON types that a schema allows, or none if it doesn't say."""
    schema = resolved(schema, root)
    if declared := schema.get("type"):
        return set(map(str, declared if isinstance(declared, list) else [declared]))
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set(map(json_type, values))
    branches = schema.get("anyOf") or schema.get("oneOf")
    if not (depth and isinstance(branches, list)):
        return set()
    types = [types_of(branch, root, depth - 1) for branch in branches]
    return set.union(*types) if all(types) else set()


def argument_types(parameters: Schema, key: str) -> set[str]:
    schema = resolved(parameters, parameters)
    properties = schema.get("properties")
    is_listed = isinstance(properties, Mapping) and key in properties
    return types_of(schema["properties"][key] if is_listed else schema.get("additionalProperties"), parameters)


def typed_value(text: str, types: set[str]) -> Any:
    """What bare text stands for: JSON or a Python literal if it is one, unless the types ask for a string."""
    for read in (json.loads, _python_literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(read(text.strip()), ensure_ascii=False, allow_nan=False).encode().decode())
            kind = json_type(value)
            fits = kind in types or (kind == "integer" and "number" in types)
            if kind != "string" and (fits or "string" not in types):
                return value
    return text


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of escapes that Python doesn't know
        return ast.literal_eval(text)


def json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
        # NaN and unpaired surrogates parse, but can't be serialised in a response.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
