"""Predicts how fast each split decodes, from the measured speeds of nodes and links. It ignores attention's time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise

from shoal.backends.contract import steps_in_flight
from shoal.models.parts import experts_of
from shoal.models.spec import Model

_STEP_SECONDS = 5e-4  # to schedule a step and hand its tokens on
_GATHER_SECONDS = 2e-5  # a rank's CPU time in a gather, for each peer; TLS takes about three times as long


@dataclass(frozen=True)
class NodeSpeed:
    multiply: float  # multiply-adds a second
    bandwidth: float  # bytes of weights a second


@dataclass(frozen=True)
class Link:
    delay: float  # seconds, one way
    bandwidth: float  # bytes a second

    def seconds(self, size: float) -> float:
        return self.delay + size / self.bandwidth


_LOCAL = Link(0.0, math.inf)
_UNREACHABLE = Link(1000.0, 1.0)  # finite, so that splits with such a link still compare


@dataclass(frozen=True)
class Network:
    head: str
    # By the two nodes' ids. None if they can't reach each other; a link that isn't listed costs nothing.
    links: Mapping[frozenset[str], Link | None] = field(default_factory=dict)
    names: Mapping[str, str] = field(default_factory=dict)  # for messages, by id

    def link(self, one: str, other: str) -> Link:
        return self.links.get(frozenset((one, other)), _LOCAL) or _UNREACHABLE

    def worst(self, nodes: Sequence[str]) -> Link:
        """The longest delay and the least bandwidth between any two of the nodes."""
        links = [_LOCAL, *(self.link(*pair) for pair in combinations(nodes, 2))]
        return Link(max(link.delay for link in links), min(link.bandwidth for link in links))


@dataclass(frozen=True)
class Work:
    """The bytes of weights that a stage reads in a step."""

    held: int  # at most, when a large step uses every expert
    active: int  # for a step of one token


@dataclass(frozen=True)
class Gathers:
    count: int  # in a step
    size: int  # bytes of all their parts, for each token


@dataclass(frozen=True)
class Rates:
    """Generated tokens a second."""

    one_request: float
    under_load: float  # of all the requests together

    @staticmethod
    def of_replicas(each: Sequence["Rates"]) -> "Rates":
        return Rates(max(rates.one_request for rates in each), sum(rates.under_load for rates in each))


@dataclass(frozen=True)
class CostModel:
    load: int  # requests at once on each replica
    products_per_byte: float  # multiply-adds for each byte of weights
    expert_fraction: float  # the fraction of a layer's routed experts that one token uses
    hidden_bytes: int  # the size of one token's hidden state, as it passes between two stages

    @staticmethod
    def of(model: Model, active_bytes: int, load: int) -> "CostModel":
        mixtures = filter(None, (experts_of(layer.mlp) for layer in model.layers))
        fraction = min((each.routing.active / len(each.experts) for each in mixtures), default=1.0)
        return CostModel(load, model.active_parameters / active_bytes, fraction, 4 * model.spec.row_width)

    def step_seconds(self, speed: NodeSpeed, work: Work, tokens: float) -> float:
        """Reading and multiplying overlap only partly. The root of the sum of their squares fits measured steps."""
        # The chance that another token uses a given expert that the first token doesn't, if routing is uniform.
        also_used = 1 - (1 - self.expert_fraction) ** (tokens - 1)
        reading = (work.active + also_used * (work.held - work.active)) / speed.bandwidth
        return math.hypot(reading, tokens * work.active * self.products_per_byte / speed.multiply)

    def pipeline(self, stages: Sequence[tuple[str, NodeSpeed, Work]], network: Network) -> Rates:
        """A whole replica on one node is a pipeline of one stage."""
        nodes, depth = [node for node, _, _ in stages], len(stages)
        between = [network.link(*pair) for pair in pairwise(nodes)]
        ends = network.link(network.head, nodes[0]).delay + network.link(nodes[-1], network.head).delay

        def rate(requests: int) -> float:
            steps = min(requests, steps_in_flight(depth, requests))
            tokens = requests / steps
            busy = [self.step_seconds(speed, work, tokens) for _, speed, work in stages]
            busy += [tokens * self.hidden_bytes / link.bandwidth for link in between]
            round_trip = _STEP_SECONDS + ends + sum(busy) + sum(link.delay for link in between)
            return requests / max(round_trip, steps * max(busy))

        return Rates(rate(1), rate(self.load))

    def tensor(self, ranks: Sequence[tuple[str, NodeSpeed, Work]], gathers: Gathers, network: Network) -> Rates:
        nodes, active = [node for node, _, _ in ranks], [work.active for _, _, work in ranks]
        link, peers = network.worst(nodes), len(ranks) - 1
        # Each rank has one network interface, on which it sends its part to every peer while it receives theirs.
        busiest = max(peers * max(active), sum(active) - min(active)) / sum(active)
        ends = 2 * max(network.link(network.head, node).delay for node in nodes)
        waiting = _STEP_SECONDS + ends + gathers.count * (link.delay + peers * _GATHER_SECONDS)

        def rate(tokens: int) -> float:
            computing = max(self.step_seconds(speed, work, tokens) for _, speed, work in ranks)
            return tokens / (waiting + computing + tokens * gathers.size * busiest / link.bandwidth)

        return Rates(rate(1), rate(self.load))
