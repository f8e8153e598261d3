"""The Jobs view's routes: sheets, and what it needs of batches beyond /v1/batches."""

import asyncio
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import PureWindowsPath
from tempfile import TemporaryFile
from typing import IO, Annotated, Any, Literal

from fastapi import Query, Request
from pydantic import ConfigDict, Field
from starlette.responses import Response, StreamingResponse

from shoal._errors import RequestError
from shoal.api.middleware import JobsDep, limited_body, new_router
from shoal.jobs.formats.outputs import answer_text
from shoal.jobs.server import batches, sheets
from shoal.jobs.server.supervisor import CallerJobs
from shoal.jobs.server.survey import shortened
from shoal.jobs.server.table import JobRecord
from shoal.jobs.store import Selection
from shoal.service.call import Call
from shoal.service.dialects.fields import Body

router = new_router(prefix="/dashboard", include_in_schema=False)

MAX_SHEET_BYTES = 50_000_000
_PREVIEW_ROWS = 20
_PREVIEW_CHARACTERS = 1000
_RESULT_KINDS: tuple[batches.ResultKind, ...] = ("output", "error")

FileName = Annotated[str, Query(min_length=1, max_length=255)]

Text = Annotated[str, Field(max_length=50_000)]


class ReadingBody(Body):
    """How to read the file. What is left out is as the upload's preview has it."""

    model_config = ConfigDict(extra="forbid")

    sheet: str | None = Field(default=None, max_length=255)
    header_row: int | None = None
    separator: str | None = Field(default=None, max_length=20)
    encoding: str | None = Field(default=None, max_length=50)


class TaskBody(ReadingBody):
    model: str = Field(max_length=500)
    template: Text
    system: Text | None = None
    choices: list[Annotated[str, Field(max_length=500)]] = Field(default_factory=list)
    max_tokens: int | None = Field(default=None, ge=1, le=1 << 24)
    temperature: float | None = Field(default=None, ge=0, le=2)


class SheetStart(Body):
    model_config = ConfigDict(extra="forbid")

    task: TaskBody
    limit: int | None = Field(default=None, ge=1, le=1000)
    retry_failed: bool = False
    restart: bool = False


class UploadedFile(Body):
    input_file_id: str


@router.get("/sheets")
def list_sheets(jobs: JobsDep, limit: Annotated[int, Query(ge=1, le=100)] = 20, before: float = math.inf) -> Response:
    """Newest first. No two jobs have the same `created_at`, so the last one's is the next page's `before`."""
    found = jobs.table.newest("sheet", limit + 1, before)
    return _json({"data": [sheets.sheet_object(jobs, each) for each in found[:limit]], "has_more": len(found) > limit})


@router.post("/sheets")
async def upload(name: FileName, http: Request, jobs: JobsDep) -> Response:
    return await _receive(http, jobs, name, partial(sheets.add_sheet, jobs))


@router.get("/sheets/{id}")
def get_sheet(id: str, jobs: JobsDep) -> Response:
    return _json(sheets.sheet_object(jobs, jobs.table.get("sheet", id)))


@router.delete("/sheets/{id}")
def delete_sheet(id: str, jobs: JobsDep) -> Response:
    jobs.supervisor.delete(jobs.table.get("sheet", id))
    return _json({"id": id, "deleted": True})


@router.get("/sheets/{id}/tables")
def tables(id: str, jobs: JobsDep) -> Response:
    return preview(id, ReadingBody(), jobs)


@router.post("/sheets/{id}/preview")
def preview(id: str, body: ReadingBody, jobs: JobsDep) -> Response:
    """The file under another reading. Nothing is stored: a reading becomes the job's as part of its task."""
    previews = sheets.sheet_previews(jobs.table, jobs.table.get("sheet", id), body.model_dump())
    return _json({"data": [asdict(each) for each in previews]})


@router.put("/sheets/{id}/file")
async def replace_file(id: str, name: FileName, http: Request, jobs: JobsDep) -> Response:
    return await _receive(http, jobs, name, partial(sheets.replace_file, jobs, id))


