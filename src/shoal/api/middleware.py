"""What every request passes through: access checks, reading its body, clean-up and one log line."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shoal._errors import ShoalError
from shoal.api.access import Access
from shoal.api.request_log import REQUEST_ID, LogEntry
from shoal.api.responses import JsonResponse, KeepAlive, error_response
from shoal.jobs.server.supervisor import CallerJobs
from shoal.service import bodies
from shoal.service.bodies import check_size
from shoal.service.call import Call, Service
from shoal.service.errors import error_reply, logged_cause
from shoal.service.registry import Registry

log = logging.getLogger(__name__)


class RequestMiddleware:
    """Checks access, opens and closes the request's `Call`, answers uncaught errors, and logs the request."""

    def __init__(self, app: ASGIApp, access: Access, service: Service) -> None:
        self._app, self._access, self._service = app, access, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path, headers, call = scope["path"], Headers(scope=scope), None
        entry = LogEntry(scope["method"], path, headers.get(REQUEST_ID))

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], (REQUEST_ID.encode(), entry.id.encode())]}
            await send(message)

        keep_alive = scope["shoal.keep_alive"] = KeepAlive(path, send_with_id)

        async def record_status(message: Message) -> None:
            entry.status = message.get("status", entry.status)
            await keep_alive.send(message)

        try:
            caller = self._access.check(scope["method"], path, headers)
            if headers.get("shoal-download") == "never":
                caller = replace(caller, may_download=False)
            call = scope["shoal.call"] = Call(self._service, caller)
            with closing(call), ExitStack() as scope["shoal.cleanup"]:
                scope["shoal.cleanup"].callback(keep_alive.stop)
                await self._app(scope, receive, record_status)
        except Exception as error:
            if not isinstance(error, ShoalError):
                log.exception("the request %s failed", entry.id)
            reply, entry.refusal = call.fail(error) if call else error_reply(error), logged_cause(error)
            if not entry.status:
                await error_response(reply, path)(scope, receive, record_status)
        finally:
            entry.write(call)


async def limited_body(request: Request, limit: int) -> AsyncGenerator[bytes]:
    """The body as it arrives. Raises once it is known to exceed `limit` bytes."""
    declared, size = request.headers.get("content-length", ""), 0
    check_size(int(declared) if declared.isdecimal() else 0, limit)
    while True:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            raise ShoalError("the client disconnected", code="cancelled")
        size += len(part := message.get("body", b""))
        check_size(size, limit)
        yield part
        if not message.get("more_body"):
            return


def watch_for_disconnect(request: Request) -> "asyncio.Task[None]":
    """A task that cancels the request's call, and ends, when its client disconnects. The body must have been read."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        request.scope["shoal.call"].cancel()

    task = asyncio.create_task(watch())
    request.scope["shoal.cleanup"].callback(task.cancel)
    return task


class _JsonRequest(Request):
    """Reads a body as JSON whatever its Content-Type, as `curl -d` needs. `Access` stops cross-site form posts."""

    async def read(self, body_type: type[BaseModel]) -> BaseModel:
        call: Call = self.scope["shoal.call"]
        data = bytearray()
        try:
            async for part in limited_body(self, bodies.MAX_BODY_BYTES):
                data += part
                call.body.resize(len(data))
            body = await call.body.read(data, body_type)
        finally:
            data.clear()  # an error's traceback would keep it
        # FastAPI takes the body from here, and asks for it only if there are bytes of JSON.
        self._json, self._body, self._headers = body, b"{}", Headers({"content-type": "application/json"})
        return body


class _JsonRoute(APIRoute):
    """A route whose body is read within the service's limits. If it asks for a stream, keep-alives start at once."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        body_type: Any = self.body_field.field_info.annotation if self.body_field else None

        async def read_then_handle(request: Request) -> Response:
            if body_type:
                request = _JsonRequest(request.scope, request.receive)
                body = await request.read(body_type)
                if getattr(body, "stream", False):
                    request.scope["shoal.keep_alive"].start((getattr(body, "model", None) or "")[:200])
            return await handle(request)

        return read_then_handle


def new_router(**options: Any) -> APIRouter:
    return APIRouter(route_class=_JsonRoute, default_response_class=JsonResponse, **options)


async def _call(request: Request) -> Any:
    return request.scope["shoal.call"]


async def _registry(request: Request) -> Any:
    return request.app.state.registry


async def _jobs(request: Request) -> CallerJobs:
    return CallerJobs(request.app.state.supervisor, request.scope["shoal.call"].caller)


CallDep = Annotated[Call, Depends(_call)]
RegistryDep = Annotated[Registry, Depends(_registry)]
JobsDep = Annotated[CallerJobs, Depends(_jobs)]
