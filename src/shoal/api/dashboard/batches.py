"""OpenAI-style batches, with what the Jobs view needs beyond /v1/batches."""

import json
from dataclasses import asdict
from itertools import islice
from typing import Annotated, Any

from fastapi import Query, Request
from starlette.responses import Response

from shoal.api.dialects.fields import Body
from shoal.api.dialects.openai.batches import BatchesDep
from shoal.api.service import new_router
from shoal.jobs.batches import Batches
from shoal.jobs.formats.outputs import answer_text
from shoal.jobs.storage.batch_store import ApiObject

router = new_router()

_MAX_CAUSES = 5
_PREVIEW_ROWS = 20
_PREVIEW_CHARACTERS = 1000


class UploadedFile(Body):
    input_file_id: str


@router.get("/dashboard/batches", include_in_schema=False)
def list_batches(batches: BatchesDep, limit: Annotated[int, Query(ge=1)] = 20, before: float | None = None) -> Response:
    """Newest first. No two have the same `created_at` here, so the last one's is the next page's `before`."""
    found = batches.store.batches_before(before, limit + 1)
    return _json({"data": [_entry(batches, each) for each in found[:limit]], "has_more": len(found) > limit})


@router.post("/dashboard/batches", include_in_schema=False)
def start_batch(body: UploadedFile, batches: BatchesDep, http: Request) -> Response:
    """It is named after its file, and takes its endpoint from the rows."""
    file, key_name = batches.store.get("file", body.input_file_id), http.scope["shoal.context"].key_name
    return _json(_entry(batches, batches.create(file["id"], None, "24h", {"name": file["filename"]}, key_name)))


@router.get("/dashboard/batches/{id}/rows", include_in_schema=False)
def first_rows(id: str, batches: BatchesDep) -> Response:
    batch = batches.store.get("batch", id)
    files = {kind: batches.store.result_lines(batch, kind) for kind in ("error", "output")}
    return _json({kind: list(map(_row, islice(lines, _PREVIEW_ROWS))) for kind, lines in files.items()})


@router.delete("/dashboard/batches/{id}", include_in_schema=False)
def delete_batch(id: str, batches: BatchesDep) -> Response:
    batches.delete(id)
    return Response(status_code=204)


def _json(value: Any) -> Response:
    """As ASCII, since a file's JSON can hold half of a surrogate pair, which UTF-8 can't."""
    return Response(json.dumps(value), media_type="application/json")


def _entry(batches: Batches, batch: ApiObject) -> ApiObject:
    return batches.described(batch) | {
        "causes": [asdict(cause) for cause in batches.causes(batch).most_common(_MAX_CAUSES)],
        "files": [kind for kind in ("output", "error") if batches.store.result_path(batch, kind)],
    }


def _row(line: ApiObject) -> dict[str, Any]:
    text = line["error"]["message"] if line["error"] else answer_text(line["response"]["body"]) or ""
    return {"id": line["custom_id"], "text": text[:_PREVIEW_CHARACTERS] + "…" * (len(text) > _PREVIEW_CHARACTERS)}
