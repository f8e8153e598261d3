"""What every request passes through: access checks, the body's limits, clean-up and one log line."""

import logging
import time
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal.api.access import Access
from shoal.api.bodies import BodyShare, parse, parsed_size, validated
from shoal.api.errors import ApiError, as_api_error
from shoal.api.keep_alive import KeepAlive
from shoal.api.key_usage import KeyUsage

log = logging.getLogger("shoal.requests")

MAX_BODY_BYTES = 32 << 20
CLIENT_CLOSED_REQUEST = 499

_INLINE_PARSE_BYTES = 64 << 10
_POLLED_PATHS = ("/health", "/v1/health", "/metrics", "/cluster")


@dataclass
class RequestContext:
    """One request's resources, and what its log line says. It never holds the request's text."""

    cleanup: ExitStack = field(default_factory=ExitStack)
    is_job: bool = False  # a batch job's row, which came from this process
    key_name: str = ""
    status: int = 0
    model: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    outcome: str = ""  # "failed" or "cancelled", which a stream's status of 200 can't show


class RequestMiddleware:
    """Checks access, owns the request's `RequestContext`, turns uncaught errors into responses and logs the request."""

    def __init__(self, app: ASGIApp, access: Access, usage: KeyUsage) -> None:
        self._app, self._access, self._usage = app, access, usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started_at, path = time.perf_counter(), scope["path"]
        context = scope["shoal.context"] = RequestContext(is_job="shoal.job" in scope)
        context.key_name = scope.get("shoal.key_name", "")
        keep_alive = scope["shoal.keep_alive"] = KeepAlive(path, send)
        context.cleanup.callback(keep_alive.stop)

        async def record_status(message: Message) -> None:
            context.status = message.get("status", context.status)
            await keep_alive.send(message)

        try:
            with context.cleanup:
                if not context.is_job:
                    context.key_name = self._access.check(path, Headers(scope=scope))
                await self._app(scope, receive, record_status)
        except Exception as error:
            if not isinstance(error, ApiError):
                log.exception("a request to %a failed", path[:200])
            if not context.status:
                await as_api_error(error).response(path)(scope, receive, record_status)
        finally:
            line = (
                f"{scope['method']} {ascii(path[:200])[1:-1]} {context.status} {time.perf_counter() - started_at:.3f}s"
            )
            if context.key_name and self._access.named_keys:
                line += f" key={context.key_name}"
            if context.model:
                tokens = context.prompt_tokens, context.cached_tokens, context.completion_tokens
                self._usage.add(context.key_name, context.model, *tokens)
                line += f" model={context.model} prompt={context.prompt_tokens} cached={context.cached_tokens}"
                line += f" generated={context.completion_tokens} {context.outcome}"
            is_polled = path in _POLLED_PATHS or (
                scope["method"] == "GET" and path.startswith(("/web/", "/dashboard/"))
            )
            log.log(logging.DEBUG if is_polled or context.is_job else logging.INFO, "%s", line.rstrip())


async def limited_body(request: Request, limit: int) -> AsyncGenerator[bytes]:
    """The body as it arrives. Raises a 413 once it is known to exceed `limit` bytes."""
    declared, size = request.headers.get("content-length", ""), 0
    too_large = ApiError(413, f"the body is larger than the limit of {limit:,} bytes; split the request")
    if declared.isdecimal() and int(declared) > limit:
        raise too_large
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ApiError(CLIENT_CLOSED_REQUEST, "the client disconnected")
        size += len(part := message.get("body", b""))
        if size > limit:
            raise too_large
        yield part
        if not message.get("more_body"):
            return


class _JsonRequest(Request):
    """Reads a body as JSON whatever its Content-Type, as `curl -d` needs. `Access` stops cross-site form posts."""

    async def read(self, body_type: type[BaseModel]) -> dict[str, Any]:
        """Gives the JSON as it was sent."""
        share = self.scope["shoal.body"] = BodyShare(self.app.state.bodies)
        self.scope["shoal.context"].cleanup.callback(share.resize, 0)
        body = bytearray()
        try:
            async for part in limited_body(self, MAX_BODY_BYTES):
                body += part
                share.resize(len(body))
            del body[: len(BOM_UTF8) * body.startswith(BOM_UTF8)]
            if len(body) <= _INLINE_PARSE_BYTES:
                self._json = value = parse(body)
            else:
                share.resize(await share.run(lambda: parsed_size(body)))
                value = await share.run(lambda: parse(body))
                self._json = await share.run(lambda: validated(value, body_type))
        finally:
            body.clear()  # an error's traceback would keep it
        self._body = b"{}"  # FastAPI asks for the JSON only if there is a body
        self._headers = Headers({"content-type": "application/json"})
        return value


class JsonRoute(APIRoute):
    """A route whose body is read by `_JsonRequest`. If the body asks for a stream, keep-alives start at once."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        body_type: Any = self.body_field.field_info.annotation if self.body_field else None
        stream_field = getattr(body_type, "model_fields", {}).get("stream")

        async def read_then_handle(request: Request) -> Response:
            if body_type:
                request = _JsonRequest(request.scope, request.receive)
                body = await request.read(body_type)
                if stream_field and (stream_field.default if body.get("stream") is None else body["stream"]) is True:
                    request.scope["shoal.keep_alive"].start(str(body.get("model") or "")[:200])
            return await handle(request)

        return read_then_handle
