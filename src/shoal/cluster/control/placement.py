"""Which node runs which layers. Pure functions of what the nodes report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes

Split = Literal["auto", "pipeline", "replicas"]

_ALIKE = 0.85  # speeds within this of each other differ only by the noise of measuring


@dataclass(frozen=True)
class Machine:
    id: str
    memory: int  # bytes that this model may take
    speed: float
    can_run: bool = True  # whether its back end runs this model


@dataclass(frozen=True)
class Demand:
    """A model, in bytes. Work is the bytes that a token reads."""

    layers: tuple[int, ...]
    layer_work: tuple[int, ...]
    embedding: int  # on the first stage
    head: int  # on the last, which reads it too
    tied: bool  # a stage that has both stores one
    page_bytes: tuple[int, ...]  # by a stage's number of layers, from 0
    overhead: int  # on each stage

    @cached_property
    def _sums(self) -> tuple[list[int], list[int]]:
        return [0, *accumulate(self.layers)], [0, *accumulate(self.layer_work)]

    def memory(self, layers: range, pages: int) -> int:
        first, last = layers.start == 0, layers.stop == len(self.layers)
        ends = self.embedding * (first and not (last and self.tied)) + self.head * last
        weights = self._sums[0][layers.stop] - self._sums[0][layers.start]
        return weights + ends + self.overhead + pages * self.page_bytes[len(layers)]

    def work(self, layers: range) -> int:
        return self._sums[1][layers.stop] - self._sums[1][layers.start] + self.head * (layers.stop == len(self.layers))


@dataclass(frozen=True)
class Share:
    node: str
    layers: range


@dataclass(frozen=True)
class Chain:
    """One copy of the model."""

    shares: tuple[Share, ...]
    spare_pages: int  # the most that every stage could hold
    speed: float  # of its slowest stage, in passes over the model


def place(
    machines: Sequence[Machine], demand: Demand, split: Split, least_pages: int, wanted_pages: int
) -> list[Chain]:
    """The first machine is the head. Every chain holds `least_pages`, and nearer `wanted_pages` if it can."""
    usable, whole = _evened([machine for machine in machines if machine.can_run]), range(len(demand.layers))
    roomy = [machine for machine in usable if machine.memory >= demand.memory(whole, least_pages)]
    if roomy and (split == "replicas" or (split == "auto" and len(roomy) == len(usable))):
        return [_chain([(machine, whole)], demand) for machine in roomy]
    # A step starts on the head at no cost, and the output layer, often the largest tensor, goes last.
    order = usable[:1] + sorted(usable[1:], key=lambda machine: machine.memory)
    pages = max(wanted_pages, least_pages)
    while split != "replicas":
        if stages := _balance(order, demand, pages, use_all=split == "pipeline"):
            return [_chain(stages, demand)]
        if pages == least_pages:
            break
        pages = max(pages // 2, least_pages)
    needed, free = demand.memory(whole, least_pages), sum(machine.memory for machine in usable)
    short = format_bytes(max(shortfall(order, demand, least_pages, alone=split == "replicas"), 1e6))
    if split == "replicas":
        raise OutOfMemoryError(
            f"a replica needs {format_bytes(needed)}, and the largest node is {short} short; use --split auto"
        )
    raise OutOfMemoryError(
        f"the model needs {format_bytes(needed)} on one node and more when split, and its {len(usable)} "
        f"node{'s have' if len(usable) != 1 else ' has'} {format_bytes(free)}, which is {short} short; "
        "add a node, raise --memory, use smaller weights or lower --ctx-size"
    )


def shortfall(order: Sequence[Machine], demand: Demand, pages: int, *, alone: bool = False) -> int:
    """The fewest bytes that the largest machine needs in addition."""
    largest = max(order, key=lambda machine: machine.memory, default=None)
    low, high = 0, demand.memory(range(len(demand.layers)), pages) - (largest.memory if largest else 0)
    while largest and not alone and high - low > 1:
        middle = (low + high) // 2
        grown = [replace(each, memory=each.memory + middle) if each is largest else each for each in order]
        low, high = (low, middle) if _balance(grown, demand, pages, use_all=False) else (middle, high)
    return high


def _evened(machines: Sequence[Machine]) -> list[Machine]:
    level, speeds = 0.0, {}
    for speed in sorted({machine.speed for machine in machines}, reverse=True):
        level = speeds[speed] = level if level and speed >= _ALIKE * level else speed
    return [replace(machine, speed=speeds[machine.speed]) for machine in machines]


_Stages = list[tuple[Machine, range]]


def _balance(order: Sequence[Machine], demand: Demand, pages: int, *, use_all: bool) -> _Stages | None:
    """Ranges in this order that fit, with the quickest slowest stage. A machine may get none."""
    # For each count of layers placed so far: (machines left out, the slowest stage's time, all stages' time), and how.
    best: dict[int, tuple[tuple[int, float, float], _Stages]] = {0: ((0, 0.0, 0.0), [])}
    for machine in order:
        before, best = best, {done: ((r[0] + use_all, r[1], r[2]), stages) for done, (r, stages) in best.items()}
        for start, ((unused, slowest, total), stages) in before.items():
            for stop in range(start + 1, len(demand.layers) + 1):
                layers = range(start, stop)
                if demand.memory(layers, pages) <= machine.memory:
                    seconds = demand.work(layers) / machine.speed
                    rank = unused, max(slowest, seconds), total + seconds
                    if stop not in best or rank < best[stop][0]:
                        best[stop] = rank, [*stages, (machine, layers)]
    return best[len(demand.layers)][1] if len(demand.layers) in best else None


def _chain(stages: _Stages, demand: Demand) -> Chain:
    return Chain(
        tuple(Share(machine.id, layers) for machine, layers in stages),
        min(
            (machine.memory - demand.memory(layers, 0)) // demand.page_bytes[len(layers)] for machine, layers in stages
        ),
        min(machine.speed / demand.work(layers) for machine, layers in stages),
    )
