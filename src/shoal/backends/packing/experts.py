"""A layer's routed experts in the packed layout, and those that the CPU holds for a stage on a card."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal.backends.packing.weights import Matrix
from shoal.checkpoints.blocks import Floats


class PackedExperts(NamedTuple):
    """Each matrix has the rows of one expert after another."""

    inner: Sequence[Matrix]  # interleaved: any gates, and the ups
    down: Matrix


class HostExperts(NamedTuple):
    compute: Callable[[Floats, Floats], Floats]  # `Ops.experts` of x and the router's logits, on the CPU's kernels
    packed: PackedExperts
