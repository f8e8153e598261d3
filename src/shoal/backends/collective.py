"""How the ranks of a tensor split exchange their results."""

from collections.abc import Sequence
from typing import Protocol


class Collective(Protocol):
    """One rank's connection to the others. Any of its stage's threads may call it, one at a time."""

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        """Send this rank's part to the others, and fill theirs. All ranks give the same lengths, and some may be 0.

        If it raises, the stage skips the other gathers of that `forward` or `logits`, and raises the same error.
        """
