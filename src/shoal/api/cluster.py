"""/cluster and /cluster/events"""

import asyncio
from collections.abc import AsyncGenerator

from starlette.responses import Response

from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse, data_event, event_stream
from shoal.cluster.status import ClusterStatus
from shoal.engine.hosting import topology

router = new_router()


@router.get("/cluster", response_model=ClusterStatus)
async def cluster(service: ServiceDep) -> Response:
    """The live nodes with the head first, the links between them, and why each model is split as it is."""
    return JsonResponse(await asyncio.to_thread(topology.status, service.registry))


@router.get("/cluster/events", response_class=Response)
async def events(service: ServiceDep) -> Response:
    """The body of /cluster as a server-sent event, twice a second."""

    async def pieces() -> AsyncGenerator[bytes]:
        async for _ in service.ticks(0.5):
            yield data_event(await asyncio.to_thread(topology.status, service.registry))

    return event_stream(pieces(), lambda error: data_event(service.error_body(error)))
