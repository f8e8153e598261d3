"""What a model needs of a back end and its memory, worked out from the model's headers alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from shoal import _host
from shoal._errors import CheckpointError, OutOfMemoryError
from shoal._host import format_bytes
from shoal.backends import select
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, CacheCost, Capacity, Sizing
from shoal.backends.runtime import Runtime
from shoal.backends.select import ComputeOptions
from shoal.models.spec import Model

_Result = TypeVar("_Result")

# Given the bytes that a model needs at least. Unloads others if it must, and returns the bytes that the model may take.
Reserve = Callable[[int], int]


class _UnsuitedError(Exception):
    """The accelerator that `auto` chose can't take this model."""


def all_free_memory(needed: int) -> int:
    return _host.free_memory()


def with_fallback(options: ComputeOptions, attempt: Callable[[Runtime], _Result]) -> _Result:
    """`attempt` on the chosen back end, and again on the CPU if `fit` finds that `auto` chose badly."""
    try:
        return attempt(select.choose(options))
    except _UnsuitedError as error:
        runtime = select.fall_back(options, str(error))
    return attempt(runtime)


def sparing_the_tower(model: Model, attempt: Callable[[Model], _Result]) -> tuple[Model, _Result]:
    """A model that fits only without its vision tower runs without it."""
    try:
        return model, attempt(model)
    except OutOfMemoryError:
        if not model.vision:
            raise
        model = model.text_only(f"there is no memory for its vision tower's {format_bytes(model.vision.size)}")
    return model, attempt(model)


@dataclass(frozen=True)
class MemoryNeeds:
    prepared: Preparation
    cost: CacheCost

    @staticmethod
    def of(model: Model, sizing: Sizing, runtime: Runtime) -> "MemoryNeeds":
        needs, layers = runtime.prepare(model), range(model.spec.layers)
        return MemoryNeeds(
            needs, sizing.cost(model, layers, kv_scale=needs.kv_scale, frees_windows=needs.frees_windows)
        )

    def total(self, pages: int) -> int:
        """Bytes, with one sequence of so many pages."""
        return self.prepared.weights + WORKING_BYTES + self.cost.total(pages, 1)


def fit(name: str, model: Model, sizing: Sizing, runtime: Runtime, reserve: Reserve) -> Capacity:
    """The capacity that this machine can give a model. Raises if the back end can't run it, or memory is short."""
    memory, on_device = MemoryNeeds.of(model, sizing, runtime), runtime.device_memory()
    needs, cost = memory.prepared, memory.cost
    if refusal := needs.refusal:
        if runtime.can_fall_back:
            raise _UnsuitedError(refusal)
        raise CheckpointError(f"{refusal}; use --backend cpu")
    cache, needed = cost.total(sizing.least_pages, 1), memory.total(sizing.least_pages)
    if needed > (free := reserve(needed) if on_device is None else on_device):
        if runtime.can_fall_back:
            where = f"{runtime.name} on {runtime.device}"
            raise _UnsuitedError(f"{where} needs {format_bytes(needed)}, and {format_bytes(free)} is free")
        way = "use smaller weights (Q4_0)" if runtime.name == "cpu" else "use --backend cpu or a smaller model"
        raise OutOfMemoryError(
            f"{name} needs {format_bytes(needed)} ({format_bytes(needs.weights)} of weights, "
            f"{format_bytes(cache)} of KV) and {format_bytes(free)} is free; "
            f"{way}, or lower --ctx-size and --kv-tokens"
        )
    spare = free - needs.weights - WORKING_BYTES
    return sizing.fit([(cost, spare)], page_size=needs.page_size or PAGE, frees_windows=needs.frees_windows)
