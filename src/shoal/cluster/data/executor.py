"""The head's end of a pipeline or a tensor group: it sends steps to the stages, and reads their replies."""

import itertools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from shoal._errors import ClusterError, ShoalError
from shoal.backends.contract import CacheLayout, DiskTier, ExecutorLostError, OnDisk, Span, SpanResult
from shoal.cluster.data.channel import Connection, Credentials, FrameSender, LinkError, wait
from shoal.cluster.data.route import Command, Route, StageCrash, StageReply, Step, pack, unpack


@dataclass
class _PendingReply:
    is_step: bool  # one stage replies to a step, and all to a command
    future: Future[Any] = field(default_factory=Future)
    values: dict[int, Any] = field(default_factory=dict)  # by position


class ChainExecutor:
    """An `Executor` over one or more nodes. Its methods are thread-safe, and never wait for the network."""

    def __init__(
        self,
        route: Route,
        layout: CacheLayout,
        speed: float,
        on_change: Callable[[], None],
        on_disk: OnDisk | None = None,
    ) -> None:
        """`on_change` is called once `is_connected` or `fault` is set."""
        self.layout, self.speed, self.depth = layout, speed, route.depth
        self.on_disk = on_disk
        self.hosts = [host for host, _ in route.addresses]  # by position
        self.disk: DiskTier | None = None
        self.is_connected = False
        self.fault: tuple[int, Exception] | None = None  # the position of the stage that failed, and its error
        self._route, self._on_change = route, on_change
        self._connections: list[Connection] = []
        self._senders: list[FrameSender] = []
        self._ids, self._is_lost = itertools.count(), False
        self._pending: dict[int, _PendingReply] = {}
        self._lock = threading.Lock()  # so all ranks get the messages in one order, and no future resolves twice

    def connect(self, credentials: Credentials) -> None:
        """Nothing may be submitted until `is_connected`."""
        threading.Thread(target=self._run, args=(credentials,), name="shoal-replies", daemon=True).start()

    def submit(self, spans: Sequence[Span]) -> Future[list[SpanResult]]:
        return self._send(Step(next(self._ids), spans))

    def call(self, command: Callable[[Any], object]) -> Future[list[Any]]:
        """Run a picklable `command(worker)` on every stage, in order with the steps. Any error aborts the chain."""
        return self._send(Command(next(self._ids), command))

    def abort(self) -> None:
        """Fail the steps in flight, and all later ones, with `ExecutorLostError`."""
        with self._lock:
            self._is_lost, pending, self._pending = True, self._pending, {}
            connections, self._connections, self._senders = self._connections, [], []
        for connection in connections:
            connection.abort()
        for each in pending.values():
            each.future.set_exception(ExecutorLostError())

    def _send(self, message: Step | Command) -> Future[Any]:
        frame, pending = pack(message), _PendingReply(isinstance(message, Step))
        with self._lock:
            if self._is_lost:
                pending.future.set_exception(ExecutorLostError())
            else:
                self._pending[message.id] = pending
                for sender in self._senders:
                    sender.send(frame)
        return pending.future

    def _run(self, credentials: Credentials) -> None:
        route, position = self._route, 0
        positions = range(len(route.addresses))
        try:
            steps = [route.dial_from_head(at, "steps", credentials) for at in positions if route.is_fed_by_head(at)]
            replies = [route.dial_from_head(at, "replies", credentials) for at in positions]
            with self._lock:
                self._connections, self._senders = steps + replies, [*map(FrameSender, steps)]
            self.is_connected = True
            self._on_change()
            while not self._is_lost:
                wait(replies, [])
                for position in positions:
                    while (data := replies[position].read()) is not None:
                        self._handle(position, unpack(data))
        except Exception as error:
            if not self._is_lost:
                cause = LinkError(position, str(error)) if isinstance(error, OSError) else error
                self.fault = cause.peer if isinstance(cause, LinkError) else position, cause
        self.abort()
        self._on_change()

    def _handle(self, position: int, reply: StageReply | StageCrash) -> None:
        if isinstance(reply, StageCrash):
            raise ClusterError(reply.error)
        with self._lock:
            if not (pending := self._pending.get(reply.id)):
                return
            pending.values[position] = reply.value
            if not pending.is_step and len(pending.values) < len(self._route.addresses):
                return
            del self._pending[reply.id]
        if not pending.is_step:
            pending.future.set_result([pending.values[each] for each in sorted(pending.values)])
        elif isinstance(reply.value, str):
            pending.future.set_exception(ShoalError(reply.value))
        else:
            pending.future.set_result(reply.value)
