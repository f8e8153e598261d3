"""The PyTorch back end's entry point. It imports Triton only for a GPU."""

import logging
from dataclasses import dataclass
from functools import cache

import torch

from shoal._errors import RequestError, first_line
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.eager.stage import EagerStage
from shoal.backends.runtime import Requirements, Runtime
from shoal.backends.torch.framework import TorchFramework
from shoal.backends.torch.requirements import CAPABILITIES, requirements
from shoal.models.spec import Model

log = logging.getLogger(__name__)


def start(device: str | None, threads: int) -> Runtime:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if (chosen := (device or devices[0]).lower()) not in devices:
        raise RequestError(f"this PyTorch has no `device` {device!r:.40}; it has {', '.join(devices)}", "device")
    if chosen != "cpu" and torch.cuda.get_device_capability(chosen) < (8, 0):
        raise RequestError(f"{torch.cuda.get_device_name(chosen)} has no bfloat16; use `backend='cpu'`", "device")
    return TorchRuntime("torch", chosen, threads, has_kernels=chosen != "cpu" and _triton_runs(chosen))


@cache
def _triton_runs(device: str) -> bool:
    try:
        from shoal.backends.torch.cuda import TritonFramework

        with torch.cuda.device(device):
            TritonFramework(torch.device(device), torch.bfloat16).try_kernel()
    except (
        Exception
    ) as error:  # it isn't installed, or it lacks a C compiler, Python's headers or the driver's framework
        log.warning(
            "Triton can't run (%s), so the GPU holds weights as floats, which takes more memory and time; "
            "install Triton, a C compiler and Python's headers",
            first_line(error),
        )
        return False
    return True


@dataclass(frozen=True)
class TorchRuntime(Runtime):
    capabilities = CAPABILITIES
    has_kernels: bool = False  # Triton runs on this device

    @property
    def holds_floats(self) -> bool:
        return not self.has_kernels

    def describe(self) -> str:
        text = super().describe()
        return text if self.has_kernels or self.device == "cpu" else f"{text}, without Triton"

    def device_memory(self) -> int | None:
        return None if self.device == "cpu" else torch.cuda.mem_get_info(self.device)[0]

    def requirements(self, model: Model) -> Requirements:
        return requirements(model, self.device, has_kernels=self.has_kernels)

    def _open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None) -> Stage:
        torch.set_num_threads(self.threads)
        device = torch.device(self.device)
        precision = torch.float32 if device.type == "cpu" else torch.bfloat16
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)  # for this thread, where Triton launches its kernels
        if not self.has_kernels:
            return EagerStage(model, layers, capacity, TorchFramework(device, precision))
        from shoal.backends.torch.cuda import CudaStage, TritonFramework, cuda_capture

        if not model.spec.causal:
            return EagerStage(model, layers, capacity, TritonFramework(device, precision))
        return CudaStage(model, layers, capacity, TritonFramework(device, precision), cuda_capture())
