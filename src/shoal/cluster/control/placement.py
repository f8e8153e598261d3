"""Divides a model's layers, or each layer's rows, among nodes by their speed and memory. Nothing here does I/O."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes
from shoal.backends.common.sizing import WORKING_BYTES, CacheCost
from shoal.backends.shard_costs import ShardCosts

_LARGEST_SHARE = 100
_ATTEMPTS = 12  # heads and blocks are never divided, so a smaller share may need just as much memory


@dataclass(frozen=True)
class NodeResources:
    id: str
    memory: int  # bytes that this model may take
    speed: float  # when running this model; only its ratio to other nodes' matters


@dataclass(frozen=True)
class Footprint:
    """The sizes of a model's parts, in bytes."""

    layers: tuple[int, ...]  # each layer's weights
    layer_work: tuple[int, ...]  # the weights that one token reads in each layer: fewer, with experts
    embedding: int  # on the first stage
    lm_head: int  # on the last stage, where every token reads it
    tied: int  # shared by the embedding and the LM head, so a stage with both stores them once
    cache: Callable[[range], CacheCost]  # of a stage's KV and recurrent states
    overhead: int  # working memory of each stage
    stops: tuple[int, ...]  # the numbers of layers after which a stage may end, in ascending order

    @cached_property
    def _prefix_sums(self) -> tuple[list[int], list[int]]:
        return [0, *accumulate(self.layers)], [0, *accumulate(self.layer_work)]

    def memory(self, layers: range, pages: int, sequences: int = 1) -> int:
        """All that a stage needs, with KV for `pages` and recurrent states for `sequences`."""
        weights = self.held(layers)
        if layers.start == 0:
            weights += self.embedding - self.tied if self._is_last(layers) else self.embedding
        return weights + self.overhead + self.cache(layers).total(pages, sequences)

    def held(self, layers: range) -> int:
        """The weights that a large enough step reads."""
        return self._total(self._prefix_sums[0], layers)

    def work(self, layers: range) -> int:
        """The weights that one token reads."""
        return self._total(self._prefix_sums[1], layers)

    def _total(self, prefix_sums: list[int], layers: range) -> int:
        lm_head = self.lm_head if self._is_last(layers) else 0
        return prefix_sums[layers.stop] - prefix_sums[layers.start] + lm_head

    def _is_last(self, layers: range) -> bool:
        return layers.stop == len(self.layers)


@dataclass(frozen=True)
class StagePlan:
    node: str
    layers: range
    share: int = 0  # in a tensor group, its part of each layer relative to the other ranks'; otherwise 0


@dataclass(frozen=True)
class ChainPlan:
    """Where one replica of the model goes."""

    stages: tuple[StagePlan, ...]
    speed: float  # predicted tokens a second, under load

    @property
    def shares(self) -> tuple[int, ...]:
        """Each rank's share if the stages form a tensor group, and otherwise empty."""
        return tuple(stage.share for stage in self.stages if stage.share)


def place_replicas(nodes: Sequence[NodeResources], footprint: Footprint, least_pages: int) -> list[StagePlan]:
    """Place the whole model on every node that has room for it, for `least_pages` of KV and for one sequence."""
    layers = range(len(footprint.layers))
    needed = footprint.memory(layers, least_pages)
    if replicas := [StagePlan(node.id, layers) for node in nodes if node.memory >= needed]:
        return replicas
    short = format_bytes(max(needed - max((node.memory for node in nodes), default=0), 1e6))
    raise OutOfMemoryError(
        f"a replica needs {format_bytes(needed)}, and the largest node is {short} short; use `split='auto'`", "split"
    )


def place_pipeline(
    nodes: Sequence[NodeResources], footprint: Footprint, least_pages: int, wanted_pages: int
) -> tuple[StagePlan, ...]:
    """Divide the layers among as many of the nodes as possible. If the head is among them, it is `nodes[0]`.

    Each stage has room for one sequence, and for `wanted_pages` of KV if possible, but at least `least_pages`.
    """
    # The head goes first, which saves a network hop. The LM head is often the largest tensor, so it can help to put the
    # largest node last. Unless that helps, the given order wins, since noise in free memory would otherwise move layers
    # at each start.
    order = [*nodes[:1], *sorted(nodes[1:], key=lambda node: node.memory)]
    orders, speeds = dict.fromkeys([tuple(nodes), tuple(order)]), {node.id: node.speed for node in nodes}

    def seconds(stage: StagePlan) -> float:
        return footprint.work(stage.layers) / speeds[stage.node]

    for pages in _page_counts(least_pages, wanted_pages):
        if fitting := [_balance(each, footprint, pages) for each in orders if _fits(each, footprint, pages)]:
            return min(fitting, key=lambda stages: (-len(stages), max(map(seconds, stages))))
    needed, free = footprint.memory(range(len(footprint.layers)), least_pages), sum(node.memory for node in nodes)
    short = format_bytes(max(shortfall(order, footprint, least_pages), 1e6))
    raise OutOfMemoryError(
        f"the model needs {format_bytes(needed)} on one node and more when split, and its {len(nodes)} "
        f"node{'s have' if len(nodes) != 1 else ' has'} {format_bytes(free)}, which is {short} short; "
        "add a node, raise `memory`, use smaller weights or lower `ctx_size`"
    )


