"""Drops a connection that stalls. uvicorn itself times only the silence after a response."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shoal.api.responses import error_response
from shoal.service.errors import ErrorReply

STALL_SECONDS = 30.0

_MIN_BYTES_PER_SECOND = 1024  # a slower request runs out of time too, or a byte now and then would hold it open
_MAX_HEAD_BYTES = 1 << 20
_SHUTDOWN_SECONDS = 1.0  # for the rest of a request that is on its way


class TimedConnection(HttpToolsProtocol):
    """The clock runs only while the server waits for the client, so an answer may take as long as it needs."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes: int | None = None  # while a request's line and headers arrive
        self._unsent, self._is_draining = 0, False
        self._drop_at = self.loop.time() + STALL_SECONDS
        self._timer = self.loop.call_later(STALL_SECONDS / 6, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        self._drop_at = min(self._drop_at + len(data) / _MIN_BYTES_PER_SECOND, self.loop.time() + STALL_SECONDS)
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response(f"the headers are larger than the limit of {_MAX_HEAD_BYTES:,} bytes")

    def shutdown(self) -> None:
        super().shutdown()
        self._is_draining = True
        self.loop.call_later(_SHUTDOWN_SECONDS, self._drop_if_incomplete)

    def _drop_if_incomplete(self) -> None:
        if self._awaits_body():
            self._drop(ErrorReply(503, "the server is shutting down; send the request again"))

    def _awaits_body(self) -> bool:
        return bool(self.cycle and self.cycle.more_body and not self.cycle.response_complete and not self.pipeline)

    def _is_stalled(self) -> bool:
        unsent, self._unsent = self._unsent, self.transport.get_write_buffer_size()
        if self._unsent:  # a client may pause its stream, but not hold up the connection's end
            return unsent == self._unsent and (self._is_draining or self.transport.is_closing())
        if self.cycle is None or self.cycle.response_complete:
            return self.timeout_keep_alive_task is None
        return self._awaits_body() and not self.flow.read_paused

    def _check(self) -> None:
        self._timer = self.loop.call_later(STALL_SECONDS / 6, self._check)
        if not self._is_stalled():
            self._drop_at = self.loop.time() + STALL_SECONDS
        elif self.loop.time() >= self._drop_at:
            self._drop(ErrorReply(408, f"the body stopped arriving for {STALL_SECONDS:.0f} s; send the request again"))

    def _drop(self, error: ErrorReply) -> None:
        if self._awaits_body() and not self.cycle.response_started and not self.transport.is_closing():
            response = error_response(error, self.cycle.scope["path"])
            headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
            self.transport.write(
                b"HTTP/1.1 %d \r\n%bconnection: close\r\n\r\n" % (error.status, headers) + response.body
            )
        self.transport.abort()
