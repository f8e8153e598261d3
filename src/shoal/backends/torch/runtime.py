"""PyTorch as a runtime."""

from importlib.util import find_spec

import torch

from shoal._errors import RequestError
from shoal.backends.common.eager.stage import EagerStage
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.runtime import Runtime
from shoal.backends.torch.library import TorchLibrary
from shoal.backends.torch.prepare import prepare
from shoal.models.spec import Model


def start(device: str | None, threads: int) -> Runtime:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [*["cuda"] * bool(gpus), *gpus, "cpu"]
    if (chosen := (device or devices[0]).lower()) not in devices:
        raise RequestError(f"this PyTorch has no --device {device!r:.40}; it has {', '.join(devices)}", "device")
    if chosen != "cpu" and torch.cuda.get_device_capability(chosen) < (8, 0):
        raise RequestError(f"{torch.cuda.get_device_name(chosen)} has no bfloat16; use --backend cpu", "device")
    return _Torch("torch", chosen, threads)


class _Torch(Runtime):
    def device_memory(self) -> int | None:
        return None if self.device == "cpu" else torch.cuda.mem_get_info(self.device)[0]

    def prepare(self, model: Model) -> Preparation:
        return prepare(model, self.device)

    def _open(self, model: Model, layers: range, capacity: Capacity, beside: Stage | None) -> Stage:
        torch.set_num_threads(self.threads)
        device = torch.device(self.device)
        if device.type == "cpu":
            return EagerStage(model, layers, capacity, TorchLibrary(device, torch.float32))
        torch.cuda.set_device(device.index or 0)  # for this thread, where Triton launches its kernels
        if not (model.spec.causal and find_spec("triton")):
            return EagerStage(model, layers, capacity, TorchLibrary(device, torch.bfloat16))
        from shoal.backends.torch.cuda import CudaStage

        return CudaStage(model, layers, capacity, TorchLibrary(device, torch.bfloat16))
