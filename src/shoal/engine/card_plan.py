"""Divides a model among this machine's cards and its CPU.

The cards take the last layers first, with their KV cache. If they can't hold all, the first layers leave their routed
experts to the CPU, since a token reads only a few of those. If that is not enough, the CPU gets whole layers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal._host import format_bytes
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, Capacity, Sizing, pages_for, state_bytes
from shoal.backends.contract import LOGIT_ROWS
from shoal.backends.divided import DeviceLayers
from shoal.backends.runtime import Requirements, Runtime
from shoal.models.parts import experts_of
from shoal.models.spec import Model, tensors_in

# A model goes wholly on the cards only if that leaves it this context, and windows and states for so many sequences.
_USEFUL_CONTEXT, _USEFUL_SEQUENCES = 4096, 4
_SAMPLING_BYTES = 40  # for each logit, while a row is sorted


class Holding(NamedTuple):
    """Something that a device holds, as users see it."""

    name: str
    device: str
    size: int  # bytes


@dataclass(frozen=True)
class DevicePlan:
    places: list[DeviceLayers]  # in the order of the layers
    capacity: Capacity
    holdings: list[Holding]
    host_bytes: int

    @property
    def has_host_experts(self) -> bool:
        return any(place.host_experts for place in self.places)

    @property
    def has_host_layers(self) -> bool:
        return self.places[0].runtime.capabilities.computes_on_own_threads

    @property
    def uses_cpu(self) -> bool:
        return self.has_host_experts or self.has_host_layers

    @property
    def is_divided(self) -> bool:
        return self.has_host_experts or len(self.places) > 1

    def describe(self) -> str:
        totals: dict[str, int] = {}
        for _, device, size in self.holdings:
            totals[device] = totals.get(device, 0) + size
        return "divided: " + ", ".join(f"{format_bytes(size)} on {device}" for device, size in totals.items())


class CardPlanner:
    def __init__(
        self, model: Model, sizing: Sizing, cards: Sequence[tuple[Runtime, int]], cpu: Runtime, working: int, draft: int
    ) -> None:
        """Each card comes with its free bytes. `working` is for any device's steps, and `draft` for a draft model."""
        self._model, self._sizing, self._cards, self._cpu, self._working = model, sizing, cards, cpu, working
        self._needs, self._cpu_needs = cards[0][0].requirements(model), cpu.requirements(model)
        held, count = self._needs.tensor_bytes, model.spec.layers
        self._cost = sizing.cost(
            model, range(count), kv_scale=self._needs.kv_scale, frees_windows=self._needs.frees_windows
        )
        mixtures = [experts_of(layer.mlp) for layer in model.layers]
        self._experts = [list(tensors_in(each.experts)) if each else [] for each in mixtures]
        self._expert_bytes = [sum(map(held, tensors)) for tensors in self._experts]
        self._layer_bytes = [sum(map(held, dict.fromkeys(tensors_in(layer)))) for layer in model.layers]
        self._starts = [index for index in range(count) if model.can_split_before(index)]
        # The first card also has the sampler, any vision tower and any draft model.
        tower = sum(map(held, model.vision.tensors())) if model.vision else 0
        self._sampling = _SAMPLING_BYTES * LOGIT_ROWS * model.spec.vocabulary if model.spec.generates else 0
        self._extras = {name: size for name, size in [("vision tower", tower), ("draft model", draft)] if size}

    def divide(self, host_memory: int) -> DevicePlan | None:
        """None if the model doesn't fit, or if the cards would get none of it."""
        total = sum(free for _, free in self._cards)
        fixed = (
            self._needs.weights + len(self._cards) * self._working + self._sampling + self._extras.get("draft model", 0)
        )
        whole = self._with_cache(total - fixed, host_memory, may_use_cpu=False)
        context = min(_USEFUL_CONTEXT, self._sizing.max_context)
        if whole and whole.capacity.context >= context and whole.capacity.sequences >= _USEFUL_SEQUENCES:
            return whole
        # A context takes half of the spare memory, and states a quarter. Less is offered if that keeps all layers here.
        useful = self._cost.total(2 * pages_for(context), 4 * _USEFUL_SEQUENCES)
        tried = [
            self._with_cache(spare, host_memory, may_use_cpu=True) for spare in (total // 2, min(useful, total // 2))
        ]
        found = sorted(filter(None, tried), key=lambda division: division.has_host_layers)
        return found[0] if found else whole or self._with_cache(0, host_memory, may_use_cpu=True)

    def _with_cache(self, spare: int, host_memory: int, *, may_use_cpu: bool) -> DevicePlan | None:
        """The division with a KV cache that is fitted to `spare` bytes, and the fewest experts on the CPU."""
        needs, sizing, cost = self._needs, self._sizing, self._cost
        stages = [(cost, max(spare, cost.total(sizing.least_pages, 1)))]
        capacity = sizing.fit(stages, page_size=needs.page_size or PAGE, frees_windows=needs.frees_windows)
        can_leave = may_use_cpu and self._cards[0][0].capabilities.host_experts
        movable = [index for index, size in enumerate(self._expert_bytes) if size and can_leave]
        caches = self._cache_bytes(capacity, needs)
        for count in range(len(movable) + 1):
            places = self._fill_cards(caches, movable[:count])
            if places and not places[0].layers.start:
                break
        if not places or (places[0].layers.start and not may_use_cpu):
            return None
        holdings = [each for place in places for each in self._on_card(place, caches, is_first=place is places[-1])]
        on_host = list(self._on_host(places, capacity))
        if (host_bytes := WORKING_BYTES + sum(each.size for each in on_host)) > host_memory:
            return None
        on_cpu = [DeviceLayers(self._cpu, range(start))] if (start := places[0].layers.start) else []
        return DevicePlan([*on_cpu, *places], capacity, [*holdings, *on_host], host_bytes)

    def _fill_cards(self, caches: Sequence[int], host_experts: Sequence[int]) -> list[DeviceLayers]:
        places, stop = list[DeviceLayers](), len(caches)
        for card, free in self._cards:
            best = None
            for start in reversed([each for each in self._starts if each < stop]):
                place = DeviceLayers(
                    card, range(start, stop), tuple(each for each in host_experts if start <= each < stop)
                )
                if sum(each.size for each in self._on_card(place, caches, is_first=not places)) > free:
                    break
                best = place
            if best:
                places, stop = [best, *places], best.layers.start
            elif not places:
                break
        return places

    def _on_card(self, place: DeviceLayers, caches: Sequence[int], *, is_first: bool) -> Iterator[Holding]:
        layers, card = place.layers, place.runtime
        left = [self._expert_bytes[index] for index in place.host_experts]
        weights = sum(self._layer_bytes[layers.start : layers.stop]) - sum(left) + self._end_bytes(layers, self._needs)
        copy = max(left, default=0) if card.capabilities.copies_host_experts else 0
        yield Holding(self._weights_name(layers), card.device, weights)
        yield Holding("working memory", card.device, self._working + max(copy, is_first * self._sampling))
        yield Holding("KV cache", card.device, sum(caches[layers.start : layers.stop]))
        yield from (Holding(name, card.device, size) for name, size in self._extras.items() if is_first)

    def _on_host(self, places: Sequence[DeviceLayers], capacity: Capacity) -> Iterator[Holding]:
        model, needs, layers = self._model, self._cpu_needs, range(places[0].layers.start)
        if left := [index for place in places for index in place.host_experts]:
            size = sum(needs.tensor_bytes(tensor) for index in left for tensor in self._experts[index])
            yield Holding(f"experts of {_layers_name(left[0], left[-1])}", "the CPU", size)
        if layers:
            yield Holding(self._weights_name(layers), "the CPU", sum(map(needs.tensor_bytes, model.tensors(layers))))
            yield Holding("KV cache", "the CPU", sum(self._cache_bytes(capacity, needs)[: layers.stop]))
        elif model.layer_table:
            yield Holding("per-layer embeddings", "the CPU", model.layer_table.size)
        if left or layers:
            yield Holding("working memory", "the CPU", self._working)

    def _end_bytes(self, layers: range, needs: Requirements) -> int:
        """Of the tensors before the first layer and after the last, those that a stage has."""
        first = self._model.first_tensors() if layers.start == 0 else ()
        last = self._model.last_tensors() if layers.stop == self._model.spec.layers else ()
        return sum(map(needs.tensor_bytes, {*first, *last}))

    def _cache_bytes(self, capacity: Capacity, needs: Requirements) -> list[int]:
        """For each layer."""
        model, layout = self._model, capacity.layout(self._model)
        sizes = [layout.state_slots * state_bytes(model, range(index, index + 1)) for index in range(model.spec.layers)]
        for group in layout.groups:
            for index in group.layers:
                heads = model.layers[index].heads
                sizes[index] += needs.kv_scale * group.pages * layout.page_size * (heads.kv_bytes if heads else 0)
        return sizes

    def _weights_name(self, layers: range) -> str:
        is_whole = len(layers) == self._model.spec.layers
        return "weights" if is_whole else f"weights of {_layers_name(layers.start, layers.stop - 1)}"


def _layers_name(first: int, last: int) -> str:
    return f"layer {first}" if first == last else f"layers {first} to {last}"
