"""/v1/files and /v1/batches"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import PureWindowsPath
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Query, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.responses import FileResponse, Response

from shoal._errors import RequestError, ShoalError
from shoal.api.middleware import JobsDep, limited_body, new_router
from shoal.jobs.server import batches
from shoal.service.dialects.fields import Body, Metadata
from shoal.text.encodings import replace_invalid

router = new_router()

MAX_FILE_BYTES = 200 << 20

_FORM = {"file": {"type": "string", "format": "binary"}, "purpose": {"enum": ["batch"]}}
_UPLOAD = {"multipart/form-data": {"schema": {"type": "object", "properties": _FORM, "required": list(_FORM)}}}


class NewBatch(Body):
    neutral_values: ClassVar[Mapping[str, Sequence[Any]]] = {"output_expires_after": ()}

    input_file_id: str
    endpoint: Literal["/v1/chat/completions", "/v1/completions", "/v1/decisions", "/v1/embeddings", "/v1/responses"]
    completion_window: Literal["24h"] = "24h"  # a batch that takes longer goes on
    metadata: Metadata | None = None


@router.post("/v1/files", openapi_extra={"requestBody": {"required": True, "content": _UPLOAD}})
async def upload(http: Request, jobs: JobsDep) -> dict[str, Any]:
    hint = "send multipart/form-data with a file, and batch as its purpose"
    try:
        pieces = limited_body(http, MAX_FILE_BYTES + (64 << 10))
        form = await MultiPartParser(http.headers, pieces, max_files=1, max_fields=8).parse()
    except ShoalError:  # which may be a ValueError too
        raise
    except (MultiPartException, ValueError, LookupError):
        raise RequestError(f"the body is not a form with one file; {hint}", "file") from None
    try:
        if not isinstance(file := form.get("file"), UploadFile) or form.get("purpose") != "batch":
            raise RequestError(f"this server keeps files only for batches; {hint}", "purpose")
        if any(name.startswith("expires_after") for name in form):
            raise RequestError("files stay until they are deleted; leave out expires_after", "expires_after")
        name = PureWindowsPath(replace_invalid(file.filename or "")).name[:255] or "input.jsonl"  # either kind of slash
        content = iter(partial(file.file.read, 1 << 20), b"")
        return await asyncio.to_thread(jobs.table.write_file, jobs.caller.key_name, name, "batch", content)
    finally:
        await form.close()


@router.get("/v1/files")
def list_files(
    jobs: JobsDep,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
    purpose: str | None = None,
) -> dict[str, Any]:
    return _page(jobs.table.list_files(after, limit + 1, oldest_first=order == "asc", purpose=purpose), limit)


@router.get("/v1/files/{id}")
def get_file(id: str, jobs: JobsDep) -> dict[str, Any]:
    return jobs.table.get_file(id)


@router.get("/v1/files/{id}/content", response_class=Response)
def file_content(id: str, jobs: JobsDep) -> Response:
    file, headers = jobs.table.get_file(id), {"X-Content-Type-Options": "nosniff"}
    return FileResponse(
        jobs.table.content_path(id), 200, headers, "application/octet-stream", filename=file["filename"]
    )


@router.delete("/v1/files/{id}")
def delete_file(id: str, jobs: JobsDep) -> dict[str, Any]:
    jobs.table.delete_file(id)
    jobs.supervisor.wake()
    return {"id": id, "object": "file", "deleted": True}


@router.post("/v1/batches")
def create_batch(body: NewBatch, jobs: JobsDep) -> dict[str, Any]:
    batch = batches.create_batch(jobs, body.input_file_id, body.endpoint, body.completion_window, body.metadata)
    return batches.batch_object(jobs, batch)


@router.get("/v1/batches")
def list_batches(
    jobs: JobsDep, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> dict[str, Any]:
    before = math.inf if after is None else jobs.table.get("batch", after).created
    return _page([batches.batch_object(jobs, each) for each in jobs.table.newest("batch", limit + 1, before)], limit)


@router.get("/v1/batches/{id}")
def get_batch(id: str, jobs: JobsDep) -> dict[str, Any]:
    return batches.batch_object(jobs, jobs.table.get("batch", id))


@router.post("/v1/batches/{id}/cancel")
def cancel_batch(id: str, jobs: JobsDep) -> dict[str, Any]:
    return batches.batch_object(jobs, batches.cancel_batch(jobs, id))


def _page(found: list[dict[str, Any]], limit: int) -> dict[str, Any]:
    ids = [each["id"] for each in found[:limit]] or [None]
    return {
        "object": "list",
        "data": found[:limit],
        "first_id": ids[0],
        "last_id": ids[-1],
        "has_more": len(found) > limit,
    }
