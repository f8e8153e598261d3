"""Responses as bytes: JSON, server-sent events and lines of JSON."""

import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from shoal._errors import ShoalError

DONE = b"data: [DONE]\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def data_event(value: Any) -> bytes:
    return b"data: " + _one_line(value) + b"\n\n"


def named_event(value: dict[str, Any]) -> bytes:
    return b"event: " + str(value["type"]).encode() + b"\n" + data_event(value)


def json_line(value: Any) -> bytes:
    return _one_line(value) + b"\n"


def _one_line(value: Any) -> bytes:
    # Escaped, because clients that split lines as Python does also split at U+2028 and U+0085.
    return to_json(value, ensure_ascii=True)


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return to_json(content)


class Streamed(Response):
    """Sends each piece in one write. An error in mid-stream becomes the last piece."""

    def __init__(
        self,
        pieces: AsyncGenerator[bytes],
        on_error: Callable[[ShoalError], bytes],
        media_type: str = "text/event-stream",
    ) -> None:
        super().__init__(headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, media_type=media_type)
        del self.headers["content-length"]
        self._pieces, self._on_error = pieces, on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        last = b""
        try:
            async with aclosing(self._pieces):
                async for piece in self._pieces:
                    if piece:
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
        except ShoalError as error:
            last = self._on_error(error)
        await send({"type": "http.response.body", "body": last})
