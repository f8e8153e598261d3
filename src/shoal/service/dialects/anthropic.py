"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from shoal._errors import RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import count_tokens
from shoal.engine.request import GenerateRequest
from shoal.engine.results import Chunk, Result
from shoal.service.call import Call, EventStream, ParsedChunk, new_id
from shoal.service.dialects.demands import CHAT_PROMPT, CHAT_REPLY, NeutralValues
from shoal.service.dialects.fields import (
    MAX_TOOLS,
    Body,
    FailFastList,
    ResponseFormat,
    SamplerFields,
    SchedulingFields,
    Schema,
    Thinking,
    ToolName,
    first_budget,
    image_part,
    text_part,
)
from shoal.service.dialects.hosted_tools import as_text
from shoal.service.dialects.shapes import ReplyBlock, ReplyBlocks
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.tools import Tool
from shoal.text.documents import file_part
from shoal.text.picture_source import data_url

# Claude Code's first system block. It is not for the model, and it changes, so no prefix after it would be reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:(?: *\w+=[^;\s]*;?)*\s*")
# Blocks that hold nothing for a model.
_PASSED_OVER = ("redacted_thinking", "container_upload", "mcp_tool_listing", "fallback")
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class TextBlock(Body):
    type: Literal["text"]
    text: str


class BlockSource(Body):
    type: Literal["base64", "url", "text", "content"]
    data: str = ""
    url: str = ""
    content: str | FailFastList["ContentBlock"] = ""


class ContentBlock(Body):
    neutral_values: ClassVar[NeutralValues] = {"transformations": ({}, {"oversized_image": "downsize"})}

    type: Literal["text", "image", "document", "search_result", "tool_reference"]
    text: str = ""
    source: BlockSource | str | None = None  # a search result's is its address
    title: str = ""
    context: str = ""
    content: str | FailFastList["ContentBlock"] = ""
    tool_name: str = ""

    @model_validator(mode="before")
    @classmethod
    def _hosted_as_plain(cls, given: Any) -> Any:
        """The blocks of tools that Anthropic runs become those of a client's tool."""
        match given:
            case {"type": "server_tool_use" | "mcp_tool_use"}:
                return given | {"type": "tool_use"}
            case {"type": "mcp_tool_result"}:
                return given | {"type": "tool_result"}
            case {"type": str(kind), "content": content} if kind.endswith("_tool_result"):
                return given | {"type": "tool_result", "content": as_text(content)}
            case {"type": "browser_state"}:
                return text_part(as_text(given))
        return given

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
        if source.type == "url":
            raise RequestError("messages has a document's address, which is not fetched; send it in base64", "messages")
        if source.type == "base64":
            return [*([text_part(self.context)] if self.context else []), file_part(self.title, source.data)]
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
        "compaction",
        "container_upload",
        "mcp_tool_listing",
        "fallback",
    ]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    is_error: bool = False
    tool: ChangedTool = ChangedTool()
    tool_changes: FailFastList["InputBlock"] = Field(default=[])  # of the turns that a compaction replaces

    def parts(self) -> list[dict[str, Any]]:
        if self.type in ("tool_addition", "tool_removal"):
            state = "now" if self.type == "tool_addition" else "no longer"
            return [text_part(f"The tool {(self.tool.definition or self.tool).name} is {state} available.")]
        is_part = self.type not in ("thinking", "tool_use", "tool_result", "compaction", *_PASSED_OVER)
        return super().parts() if is_part else []


