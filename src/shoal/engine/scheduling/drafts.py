"""Guesses a sequence's next tokens from an earlier place where its last few tokens stood."""

from array import array
from dataclasses import dataclass

MOST_DRAFTS = 15  # for one sequence
STEP_DRAFTS = 64  # for one step

_NGRAMS = (8, 4, 3, 2)
_LONGEST = 16  # longer matches are all alike
_LOOKBACK = 32768  # tokens


@dataclass(frozen=True, slots=True)
class NgramMatch:
    tokens: list[int]
    matched: int  # how many tokens before them are the same in both places


def guess(tokens: "array[int]") -> NgramMatch | None:
    """What followed the latest of the longest earlier matches."""
    recent = tokens[-_LOOKBACK:]
    data, width = recent.tobytes(), recent.itemsize
    for length in _NGRAMS:
        needle, at = data[-length * width :], len(data) - width
        while (at := data.rfind(needle, 0, at)) > 0 and at % width:
            at += len(needle) - 1
        if at >= 0:
            end = at // width + length
            while length < min(end, _LONGEST) and recent[end - length - 1] == recent[-length - 1]:
                length += 1
            following = recent[end : end + MOST_DRAFTS].tolist()
            # A match that runs up to the present is a loop, which goes on repeating.
            return NgramMatch((following * MOST_DRAFTS)[:MOST_DRAFTS], length)
    return None


class AcceptanceRates:
    """How often guesses come true, by the length of their match. It learns from guesses that weren't drafted too."""

    def __init__(self) -> None:
        self._chance = [min(0.9, 0.1 * matched) for matched in range(_LONGEST + 1)]

    def worthwhile(self, guess: NgramMatch, threshold: float) -> int:
        """How many of the tokens are likely enough to be reached and accepted."""
        reached = 1.0
        for count in range(len(guess.tokens)):
            reached *= self._chance[min(guess.matched + count, _LONGEST)]
            if reached < threshold:
                return count
        return len(guess.tokens)

    def observe(self, guess: NgramMatch, actual: list[int]) -> None:
        for matched, (guessed, token) in enumerate(zip(guess.tokens, actual, strict=False), guess.matched):
            index = min(matched, _LONGEST)
            self._chance[index] += 0.03 * ((guessed == token) - self._chance[index])
            if guessed != token:
                break
