"""/health, /metrics, /cluster and /cluster/events"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import asdict
from itertools import accumulate

from fastapi import Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response

from shoal._errors import UnavailableError
from shoal.api.middleware import CallDep, RegistryDep, new_router, watch_for_disconnect
from shoal.api.responses import JsonResponse, stream_response
from shoal.cluster.status import ClusterStatus
from shoal.engine.runner import Runner
from shoal.service.call import Event, EventStream
from shoal.service.callers import TokenCounts
from shoal.service.topology import cluster_status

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
_KEY_COUNTERS = {  # by field of `TokenCounts`
    "requests": "Requests that ran on a model",
    "prompt_tokens": "Prompt tokens, cached or not",
    "cached_tokens": "Prompt tokens found in the cache",
    "generated_tokens": "Tokens generated",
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
        raise UnavailableError("Loading model")
    if http.app.state.registry.recovering:
        raise UnavailableError("A model has crashed, and is loading again")
    for runner in http.app.state.registry.runners():
        if runner.outage:  # this route needs no API key, so it doesn't disclose the reason
            raise UnavailableError("A model is waiting for a node to come back")
    return JsonResponse({"status": "ok"})


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(http: Request, call: CallDep, registry: RegistryDep) -> Response:
    """The models' totals, and each key's use. A key that is not an admin gets only its own."""
    usage = {
        (name, model): counts
        for name, account in http.app.state.service.accounts.copy().items()
        if name and call.caller.may_see_use_of(name)
        for model, counts in account.usage.copy().items()
    }
    collector = _Metrics(registry.runners(), usage)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


@router.get("/cluster", response_model=ClusterStatus)
def cluster(registry: RegistryDep) -> Response:
    """The live nodes with the head first, the links between them, and why each model is split as it is."""
    return JsonResponse(cluster_status(registry))


@router.get("/cluster/events", response_class=Response)
async def cluster_events(http: Request, registry: RegistryDep) -> Response:
    """The body of /cluster as a server-sent event, twice a second."""
    disconnected = watch_for_disconnect(http)

    async def events() -> AsyncIterator[list[Event]]:
        while not disconnected.done() and not http.app.state.is_draining():
            yield [asdict(await asyncio.to_thread(cluster_status, registry))]
            await asyncio.wait([disconnected], timeout=0.5)

    return stream_response(EventStream(events()), http)


class _Metrics(Collector):
    def __init__(self, runners: list[Runner], usage: Mapping[tuple[str, str], TokenCounts]) -> None:
        self._runners, self._usage = runners, usage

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
        for name, description in _KEY_COUNTERS.items():
            counter = CounterMetricFamily(f"shoal_key_{name}", description, labels=["key", "model"])
            for labels, counts in self._usage.items():
                counter.add_metric(labels, getattr(counts, name))
            yield counter
