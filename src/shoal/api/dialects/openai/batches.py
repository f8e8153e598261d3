"""/v1/files and /v1/batches"""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PureWindowsPath
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Depends, Query, Request
from pydantic import Field
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import FileResponse, Response

from shoal._errors import RequestError
from shoal.api.dialects.fields import Body
from shoal.api.middleware import limited_body
from shoal.api.service import new_router
from shoal.jobs.batches import Batches
from shoal.jobs.formats.text_files import replace_invalid
from shoal.jobs.storage.batch_store import ApiObject

router = new_router()

MAX_FILE_BYTES = 200 << 20

_FORM = {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}}
_UPLOAD = {"multipart/form-data": {"schema": {"type": "object", "properties": _FORM, "required": list(_FORM)}}}


async def _batches(http: Request) -> Batches:
    batches: Batches = http.app.state.batches
    return batches


BatchesDep = Annotated[Batches, Depends(_batches)]


class NewBatch(Body):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"output_expires_after": ()}

    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/decisions", "/v1/embeddings", "/v1/responses"]
    completion_window: Literal["24h"] = "24h"  # a batch that takes longer goes on
    metadata: dict[str, Annotated[str, Field(max_length=512)]] | None = Field(default=None, max_length=16)


@router.post("/v1/files", openapi_extra={"requestBody": {"required": True, "content": _UPLOAD}})
async def upload(http: Request, batches: BatchesDep) -> ApiObject:
    hint = "send multipart/form-data with a file, and batch as its purpose"
    try:
        pieces = limited_body(http, MAX_FILE_BYTES + (64 << 10))
        form = await MultiPartParser(http.headers, pieces, max_files=1, max_fields=8).parse()
    except (MultiPartException, ValueError, LookupError):
        raise RequestError(f"the body is not a form with one file; {hint}", "file") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile) or form.get("purpose") != "batch":
            raise RequestError(f"this server keeps files only for batches; {hint}", "purpose")
        if any(name.startswith("expires_after") for name in form):
            raise RequestError("files stay until they are deleted; leave out expires_after", "expires_after")
        name = PureWindowsPath(replace_invalid(file.filename or "")).name[:255] or "input.jsonl"  # either kind of slash
        content = iter(partial(file.file.read, 1 << 20), b"")
        return await asyncio.to_thread(batches.store.add_file, name, "batch", content)
    finally:
        await form.close()


@router.get("/v1/files")
def list_files(
    batches: BatchesDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> ApiObject:
    return _page(batches.store.list_page("file", after, limit + 1, oldest_first=order == "asc", purpose=purpose), limit)


@router.get("/v1/files/{id}")
def get_file(id: str, batches: BatchesDep) -> ApiObject:
    return batches.store.get("file", id)


@router.get("/v1/files/{id}/content", response_class=Response)
def file_content(id: str, batches: BatchesDep) -> Response:
    file, headers = batches.store.get("file", id), {"X-Content-Type-Options": "nosniff"}
    return FileResponse(
        batches.store.content_path(file), 200, headers, "application/octet-stream", filename=file["filename"]
    )


@router.delete("/v1/files/{id}")
def delete_file(id: str, batches: BatchesDep) -> ApiObject:
    batches.delete_file(id)
    return {"id": id, "object": "file", "deleted": True}


@router.post("/v1/batches")
def create_batch(body: NewBatch, batches: BatchesDep, http: Request) -> ApiObject:
    key_name = http.scope["shoal.context"].key_name
    batch = batches.create(body.input_file_id, body.endpoint, body.completion_window, body.metadata, key_name)
    return batches.described(batch)


@router.get("/v1/batches")
def list_batches(
    batches: BatchesDep, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> ApiObject:
    return _page([batches.described(each) for each in batches.store.list_page("batch", after, limit + 1)], limit)


@router.get("/v1/batches/{id}")
def get_batch(id: str, batches: BatchesDep) -> ApiObject:
    return batches.described(batches.store.get("batch", id))


@router.post("/v1/batches/{id}/cancel")
def cancel_batch(id: str, batches: BatchesDep) -> ApiObject:
    return batches.described(batches.cancel(id))


def _page(found: list[ApiObject], limit: int) -> ApiObject:
    ids = [each["id"] for each in found[:limit]] or [None]
    return {
        "object": "list",
        "data": found[:limit],
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": len(found) > limit,
    }
