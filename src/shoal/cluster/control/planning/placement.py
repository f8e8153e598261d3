"""Which node runs which layers. Pure functions of what the nodes report."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes
from shoal.backends.common.sizing import CacheCost

Split = Literal["auto", "pipeline", "replicas", "tensor"]


@dataclass(frozen=True)
class NodeResources:
    id: str
    memory: int  # bytes that this model may take
    speed: float  # at this model, relative to the other nodes


@dataclass(frozen=True)
class Footprint:
    """The sizes of a model's parts, in bytes."""

    layers: tuple[int, ...]  # each layer's weights
    layer_work: tuple[int, ...]  # the weights that one token reads in each layer: fewer, with experts
    embedding: int  # on the first stage
    lm_head: int  # on the last stage, where every token reads it
    tied: int  # that are part of both the embedding and the LM head, so a stage with both stores them once
    cache: Callable[[range], CacheCost]  # of a stage's KV and recurrent states
    overhead: int  # working memory of each stage
    stops: tuple[int, ...]  # the counts of layers after which a stage may end, rising

    @cached_property
    def _prefix_sums(self) -> tuple[list[int], list[int]]:
        return [0, *accumulate(self.layers)], [0, *accumulate(self.layer_work)]

    def memory(self, layers: range, pages: int, sequences: int = 1) -> int:
        first, last = layers.start == 0, layers.stop == len(self.layers)
        ends = self.embedding * first + self.lm_head * last - self.tied * (first and last)
        weights = self._prefix_sums[0][layers.stop] - self._prefix_sums[0][layers.start]
        return weights + ends + self.overhead + self.cache(layers).total(pages, sequences)

    def held(self, layers: range) -> int:
        """The weights that a large enough step reads."""
        return sum(self.layers[layers.start : layers.stop]) + self.lm_head * (layers.stop == len(self.layers))

    def work(self, layers: range) -> int:
        """The weights that one token reads."""
        return (
            self._prefix_sums[1][layers.stop]
            - self._prefix_sums[1][layers.start]
            + self.lm_head * (layers.stop == len(self.layers))
        )


@dataclass(frozen=True)
class StagePlan:
    node: str
    layers: range
    share: int = 0  # of each layer, relative to those of the other ranks of a tensor group; 0 outside one


@dataclass(frozen=True)
class ChainPlan:
    """Where one replica of the model goes."""

    stages: tuple[StagePlan, ...]
    speed: float  # predicted tokens a second, under load

    @property
    def shares(self) -> tuple[int, ...]:
        """By rank, if the stages form a tensor group: each then has every layer. Otherwise empty."""
        return tuple(stage.share for stage in self.stages if stage.share)


def place_replicas(nodes: Sequence[NodeResources], footprint: Footprint, least_pages: int) -> list[StagePlan]:
    """A whole model on each node that holds it, with one sequence's windows and states and `least_pages`."""
    layers = range(len(footprint.layers))
    needed = footprint.memory(layers, least_pages)
    if replicas := [StagePlan(node.id, layers) for node in nodes if node.memory >= needed]:
        return replicas
    short = format_bytes(max(needed - max((node.memory for node in nodes), default=0), 1e6))
    raise OutOfMemoryError(
        f"a replica needs {format_bytes(needed)}, and the largest node is {short} short; use --split auto"
    )


def place_pipeline(
    nodes: Sequence[NodeResources], footprint: Footprint, least_pages: int, wanted_pages: int
) -> tuple[StagePlan, ...]:
    """Layers for as many of the nodes as can have some. `nodes[0]` is the head, if it is among them.

    Each holds one sequence's windows and states, and at least `least_pages`, or `wanted_pages` if it can.
    """
    # The head goes first, which saves a network hop. The LM head is often the largest tensor, so it can help to put the
    # largest node last. If it doesn't, the order ignores free memory, whose noise would move layers at each start.
    order = [*nodes[:1], *sorted(nodes[1:], key=lambda node: node.memory)]
    orders, speeds = dict.fromkeys([tuple(nodes), tuple(order)]), {node.id: node.speed for node in nodes}

    def seconds(stage: StagePlan) -> float:
        return footprint.work(stage.layers) / speeds[stage.node]

    for pages in page_counts(least_pages, wanted_pages):
        if fitting := [_balance(each, footprint, pages) for each in orders if _fits(each, footprint, pages)]:
            return min(fitting, key=lambda stages: (-len(stages), max(map(seconds, stages))))
    needed, free = footprint.memory(range(len(footprint.layers)), least_pages), sum(node.memory for node in nodes)
    short = format_bytes(max(shortfall(order, footprint, least_pages), 1e6))
    raise OutOfMemoryError(
        f"the model needs {format_bytes(needed)} on one node and more when split, and its {len(nodes)} "
        f"node{'s have' if len(nodes) != 1 else ' has'} {format_bytes(free)}, which is {short} short; "
        "add a node, raise --memory, use smaller weights or lower --ctx-size"
    )


def page_counts(least: int, wanted: int) -> Iterator[int]:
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
    """Whether any layers are left once each node has taken all that it can."""
    done = 0
    for node in order:
        stops = footprint.stops[bisect_right(footprint.stops, done) :]
        done = max((stop for stop in stops if footprint.memory(range(done, stop), pages) <= node.memory), default=done)
    return done == len(footprint.layers)


def _balance(order: Sequence[NodeResources], footprint: Footprint, pages: int) -> tuple[StagePlan, ...]:
    """Split layers that fit over the nodes in order, minimising the slowest stage. A node may get none."""
    # Dynamic programming: layers placed so far -> ((nodes left out, slowest stage's time, total time), stages).
    best: dict[int, tuple[tuple[int, float, float], tuple[StagePlan, ...]]] = {0: ((0, 0.0, 0.0), ())}
    for node in order:
        before, best = best, {done: ((r[0] + 1, r[1], r[2]), stages) for done, (r, stages) in best.items()}
        for start, ((unused, slowest, total), stages) in before.items():
            for stop in footprint.stops[bisect_right(footprint.stops, start) :]:
                layers = range(start, stop)
                if footprint.memory(layers, pages) > node.memory:
                    break
                seconds = footprint.work(layers) / node.speed
                rank = unused, max(slowest, seconds), total + seconds
                if stop not in best or rank < best[stop][0]:
                    best[stop] = rank, (*stages, StagePlan(node.id, layers))
    return best[len(footprint.layers)][1]
