"""The Ray actor that stands for a machine. Its event loop only routes; each stage has a thread of its own."""

import asyncio
import json
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

import psutil
import ray

from shoal import _host
from shoal._errors import ClusterError
from shoal.backends import select
from shoal.backends.contract import Span
from shoal.checkpoints.tensor import FileTensor
from shoal.cluster import door, transfer
from shoal.cluster.hosted import Assignment, HostedStage, Payload
from shoal.cluster.runtime import NODE_VARIABLE, NodeOptions
from shoal.cluster.speed import measure_speed
from shoal.cluster.status import NodeStatus, this_machine

Handle = Any  # Ray's handle of a `Node`

LINK_SECONDS = 7.0  # without an answer, the other side is gone

_PIECES_IN_FLIGHT = 4


@dataclass(frozen=True)
class Roll:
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
        self._results: dict[int, defaultdict[int, asyncio.Future[Payload]]] = {}
        self._links: dict[int, _Link] = {}
        self._closing: list[Future[None]] = []
        self._fetched = 0
        sys.setswitchinterval(0.0005)

    async def versions(self) -> dict[str, str]:
        return door.versions()

    async def start(self) -> None:
        self._runtime = await asyncio.to_thread(select.choose, self._options)
        self._speed = await asyncio.to_thread(measure_speed, self._runtime)
        self._own_bytes = psutil.Process().memory_info().rss

    async def report(self, roll: Roll) -> Report:
        self._prune(roll)
        free = _host.free_memory() + max(0, psutil.Process().memory_info().rss - self._own_bytes)
        status = this_machine(
            id=self._id,
            address=self._address,
            is_head=self._is_head,
            backend=self._runtime.name,
            threads=self._runtime.threads,
            memory=min(free, self._options.memory or free),
            stages=[stage.status() for stage in self._stages.values()],
        )
        blocked = frozenset(chain for chain, link in self._links.items() if link.is_blocked())
        return Report(replace(status, fetched_bytes=self._fetched, speed=self._speed), blocked)

    async def fetch(self, assignment: Assignment, head: Handle) -> None:
        stage = self._stages[assignment.chain] = HostedStage(assignment, self._runtime, self._count)
        await asyncio.wrap_future(stage.fetch(None if self._is_head else _HeadFiles(head)))

    async def open(self, chain: int, roll: Roll, following: Handle | None) -> None:
        """Load a fetched stage, once those that it replaces have given their memory back."""
        self._prune(roll)
        await asyncio.gather(*map(asyncio.wrap_future, self._closing), return_exceptions=True)
        loop, stage = asyncio.get_running_loop(), self._stages[chain]
        results = self._results[chain] = defaultdict(loop.create_future)
        if following:
            self._links[chain] = _Link(following)

        def deliver(number: int, spans: Sequence[Span], payload: Payload) -> None:
            if following:
                following.push.remote(chain, number, spans, payload)
            else:
                loop.call_soon_threadsafe(lambda: results[number].set_result(payload))

        await asyncio.wrap_future(stage.open(deliver))

    async def push(self, chain: int, number: int, spans: Sequence[Span], payload: Payload) -> None:
        if stage := self._stages.get(chain):
            stage.push(number, spans, payload)

    async def result(self, chain: int, number: int) -> Payload:
        results = self._results[chain]
        try:
            return await results[number]
        finally:
            del results[number]

    async def ping(self) -> None:
        pass

    async def read(self, tensor: FileTensor, start: int) -> bytes:
        return await asyncio.to_thread(transfer.read_piece, tensor, start)

    async def digest(self, tensor: FileTensor) -> str:
        return await asyncio.to_thread(transfer.digest, tensor)

    def _count(self, size: int) -> None:
        self._fetched += size

    def _prune(self, roll: Roll) -> None:
        self._closing = [future for future in self._closing if not future.done()]
        for chain in [chain for chain in self._stages if chain <= roll.newest and chain not in roll.live]:
            self._closing.append(self._stages.pop(chain).close())
            self._links.pop(chain, None)
            for waiter in self._results.pop(chain, {}).values():
                if not waiter.done():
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
