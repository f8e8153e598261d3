"""Which node runs which layers. Pure functions of what the nodes report."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes
from shoal.backends.common.sizing import CacheCost

Split = Literal["auto", "pipeline", "replicas", "tensor"]

_SIMILAR_SPEED = 0.85  # a speed above this fraction of another differs from it only by measurement noise


@dataclass(frozen=True)
class NodeResources:
    id: str
    memory: int  # bytes that this model may take
    speed: float  # multiply-adds a second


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

    def work(self, layers: range) -> int:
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
    spare: tuple[int, ...]  # the bytes that each stage has for its KV and recurrent states
    speed: float  # of its slowest stage; only comparable between chains of one model

    @property
    def shares(self) -> tuple[int, ...]:
        """By rank, if the stages form a tensor group: each then has every layer. Otherwise empty."""
        return tuple(stage.share for stage in self.stages if stage.share)


def place(
    nodes: Sequence[NodeResources], footprint: Footprint, split: Split, least_pages: int, wanted_pages: int
) -> list[ChainPlan]:
    """Plan the replicas. `nodes[0]` is the head.

    Each holds one sequence's windows and states, and at least `least_pages`, or `wanted_pages` if it can.
    """
    usable, all_layers = _merge_similar_speeds(nodes), range(len(footprint.layers))
    large_enough = [node for node in usable if node.memory >= footprint.memory(all_layers, least_pages)]
    if large_enough and (split == "replicas" or (split == "auto" and len(large_enough) == len(usable))):
        return [_plan([(node, all_layers)], footprint) for node in large_enough]
    # The head goes first, which saves a network hop. The largest node goes last, as the LM head is often the largest
    # tensor.
    order = usable[:1] + sorted(usable[1:], key=lambda node: node.memory)
    pages = max(wanted_pages, least_pages)
    while split != "replicas":
        if stages := _balance(order, footprint, pages, use_all=split == "pipeline"):
            return [_plan(stages, footprint)]
        if pages == least_pages:
            break
        pages = max(pages // 2, least_pages)
    needed, free = footprint.memory(all_layers, least_pages), sum(node.memory for node in usable)
    short = format_bytes(max(shortfall(order, footprint, least_pages, alone=split == "replicas"), 1e6))
    if split == "replicas":
        raise OutOfMemoryError(
            f"a replica needs {format_bytes(needed)}, and the largest node is {short} short; use --split auto"
        )
    raise OutOfMemoryError(
        f"the model needs {format_bytes(needed)} on one node and more when split, and its {len(usable)} "
        f"node{'s have' if len(usable) != 1 else ' has'} {format_bytes(free)}, which is {short} short; "
        "add a node, raise --memory, use smaller weights or lower --ctx-size"
    )


def shortfall(order: Sequence[NodeResources], footprint: Footprint, pages: int, *, alone: bool = False) -> int:
    """The fewest extra bytes on the largest node that would make the model fit."""
    largest = max(order, key=lambda node: node.memory, default=None)
    low, high = 0, footprint.memory(range(len(footprint.layers)), pages) - (largest.memory if largest else 0)
    while largest and not alone and high - low > 1:
        middle = (low + high) // 2
        grown = [replace(each, memory=each.memory + middle) if each is largest else each for each in order]
        low, high = (low, middle) if _balance(grown, footprint, pages, use_all=False) else (middle, high)
    return high


def _merge_similar_speeds(nodes: Sequence[NodeResources]) -> list[NodeResources]:
    level, speeds = 0.0, {}
    for speed in sorted({node.speed for node in nodes}, reverse=True):
        level = speeds[speed] = level if level and speed >= _SIMILAR_SPEED * level else speed
    return [replace(node, speed=speeds[node.speed]) for node in nodes]


_Stages = list[tuple[NodeResources, range]]


def _balance(order: Sequence[NodeResources], footprint: Footprint, pages: int, *, use_all: bool) -> _Stages | None:
    """Split the layers over the nodes in order, within memory, minimising the slowest stage. A node may get none."""
    # Dynamic programming: layers placed so far -> ((nodes left out, slowest stage's time, total time), stages).
    best: dict[int, tuple[tuple[int, float, float], _Stages]] = {0: ((0, 0.0, 0.0), [])}
    for node in order:
        before, best = best, {done: ((r[0] + use_all, r[1], r[2]), stages) for done, (r, stages) in best.items()}
        for start, ((unused, slowest, total), stages) in before.items():
            for stop in footprint.stops[bisect_right(footprint.stops, start) :]:
                layers = range(start, stop)
                if footprint.memory(layers, pages) > node.memory:
                    break
                seconds = footprint.work(layers) / node.speed
                rank = unused, max(slowest, seconds), total + seconds
                if stop not in best or rank < best[stop][0]:
                    best[stop] = rank, [*stages, (node, layers)]
    return best[len(footprint.layers)][1] if len(footprint.layers) in best else None


def _plan(stages: _Stages, footprint: Footprint) -> ChainPlan:
    return ChainPlan(
        tuple(StagePlan(node.id, layers) for node, layers in stages),
        tuple(node.memory - footprint.memory(layers, 0, 0) for node, layers in stages),
        min(node.speed / footprint.work(layers) for node, layers in stages),
    )
