"""The models view: what is on the disk, what would fit, and downloading, loading and deleting."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic import Field
from starlette.concurrency import iterate_in_threadpool
from starlette.responses import Response

from shoal._errors import RequestError, ShoalError
from shoal.api.dialects.fields import Body
from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import DONE, JsonResponse, data_event, event_stream
from shoal.checkpoints.remote import hub
from shoal.engine.hosting import shelf
from shoal.engine.hosting.preview import Preview, previews
from shoal.engine.hosting.registry import Registry
from shoal.engine.hosting.room import Room
from shoal.engine.hosting.suggestions import SUGGESTIONS, Suggestion
from shoal.engine.loaded_model import format_parameters

router = new_router()


class Named(Body):
    name: str = Field(min_length=1, max_length=1000)


def _check_guard(registry: Registry) -> None:
    if not registry.allow_downloads:
        raise RequestError("this server doesn't download or delete models; start it with --allow-downloads")


@router.get("/dashboard/models", include_in_schema=False)
def overview(service: ServiceDep) -> Response:
    """Uses no network."""
    registry = service.registry
    room, left = Room.of(registry), shelf.unfinished(registry) if registry.allow_downloads else {}
    return JsonResponse(
        {
            "stored": [_stored(model) for model in shelf.stored_models(registry)],
            "unfinished": [{"name": name, "size": size} for name, size in left.items()],
            "suggestions": [_suggested(each, registry, room) for each in SUGGESTIONS],
            "room": room,
        }
    )


@router.post("/dashboard/models/look-up", include_in_schema=False)
async def look_up(body: Named, service: ServiceDep) -> Response:
    """Events: the names of a repository's models, and then each one's facts as its headers arrive."""
    registry = service.registry
    _check_guard(registry)
    paths = await asyncio.to_thread(hub.resolve_all, body.name)

    def events() -> Iterator[bytes]:
        room = Room.of(registry)
        yield data_event({"names": list(paths)})
        results = previews(list(paths.values()), registry.names.options(body.name))
        for (name, path), result in zip(paths.items(), results, strict=True):
            facts = _refusal(result, name) if isinstance(result, ShoalError) else _facts(result, room)
            yield data_event({"name": name, "file": shelf.hub_file(path), **facts})
        yield DONE

    return event_stream(iterate_in_threadpool(events()), lambda error: data_event(service.error_body(error)))


@router.post("/dashboard/models/download", include_in_schema=False)
def download(body: Named, service: ServiceDep) -> None:
    _check_guard(service.registry)
    service.registry.pull(body.name)


@router.post("/dashboard/models/cancel", include_in_schema=False)
def cancel(body: Named, service: ServiceDep) -> None:
    service.registry.pulls.cancel(body.name)


@router.post("/dashboard/models/dismiss", include_in_schema=False)
def dismiss(body: Named, service: ServiceDep) -> None:
    service.registry.pulls.dismiss(body.name)


@router.post("/dashboard/models/load", include_in_schema=False)
async def load(body: Named, service: ServiceDep) -> None:
    service.registry.set_unloading(body.name, False)
    if body.name not in (runner.name for runner in service.registry.runners()):  # whose queue may be full
        await service.load(body.name)


@router.post("/dashboard/models/unload", include_in_schema=False)
def unload(body: Named, service: ServiceDep) -> None:
    service.registry.set_unloading(body.name, True)


@router.post("/dashboard/models/delete", include_in_schema=False)
def delete(body: Named, service: ServiceDep) -> None:
    _check_guard(service.registry)
    shelf.delete(service.registry, body.name)


@router.post("/dashboard/models/delete-unfinished", include_in_schema=False)
def delete_unfinished(body: Named, service: ServiceDep) -> None:
    _check_guard(service.registry)
    shelf.delete_unfinished(service.registry, body.name)


def _stored(model: shelf.StoredModel) -> dict[str, Any]:
    card = model.card
    return {
        "name": model.name,
        "source": model.source,
        "file": model.file,
        "size": model.size,
        "can_delete": model.can_delete,
        "family": card.spec.architecture,
        "parameters": card.parameter_size,
        "format": card.format,
        "generates": card.spec.generates,
    }


def _suggested(suggestion: Suggestion, registry: Registry, room: Room) -> dict[str, Any]:
    memory, path = suggestion.memory(registry.options.quant, as_floats=room.holds_floats), None
    with suppress(ShoalError):
        path = hub.find_cached(suggestion.name)
    return asdict(suggestion) | {"file": path and shelf.hub_file(path), "memory": memory, "fits": room.holds(memory)}


def _refusal(error: ShoalError, name: str) -> dict[str, Any]:
    return {"refusal": hub.with_short_paths(str(error), name)}


def _facts(preview: Preview, room: Room) -> dict[str, Any]:
    return {
        "family": preview.spec.architecture,
        "parameters": format_parameters(preview.parameters),
        "context": preview.spec.context,
        "abilities": preview.abilities,
        "size": preview.size,
        "memory": preview.least[1],
        "fits": room.holds_model(preview),
    }
