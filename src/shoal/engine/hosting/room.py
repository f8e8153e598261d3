"""The memory that a server could give one more model, if its idle ones made room."""

from dataclasses import dataclass
from functools import cache

from shoal.backends import select
from shoal.backends.common.sizing import WORKING_BYTES
from shoal.engine.hosting.preview import Preview
from shoal.engine.hosting.registry import Registry

_runtime = cache(select.choose)


@dataclass(frozen=True)
class Room:
    memory: int  # bytes
    nodes: int  # 0 without a cluster
    holds_floats: bool  # this machine's back end does, whatever a file has

    @staticmethod
    def of(registry: Registry) -> "Room":
        runtime = _runtime(registry.options)
        if registry.cluster:
            nodes = registry.cluster.nodes()
            return Room(sum(node.memory for node in nodes), len(nodes), runtime.holds_floats)
        on_device, on_host = runtime.device_memory(), registry.available_memory()
        memory = on_host if on_device is None else max(on_device, on_host * runtime.can_fall_back)
        return Room(memory, 0, runtime.holds_floats)

    def holds(self, needed: int) -> bool:
        """On a cluster, this is an estimate for a pipeline, each of whose stages has its own working memory."""
        return needed + WORKING_BYTES * max(self.nodes - 1, 0) <= self.memory

    def holds_model(self, preview: Preview) -> bool:
        """A preview counts no other node, and nothing that an idle model would give up."""
        is_on_device = not self.nodes and preview.runtime != "cpu"
        return (is_on_device and preview.context is not None) or self.holds(preview.least[1])
