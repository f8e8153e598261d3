"""Keeps a model's batch full with a job's rows, and hands their results over in small groups."""

import time
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

from shoal.jobs.calls import Settings, body_of
from shoal.jobs.formats.rows import JobError
from shoal.jobs.job_store import Outcome, Store, Task

HttpResult = tuple[int, dict[str, Any]]  # an HTTP status and its body

_GROUP_SECONDS = 0.25  # between writes to the disk; a crash loses at most this and the rows in flight
_LARGEST_GROUP = 1024
_CUT_OFF = "the answer was cut off before its JSON was complete; raise --max-tokens, or bound the schema's strings"


class Sender(Protocol):
    def send(self, url: str, body: dict[str, Any]) -> Future[HttpResult]:
        """It waits out whatever may pass, so its answer is final. Cancelling the future cancels the work."""

    def concurrency(self) -> int:
        """How many rows keep every replica's batch full."""


def run(store: Store, sender: Sender, model: str, settings: Settings) -> Generator[list[Outcome]]:
    """Yields a few times a second, with whatever has finished. The caller stores it. Closing cancels the rest."""
    tasks, seed = store.pending(), store.facts()["seed"]
    flights: dict[Future[HttpResult], Task] = {}
    try:
        is_drained = False
        while flights or not is_drained:
            group: list[Outcome] = []
            deadline, concurrency = time.monotonic() + _GROUP_SECONDS, sender.concurrency()
            while (flights or not is_drained) and len(group) < _LARGEST_GROUP and time.monotonic() < deadline:
                if is_drained or len(flights) >= concurrency:
                    for future in wait(flights, deadline - time.monotonic(), FIRST_COMPLETED).done:
                        group.append(_outcome(flights.pop(future), *future.result(), settings))
                elif not (task := next(tasks, None)):
                    is_drained = True
                elif task.fault:
                    group.append(Outcome.refusal(task, task.fault))
                else:
                    try:
                        flights[sender.send(task.url, body_of(task, model, settings, seed))] = task
                    except JobError as error:
                        group.append(Outcome.refusal(task, str(error)))
            yield group
    finally:
        for future in flights:
            future.cancel()


def _outcome(task: Task, status: int, body: dict[str, Any], settings: Settings) -> Outcome:
    body.pop("timings", None)
    reasons = [choice["finish_reason"] for choice in body.get("choices", ())]
    if settings.json_schema is not None and ("length" in reasons or body.get("status") == "incomplete"):
        status, body = 422, body | {"error": {"message": _CUT_OFF, "type": "incomplete_answer"}}
    return Outcome(task.line, task.source, status, body)
