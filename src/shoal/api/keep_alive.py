"""Keeps a streamed response from falling silent, since proxies and clients drop an idle connection."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from fastapi.sse import KEEPALIVE_COMMENT
from pydantic_core import from_json
from starlette.types import Message, Send

from shoal.api.streaming import EVENT_STREAM, HEADERS, JSON_LINES, data_event, json_line, named_event

INTERVAL_SECONDS = 3.0  # leaves a busy event loop 2 s of the 5 that the manual promises


class KeepAlive:
    """Wraps a request's ASGI `send`. From `start` on, it writes a keep-alive whenever nothing else has been written.

    The first may be due before the route has answered, as while a model loads. It then sends the status 200 itself,
    and an error that the route answers with becomes the stream's only event.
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
            error = {"code": body["error"]["type"], "message": body["error"]["message"]}
            failed = {"object": "response", "status": "failed", "output": [], "error": error}
            return named_event({"type": "response.failed", "sequence_number": 0, "response": failed, **body})
        return named_event(body) if self._path == "/v1/messages" else data_event(body)
