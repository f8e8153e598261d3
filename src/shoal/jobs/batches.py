"""Runs the batches on a server's shelf, from their creation through any restarts to their result files."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, replace

from shoal._errors import BusyError, ModelNotFoundError, RequestError, ShoalError
from shoal.engine.hosting.registry import Registry
from shoal.jobs import database, runner
from shoal.jobs.batch_store import ApiObject, BatchStore
from shoal.jobs.calls import Settings
from shoal.jobs.formats.jsonl import read_requests
from shoal.jobs.formats.outputs import Layout
from shoal.jobs.formats.rows import JobError, Row
from shoal.jobs.formats.text_files import encoding_of
from shoal.jobs.identity import identity
from shoal.jobs.job_store import Store

log = logging.getLogger(__name__)

_AT_ONCE = 4
_LOOK_SECONDS = 2  # for batches that wait for their turn, another server, or room on the disk
_MOMENTS = ("in_progress", "finalizing", "completed", "failed", "cancelling", "cancelled", "expired", "expires")


class Batches:
    def __init__(self, registry: Registry, sender: runner.Sender) -> None:
        self.store = BatchStore()
        self._registry, self._sender = registry, sender
        self._workers: dict[str, threading.Thread] = {}
        self._woken, self._stopping = threading.Event(), False

    def create(self, file_id: str, endpoint: str, window: str, metadata: dict[str, str] | None) -> ApiObject:
        """The rows are checked and copied now, so the file may be deleted at once."""
        file = self.store.get("file", file_id)
        if file["purpose"] != "batch":
            raise RequestError(f"{file_id} holds results; upload requests with the purpose batch", "input_file_id")
        batch: ApiObject = {
            "id": f"batch_{secrets.token_hex(12)}",
            "object": "batch",
            "endpoint": endpoint,
            "input_file_id": file_id,
            "completion_window": window,
            "metadata": metadata,
            "status": "validating",
            "created_at": int(time.time()),
            "request_counts": {"total": 0, "completed": 0, "failed": 0},
            **dict.fromkeys(
                ["model", "errors", "output_file_id", "error_file_id", *(f"{each}_at" for each in _MOMENTS)]
            ),
        }
        path, source = self.store.job_path(batch), self.store.content_path(file)
        try:
            with database.explained(path), closing(Store(path)) as store:
                input = read_requests(source, encoding_of(source))
                store.fill(replace(input, rows=self._checked(input.rows, batch)), {"seed": secrets.randbits(48)})
                batch["request_counts"] = asdict(store.counts())
        except ShoalError as error:
            path.unlink(missing_ok=True)
            batch |= _failed(error)
        self.store.add(batch)
        self._woken.set()
        return batch

    def cancel(self, id: str) -> ApiObject:
        def changes(batch: ApiObject) -> ApiObject:
            if batch["status"] in ("completed", "failed"):
                raise RequestError(f"{id} has already {batch['status']}, so there is nothing to cancel")
            return {} if batch["status"].startswith("cancel") else _reached("cancelling")

        batch = self.store.update(self.store.get("batch", id)["id"], changes)
        self._woken.set()
        return batch

    def serve(self) -> None:
        """Until `stop`. What is then unfinished goes on at the next start."""
        while not self._stopping:
            self._woken.clear()
            self._workers = {id: worker for id, worker in self._workers.items() if worker.is_alive()}
            try:
                for batch in self.store.unfinished():
                    has_room = len(self._workers) < _AT_ONCE and self._can_run(batch)
                    if batch["id"] not in self._workers and (has_room or batch["status"] == "cancelling"):
                        worker = threading.Thread(target=self._work, args=[batch], name="shoal-batch", daemon=True)
                        self._workers[batch["id"]] = worker
                        worker.start()
            except ShoalError as error:
                log.warning("batches can't run: %s", error)
            self._woken.wait(_LOOK_SECONDS)
        for worker in self._workers.values():
            worker.join(10)

    def stop(self) -> None:
        self._stopping = True
        self._woken.set()

    def _checked(self, rows: Iterator[Row], batch: ApiObject) -> Iterator[Row]:
        """Sets the batch's model, which is its first row's."""
        named: object = None
        for row in rows:
            if row.body is not None and not batch["model"]:
                named = row.body.get("model")
                batch["model"] = self._registry.resolve(named if named is None else str(named))
            if row.body is not None and row.body.get("model") not in (named, None, batch["model"]):
                row = replace(row, fault=f"a batch has one model, and this one's is {batch['model']}")
            if row.body is not None and row.url != batch["endpoint"]:
                row = replace(row, fault=f"its url is {row.url}, and the batch's endpoint is {batch['endpoint']}")
            yield row

    def _can_run(self, batch: ApiObject) -> bool:
        """A batch waits for a server that has its model."""
        with suppress(ModelNotFoundError):
            return not batch["model"] or bool(self._registry.resolve(batch["model"]) == batch["model"])
        return False

    def _work(self, batch: ApiObject) -> None:
        path = self.store.job_path(batch)
        try:
            with database.explained(path), closing(Store(path)) as store:
                batch = self.store.get("batch", batch["id"])  # another server may have finished it meanwhile
                if batch["status"] in ("completed", "failed", "cancelled") or self._run(batch, store):
                    path.unlink()
        except database.LockedError:
            pass  # another server has it
        except (JobError, BusyError, OSError) as error:
            log.warning("%s has stopped, and will be tried again: %s", batch["id"], error)

    def _run(self, batch: ApiObject, store: Store) -> bool:
        """Whether it has ended."""
        id, failure = batch["id"], None
        if not store.facts():
            self.store.update(id, lambda _: _failed(JobError(f"its rows are gone from {store.path}; create it again")))
            return True
        try:
            if batch["status"] != "cancelling":
                self._bind(batch, store)
                self.store.update(id, lambda now: _reached("in_progress") if now["status"] == "validating" else {})
                self._send_rows(batch, store)
        except (JobError, BusyError):
            raise
        except ShoalError as error:
            failure = _failed(error)
        if self._stopping:
            return False
        layout, counts, files = Layout(store.facts()), store.counts(), {}
        for kind, count in (("output", counts.completed), ("error", counts.failed)):
            if count:
                lines = (layout.line(each) for each in store.outcomes() if (each.status == 200) == (kind == "output"))
                file = self.store.add_file(f"{id}_{kind}.jsonl", "batch_output", lines, f"file-{id[6:]}-{kind}")
                files[f"{kind}_file_id"] = file["id"]
        files["request_counts"], ending = asdict(counts), failure or _reached("completed")
        self.store.update(id, lambda now: files | (_reached("cancelled") if now["status"] == "cancelling" else ending))
        return True

    def _bind(self, batch: ApiObject, store: Store) -> None:
        if not batch["model"]:  # every row is bad
            return
        with closing(self._registry.lease(batch["model"], is_background=True)) as lease:
            lease.runner.loaded.result()
            now = identity(lease.runner.model.path, self._registry.options)
        before = store.facts().get("model", now)
        if (changed := [key for key in now if before.get(key) != now[key]]) and store.counts().completed:
            raise ShoalError(
                f"{' and '.join(changed)} changed since the batch began; send the rows that are left as a new one"
            )
        store.note({"model": now})

    def _send_rows(self, batch: ApiObject, store: Store) -> None:
        counts = asdict(store.counts())
        with closing(runner.run(store, self._sender, batch["model"], Settings())) as groups:
            for group in groups:
                if self._stopping:
                    return
                store.finish(group)
                for outcome in group:
                    counts["completed" if outcome.status == 200 else "failed"] += 1
                if self.store.update(batch["id"], lambda _: {"request_counts": counts})["status"] == "cancelling":
                    return


def _reached(status: str) -> ApiObject:
    return {"status": status, f"{status}_at": int(time.time())}


def _failed(error: ShoalError) -> ApiObject:
    return _reached("failed") | {
        "errors": {"object": "list", "data": [{"code": "invalid_batch", "message": str(error)}]}
    }
