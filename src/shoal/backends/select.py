"""Chooses a back end, and opens stages on it."""

from dataclasses import dataclass
from typing import Literal

from shoal import _host
from shoal._errors import CheckpointError
from shoal.backends.contract import Stage
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.jit.target import host_targets
from shoal.backends.sizing import Room
from shoal.models.spec import Model

Backend = Literal["auto", "cpu"]


@dataclass(frozen=True, kw_only=True)
class Compute:
    """What the user asked of one machine."""

    backend: Backend = "auto"
    threads: int | None = None


@dataclass(frozen=True)
class Runtime:
    """A back end that is ready to open stages."""

    name: str
    device: str
    threads: int

    def open(self, model: Model, layers: range, room: Room) -> Stage:
        try:
            return CpuStage(
                model,
                layers,
                pages=room.pages,
                context=room.context,
                step_tokens=room.step_tokens,
                threads=self.threads,
            )
        except OSError as error:
            raise CheckpointError(f"can't read {error.filename or 'the weights'}: {error.strerror or error}") from None


def installed_backends() -> list[str]:
    return ["cpu"]


def can_run(backend: str, model: Model) -> bool:
    return backend == "cpu"


def choose(compute: Compute) -> Runtime:
    return Runtime("cpu", host_targets()[0].lowering, compute.threads or _host.usable_cores())
