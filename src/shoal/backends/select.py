"""Chooses a back end and a device. A framework is imported only when it is chosen, or its hardware is present."""

import platform
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import get_args

from shoal import _host
from shoal._errors import RequestError, ShoalError, first_line
from shoal._host.installing import install_command
from shoal._literals import Backend
from shoal.backends.runtime import TORCH_BUILDS, Capabilities, Requirements, Runtime
from shoal.backends.speed import speed_ratio
from shoal.models.spec import Model
from shoal.options import ComputeOptions

BACKENDS: tuple[Backend, ...] = get_args(Backend)

_AMD = "an AMD GPU"


def _has_apple_gpu() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


# Best first: the hardware's name, its back end and device, and a quick test for it.
_ACCELERATORS: dict[str, tuple[str, str, Callable[[], bool]]] = {
    "an NVIDIA GPU": ("torch", "cuda", _host.has_nvidia_gpu),
    _AMD: ("torch", "cuda", _host.has_amd_gpu),
    "Apple silicon": ("mlx", "gpu", _has_apple_gpu),
    "an Intel GPU": ("openvino", "GPU", _host.has_intel_gpu),
}


@cache
def installed_backends() -> list[str]:
    return ["cpu", *(name for name in ("mlx", "openvino", "torch") if find_spec(name))]


def choose(compute: ComputeOptions) -> Runtime:
    if compute.backend != "auto":
        return _start(compute.backend, compute.device, compute)
    if compute.device:
        runtime = _start(_backend_for(compute.device), compute.device, compute)
        return replace(runtime, reason=f"auto: for `device='{compute.device}'`")
    passed_over = []
    for hardware, (name, device, is_present) in _ACCELERATORS.items():
        if not is_present():
            continue
        try:
            # Many processors have such a GPU, so PyTorch, which is slow to import, is asked only if it could use one.
            if hardware == _AMD and not (name in installed_backends() and "rocm" in version(name)):
                raise RequestError(f"it needs PyTorch's ROCm build; install that from {TORCH_BUILDS}")
            runtime = _start(name, device, compute)
            if runtime.outruns_cpu or (ratio := speed_ratio(runtime, _start("cpu", None, compute))) > 1:
                return replace(runtime, reason=f"auto: this machine has {hardware}", can_fall_back=True)
            passed_over.append(f"{hardware} is not used, since it has {ratio:.0%} of the CPU's speed")
        except ShoalError as error:
            passed_over.append(f"{hardware} is not used, since {error}")
        except RuntimeError as error:  # a framework's own, as from a driver
            passed_over.append(f"{hardware} is not used, since it fails: {first_line(error)}")
    return fall_back(compute, "; ".join(passed_over) or "no GPU found")


def fall_back(compute: ComputeOptions, reason: str) -> Runtime:
    """The CPU back end, for when `auto` has no accelerator that suits."""
    return replace(_start("cpu", None, compute), reason=f"auto: {reason}")


def capabilities(backend: str) -> Capabilities:
    """`Runtime.capabilities`, for a back end that need not be installed here."""
    declared: Capabilities = import_module(f"shoal.backends.{backend}.requirements").CAPABILITIES
    return declared


def requirements(backend: str, device: str, model: Model) -> Requirements:
    """`Runtime.requirements`, for a back end that need not be installed here."""
    needs: Requirements = import_module(f"shoal.backends.{backend}.requirements").requirements(model, device)
    return needs


def _backend_for(device: str) -> str:
    if device.lower() == "cpu":
        return "cpu"
    if device.lower().startswith("cuda"):
        return "torch"
    return "mlx" if _has_apple_gpu() else "openvino"


def _start(name: str, device: str | None, compute: ComputeOptions) -> Runtime:
    if name not in installed_backends():
        raise RequestError(f"the {name} back end is not installed; run `{install_command(name)}`", "backend")
    if compute.threads and not capabilities(name).thread_count:
        raise RequestError(
            f"the {name} back end chooses its own threads; leave out `threads`, or use `backend='cpu'`", "threads"
        )
    try:
        module = import_module(f"shoal.backends.{name}.runtime")
    except (ImportError, OSError) as error:
        raise RequestError(
            f"{name} fails to load ({first_line(error)}); run `{install_command(name)}`", "backend"
        ) from None
    runtime: Runtime = module.start(device, compute.threads or _host.usable_cores())
    return replace(runtime, memory_cap=int(compute.gpu_memory)) if compute.gpu_memory else runtime
