"""A request's messages and content blocks, in the form that `Conversation` takes."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from shoal._errors import RequestError
from shoal.api.dialects.fields import Body, FailFastList, Schema, ToolName, image_part, text_part
from shoal.text.pictures.sources import data_url

# Claude Code's first system block. It is not for the model, and it changes, so no prefix after it would be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;?)*\s*")


class TextBlock(Body):
    type: Literal["text"]
    text: str


class BlockSource(Body):
    type: Literal["base64", "url", "text", "content"]
    data: str = ""
    url: str = ""
    content: str | FailFastList["ContentBlock"] = ""


class ContentBlock(Body):
    type: Literal["text", "image", "document", "search_result", "tool_reference"]
    text: str = ""
    source: BlockSource | str | None = None  # a search result's is its address
    title: str = ""
    context: str = ""
    content: str | FailFastList["ContentBlock"] = ""
    tool_name: str = ""

    def parts(self) -> list[dict[str, Any]]:
        if self.type == "text":
            return [text_part(self.text)]
        if self.type == "tool_reference":
            return [text_part(f"The tool {self.tool_name} is available.")]
        source = BlockSource(type="base64") if self.source is None else self.source
        heading = [text_part(line) for line in (self.title, self.context) if line]
        if isinstance(source, str):
            return [*heading, text_part(source), *_parts(self.content)]
        if self.type == "image":
            return [image_part(source.url if source.type == "url" else data_url(source.data))]
        if source.type not in ("text", "content"):
            raise RequestError("messages has a PDF document, which this server can't read; send its text", "messages")
        return heading + _parts(source.content or source.data)


class ToolDefinition(Body):
    """Any type but custom is a tool that Anthropic hosts or defines, such as web search. The model isn't offered it."""

    type: str = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema | None = None
    strict: bool = False

    @model_validator(mode="before")
    @classmethod
    def _name_toolsets(cls, given: Any) -> Any:
        is_hosted = isinstance(given, dict) and given.get("type") not in (None, "custom")
        return {"name": "hosted"} | given if is_hosted else given

    @property
    def is_hosted(self) -> bool:
        return self.type != "custom" and self.input_schema is None


class ChangedTool(Body):
    """A tool that a system message adds or removes: by name, or with its definition."""

    name: str = ""
    definition: ToolDefinition | None = None


class InputBlock(ContentBlock):
    type: Literal[  # type: ignore[assignment]
        "text",
        "image",
        "document",
        "search_result",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_addition",
        "tool_removal",
    ]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    is_error: bool = False
    tool: ChangedTool = ChangedTool()

    def parts(self) -> list[dict[str, Any]]:
        if self.type in ("tool_addition", "tool_removal"):
            state = "now" if self.type == "tool_addition" else "no longer"
            return [text_part(f"The tool {(self.tool.definition or self.tool).name} is {state} available.")]
        return [] if self.type in ("thinking", "redacted_thinking", "tool_use", "tool_result") else super().parts()


class Effort(Body):
    effort: str | None = None


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[InputBlock]
    output_config: Effort = Effort()  # holds from this message on
    clear_at: Literal["next_user_message", "never"] = "never"

    def openai_messages(self) -> Iterator[dict[str, Any]]:
        blocks = [InputBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            content = _parts(result.content)
            if result.is_error:
                opening = content.pop(0)["text"] if content and content[0]["type"] == "text" else ""
                content.insert(0, text_part(f"Error: {opening}"))
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(results) < len(blocks) or (not blocks and self.role != "system"):
            calls = [block for block in blocks if block.type == "tool_use"]
            yield {
                "role": self.role,
                "content": [part for block in blocks for part in block.parts()],
                "reasoning_content": "\n".join(block.thinking for block in blocks if block.type == "thinking") or None,
                "tool_calls": [
                    {"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls
                ],
            }


def shown_messages(messages: list[InputMessage]) -> list[dict[str, Any]]:
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    shown = (message for index, message in enumerate(messages) if message.clear_at == "never" or index >= last_user)
    return [each for message in shown for each in message.openai_messages()]


def current_tools(tools: list[ToolDefinition], messages: list[InputMessage]) -> list[ToolDefinition]:
    """The request's tools, after its messages' additions and removals."""
    defined, removed = {tool.name: tool for tool in tools}, set[str]()
    for block in (block for message in messages if isinstance(message.content, list) for block in message.content):
        name = (block.tool.definition or block.tool).name
        if block.type == "tool_removal":
            removed.add(name)
        elif block.type == "tool_addition":
            removed.discard(name)
            defined |= {name: block.tool.definition} if block.tool.definition else {}
    return [tool for name, tool in defined.items() if name not in removed]


def system_text(system: str | list[TextBlock]) -> str:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    return "\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))


def _parts(content: str | list[ContentBlock]) -> list[dict[str, Any]]:
    return [text_part(content)] if isinstance(content, str) else [part for block in content for part in block.parts()]
