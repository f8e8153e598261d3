"""The models view: what is on the disk, what would fit, and downloading, loading and deleting."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from pydantic import Field
from starlette.concurrency import iterate_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from shoal._errors import ShoalError
from shoal.api.middleware import CallDep, RegistryDep, new_router
from shoal.api.responses import JsonResponse, stream_response
from shoal.catalog.listing import format_parameters, hub_file
from shoal.catalog.suggestions import SUGGESTIONS, Suggestion
from shoal.checkpoints.remote import hub
from shoal.engine.preview import Preview, previews
from shoal.service.call import Event, EventStream
from shoal.service.dialects.fields import Body
from shoal.service.registry import Registry
from shoal.service.stored_models import (
    Room,
    StoredModel,
    check_downloads_allowed,
    damaged_downloads,
    delete_model,
    delete_unfinished,
    stored_models,
    unfinished_downloads,
)

router = new_router(prefix="/dashboard/models", include_in_schema=False)


class Named(Body):
    name: str = Field(min_length=1, max_length=1000)


@router.get("")
def overview(call: CallDep, registry: RegistryDep) -> Response:
    """Uses no network."""
    room, is_admin = Room.of(registry), call.caller.is_admin
    left = unfinished_downloads(registry) if registry.allow_downloads and is_admin else {}
    damaged = damaged_downloads(registry) if registry.allow_downloads or not registry.served else []
    # A model whose tokenizer is damaged has a card too. It is listed as whole only while it is loaded.
    unusable = {model.name for model in damaged} - {runner.name for runner in registry.runners()}
    stored = [model for model in stored_models(registry) if model.name not in unusable]
    return JsonResponse(
        {
            "stored": [_stored(model) | {"can_delete": model.can_delete and is_admin} for model in stored],
            "damaged": damaged,
            "unfinished": [{"name": name, "size": size} for name, size in left.items()],
            "suggestions": [_suggested(each, registry, room) for each in SUGGESTIONS],
            "room": room,
        }
    )


@router.post("/look-up")
async def look_up(http: Request, body: Named, call: CallDep, registry: RegistryDep) -> Response:
    """Events: the names of a repository's models, and then each one's facts as its headers arrive."""
    check_downloads_allowed(call.caller, registry)
    paths = await asyncio.to_thread(hub.resolve_all, hub.id_in(body.name))

    def events() -> Iterator[list[Event]]:
        room = Room.of(registry)
        yield [{"names": list(paths)}]
        results = previews(list(paths.values()), registry.names.options(body.name))
        for (name, path), result in zip(paths.items(), results, strict=True):
            facts = _refusal(result, name, registry) if isinstance(result, ShoalError) else _facts(result, room)
            yield [{"name": name, "file": hub_file(path), **facts}]

    return stream_response(EventStream(iterate_in_threadpool(events()), ends_with_done=True), http)


@router.post("/download")
def download(body: Named, call: CallDep, registry: RegistryDep) -> None:
    check_downloads_allowed(call.caller, registry)
    registry.pull(hub.id_in(body.name))


@router.post("/cancel")
def cancel(body: Named, call: CallDep, registry: RegistryDep) -> None:
    call.caller.check_admin("cancel a download")
    registry.pulls.cancel(body.name)


@router.post("/dismiss")
def dismiss(body: Named, call: CallDep, registry: RegistryDep) -> None:
    call.caller.check_admin("dismiss a download")
    registry.pulls.dismiss(body.name)


@router.post("/load")
async def load(body: Named, registry: RegistryDep, call: CallDep) -> None:
    if call.caller.is_admin:
        registry.set_unloading(body.name, False)
    if body.name not in (runner.name for runner in registry.runners()):  # whose queue may be full
        await call.load(body.name)


@router.post("/unload")
def unload(body: Named, call: CallDep, registry: RegistryDep) -> None:
    call.caller.check_admin("unload a model")
    registry.set_unloading(body.name, True)


@router.post("/delete")
def delete(body: Named, call: CallDep, registry: RegistryDep) -> None:
    check_downloads_allowed(call.caller, registry)
    delete_model(registry, body.name)


@router.post("/delete-unfinished")
def delete_partial_download(body: Named, call: CallDep, registry: RegistryDep) -> None:
    check_downloads_allowed(call.caller, registry)
    delete_unfinished(registry, body.name)


def _stored(model: StoredModel) -> dict[str, Any]:
    card = model.card
    return {
        "name": model.name,
        "source": model.source,
        "file": model.file,
        "size": model.size,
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


def _refusal(error: ShoalError, name: str, registry: Registry) -> dict[str, Any]:
    return {"refusal": registry.for_client(hub.with_short_paths(str(error), name))}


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
