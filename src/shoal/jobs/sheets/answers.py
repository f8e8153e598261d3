"""A sheet's answers, to look through or to download. Its job must not be running."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Any

from shoal._errors import RequestError
from shoal.jobs.file_job import store_path
from shoal.jobs.formats.outputs import OutputLayout
from shoal.jobs.sheets.store import SheetStore
from shoal.jobs.sheets.survey import shortened
from shoal.jobs.storage import database
from shoal.jobs.storage.job_store import JobStore, RowResult, Selection
from shoal.jobs.template import PromptTemplate, find_column

_SHOWN_CHARS = 2000


def page(store: SheetStore, id: str, which: Selection, label: str | None, offset: int, limit: int) -> dict[str, Any]:
    """Each row has its cells in the columns that the prompt uses."""
    with _opened(store, id) as (job, _):
        metadata = job.metadata()
        layout, columns = OutputLayout(metadata), metadata["columns"]
        indexes = [find_column(field, columns) for field in PromptTemplate(metadata["given"]["--template"]).fields]
        count, results = job.select(which, label, offset, limit)

    def row(result: RowResult) -> dict[str, Any]:
        cells, (output, *details) = layout.cells(result), layout.added(result).values()
        return {
            "line": result.line,
            "cells": [shortened(cells[index].text, _SHOWN_CHARS) for index in indexes],
            "output": output and shortened(output, _SHOWN_CHARS),
            "confidence": details[0] if metadata.get("task") == "choose" else None,
            "error": None if result.status == 200 else result.body["error"]["message"],
            "cut_off": result.is_cut_off,
        }

    return {"columns": [columns[index] for index in indexes], "count": count, "rows": [row(each) for each in results]}


def export(store: SheetStore, id: str, suffix: str) -> IO[bytes]:
    """A temporary file with what `shoal batch` writes to an output with that suffix. The caller closes it."""
    with _opened(store, id) as (job, source), ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile(dir=source.parent))
        OutputLayout(job.metadata() | {"has_cut_off": job.count_cut_off() > 0}).write_table(
            file, suffix, job.results, source
        )
        file.seek(0)
        on_error.pop_all()
    return file


@contextmanager
def _opened(store: SheetStore, id: str) -> Iterator[tuple[JobStore, Path]]:
    if store.get(id).status == "running":
        raise RequestError("this job is running; pause it, or wait for its end")
    with store.locked(id) as sheet:
        path = store_path(store.output_path(sheet))
        if not (sheet.progress.completed + sheet.progress.failed and path.exists()):
            raise RequestError("this job has no answers yet; run some rows first")
        with database.translate_errors(path), closing(JobStore(path)) as job:
            yield job, store.input_path(sheet)