@router.post("/sheets/{id}/start")
def start(id: str, body: SheetStart, jobs: JobsDep) -> Response:
    sampling = body.task.model_dump(include={"max_tokens", "temperature"}, exclude_none=True)
    options = body.task.model_dump(exclude={"model", "max_tokens", "temperature"})
    options |= {"sampling": sampling, "limit": body.limit, "retry_failed": body.retry_failed}
    sheet = sheets.start_sheet(jobs, id, body.task.model, options, restart=body.restart)
    return _json(sheets.sheet_object(jobs, sheet))


@router.post("/sheets/{id}/pause")
def pause(id: str, jobs: JobsDep) -> Response:
    return _json(sheets.sheet_object(jobs, sheets.pause_sheet(jobs, id)))


@router.get("/sheets/{id}/rows")
def rows(
    id: str,
    jobs: JobsDep,
    which: Selection = "all",
    label: str | None = None,
    offset: Annotated[int, Query(ge=0, le=1 << 32)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> Response:
    return _json(sheets.answer_page(jobs.table, id, which, label, offset, limit))


@router.get("/sheets/{id}/output.{format}")
def output(id: str, format: Literal["csv", "xlsx"], jobs: JobsDep) -> Response:
    """The page names the download, so no header holds the upload's name."""
    file = sheets.export_answers(jobs.table, id, f".{format}")

    def pieces() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 20), b"")

    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")


@router.get("/batches")
def list_batches(jobs: JobsDep, limit: Annotated[int, Query(ge=1)] = 20, before: float = math.inf) -> Response:
    """Paged as the sheets are."""
    found = jobs.table.newest("batch", limit + 1, before)
    return _json({"data": [_batch(jobs, each) for each in found[:limit]], "has_more": len(found) > limit})


@router.post("/batches")
def start_batch(body: UploadedFile, jobs: JobsDep) -> Response:
    """The batch is named after its file, and takes its endpoint from the rows."""
    metadata = {"name": jobs.table.get_file(body.input_file_id)["filename"]}
    return _json(_batch(jobs, batches.create_batch(jobs, body.input_file_id, None, "24h", metadata)))


@router.get("/batches/{id}/rows")
def first_rows(id: str, jobs: JobsDep) -> Response:
    def row(line: dict[str, Any]) -> dict[str, Any]:
        text = line["error"]["message"] if line["error"] else answer_text(line["response"]["body"]) or ""
        return {"id": line["custom_id"], "text": shortened(text, _PREVIEW_CHARACTERS)}

    batch = jobs.table.get("batch", id)
    files = {kind: batches.result_lines(jobs.table, batch, kind) for kind in _RESULT_KINDS}
    return _json({kind: list(map(row, islice(lines, _PREVIEW_ROWS))) for kind, lines in files.items()})


@router.delete("/batches/{id}")
def delete_batch(id: str, jobs: JobsDep) -> Response:
    batches.delete_batch(jobs, id)
    return Response(status_code=204)


def _batch(jobs: CallerJobs, batch: JobRecord) -> dict[str, Any]:
    return batches.batch_object(jobs, batch) | {
        "created_at": batch.created,
        "cut_off": batch.progress.cut_off,
        "causes": [asdict(cause) for cause in batch.progress.causes],
        "files": [kind for kind in _RESULT_KINDS if batches.result_path(jobs.table, batch, kind)],
    }


async def _receive(http: Request, jobs: CallerJobs, name: str, take: Callable[[str, IO[bytes]], JobRecord]) -> Response:
    """The request's body is the file itself."""
    with TemporaryFile() as file:
        try:
            async for piece in limited_body(http, MAX_SHEET_BYTES):
                await asyncio.to_thread(file.write, piece)
        except RequestError as error:
            limit = f"{MAX_SHEET_BYTES / 1e6:g} MB"
            raise RequestError(f"the file is over {limit}; split it, or use `shoal batch`", code=error.code) from None
        file.seek(0)
        name = PureWindowsPath(name).name  # either kind of slash
        call: Call = http.scope["shoal.call"]
        return await call.body.run(lambda: _json(sheets.sheet_object(jobs, take(name, file))))


def _json(value: Any) -> Response:
    """The JSON is ASCII, since a file's JSON can hold half of a surrogate pair, which UTF-8 can't."""
    return Response(json.dumps(value), media_type="application/json")
