"""Chooses a back end and a device. A framework is imported only when it is chosen, or its hardware is present."""

import platform
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from shoal import _host
from shoal._errors import RequestError, first_line
from shoal._literals import Backend
from shoal.backends.runtime import Capabilities, Requirements, Runtime
from shoal.models.spec import Model
from shoal.options import ComputeOptions

BACKENDS: tuple[Backend, ...] = get_args(Backend)


def _has_nvidia_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None or Path("/dev/nvidiactl").exists()


def _has_apple_gpu() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


# For each back end, best first: its device, the hardware's name, and a quick test for that hardware.
_ACCELERATORS: dict[str, tuple[str, str, Callable[[], bool]]] = {
    "torch": ("cuda", "an NVIDIA GPU", _has_nvidia_gpu),
    "mlx": ("gpu", "Apple silicon", _has_apple_gpu),
    "openvino": ("GPU", "an Intel GPU", _host.has_intel_gpu),
}


@cache
def installed_backends() -> list[str]:
    return ["cpu", *(name for name in sorted(_ACCELERATORS) if find_spec(name))]


def choose(compute: ComputeOptions) -> Runtime:
    if compute.backend != "auto":
        return _start(compute.backend, compute.device, compute.threads)
    if compute.device:
        runtime = _start(_backend_for(compute.device), compute.device, compute.threads)
        return replace(runtime, reason=f"auto: for `device='{compute.device}'`")
    passed_over = []
    for name, (device, hardware, is_present) in _ACCELERATORS.items():
        if is_present():
            try:
                runtime = _start(name, device, compute.threads)
                return replace(runtime, reason=f"auto: this machine has {hardware}", can_fall_back=True)
            except RequestError as error:
                passed_over.append(f"{hardware} is not used, since {error}")
    return fall_back(compute, "; ".join(passed_over) or "no GPU found")


def fall_back(compute: ComputeOptions, reason: str) -> Runtime:
    """The CPU back end, for when `auto` has no accelerator that suits."""
    return replace(_start("cpu", None, compute.threads), reason=f"auto: {reason}")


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


def _start(name: str, device: str | None, threads: int | None) -> Runtime:
    command = f"`pip install '.[{name}]'` in Shoal's folder"
    if name not in installed_backends():
        raise RequestError(f"the {name} back end is not installed; run {command}", "backend")
    if threads and not capabilities(name).thread_count:
        raise RequestError(
            f"the {name} back end chooses its own threads; leave out `threads`, or use `backend='cpu'`", "threads"
        )
    try:
        module = import_module(f"shoal.backends.{name}.runtime")
    except (ImportError, OSError) as error:
        raise RequestError(f"{name} fails to load ({first_line(error)}); run {command}", "backend") from None
    runtime: Runtime = module.start(device, threads or _host.usable_cores())
    return runtime
