"""Chooses a back end, and opens stages on it."""

from dataclasses import dataclass
from typing import Literal

from shoal import _host
from shoal._errors import CheckpointError
from shoal.backends.contract import Stage
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.jit.target import host_targets
from shoal.backends.sizing import Room, pages_for
from shoal.backends.tower import Tower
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

    def open_tower(self, model: Model) -> Tower | None:
        if not (model.vision and model.spec.pictures):
            return None
        rows, stages = model.vision.spec.context, list[Stage]()
        for index in range(model.vision.spec.layers):
            room = Room(pages_for(rows), rows, rows)
            stages.append(self.open(model.vision, range(index, index + 1), room, stages[0] if stages else None))
        return Tower(stages, model.spec.pictures)

    def open(self, model: Model, layers: range, room: Room, beside: Stage | None = None) -> Stage:
        try:
            return CpuStage(
                model,
                layers,
                pages=room.pages,
                context=room.context,
                step_tokens=room.step_tokens,
                threads=self.threads,
                beside=beside if isinstance(beside, CpuStage) else None,
            )
        except OSError as error:
            raise CheckpointError(f"can't read {error.filename or 'the weights'}: {error.strerror or error}") from None


def installed_backends() -> list[str]:
    return ["cpu"]


def can_run(backend: str, model: Model) -> bool:
    return backend == "cpu"


def choose(compute: Compute) -> Runtime:
    return Runtime("cpu", host_targets()[0].lowering, compute.threads or _host.usable_cores())
