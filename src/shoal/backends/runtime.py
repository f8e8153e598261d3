"""A back end on a device, ready to open stages."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from shoal._errors import CheckpointError
from shoal.backends.collective import Collective
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import PAGE, Capacity, pages_for
from shoal.backends.contract import CacheLayout, Span, Stage
from shoal.backends.tower import VisionTower
from shoal.checkpoints.blocks import Floats
from shoal.models.spec import Model


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a back end can do besides running a stage. Callers ask this, and never test a back end's name or class."""

    disk_cache: bool = False  # its KV pages can be saved to the disk and loaded again
    mtp: bool = False  # an MTP head can share its target's embedding and output matrices
    tensor_split: bool = False
    computes_on_own_threads: bool = False  # so the process's CPU time measures its work


@dataclass(frozen=True)
class Runtime(ABC):
    name: str
    device: str
    threads: int
    reason: str = ""  # why `auto` chose it
    can_fall_back: bool = False  # `auto` chose this accelerator, so a model that doesn't suit it goes to the CPU
    capabilities: ClassVar[Capabilities] = Capabilities()
    full_step: ClassVar[int] = 128  # tokens from which a step runs at about full speed

    @abstractmethod
    def prepare(self, model: Model) -> Preparation:
        """Whether it can run a model, and in how much memory. It reads no weights."""

    @abstractmethod
    def _open(self, model: Model, layers: range, capacity: Capacity, beside: Stage | None) -> Stage:
        """`capacity` has the page size that this back end needs."""

    @property
    def holds_floats(self) -> bool:
        """Whether it would turn quantised weights back into floats."""
        return False

    def device_memory(self) -> int | None:
        """The free bytes of a device that doesn't use the host's memory."""
        return None

    def describe(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" * (self.device.lower() == "cpu")
        return f"{self.name} on {self.device}{threads}" + f" ({self.reason})" * bool(self.reason)

    def open(self, model: Model, layers: range, capacity: Capacity, beside: Stage | None = None) -> Stage:
        """A stage opened `beside` another may share its scratch buffers, and so must never run at the same time."""
        prepared = self.prepare(model)
        if prepared.refusal:
            raise CheckpointError(f"{prepared.refusal}; use --backend cpu")
        layout = capacity.layout(model)
        if len(layout.groups) > 1 and not prepared.frees_windows:
            raise ValueError(f"the {self.name} back end needs a layout that keeps every page")
        own = replace(
            capacity,
            pages=layout.groups[0].pages * capacity.page_size // PAGE,
            page_size=prepared.page_size or capacity.page_size,
        )
        with _reading_weights():
            stage = self._open(model, layers, own, beside)
        return stage if own.page_size == capacity.page_size else _SmallerPages(stage, layout)

    def open_shard(self, model: Model, capacity: Capacity, collective: Collective) -> Stage:
        """One rank of a tensor split, from a `ShardedModel`. Every rank must get the same calls, and gives the same."""
        with _reading_weights():
            return self._open_shard(model, capacity, collective)

    def _open_shard(self, model: Model, capacity: Capacity, collective: Collective) -> Stage:
        raise CheckpointError(f"the {self.name} back end has no tensor split; use --backend cpu, or another --split")

    def open_tower(self, model: Model) -> VisionTower | None:
        if not (model.vision and model.spec.pictures):
            return None
        rows, stages = model.vision.spec.context, list[Stage]()
        for index in range(model.vision.spec.layers):
            capacity = Capacity(pages_for(rows), rows, rows)
            stages.append(self.open(model.vision, range(index, index + 1), capacity, stages[0] if stages else None))
        return VisionTower(stages, model.vision, model.spec.pictures)


@contextmanager
def _reading_weights() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"can't read {error.filename or 'the weights'}: {error.strerror or error}") from None


class _SmallerPages:
    """A stage in a pipeline where another needs larger pages. Each large page is a run of this stage's own."""

    def __init__(self, stage: Stage, layout: CacheLayout) -> None:
        self.layout = layout
        self._stage, self._parts = stage, layout.page_size // stage.layout.page_size

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        def subdivided(table: Sequence[int]) -> list[int]:
            return [page * self._parts + part for page in table for part in range(self._parts)]

        return self._stage.forward([replace(span, pages=[*map(subdivided, span.pages)]) for span in spans], hidden)

    def __getattr__(self, name: str) -> Any:
        """All else is the stage's own, and so is whether it is a `SamplingStage`."""
        return getattr(self._stage, name)
