"""Decides which experts stay in memory: those that tokens have chosen most, lately and over a longer time.

Evicting the least recently used would get no hits from large steps, each of which uses every expert in turn. Here an
expert that is seldom chosen is the next to go once it has been multiplied, so the others stay.
"""

import numpy as np
from numpy.typing import NDArray

from shoal.backends.common import memory

_HALF_LIVES = np.array([[16.0], [1024.0]])  # in tokens, of an expert's two moving averages
_MOST_WEIGHT = 256  # a larger step counts as this many tokens


class ExpertSlots:
    """The places in memory for the experts of some layers, which all have one shape and format."""

    def __init__(self, layers: int, experts: int, active: int, slots: int) -> None:
        """At first, each layer has its first few experts."""
        self.count = slots
        self.slot_of = np.full((layers, experts), -1, np.int32)  # -1 for an expert that is on the disk
        self._owners = np.arange(slots) % layers * experts + np.arange(slots) // layers  # indices into `slot_of`
        self.slot_of.flat[self._owners] = np.arange(slots)
        self._chances = np.full((layers, len(_HALF_LIVES), experts), active / experts)  # that a token chooses each
        self._worth = self._chances.sum(axis=1)

    def table_address(self, layer: int) -> int:
        return memory.address(self.slot_of[layer])

    def observe(self, layer: int, choices: NDArray[np.float64], tokens: int) -> None:
        """`choices` has how many of a step's tokens chose each expert."""
        chances = self._chances[layer]
        chances += (1 - 2 ** (-min(tokens, _MOST_WEIGHT) / _HALF_LIVES)) * (choices / tokens - chances)
        self._worth[layer] = chances[0] + chances[1]

    def admit(self, layer: int, experts: list[int], spared: NDArray[np.intp]) -> NDArray[np.intp]:
        """Give these experts the slots that are worth least, and return those. The layer's `spared` experts stay."""
        worth = self._worth.take(self._owners)
        worth[self.slot_of[layer, spared]] = np.inf
        slots = np.argpartition(worth, len(experts) - 1)[: len(experts)]
        evicted = self._owners[slots]
        self.slot_of.put(evicted[self.slot_of.take(evicted) == slots], -1)
        self.slot_of[layer, experts] = slots
        self._owners[slots] = np.add(experts, layer * self.slot_of.shape[1])
        return slots

    def clear(self) -> None:
        """Forget what the slots hold. Each keeps its owner only as a measure of its worth."""
        self.slot_of[:] = -1
