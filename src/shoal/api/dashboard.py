"""The dashboard's files, and the state that it draws. Only the dashboard itself may rely on these routes."""

import asyncio
import heapq
import time
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from fastapi import Request
from starlette.responses import Response

from shoal._errors import NotFoundError
from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse
from shoal.checkpoints.remote.downloads import active_downloads
from shoal.engine.hosting import topology
from shoal.engine.hosting.registry import Registry
from shoal.engine.hosting.runner import Runner
from shoal.jobs.batches import Batches

router = new_router()

_FOLDER = Path(__file__).parents[1] / "web"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_MAX_REQUESTS, _MAX_BATCHES = 64, 50


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    paths = [path for path in _FOLDER.rglob("*") if path.suffix in _TYPES]
    return {path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _TYPES[path.suffix]) for path in paths}


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
def page() -> Response:
    return file("index.html")


@router.get("/web/{name:path}", include_in_schema=False)
def file(name: str) -> Response:
    if name not in _files():
        raise NotFoundError("the dashboard has no such file; load / again")
    content, kind = _files()[name]
    return Response(content, headers=_HEADERS, media_type=kind)


@router.get("/dashboard/state", include_in_schema=False)
async def state(http: Request, service: ServiceDep) -> Response:
    return await asyncio.to_thread(lambda: JsonResponse(_state(service.registry, http.app.state.batches)))


def _state(registry: Registry, batches: Batches) -> dict[str, Any]:
    return {
        "nodes": topology.nodes(registry),
        "batches": batches.store.list_page("batch", None, _MAX_BATCHES),
        "loading": registry.loading(),
        "downloads": [{"name": name, "done": done, "total": total} for name, done, total in active_downloads()],
        "allows_downloads": registry.allow_downloads,
        "models": [_model(runner) for runner in registry.runners()],
        "now": time.perf_counter(),
    }


def _model(runner: Runner) -> dict[str, Any]:
    stats, model = runner.stats, runner.model
    # Running requests first, then those that have waited longest, then the most recently finished.
    active = heapq.nsmallest(_MAX_REQUESTS, list(stats.active), key=lambda trace: (not trace.began, trace.number))
    traces = dict.fromkeys([*active, *list(stats.recent)[::-1]][:_MAX_REQUESTS])
    return {
        "name": runner.name,
        "format": model.card.format,
        "accepts_images": model.card.spec.pictures is not None,
        "embeds": not model.card.spec.generates,
        "outage": runner.outage,
        "running": stats.running,
        "waiting": stats.waiting,
        "parallel": model.parallel,
        "kv_used": stats.pages_held * model.page_size,
        "kv_tokens": model.kv_tokens,
        "prompt_tokens": stats.prompt_tokens,
        "generated_tokens": stats.generated_tokens,
        "requests": [asdict(trace) for trace in sorted(traces, key=lambda trace: trace.number)],
    }
