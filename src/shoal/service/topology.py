"""The nodes that a server's models run on. Without a cluster, that is this machine."""

import psutil

from shoal import _host
from shoal.cluster.status import ClusterStatus, NodeStatus, StageStatus, local_node_status
from shoal.service.registry import Registry


def cluster_status(registry: Registry) -> ClusterStatus:
    return registry.cluster.status() if registry.cluster else ClusterStatus([_this_node(registry)])


def _this_node(registry: Registry) -> NodeStatus:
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
    runtime, memory = registry.runtime, _host.free_memory() + psutil.Process().memory_info().rss
    return local_node_status(
        id="local", address="localhost", is_head=True, runtime=runtime, memory=memory, stages=stages
    )
