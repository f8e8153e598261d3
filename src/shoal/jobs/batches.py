"""Runs the batches in a server's BatchStore, from their creation through any restarts to their result files."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace

from shoal._errors import BusyError, DiskError, ModelNotFoundError, NotFoundError, RequestError, ShoalError
from shoal.engine.hosting.registry import Registry
from shoal.jobs import runner
from shoal.jobs.batch_rows import BatchRows, is_downloaded
from shoal.jobs.causes import Causes
from shoal.jobs.formats.jsonl import ENDPOINTS
from shoal.jobs.formats.outputs import OutputLayout
from shoal.jobs.formats.rows import JobError
from shoal.jobs.identity import changed_keys, model_identity
from shoal.jobs.request_body import JobSettings
from shoal.jobs.storage import database
from shoal.jobs.storage.batch_store import ENDED, ApiObject, BatchStore
from shoal.jobs.storage.job_store import JobStore, RowResult

log = logging.getLogger(__name__)

_MAX_RUNNING = 4
_POLL_SECONDS = 2  # how often to retry batches that wait for a worker or another server's lock
_LOADING_SECONDS = 0.25  # how often a batch whose model is loading looks whether it was cancelled
_LONGEST_PAUSE = 60  # seconds before a batch that has stopped, as on a full disk, is tried again
_TIMESTAMPS = ("in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled", "expired", "expires")


@dataclass(frozen=True)
class _Pause:
    """Kept in memory, since a full disk could not record it."""

    reason: str
    seconds: float
    until: float


class Batches:
    """Creates, cancels and deletes batches, and runs each on a thread of its own."""

    def __init__(self, registry: Registry, sender_for: Callable[[str], runner.Sender]) -> None:
        """`sender_for` takes the name of the API key that a batch's rows are counted under."""
        self.store = BatchStore()
        self._registry, self._sender_for = registry, sender_for
        self._workers: dict[str, threading.Thread] = {}
        self._pauses: dict[str, _Pause] = {}
        self._causes: dict[str, Causes] = {}
        self._wake, self._stopping = threading.Event(), False

    def create(
        self, file_id: str, endpoint: str | None, window: str, metadata: dict[str, str] | None, key_name: str = ""
    ) -> ApiObject:
        """The rows are checked and copied now, so the file may be deleted at once. They may choose the `endpoint`."""
        file = self.store.get("file", file_id)
        if file["purpose"] != "batch":
            raise RequestError(f"{file_id} holds results; upload requests with the purpose batch", "input_file_id")
        batch: ApiObject = {
            "id": f"batch_{secrets.token_hex(12)}",
            "object": "batch",
            "endpoint": endpoint or ENDPOINTS[0],
            "input_file_id": file_id,
            "completion_window": window,
            "metadata": metadata,
            "status": "validating",
            "created_at": int(time.time()),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            **dict.fromkeys(
                ["model", "errors", "output_file_id", "error_file_id", *(f"{each}_at" for each in _TIMESTAMPS)]
            ),
        }
        path, source = self.store.job_path(batch), self.store.content_path(file)
        try:
            with database.translate_errors(path), closing(JobStore(path)) as job:
                rows = BatchRows(source, endpoint, self._registry)
                batch |= {"endpoint": rows.endpoint, "model": rows.model}
                job.reset(rows.checked(), {"seed": secrets.randbits(48), "key_name": key_name})
                batch["request_counts"] = counts = asdict(job.counts())
                if rows.model_error:
                    counts["failed"] = counts["total"]
                    raise rows.model_error
        except ShoalError as error:
            path.unlink(missing_ok=True)
            batch |= _failure_fields(error)
        self.store.add(batch)
        self._wake.set()
        return batch

    def cancel(self, id: str) -> ApiObject:
        def changes(batch: ApiObject) -> ApiObject:
            if batch["status"] in ("completed", "failed"):
                raise RequestError(f"{id} has already {batch['status']}, so there is nothing to cancel")
            return {} if batch["status"].startswith("cancel") else _status_fields("cancelling")

        batch = self.store.update(self.store.get("batch", id)["id"], changes)
        self._end_pauses()
        return batch

    def delete(self, id: str) -> None:
        """With its files."""
        if (batch := self.store.get("batch", id))["status"] not in ENDED:
            raise RequestError(f"{id} has not ended; cancel it first")
        self.store.delete_batch(batch)
        self._causes.pop(id, None)
        self._end_pauses()

    def delete_file(self, id: str) -> None:
        self.store.delete_file(id)
        self._end_pauses()

    def described(self, batch: ApiObject) -> ApiObject:
        """With `waiting`, which is null, or says why an unfinished batch is not running."""
        return batch | {"waiting": None if batch["status"] in ENDED else self._waiting(batch)}

    def causes(self, batch: ApiObject) -> Causes:
        """Counted as the rows fail, or else read once from the error file."""
        causes = self._causes.get(batch["id"], Causes())
        if batch["error_file_id"] and causes.total != batch["request_counts"]["failed"]:
            causes = Causes()
            for error in (line["error"] for line in self.store.result_lines(batch, "error")):
                causes.add(error["line"], error["message"].removeprefix(f"line {error['line']}: "))
            self._causes[batch["id"]] = causes
        return causes

    def serve(self) -> None:
        """Run batches until `stop`. Unfinished ones resume at the next start."""
        while not self._stopping:
            self._wake.clear()
            self._workers = {id: worker for id, worker in self._workers.items() if worker.is_alive()}
            try:
                for batch in self.store.unfinished():
                    if (pause := self._pauses.get(batch["id"])) and time.monotonic() < pause.until:
                        continue
                    can_start = len(self._workers) < _MAX_RUNNING and self._can_run(batch)
                    if batch["id"] not in self._workers and (can_start or batch["status"] == "cancelling"):
                        worker = threading.Thread(target=self._work, args=[batch], name="shoal-batch", daemon=True)
                        self._workers[batch["id"]] = worker
                        worker.start()
            except ShoalError as error:
                log.warning("batches can't run: %s", error)
            self._wake.wait(_POLL_SECONDS)
        for worker in self._workers.values():
            worker.join(10)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def _end_pauses(self) -> None:
        self._pauses = {id: replace(pause, until=0) for id, pause in self._pauses.copy().items()}
        self._wake.set()

    def _waiting(self, batch: ApiObject) -> str | None:
        if pause := self._pauses.get(batch["id"]):
            return pause.reason
        if batch["status"] == "cancelling":
            return None
        if not self._can_run(batch):
            return f"it needs a server that has {batch['model']}; download that model, or start one with it"
        if batch["id"] not in self._workers and len(self._workers) >= _MAX_RUNNING:
            return f"{_MAX_RUNNING} earlier batches are running"
        model = self._registry.adapters.get(batch["model"], batch["model"])
        if model in self._registry.loading():
            return f"{model} is {'loading' if is_downloaded(self._registry, model) else 'downloading'}"
        return next((runner.outage for runner in self._registry.runners() if runner.name == model), None)

    def _can_run(self, batch: ApiObject) -> bool:
        """A batch waits for a server that has its model."""
        with suppress(ModelNotFoundError):
            return not batch["model"] or bool(self._registry.resolve(batch["model"]) == batch["model"])
        return False

    def _work(self, batch: ApiObject) -> None:
        path = self.store.job_path(batch)
        try:
            with database.translate_errors(path), closing(JobStore(path)) as job:
                batch = self.store.get("batch", batch["id"])  # another server may have finished it meanwhile
                if batch["status"] in ENDED or self._run(batch, job):
                    job.delete()
                    self._pauses.pop(batch["id"], None)
        except database.LockedError:
            pass  # another server is running it
        except NotFoundError:
            path.unlink(missing_ok=True)  # another server finished it, and it was deleted
        except (JobError, BusyError, OSError) as error:
            self._pause(batch["id"], error)

    def _pause(self, id: str, error: Exception) -> None:
        is_disk = isinstance(error, DiskError | OSError)
        reason = "it can't write its results; it goes on once the server's disk has room" if is_disk else str(error)
        last = self._pauses.get(id)
        seconds = min(2 * last.seconds, _LONGEST_PAUSE) if last else _POLL_SECONDS
        self._pauses[id] = _Pause(reason, seconds, time.monotonic() + seconds)
        if not last or last.reason != reason:
            log.warning("%s has stopped, and will be tried again: %s", id, error)

    def _run(self, batch: ApiObject, job: JobStore) -> bool:
        """Run the batch and write its result files. False if the server stopped first."""
        id, failure = batch["id"], None
        if not job.metadata():
            self.store.update(
                id, lambda _: _failure_fields(JobError(f"its rows are gone from {job.path}; create it again"))
            )
            return True
        try:
            if batch["status"] != "cancelling" and self._load_model(batch, job):
                self.store.update(
                    id, lambda now: _status_fields("in_progress") if now["status"] == "validating" else {}
                )
                self._send_rows(batch, job)
        except (JobError, BusyError):
            raise
        except ShoalError as error:
            failure = _failure_fields(error)
        if self._stopping:
            return False
        layout, counts, files = OutputLayout(job.metadata()), job.counts(), {}
        for kind, count in (("output", counts.completed), ("error", counts.failed)):
            if count:
                lines = (layout.line(each) for each in job.results() if (each.status == 200) == (kind == "output"))
                file = self.store.add_file(f"{id}_{kind}.jsonl", "batch_output", lines, f"file-{id[6:]}-{kind}")
                files[f"{kind}_file_id"] = file["id"]
        files["request_counts"], final_status = asdict(counts), failure or _status_fields("completed")
        self.store.update(
            id, lambda now: files | (_status_fields("cancelled") if now["status"] == "cancelling" else final_status)
        )
        return True

    def _load_model(self, batch: ApiObject, job: JobStore) -> bool:
        """False if the batch was cancelled, or the server stopped, first. Raises if the model has changed."""
        if not batch["model"]:  # every row is bad
            return True
        with closing(self._registry.lease(batch["model"], is_background=True)) as lease:
            while wait([lease.runner.loaded], _LOADING_SECONDS).not_done:
                if self._stopping or self.store.get("batch", batch["id"])["status"] == "cancelling":
                    return False
            lease.runner.loaded.result()
            now = model_identity(lease.runner.model.path, self._registry.names.options(lease.runner.name))
        before = job.metadata().get("model", now)
        if (changed := changed_keys(before, now)) and job.counts().completed:
            raise ShoalError(
                f"{' and '.join(changed)} changed since the batch began; send the rows that are left as a new one"
            )
        job.set_metadata({"model": now})
        return True

    def _send_rows(self, batch: ApiObject, job: JobStore) -> None:
        counts = asdict(job.counts())
        causes = self._causes[batch["id"]] = Causes()
        _add_causes(causes, job.results() if counts["failed"] else ())
        sender = self._sender_for(job.metadata().get("key_name", ""))
        with closing(runner.run(job, sender, batch["model"], JobSettings())) as groups:
            for group in groups:
                if self._stopping:
                    return
                job.save_results(group)
                _add_causes(causes, group)
                if group:
                    self._pauses.pop(batch["id"], None)
                for result in group:
                    counts["completed" if result.status == 200 else "failed"] += 1
                if self.store.update(batch["id"], lambda _: {"request_counts": counts})["status"] == "cancelling":
                    return


def _add_causes(causes: Causes, results: Iterable[RowResult]) -> None:
    for result in results:
        if result.status != 200:
            causes.add(result.line, result.body["error"]["message"])


def _status_fields(status: str) -> ApiObject:
    return {"status": status, f"{status}_at": int(time.time())}


def _failure_fields(error: ShoalError) -> ApiObject:
    return _status_fields("failed") | {
        "errors": {"object": "list", "data": [{"code": "invalid_batch", "message": str(error)}]}
    }
