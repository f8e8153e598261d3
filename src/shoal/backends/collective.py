"""How the ranks of a tensor split exchange their results."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol


class Collective(Protocol):
    """One rank's connection to the others. Any of its stage's threads may call it, one at a time."""

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        """Send this rank's part to the others, and fill theirs. All ranks give the same lengths, and some may be 0.

        If it raises, the stage skips the other gathers of that `forward` or `logits`, and raises the same error.
        """


class GatherAttempt(NamedTuple):
    """The addresses of a compiled function(state, parts, is_done) and of its state.

    `parts` has each rank's address and size, as int64. If it has gathered them, it sets the int64 at `is_done` to 1.
    Otherwise `all_gather` must be called next, with the same parts.
    """

    function: int
    state: int


class CompiledCollective(Collective, Protocol):
    """A collective whose usual gather needs no Python."""

    attempt: GatherAttempt
