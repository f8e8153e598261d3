"""The dashboard's sheets: jobs over an uploaded CSV or workbook, which can be tried, paused and mended."""

import json
import math
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from filelock import FileLock

from shoal._errors import DiskError, RequestError
from shoal._storage import atomic_write
from shoal.jobs.formats.outputs import OutputLayout
from shoal.jobs.formats.reading import READING_OPTIONS
from shoal.jobs.formats.rows import JobError, PromptTemplate, RowPrompts, find_column, listed_names
from shoal.jobs.job import open_job
from shoal.jobs.server.supervisor import CallerJobs, in_page_words
from shoal.jobs.server.survey import TablePreview, shortened, survey
from shoal.jobs.server.table import JobRecord, JobTable
from shoal.jobs.store import JobStore, RowResult, Selection, open_store
from shoal.jobs.summary import Progress, ProgressCounter
from shoal.options import JobOptions

_STORED_SUFFIXES = dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), ".csv") | dict.fromkeys((".xlsx", ".xlsm"), ".xlsx")
# Each row's prompt is stored whole, so a template must not multiply the input's size.
_MAX_COLUMN_USES = 8
_MAX_TEMPLATE_CHARS = 1 << 30  # over all rows
_SHOWN_CHARS = 2000
_PREVIEWS_VERSION = 2  # of tables.json. Version 1 was a bare list, which did not say how the file was read.


def add_sheet(jobs: CallerJobs, name: str, content: IO[bytes]) -> JobRecord:
    """`name` is the upload's own, and is never part of a path."""
    with _uploaded(jobs.table, name, content) as upload:
        tables = survey(upload, jobs.caller.key_name, {})
        id, details = f"sheet_{secrets.token_hex(12)}", {"name": name, "suffix": upload.suffix}
        sheet = JobRecord(
            id, "sheet", jobs.caller.key_name, "draft", progress=Progress(tables[0].rows), details=details
        )
        try:
            (jobs.table.folder / id).mkdir()
            _set_input(jobs.table, sheet, upload, tables)
            return jobs.table.add(sheet)
        except (OSError, DiskError):
            jobs.table.delete_folder(id)
            raise


def replace_file(jobs: CallerJobs, id: str, name: str, content: IO[bytes]) -> JobRecord:
    """Take a file whose failed rows have been put right, for the next run to answer. A refusal changes nothing."""
    with _uploaded(jobs.table, name, content) as upload, _at_rest(jobs.table, id) as sheet:
        if upload.suffix != sheet.details["suffix"]:
            raise RequestError(f"this job's file is {sheet.details['suffix']}; save the mended one as that too")
        tables = survey(upload, jobs.caller.key_name, {})
        options, progress = sheet.options.replace(retry_failed=True), Progress(tables[0].rows)
        if sheet.model:
            # What the user corrected still holds. The rest is found again, as the file may be saved in another way.
            found = _find_sheet(_stored_previews(jobs.table, sheet), options.sheet).reading.options()
            corrections = {key: value for key, value in _reading(options).items() if value != found[key]}
            preview = _preview(upload, jobs.caller.key_name, tables, corrections | {"sheet": options.sheet})
            if options.header_row is not None:  # a job from before readings were recorded goes by its template
                options = options.replace(**preview.reading.options())
                _check_template(options, preview)
            with open_job(jobs.table.store_path(id), upload, options) as job:
                job.mend()
                progress = ProgressCounter(job.store, options.choices, job.seconds_left()).progress
            progress = replace(progress, to_finish=min(sheet.progress.to_finish, progress.cut_off))
        _set_input(jobs.table, sheet, upload, tables)
        details = sheet.details | {"name": name}
        return jobs.table.update(sheet, lambda now: replace(now, details=details, options=options, progress=progress))


