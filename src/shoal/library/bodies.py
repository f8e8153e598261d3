"""Python's arguments as the routes' bodies, so that both are checked and run alike. This is slow to import."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from shoal._errors import RequestError, first_line
from shoal.api.dialects.fields import MAX_TOOLS, Body, FailFastList, Function
from shoal.api.errors import invalid_request
from shoal.text.chat.conversation import Conversation

B = TypeVar("B", bound=Body)


def validated(kind: type[B], **fields: Any) -> B:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestError(str(invalid_request(RequestValidationError(problems)))) from None


class _ClosedObjects(GenerateJsonSchema):
    """A class drops keys that it doesn't declare, so the model should spend no tokens on them."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        if "properties" in generated:
            generated.setdefault("additionalProperties", False)
        return generated


def json_schema(schema: Any) -> dict[str, Any]:
    """Of a Pydantic class, or of a function's arguments."""
    try:
        return TypeAdapter(schema).json_schema(schema_generator=_ClosedObjects)
    except PydanticUserError as error:
        raise RequestError(f"{schema.__name__} has no JSON schema ({first_line(error)}); use JSON's types") from None


def class_schema(schema: Any) -> dict[str, Any]:
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise RequestError("schema must be a Pydantic class; a JSON schema goes in Sampling(json_schema=...)", "schema")
    return json_schema(schema)


class _Tools(Body):
    tools: FailFastList[Function]
    tool_choice: str


def with_tools(conversation: Conversation, tools: Any, choice: str) -> Conversation:
    if not isinstance(tools, Sequence) or isinstance(tools, str) or len(tools) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of up to {MAX_TOOLS} functions or dictionaries", "tools")
    body = validated(_Tools, tools=list(map(_function, tools)), tool_choice=choice)
    offered = replace(conversation, tools=[function.tool() for function in body.tools])
    match choice:
        case "auto" | "none" | "required" as mode:
            return replace(offered, tool_choice=mode)
    return replace(offered, tool_choice="required", named_tool=choice)


def _function(tool: Any) -> Any:
    if isinstance(tool, Mapping):
        return dict(tool.get("function", tool))
    if not (inspect.isroutine(tool) or inspect.isclass(tool)):
        raise RequestError("each of tools must be a function, a Pydantic class or a dictionary", "tools")
    parameters = json_schema(tool)
    if parameters.get("type") == "array":  # how Pydantic describes positional arguments
        raise RequestError(f"the tool {tool.__name__} must take its arguments by name", "tools")
    description = inspect.cleandoc(tool.__doc__ or "") or None
    return {"name": tool.__name__, "description": description, "parameters": parameters, "strict": True}
