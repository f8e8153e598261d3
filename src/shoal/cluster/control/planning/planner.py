"""Turns a model and what the nodes offer into chains: their split, nodes, back ends and capacity."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import geometric_mean

from shoal._errors import CheckpointError, OutOfMemoryError, ShoalError
from shoal.backends import select
from shoal.backends.common.preparation import Preparation
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, CacheCost, Sizing
from shoal.backends.shard_costs import shard_costs, shard_refusal
from shoal.cluster.control.planning.choice import MARGIN, Candidate, SizedChain, best_subset, explain, score
from shoal.cluster.control.planning.costs import CostModel, Gathers, Network, Rates, Speed, Work
from shoal.cluster.control.planning.placement import (
    ChainPlan,
    Footprint,
    NodeResources,
    Split,
    StagePlan,
    place_pipeline,
    place_replicas,
)
from shoal.cluster.control.planning.shares import place_tensor_group
from shoal.cluster.status import PlacementStatus, Prediction
from shoal.models.spec import Model, tensors_in

_SPLITS: tuple[Split, ...] = "replicas", "pipeline", "tensor"
_SIMILAR_SPEED = 0.8  # a speed above this fraction of another differs from it only by measurement noise


@dataclass(frozen=True)
class Offer:
    """A back end that a node can run a stage on."""

    backend: str
    device: str
    memory: int  # bytes
    speed: Speed


@dataclass(frozen=True)
class Decision:
    chosen: Candidate
    others: tuple[Candidate, ...]  # the best placement of each other split that `auto` compared
    reason: str
    load: int  # the requests on each replica that the rates under load are for

    def status(self, model: str) -> PlacementStatus:
        predictions = [
            Prediction(each.split, each.nodes, each.rates.one_request, each.rates.under_load)
            for each in (self.chosen, *self.others)
        ]
        return PlacementStatus(model, self.chosen.split, self.reason, self.load, predictions)


class Planner:
    """Keeps what it has worked out about one model, which takes a while if that has thousands of experts."""

    def __init__(self, model: Model, sizing: Sizing, split: Split, *, load_only: bool = False) -> None:
        """With `load_only`, `auto` gives no weight to the speed of one request."""
        self._model, self._sizing, self._split, self._load_only = model, sizing, split, load_only
        self._prepare = cache(partial(select.prepare, model=model))
        self._shard_refusal = cache(partial(shard_refusal, model))
        self._shard_costs = cache(partial(shard_costs, model, sizing=sizing))
        footprint, self._layers = _footprint_of(model, sizing), range(model.spec.layers)
        keeping = replace(footprint, cache=cache(partial(sizing.cost, model, frees_windows=False)))
        self._footprints = {True: footprint, False: keeping}  # by whether windows free their pages
        self._whole = self._work(self._layers)
        self._costs = CostModel.of(model, self._whole.active, sizing.parallel)
        self._current: Candidate | None = None

    def plan(self, offers: Mapping[str, Sequence[Offer]], network: Network) -> Decision:
        """`offers` are by node, the head first, and each node's best comes first."""
        offers = _merge_similar_speeds(offers)
        if self._split == "auto":
            return self._choose(offers, network)
        chosen = self._place(self._split, offers, network, list(offers))
        unused = ", ".join(network.names.get(node, node) for node in offers if node not in chosen.nodes)
        reason = f"--split {self._split} asks for it" + f"; left out: {unused} (it can take no part)" * bool(unused)
        return Decision(chosen, (), reason, self._costs.load)

    def _choose(self, offers: Mapping[str, Sequence[Offer]], network: Network) -> Decision:
        speeds = {node: self._speed_at(own[0].speed, 1, self._costs.load) for node, own in offers.items()}
        candidates, errors = dict[Split, Candidate](), dict[Split, ShoalError]()
        for split in _SPLITS:
            place = partial(self._place, split, offers, network)
            try:
                best = place(list(offers)) if split == "replicas" else best_subset(place, speeds, network, self._score)
            except (OutOfMemoryError, CheckpointError) as error:
                errors[split] = error
            else:
                candidates |= {split: best} if split == "replicas" or len(best.nodes) > 1 else {}
        if not candidates:
            self._current = None
            raise errors["pipeline"]
        favoured, chosen = candidates.get("replicas"), max(candidates.values(), key=self._score)
        if self._current and self._current.split != "replicas" and set(self._current.nodes) <= set(offers):
            favoured = self._current
        if favoured and self._score(chosen) < MARGIN * self._score(favoured):
            chosen = favoured
        self._current = chosen
        others = tuple(each for each in candidates.values() if each.split != chosen.split)
        unfit = {split: str(error).partition(";")[0] for split, error in errors.items() if len(offers) > 1}
        return Decision(chosen, others, explain(chosen, others, unfit, list(offers), network), self._costs.load)

    def _score(self, candidate: Candidate) -> float:
        return score(candidate.rates, load_only=self._load_only)

    def _place(
        self, split: Split, offers: Mapping[str, Sequence[Offer]], network: Network, nodes: Sequence[str]
    ) -> Candidate:
        """A node takes its first offer that runs the model, or its roomiest if the model doesn't fit otherwise."""

        def refusal(offer: Offer) -> str | None:
            return self._prepared(offer).refusal or (self._shard_refusal(offer.backend) if split == "tensor" else None)

        able = {node: own for node in nodes if (own := [each for each in offers[node] if not refusal(each)])}
        if nodes and not able:
            last = offers[nodes[0]][-1]
            advice = "use another --split" if last.backend == "cpu" else "use --backend cpu on a node"
            raise CheckpointError(f"{refusal(last)}; {advice}")
        place = self._tensor_group if split == "tensor" and len(able) > 1 else partial(self._by_layers, split)
        preferred = {node: own[0] for node, own in able.items()}
        try:
            return place(preferred, network)
        except OutOfMemoryError:
            roomiest = {node: max(own, key=self._usable_bytes) for node, own in able.items()}
            if roomiest == preferred:
                raise
            return place(roomiest, network)

    def _by_layers(self, split: Split, chosen: Mapping[str, Offer], network: Network) -> Candidate:
        sizing, footprint = self._sizing, self._footprint(list(chosen.values()))
        nodes = self._resources(chosen, max(1, self._costs.load // max(len(chosen), 1)))  # its stages share the load
        if split == "replicas":
            groups: list[tuple[StagePlan, ...]] = [(s,) for s in place_replicas(nodes, footprint, sizing.least_pages)]
        else:
            groups = [place_pipeline(nodes, footprint, sizing.least_pages, sizing.wanted_pages)]
        chains, rates = list[SizedChain](), list[Rates]()
        for stages in groups:
            footprint = self._footprint([chosen[stage.node] for stage in stages])
            needs = [(footprint.memory(stage.layers, 0, 0), footprint.cache(stage.layers)) for stage in stages]
            work = [(stage.node, chosen[stage.node].speed, self._work(stage.layers)) for stage in stages]
            rates.append(self._costs.pipeline(work, network))
            chains.append(self._sized(ChainPlan(stages, rates[-1].under_load), chosen, needs))
        return Candidate(split, tuple(chains), Rates.of_replicas(rates))

    def _tensor_group(self, chosen: Mapping[str, Offer], network: Network) -> Candidate:
        nodes = self._resources(chosen, *[1] * (not self._load_only), self._costs.load)
        pages = self._sizing.least_pages, self._sizing.wanted_pages
        stages = place_tensor_group(nodes, self._layers, self._shard_costs, *pages)
        shares = tuple(stage.share for stage in stages)
        costs, idle = self._shard_costs(shares), (self._whole.held - self._whole.active) // sum(shares)
        work = [
            (stage.node, chosen[stage.node].speed, Work(rank.active_bytes + idle * stage.share, rank.active_bytes))
            for stage, rank in zip(stages, costs.ranks, strict=True)
        ]
        rates = self._costs.tensor(work, Gathers(costs.gathers, costs.gather_bytes + costs.logit_bytes), network)
        needs = [(rank.weights + WORKING_BYTES, rank.cache) for rank in costs.ranks]
        return Candidate("tensor", (self._sized(ChainPlan(stages, rates.under_load), chosen, needs),), rates)

    def _sized(
        self, plan: ChainPlan, chosen: Mapping[str, Offer], needs: Sequence[tuple[int, CacheCost]]
    ) -> SizedChain:
        """`needs` has each stage's bytes without a cache, and what its cache costs."""
        offers = [chosen[stage.node] for stage in plan.stages]
        prepared = [self._prepared(offer) for offer in offers]
        capacity = self._sizing.fit(
            [(cost, self._usable_bytes(offer) - fixed) for offer, (fixed, cost) in zip(offers, needs, strict=True)],
            page_size=max(each.page_size or PAGE for each in prepared),
            frees_windows=all(each.frees_windows for each in prepared),
        )
        reserved = {
            stage.node: int((fixed + cost.total(capacity.pages, capacity.sequences)) * self._growth(offer))
            for stage, offer, (fixed, cost) in zip(plan.stages, offers, needs, strict=True)
        }
        return SizedChain(plan, tuple(offer.backend for offer in offers), capacity, reserved)

    def _resources(self, chosen: Mapping[str, Offer], *step_sizes: int) -> list[NodeResources]:
        return [
            NodeResources(node, self._usable_bytes(offer), self._speed_at(offer.speed, *step_sizes))
            for node, offer in chosen.items()
        ]

    def _speed_at(self, speed: Speed, *step_sizes: int) -> float:
        """Steps of the whole model a second: the geometric mean over steps of these many tokens."""
        seconds = [self._costs.step_seconds(speed, self._whole, tokens) for tokens in step_sizes]
        return 1 / geometric_mean(seconds)

    def _work(self, layers: range) -> Work:
        return Work(self._footprints[True].held(layers), self._footprints[True].work(layers))

    def _footprint(self, offers: Sequence[Offer]) -> Footprint:
        return self._footprints[all(self._prepared(offer).frees_windows for offer in offers)]

    def _prepared(self, offer: Offer) -> Preparation:
        return self._prepare(offer.backend, offer.device)

    def _growth(self, offer: Offer) -> float:
        """Placement counts the CPU back end's bytes. Another back end takes up to so many times as much."""
        prepared = self._prepared(offer)
        return max(prepared.weights / self._model.size, prepared.kv_scale)

    def _usable_bytes(self, offer: Offer) -> int:
        return int(offer.memory / self._growth(offer))


def _merge_similar_speeds(offers: Mapping[str, Sequence[Offer]]) -> dict[str, list[Offer]]:
    def levels(value_of: Callable[[Speed], float]) -> dict[float, float]:
        level, merged = 0.0, {}
        for value in sorted({value_of(offer.speed) for own in offers.values() for offer in own}, reverse=True):
            level = merged[value] = level if level and value >= _SIMILAR_SPEED * level else value
        return merged

    multiply, bandwidth = levels(lambda speed: speed.multiply), levels(lambda speed: speed.bandwidth)
    return {
        node: [replace(o, speed=Speed(multiply[o.speed.multiply], bandwidth[o.speed.bandwidth])) for o in own]
        for node, own in offers.items()
    }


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
