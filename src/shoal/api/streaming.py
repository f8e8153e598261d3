"""Responses as bytes: JSON, server-sent events and lines of JSON."""

import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

from fastapi.sse import EventSourceResponse, format_sse_event
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from shoal._errors import ShoalError

DONE = format_sse_event(data_str="[DONE]")

HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
EVENT_STREAM = "text/event-stream; charset=utf-8"
JSON_LINES = "application/x-ndjson"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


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


def event_stream(pieces: AsyncIterable[bytes], on_error: Callable[[ShoalError], bytes]) -> Response:
    """Each piece is any number of encoded events, and goes out in one write.

    FastAPI's generator routes would write each event alone, and send a 200 before the request has been checked.
    """
    return EventSourceResponse(_ending_with_error(pieces, on_error), headers=HEADERS, media_type=EVENT_STREAM)


def json_line_stream(pieces: AsyncIterable[bytes], on_error: Callable[[ShoalError], bytes]) -> Response:
    return StreamingResponse(_ending_with_error(pieces, on_error), headers=HEADERS, media_type=JSON_LINES)


async def _ending_with_error(
    pieces: AsyncIterable[bytes], on_error: Callable[[ShoalError], bytes]
) -> AsyncIterator[bytes]:
    """The status has been sent by now, so an error becomes the last piece."""
    try:
        async for piece in pieces:
            if piece:
                yield piece
    except ShoalError as error:
        yield on_error(error)
