"""The Ray actor that stands for a machine. Its calls only route; each stage has a thread of its own."""

import json
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import psutil
import ray

from shoal import _host
from shoal._errors import ClusterError
from shoal.backends import select
from shoal.backends.contract import Span
from shoal.checkpoints.tensor import FileTensor
from shoal.cluster.control.bootstrap import handshake
from shoal.cluster.control.bootstrap.ray_process import NODE_VARIABLE, NodeOptions
from shoal.cluster.control.speed import measure_speed
from shoal.cluster.data import transfer
from shoal.cluster.data.stage_worker import Assignment, HostedStage, Payload
from shoal.cluster.status import NodeStatus, this_machine

Handle = Any  # Ray's handle of a `Node`

LINK_SECONDS = 7.0  # without an answer, the other side is gone

# Threads for each kind of call, so that slow ones hold up no others. An asynchronous actor costs more for each call.
THREADS = {"push": 1, "results": 16, "watch": 2, "files": 8}

_PIECES_IN_FLIGHT = 4


def pack(chain: int, number: int, spans: Sequence[Span], payload: Payload) -> bytes:
    """Ray passes bytes as they are, which is several times quicker than its own pickling."""
    return pickle.dumps((chain, number, spans, payload), pickle.HIGHEST_PROTOCOL)


@dataclass(frozen=True)
class LiveChains:
    """The chains that should exist, of those numbered up to `newest`. Calls can overtake each other, and this can't."""

    live: frozenset[int]
    newest: int


@dataclass(frozen=True)
class Report:
    status: NodeStatus
    blocked: frozenset[int]  # chains whose next stage doesn't answer this node


class Node:
    def __init__(self, id: str, address: str, head_options: NodeOptions | None) -> None:
        self._id, self._address, self._is_head = id, address, head_options is not None
        self._options = head_options or NodeOptions(**json.loads(os.environ.get(NODE_VARIABLE, "{}")))
        self._stages: dict[int, HostedStage] = {}
        self._results: dict[int, dict[int, Future[bytes]]] = {}
        self._links: dict[int, _Link] = {}
        self._closing: list[Future[None]] = []
        self._fetched = 0
        self._lock = threading.Lock()
        sys.setswitchinterval(0.0005)

    def versions(self) -> dict[str, str]:
        return handshake.versions()

    def start(self) -> None:
        self._runtime = select.choose(self._options)
        self._speed = measure_speed(self._runtime)
        self._own_bytes, self._device_bytes = psutil.Process().memory_info().rss, self._runtime.device_memory()

    @ray.method(concurrency_group="watch")
    def report(self, roll: LiveChains) -> Report:
        self._prune(roll)
        free = self._device_bytes or _host.free_memory() + max(0, psutil.Process().memory_info().rss - self._own_bytes)
        status = this_machine(
            id=self._id,
            address=self._address,
            is_head=self._is_head,
            runtime=self._runtime,
            memory=min(free, self._options.memory or free),
            stages=[stage.status() for stage in list(self._stages.values())],
        )
        blocked = frozenset(chain for chain, link in list(self._links.items()) if link.is_blocked())
        return Report(replace(status, fetched_bytes=self._fetched, speed=self._speed), blocked)

    def fetch(self, assignment: Assignment, head: Handle) -> None:
        stage = HostedStage(assignment, self._runtime, self._count)
        with self._lock:
            self._stages[assignment.chain] = stage
            fetched = stage.fetch(None if self._is_head else _HeadFiles(head))
        fetched.result()

    def open(self, chain: int, roll: LiveChains, following: Handle | None) -> None:
        """Load a fetched stage, once those that it replaces have given their memory back."""
        self._prune(roll)
        wait(self._closing[:])

        def deliver(number: int, spans: Sequence[Span], payload: Payload) -> None:
            if following:
                following.push.remote(pack(chain, number, spans, payload))
            else:
                self._result(chain, number).set_result(pickle.dumps(payload))

        with self._lock:
            opened, self._results[chain] = self._stages[chain].open(deliver), {}
            if following:
                self._links[chain] = _Link(following)
        opened.result()

    @ray.method(concurrency_group="push")
    def push(self, message: bytes) -> None:
        self._accept(message)

    @ray.method(concurrency_group="results")
    def result(self, chain: int, number: int) -> bytes:
        return self._collect(chain, number)

    @ray.method(concurrency_group="results")
    def step(self, message: bytes) -> bytes:
        """Both, for a chain of one."""
        return self._collect(*self._accept(message))

    @ray.method(concurrency_group="watch")
    def ping(self) -> None:
        pass

    @ray.method(concurrency_group="files")
    def read(self, tensor: FileTensor, start: int) -> bytes:
        return transfer.read_piece(tensor, start)

    @ray.method(concurrency_group="files")
    def digest(self, tensor: FileTensor) -> str:
        return transfer.digest(tensor)

    def _accept(self, message: bytes) -> tuple[int, int]:
        chain, number, spans, payload = pickle.loads(message)
        with self._lock:
            if stage := self._stages.get(chain):
                stage.push(number, spans, payload)
        return chain, number

    def _result(self, chain: int, number: int) -> Future[bytes]:
        with self._lock:
            return self._results[chain].setdefault(number, Future())

    def _collect(self, chain: int, number: int) -> bytes:
        result = self._result(chain, number).result()
        with self._lock:
            self._results.get(chain, {}).pop(number, None)
        return result

    def _count(self, size: int) -> None:
        self._fetched += size

    def _prune(self, roll: LiveChains) -> None:
        with self._lock:
            self._closing = [future for future in self._closing if not future.done()]
            for chain in [chain for chain in self._stages if chain <= roll.newest and chain not in roll.live]:
                self._closing.append(self._stages.pop(chain).close())
                self._links.pop(chain, None)
                for waiter in self._results.pop(chain, {}).values():
                    with suppress(InvalidStateError):
                        waiter.set_exception(ClusterError("the stage has closed"))


class _Link:
    """Notices a break between two nodes that both still hear the head."""

    def __init__(self, other: Handle) -> None:
        self._other = other
        self._ask()

    def _ask(self) -> None:
        self._asked_at, self._answer = time.monotonic(), self._other.ping.remote().future()

    def is_blocked(self) -> bool:
        if self._answer.done() and not self._answer.exception():
            self._ask()
        return (
            bool(self._answer.done() and self._answer.exception()) or time.monotonic() - self._asked_at > LINK_SECONDS
        )


class _HeadFiles:
    def __init__(self, head: Handle) -> None:
        self._head = head
        self._digests: dict[FileTensor, Any] = {}

    def read(self, tensor: FileTensor, start: int) -> Iterator[bytes]:
        self._digests[tensor] = self._head.digest.remote(tensor)
        coming: deque[Any] = deque()
        for at in range(start, tensor.size, transfer.PIECE):
            coming.append(self._head.read.remote(tensor, at))
            if len(coming) == _PIECES_IN_FLIGHT:
                yield ray.get(coming.popleft())
        while coming:
            yield ray.get(coming.popleft())

    def digest(self, tensor: FileTensor) -> str:
        return str(ray.get(self._digests.pop(tensor)))