def start_sheet(jobs: CallerJobs, id: str, model: str, values: Mapping[str, Any], *, restart: bool) -> JobRecord:
    """Answer the rows that are left, with these `JobOptions`. Only `restart` drops the answers so far.

    The job's options record the reading that the preview showed, so the job never looks for a header by itself.
    """
    with _at_rest(jobs.table, id) as sheet:
        progress, before = sheet.progress, sheet.options
        with _as_request_errors(_input_path(jobs.table, sheet), sheet.details["name"]):
            options = JobOptions(**values)
            if restart or model != sheet.model or not _continues(options, before):
                preview = _sheet_preview(jobs.table, sheet, _reading(options))
                options = options.replace(**preview.reading.options())
                _check_template(options, preview)
        if model != sheet.model:  # a job may wait for the model that it has
            model = jobs.supervisor.registry.resolve(model, jobs.caller)
        if not restart and model == sheet.model and _continues(options, before):
            has_new_limit = options.sampling != before.sampling
            options = options.replace(retry_failed=options.retry_failed or before.retry_failed or has_new_limit)
            progress = replace(progress, to_finish=progress.cut_off) if has_new_limit else progress
        elif restart or not progress.completed:
            jobs.table.store_path(id).unlink(missing_ok=True)
            options, progress = options.replace(retry_failed=False), Progress(preview.rows)
        else:
            raise RequestError("this job's answers are to another prompt or model; start again to replace them")
        changes = {"model": model, "options": options, "progress": progress, "error": None}
        sheet = jobs.table.update(sheet, lambda now: now.moved_to("running", run=now.run + 1, **changes))
    jobs.supervisor.wake()
    return sheet


def pause_sheet(jobs: CallerJobs, id: str) -> JobRecord:
    return jobs.table.update(jobs.table.get("sheet", id), lambda now: now.moved_to("paused") if now.is_active else now)


def sheet_object(jobs: CallerJobs, sheet: JobRecord) -> dict[str, Any]:
    """A sheet as the dashboard reads it. A trial is `done` with rows left."""
    options = sheet.options
    task = {name: getattr(options, name) for name in ("template", "system", "choices", *READING_OPTIONS)}
    task |= {name: options.sampling.get(name) for name in ("max_tokens", "temperature")}
    return {
        "id": sheet.id,
        **sheet.details,
        "status": sheet.status,
        "task": sheet.model and {"model": sheet.model, **task},
        "run": sheet.run,
        "limit": options.limit,
        "retry_failed": options.retry_failed,
        "progress": asdict(sheet.progress),
        "error": sheet.error,
        "created_at": sheet.created,
        "waiting": jobs.supervisor.waiting(sheet),
    }


def sheet_previews(table: JobTable, sheet: JobRecord, reading: Mapping[str, Any]) -> list[TablePreview]:
    """Of each of the file's tables as it was found, or of the one table that the options in `reading` give."""
    with _as_request_errors(_input_path(table, sheet), sheet.details["name"]):
        checked = _reading(JobOptions(**reading))
        return [_sheet_preview(table, sheet, checked)] if checked else _stored_previews(table, sheet)


def answer_page(
    table: JobTable, id: str, which: Selection, label: str | None, offset: int, limit: int
) -> dict[str, Any]:
    """A page of answers. Each row has its cells in the columns that the prompt uses."""
    with _answers(table, id) as (store, _):
        metadata = store.metadata()
        layout, columns = OutputLayout(metadata), metadata["columns"]
        indexes = [find_column(field, columns) for field in PromptTemplate(metadata["given"]["template"]).fields]
        count, results = store.select(which, label, offset, limit)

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


def export_answers(table: JobTable, id: str, suffix: str) -> IO[bytes]:
    """A temporary file with what `shoal batch` writes to an output with that suffix. The caller closes it.

    So that a partial job can't pass for a whole one, rows with no answer are there too, with that as their error.
    """
    with _answers(table, id) as (store, source), ExitStack() as on_error:
        file = on_error.enter_context(tempfile.TemporaryFile(dir=source.parent))
        layout = OutputLayout(store.metadata() | {"has_cut_off": store.count_cut_off() > 0})
        layout.has_bom = True  # a download is opened in a spreadsheet program
        layout.write_table(file, suffix, partial(store.results, with_unanswered=True), source)
        file.seek(0)
        on_error.pop_all()
    return file


@contextmanager
def _answers(table: JobTable, id: str) -> Iterator[tuple[JobStore, Path]]:
    """A sheet's store, and its input."""
    with _at_rest(table, id, "pause it, or wait for its end") as sheet:
        path = table.store_path(id)
        if not (sheet.progress.completed + sheet.progress.failed and path.exists()):
            raise RequestError("this job has no answers yet; run some rows first")
        with open_store(path) as store:
            yield store, _input_path(table, sheet)


