"""The Ray actor that runs on each machine. Its methods only dispatch: each stage computes on a thread of its own."""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import Any

import psutil
import ray

from shoal import _host
from shoal.backends import select
from shoal.backends.speed import measure_speed
from shoal.checkpoints.excerpt import Excerpt
from shoal.cluster.control.bootstrap import handshake
from shoal.cluster.control.bootstrap.ray_process import NODE_VARIABLE, tls_files
from shoal.cluster.control.costs import Link, NodeSpeed
from shoal.cluster.control.measurements import answer_probe, measure_link
from shoal.cluster.control.planner import Offer
from shoal.cluster.data import transfer
from shoal.cluster.data.channel import Address, ChannelEndpoint, Credentials
from shoal.cluster.data.route import Route, StageLinks
from shoal.cluster.data.stage_worker import Assignment, StageWorker
from shoal.cluster.data.transfer import CHUNK_BYTES, FileIdentity, SourceFiles, make_paths_portable
from shoal.cluster.status import NodeStatus, local_node_status
from shoal.options import ComputeOptions

ActorHandle = Any  # Ray's handle to a `NodeActor`

_MEMORY_SECONDS = 3  # between readings of free memory, each of which takes a core from a stage for a millisecond or two

# Threads for each kind of call, so that slow ones hold up no others. An asynchronous actor costs more for each call.
CONCURRENCY_GROUPS = {"watch": 2, "files": 8}

_CHUNKS_IN_FLIGHT = 4


@dataclass(frozen=True)
class LiveChains:
    """The chains that should exist.

    Ray's calls can arrive out of order, so this says nothing about a chain that is newer than `newest_id`.
    """

    ids: frozenset[int]
    newest_id: int

    def is_retired(self, chain_id: int) -> bool:
        return chain_id <= self.newest_id and chain_id not in self.ids


@dataclass(frozen=True)
class NodeReport:
    status: NodeStatus
    offers: tuple[Offer, ...]  # the node's own back end, and then any that `auto` may fall back to
    channel: Address  # where the node listens for its stages' connections
    broken_links: Mapping[int, int]  # by chain, the position of a stage that doesn't answer this node


