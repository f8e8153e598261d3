"""The parts that one rank of a tensor split has in place of whole ones, which say where results must be gathered."""

from dataclasses import dataclass
from itertools import accumulate

from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import Tensor
from shoal.models.primitives import Linear, Norm
from shoal.models.spec import Model


@dataclass(frozen=True)
class Division:
    """Columns that lie on several ranks. They are `repeats` equal runs, each cut at the same `edges`."""

    edges: tuple[int, ...]  # rising from 0, with one more than there are ranks
    repeats: int = 1

    @property
    def ranks(self) -> range:
        return range(len(self.edges) - 1)

    @property
    def width(self) -> int:
        return self.edges[-1] * self.repeats

    def runs(self, rank: int) -> tuple[range, ...]:
        """The columns that a rank has, end to end."""
        starts = range(0, self.width, self.edges[-1])
        return tuple(range(start + self.edges[rank], start + self.edges[rank + 1]) for start in starts)

    def size(self, rank: int) -> int:
        return (self.edges[rank + 1] - self.edges[rank]) * self.repeats

    def times(self, size: int) -> "Division":
        """From a division of heads, that of their columns."""
        return Division(tuple(edge * size for edge in self.edges), self.repeats)

    def keeps_runs_of(self, size: int) -> bool:
        """Whether every so many columns, counted from the first, lie on one rank."""
        return all(edge % size == 0 for edge in (self.edges if self.repeats > 1 else self.edges[:-1]))


@dataclass(frozen=True)
class Shard:
    """One rank of a tensor split."""

    rank: int
    shares: tuple[float, ...]  # every rank's, relative to each other

    def __post_init__(self) -> None:
        if not (0 <= self.rank < len(self.shares) and all(0 < share < float("inf") for share in self.shares)):
            raise ValueError(f"rank {self.rank} needs a positive share for itself and each other, not {self.shares}")


def divide(count: int, shares: tuple[float, ...]) -> Division | None:
    """So many things by their shares, with at least one for each rank. None if there are too few, or one rank."""
    if not 1 < len(shares) <= count:
        return None
    sizes = [max(1, int(count * share / sum(shares))) for share in shares]
    ranks = range(len(shares))
    # The rank that would finish last sets the pace.
    while sum(sizes) > count:
        sizes[max((rank for rank in ranks if sizes[rank] > 1), key=lambda rank: sizes[rank] / shares[rank])] -= 1
    while sum(sizes) < count:
        sizes[min(ranks, key=lambda rank: (sizes[rank] + 1) / shares[rank])] += 1
    return Division((0, *accumulate(sizes)))


@dataclass(frozen=True, kw_only=True)
class SplitLinear(Linear):
    """Some of a linear's rows. It may be given a residual for all of them, or for its own."""

    own: range
    inputs: Division | None  # it is given this rank's columns, and gathers them first
    outputs: Division | None  # its result is gathered


@dataclass(frozen=True, kw_only=True)
class SplitNorm(Norm):
    """It is given this rank's columns, and gathers them first."""

    inputs: Division


@dataclass(frozen=True)
class SplitLowRank(LowRank):
    whole_b: Tensor  # which `b` has some rows of, and whose largest value decides how they are rounded


@dataclass(frozen=True, kw_only=True)
class ShardedModel(Model):
    """What one rank holds and computes. Its spec is the whole model's."""

    shard: Shard
    tokens: Division | None  # the rows of its tables of embeddings