@contextmanager
def _at_rest(table: JobTable, id: str, advice: str = "pause it first") -> Iterator[JobRecord]:
    def checked(sheet: JobRecord) -> JobRecord:
        if sheet.is_active:
            raise RequestError(f"this job is running; {advice}")
        return sheet

    with table.locked(checked(table.get("sheet", id))) as sheet:
        yield checked(sheet)


@contextmanager
def _uploaded(table: JobTable, name: str, content: IO[bytes]) -> Iterator[Path]:
    """An upload as a file, which is deleted unless `_set_input` takes it."""
    if not (suffix := _STORED_SUFFIXES.get(PurePosixPath(name).suffix.lower())):
        raise RequestError(f"{name} is not a CSV, TSV or xlsx file; save it as one of those")
    table.create_folders()
    upload = table.folder / f"upload_{secrets.token_hex(8)}{suffix}"
    try:
        with atomic_write(upload) as file:
            shutil.copyfileobj(content, file)
        with _as_request_errors(upload, name):
            yield upload
    finally:
        upload.unlink(missing_ok=True)


def _set_input(table: JobTable, sheet: JobRecord, upload: Path, previews: list[TablePreview]) -> None:
    with _previews_file(table, sheet) as path:
        _write_previews(path, previews)
        upload.replace(_input_path(table, sheet))


def _stored_previews(table: JobTable, sheet: JobRecord) -> list[TablePreview]:
    with _previews_file(table, sheet) as path:
        if isinstance(stored := json.loads(path.read_bytes()), dict):
            return TablePreview.load(stored["tables"])
        _write_previews(path, previews := survey(_input_path(table, sheet), table.caller.key_name, {}))
        return previews


@contextmanager
def _previews_file(table: JobTable, sheet: JobRecord) -> Iterator[Path]:
    """It has a lock of its own, since a running job holds the folder's."""
    with FileLock(table.folder / sheet.id / "tables.lock"):
        yield table.folder / sheet.id / "tables.json"


def _write_previews(path: Path, previews: list[TablePreview]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _PREVIEWS_VERSION, "tables": [asdict(each) for each in previews]}).encode())


def _sheet_preview(table: JobTable, sheet: JobRecord, reading: Mapping[str, Any]) -> TablePreview:
    return _preview(_input_path(table, sheet), table.caller.key_name, _stored_previews(table, sheet), reading)


def _preview(path: Path, key_name: str, found: Sequence[TablePreview], reading: Mapping[str, Any]) -> TablePreview:
    """`found` are the file's tables with no corrections. It is read again only if `reading` differs from theirs."""
    preview = _find_sheet(found, reading.get("sheet"))
    return preview if reading.items() <= preview.reading.options().items() else survey(path, key_name, reading)[0]


def _find_sheet(previews: Sequence[TablePreview], name: str | None) -> TablePreview:
    if preview := next((each for each in previews if each.reading.sheet == name), None):
        return preview
    sheets = listed_names([each.reading.sheet or "" for each in previews])
    raise JobError(f"choose one of the file's sheets, which are {sheets}")


def _reading(options: JobOptions) -> dict[str, Any]:
    return {name: value for name in READING_OPTIONS if (value := getattr(options, name)) is not None}


def _input_path(table: JobTable, sheet: JobRecord) -> Path:
    return cast(Path, table.input_path(sheet))


@contextmanager
def _as_request_errors(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (JobError, RequestError) as error:
        raise RequestError(in_page_words(error, path, name)) from None


def _check_template(options: JobOptions, table: TablePreview) -> None:
    """Raise if no job could start."""
    text = options.template or ""
    template = PromptTemplate(text)
    columns = [find_column(name, table.columns) for name in RowPrompts(template).fields]
    if template.uses.total() > _MAX_COLUMN_USES * len(set(columns)):
        raise JobError(f"`template` has a column more than {_MAX_COLUMN_USES} times; take some out")
    if len(text) * table.rows > _MAX_TEMPLATE_CHARS:
        raise JobError("`template` is too long for so many rows; move what they share to `system`")


def _continues(options: JobOptions, before: JobOptions) -> bool:
    """Whether the answers to `before` stand: only the limit on their length may differ, and only upwards."""

    def question(each: JobOptions) -> object:
        return each.template, _reading(each), each.system, each.choices, each.sampling.get("temperature")

    is_raised = options.sampling.get("max_tokens", math.inf) >= before.sampling.get("max_tokens", math.inf)
    return is_raised and question(options) == question(before)
