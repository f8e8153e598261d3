"""The Ray actor that runs on each machine. Its methods only dispatch: each stage computes on a thread of its own."""

import json
import os
import pickle
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
import ray

from shoal import _host
from shoal._errors import ClusterError
from shoal.backends import select
from shoal.backends.contract import Span
from shoal.checkpoints.tensor import FileTensor
from shoal.cluster.control.bootstrap import handshake
from shoal.cluster.control.bootstrap.ray_process import NODE_VARIABLE, NodeOptions
from shoal.cluster.control.planner import Offer
from shoal.cluster.control.speed import measure_speed
from shoal.cluster.data import transfer
from shoal.cluster.data.head_files import HeadFiles
from shoal.cluster.data.identity import FileIdentity
from shoal.cluster.data.messages import NodeActor, Payload, pack_step, unpack_step
from shoal.cluster.data.stage_worker import Assignment, StageWorker
from shoal.cluster.status import NodeStatus, this_machine

SILENCE_SECONDS = 7.0  # a node that doesn't reply for this long counts as unreachable

# Threads for each kind of call, so that slow ones hold up no others. An asynchronous actor costs more for each call.
CONCURRENCY_GROUPS = {"push": 1, "results": 16, "watch": 2, "files": 8}


@dataclass(frozen=True)
class LiveChains:
    """The chains that should exist.

    Ray's calls can arrive out of order, so it says nothing about a chain that is newer than `newest_id`.
    """

    ids: frozenset[int]
    newest_id: int

    def is_retired(self, chain_id: int) -> bool:
        return chain_id <= self.newest_id and chain_id not in self.ids


@dataclass(frozen=True)
class NodeReport:
    status: NodeStatus
    offers: tuple[Offer, ...]  # its own back end, and then any that `auto` may fall back to
    broken_links: frozenset[int]  # chains whose next stage doesn't answer this node


