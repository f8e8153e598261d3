"""Chooses a model's split, and the nodes, back ends and capacity of each of its chains. Nothing here does I/O."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from statistics import geometric_mean

from shoal._errors import CheckpointError, OutOfMemoryError, ShoalError
from shoal._host import format_link
from shoal._literals import Split
from shoal.backends import select
from shoal.backends.common.disk_parts import matrices_of, mixtures_in, step_bytes_per_token
from shoal.backends.common.sizing import PAGE, WORKING_BYTES, CacheCost, Capacity, Sizing, pages_for
from shoal.backends.contract import OnDisk
from shoal.backends.runtime import Requirements
from shoal.backends.shard_costs import shard_costs, shard_refusal
from shoal.cluster.control.costs import CostModel, Gathers, Network, NodeSpeed, Rates, Work
from shoal.cluster.control.placement import (
    ChainPlan,
    Footprint,
    NodeResources,
    StagePlan,
    place_pipeline,
    place_replicas,
    place_tensor_group,
)
from shoal.cluster.status import PlacementStatus, Prediction
from shoal.models.parts import Experts
from shoal.models.spec import Model, tensors_in

# `auto` keeps the running placement, or else prefers replicas, unless another scores this many times as high. A smaller
# gain is within the predictions' error, and isn't worth moving weights for.
_SWITCH_MARGIN = 1.05

_SPLIT_NAMES = {"replicas": "replicas", "pipeline": "a pipeline", "tensor": "a tensor split"}

_SPLITS: tuple[Split, ...] = "replicas", "pipeline", "tensor"
_SIMILAR_SPEED = 0.8  # a speed above this fraction of another differs from it only by measurement noise

# For a model whose experts stay on the nodes' disks
_EXPERT_SHARES = [0.95**power for power in range(1, 60)]  # in memory
_DISK_PROMPT_TOKENS, _DISK_CONTEXT = 1024, 8192
_DISK_RATE = 2e9  # bytes a second; a guess, since a node has no file to measure before it is given a stage


@dataclass(frozen=True)
class SizedChain:
    """A chain's placement, with the capacity that its nodes' memory allows."""

    plan: ChainPlan
    backends: tuple[str, ...]  # of each stage
    capacity: Capacity
    reserved: Mapping[str, int]  # the most memory that it may use, by node


@dataclass(frozen=True)
class Candidate:
    """One way to place the model, with its predicted speed."""

    split: Split  # never "auto"
    chains: tuple[SizedChain, ...]
    rates: Rates

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(stage.node for chain in self.chains for stage in chain.plan.stages)

    def describe(self) -> str:
        count = len(self.nodes)
        where = f"{count} replicas" if self.split == "replicas" else f"{_SPLIT_NAMES[self.split]} of {count} nodes"
        where = "one node" if count == 1 else where
        on_disk = self.chains[0].capacity.on_disk
        return f"{where}, with {1 - on_disk.expert_share:.0%} of its experts on the disk" if on_disk else where


@dataclass(frozen=True)
class Offer:
    """A back end that a node can run a stage on."""

    backend: str
    device: str
    memory: int  # bytes
    speed: NodeSpeed


@dataclass(frozen=True)
class SplitChoice:
    chosen: Candidate
    others: tuple[Candidate, ...]  # the best placement of each other split that `auto` compared
    reason: str
    load: int  # the number of requests on each replica that the rates under load assume

    def status(self, model: str) -> PlacementStatus:
        predictions = [
            Prediction(each.split, each.nodes, each.rates.one_request, each.rates.under_load)
            for each in (self.chosen, *self.others)
        ]
        return PlacementStatus(model, self.chosen.split, self.reason, self.load, predictions)


class Planner:
    """Plans for one model. It caches the model's sizes, which are slow to compute if it has thousands of experts."""

    def __init__(self, model: Model, sizing: Sizing, split: Split, *, load_only: bool = False) -> None:
        """With `load_only`, `auto` maximises throughput under load, and ignores the speed of a single request."""
        self._model, self._sizing, self._split, self._load_only = model, sizing, split, load_only
        self._support_by_backend = cache(partial(select.requirements, model=model))
        self._shard_refusal = cache(partial(shard_refusal, model))
        self._shard_costs = cache(partial(shard_costs, model, sizing=sizing))
        footprint, self._layers = _footprint_of(model, sizing), range(model.spec.layers)
        keeping = replace(footprint, cache=cache(partial(sizing.cost, model, frees_windows=False)))
        self._footprints = {True: footprint, False: keeping}  # by whether windows free their pages
        self._whole = self._work(self._layers)
        self._costs = CostModel.of(model, self._whole.active, sizing.parallel)
        self._current: Candidate | None = None

    def plan(self, offers: Mapping[str, Sequence[Offer]], network: Network) -> SplitChoice:
        """`offers` are by node, the head first, and each node's best comes first."""
        offers = _merge_similar_speeds(offers)
        try:
            return self._plan_in_memory(offers, network)
        except OutOfMemoryError:
            if choice := self._plan_with_disks(offers, network):
                return choice
            raise

    def _plan_with_disks(self, offers: Mapping[str, Sequence[Offer]], network: Network) -> SplitChoice | None:
        """Place the model with the largest share of its experts in memory that fits, and the rest on the disks."""
        usable = {
            node: each
            for node, own in offers.items()
            for each in own
            if select.capabilities(each.backend).weights_on_disk
        }
        expert_bytes = [sum(map(_expert_bytes, mixtures_in([layer]))) for layer in self._model.layers]
        if not (self._sizing.may_use_disk and usable and any(expert_bytes)) or self._split == "tensor":
            return None
        split: Split = "replicas" if self._split == "replicas" else "pipeline"
        sizing = replace(self._sizing, step_tokens=self._sizing.step_tokens + _DISK_PROMPT_TOKENS)
        whole = self._footprints[True]
        overhead = whole.overhead + _DISK_PROMPT_TOKENS * step_bytes_per_token(self._model)
        roomy = max(sizing.least_pages, min(sizing.wanted_pages, pages_for(2 * _DISK_CONTEXT)))
        for pages, share in product((roomy, sizing.least_pages), _EXPERT_SHARES):
            layers = (
                size - int(experts * (1 - share)) for size, experts in zip(whole.layers, expert_bytes, strict=True)
            )
            footprint = replace(whole, layers=tuple(layers), overhead=overhead)
            chosen = {node: replace(each, speed=_with_disk(each.speed, share)) for node, each in usable.items()}
            try:
                candidate = self._by_layers(split, chosen, network, footprint, pages)
            except OutOfMemoryError:
                continue
            chains = []
            for chain in candidate.chains:
                most = max(sum(expert_bytes[index] for index in stage.layers) for stage in chain.plan.stages)
                on_disk = OnDisk(share, False, _DISK_PROMPT_TOKENS, most * (1 - share) / _DISK_RATE)
                capacity = replace(chain.capacity, step_tokens=sizing.step_tokens, on_disk=on_disk)
                chains.append(replace(chain, capacity=capacity))
            reason = f"the nodes' memory holds {share:.0%} of its experts, and the rest are read from their disks"
            return SplitChoice(replace(candidate, chains=tuple(chains)), (), reason, self._costs.load)
        return None

    def _plan_in_memory(self, offers: Mapping[str, Sequence[Offer]], network: Network) -> SplitChoice:
        if self._split == "auto":
            return self._choose(offers, network)
        chosen = self._place(self._split, offers, network, list(offers))
        unused = ", ".join(network.names.get(node, node) for node in offers if node not in chosen.nodes)
        reason = "this split was requested"
        if unused:
            reason += f"; left out: {unused} (it can take no part)"
        return SplitChoice(chosen, (), reason, self._costs.load)

    def _choose(self, offers: Mapping[str, Sequence[Offer]], network: Network) -> SplitChoice:
        speeds = {node: self._speed_at(own[0].speed, 1, self._costs.load) for node, own in offers.items()}
        candidates, errors = dict[Split, Candidate](), dict[Split, ShoalError]()
        for split in _SPLITS:
            place = partial(self._place, split, offers, network)
            try:
                best = place(list(offers)) if split == "replicas" else _best_subset(place, speeds, network, self._score)
            except (OutOfMemoryError, CheckpointError) as error:
                errors[split] = error
            else:
                if split == "replicas" or len(best.nodes) > 1:
                    candidates[split] = best
        if not candidates:
            self._current = None
            raise errors["pipeline"]
        favoured, chosen = candidates.get("replicas"), max(candidates.values(), key=self._score)
        if self._current and self._current.split != "replicas" and set(self._current.nodes) <= set(offers):
            favoured = self._current
        if favoured and self._score(chosen) < _SWITCH_MARGIN * self._score(favoured):
            chosen = favoured
        self._current = chosen
        others = tuple(each for each in candidates.values() if each.split != chosen.split)
        # The reason is shown as plain data, so it has each error's cause without the advice after the semicolon.
        unfit = {split: str(error).partition(";")[0] for split, error in errors.items()} if len(offers) > 1 else {}
        return SplitChoice(chosen, others, _explain(chosen, others, unfit, list(offers), network), self._costs.load)

    def _score(self, candidate: Candidate) -> float:
        """The geometric mean, so twice the speed for one request makes up for half the speed under load."""
        rates = candidate.rates
        return rates.under_load if self._load_only else math.sqrt(rates.one_request * rates.under_load)

    def _place(
        self, split: Split, offers: Mapping[str, Sequence[Offer]], network: Network, nodes: Sequence[str]
    ) -> Candidate:
        """Each node uses its first offer that supports the model, or its largest if the model doesn't fit otherwise."""

        def refusal(offer: Offer) -> str | None:
            return self._support(offer).refusal or (self._shard_refusal(offer.backend) if split == "tensor" else None)

        able = {node: own for node in nodes if (own := [each for each in offers[node] if not refusal(each)])}
        if nodes and not able:
            last = offers[nodes[0]][-1]
            if select.capabilities(last.backend).tensor_split:
                raise CheckpointError(f"{refusal(last)}; use another `split`", "split")
            raise CheckpointError(f"{refusal(last)}; use `backend='cpu'` on a node", "backend")
        place = self._tensor_group if split == "tensor" and len(able) > 1 else partial(self._by_layers, split)
        preferred = {node: own[0] for node, own in able.items()}
        try:
            return place(preferred, network)
        except OutOfMemoryError:
            roomiest = {node: max(own, key=self._usable_bytes) for node, own in able.items()}
            if roomiest == preferred:
                raise
            return place(roomiest, network)

    def _by_layers(
        self,
        split: Split,
        chosen: Mapping[str, Offer],
        network: Network,
        reduced: Footprint | None = None,
        pages: int = 0,
    ) -> Candidate:
        """With experts on the disks, `reduced` is the footprint without those, and each stage needs so many `pages`."""
        least, wanted = pages or self._sizing.least_pages, pages or self._sizing.wanted_pages
        footprint = reduced or self._footprint(list(chosen.values()))
        nodes = self._resources(chosen, max(1, self._costs.load // max(len(chosen), 1)))  # its stages share the load
        if split == "replicas":
            groups: list[tuple[StagePlan, ...]] = [(s,) for s in place_replicas(nodes, footprint, least)]
        else:
            groups = [place_pipeline(nodes, footprint, least, wanted)]
        chains, rates = list[SizedChain](), list[Rates]()
        for stages in groups:
            footprint = reduced or self._footprint([chosen[stage.node] for stage in stages])
            needs = [(footprint.memory(stage.layers, 0, 0), footprint.cache(stage.layers)) for stage in stages]
            work = [(stage.node, chosen[stage.node].speed, self._work(stage.layers)) for stage in stages]
            rates.append(self._costs.pipeline(work, network))
            chains.append(self._sized(ChainPlan(stages, rates[-1].under_load), chosen, needs))
        return Candidate(split, tuple(chains), Rates.of_replicas(rates))

    def _tensor_group(self, chosen: Mapping[str, Offer], network: Network) -> Candidate:
        step_sizes = [self._costs.load] if self._load_only else [1, self._costs.load]
        nodes = self._resources(chosen, *step_sizes)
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
        support = [self._support(offer) for offer in offers]
        capacity = self._sizing.fit(
            [(cost, self._usable_bytes(offer) - fixed) for offer, (fixed, cost) in zip(offers, needs, strict=True)],
            page_size=max(each.page_size or PAGE for each in support),
            frees_windows=all(each.frees_windows for each in support),
        )
        reserved = {
            stage.node: int((fixed + cost.total(capacity.pages, capacity.sequences)) * self._memory_scale(offer))
            for stage, offer, (fixed, cost) in zip(plan.stages, offers, needs, strict=True)
        }
        return SizedChain(plan, tuple(offer.backend for offer in offers), capacity, reserved)

    def _resources(self, chosen: Mapping[str, Offer], *step_sizes: int) -> list[NodeResources]:
        return [
            NodeResources(node, self._usable_bytes(offer), self._speed_at(offer.speed, *step_sizes))
            for node, offer in chosen.items()
        ]

    def _speed_at(self, speed: NodeSpeed, *step_sizes: int) -> float:
        """Steps of the whole model a second: the geometric mean over steps of each of these sizes."""
        seconds = [self._costs.step_seconds(speed, self._whole, tokens) for tokens in step_sizes]
        return 1 / geometric_mean(seconds)

    def _work(self, layers: range) -> Work:
        return Work(self._footprints[True].held(layers), self._footprints[True].work(layers))

    def _footprint(self, offers: Sequence[Offer]) -> Footprint:
        return self._footprints[all(self._support(offer).frees_windows for offer in offers)]

    def _support(self, offer: Offer) -> Requirements:
        return self._support_by_backend(offer.backend, offer.device)

    def _memory_scale(self, offer: Offer) -> float:
        """Placement counts the CPU back end's bytes. The offer's back end takes up to this many times as much."""
        support = self._support(offer)
        return max(support.weights / self._model.size, support.kv_scale)

    def _usable_bytes(self, offer: Offer) -> int:
        return int(offer.memory / self._memory_scale(offer))


def _expert_bytes(mixture: Experts) -> int:
    return len(mixture.experts) * sum(tensor.size for tensor in matrices_of(mixture.experts[0]))


def _with_disk(speed: NodeSpeed, share: float) -> NodeSpeed:
    return replace(speed, bandwidth=1 / (1 / speed.bandwidth + (1 - share) / _DISK_RATE))


def _best_subset(
    place: Callable[[Sequence[str]], Candidate],
    speeds: Mapping[str, float],
    network: Network,
    score_of: Callable[[Candidate], float],
) -> Candidate:
    """Place a model on all the nodes, and then drop the slowest or worst connected one at a time. Returns the best."""

    def remoteness(node: str) -> float:
        return sum(network.link(node, other).seconds(1 << 14) for other in (network.head, *nodes))

    nodes = list(speeds)
    best = place(nodes)
    while len(nodes) > 2:
        smaller = []
        for dropped in dict.fromkeys([min(nodes[::-1], key=speeds.__getitem__), max(nodes[::-1], key=remoteness)]):
            try:
                smaller.append((place([node for node in nodes if node != dropped]), dropped))
            except (OutOfMemoryError, CheckpointError):
                continue
        if not smaller:
            break
        candidate, dropped = max(smaller, key=lambda each: score_of(each[0]))
        nodes.remove(dropped)
        best = max(best, candidate, key=score_of)
    return best


def _explain(
    chosen: Candidate, others: Sequence[Candidate], unfit: Mapping[Split, str], nodes: Sequence[str], network: Network
) -> str:
    """Say why `auto` chose a placement. `unfit` has the reason for each split that is impossible on the `nodes`."""
    parts = [f"{chosen.describe()} should give {_describe_rates(chosen)}"]
    if others:
        parts[0] += ", against " + ", and ".join(
            f"{_describe_rates(each, short=True)} for {each.describe()}" for each in others
        )
    tensor = next((each for each in (chosen, *others) if each.split == "tensor"), None)
    if tensor and network.links:
        link = network.worst(tensor.nodes)
        is_cut = any(ends <= set(tensor.nodes) and not each for ends, each in network.links.items())
        measured = "is down" if is_cut else f"has {format_link(link.delay, link.bandwidth)}"
        parts.append(f"a tensor split waits for its slowest link in every layer, which {measured}")
    parts += [f"{_SPLIT_NAMES[split]} can't be used, since {reason}" for split, reason in unfit.items()]
    if unused := [network.names.get(node, node) for node in nodes if node not in chosen.nodes]:
        why = "no memory or back end for a replica" if chosen.split == "replicas" else "the rest are as fast without"
        parts.append(f"left out: {', '.join(unused)} ({why})")
    return "; ".join(parts)


def _describe_rates(candidate: Candidate, *, short: bool = False) -> str:
    one, loaded = f"{candidate.rates.one_request:,.1f}", f"{candidate.rates.under_load:,.1f}"
    return f"{one} and {loaded}" if short else f"{one} tokens a second for one request and {loaded} under load"


def _merge_similar_speeds(offers: Mapping[str, Sequence[Offer]]) -> dict[str, list[Offer]]:
    """Round similar speeds up to one value, so that measurement noise doesn't change a placement."""

    def levels(value_of: Callable[[NodeSpeed], float]) -> dict[float, float]:
        level, merged = 0.0, {}
        for value in sorted({value_of(offer.speed) for own in offers.values() for offer in own}, reverse=True):
            if not level or value < _SIMILAR_SPEED * level:
                level = value
            merged[value] = level
        return merged

    multiply, bandwidth = levels(lambda speed: speed.multiply), levels(lambda speed: speed.bandwidth)
    return {
        node: [replace(o, speed=NodeSpeed(multiply[o.speed.multiply], bandwidth[o.speed.bandwidth])) for o in own]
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
