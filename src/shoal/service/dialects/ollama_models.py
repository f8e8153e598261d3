"""Ollama's /api/pull and /api/delete, for models of the Hugging Face hub."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from typing import Any

from pydantic import AliasChoices, Field

from shoal._errors import ModelNotFoundError
from shoal.checkpoints.locate import full_name
from shoal.checkpoints.remote import hub
from shoal.service.call import Call, Event, EventStream
from shoal.service.dialects.fields import Body
from shoal.service.registry import Registry
from shoal.service.stored_models import check_downloads_allowed, delete_model

_PROGRESS_SECONDS = 0.25


class StoredName(Body):
    model: str = Field(min_length=1, max_length=1000, validation_alias=AliasChoices("model", "name"))

    def id(self) -> str:
        name = full_name(self.model.strip().removesuffix(":latest"))
        if not hub.MODEL_ID.fullmatch(name):
            raise ModelNotFoundError(
                f"{name!r:.200} is not a Hugging Face model, and Shoal doesn't use Ollama's registry or change its "
                "store; give a name such as unsloth/Qwen3.5-4B-GGUF:Q4_K_M"
            )
        return name


class PullRequest(StoredName):
    stream: bool = True


async def pull(body: PullRequest, call: Call, registry: Registry) -> Any:
    """The download goes on if the client leaves, and the dashboard can cancel it."""
    check_downloads_allowed(call.caller, registry)
    name = await call.body.run(body.id)
    files, digest = await call.body.run(lambda: registry.pull(name)), hashlib.sha256(name.encode()).hexdigest()

    async def events() -> AsyncIterator[list[Event]]:
        yield [{"status": "pulling manifest"}]
        layer, total = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}"}, 0
        while not files.done():
            await asyncio.sleep(_PROGRESS_SECONDS)
            for each in await asyncio.to_thread(registry.pulls.statuses):
                if hub.repository_key(each.name) == hub.repository_key(name) and each.phase == "downloading":
                    yield [{**layer, "total": (total := each.total), "completed": each.done}]
                    break
        files.result()
        yield [*([{**layer, "total": total, "completed": total}] if total else []), {"status": "success"}]

    if body.stream:
        return EventStream(events(), "lines")
    return [each async for each in events()][-1][-1]


def delete(body: StoredName, call: Call, registry: Registry) -> dict[str, str]:
    check_downloads_allowed(call.caller, registry)
    delete_model(registry, body.id())
    return {"status": "success"}
