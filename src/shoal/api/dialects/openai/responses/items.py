"""The items of a response's input, and the messages that they make."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from shoal.api.dialects.fields import Body, FailFastList, image_part, text_part
from shoal.api.dialects.openai.chat import Detail
from shoal.api.dialects.openai.tools import TOOL_SEARCH, FlatTool, custom_arguments, qualified_name
from shoal.api.dialects.reasoning import Reasoning
from shoal.api.streaming import new_id

ID_PREFIXES = {
    "message": "msg_",
    "reasoning": "rs_",
    "function_call": "fc_",
    "custom_tool_call": "ctc_",
    "tool_search_call": "tsc_",
}

_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


class InputContentPart(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"file_id": ()}

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str | None = None
    detail: Detail = "auto"


class InputItem(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"text": ()}  # of a configuration_update

    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "item_reference",
        "additional_tools",
        "configuration_update",
    ] = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | FailFastList[InputContentPart] = ""
    summary: FailFastList[InputContentPart] = Field(default=[])
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str | dict[str, Any] = ""
    input: str = ""
    output: str | FailFastList[InputContentPart] = ""
    tools: FailFastList[FlatTool] = Field(default=[])
    reasoning: Reasoning = Reasoning()

    @model_validator(mode="after")
    def _bare_id_is_a_reference(self) -> "InputItem":
        if self.model_fields_set == {"id"}:
            self.type = "item_reference"
        return self

    def listed(self) -> dict[str, Any]:
        """The item as it is stored, which is how /input_items lists it."""
        item = self.model_dump(exclude_unset=True)
        item |= {"type": self.type, "id": self.id or new_id(ID_PREFIXES.get(self.type, "item_")), "status": "completed"}
        if self.type == "message":
            parts = [{"type": "input_text", "text": self.content}] if isinstance(self.content, str) else item["content"]
            if self.role == "assistant":
                parts = [{"type": "output_text", "text": _text(self.content), "annotations": []}]
            item |= {"role": self.role, "content": parts}
        return item


def as_messages(items: Iterable[InputItem]) -> list[dict[str, Any]]:
    """An assistant's turn comes as several items, and a template wants it as one message."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if item.type in _OUTPUTS:
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": as_content(item.output)})
        elif item.type == "tool_search_output":  # its tools join the request's
            found = ", ".join(each.tool.name for tool in item.tools for each in tool.offered()) or "none"
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": f"Tools found: {found}"})
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": as_content(item.content)})
        elif item.type in ("message", *_CALLS) or (item.type == "reasoning" and (item.content or item.summary)):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "", "tool_calls": []})
            _add_to_turn(messages[-1], item)
    return messages


def _add_to_turn(turn: dict[str, Any], item: InputItem) -> None:
    if item.type in _CALLS:
        arguments = custom_arguments(item.input) if item.type == "custom_tool_call" else item.arguments
        name = TOOL_SEARCH if item.type == "tool_search_call" else qualified_name(item.name, item.namespace)
        function = {"name": name, "arguments": arguments}
        turn["tool_calls"].append({"id": item.call_id, "function": function})
    else:
        key = "reasoning_content" if item.type == "reasoning" else "content"
        turn[key] = "\n".join(filter(None, (turn.get(key), _text(item.content or item.summary))))


def as_content(content: str | list[InputContentPart]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [image_part(p.image_url, p.detail) if p.type == "input_image" else text_part(p.text) for p in content]


def _text(content: str | list[InputContentPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text or part.refusal for part in content)
