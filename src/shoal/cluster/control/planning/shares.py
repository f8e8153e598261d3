"""Each node's share of a tensor group. Pure functions of what the nodes report."""

from collections.abc import Callable, Sequence

from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes
from shoal.backends.common.sizing import WORKING_BYTES
from shoal.backends.shard_costs import ShardCosts
from shoal.cluster.control.planning.placement import NodeResources, StagePlan, page_counts

_PARTS = 100  # the share of the node that gets the most
_ATTEMPTS = 12  # heads and blocks are dealt whole, so a smaller share may need no less memory

CostsOf = Callable[[tuple[int, ...]], ShardCosts]


def place_tensor_group(
    nodes: Sequence[NodeResources], layers: range, costs_of: CostsOf, least_pages: int, wanted_pages: int
) -> tuple[StagePlan, ...]:
    """Shares in proportion to the nodes' speeds, as far as their memory allows.

    Each holds one sequence's windows and states, and at least `least_pages`, or `wanted_pages` if it can.
    """
    rooms = [max(node.memory - WORKING_BYTES, 0) for node in nodes]
    for pages in page_counts(least_pages, wanted_pages):
        limits, closest = [1.0] * len(nodes), float("inf")
        for _ in range(_ATTEMPTS):
            fractions = _fill([node.speed for node in nodes], limits)
            shares = tuple(max(1, round(_PARTS * each / max(fractions))) for each in fractions)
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
        "some tensors whole; use --split auto, add a node, raise --memory, use smaller weights or lower --ctx-size"
    )


def _fill(speeds: Sequence[float], limits: Sequence[float]) -> list[float]:
    """Fractions that add up to 1, in proportion to the speeds, but with none over its limit."""
    fractions, left, speed = [0.0] * len(speeds), 1.0, sum(speeds)
    for index in sorted(range(len(speeds)), key=lambda index: limits[index] / speeds[index]):
        fractions[index] = min(limits[index], left * speeds[index] / speed)
        left, speed = left - fractions[index], speed - speeds[index]
    return fractions
