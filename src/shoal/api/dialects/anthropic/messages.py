"""/v1/messages"""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.anthropic.content import (
    Effort,
    InputMessage,
    TextBlock,
    ToolDefinition,
    current_tools,
    shown_messages,
    system_text,
)
from shoal.api.dialects.blocks import ReplyBlock, ReplyBlocks
from shoal.api.dialects.fields import (
    MAX_TOOLS,
    Body,
    FailFastList,
    ResponseFormat,
    SamplerFields,
)
from shoal.api.dialects.prompt_length import count_tokens
from shoal.api.dialects.reasoning import Thinking, first_budget
from shoal.api.service import ParsedChunk, ServiceDep, new_router
from shoal.api.streaming import JsonResponse, event_stream, named_event, new_id
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import MAX_STOPS
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import Chunk, Result
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.tools import Tool

router = new_router()

_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "arguments": ("input_json_delta", "partial_json"),
}


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Effort):
    format: ResponseFormat = ResponseFormat(type="text")


class CountTokens(Body):
    model: str | None = None
    messages: FailFastList[InputMessage] = Field(min_length=1)
    system: str | FailFastList[TextBlock] = ""
    tools: FailFastList[ToolDefinition] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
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


class MessagesRequest(SamplerFields, CountTokens):
    max_tokens: int = Field(ge=0)
    stop_sequences: FailFastList[str] = Field(default=[], max_length=MAX_STOPS)
    stream: bool = False
    output_format: ResponseFormat | None = None
    priority: int = 0

    def build(self, _: LoadedModel) -> tuple[Conversation, Request]:
        self.stop = self.stop_sequences or self.stop
        constraint = (self.output_format or self.output_config.format).constraint("output_config.format")
        sampling = self.sampling(max_tokens=self.max_tokens)
        return self.conversation(), Request([], sampling, self.stream, self.priority, constraint=constraint)


@router.post("/v1/messages/count_tokens")
async def count_input_tokens(body: CountTokens, service: ServiceDep) -> Response:
    model = (await service.load(body.model)).runner.model
    count = await service.prepare(lambda: count_tokens(model, body.conversation(), service.image_hosts))
    return JsonResponse({"input_tokens": count})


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
