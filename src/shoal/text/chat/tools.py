"""A tool that a model may call, and what its JSON schema says about the types of its arguments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Mapping[str, Any] | None = None
    strict: bool = False  # enforce the schema of its arguments even when calling it is optional

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def json_type(value: Any) -> str:
    return next(name for name, kind in JSON_TYPES.items() if isinstance(value, kind))


def resolve_schema(schema: Any, root: Schema) -> Schema:
    """Inline a schema's local `$ref`, or its `allOf` of one item. Anything that is not an object becomes `{}`."""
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


def _schema_types(schema: Any, root: Schema, depth: int = 3) -> set[str]:
    """The JSON types that a schema allows, or an empty set if it doesn't say."""
    schema = resolve_schema(schema, root)
    if declared := schema.get("type"):
        return set(map(str, declared if isinstance(declared, list) else [declared]))
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return set(map(json_type, values))
    branches = schema.get("anyOf") or schema.get("oneOf")
    if not (depth and isinstance(branches, list)):
        return set()
    types = [_schema_types(branch, root, depth - 1) for branch in branches]
    return set.union(*types) if all(types) else set()


def argument_types(parameters: Schema, key: str) -> set[str]:
    schema = resolve_schema(parameters, parameters)
    properties = schema.get("properties")
    is_listed = isinstance(properties, Mapping) and key in properties
    return _schema_types(schema["properties"][key] if is_listed else schema.get("additionalProperties"), parameters)
