"""Keeps a model's batch full with a job's rows, and yields their results in small groups."""

import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

from shoal.jobs.crashes import FATAL_MESSAGE, CrashWatch
from shoal.jobs.formats.pictures import name_picture
from shoal.jobs.formats.rows import JobError
from shoal.jobs.request_body import JobSettings, build_request
from shoal.jobs.storage.job_store import JobStore, PendingRow, RowResult

HttpResult = tuple[int, dict[str, Any]]  # an HTTP status and its body

_GROUP_SECONDS = 0.25  # between writes to the disk; a crash loses at most this and the rows in flight
_MAX_GROUP_ROWS = 1024
_SUSPECTS_TURN = threading.Lock()  # so that one job's row isn't blamed for another's
_TRUNCATED_MESSAGE = (
    "the answer was cut off before its JSON was complete; raise --max-tokens, or bound the schema's strings"
)


class Sender(Protocol):
    """Sends requests to the API's routes."""

    def send(self, url: str, body: dict[str, Any]) -> Future[HttpResult]:
        """Retries temporary failures, so the result is final. Cancelling the future cancels the work."""

    def concurrency(self) -> int:
        """How many requests in flight keep every replica's batch full."""


def run(
    store: JobStore, sender: Sender, model: str, settings: JobSettings, limit: int | None = None
) -> Generator[list[RowResult]]:
    """Yields a few times a second, with whatever has finished. The caller stores it. Closing cancels the rest."""
    rows, seed, crashes = store.pending(limit), store.metadata()["seed"], CrashWatch(store, limit)
    send = partial(_send, sender=sender, model=model, settings=settings, seed=seed)
    with crashes.watching():
        if crashes.has_suspects:
            while not _SUSPECTS_TURN.acquire(timeout=_GROUP_SECONDS):
                yield []
            try:
                for row in islice(rows, sender.concurrency()):
                    crashes.mark(row, alone=True)
                    yield from (
                        [[RowResult.rejected(row, FATAL_MESSAGE)]] if crashes.is_fatal(row) else send(iter([row]))
                    )
            finally:
                _SUSPECTS_TURN.release()
        if first := next(rows, None):
            crashes.mark(first, alone=False)
            yield from send(chain([first], rows))


def _send(
    rows: Iterator[PendingRow], *, sender: Sender, model: str, settings: JobSettings, seed: int
) -> Generator[list[RowResult]]:
    in_flight: dict[Future[HttpResult], PendingRow] = {}
    try:
        all_sent = False
        while in_flight or not all_sent:
            group: list[RowResult] = []
            deadline, concurrency = time.monotonic() + _GROUP_SECONDS, sender.concurrency()
            while (in_flight or not all_sent) and len(group) < _MAX_GROUP_ROWS and time.monotonic() < deadline:
                if all_sent or len(in_flight) >= concurrency:
                    for future in wait(in_flight, deadline - time.monotonic(), FIRST_COMPLETED).done:
                        group.append(_row_result(in_flight.pop(future), *future.result(), settings))
                elif not (row := next(rows, None)):
                    all_sent = True
                elif row.error:
                    group.append(RowResult.rejected(row, row.error))
                else:
                    try:
                        in_flight[sender.send(*build_request(row, model, settings, seed))] = row
                    except JobError as error:
                        group.append(RowResult.rejected(row, str(error)))
            yield group
    finally:
        for future in in_flight:
            future.cancel()


def _row_result(row: PendingRow, status: int, body: dict[str, Any], settings: JobSettings) -> RowResult:
    body.pop("timings", None)
    if settings.picture_folder and status != 200:
        body["error"]["message"] = name_picture(body["error"]["message"], row.body)
    result = RowResult(row.line, row.source, status, body)
    if settings.json_schema is not None and result.is_cut_off:
        error = {"message": _TRUNCATED_MESSAGE, "type": "incomplete_answer"}
        return replace(result, status=422, body=body | {"error": error})
    return result
