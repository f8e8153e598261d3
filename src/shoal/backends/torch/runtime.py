"""PyTorch as a runtime."""

import logging
from dataclasses import dataclass
from functools import cache

import torch

from shoal._errors import RequestError, first_line
from shoal.backends.common.eager.stage import EagerStage
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.runtime import Runtime
from shoal.backends.torch.graphs import cuda_capture
from shoal.backends.torch.library import TorchLibrary
from shoal.backends.torch.prepare import prepare
from shoal.models.spec import Model

log = logging.getLogger(__name__)


def start(device: str | None, threads: int) -> Runtime:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [*["cuda"] * bool(gpus), *gpus, "cpu"]
    if (chosen := (device or devices[0]).lower()) not in devices:
        raise RequestError(f"this PyTorch has no --device {device!r:.40}; it has {', '.join(devices)}", "device")
    if chosen != "cpu" and torch.cuda.get_device_capability(chosen) < (8, 0):
        raise RequestError(f"{torch.cuda.get_device_name(chosen)} has no bfloat16; use --backend cpu", "device")
    return _Torch("torch", chosen, threads, has_kernels=chosen != "cpu" and _triton_runs(chosen))


@cache
def _triton_runs(device: str) -> bool:
    try:
        from shoal.backends.torch.cuda import TritonLibrary

        with torch.cuda.device(device):
            TritonLibrary(torch.device(device), torch.bfloat16).try_kernel()
    except Exception as error:  # it isn't installed, or it lacks a C compiler, Python's headers or the driver's library
        log.warning(
            "Triton can't run (%s), so the GPU holds weights as floats, which takes more memory and time; "
            "install Triton, a C compiler and Python's headers",
            first_line(error),
        )
        return False
    return True


@dataclass(frozen=True)
class _Torch(Runtime):
    has_kernels: bool = False

    @property
    def holds_floats(self) -> bool:
        return not self.has_kernels

    def describe(self) -> str:
        return super().describe() + ", without Triton" * (self.device != "cpu" and not self.has_kernels)

    def device_memory(self) -> int | None:
        return None if self.device == "cpu" else torch.cuda.mem_get_info(self.device)[0]

    def prepare(self, model: Model) -> Preparation:
        return prepare(model, self.device, has_kernels=self.has_kernels)

    def _open(self, model: Model, layers: range, capacity: Capacity, beside: Stage | None) -> Stage:
        torch.set_num_threads(self.threads)
        device = torch.device(self.device)
        precision = torch.float32 if device.type == "cpu" else torch.bfloat16
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)  # for this thread, where Triton launches its kernels
        if not self.has_kernels:
            return EagerStage(model, layers, capacity, TorchLibrary(device, precision))
        from shoal.backends.torch.cuda import CudaStage, TritonLibrary

        if not model.spec.causal:
            return EagerStage(model, layers, capacity, TritonLibrary(device, precision))
        return CudaStage(model, layers, capacity, TritonLibrary(device, precision), cuda_capture())
