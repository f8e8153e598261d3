"""/health and /metrics"""

from collections.abc import Callable, Iterator
from itertools import accumulate

from fastapi import Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response

from shoal.api.errors import Failure
from shoal.api.service import Serving, new_router
from shoal.api.streaming import Json
from shoal.engine.hosting.runner import Runner

router = new_router()

_GAUGES: dict[str, tuple[str, Callable[[Runner], float]]] = {
    "requests_waiting": ("Choices in the queue", lambda runner: runner.stats.waiting),
    "requests_running": ("Choices in the batch", lambda runner: runner.stats.running),
    "kv_used_tokens": ("KV that running choices hold", lambda runner: runner.stats.pages_held * runner.model.page_size),
    "kv_capacity_tokens": ("Size of the KV pool", lambda runner: runner.model.kv_tokens),
}
# name: (field of `Stats`, description)
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached or not"),
    "prefix_hit_tokens": ("cached_tokens", "Prompt tokens found in the cache"),
    "generated_tokens": ("generated_tokens", "Tokens generated"),
    "draft_tokens": ("drafted_tokens", "Drafts tried"),
    "accepted_draft_tokens": ("accepted_drafts", "Drafts accepted"),
    "preemptions": ("preemptions", "Times that a choice gave up its place"),
    "failed_steps": ("failed_steps", "Steps that raised an error"),
}
_HISTOGRAMS = {
    "batch_size": ("batch_size", "Choices in a step"),
    "time_to_first_token_seconds": ("first_token_seconds", "From submission to a choice's first token"),
    "token_gap_seconds": ("gap_seconds", "Between a choice's chunks"),
}


@router.get("/health")
@router.get("/v1/health", include_in_schema=False)
async def health(http: Request) -> Response:
    if not http.app.state.started.is_set():
        raise Failure(503, "Loading model")
    if http.app.state.registry.recovering:
        raise Failure(503, "A model has crashed, and is loading again")
    for runner in http.app.state.registry.runners():
        if runner.outage:  # this route needs no key, so the reason stays with the routes that do
            raise Failure(503, "A model is waiting for a node to come back")
    return Json({"status": "ok"})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(service: Serving) -> Response:
    return Response(generate_latest(_Metrics(service.registry.runners())), media_type=CONTENT_TYPE_LATEST)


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
