"""The dashboard's page and files, and the state that each of its views asks for once a second."""

import heapq
import time
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import Field
from starlette.responses import Response

from shoal._errors import NotFoundError
from shoal.api.middleware import CallDep, RegistryDep, new_router
from shoal.api.responses import JsonResponse
from shoal.engine.runner import Runner
from shoal.service.callers import Caller
from shoal.service.dialects.fields import Body
from shoal.service.registry import Registry
from shoal.service.topology import cluster_status
from shoal.text.documents import Document, decoded, read_document

router = new_router(include_in_schema=False)
_FOLDER = Path(__file__).parents[2] / "web"
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_MAX_REQUESTS = 64


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    paths = [path for path in _FOLDER.rglob("*") if path.suffix in _TYPES]
    return {path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _TYPES[path.suffix]) for path in paths}


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return file("index.html")


@router.get("/web/{name:path}")
def file(name: str) -> Response:
    if name not in _files():
        raise NotFoundError("the dashboard has no such file; load / again")
    content, kind = _files()[name]
    return Response(content, headers=_HEADERS, media_type=kind)


@router.get("/dashboard/state")
def state(call: CallDep, registry: RegistryDep) -> Response:
    cluster, is_admin = cluster_status(registry), call.caller.is_admin
    values = {
        "nodes": cluster.nodes,
        "links": cluster.links,
        "placements": cluster.placements,
        "loading": registry.loading(),
        "unloading": [
            {"name": name, "requests": requests, "rows": rows}
            for name, (requests, rows) in registry.unloading().items()
        ],
        "downloads": [
            replace(
                each, error=each.error and registry.without_paths(each.error), can_cancel=each.can_cancel and is_admin
            )
            for each in registry.pulls.statuses()
            if is_admin or each.phase in ("checking", "downloading")
        ],
        "allows_downloads": registry.allow_downloads and is_admin,
        "is_admin": is_admin,
        "models": [_model(runner, registry, call.caller) for runner in registry.runners()],
        "now": time.perf_counter(),
    }
    return JsonResponse(values)


class AttachedPdf(Body):
    name: str = Field(max_length=1000)
    data: str  # base64
    with_pictures: bool


@router.post("/dashboard/document")
async def document(body: AttachedPdf, call: CallDep) -> Response:
    """The page keeps a PDF's text and pictures, as it does those of other files."""

    def read() -> Document:
        return read_document(decoded(body.data, body.name), body.name, with_pictures=body.with_pictures)

    return JsonResponse(await call.body.run(read))


def _model(runner: Runner, registry: Registry, caller: Caller) -> dict[str, Any]:
    stats, model = runner.stats, runner.model
    active, recent = (
        [trace for trace in list(each) if caller.may_see_use_of(trace.key_name)]
        for each in (stats.active, stats.recent)
    )
    # Running requests first, then those that have waited longest, then the most recently finished.
    active = heapq.nsmallest(_MAX_REQUESTS, active, key=lambda trace: (not trace.began, trace.number))
    traces = dict.fromkeys([*active, *recent[::-1]][:_MAX_REQUESTS])
    return {
        "name": runner.name,
        "format": model.card.format,
        "accepts_images": model.card.spec.pictures is not None,
        "embeds": not model.card.spec.generates,
        "loaded_at": stats.since,
        "age": time.time() - stats.since,
        "outage": runner.outage and registry.for_client(runner.outage),
        "running": stats.running,
        "waiting": stats.waiting,
        "parallel": model.parallel,
        "kv_used": stats.pages_held * model.page_size,
        "kv_tokens": model.kv_tokens,
        "prompt_tokens": stats.prompt_tokens,
        "cached_tokens": stats.cached_tokens,
        "prefilled_tokens": stats.prefilled_tokens,
        "generated_tokens": stats.generated_tokens,
        "drafted_tokens": stats.drafted_tokens,
        "accepted_drafts": stats.accepted_drafts,
        "first_tokens": sum(stats.first_token_seconds.counts),
        "first_token_seconds": stats.first_token_seconds.total,
        "requests": [asdict(trace) for trace in sorted(traces, key=lambda trace: trace.number)],
    }
