"""The line that each request leaves in the log. It never holds the request's text."""

import logging
import re
import secrets
import time

from shoal.service.call import Call

log = logging.getLogger("shoal.requests")

REQUEST_ID = "x-request-id"
_POLLED_PATHS = ("/health", "/v1/health", "/metrics", "/cluster")


class LogEntry:
    def __init__(self, method: str, path: str, offered_id: str | None) -> None:
        """The client's own id is used if it is one plain word, which can't forge a line or a header."""
        self.id = offered_id if offered_id and re.fullmatch(r"[!-~]{1,200}", offered_id) else secrets.token_hex(8)
        self.status = 0  # until the response starts
        self.refusal: dict[str, str] = {}  # why it has no call
        self._method, self._path, self._started_at = method, path, time.perf_counter()

    def write(self, call: Call | None) -> None:
        """The record's `fields` has each part of the line by name."""
        seconds, path = time.perf_counter() - self._started_at, ascii(self._path[:200])[1:-1].replace(" ", "%20")
        details: dict[str, str | int] = {"id": self.id}
        if call and call.caller.key_name:
            details["key"] = call.caller.key_name
        if call and (running := call.running):
            counts = running.counts
            details |= {"model": running.name, "prompt": counts.prompt_tokens, "cached": counts.cached_tokens}
            details |= {"generated": counts.generated_tokens}
            if running.outcome != "done":  # which a stream's status of 200 can't show
                details["outcome"] = running.outcome
        details |= (cause := call.cause if call else self.refusal)
        words = " ".join(
            f"{name}={value!r}" if name == "cause" else f"{name}={value}" for name, value in details.items()
        )
        fields = {"method": self._method, "path": path, "status": self.status, "seconds": round(seconds, 3), **details}
        is_polled = path in _POLLED_PATHS or (self._method == "GET" and path.startswith(("/web/", "/dashboard/")))
        level = logging.DEBUG if is_polled and (not cause or self.status == 503) else logging.INFO
        log.log(level, "%s %s %d %.3fs %s", self._method, path, self.status, seconds, words, extra={"fields": fields})
