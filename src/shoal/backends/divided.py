"""One model on several of this machine's devices: a range of layers on each, and some experts on the CPU."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import CacheCopier, DeviceSampler, Span, Stage
from shoal.backends.cpu.host_experts import CpuExperts
from shoal.backends.runtime import Runtime, reading_weights
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.models.spec import Model


@dataclass(frozen=True)
class DeviceLayers:
    runtime: Runtime
    layers: range
    host_experts: tuple[int, ...] = ()  # the layers whose routed experts stay on the CPU


class DividedStage(Stage):
    """Runs its stages in turn, on the caller's thread."""

    def __init__(self, model: Model, places: Sequence[DeviceLayers], capacity: Capacity) -> None:
        """Any layers on the CPU must come first."""
        self._stages: list[Stage] = []
        self._division = repr([place.layers for place in places])
        with ExitStack() as opened:
            experts = None
            for place in places:
                if place.host_experts and not experts:
                    held = [layer for each in places for layer in each.host_experts]
                    shared = self._stages[0].kernel_runner if self._stages else None
                    with reading_weights():
                        experts = opened.enter_context(
                            closing(CpuExperts(model, held, capacity, place.runtime.threads, shared))
                        )
                if experts and place.host_experts:
                    own = {layer: experts.by_layer[layer] for layer in place.host_experts}
                    stage = place.runtime.open_beside(model, place.layers, capacity, own)
                else:
                    stage = place.runtime.open(model, place.layers, capacity)
                self._stages.append(opened.enter_context(closing(stage)))
            self._opened = opened.pop_all()
        self.layout = self._stages[-1].layout

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        return self._stages[-1].forward(spans, self._before_last(spans, hidden))

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        return self._stages[-1].logits(rows, adapters)

    def set_adapters(self, model: Model) -> None:
        for stage in self._stages:
            stage.set_adapters(model)

    def close(self) -> None:
        self._opened.close()

    @property
    def device_sampler(self) -> DeviceSampler | None:
        if not (last := self._stages[-1].device_sampler):
            return None
        return lambda spans, hidden: last(spans, self._before_last(spans, hidden))

    @property
    def cache_copier(self) -> CacheCopier | None:
        copiers = [copier for stage in self._stages if (copier := stage.cache_copier)]
        return _JoinedCopier(copiers, self._division) if len(copiers) == len(self._stages) else None

    def _before_last(self, spans: Sequence[Span], hidden: Floats | None) -> Floats | None:
        for stage in self._stages[:-1]:
            hidden = stage.forward(spans, hidden)
        return hidden


class _JoinedCopier:
    """An entry is each stage's part in turn."""

    def __init__(self, copiers: Sequence[CacheCopier], division: str) -> None:
        self._copiers, self._division = copiers, division
        self.entry_bytes: Sequence[int] = list(map(sum, zip(*(each.entry_bytes for each in copiers), strict=True)))

    @property
    def arithmetic(self) -> str:
        return " ".join([self._division, *(each.arithmetic for each in self._copiers)])

    def copy_out(self, pool: int, index: int, data: Bytes) -> None:
        for each in self._copiers:
            each.copy_out(pool, index, data)
            data = data[each.entry_bytes[pool] :]

    def copy_in(self, pool: int, index: int, data: Bytes) -> None:
        for each in self._copiers:
            each.copy_in(pool, index, data)
            data = data[each.entry_bytes[pool] :]
