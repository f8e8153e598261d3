"""/health and /metrics"""

from collections.abc import Callable, Iterator
from itertools import accumulate

from fastapi import Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response

from shoal.api.errors import ApiError
from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse
from shoal.engine.hosting.runner import Runner

router = new_router()

_GAUGES: dict[str, tuple[str, Callable[[Runner], float]]] = {
    "requests_waiting": ("Sequences in the queue", lambda runner: runner.stats.waiting),
    "requests_running": ("Sequences in the running batch", lambda runner: runner.stats.running),
    "kv_used_tokens": (
        "KV cache held by running sequences",
        lambda runner: runner.stats.pages_held * runner.model.page_size,
    ),
    "kv_capacity_tokens": ("Size of the KV cache", lambda runner: runner.model.kv_tokens),
}
# name: (field of `Stats`, description)
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or not"),
    "prefix_hit_tokens": ("cached_tokens", "Prompt tokens found in the cache"),
    "disk_hit_tokens": ("disk_hit_tokens", "Of those, the tokens loaded from the disk cache"),
    "disk_saved_bytes": ("disk_saved_bytes", "Bytes given to the disk cache to write"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "draft_tokens": ("drafted_tokens", "Draft tokens proposed"),
    "accepted_draft_tokens": ("accepted_drafts", "Draft tokens accepted"),
    "preemptions": ("preemptions", "Sequences preempted"),
    "failed_steps": ("failed_steps", "Steps that raised an error"),
}
_HISTOGRAMS = {
    "batch_size": ("batch_size", "Sequences in a step"),
    "time_to_first_token_seconds": ("first_token_seconds", "From submission to a sequence's first token"),
    "token_gap_seconds": ("gap_seconds", "Time between a sequence's chunks"),
}


@router.get("/health")
@router.get("/v1/health", include_in_schema=False)
async def health(http: Request) -> Response:
    if not http.app.state.started.is_set():
        raise ApiError(503, "Loading model")
    if http.app.state.registry.recovering:
        raise ApiError(503, "A model has crashed, and is loading again")
    for runner in http.app.state.registry.runners():
        if runner.outage:  # this route needs no API key, so it doesn't disclose the reason
            raise ApiError(503, "A model is waiting for a node to come back")
    return JsonResponse({"status": "ok"})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(http: Request, service: ServiceDep) -> Response:
    text = generate_latest(_Metrics(service.registry.runners())) + generate_latest(http.app.state.key_usage.metrics)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


class _Metrics(Collector):
    def __init__(self, runners: list[Runner]) -> None:
        self._runners = runners

    def collect(self) -> Iterator[Metric]:
        for name, (description, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"shoal_{name}", description, labels=["model"])
            for runner in self._runners:
                gauge.add_metric([runner.name], read(runner))
            yield gauge
        for name, (field, description) in _COUNTERS.items():
            counter = CounterMetricFamily(f"shoal_{name}", description, labels=["model"])
            for runner in self._runners:
                counter.add_metric([runner.name], getattr(runner.stats, field))
            yield counter
        for name, (field, description) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"shoal_{name}", description, labels=["model"])
            for runner in self._runners:
                histogram = getattr(runner.stats, field)
                buckets = zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True)
                family.add_metric([runner.name], list(buckets), histogram.total)
            yield family
