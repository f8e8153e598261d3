"""The MLX back end's entry point."""

import mlx.core as mx

from shoal._errors import RequestError
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.eager.stage import EagerStage
from shoal.backends.mlx.framework import MlxFramework
from shoal.backends.mlx.requirements import CAPABILITIES, requirements
from shoal.backends.runtime import Requirements, Runtime
from shoal.models.spec import Model


def start(device: str | None, threads: int) -> Runtime:
    devices = ["gpu", "cpu"] if mx.metal.is_available() else ["cpu"]
    if (chosen := (device or devices[0]).lower()) not in devices:
        raise RequestError(f"MLX has no `device` {device!r:.40} here; use {' or '.join(devices)}", "device")
    return MlxRuntime("mlx", chosen, 1)


class MlxRuntime(Runtime):
    capabilities = CAPABILITIES

    @property
    def prompt_tokens(self) -> int | None:
        return None if self.device == "cpu" else 2048

    def shared_bytes(self) -> int:
        return mx.get_active_memory()

    def requirements(self, model: Model) -> Requirements:
        return requirements(model, self.device)

    def _open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None) -> Stage:
        if self.device == "cpu":
            return EagerStage(model, layers, capacity, MlxFramework(mx.Device(mx.cpu), mx.float32))
        # macOS would otherwise page a large model's weights in and out of the GPU's reach between steps.
        mx.set_wired_limit(int(mx.device_info()["max_recommended_working_set_size"]))
        return EagerStage(model, layers, capacity, MlxFramework(mx.Device(mx.gpu), mx.bfloat16, fuses=True))
