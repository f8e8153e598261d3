"""/cluster and /cluster/events"""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from starlette.responses import Response

from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse, data_event, event_stream
from shoal.cluster.status import NodeStatus
from shoal.engine.hosting import topology

router = new_router()


@dataclass(frozen=True)
class Cluster:
    nodes: list[NodeStatus]


@router.get("/cluster", response_model=Cluster)
async def cluster(service: ServiceDep) -> Response:
    """The live nodes, the head first."""
    return JsonResponse(Cluster(await asyncio.to_thread(topology.nodes, service.registry)))


@router.get("/cluster/events", response_class=Response)
async def events(service: ServiceDep) -> Response:
    """The body of /cluster as a server-sent event, twice a second."""

    async def pieces() -> AsyncGenerator[bytes]:
        async for _ in service.ticks(0.5):
            yield data_event(Cluster(await asyncio.to_thread(topology.nodes, service.registry)))

    return event_stream(pieces(), lambda error: data_event(service.error_body(error)))
