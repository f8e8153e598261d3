"""/v1/responses, without stored state."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from shoal._errors import ShoalError
from shoal.api.dialects.blocks import ReplyBlock, ReplyBlocks
from shoal.api.dialects.fields import (
    MAX_TOOLS,
    Body,
    FailFastList,
    Function,
    ResponseFormat,
    SamplerFields,
    image_part,
    text_part,
)
from shoal.api.dialects.openai.chat import Detail
from shoal.api.service import ActiveGeneration, ServiceDep, new_router
from shoal.api.streaming import event_stream, named_event, new_id
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import Chunk
from shoal.text.chat.conversation import Conversation

router = new_router()

_EVENT_NAMES = {"content": "output_text", "reasoning": "reasoning_text", "arguments": "function_call_arguments"}
_ID_PREFIXES = {"content": "msg_", "reasoning": "rs_", "arguments": "fc_"}


class InputContentPart(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"file_id": ()}

    type: Literal["input_text", "output_text", "text", "reasoning_text", "input_image"]
    text: str = ""
    image_url: str | None = None
    detail: Detail = "auto"


class InputItem(Body):
    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | FailFastList[InputContentPart] = ""
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | FailFastList[InputContentPart] = ""


class FlatTool(Function):
    type: Literal["function"]


class NamedTool(Body):
    type: Literal["function"]
    name: str


class TextOptions(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"verbosity": ("medium",)}

    format: ResponseFormat = ResponseFormat(type="text")


class Reasoning(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"summary": ("auto",)}

    effort: str | None = None


class ResponsesRequest(SamplerFields):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {
        **SamplerFields.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt"), ()),
        **dict.fromkeys(("store", "background"), (False,)),
        "include": ([], ["reasoning.encrypted_content"]),
        "context_management": ([],),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
    }

    model: str | None = None
    input: str | FailFastList[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=0)
    stream: bool = False
    tools: FailFastList[FlatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    metadata: dict[str, str] = Field(default={})
    priority: int = 0

    def build(self, _: LoadedModel) -> tuple[Conversation, Request]:
        choice = self.tool_choice
        conversation = Conversation(
            self._messages(),
            [tool.tool() for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else "required",
            named_tool=None if isinstance(choice, str) else choice.name,
            parallel_calls=self.parallel_tool_calls,
            think=False if self.reasoning.effort == "none" else self.reasoning.effort,
            think_field="reasoning.effort",
        )
        sampling, constraint = (
            self.sampling(max_tokens=self.max_output_tokens),
            self.text.format.constraint("text.format"),
        )
        return conversation, Request([], sampling, self.stream, self.priority, constraint=constraint)

    def _messages(self) -> list[dict[str, Any]]:
        """An assistant's turn comes as several items, and a template wants it as one message."""
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [InputItem(content=self.input)] if isinstance(self.input, str) else self.input:
            if item.type == "function_call_output":
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _parts(item.output)})
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": _parts(item.content)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": "", "tool_calls": []})
                turn = messages[-1]
                if item.type == "function_call":
                    turn["tool_calls"].append(
                        {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
                    )
                else:
                    key = "reasoning_content" if item.type == "reasoning" else "content"
                    turn[key] = "\n".join(filter(None, (turn.get(key), _text(item.content))))
        return messages


def _parts(content: str | list[InputContentPart]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [image_part(p.image_url, p.detail) if p.type == "input_image" else text_part(p.text) for p in content]


def _text(content: str | list[InputContentPart]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


@router.post("/v1/responses")
async def create_response(body: ResponsesRequest, service: ServiceDep) -> Response:
    generation = await service.chat(await service.load(body.model), body.build)
    writer = _ResponseWriter(body, generation)
    if not body.stream:
        return await generation.respond(
            lambda results: writer.response(ReplyBlocks.of(generation.parse(results[0])), results[0])
        )

    async def pieces() -> AsyncGenerator[bytes]:
        yield b"".join(writer.event(kind, response=writer.response([], None)) for kind in ("created", "in_progress"))
        async for piece in generation.encoded(writer.encode):
            yield piece

    return event_stream(pieces(), writer.failure)


class _ResponseWriter:
    """Builds the response object, and the numbered events of its stream."""

    def __init__(self, body: ResponsesRequest, generation: ActiveGeneration) -> None:
        self._generation, self._blocks, self._numbers = generation, ReplyBlocks(), itertools.count()
        echoed = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}
        self._common = body.model_dump(include=echoed | {"tool_choice", "tools"}) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": generation.name,
            "store": False,
            "error": None,
        }

    def response(self, blocks: list[ReplyBlock], last: Chunk | None) -> dict[str, Any]:
        if last is None:
            return self._common | {"status": "in_progress", "output": [], "usage": None}
        usage, truncated = last.usage, last.finish_reason == "length"
        return self._common | {
            "status": "incomplete" if truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "output": [
                _item(block, "incomplete" if truncated and block is blocks[-1] else "completed") for block in blocks
            ],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(blocks)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def event(self, kind: str, **fields: Any) -> bytes:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})

    def failure(self, error: ShoalError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self.event("failed", response=self.response([], None) | failed)

    def encode(self, chunk: Chunk) -> Iterator[bytes]:
        for change, block, text in self._blocks.add(self._generation.parse(chunk)):
            name, is_call = _EVENT_NAMES[block.kind], block.kind == "arguments"
            position: dict[str, Any] = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
            position |= {} if is_call else {"content_index": 0}
            logprobs: dict[str, Any] = {"logprobs": []} if block.kind == "content" else {}
            if change == "start":
                item: dict[str, Any] = _item(block, "in_progress") | ({} if is_call else {"content": []})
                yield self.event("output_item.added", output_index=block.index, item=item)
                if not is_call:
                    yield self.event("content_part.added", **position, part=_part(block))
            elif change == "delta":
                yield self.event(f"{name}.delta", **position, **logprobs, delta=text)
            else:
                done = {"name": block.name, "arguments": block.text} if is_call else {"text": block.text}
                yield self.event(f"{name}.done", **position, **logprobs, **done)
                if not is_call:
                    yield self.event("content_part.done", **position, part=_part(block))
                status = "incomplete" if chunk.finish_reason == "length" else "completed"
                yield self.event("output_item.done", output_index=block.index, item=_item(block, status))
        if chunk.finish_reason:
            response = self.response(self._blocks.all, chunk)
            yield self.event(response["status"], response=response)

    def _reasoning_tokens(self, blocks: list[ReplyBlock]) -> int:
        encode = self._generation.model.vocabulary.encode
        return sum(len(encode(block.text, add_special=False)) for block in blocks if block.kind == "reasoning")


def _part(block: ReplyBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _item(block: ReplyBlock, status: str) -> dict[str, Any]:
    item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
    if block.kind == "arguments":
        return {**item, "type": "function_call", "call_id": block.id, "name": block.name, "arguments": block.text}
    if block.kind == "reasoning":
        return {**item, "type": "reasoning", "summary": [], "content": [_part(block)]}
    return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
