"""The OpenVINO back end's entry point."""

import openvino as ov

from shoal._errors import RequestError
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.openvino.graph_cache import Device
from shoal.backends.openvino.requirements import CAPABILITIES, requirements
from shoal.backends.openvino.stage import PagedStage, SpanStage
from shoal.backends.runtime import Requirements, Runtime
from shoal.models.spec import Model


def start(device: str | None, threads: int) -> Runtime:
    found = ov.Core().available_devices
    devices = sorted({*found, *(name.partition(".")[0] for name in found)})
    if (chosen := (device or ("GPU" if "GPU" in devices else "CPU")).upper()) not in devices:
        raise RequestError(
            f"OpenVINO has no `device` {device!r:.40} here, only {', '.join(devices)}; check its driver", "device"
        )
    return OpenVinoRuntime("openvino", chosen, threads)


class OpenVinoRuntime(Runtime):
    capabilities = CAPABILITIES

    def device_memory(self) -> int | None:
        core = ov.Core()
        if not self.device.startswith("GPU") or "DISCRETE" not in str(core.get_property(self.device, "DEVICE_TYPE")):
            return None
        total = int(core.get_property(self.device, "GPU_DEVICE_TOTAL_MEM_SIZE"))
        return min(total, self.memory_cap or total)

    def requirements(self, model: Model) -> Requirements:
        return requirements(model, self.device)

    def _open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None) -> Stage:
        device = Device(self.device, self.threads, float16=self.device.startswith("GPU"))
        is_static = self.device.startswith("NPU")
        if model.spec.causal and not is_static:
            return PagedStage(model, layers, capacity, device)
        return SpanStage(model, layers, capacity, device, is_static=is_static)
