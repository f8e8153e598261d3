"""What every view draws from, asked for once a second."""

import asyncio
import heapq
import time
from dataclasses import asdict
from typing import Any

from starlette.responses import Response

from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse
from shoal.engine.hosting import topology
from shoal.engine.hosting.registry import Registry
from shoal.engine.hosting.runner import Runner

router = new_router()

_MAX_REQUESTS = 64


@router.get("/dashboard/state", include_in_schema=False)
async def state(service: ServiceDep) -> Response:
    return await asyncio.to_thread(lambda: JsonResponse(_state(service.registry)))


def _state(registry: Registry) -> dict[str, Any]:
    cluster = topology.status(registry)
    return {
        "nodes": cluster.nodes,
        "links": cluster.links,
        "placements": cluster.placements,
        "loading": registry.loading(),
        "unloading": [
            {"name": name, "requests": requests, "rows": rows}
            for name, (requests, rows) in registry.unloading().items()
        ],
        "downloads": registry.pulls.statuses(),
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
        "loaded_at": stats.since,
        "outage": runner.outage,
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
