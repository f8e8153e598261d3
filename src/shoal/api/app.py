"""Puts the service's endpoints, the jobs' routes and the dashboard's together as one application."""

import inspect
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from shoal._errors import RequestError, ShoalError
from shoal.api import batches, local, monitoring
from shoal.api.access import Access
from shoal.api.dashboard import jobs, models, page
from shoal.api.middleware import CallDep, RegistryDep, RequestMiddleware, new_router, watch_for_disconnect
from shoal.api.request_log import REQUEST_ID
from shoal.api.responses import JsonResponse, error_response, stream_response
from shoal.jobs.server.supervisor import Supervisor
from shoal.service.call import Call, EventStream, Service
from shoal.service.endpoints import ENDPOINTS
from shoal.service.errors import invalid_fields
from shoal.service.registry import Registry

_INJECTED: dict[Any, Any] = {Call: CallDep, Registry: RegistryDep}


def create_app(
    registry: Registry, access: Access, started: threading.Event, is_draining: Callable[[], bool]
) -> FastAPI:
    """`started` is set once the models that the server was started with have loaded."""
    app = FastAPI(
        title="Shoal",
        version=version("shoal"),
        # The documentation pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    service = Service(registry, access.image_hosts)
    app.state.registry, app.state.service = registry, service
    app.state.supervisor = Supervisor(registry, service, access.keys.caller_named)
    app.state.access = access
    app.state.started, app.state.is_draining = started, is_draining
    for router in (_endpoints, *(each.router for each in (monitoring, batches, page, jobs, models, local))):
        app.include_router(router)
    for kind in (ShoalError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(RequestMiddleware, access=access, service=service)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID, "retry-after"],
        )
    return app


def _route(handler: Callable[..., Any]) -> Callable[..., Awaitable[Response]]:
    """An endpoint's handler as a route. FastAPI reads its parameters from the signature."""
    is_async = inspect.iscoroutinefunction(handler)

    async def route(http: Request, **arguments: Any) -> Response:
        if "body" in arguments:
            watch_for_disconnect(http)
        answer = await (
            handler(**arguments) if is_async else http.scope["shoal.call"].body.run(partial(handler, **arguments))
        )
        return stream_response(answer, http) if isinstance(answer, EventStream) else JsonResponse(answer)

    own = inspect.Parameter("http", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Request)
    parameters = [
        each.replace(annotation=_INJECTED.get(each.annotation, each.annotation))
        for each in inspect.signature(handler).parameters.values()
    ]
    route.__name__, route.__doc__ = handler.__name__, handler.__doc__
    route.__signature__ = inspect.Signature([own, *parameters])  # type: ignore[attr-defined]
    return route


async def _error_response(request: Request, error: Exception) -> Response:
    path, call = request.scope["path"], request.scope["shoal.call"]
    if isinstance(error, HTTPException):
        reply = call.fail(RequestError(f"{error.detail}; /openapi.json lists the routes", code="no_such_route"))
        return error_response(replace(reply, status=error.status_code), path, error.headers)
    if isinstance(error, RequestValidationError):  # each location starts with "query" or "path"
        error = invalid_fields([{**problem, "loc": problem["loc"][1:]} for problem in error.errors()])
    return error_response(call.fail(error), path)


def _endpoint_router() -> APIRouter:
    router = new_router()
    for endpoint in ENDPOINTS:
        route = _route(endpoint.handler)
        for path in (endpoint.path, *endpoint.aliases):
            router.add_api_route(path, route, methods=[endpoint.method], include_in_schema=path == endpoint.path)
    return router


_endpoints = _endpoint_router()
