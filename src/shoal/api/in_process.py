"""Sends a job's rows to the application's own routes, with no socket, so rows behave exactly as requests do."""

import asyncio
import json
import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from starlette.types import ASGIApp, Message

from shoal.api.access import Access
from shoal.api.app import create_app
from shoal.engine.hosting.registry import Registry
from shoal.jobs.runner import HttpResult

log = logging.getLogger(__name__)

_ATTEMPTS = 3  # for a row that gets a 500; a 429 or 503 is retried without limit
_RETRY_SECONDS = 1.0


class InProcessSender:
    """Posts a job's rows to the ASGI application. Call it from any thread but the event loop's."""

    def __init__(self, app: ASGIApp, registry: Registry, loop: asyncio.AbstractEventLoop, key_name: str = "") -> None:
        self._app, self._registry, self._loop, self._key_name = app, registry, loop, key_name
        self._warned_at = -60.0

    def concurrency(self) -> int:
        nodes = len(self._registry.cluster.nodes()) if self._registry.cluster else 1
        served = [model.options.parallel for model in self._registry.names.served.values()]
        return max([self._registry.options.parallel, *served]) * (max(nodes, 1) + 1)

    def send(self, url: str, body: dict[str, Any]) -> Future[HttpResult]:
        return asyncio.run_coroutine_threadsafe(self._post_with_retries(url, json.dumps(body).encode()), self._loop)

    async def _post_with_retries(self, url: str, body: bytes) -> HttpResult:
        failures = 0
        while True:
            status, response = await self._post(url, body)
            failures += status == 500
            if status not in (429, 500, 503) or failures == _ATTEMPTS:
                return status, response
            if status == 503 and time.monotonic() - self._warned_at > 60:
                self._warned_at = time.monotonic()
                log.warning("the job is waiting: %s", response["error"]["message"])
            await asyncio.sleep(_RETRY_SECONDS)

    async def _post(self, url: str, body: bytes) -> HttpResult:
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def collect(message: Message) -> None:
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": [], "shoal.job": True}
        await self._app(scope | {"shoal.key_name": self._key_name}, incoming.get, collect)
        return sent[0]["status"], json.loads(b"".join(message.get("body", b"") for message in sent))


@contextmanager
def without_server(registry: Registry) -> Iterator[InProcessSender]:
    """Run the application on a background event loop, without listening on a socket."""
    loop, app = asyncio.new_event_loop(), create_app(registry, Access(), threading.Event(), lambda: False)
    stopped = asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stopped.wait())

    thread = threading.Thread(target=run, name="shoal-rows", daemon=True)
    thread.start()
    try:
        yield InProcessSender(app, registry, loop)
    finally:
        loop.call_soon_threadsafe(stopped.set)
        thread.join()
