"""OpenAI's kinds of tool, as the plain functions that chat templates know."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from pydantic import model_validator
from pydantic_core import from_json

from shoal._errors import RequestError
from shoal.service.dialects.fields import MAX_TOOLS, Body, FailFastList, Function, ToolName
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.tools import Tool
from shoal.text.constraints.lark_regex import lark_to_regex

TOOL_SEARCH = "tool_search"  # finds tools that the request has not listed

_KINDS = ("function", "custom", "namespace")


def _flattened(given: Any, key: Any) -> Any:
    """Chat completions nest fields under their type's name, where Responses has them beside `type`."""
    nested = given.get(key) if isinstance(given, dict) and isinstance(key, str) else None
    return {**given, **nested} if isinstance(nested, dict) else given


class InputFormat(Body):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        return _flattened(given, "grammar")


class CustomTool(Body):
    """A tool that takes free text. The model sees a function with one string parameter, `input`."""

    name: ToolName
    description: str | None = None
    format: InputFormat = InputFormat()

    def tool(self) -> Tool:
        text, description, pattern = {"type": "string"}, self.description, None
        if self.format.type == "grammar":
            syntax, definition = self.format.syntax, self.format.definition
            description = f"{description or ''}\n\nThe input must match this {syntax} grammar:\n{definition}".lstrip()
            pattern = definition if syntax == "regex" else lark_to_regex(definition)
        if pattern is not None:
            text["pattern"] = f"^(?:{pattern})$"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return Tool(self.name, description, schema, strict=pattern is not None)


class ToolEntry(Body):
    """An entry of `tools`. A tool that OpenAI hosts or defines, such as web_search, gets the type "hosted"."""

    type: str = "function"

    @model_validator(mode="before")
    @classmethod
    def _reduce_hosted(cls, given: Any) -> Any:
        kind = given.get("type") if isinstance(given, dict) else None
        if kind == TOOL_SEARCH and given.get("execution") == "client":
            return given | {"name": kind}
        is_hosted = isinstance(kind, str) and kind not in _KINDS and "function" not in given
        return {"type": "hosted", "name": "hosted"} if is_hosted else given


class ChatTool(ToolEntry):
    function: Function | None = None
    custom: CustomTool | None = None

    def offered(self) -> list["OfferedTool"]:
        if self.function:
            return [OfferedTool(self.function.tool(), self.function.name)]
        if custom := self.custom:
            return [OfferedTool(custom.tool(), custom.name, None, "custom", custom.format.type == "grammar")]
        if self.type in _KINDS:
            raise RequestError("each of tools needs a function or custom object, with the tool's name in it", "tools")
        return []


class FlatTool(ToolEntry, Function, CustomTool):
    tools: FailFastList["FlatTool"] = []  # noqa: RUF012  (of a namespace)

    def offered(self, namespace: str | None = None) -> list["OfferedTool"]:
        if self.type == "namespace":
            members = [each for member in self.tools for each in member.offered(self.name)]
            if members and self.description:  # said once, as it can be long
                first = members[0].tool
                description = f"{first.description or ''}\n\nAbout the {self.name} tools: {self.description}".lstrip()
                members[0] = replace(members[0], tool=replace(first, description=description))
            return members
        if self.type == "hosted":
            return []
        tool = CustomTool.tool(self) if self.type == "custom" else Function.tool(self)
        tool = replace(tool, name=qualified_name(self.name, namespace))
        return [OfferedTool(tool, self.name, namespace, self.type, self.format.type == "grammar")]


class ToolReference(Body):
    type: str
    name: str = ""
    namespace: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        return _flattened(given, given.get("type")) if isinstance(given, dict) else given


class ChosenTools(ToolReference):
    """One tool that must be called, or with the type allowed_tools, those that may be."""

    mode: Literal["auto", "required"] = "auto"
    tools: FailFastList[ToolReference] = []  # noqa: RUF012


ToolChoice = Literal["auto", "none", "required"] | ChosenTools


@dataclass(frozen=True)
class OfferedTool:
    tool: Tool  # as the model sees it
    name: str  # as the client does
    namespace: str | None = None
    kind: str = "function"  # or custom, or tool_search
    has_grammar: bool = False

    @property
    def is_custom(self) -> bool:
        return self.kind == "custom"


class Toolbox:
    """A request's tools, by the names that the model calls them."""

    def __init__(self, entries: Iterable[ChatTool | FlatTool]) -> None:
        self._offered: dict[str, OfferedTool] = {}
        for offered in (each for entry in entries for each in entry.offered()):
            name = offered.tool.name
            if self._offered.get(name, offered).namespace != offered.namespace:
                raise RequestError(f"two of tools would both be called {name!r}; rename one", "tools")
            self._offered[name] = offered
        if len(self._offered) > MAX_TOOLS:
            raise RequestError(f"tools has {len(self._offered)} tools; send up to {MAX_TOOLS}", "tools")

    def __getitem__(self, name: str) -> OfferedTool:
        return self._offered.get(name) or OfferedTool(Tool(name), name)

    def offer(self, conversation: Conversation, choice: ToolChoice) -> Conversation:
        tools = [offered.tool for offered in self._offered.values()]
        if isinstance(choice, str):
            return replace(conversation, tools=tools, tool_choice=choice)
        if choice.type == "allowed_tools":
            allowed = {name for reference in choice.tools for name in self._names(reference)}
            return replace(conversation, tools=[t for t in tools if t.name in allowed], tool_choice=choice.mode)
        if choice.type not in ("function", "custom"):
            raise RequestError(
                f"tool_choice asks for {choice.type!r:.80}, which this server doesn't run; name a function",
                "tool_choice",
            )
        name = next(iter(self._names(choice)), choice.name)
        if self[name].has_grammar and not self[name].tool.strict:
            raise RequestError(
                f"tool_choice asks for {name!r}, whose grammar can't be enforced; remove its recursion and directives",
                "tool_choice",
            )
        return replace(conversation, tools=tools, tool_choice="required", named_tool=name)

    def _names(self, reference: ToolReference) -> list[str]:
        if reference.type == "namespace":
            return [name for name, offered in self._offered.items() if offered.namespace == reference.name]
        if (name := qualified_name(reference.name, reference.namespace)) in self._offered:
            return [name]
        return [name for name, each in self._offered.items() if each.name == reference.name and not reference.namespace]


def qualified_name(name: str, namespace: str | None) -> str:
    """A namespace and a name are joined by underscores, since some models accept only identifiers."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class CustomInput:
    """A custom tool's text, decoded from the call's JSON arguments while they arrive."""

    def __init__(self) -> None:
        self.text = ""
        self._arguments = ""

    def feed(self, piece: str, *, last: bool = False) -> str:
        """The text that this piece adds."""
        self._arguments += piece
        parsed = None
        with suppress(ValueError):
            parsed = from_json(self._arguments, allow_partial="trailing-strings")
        if parsed is None and last:
            with suppress(ValueError, RecursionError):  # some models leave a string's line breaks unescaped
                parsed = from_json(json.dumps(json.loads(self._arguments, strict=False)))
        values = parsed if isinstance(parsed, dict) else {}
        text = values.get("input")
        if not isinstance(text, str):
            # A model that named the parameter otherwise still meant its one string.
            strings = [value for value in values.values() if isinstance(value, str)]
            text = "" if not last or self.text else strings[0] if len(strings) == 1 else self._arguments
        added = text[len(self.text) :]
        self.text += added
        return added
