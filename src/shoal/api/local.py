"""The routes that `shoal run`, `stop` and `launch` call on their own user's server."""

import hmac
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import Depends, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field
from starlette.datastructures import Headers

from shoal._errors import ModelNotFoundError, RequestError, ShoalError
from shoal._local_server import PROOF_PATH, proof
from shoal.api.middleware import CallDep, RegistryDep, new_router, watch_for_disconnect
from shoal.api.responses import JsonResponse, stream_response
from shoal.checkpoints.locate import find_downloaded
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import as_one_request, prompt_request
from shoal.engine.request import GenerateRequest, check_purpose
from shoal.engine.results import Chunk
from shoal.options import ChatOptions, mentions
from shoal.options.sampling import Sampling
from shoal.service.call import Call, Event, EventStream
from shoal.service.dialects.fields import Body, SchedulingFields
from shoal.service.registry import Registry

router = new_router(include_in_schema=False)


def _check_secret(http: Request) -> None:
    """These routes take paths, so they are closed to others even on a server with no keys."""
    offered = Headers(scope=http.scope).get("authorization", "").encode("latin-1")
    if not hmac.compare_digest(offered, f"Bearer {http.app.state.access.secret}".encode()):
        raise ShoalError(
            "only the commands of the server's own user may call this; see /openapi.json", code="forbidden"
        )


_OWN_USER = [Depends(_check_secret)]


@router.get(PROOF_PATH)
async def prove(http: Request, challenge: str) -> Response:
    return PlainTextResponse(proof(http.app.state.access.secret, challenge, http.scope["client"]))


class WantedModel(Body):
    name: str | None = None  # None is the server's first that writes text
    path: str | None = None  # if the name is that of a file or a folder
    options: dict[str, Any] = Field(default={})  # the loading flags that were given

    def hosted_name(self, call: Call, registry: Registry) -> str:
        """Unlike a request's name, this one never stands for some other model."""
        names, caller = registry.names, replace(call.caller, may_download=False)
        if self.name is None:
            writers = (each.name for each in registry.runners() if each.model.card.spec.generates)
            return registry.resolve(None if registry.served else next(writers, None), caller)
        if not self.path and self.name in (*names.served, *names.aliases, *names.adapters):
            return registry.resolve(self.name, caller)
        if path := Path(self.path) if self.path else find_downloaded(self.name):
            loaded = [each.name for each in registry.runners()]
            for name in (*registry.served, *loaded, *(() if self.path else [registry.resolve(self.name, caller)])):
                with suppress(ShoalError):
                    if names.downloaded_path(name).resolve() == path.resolve():
                        return name
        raise ModelNotFoundError(f"it doesn't have {self.name}")


@router.post("/local/load", dependencies=_OWN_USER)
async def load(http: Request, body: WantedModel, call: CallDep, registry: RegistryDep) -> Response:
    """Load a model, if the server would run it with these flags."""
    name = await call.body.run(lambda: body.hosted_name(call, registry))
    options = registry.options_of(name)
    own = dict(options) | {"quant": options.quant or "q8_0"}
    if others := [key for key, value in body.options.items() if own.get(key) != value]:
        raise RequestError(f"it runs that model with another {mentions(others)}")
    model = (await call.load(name)).runner.model
    check_purpose(model, "generate")
    facts = {"name": name, "context": model.ctx_size, "has_template": bool(model.vocabulary.config.templates)}
    return JsonResponse(facts | {"needs_key": http.app.state.access.keys.is_required})


@router.post("/local/unload", dependencies=_OWN_USER)
def unload(body: WantedModel, call: CallDep, registry: RegistryDep) -> Response:
    name = body.hosted_name(call, registry)
    if not registry.set_unloading(name, True):
        raise ModelNotFoundError(f"{name} is not loaded")
    return JsonResponse({"name": name, "is_in_use": bool(registry.unloading().keys() & {name})})


class TerminalPrompts(SchedulingFields):
    prompts: list[str | list[dict[str, Any]]]
    sampling: dict[str, Any]
    chat: dict[str, Any]

    def build(self, model: LoadedModel) -> GenerateRequest:
        base, chat = GenerateRequest([], Sampling(**self.sampling)), ChatOptions(**self.chat)
        return as_one_request(base, [prompt_request(model, each, base, chat) for each in self.prompts])


@router.post("/local/run", dependencies=_OWN_USER)
async def run(http: Request, body: TerminalPrompts, call: CallDep) -> Response:
    """The chunks of `Engine.stream`."""

    def events(chunk: Chunk) -> Iterator[Event]:
        yield {
            "index": chunk.index,
            "text": chunk.text,
            "tokens": list(chunk.tokens),
            "finish_reason": chunk.finish_reason,
        }

    watch_for_disconnect(http)
    running = await call.start(await call.load_for(body), body.build)
    return stream_response(EventStream(running.events(events)), http)
