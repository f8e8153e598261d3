"""The CPU back end's entry point."""

import logging

from shoal._errors import RequestError
from shoal.backends.collective import Collective
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.cpu.prepare import prepare
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.jit.target import host_targets
from shoal.backends.runtime import Capabilities, Runtime
from shoal.models.spec import Model

log = logging.getLogger(__name__)


def start(device: str | None, threads: int) -> Runtime:
    if device and device.lower() != "cpu":
        raise RequestError(f"the cpu back end has no --device {device!r:.40}; leave out one of the two", "device")
    if not host_targets()[0].fused:
        log.warning("this processor has no fused multiply-add, so its answers can differ from other machines'")
    return _CpuRuntime("cpu", "cpu", threads)


class _CpuRuntime(Runtime):
    capabilities = Capabilities(disk_cache=True, mtp=True, tensor_split=True, computes_on_own_threads=True)
    full_step = 16

    def describe(self) -> str:
        return super().describe().replace(" on cpu", f" with {host_targets()[0].lowering}", 1)

    def prepare(self, model: Model) -> Preparation:
        return prepare(model, self.device)

    def _open_shard(self, model: Model, capacity: Capacity, collective: Collective) -> Stage:
        return CpuStage(model, range(model.spec.layers), capacity, threads=self.threads, collective=collective)

    def _open(self, model: Model, layers: range, capacity: Capacity, beside: Stage | None) -> Stage:
        return CpuStage(
            model, layers, capacity, threads=self.threads, beside=beside if isinstance(beside, CpuStage) else None
        )
