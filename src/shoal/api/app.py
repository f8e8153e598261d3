"""Puts the dialects together as one application."""

import threading
from collections.abc import Callable
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from shoal._errors import ShoalError
from shoal.api import cluster, monitoring
from shoal.api.access import Access
from shoal.api.bodies import BodyBudget
from shoal.api.dashboard import batches as dashboard_batches
from shoal.api.dashboard import files as dashboard_files
from shoal.api.dashboard import models as dashboard_models
from shoal.api.dashboard import sheets as dashboard_sheets
from shoal.api.dashboard import state as dashboard_state
from shoal.api.dialects import embeddings, rerank
from shoal.api.dialects.anthropic import messages
from shoal.api.dialects.llamacpp import completion, properties, tokens
from shoal.api.dialects.ollama import generate as ollama_generate
from shoal.api.dialects.ollama import models as ollama_models
from shoal.api.dialects.openai import batches, chat, completions, decisions, models
from shoal.api.dialects.openai.responses import routes as responses
from shoal.api.errors import as_api_error
from shoal.api.key_usage import KeyUsage
from shoal.api.middleware import RequestMiddleware
from shoal.engine.hosting.registry import Registry


def create_app(
    registry: Registry, access: Access, started: threading.Event, is_draining: Callable[[], bool]
) -> FastAPI:
    """`started` is set once the models that the operator named have loaded."""
    app = FastAPI(
        title="Shoal",
        version=version("shoal"),
        # The documentation pages load their scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.access, app.state.key_usage = access, KeyUsage()
    app.state.bodies = BodyBudget()
    app.state.registry, app.state.started, app.state.is_draining = registry, started, is_draining
    for module in (
        chat,
        completions,
        responses,
        decisions,
        models,
        completion,
        tokens,
        properties,
        messages,
        ollama_generate,
        ollama_models,
        monitoring,
        cluster,
        embeddings,
        rerank,
        batches,
        dashboard_batches,
        dashboard_files,
        dashboard_sheets,
        dashboard_models,
        dashboard_state,
    ):
        app.include_router(module.router)
    for kind in (ShoalError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    app.add_middleware(RequestMiddleware, access=access, usage=app.state.key_usage)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return as_api_error(error).response(request.scope["path"])
