"""The status that nodes report. Its size depends only on the nodes and models, and it holds no request's text."""

import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import psutil

from shoal.backends.runtime import Runtime
from shoal.backends.select import installed_backends

Activity = Literal["idle", "fetching", "loading", "computing"]


@dataclass(frozen=True)
class StageStatus:
    model: str
    chain: int  # stages with the same number form one replica of the model
    layers: tuple[int, int]  # [start, stop)
    model_layers: int
    activity: Activity
    steps: int
    step_seconds: float  # duration of the latest step
    download_done: int = 0  # bytes
    download_total: int = 0
    rank: int | None = None  # in a tensor group
    share: float = 1.0  # the fraction that it holds of each of its layers


@dataclass(frozen=True)
class NodeStatus:
    id: str
    name: str
    address: str
    is_head: bool
    backend: str  # in use
    device: str
    backends: Sequence[str]  # installed
    threads: int
    memory: int  # bytes that models may take
    memory_used: int  # resident bytes of the process that runs the models
    activity: Activity
    stages: Sequence[StageStatus]
    fetched_bytes: int = 0
    speed: float | None = None  # multiply-adds a second, as measured when it joined
    memory_bandwidth: float | None = None  # bytes of weights a second, likewise


@dataclass(frozen=True)
class LinkStatus:
    nodes: tuple[str, str]  # ids
    delay: float | None  # seconds, one way; None if the two can't reach each other
    bandwidth: float | None  # bytes a second


@dataclass(frozen=True)
class Prediction:
    """The speed that the cost model expects of a split, in generated tokens a second."""

    split: str
    nodes: tuple[str, ...]  # the ids of the nodes that the split would use
    one_request: float
    under_load: float  # of all the requests together


@dataclass(frozen=True)
class PlacementStatus:
    model: str
    split: str  # in use; never "auto"
    reason: str
    load: int  # the number of requests on each replica that `under_load` assumes
    predictions: Sequence[Prediction]  # the split in use, and then the others that `auto` compared


@dataclass(frozen=True)
class ClusterStatus:
    nodes: Sequence[NodeStatus]  # the head first
    links: Sequence[LinkStatus] = ()
    placements: Sequence[PlacementStatus] = ()


def local_node_status(
    *, id: str, address: str, is_head: bool, runtime: Runtime, memory: int, stages: Sequence[StageStatus]
) -> NodeStatus:
    busy: list[Activity] = [stage.activity for stage in stages if stage.activity != "idle"]
    return NodeStatus(
        id=id,
        name=socket.gethostname()[:64],
        address=address,
        is_head=is_head,
        backend=runtime.name,
        device=runtime.device,
        backends=installed_backends(),
        threads=runtime.threads,
        memory=memory,
        memory_used=psutil.Process().memory_info().rss,
        activity=busy[0] if busy else "idle",
        stages=stages,
    )
