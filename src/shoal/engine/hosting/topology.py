"""The nodes that a server's models run on. Without a cluster, that is this machine."""

from functools import cache

import psutil

from shoal import _host
from shoal.backends import select
from shoal.cluster.status import ClusterStatus, NodeStatus, StageStatus, this_machine
from shoal.engine.hosting.registry import Registry

_runtime = cache(select.choose)  # looking for devices is too slow for every poll


def status(registry: Registry) -> ClusterStatus:
    return registry.cluster.status() if registry.cluster else ClusterStatus(nodes(registry))


def nodes(registry: Registry) -> list[NodeStatus]:
    if registry.cluster:
        return registry.cluster.nodes()
    stages = []
    for number, runner in enumerate(registry.runners()):
        layers, stats = runner.model.card.spec.layers, runner.stats
        stages.append(
            StageStatus(
                model=runner.name,
                chain=number,
                layers=(0, layers),
                model_layers=layers,
                activity="computing" if stats.running else "idle",
                steps=stats.steps,
                step_seconds=stats.step_seconds,
            )
        )
    runtime, memory = _runtime(registry.options), _host.free_memory() + psutil.Process().memory_info().rss
    return [this_machine(id="local", address="localhost", is_head=True, runtime=runtime, memory=memory, stages=stages)]
