"""HTTP responses: JSON, server-sent events and lines of JSON, with keep-alives through a stream's silences."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from fastapi.sse import KEEPALIVE_COMMENT, EventSourceResponse, format_sse_event
from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Send

from shoal._errors import ShoalError
from shoal.service.call import Event, EventStream
from shoal.service.errors import ErrorReply

DONE = format_sse_event(data_str="[DONE]")
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
EVENT_STREAM = "text/event-stream; charset=utf-8"
JSON_LINES = "application/x-ndjson"
INTERVAL_SECONDS = 3.0  # between keep-alives; it leaves a busy event loop 2 s of the 5 that the manual promises
_INLINE_EVENTS = 256  # more are encoded on a worker thread


# JSON in a stream is ASCII, because clients that split lines as Python does also split at U+2028 and U+0085.
def data_event(value: Any) -> bytes:
    return format_sse_event(data_str=to_json(value, ensure_ascii=True).decode())


def named_event(value: dict[str, Any]) -> bytes:
    return format_sse_event(event=value["type"], data_str=to_json(value, ensure_ascii=True).decode())


def json_line(value: Any) -> bytes:
    return to_json(value, ensure_ascii=True) + b"\n"


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)


_ENCODERS: dict[str, Callable[[Event], bytes]] = {"data": data_event, "named": named_event, "lines": json_line}


def error_response(reply: ErrorReply, path: str, headers: Mapping[str, str] | None = None) -> Response:
    retry = {"Retry-After": str(reply.retry_seconds)} if reply.status in (429, 503) else {}
    challenge = {"WWW-Authenticate": "Bearer"} if reply.status == 401 else {}
    return JsonResponse(reply.body(path), reply.status, {**retry, **challenge, **(headers or {})})


def stream_response(stream: EventStream, http: Request) -> Response:
    """Events that are ready together go out in one write.

    FastAPI's generator routes would write each event alone, and send a 200 before the request has been checked.
    """
    encode = _ENCODERS[stream.framing]

    def encode_all(events: Sequence[Event]) -> bytes:
        return b"".join(map(encode, events))

    async def pieces() -> AsyncIterator[bytes]:
        try:
            async for events in stream.events:
                if len(events) > _INLINE_EVENTS:
                    yield await asyncio.to_thread(encode_all, events)
                elif events:
                    yield encode_all(events)
            if stream.ends_with_done:
                yield DONE
        except ShoalError as error:  # the status has been sent by now, so the error becomes the last event
            reply = http.scope["shoal.call"].fail(error)
            yield encode(stream.failure(reply) if stream.failure else reply.body(http.scope["path"]))

    if stream.framing == "lines":
        return StreamingResponse(pieces(), headers=HEADERS, media_type=JSON_LINES)
    return EventSourceResponse(pieces(), headers=HEADERS, media_type=EVENT_STREAM)


class KeepAlive:
    """Wraps a request's ASGI `send`, and from `start` on fills its silences, since proxies drop an idle connection.

    The first keep-alive may be due before the route has answered, as while a model loads. This then sends the
    status 200 itself, and an error that the route answers with becomes the stream's only event.
    """

    def __init__(self, path: str, send: Send) -> None:
        self._path, self._send = path, send
        self._media_type = JSON_LINES if path.startswith("/api/") else EVENT_STREAM
        self._lock = asyncio.Lock()  # orders a keep-alive and its headers against the route's messages
        self._written_at = time.monotonic()
        self._task: asyncio.Task[None] | None = None
        self._has_headers = False
        self._wraps_body = False  # the route answered with one JSON object, after a stream's headers had gone out

    def start(self, model: str) -> None:
        self._task = asyncio.create_task(self._run(model))

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    async def send(self, message: Message) -> None:
        if not self._task:
            return await self._send(message)
        async with self._lock:
            if message["type"] == "http.response.start":
                is_stream = (b"content-type", self._media_type.encode()) in message["headers"]
                if not is_stream:
                    self.stop()
                if self._has_headers:
                    self._wraps_body = not is_stream
                    return None
                self._has_headers = True
            elif not message.get("more_body"):
                self.stop()
                if self._wraps_body:
                    message = {**message, "body": self._only_event(from_json(message["body"]))}
            await self._send(message)
            if message.get("body"):
                self._written_at = time.monotonic()

    async def _run(self, model: str) -> None:
        with suppress(OSError):  # the client has gone, as the route will find too
            while True:
                await asyncio.sleep(self._written_at + INTERVAL_SECONDS - time.monotonic())
                async with self._lock:
                    if time.monotonic() - self._written_at >= INTERVAL_SECONDS:
                        await self._write(self._ping(model))

    async def _write(self, body: bytes) -> None:
        if not self._has_headers:
            self._has_headers = True
            headers = {**HEADERS, "Content-Type": self._media_type}
            raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
        self._written_at = time.monotonic()

    def _ping(self, model: str) -> bytes:
        if self._media_type == JSON_LINES:  # Ollama's clients parse every line, so it is an empty piece of the answer
            empty = {"message": {"role": "assistant", "content": ""}} if self._path == "/api/chat" else {"response": ""}
            return json_line({"model": model, "created_at": datetime.now(UTC), **empty, "done": False})
        return named_event({"type": "ping"}) if self._path == "/v1/messages" else KEEPALIVE_COMMENT

    def _only_event(self, body: dict[str, Any]) -> bytes:
        if self._media_type == JSON_LINES:
            return json_line(body)
        if self._path.endswith("/responses"):  # Codex reads `response.error`, and OpenAI's library raises for `error`
            error = {"code": body["error"]["code"] or body["error"]["type"], "message": body["error"]["message"]}
            failed = {"object": "response", "status": "failed", "output": [], "error": error}
            return named_event({"type": "response.failed", "sequence_number": 0, "response": failed, **body})
        return named_event(body) if self._path == "/v1/messages" else data_event(body)