def _page_counts(least: int, wanted: int) -> Iterator[int]:
    """The sizes of KV pool to try, the largest first."""
    while wanted > least:
        yield wanted
        wanted //= 2
    yield least


def shortfall(order: Sequence[NodeResources], footprint: Footprint, pages: int) -> int:
    """The fewest extra bytes on the largest node that would make a pipeline fit."""
    largest = max(order, key=lambda node: node.memory, default=None)
    low, high = 0, footprint.memory(range(len(footprint.layers)), pages) - (largest.memory if largest else 0)
    while largest and high - low > 1:
        middle = (low + high) // 2
        grown = [replace(each, memory=each.memory + middle) if each is largest else each for each in order]
        low, high = (low, middle) if _fits(grown, footprint, pages) else (middle, high)
    return high


def _fits(order: Sequence[NodeResources], footprint: Footprint, pages: int) -> bool:
    """Whether every layer is placed once each node in turn has taken as many as it can."""
    done = 0
    for node in order:
        stops = footprint.stops[bisect_right(footprint.stops, done) :]
        done = max((stop for stop in stops if footprint.memory(range(done, stop), pages) <= node.memory), default=done)
    return done == len(footprint.layers)


def _balance(order: Sequence[NodeResources], footprint: Footprint, pages: int) -> tuple[StagePlan, ...]:
    """Divide layers that are known to fit among the nodes in order, minimising the slowest stage's time."""
    # Dynamic programming: layers placed so far -> ((nodes left out, slowest stage's time, total time), stages).
    best: dict[int, tuple[tuple[int, float, float], tuple[StagePlan, ...]]] = {0: ((0, 0.0, 0.0), ())}
    for node in order:
        before = best
        # Start from the choice of leaving this node out.
        best = {done: ((cost[0] + 1, cost[1], cost[2]), stages) for done, (cost, stages) in before.items()}
        for start, ((unused, slowest, total), stages) in before.items():
            for stop in footprint.stops[bisect_right(footprint.stops, start) :]:
                layers = range(start, stop)
                if footprint.memory(layers, pages) > node.memory:
                    break
                seconds = footprint.work(layers) / node.speed
                cost = unused, max(slowest, seconds), total + seconds
                if stop not in best or cost < best[stop][0]:
                    best[stop] = cost, (*stages, StagePlan(node.id, layers))
    return best[len(footprint.layers)][1]


def place_tensor_group(
    nodes: Sequence[NodeResources],
    layers: range,
    costs_of: Callable[[tuple[int, ...]], ShardCosts],
    least_pages: int,
    wanted_pages: int,
) -> tuple[StagePlan, ...]:
    """Give each node a share of every layer in proportion to its speed, as far as its memory allows.

    Each rank has room for one sequence, and for `wanted_pages` of KV if possible, but at least `least_pages`.
    """
    rooms = [max(node.memory - WORKING_BYTES, 0) for node in nodes]
    for pages in _page_counts(least_pages, wanted_pages):
        limits, closest = [1.0] * len(nodes), float("inf")
        for _ in range(_ATTEMPTS):
            fractions = _capped_fractions([node.speed for node in nodes], limits)
            shares = tuple(max(1, round(_LARGEST_SHARE * each / max(fractions))) for each in fractions)
            needs = [rank.weights + rank.cache.total(pages, 1) for rank in costs_of(shares).ranks]
            if not (short := sum(max(need - room, 0) for need, room in zip(needs, rooms, strict=True))):
                return tuple(StagePlan(node.id, layers, share) for node, share in zip(nodes, shares, strict=True))
            closest = min(closest, short)
            limits = [
                min(limit, fraction) * 0.98 * room / need if need > room else limit
                for limit, fraction, need, room in zip(limits, fractions, needs, rooms, strict=True)
            ]
            if sum(limits) < 1 or sum(needs) > sum(rooms):
                break
    raise OutOfMemoryError(
        f"a tensor split over {len(nodes)} nodes is about {format_bytes(max(closest, 1e6))} short, since each holds "
        "some tensors whole; use `split='auto'`, add a node, raise `memory`, use smaller weights or lower `ctx_size`",
        "split",
    )


def _capped_fractions(speeds: Sequence[float], limits: Sequence[float]) -> list[float]:
    """Fractions that add up to 1, in proportion to the speeds, but with none over its limit."""
    fractions, left, speed = [0.0] * len(speeds), 1.0, sum(speeds)
    for index in sorted(range(len(speeds)), key=lambda index: limits[index] / speeds[index]):
        fractions[index] = min(limits[index], left * speeds[index] / speed)
        left, speed = left - fractions[index], speed - speeds[index]
    return fractions
