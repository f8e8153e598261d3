"""The PyTorch back end's entry point. It imports Triton only for a GPU."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

import torch

from shoal import _host
from shoal._errors import RequestError, first_line
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Stage
from shoal.backends.eager.stage import EagerStage
from shoal.backends.packing.experts import HostExperts
from shoal.backends.runtime import TORCH_BUILDS, Requirements, Runtime
from shoal.backends.torch.framework import TorchFramework
from shoal.backends.torch.requirements import CAPABILITIES, TRITON_CAPABILITIES, requirements
from shoal.models.spec import Model

log = logging.getLogger(__name__)


def start(device: str | None, threads: int) -> Runtime:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cuda", *gpus, "cpu"] if gpus else ["cpu"]
    if (chosen := (device or devices[0]).lower()) not in devices:
        advice = f"it has {', '.join(devices)}" if gpus else _how_to_find_a_gpu()
        raise RequestError(f"this PyTorch has no `device` {device!r:.40}; {advice}", "device")
    if chosen == "cpu":
        return TorchRuntime("torch", chosen, threads)
    named = gpus if chosen == "cuda" else [chosen]
    if not (usable := [each for each in named if torch.cuda.get_device_capability(each) >= (8, 0)]):
        raise RequestError(f"{torch.cuda.get_device_name(named[0])} has no bfloat16; use `backend='cpu'`", "device")
    # A processor's own graphics would only slow a card down.
    first, *others = [each for each in usable if not _is_integrated(each)] or usable[:1]
    kind = TritonRuntime if _triton_runs(first) else TorchRuntime
    return kind("torch", first, threads, other_devices=tuple(others))


def _how_to_find_a_gpu() -> str:
    build, own = (
        ("ROCm", torch.version.hip)
        if _host.has_amd_gpu() and not _host.has_nvidia_gpu()
        else ("CUDA", torch.version.cuda)
    )
    if own:
        return f"install a driver for {build} {own}"
    return f"install its {build} build from {TORCH_BUILDS}"


def _is_integrated(device: str) -> bool:
    return bool(torch.cuda.get_device_properties(device).is_integrated)


@cache
def _triton_runs(device: str) -> bool:
    try:
        from shoal.backends.torch.triton_framework import TritonFramework

        TritonFramework(torch.device(device), torch.bfloat16).try_kernel()
    except Exception as error:  # it isn't installed, or it lacks a C compiler, Python's headers or the driver's library
        log.warning(
            "Triton can't run (%s), so the GPU holds weights as floats, which takes more memory and time; "
            "install Triton, a C compiler and Python's headers",
            first_line(error),
        )
        return False
    return True


@dataclass(frozen=True)
class TorchRuntime(Runtime):
    """PyTorch's own kernels, on a CPU or on a card where Triton doesn't run."""

    capabilities = CAPABILITIES
    other_devices: tuple[str, ...] = ()

    @property
    def holds_floats(self) -> bool:
        return True

    def describe(self) -> str:
        text = super().describe()
        return f"{text}, without Triton" if self.holds_floats and self.device != "cpu" else text

    def device_memory(self) -> int | None:
        if self.device == "cpu" or _is_integrated(self.device):
            return None
        used = torch.cuda.memory_allocated(self.device)
        free: int = torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device) - used
        return max(0, min(free, self.memory_cap - used)) if self.memory_cap else free

    def cards(self) -> list[Runtime]:
        return [*super().cards(), *(replace(self, device=each, other_devices=()) for each in self.other_devices)]

    def requirements(self, model: Model) -> Requirements:
        return requirements(model, self.device, has_kernels=not self.holds_floats)

    def _open(self, model: Model, layers: range, capacity: Capacity, shared: Stage | None) -> Stage:
        return self._open_beside(model, layers, capacity, {})

    def _open_beside(
        self, model: Model, layers: range, capacity: Capacity, experts: Mapping[int, HostExperts]
    ) -> Stage:
        return EagerStage(model, layers, capacity, TorchFramework(*self._place()), experts)

    def _place(self) -> tuple[torch.device, torch.dtype]:
        # On a card, PyTorch's threads have little to do, and their spinning would slow the CPU's kernels.
        torch.set_num_threads(self.threads if self.device == "cpu" else 1)
        return torch.device(self.device), torch.float32 if self.device == "cpu" else torch.bfloat16


class TritonRuntime(TorchRuntime):
    capabilities = TRITON_CAPABILITIES

    @property
    def holds_floats(self) -> bool:
        return False

    @property
    def prompt_tokens(self) -> int:
        return 2048

    @property
    def outruns_cpu(self) -> bool:
        return self.device_memory() is not None

    def _open_beside(
        self, model: Model, layers: range, capacity: Capacity, experts: Mapping[int, HostExperts]
    ) -> Stage:
        from shoal.backends.torch import cuda, graphs, triton_framework

        framework = triton_framework.TritonFramework(*self._place())
        if not model.spec.causal:
            return EagerStage(model, layers, capacity, framework, experts)
        return cuda.CudaStage(model, layers, capacity, framework, graphs.CudaRecorder(framework.device), experts)
