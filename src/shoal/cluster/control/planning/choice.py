"""How `--split auto` chooses among placements, and how a choice is put into words."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shoal._errors import CheckpointError, OutOfMemoryError
from shoal._host import format_link
from shoal.backends.common.sizing import Capacity
from shoal.cluster.control.planning.costs import Network, Rates
from shoal.cluster.control.planning.placement import ChainPlan, Split

# A placement that is running, or else replicas, gives way only to one that scores so much higher. Less than that is
# within the predictions' error, and isn't worth moving weights for.
MARGIN = 1.05

_NAMES = {"replicas": "replicas", "pipeline": "a pipeline", "tensor": "a tensor split"}


@dataclass(frozen=True)
class SizedChain:
    plan: ChainPlan
    backends: tuple[str, ...]  # of each stage
    capacity: Capacity
    reserved: Mapping[str, int]  # the most memory that it may use, by node


@dataclass(frozen=True)
class Candidate:
    split: Split  # never "auto"
    chains: tuple[SizedChain, ...]
    rates: Rates

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(stage.node for chain in self.chains for stage in chain.plan.stages)

    def describe(self) -> str:
        count = len(self.nodes)
        if count == 1:
            return "one node"
        return f"{count} replicas" if self.split == "replicas" else f"{_NAMES[self.split]} of {count} nodes"


def score(rates: Rates, *, load_only: bool) -> float:
    """One request and load count alike: twice the speed for one makes up for half the speed for the other."""
    return rates.under_load if load_only else math.sqrt(rates.one_request * rates.under_load)


def best_subset(
    place: Callable[[Sequence[str]], Candidate],
    speeds: Mapping[str, float],
    network: Network,
    score_of: Callable[[Candidate], float],
) -> Candidate:
    """Place a model on all the nodes, and then on ever fewer, without the slowest or the worst connected."""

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


def explain(
    chosen: Candidate, others: Sequence[Candidate], unfit: Mapping[Split, str], nodes: Sequence[str], network: Network
) -> str:
    """Why `auto` chose it. `unfit` says why each split that is missing can't be had on the `nodes`."""
    parts = [f"{chosen.describe()} should give {_rates(chosen)}"]
    if others:
        parts[0] += ", against " + ", and ".join(f"{_rates(each, short=True)} for {each.describe()}" for each in others)
    if tensor := next((each for each in (chosen, *others) if each.split == "tensor"), None):
        link = network.worst(tensor.nodes)
        is_cut = any(ends <= set(tensor.nodes) and not each for ends, each in network.links.items())
        measured = "is down" if is_cut else f"has {format_link(link.delay, link.bandwidth)}"
        parts += [f"a tensor split waits for its slowest link in every layer, which {measured}"] * bool(network.links)
    parts += [f"{_NAMES[split]} can't be used, since {reason}" for split, reason in unfit.items()]
    if unused := [network.names.get(node, node) for node in nodes if node not in chosen.nodes]:
        why = "no memory or back end for a replica" if chosen.split == "replicas" else "the rest are as fast without"
        parts.append(f"left out: {', '.join(unused)} ({why})")
    return "; ".join(parts)


def _rates(candidate: Candidate, *, short: bool = False) -> str:
    one, loaded = f"{candidate.rates.one_request:,.1f}", f"{candidate.rates.under_load:,.1f}"
    return f"{one} and {loaded}" if short else f"{one} tokens a second for one request and {loaded} under load"