class Effort(Body):
    effort: str | None = None


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[InputBlock]
    output_config: Effort = Effort()  # holds from this message on
    clear_at: Literal["next_user_message", "never"] = "never"

    @property
    def blocks(self) -> list[InputBlock]:
        return [InputBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content

    def openai_messages(self) -> Iterator[dict[str, Any]]:
        """A user's results go before the user's text. Those of a hosted tool are in the assistant's turn, in order."""
        blocks = self.blocks
        if not blocks and self.role != "system":
            yield self._message([])
        if self.role != "assistant":
            blocks = sorted(blocks, key=lambda block: block.type != "tool_result")
        for are_results, group in groupby(blocks, lambda block: block.type == "tool_result"):
            run = list(group)
            yield from map(_result_message, run) if are_results else [self._message(run)]

    def _message(self, blocks: list[InputBlock]) -> dict[str, Any]:
        calls = [block for block in blocks if block.type == "tool_use"]
        return {
            "role": self.role,
            "content": [part for block in blocks for part in block.parts()],
            "reasoning_content": "\n".join(block.thinking for block in blocks if block.type == "thinking") or None,
            "tool_calls": [{"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls],
        }


def _result_message(result: InputBlock) -> dict[str, Any]:
    content = _parts(result.content)
    if result.is_error:
        opening = content.pop(0)["text"] if content and content[0]["type"] == "text" else ""
        content.insert(0, text_part(f"Error: {opening}"))
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def shown_messages(messages: list[InputMessage]) -> list[dict[str, Any]]:
    messages = _from_last_summary(messages)
    last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    shown = (message for index, message in enumerate(messages) if message.clear_at == "never" or index >= last_user)
    return [each for message in shown for each in message.openai_messages()]


def _from_last_summary(messages: list[InputMessage]) -> list[InputMessage]:
    """A compaction's summary replaces all that comes before it. One that failed has none, and changes nothing."""
    for index, message in reversed(list(enumerate(messages))):
        for at, block in reversed(list(enumerate(message.blocks))):
            if block.type == "compaction" and isinstance(block.content, str) and block.content:
                summary = InputMessage(role="user", content=f"A summary of the conversation so far:\n{block.content}")
                rest = message.model_copy(update={"content": message.blocks[at + 1 :]})
                return [summary, *([rest] if rest.content else []), *messages[index + 1 :]]
    return messages


def current_tools(tools: list[ToolDefinition], messages: list[InputMessage]) -> list[ToolDefinition]:
    """The request's tools, after its messages' additions and removals."""
    defined, removed = {tool.name: tool for tool in tools}, set[str]()
    for block in (block for message in messages for each in message.blocks for block in (*each.tool_changes, each)):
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


class AnthropicToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Effort):
    format: ResponseFormat = ResponseFormat(type="text")


class CountTokens(Body):
    neutral_values: ClassVar[NeutralValues] = {**CHAT_PROMPT, "thread": ()}

    model: str | None = None
    messages: FailFastList[InputMessage] = Field(min_length=1)
    system: str | FailFastList[TextBlock] = ""
    tools: FailFastList[ToolDefinition] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Any] = Field(default={})

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": system}] if (system := system_text(self.system)) else []
        messages += shown_messages(self.messages)
        efforts = [each.output_config.effort for each in self.messages]
        choice, tools = self.tool_choice, current_tools(self.tools, self.messages)
        if choice.type == "tool" and any(tool.is_hosted and tool.name == choice.name for tool in tools):
            raise RequestError(
                f"tool_choice asks for {choice.name!r}, which this server doesn't run; name a custom tool",
                "tool_choice",
            )
        return Conversation(
            messages,
            [Tool(t.name, t.description, t.input_schema, t.strict) for t in tools if not t.is_hosted],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            continues=bool(messages) and messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
            think=self.thinking.think(next(filter(None, reversed(efforts)), self.output_config.effort)),
            thinking_budget=first_budget(self.thinking.budget_tokens),
            variables=self.chat_template_kwargs,
        )


class MessagesRequest(SamplerFields, CountTokens, SchedulingFields):
    neutral_values: ClassVar[NeutralValues] = {**CHAT_REPLY, "thread": (), "compaction": ()}

    max_tokens: int = Field(ge=0)
    stream: bool = False
    output_format: ResponseFormat | None = None

    def build(self, model: LoadedModel) -> tuple[Conversation, GenerateRequest]:
        constraint = (self.output_format or self.output_config.format).constraint("output_config.format")
        return self.conversation(), self.generation(model, [], streamed=self.stream, constraint=constraint)


async def count_input_tokens(body: CountTokens, call: Call) -> Any:
    model = (await call.load(body.model)).runner.model
    count = await call.body.run(lambda: count_tokens(model, body.conversation(), call.image_hosts))
    return {"input_tokens": count}


async def create_message(body: MessagesRequest, call: Call) -> Any:
    running = await call.start_chat(await call.load_for(body), body.build)
    common = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": running.name}
    blocks, started = ReplyBlocks(), False

    def unstreamed(results: list[Result]) -> dict[str, Any]:
        parsed = running.parse(results[0])
        return {
            **common,
            "content": [_block(block) for block in ReplyBlocks.of(parsed)],
            **_final_fields(parsed, running.request),
            "usage": _usage(parsed.chunk),
        }

    def events(chunk: Chunk) -> Iterator[dict[str, Any]]:
        nonlocal started
        parsed = running.parse(chunk)
        if not started:
            started = True
            opening: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
            yield {"type": "message_start", "message": {**common, **opening, "usage": _usage(chunk)}}
        for change, block, text in blocks.add(parsed):
            if change == "start":
                yield {"type": "content_block_start", "index": block.index, "content_block": _block(block)}
            elif change == "delta":
                kind, key = _DELTAS[block.kind]
                yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}
            else:
                yield {"type": "content_block_stop", "index": block.index}
        if chunk.finish_reason:
            yield {"type": "message_delta", "delta": _final_fields(parsed, running.request), "usage": _usage(chunk)}
            yield {"type": "message_stop"}

    if not body.stream:
        return await running.answer(unstreamed)
    return EventStream(running.events(events), "named")


def _block(block: ReplyBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    values = block.call().parsed() if block.text else {}
    if values is None:  # a call with made-up arguments would be worse than none
        return {"type": "text", "text": block.call().as_text()}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": values}


def _final_fields(parsed: ParsedChunk, request: GenerateRequest) -> dict[str, Any]:
    chunk = parsed.chunk
    reason = "stop_sequence" if chunk.stop_match else "tool_use" if parsed.has_tool_calls else "end_turn"
    if chunk.finish_reason == "length":
        is_at_limit = chunk.usage.completion_tokens == request.sampling.max_tokens
        reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
    return {"stop_reason": reason, "stop_sequence": chunk.stop_match}


def _usage(chunk: Chunk) -> dict[str, int]:
    usage = chunk.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
