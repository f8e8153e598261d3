"""/dashboard/sheets: jobs over an uploaded CSV or workbook."""

import asyncio
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import PureWindowsPath
from tempfile import TemporaryFile
from typing import IO, Annotated, Any, Literal

from fastapi import Depends, Query, Request
from pydantic import ConfigDict, Field
from starlette.responses import Response, StreamingResponse

from shoal.api.dialects.fields import Body
from shoal.api.errors import ApiError
from shoal.api.middleware import limited_body
from shoal.api.service import new_router
from shoal.jobs.sheets import answers
from shoal.jobs.sheets.jobs import SheetJobs
from shoal.jobs.sheets.store import Sheet, created_at
from shoal.jobs.sheets.task import Task
from shoal.jobs.storage.job_store import Selection

router = new_router()
router.prefix, router.include_in_schema = "/dashboard/sheets", False

MAX_FILE_BYTES = 50_000_000


async def _jobs(http: Request) -> SheetJobs:
    jobs: SheetJobs = http.app.state.sheets
    return jobs


JobsDep = Annotated[SheetJobs, Depends(_jobs)]
FileName = Annotated[str, Query(min_length=1, max_length=255)]
Text = Annotated[str, Field(max_length=50_000)]


class TaskBody(Body):
    model_config = ConfigDict(extra="forbid")

    model: str = Field(max_length=500)
    template: Text
    sheet: str | None = None
    system: Text | None = None
    choices: list[Annotated[str, Field(max_length=500)]] = Field(default_factory=list)
    max_tokens: int | None = Field(default=None, ge=1, le=1 << 24)
    temperature: float | None = Field(default=None, ge=0, le=2)


class Start(Body):
    model_config = ConfigDict(extra="forbid")

    task: TaskBody
    limit: int | None = Field(default=None, ge=1, le=1000)
    retry_failed: bool = False
    restart: bool = False


@router.get("")
def list_sheets(
    jobs: JobsDep, limit: Annotated[int, Query(ge=1, le=100)] = 20, before: float = math.inf
) -> dict[str, Any]:
    found = list(islice(jobs.readable(id for id in jobs.store.ids() if created_at(id) < before), limit + 1))
    return {"data": [jobs.described(sheet) for sheet in found[:limit]], "has_more": len(found) > limit}


@router.post("")
async def upload(name: FileName, http: Request, jobs: JobsDep) -> dict[str, Any]:
    return jobs.described(await _receive(http, name, jobs.add))


@router.get("/{id}")
def get_sheet(id: str, jobs: JobsDep) -> dict[str, Any]:
    return jobs.described(jobs.store.get(id))


@router.delete("/{id}")
def delete(id: str, jobs: JobsDep) -> dict[str, Any]:
    jobs.delete(id)
    return {"id": id, "deleted": True}


@router.get("/{id}/tables")
def tables(id: str, jobs: JobsDep) -> dict[str, Any]:
    return {"data": [asdict(table) for table in jobs.store.tables(id)]}


@router.put("/{id}/file")
async def replace_file(id: str, name: FileName, http: Request, jobs: JobsDep) -> dict[str, Any]:
    return jobs.described(await _receive(http, name, lambda name, file: jobs.replace_file(id, name, file)))


@router.post("/{id}/start")
def start(id: str, body: Start, http: Request, jobs: JobsDep) -> dict[str, Any]:
    task, key_name = Task(**body.task.model_dump()), http.scope["shoal.context"].key_name
    return jobs.described(
        jobs.start(id, task, body.limit, key_name, retry_failed=body.retry_failed, restart=body.restart)
    )


@router.post("/{id}/pause")
def pause(id: str, jobs: JobsDep) -> dict[str, Any]:
    return jobs.described(jobs.pause(id))


@router.get("/{id}/rows")
def rows(
    id: str,
    jobs: JobsDep,
    which: Selection = "all",
    label: str | None = None,
    offset: Annotated[int, Query(ge=0, le=1 << 32)] = 0,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
) -> dict[str, Any]:
    return answers.page(jobs.store, id, which, label, offset, limit)


@router.get("/{id}/output.{format}")
def output(id: str, format: Literal["csv", "xlsx"], jobs: JobsDep) -> Response:
    """The page names the download, so no header holds the upload's name."""
    file = answers.export(jobs.store, id, f".{format}")

    def pieces() -> Iterator[bytes]:
        with file:
            yield from iter(lambda: file.read(1 << 20), b"")

    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(pieces(), headers=headers, media_type="application/octet-stream")


async def _receive(http: Request, name: str, take: Callable[[str, IO[bytes]], Sheet]) -> Sheet:
    """The body is the file itself."""
    with TemporaryFile() as file:
        try:
            async for piece in limited_body(http, MAX_FILE_BYTES):
                await asyncio.to_thread(file.write, piece)
        except ApiError as error:
            if error.status == 413:
                error.message = f"the file is over {MAX_FILE_BYTES / 1e6:g} MB; split it, or use `shoal batch`"
            raise
        file.seek(0)
        return await asyncio.to_thread(take, PureWindowsPath(name).name, file)  # either kind of slash
