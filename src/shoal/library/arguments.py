"""Checks and converts what programs pass: lists of any kind, chats, Pydantic classes and functions as tools."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from shoal._errors import RequestError, first_line
from shoal.options import ChatOptions
from shoal.options.sampling import Sampling
from shoal.service.bodies import validated
from shoal.service.dialects.fields import MAX_TOOLS, Body, FailFastList, Function
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.questions import Messages

Item = TypeVar("Item")
Answer = TypeVar("Answer")
_SLICE_ITEMS = 1024  # many batches' worth, so the last and partly filled one costs little


def as_list(
    value: Any,
    rule: str = "a prompt must be text, a list of token ids or a list of chat messages",
    field: str = "prompt",
) -> list[Any]:
    # A DataFrame would give its columns' names.
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__iter__") or hasattr(value, "columns"):
        raise RequestError(rule, field)
    return list(value)


def texts(value: Any, field: str) -> list[str]:
    items = as_list(value, f"{field} must be a list of texts", field)
    for index, item in enumerate(items):
        if not isinstance(item, str):
            raise RequestError(f"{field}[{index}] is {item!r:.40}; give text", field)
    return list(map(str, items))


def is_chat(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def chats(prompts: Any) -> tuple[list[Messages], bool]:
    """Text becomes a user's message. Also returns whether there was one prompt, as opposed to a list."""
    rule = "prompts must be text, a list of chat messages, or a list of those"
    items = prompts if isinstance(prompts, str) else as_list(prompts, rule, "prompts")
    is_one = isinstance(items, str) or is_chat(items)
    each: list[Any] = [items] if is_one else list(items)
    for index, item in enumerate(each):
        if not (isinstance(item, str) or is_chat(item)):
            raise RequestError(f"prompts[{index}] is {item!r:.40}; give text or a list of chat messages", "prompts")
    return [[{"role": "user", "content": item}] if isinstance(item, str) else item for item in each], is_one


def samplings(given: Any, prompts: int) -> list[Sampling]:
    """One for each prompt."""
    each = list(given) if isinstance(given, list | tuple) else [Sampling() if given is None else given] * prompts
    if not all(isinstance(sampling, Sampling) for sampling in each):
        raise RequestError("sampling must be a shoal.Sampling, such as Sampling(max_tokens=32), or a list", "sampling")
    if len(each) != prompts:
        raise RequestError(f"sampling has {len(each):,} items for {prompts:,} prompts; give one for each", "sampling")
    return each


def chat_options(think: Any, variables: Any) -> ChatOptions:
    own = {"reasoning_effort" if isinstance(think, str) else "think": think}
    return ChatOptions(**own, chat_template_kwargs=dict(variables) if isinstance(variables, Mapping) else variables)


def scored_items(items: Any) -> Iterator[tuple[Any, list[Any]]]:
    rule = "continuations must be a list of texts, or of lists of token ids"
    for item in as_list(items, "items must be a list of pairs", "items"):
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise RequestError("each of items must be a pair of a context and its continuations", "items")
        yield item[0], [item[1]] if isinstance(item[1], str) else as_list(item[1], rule, "continuations")


class _ClosedObjects(GenerateJsonSchema):
    """A class drops keys that it doesn't declare, so the model should spend no tokens on them."""

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        generated = super().model_schema(schema)
        if "properties" in generated:
            generated.setdefault("additionalProperties", False)
        return generated


def json_schema(schema: Any) -> dict[str, Any]:
    """The JSON schema of a Pydantic class, or of a function's arguments."""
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
    body = validated({"tools": list(map(_function, tools)), "tool_choice": choice}, _Tools)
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


def in_slices(answer: Callable[[list[Item]], list[Answer]], items: list[Item]) -> list[Answer]:
    """Answer a list of any length, through requests of a bounded size."""
    answers: list[Answer] = []
    for start in range(0, len(items), _SLICE_ITEMS):
        try:
            answers += answer(items[start : start + _SLICE_ITEMS])
        except RequestError as error:
            if not start:
                raise
            raise RequestError(f"counting from item {start:,}: {error}", error.setting) from None
    return answers
