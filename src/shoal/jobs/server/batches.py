"""OpenAI's batches: jobs over an uploaded file of requests, whose results become files."""

import json
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from shoal._errors import NotFoundError, RequestError, ShoalError
from shoal.jobs.formats.reading import Reading
from shoal.jobs.formats.records import BATCH_ENDPOINTS, read_requests
from shoal.jobs.formats.rows import InputRow, JobInput
from shoal.jobs.server.supervisor import CallerJobs
from shoal.jobs.server.table import JobRecord, JobTable
from shoal.jobs.store import open_store
from shoal.jobs.summary import Progress
from shoal.text.encodings import file_encoding

ResultKind = Literal["output", "error"]

# OpenAI's name for each time in a job's record. Shoal's batches never reach `finalizing` or `expired`.
_TIMES = {"in_progress": "started", "completed": "done"} | {
    name: name for name in ("finalizing", "failed", "cancelling", "cancelled", "expired", "expires")
}


def create_batch(
    jobs: CallerJobs, file_id: str, endpoint: str | None, window: str, metadata: dict[str, str] | None
) -> JobRecord:
    """The rows are checked and copied now, so the file may be deleted at once. They may choose the `endpoint`."""
    if jobs.table.get_file(file_id)["purpose"] != "batch":
        raise RequestError(f"{file_id} holds results; upload requests with the purpose batch", "input_file_id")
    details = {"endpoint": endpoint or BATCH_ENDPOINTS[0], "input_file_id": file_id, "completion_window": window}
    more = {"metadata": metadata, "output_file_id": None, "error_file_id": None}
    batch = JobRecord(
        f"batch_{secrets.token_hex(12)}", "batch", jobs.caller.key_name, "running", details=details | more
    )
    path = jobs.table.store_path(batch.id)
    try:
        path.parent.mkdir()
        with open_store(path) as store:
            rows = _BatchRows(jobs.table.content_path(file_id), endpoint, jobs)
            batch = replace(batch, model=rows.model, details=batch.details | {"endpoint": rows.endpoint})
            store.reset(rows.checked(), {"seed": secrets.randbits(48)})
            total = store.counts().total
            batch = replace(batch, progress=Progress(total, failed=total if rows.model_error else 0))
            if rows.model_error:
                raise rows.model_error
    except ShoalError as error:
        jobs.table.delete_folder(batch.id)
        batch = batch.moved_to("failed", error=jobs.supervisor.registry.for_client(str(error)))
    batch = jobs.table.add(batch)
    jobs.supervisor.wake()
    return batch


def cancel_batch(jobs: CallerJobs, id: str) -> JobRecord:
    def cancelling(batch: JobRecord) -> JobRecord:
        if batch.status in ("done", "failed"):
            raise RequestError(f"{id} has already {_openai_status(batch)}, so there is nothing to cancel")
        return batch.moved_to("cancelling") if batch.status == "running" else batch

    batch = jobs.table.update(jobs.table.get("batch", id), cancelling)
    jobs.supervisor.wake()
    return batch


def delete_batch(jobs: CallerJobs, id: str) -> None:
    """Its files go too, except for an input that another batch has."""
    if (batch := jobs.table.get("batch", id)).is_active:
        raise RequestError(f"{id} has not ended; cancel it first")
    is_shared = jobs.table.count_with_input(batch.details["input_file_id"]) > 1
    for kind in ("output", "error") if is_shared else ("output", "error", "input"):
        if file_id := batch.details[f"{kind}_file_id"]:
            with suppress(NotFoundError):
                jobs.table.delete_file(file_id)
    jobs.supervisor.delete(batch)


def batch_object(jobs: CallerJobs, batch: JobRecord) -> dict[str, Any]:
    """A batch as OpenAI's API returns it, with `waiting`, which says why an unfinished one is not running."""
    progress = batch.progress
    return {
        "id": batch.id,
        "object": "batch",
        **batch.details,
        "status": _openai_status(batch),
        "created_at": int(batch.created),
        "request_counts": {"total": progress.total, "completed": progress.completed, "failed": progress.failed},
        "model": batch.model,
        "errors": batch.error and {"object": "list", "data": [{"code": "invalid_batch", "message": batch.error}]},
        **{f"{name}_at": batch.times.get(own) for name, own in _TIMES.items()},
        "waiting": jobs.supervisor.waiting(batch),
    }


def result_path(table: JobTable, batch: JobRecord, kind: ResultKind) -> Path | None:
    """None if the batch has no such file, or it has been deleted."""
    id = batch.details[f"{kind}_file_id"]
    return path if id and (path := table.content_path(id)).exists() else None


def result_lines(table: JobTable, batch: JobRecord, kind: ResultKind) -> Iterator[dict[str, Any]]:
    if path := result_path(table, batch, kind):
        with suppress(FileNotFoundError), path.open("rb") as file:
            yield from map(json.loads, file)


def _openai_status(batch: JobRecord) -> str:
    if batch.status == "running":
        return "in_progress" if "started" in batch.times else "validating"
    return "completed" if batch.status == "done" else batch.status


class _BatchRows:
    """An uploaded file's rows. A batch has one endpoint and one model, and a bad row must not decide for the good ones.

    With no `endpoint` given, it is the one that most rows have.
    """

    def __init__(self, path: Path, endpoint: str | None, jobs: CallerJobs) -> None:
        self._path, self._encoding = path, file_encoding(path)
        self._registry, self._caller = jobs.supervisor.registry, jobs.caller
        self._resolve = cache(self._model_or_error)
        urls = Counter([] if endpoint else (row.url for row in self._read().rows if not row.error))
        self.endpoint = endpoint or max(urls, key=urls.__getitem__, default=BATCH_ENDPOINTS[0])
        self.model_error: ShoalError | None = None  # set if rows name models, and none of those can be had
        self.model = self._choose_model()

    def checked(self) -> JobInput:
        """Rows with another model or endpoint are marked as invalid."""
        input = self._read()
        return replace(input, rows=self._check(input.rows))

    def _read(self) -> JobInput:
        return read_requests(self._path, Reading(encoding=self._encoding))

    def _model_or_error(self, name: str | None) -> str | ShoalError:
        try:
            return self._registry.resolve(name, self._caller)
        except ShoalError as error:
            return error

    def _choose_model(self) -> str | None:
        """The first valid row's model. A name that is yet to be downloaded may be a typo, so then most rows decide."""
        models, first_error = Counter[str](), None
        for row in self._read().rows:
            if row.error or row.url != self.endpoint:
                continue
            if isinstance(model := self._resolve(_named_model(row)), ShoalError):
                first_error = first_error or model
            elif not models and self._registry.is_downloaded(model):
                return model
            else:
                models[model] += 1
        self.model_error = None if models else first_error
        return max(models, key=models.__getitem__, default=None)

    def _check(self, rows: Iterator[InputRow]) -> Iterator[InputRow]:
        return (replace(row, error=row.error or self._mismatch(row)) for row in rows)

    def _mismatch(self, row: InputRow) -> str | None:
        if row.url != self.endpoint:
            return f"its url is {row.url}, and the batch's endpoint is {self.endpoint}"
        if (name := _named_model(row)) is None or (model := self._resolve(name)) == self.model:
            return None
        return f"a batch has one model, and this one's is {self.model}" if isinstance(model, str) else str(model)


def _named_model(row: InputRow) -> str | None:
    name = (row.body or {}).get("model")
    return None if name is None else str(name)
