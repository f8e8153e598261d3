"""Turns a model and what the nodes offer into chains: each stage's node, back end and layers, and their capacity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from shoal._errors import CheckpointError, OutOfMemoryError
from shoal.backends import select
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, Capacity, Sizing
from shoal.cluster.control.placement import ChainPlan, Footprint, NodeResources, Split, place
from shoal.models.spec import Model, tensors_in


@dataclass(frozen=True)
class Offer:
    """A back end that a node can run a stage on."""

    backend: str
    device: str
    memory: int  # bytes
    speed: float  # multiply-adds a second


@dataclass(frozen=True)
class SizedChain:
    plan: ChainPlan
    backends: tuple[str, ...]  # of each stage
    capacity: Capacity
    reserved: Mapping[str, int]  # the most memory that it may use, by node


class Planner:
    """Keeps what it has worked out about one model, which takes a while if that has thousands of experts."""

    def __init__(self, model: Model, sizing: Sizing, split: Split) -> None:
        self._model, self._sizing, self._split = model, sizing, split
        self._prepare = cache(partial(select.prepare, model=model))
        footprint = _footprint_of(model, sizing)
        keeping = replace(footprint, cache=cache(partial(sizing.cost, model, frees_windows=False)))
        self._footprints = {True: footprint, False: keeping}  # by whether windows free their pages

    def plan(self, offers: Mapping[str, Sequence[Offer]]) -> list[SizedChain]:
        """`offers` are by node, the head first, and each node's best comes first.

        A node takes the first of its offers that runs the model, or the roomiest if the model doesn't fit otherwise.
        """
        able = {node: [each for each in own if not self._prepared(each).refusal] for node, own in offers.items()}
        if able and not any(able.values()):
            refusal = self._prepared(next(iter(offers.values()))[0]).refusal
            raise CheckpointError(f"{refusal}; use --backend cpu on a node")
        preferred = {node: own[0] for node, own in able.items() if own}
        try:
            return self._plan(preferred)
        except OutOfMemoryError:
            roomiest = {node: max(own, key=self._usable_bytes) for node, own in able.items() if own}
            if roomiest == preferred:
                raise
            return self._plan(roomiest)

    def _plan(self, chosen: Mapping[str, Offer]) -> list[SizedChain]:
        nodes = [NodeResources(node, self._usable_bytes(offer), offer.speed) for node, offer in chosen.items()]
        footprint = self._footprints[all(self._prepared(offer).frees_windows for offer in chosen.values())]
        plans = place(nodes, footprint, self._split, self._sizing.least_pages, self._sizing.wanted_pages)
        return [self._sized(plan, [chosen[stage.node] for stage in plan.stages]) for plan in plans]

    def _sized(self, plan: ChainPlan, offers: Sequence[Offer]) -> SizedChain:
        prepared = [self._prepared(offer) for offer in offers]
        frees_windows = all(each.frees_windows for each in prepared)
        footprint = self._footprints[frees_windows]
        capacity = self._sizing.fit(
            [(footprint.cache(stage.layers), spare) for stage, spare in zip(plan.stages, plan.spare, strict=True)],
            page_size=max(each.page_size or PAGE for each in prepared),
            frees_windows=frees_windows,
        )
        reserved = {
            stage.node: int(footprint.memory(stage.layers, capacity.pages, capacity.sequences) * self._growth(offer))
            for stage, offer in zip(plan.stages, offers, strict=True)
        }
        return SizedChain(plan, tuple(offer.backend for offer in offers), capacity, reserved)

    def _prepared(self, offer: Offer) -> Preparation:
        return self._prepare(offer.backend, offer.device)

    def _growth(self, offer: Offer) -> float:
        """Placement counts the CPU back end's bytes. Another back end takes up to so many times as much."""
        prepared = self._prepared(offer)
        return max(prepared.weights / self._model.size, prepared.kv_scale)

    def _usable_bytes(self, offer: Offer) -> int:
        return int(offer.memory / self._growth(offer))


def _footprint_of(model: Model, sizing: Sizing) -> Footprint:
    first, last, count = set(model.first_tensors()), set(model.last_tensors()), model.spec.layers
    return Footprint(
        layers=tuple(sum(tensor.size for tensor in set(tensors_in(layer))) for layer in model.layers),
        layer_work=tuple(sum(tensor.size for tensor in layer.active_tensors()) for layer in model.layers),
        embedding=sum(tensor.size for tensor in first),
        lm_head=sum(tensor.size for tensor in last),
        tied=sum(tensor.size for tensor in first & last),
        cache=cache(partial(sizing.cost, model)),
        overhead=WORKING_BYTES,
        stops=(*filter(model.can_split_before, range(1, count)), count),
    )
