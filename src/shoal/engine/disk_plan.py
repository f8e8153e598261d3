"""Divides memory for a model that doesn't fit in it, and predicts the speed with the rest on the disk."""

from dataclasses import dataclass, replace
from functools import cached_property

from shoal._host import format_bytes
from shoal.backends.common.disk_parts import (
    LEAST_EXPERTS,
    MOST_PROMPT_TOKENS,
    disk_tables,
    matrices_of,
    mixtures_in,
    step_bytes_per_token,
)
from shoal.backends.common.sizing import CacheCost, Capacity, Sizing
from shoal.backends.contract import OnDisk
from shoal.backends.packing.formats import held_bytes
from shoal.backends.runtime import Runtime
from shoal.backends.speed import measure_speed
from shoal.checkpoints.direct import disk_rate
from shoal.checkpoints.tensor import Tensor, files_of
from shoal.models.spec import Model

LEAST_BATCH_SPEED = 2.0  # tokens a second, below which a disk is of no use
_LEFT_FREE_BYTES, _LEFT_FREE_SHARE = 1_500_000_000, 1 / 8  # for other programs; the larger counts
_CACHE_SHARE, _STEP_SHARE = 1 / 2, 1 / 8  # of the spare memory. The KV cache takes at most half of what it is offered.

_speeds: dict[Runtime, tuple[float, float]] = {}


def leaving_room(free: int) -> int:
    """What a model may take with no `memory`, if it would use any amount."""
    return free - min(max(_LEFT_FREE_BYTES, int(free * _LEFT_FREE_SHARE)), free // 3)


@dataclass(frozen=True)
class DiskParts:
    """What a model can leave on the disk. Sizes are bytes of memory."""

    model: Model
    has_embedding: bool  # a draft head needs the token embeddings in memory

    @cached_property
    def _tables(self) -> list[Tensor]:
        return disk_tables(self.model, has_embedding=self.has_embedding)

    @cached_property
    def table_bytes(self) -> int:
        return sum(map(held_bytes, self._tables))

    @cached_property
    def _expert_sizes(self) -> list[tuple[int, int]]:
        """The size of one expert in each layer that has them, and their number."""
        mixtures = mixtures_in(self.model.layers)
        return [(sum(map(held_bytes, matrices_of(each.experts[0]))), len(each.experts)) for each in mixtures]

    @cached_property
    def expert_bytes(self) -> int:
        return sum(size * count for size, count in self._expert_sizes)

    @property
    def least_expert_bytes(self) -> int:
        return min(LEAST_EXPERTS * max(self._expert_sizes, default=(0, 0))[0], self.expert_bytes)

    @property
    def most_saved(self) -> int:
        return self.table_bytes + self.expert_bytes - self.least_expert_bytes

    def saved(self, on_disk: OnDisk) -> int:
        return self.table_bytes + round(self.expert_bytes * (1 - on_disk.expert_share))

    def step_bytes(self, on_disk: OnDisk) -> int:
        """What steps take beyond the usual working memory."""
        return on_disk.prompt_tokens * step_bytes_per_token(self.model) if on_disk.expert_share < 1 else 0

    def fit_tables(self, sizing: Sizing, cost: CacheCost, spare: int, usual_tokens: int) -> Capacity | None:
        """The capacity with only the tables on the disk. `spare`, which may be negative, is what all weights leave."""
        spare += self.table_bytes
        if not self._tables or spare < cost.total(sizing.least_pages, 1):
            return None
        return replace(sizing.fit([(cost, spare)]), on_disk=OnDisk(1.0, self.has_embedding, usual_tokens))

    def fit_experts(self, sizing: Sizing, cost: CacheCost, spare: int, usual_tokens: int) -> Capacity | None:
        """The capacity with experts on the disk too. They get the memory that the KV cache and the steps leave."""
        spare, least_cache = spare + self.most_saved, cost.total(sizing.least_pages, 1)
        if not self.expert_bytes or spare < least_cache:
            return None
        capacity = sizing.fit([(cost, max(least_cache, int(spare * _CACHE_SHARE)))])
        left = spare - cost.total(capacity.pages, capacity.sequences)
        affordable = int(min(spare * _STEP_SHARE, left)) // step_bytes_per_token(self.model)
        tokens = min(max(affordable, usual_tokens), MOST_PROMPT_TOKENS)
        on_disk = OnDisk(0.0, self.has_embedding, tokens)
        held = self.least_expert_bytes + max(0, left - self.step_bytes(on_disk))
        on_disk = replace(on_disk, expert_share=min(held / self.expert_bytes, 0.999))
        return replace(capacity, step_tokens=capacity.step_tokens + tokens - usual_tokens, on_disk=on_disk)


@dataclass(frozen=True)
class DiskForecast:
    """What stays on the disk, and the speed if all experts are chosen equally often. Real ones are kept by use."""

    size: int  # bytes in the files
    expert_share: float  # in memory
    rate: float  # bytes a second
    sweep_seconds: float
    parallel: int
    alone: float  # tokens a second
    in_batch: float
    prefill: float

    @staticmethod
    def of(parts: DiskParts, on_disk: OnDisk, runtime: Runtime, parallel: int, memory: int) -> "DiskForecast":
        """Measures the disk and the processor, in at most about `memory` bytes."""
        model, absent = parts.model, 1 - on_disk.expert_share
        mixtures = mixtures_in(model.layers)
        stored = sum(_stored_bytes(matrices_of(each.experts[0])) * len(each.experts) for each in mixtures)
        size = round(stored * absent) + _stored_bytes(disk_tables(model, has_embedding=on_disk.has_embedding))
        rate = disk_rate(files_of(matrices_of(mixtures[0].experts[0])))
        multiply, bandwidth = _processor_speed(runtime, memory)
        sweep, chosen = stored * absent / rate, min(each.routing.active / len(each.experts) for each in mixtures)
        dense = model.size - parts.expert_bytes - parts.table_bytes

        def speed(tokens: int) -> float:
            used = 1 - (1 - chosen) ** tokens
            computing = max(
                (dense + used * parts.expert_bytes) / bandwidth, tokens * model.active_parameters / multiply
            )
            return tokens / (used * sweep + computing)

        speeds = speed(1), speed(parallel), speed(on_disk.prompt_tokens)
        return DiskForecast(size, on_disk.expert_share, rate, sweep, parallel, *speeds)

    def describe(self) -> str:
        return (
            f"{format_bytes(self.size)} stays on the disk, which reads {format_bytes(self.rate)}/s; expect about "
            f"{_rounded(self.alone)} tokens a second for one request, {_rounded(self.in_batch)} for {self.parallel}, "
            f"and {_rounded(self.prefill)} for long prompts"
        )


def _stored_bytes(tensors: list[Tensor]) -> int:
    """What is read for these tensors, which is more than their size if they are quantised at load."""
    runs = (run for tensor in tensors for run in tensor.stored_rows(0, tensor.rows))
    return sum(stored.size // stored.rows * len(rows) for stored, rows in runs)


def _rounded(speed: float) -> str:
    return f"{float(f'{speed:.2g}'):,g}"


def _processor_speed(runtime: Runtime, memory: int) -> tuple[float, float]:
    """Multiply-adds and bytes a second. Each runtime is measured once."""
    if runtime not in _speeds:
        _speeds[runtime] = measure_speed(runtime, memory)
    return _speeds[runtime]
