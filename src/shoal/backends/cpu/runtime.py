"""The CPU back end's entry point."""

import logging

from shoal._errors import RequestError
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Collective, Stage
from shoal.backends.cpu.requirements import CAPABILITIES, requirements, with_integer_layers
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.runtime import Requirements, Runtime
from shoal.jit.target import host_targets
from shoal.models.spec import Model

log = logging.getLogger(__name__)


def start(device: str | None, threads: int) -> Runtime:
    if device and device.lower() != "cpu":
        raise RequestError(f"the cpu back end has no `device` {device!r:.40}; leave out one of the two", "device")
    if not host_targets()[0].fused:
        log.warning("this processor has no fused multiply-add, so its answers can differ from other machines'")
    return CpuRuntime("cpu", "cpu", threads)


class CpuRuntime(Runtime):
    capabilities = CAPABILITIES
    full_step = 16

    def requirements(self, model: Model) -> Requirements:
        return requirements(model, self.device)

    def _open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None) -> Stage:
        assert shared is None or isinstance(shared, CpuStage)
        return CpuStage(with_integer_layers(model), layers, capacity, threads=self.threads, shared=shared)

    def _open_shard(self, model: Model, capacity: Capacity, collective: Collective) -> Stage:
        return CpuStage(
            with_integer_layers(model), range(model.spec.layers), capacity, threads=self.threads, collective=collective
        )

    def _title(self) -> str:
        return f"{self.name} with {host_targets()[0].lowering}"