class NodeActor:
    """Holds this machine's stages, by chain id. The head calls `versions`, then `start`, then the rest."""

    def __init__(self, id: str, address: str, head_options: ComputeOptions | None) -> None:
        self._id, self._address, self._is_head = id, address, head_options is not None
        self._options = head_options or ComputeOptions(**json.loads(os.environ.get(NODE_VARIABLE, "{}")))
        self._stages: dict[int, StageWorker] = {}
        self._closing: list[Future[None]] = []
        self._fetched_bytes = self._host_bytes = 0
        self._host_bytes_expire_at = 0.0
        self._lock = threading.Lock()
        make_paths_portable()
        sys.setswitchinterval(0.0005)  # a step's threads would otherwise wait up to 5 ms for the GIL

    def versions(self) -> dict[str, str]:
        return handshake.versions()

    def start(self, channel_key: bytes) -> None:
        self._endpoint = ChannelEndpoint(self._address, Credentials(channel_key, tls_files()))
        self._endpoint.serve("probe", answer_probe)
        self._runtime = select.choose(self._options)
        self._runtimes = {self._runtime.name: self._runtime}
        if self._runtime.can_fall_back:
            fallback = select.fall_back(self._options, "for a model that doesn't suit the accelerator")
            self._runtimes[fallback.name] = fallback
        memory = self._options.capped(_host.free_memory() // 2)
        self._speeds = {name: NodeSpeed(*measure_speed(runtime, memory)) for name, runtime in self._runtimes.items()}
        self._baseline_rss, self._device_bytes = psutil.Process().memory_info().rss, self._runtime.device_memory()

    @ray.method(concurrency_group="watch")
    def report(self, live_chains: LiveChains) -> NodeReport:
        self._close_retired(live_chains)
        on_host, offers = self._host_memory(), []
        for name, runtime in self._runtimes.items():
            free = self._device_bytes if self._device_bytes and runtime is self._runtime else on_host
            offers.append(Offer(name, runtime.device, self._options.capped(free), self._speeds[name]))
        status = local_node_status(
            id=self._id,
            address=self._address,
            is_head=self._is_head,
            runtime=self._runtime,
            memory=offers[0].memory,
            stages=[stage.status() for stage in list(self._stages.values())],
        )
        peers = {chain_id: stage.broken_peer() for chain_id, stage in list(self._stages.items())}
        broken_links = {chain_id: peer for chain_id, peer in peers.items() if peer is not None}
        speed = offers[0].speed
        status = replace(
            status, fetched_bytes=self._fetched_bytes, speed=speed.multiply, memory_bandwidth=speed.bandwidth
        )
        return NodeReport(status, tuple(offers), self._endpoint.address, broken_links)

    def probe(self, peer: Address) -> Link:
        return measure_link(self._endpoint.connect(peer, "probe"))

    def fetch(self, assignment: Assignment, head: ActorHandle) -> None:
        stage = StageWorker(assignment, self._runtimes[assignment.backend], self._count_fetched)
        with self._lock:
            self._stages[assignment.chain_id] = stage
            fetched = stage.fetch(None if self._is_head else _HeadFiles(head, assignment.files))
        fetched.result()

    def load(self, route: Route, position: int, live_chains: LiveChains) -> None:
        """Connect a fetched stage, and load it once the stages that it replaces have freed their memory."""
        self._close_retired(live_chains)
        links = StageLinks(route, position, self._endpoint)
        wait(self._closing[:])
        with self._lock:
            loaded = self._stages[route.chain_id].load(links)
        loaded.result()

    @ray.method(concurrency_group="files")
    def read(self, excerpt: Excerpt, start: int) -> bytes:
        return transfer.read_chunk(excerpt, start)

    @ray.method(concurrency_group="files")
    def digest(self, excerpt: Excerpt, identity: FileIdentity | None) -> str:
        return transfer.digest(excerpt, identity)

    def _host_memory(self) -> int:
        """The bytes that are free, plus those that this node's stages hold."""
        if time.monotonic() > self._host_bytes_expire_at:
            held = max(psutil.Process().memory_info().rss - self._baseline_rss, self._runtime.shared_bytes())
            self._host_bytes = _host.free_memory() + held
            self._host_bytes_expire_at = time.monotonic() + _MEMORY_SECONDS
        return self._host_bytes

    def _count_fetched(self, size: int) -> None:
        self._fetched_bytes += size

    def _close_retired(self, live_chains: LiveChains) -> None:
        with self._lock:
            self._closing = [future for future in self._closing if not future.done()]
            for chain_id in list(filter(live_chains.is_retired, self._stages)):
                self._closing.append(self._stages.pop(chain_id).close())


class _HeadFiles:
    """A `TensorSource` that calls the head's actor. `read` starts the head hashing too, so `digest` must follow it."""

    def __init__(self, head: ActorHandle, files: SourceFiles) -> None:
        self._head, self._identities = head, files.identities
        self._digests: dict[Excerpt, Any] = {}

    def read(self, excerpt: Excerpt, start: int) -> Iterator[bytes]:
        self._digests[excerpt] = self._head.digest.remote(excerpt, self._identities.get(excerpt.tensor.path))
        in_flight: deque[Any] = deque()
        for offset in range(start, excerpt.size, CHUNK_BYTES):
            in_flight.append(self._head.read.remote(excerpt, offset))
            if len(in_flight) == _CHUNKS_IN_FLIGHT:
                yield ray.get(in_flight.popleft())
        while in_flight:
            yield ray.get(in_flight.popleft())

    def digest(self, excerpt: Excerpt) -> str:
        return str(ray.get(self._digests.pop(excerpt)))
