"""The models view: what is on the disk, what would fit, and downloading, loading and deleting."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic import Field
from starlette.concurrency import iterate_in_threadpool
from starlette.responses import Response

from shoal._errors import RequestError, ShoalError, spell_settings
from shoal.api.middleware import CallDep, RegistryDep, new_router
from shoal.api.responses import JsonResponse, stream_response
from shoal.catalog.listing import format_parameters, hub_file
from shoal.catalog.suggestions import SUGGESTIONS, Suggestion
from shoal.checkpoints.remote import hub
from shoal.engine.preview import Preview, previews
from shoal.options import SERVER_FLAGS
from shoal.service.call import Event, EventStream
from shoal.service.dialects.fields import Body
from shoal.service.registry import Registry
from shoal.service.stored_models import (
    Room,
    StoredModel,
    delete_model,
    delete_unfinished,
    stored_models,
    unfinished_downloads,
)

router = new_router(prefix="/dashboard/models", include_in_schema=False)


class Named(Body):
    name: str = Field(min_length=1, max_length=1000)


def _check_downloads_allowed(registry: Registry) -> None:
    if not registry.allow_downloads:
        raise RequestError("this server doesn't download or delete models; start it with `allow_downloads`")


@router.get("")
def overview(registry: RegistryDep) -> Response:
    """Uses no network."""
    room, left = Room.of(registry), unfinished_downloads(registry) if registry.allow_downloads else {}
    return JsonResponse(
        {
            "stored": [_stored(model) for model in stored_models(registry)],
            "unfinished": [{"name": name, "size": size} for name, size in left.items()],
            "suggestions": [_suggested(each, registry, room) for each in SUGGESTIONS],
            "room": room,
        }
    )


@router.post("/look-up")
async def look_up(body: Named, registry: RegistryDep) -> Response:
    """Events: the names of a repository's models, and then each one's facts as its headers arrive."""
    _check_downloads_allowed(registry)
    paths = await asyncio.to_thread(hub.resolve_all, body.name)

    def events() -> Iterator[list[Event]]:
        room = Room.of(registry)
        yield [{"names": list(paths)}]
        results = previews(list(paths.values()), registry.names.options(body.name))
        for (name, path), result in zip(paths.items(), results, strict=True):
            facts = _refusal(result, name) if isinstance(result, ShoalError) else _facts(result, room)
            yield [{"name": name, "file": hub_file(path), **facts}]

    return stream_response(
        EventStream(iterate_in_threadpool(events()), ends_with_done=True), "/dashboard/models/look-up"
    )


@router.post("/download")
def download(body: Named, registry: RegistryDep) -> None:
    _check_downloads_allowed(registry)
    registry.pull(body.name)


@router.post("/cancel")
def cancel(body: Named, registry: RegistryDep) -> None:
    registry.pulls.cancel(body.name)


@router.post("/dismiss")
def dismiss(body: Named, registry: RegistryDep) -> None:
    registry.pulls.dismiss(body.name)


@router.post("/load")
async def load(body: Named, registry: RegistryDep, call: CallDep) -> None:
    registry.set_unloading(body.name, False)
    if body.name not in (runner.name for runner in registry.runners()):  # whose queue may be full
        await call.load(body.name)


@router.post("/unload")
def unload(body: Named, registry: RegistryDep) -> None:
    registry.set_unloading(body.name, True)


@router.post("/delete")
def delete(body: Named, registry: RegistryDep) -> None:
    _check_downloads_allowed(registry)
    delete_model(registry, body.name)


@router.post("/delete-unfinished")
def delete_partial_download(body: Named, registry: RegistryDep) -> None:
    _check_downloads_allowed(registry)
    delete_unfinished(registry, body.name)


def _stored(model: StoredModel) -> dict[str, Any]:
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
    return asdict(suggestion) | {"file": path and hub_file(path), "memory": memory, "fits": room.holds(memory)}


def _refusal(error: ShoalError, name: str) -> dict[str, Any]:
    return {"refusal": spell_settings(hub.with_short_paths(str(error), name), SERVER_FLAGS)}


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
