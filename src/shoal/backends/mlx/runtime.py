"""MLX as a runtime."""

import mlx.core as mx

from shoal._errors import RequestError
from shoal.backends.common.eager.stage import EagerStage
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.mlx.library import MlxLibrary
from shoal.backends.mlx.prepare import prepare
from shoal.backends.runtime import Runtime
from shoal.models.spec import Model


def start(device: str | None, threads: int) -> Runtime:
    devices = ["gpu", "cpu"] if mx.metal.is_available() else ["cpu"]
    if (chosen := (device or devices[0]).lower()) not in devices:
        raise RequestError(f"MLX has no --device {device!r:.40} here; use {' or '.join(devices)}", "device")
    return _Mlx("mlx", chosen, 1)


class _Mlx(Runtime):
    def prepare(self, model: Model) -> Preparation:
        return prepare(model, self.device)

    def _open(self, model: Model, layers: range, capacity: Capacity, beside: Stage | None) -> Stage:
        device, precision = (mx.cpu, mx.float32) if self.device == "cpu" else (mx.gpu, mx.bfloat16)
        return EagerStage(model, layers, capacity, MlxLibrary(mx.Device(device), precision))
