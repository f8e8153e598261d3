"""/v1/responses"""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import Query
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.openai.responses import store
from shoal.api.dialects.openai.responses.request import ResponsesRequest
from shoal.api.dialects.openai.responses.writer import ResponseWriter
from shoal.api.dialects.prompt_length import count_tokens
from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse, event_stream

router = new_router()


@router.post("/v1/responses")
@router.post("/responses", include_in_schema=False)
async def create_response(body: ResponsesRequest, service: ServiceDep) -> Response:
    lease = await service.load(body.model)
    generation = await service.chat(
        lease, lambda model: (body.conversation(model, service.image_hosts), body.request())
    )
    writer = ResponseWriter(body, generation)
    if not body.stream:
        return await generation.respond(lambda results: writer.unstreamed(results[0]))

    async def pieces() -> AsyncGenerator[bytes]:
        yield writer.opening()
        async for piece in generation.encoded(writer.encode):
            yield piece
        yield await asyncio.to_thread(writer.closing)

    return event_stream(pieces(), writer.failure)


@router.post("/v1/responses/input_tokens")
@router.post("/responses/input_tokens", include_in_schema=False)
async def count_input_tokens(body: ResponsesRequest, service: ServiceDep) -> Response:
    model, hosts = (await service.load(body.model)).runner.model, service.image_hosts
    count = await service.prepare(lambda: count_tokens(model, body.conversation(model, hosts), hosts))
    return JsonResponse({"object": "response.input_tokens", "input_tokens": count})


@router.get("/v1/responses/{id}")
@router.get("/responses/{id}", include_in_schema=False)
def retrieve_response(id: str, stream: bool = False) -> Response:
    if stream:
        raise RequestError("stream is not supported for a stored response; leave it out", "stream")
    return JsonResponse(store.retrieve(id))


@router.delete("/v1/responses/{id}")
@router.delete("/responses/{id}", include_in_schema=False)
def delete_response(id: str) -> dict[str, Any]:
    store.delete(id)
    return {"id": id, "object": "response", "deleted": True}


@router.get("/v1/responses/{id}/input_items")
@router.get("/responses/{id}/input_items", include_in_schema=False)
def list_input_items(
    id: str,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    # An item that was sent twice is listed once, as paging by its id would never end.
    by_id = {item["id"]: item for item in store.input_items(id)}
    ids = list(by_id if order == "asc" else reversed(by_id))
    if after is not None and after not in by_id:
        raise RequestError("after is not the id of one of this response's input items; use last_id", "after")
    rest = ids if after is None else ids[ids.index(after) + 1 :]
    page = rest[:limit]
    ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
    return JsonResponse({"object": "list", "data": [by_id[i] for i in page], "has_more": len(rest) > limit, **ends})