class Node:
    """Holds this machine's stages, by chain id. The head calls `versions`, then `start`, then the rest."""

    def __init__(self, id: str, address: str, head_options: NodeOptions | None) -> None:
        self._id, self._address, self._is_head = id, address, head_options is not None
        self._options = head_options or NodeOptions(**json.loads(os.environ.get(NODE_VARIABLE, "{}")))
        self._stages: dict[int, StageWorker] = {}
        self._results: dict[int, dict[int, Future[bytes]]] = {}
        self._links: dict[int, _LinkMonitor] = {}
        self._closing: list[Future[None]] = []
        self._fetched_bytes = 0
        self._lock = threading.Lock()
        sys.setswitchinterval(0.0005)  # a step's threads would otherwise wait up to 5 ms for the GIL

    def versions(self) -> dict[str, str]:
        return handshake.versions()

    def start(self) -> None:
        self._runtime = select.choose(self._options)
        self._runtimes = {self._runtime.name: self._runtime}
        if self._runtime.can_fall_back:
            self._runtimes["cpu"] = select.fall_back(self._options, "for a model that doesn't suit the accelerator")
        self._speeds = {name: measure_speed(runtime) for name, runtime in self._runtimes.items()}
        self._baseline_rss, self._device_bytes = psutil.Process().memory_info().rss, self._runtime.device_memory()

    @ray.method(concurrency_group="watch")
    def report(self, live_chains: LiveChains) -> NodeReport:
        self._close_retired(live_chains)
        held_by_stages = max(0, psutil.Process().memory_info().rss - self._baseline_rss)
        on_host, offers = _host.free_memory() + held_by_stages, []
        for name, runtime in self._runtimes.items():
            free = self._device_bytes if self._device_bytes and runtime is self._runtime else on_host
            offers.append(Offer(name, runtime.device, min(free, self._options.memory or free), self._speeds[name]))
        status = this_machine(
            id=self._id,
            address=self._address,
            is_head=self._is_head,
            runtime=self._runtime,
            memory=offers[0].memory,
            stages=[stage.status() for stage in list(self._stages.values())],
        )
        broken_links = frozenset(chain_id for chain_id, link in list(self._links.items()) if link.is_broken())
        status = replace(status, fetched_bytes=self._fetched_bytes, speed=offers[0].speed)
        return NodeReport(status, tuple(offers), broken_links)

    def fetch(self, assignment: Assignment, head: NodeActor) -> None:
        stage = StageWorker(assignment, self._runtimes[assignment.backend], self._count_fetched)
        with self._lock:
            self._stages[assignment.chain_id] = stage
            fetched = stage.fetch(None if self._is_head else HeadFiles(head, assignment.files))
        fetched.result()

    def load(self, chain_id: int, live_chains: LiveChains, successor: NodeActor | None) -> None:
        """Load a fetched stage, once the stages that it replaces have freed their memory."""
        self._close_retired(live_chains)
        wait(self._closing[:])

        def deliver(step_id: int, spans: Sequence[Span], payload: Payload) -> None:
            if successor:
                successor.push.remote(pack_step(chain_id, step_id, spans, payload))
            else:
                self._result_future(chain_id, step_id).set_result(pickle.dumps(payload))

        with self._lock:
            loaded, self._results[chain_id] = self._stages[chain_id].load(deliver), {}
            if successor:
                self._links[chain_id] = _LinkMonitor(successor)
        loaded.result()

    @ray.method(concurrency_group="push")
    def push(self, message: bytes) -> None:
        self._enqueue(message)

    @ray.method(concurrency_group="results")
    def result(self, chain_id: int, step_id: int) -> bytes:
        return self._wait_for_result(chain_id, step_id)

    @ray.method(concurrency_group="results")
    def step(self, message: bytes) -> bytes:
        """`push` and `result` in one call, for a chain of one stage."""
        return self._wait_for_result(*self._enqueue(message))

    @ray.method(concurrency_group="watch")
    def ping(self) -> None:
        pass

    @ray.method(concurrency_group="files")
    def read(self, tensor: FileTensor, start: int) -> bytes:
        return transfer.read_chunk(tensor, start)

    @ray.method(concurrency_group="files")
    def digest(self, tensor: FileTensor, identity: FileIdentity | None) -> str:
        return transfer.digest(tensor, identity)

    def _enqueue(self, message: bytes) -> tuple[int, int]:
        chain_id, step_id, spans, payload = unpack_step(message)
        with self._lock:
            if stage := self._stages.get(chain_id):
                stage.push(step_id, spans, payload)
        return chain_id, step_id

    def _result_future(self, chain_id: int, step_id: int) -> Future[bytes]:
        with self._lock:
            return self._results[chain_id].setdefault(step_id, Future())

    def _wait_for_result(self, chain_id: int, step_id: int) -> bytes:
        result = self._result_future(chain_id, step_id).result()
        with self._lock:
            self._results.get(chain_id, {}).pop(step_id, None)
        return result

    def _count_fetched(self, size: int) -> None:
        self._fetched_bytes += size

    def _close_retired(self, live_chains: LiveChains) -> None:
        with self._lock:
            self._closing = [future for future in self._closing if not future.done()]
            for chain_id in list(filter(live_chains.is_retired, self._stages)):
                self._closing.append(self._stages.pop(chain_id).close())
                self._links.pop(chain_id, None)
                for waiter in self._results.pop(chain_id, {}).values():
                    with suppress(InvalidStateError):
                        waiter.set_exception(ClusterError("the stage has closed"))


class _LinkMonitor:
    """Pings the next stage's node, to detect a broken link between two nodes that can both still reach the head."""

    def __init__(self, other: NodeActor) -> None:
        self._other = other
        self._ping()

    def _ping(self) -> None:
        self._sent_at, self._reply = time.monotonic(), self._other.ping.remote().future()

    def is_broken(self) -> bool:
        if self._reply.done() and not self._reply.exception():
            self._ping()
        return (
            bool(self._reply.done() and self._reply.exception()) or time.monotonic() - self._sent_at > SILENCE_SECONDS
        )
