"""/v1/responses: the endpoints, the response object, and the numbered events of its stream."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from shoal._errors import RequestError, ShoalError
from shoal.engine.prompts import count_tokens
from shoal.engine.request import GenerateRequest
from shoal.engine.results import Chunk
from shoal.service.call import Call, Event, EventStream, RunningRequest, new_id
from shoal.service.dialects.openai.response_input import ID_PREFIXES, ResponsesRequest
from shoal.service.dialects.openai.response_store import ResponseStore
from shoal.service.dialects.openai.tools import CustomInput
from shoal.service.dialects.shapes import ReplyBlock, ReplyBlocks, progress_fields, timings
from shoal.service.errors import ErrorReply

log = logging.getLogger(__name__)

# A long prefill is reported even unasked, as Codex gives up on a stream with no event, whatever comments it has.
_PROGRESS_SECONDS = 15
# An item's type: the name of its text's events, and the field that holds the whole text in the last of them.
_TEXT_EVENTS = {
    "message": ("output_text", "text"),
    "reasoning": ("reasoning_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}
_CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call", "tool_search": "tool_search_call"}


async def create_response(body: ResponsesRequest, call: Call) -> Any:
    if call.job:
        body.adopt(call.job.options)
    lease = await call.load_for(body)
    running = await call.start_chat(lease, lambda model: (body.conversation(model, call), body.request(model)))
    writer = ResponseWriter(body, running, ResponseStore(call.caller))
    if not body.stream:
        return await running.answer(lambda results: writer.unstreamed(results[0]))

    async def events() -> AsyncIterator[list[Event]]:
        yield writer.opening()
        async for ready in running.events(writer.translate):
            yield ready
        yield [await asyncio.to_thread(writer.closing)]

    return EventStream(events(), "named", failure=writer.failure)


async def count_input_tokens(body: ResponsesRequest, call: Call) -> Any:
    model, hosts = (await call.load(body.model)).runner.model, call.image_hosts
    count = await call.body.run(lambda: count_tokens(model, body.conversation(model, call), hosts))
    return {"object": "response.input_tokens", "input_tokens": count}


def retrieve_response(id: str, call: Call, stream: bool = False) -> Any:
    if stream:
        raise RequestError("stream is not supported for a stored response; leave it out", "stream")
    return ResponseStore(call.caller).retrieve(id)


def delete_response(id: str, call: Call) -> dict[str, Any]:
    ResponseStore(call.caller).delete(id)
    return {"id": id, "object": "response", "deleted": True}


def list_input_items(
    id: str,
    call: Call,
    after: str | None = None,
    limit: Annotated[int, Field(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Any:
    # An item that was sent twice is listed once, as paging by its id would never end.
    by_id = {item["id"]: item for item in ResponseStore(call.caller).input_items(id)}
    ids = list(by_id if order == "asc" else reversed(by_id))
    if after is not None and after not in by_id:
        raise RequestError("after is not the id of one of this response's input items; use last_id", "after")
    rest = ids if after is None else ids[ids.index(after) + 1 :]
    page = rest[:limit]
    ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
    return {"object": "list", "data": [by_id[i] for i in page], "has_more": len(rest) > limit, **ends}


class ResponseWriter:
    def __init__(self, body: ResponsesRequest, running: RunningRequest[GenerateRequest], store: ResponseStore) -> None:
        self._body, self._running, self._store = body, running, store
        self._blocks, self._numbers, self._custom = ReplyBlocks(), itertools.count(), CustomInput()
        self._last: Chunk
        self._reported_at = time.monotonic()
        self._started: dict[str, Any] = body.echoed() | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": running.name,
            "store": body.store is not False,
            "status": "in_progress",
            "error": None,
            "output": [],
            "usage": None,
        }

    def unstreamed(self, result: Chunk) -> dict[str, Any]:
        """This and `closing` write to the store, so keep them off the event loop."""
        return self._finish(ReplyBlocks.of(self._running.parse(result)), result)

    def opening(self) -> list[Event]:
        return [self._event(kind, response=self._started) for kind in ("created", "in_progress")]

    def translate(self, chunk: Chunk) -> Iterator[Event]:
        self._last = chunk
        progress = progress_fields(chunk)
        if progress and (self._body.return_progress or time.monotonic() - self._reported_at > _PROGRESS_SECONDS):
            self._reported_at = time.monotonic()
            yield self._event("in_progress", response=self._started, **progress)
        for change, block, text in self._blocks.add(self._running.parse(chunk)):
            if change == "start":
                self._custom = CustomInput()
                item = self._item(block, "in_progress")
                item |= {} if block.kind == "arguments" else {"content": []}
                yield self._event("output_item.added", output_index=block.index, item=item)
            if self._type(block) in _TEXT_EVENTS:
                yield from self._text_events(change, block, text)
            if change == "stop":
                is_cut = chunk.finish_reason == "length" and block is self._blocks.all[-1]
                item = self._item(block, "incomplete" if is_cut else "completed")
                yield self._event("output_item.done", output_index=block.index, item=item)

    def _text_events(self, change: str, block: ReplyBlock, text: str) -> Iterator[Event]:
        """The events between an item's `added` and its `done`."""
        kind, has_parts = self._type(block), block.kind != "arguments"
        name, whole = _TEXT_EVENTS[kind]
        position = {"item_id": ID_PREFIXES[kind] + block.id, "output_index": block.index}
        position |= {"content_index": 0} if has_parts else {}
        fields = position | ({"logprobs": []} if kind == "message" else {})
        if change == "start" and has_parts:
            yield self._event("content_part.added", **position, part=_part(block))
        if text := self._custom.feed(text, last=change == "stop") if kind == "custom_tool_call" else text:
            timed = {"timings": timings(self._last)} if self._body.timings_per_token else {}
            yield self._event(f"{name}.delta", **fields, **timed, delta=text)
        if change == "stop" and has_parts:
            yield self._event(f"{name}.done", **fields, text=block.text)
            yield self._event("content_part.done", **position, part=_part(block))
        elif change == "stop":
            item = self._item(block, "completed")
            yield self._event(f"{name}.done", **fields, name=item["name"], **{whole: item[whole]})

    def closing(self) -> Event:
        response = self._finish(self._blocks.all, self._last)
        return self._event(response["status"], response=response, timings=timings(self._last))

    def failure(self, error: ErrorReply) -> Event:
        failed = {"status": "failed", "store": False, "error": {"code": "server_error", "message": error.message}}
        return self._event("failed", response=self._started | failed)

    def _finish(self, blocks: list[ReplyBlock], last: Chunk) -> dict[str, Any]:
        """The whole response. It is stored before the client has it, so the next request can refer to it."""
        usage, is_cut = last.usage, last.finish_reason == "length"
        encode = self._running.model.vocabulary.encode
        reasoning = sum(len(encode(block.text, add_special=False)) for block in blocks if block.kind == "reasoning")
        response = self._started | {
            "status": "incomplete" if is_cut else "completed",
            "completed_at": None if is_cut else int(time.time()),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(b, "incomplete" if is_cut and b is blocks[-1] else "completed") for b in blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": min(reasoning, usage.completion_tokens)},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        if response["store"]:
            try:
                self._store.save(response, [item.listed() for item in self._body.new_items])
            except (ShoalError, OSError) as error:  # the answer is worth having without it
                log.warning("a response was not stored: %s", error)
                response["store"] = False
        return response

    def _event(self, kind: str, **fields: Any) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _type(self, block: ReplyBlock) -> str:
        if block.kind == "arguments":
            return _CALL_TYPES[self._body.toolbox[block.name].kind]
        return "message" if block.kind == "content" else "reasoning"

    def _item(self, block: ReplyBlock, status: str) -> dict[str, Any]:
        kind = self._type(block)
        item: dict[str, Any] = {"id": ID_PREFIXES[kind] + block.id, "type": kind, "status": status}
        if kind == "message":
            return item | {"role": "assistant", "content": [_part(block)]}
        if kind == "reasoning":
            return item | {"summary": [], "content": [_part(block)]}
        if kind == "tool_search_call":
            return item | {"call_id": block.id, "execution": "client", "arguments": block.call().parsed() or {}}
        tool = self._body.toolbox[block.name]
        item |= {"call_id": block.id, "name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
        if tool.is_custom:
            return item | {"input": CustomInput().feed(block.text, last=True)}
        return item | {"arguments": block.text}


def _part(block: ReplyBlock) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}
