"""Anthropic's Messages routes."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from shoal.api.dialects.blocks import ReplyBlock, ReplyBlocks
from shoal.api.dialects.fields import (
    MAX_TOOLS,
    Body,
    FailFastList,
    ResponseFormat,
    SamplerFields,
    Schema,
    ToolName,
    image_part,
    text_part,
)
from shoal.api.service import ParsedChunk, ServiceDep, new_router
from shoal.api.streaming import JsonResponse, event_stream, named_event, new_id
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import MAX_STOPS
from shoal.engine.requests.prompts import encode_chat
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import Chunk, Result
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.tools import Tool
from shoal.text.picture_sources import data_url

router = new_router()

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class ContentBlock(Body):
    type: Literal["text", "image"]
    text: str = ""
    source: ImageSource | None = None

    def part(self) -> dict[str, Any]:
        if self.type == "text":
            return text_part(self.text)
        source = self.source or ImageSource(type="base64")
        return image_part(source.url if source.type == "url" else data_url(source.data))


class InputBlock(ContentBlock):
    type: Literal["text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"]  # type: ignore[assignment]
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default={})
    tool_use_id: str = ""
    content: str | FailFastList[ContentBlock] = ""
    is_error: bool = False


class InputMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: str | FailFastList[InputBlock]

    def openai_messages(self) -> Iterator[dict[str, Any]]:
        blocks = [InputBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            content = (
                [text_part(result.content)] if isinstance(result.content, str) else [b.part() for b in result.content]
            )
            if result.is_error:
                opening = content.pop(0)["text"] if content and content[0]["type"] == "text" else ""
                content.insert(0, text_part(f"Error: {opening}"))
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if len(results) < len(blocks) or not blocks:
            calls = [block for block in blocks if block.type == "tool_use"]
            yield {
                "role": self.role,
                "content": [block.part() for block in blocks if block.type in ("text", "image")],
                "reasoning_content": "\n".join(block.thinking for block in blocks if block.type == "thinking") or None,
                "tool_calls": [
                    {"id": call.id, "function": {"name": call.name, "arguments": call.input}} for call in calls
                ],
            }


class CustomTool(Body):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Schema
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    # Reasoning has no token limit of its own; only max_tokens applies.
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"budget_tokens": ()}

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"


class OutputConfig(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"effort": ("high",)}

    format: ResponseFormat = ResponseFormat(type="text")


class CountTokens(Body):
    model: str | None = None
    messages: FailFastList[InputMessage] = Field(min_length=1)
    system: str | FailFastList[TextBlock] = ""
    tools: FailFastList[CustomTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()

    def conversation(self) -> Conversation:
        messages = [{"role": "system", "content": _text(self.system)}] if self.system else []
        messages += [message for given in self.messages for message in given.openai_messages()]
        choice = self.tool_choice
        return Conversation(
            messages,
            [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
            tool_choice="required" if choice.type == "any" or choice.type == "tool" else choice.type,
            named_tool=choice.name if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            continues=messages[-1]["role"] == "assistant" and not messages[-1]["tool_calls"],
            think={"enabled": True, "disabled": False}.get(self.thinking.type),
            think_field="thinking",
        )


class MessagesRequest(CountTokens, SamplerFields):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {
        **SamplerFields.unsupported,
        "container": (),
        "mcp_servers": ([],),
    }

    max_tokens: int = Field(ge=0)
    stop_sequences: FailFastList[str] = Field(default=[], max_length=MAX_STOPS)
    stream: bool = False
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None
    priority: int = 0

    def build(self, _: LoadedModel) -> tuple[Conversation, Request]:
        self.stop = self.stop_sequences or self.stop
        constraint = (self.output_format or self.output_config.format).constraint("output_config.format")
        sampling = self.sampling(max_tokens=self.max_tokens)
        return self.conversation(), Request([], sampling, self.stream, self.priority, constraint=constraint)


def _text(content: str | list[TextBlock]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountTokens, service: ServiceDep) -> Response:
    model = (await service.load(body.model)).runner.model
    tokens, _ = await asyncio.to_thread(
        lambda: encode_chat(body.conversation().prompt(model.vocabulary), model, service.image_hosts)
    )
    return JsonResponse({"input_tokens": len(tokens)})


@router.post("/v1/messages")
async def create_message(body: MessagesRequest, service: ServiceDep) -> Response:
    generation = await service.chat(await service.load(body.model), body.build)
    common = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": generation.name}
    blocks, started = ReplyBlocks(), False

    def unstreamed(results: list[Result]) -> dict[str, Any]:
        parsed = generation.parse(results[0])
        return {
            **common,
            "content": [_block(block) for block in ReplyBlocks.of(parsed)],
            **_final_fields(parsed),
            "usage": _usage(parsed.chunk),
        }

    def events(chunk: Chunk) -> Iterator[dict[str, Any]]:
        nonlocal started
        parsed = generation.parse(chunk)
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
            yield {"type": "message_delta", "delta": _final_fields(parsed), "usage": _usage(chunk)}
            yield {"type": "message_stop"}

    if not body.stream:
        return await generation.respond(unstreamed)
    pieces = generation.encoded(lambda chunk: map(named_event, events(chunk)))
    return event_stream(pieces, lambda error: named_event(service.error_body(error)))


def _block(block: ReplyBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    values = block.call().parsed() if block.text else {}
    if values is None:  # a call with made-up arguments would be worse than none
        return {"type": "text", "text": block.call().as_text()}
    return {"type": "tool_use", "id": block.id, "name": block.name, "input": values}


def _final_fields(parsed: ParsedChunk) -> dict[str, Any]:
    chunk = parsed.chunk
    reason = "stop_sequence" if chunk.stop_match else "tool_use" if parsed.has_tool_calls else "end_turn"
    return {
        "stop_reason": "max_tokens" if chunk.finish_reason == "length" else reason,
        "stop_sequence": chunk.stop_match,
    }


def _usage(chunk: Chunk) -> dict[str, int]:
    usage = chunk.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
