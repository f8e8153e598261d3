"""Speculative decoding: drafters propose a sequence's next tokens, which the same step then verifies."""

from array import array
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from dataclasses import dataclass
from functools import partial

from shoal.backends.contract import Span, SpanResult
from shoal.engine.scheduling.sequence import Sequence

MAX_SEQUENCE_DRAFTS = 15
MAX_STEP_DRAFTS = 64

_NGRAM_SIZES = (8, 4, 3, 2)
_MAX_MATCH = 16  # longer matches count as this long
_LOOKBACK = 32768  # tokens


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int]  # the step may verify fewer
    observe: Callable[[list[int]], None]  # called with the tokens that the model really generated


@dataclass(frozen=True, slots=True)
class DraftPrice:
    threshold: float  # the chance of acceptance from which a token is worth verifying
    step_seconds: float  # of the step without drafts
    verifying_seconds: Callable[[int], float]  # the time that a number of drafts adds to the step
    running: int  # the model's running sequences, counting those in a cluster's other steps and replicas


class Drafter:
    """The interface of all drafters. This base class proposes nothing."""

    def propose(self, sequences: Items[Sequence], price: DraftPrice) -> Mapping[Sequence, Draft]:
        """Propose drafts for some of the sequences in a decode step."""
        return {}

    def annotate(self, sequence: Sequence, span: Span, running: int) -> Span:
        """Called for each of the target's spans, so that a drafter can ask for its hidden states."""
        return span

    def read_hidden(self, sequence: Sequence, span: Span, result: SpanResult) -> None:
        """Called for each result that has hidden states."""


@dataclass(frozen=True, slots=True)
class NgramMatch:
    tokens: list[int]  # that followed the match
    length: int  # of the match


class NgramDrafter(Drafter):
    """Prompt lookup: it drafts what followed an earlier occurrence of the sequence's last tokens."""

    def __init__(self) -> None:
        # By the length of the match. They are learnt from matches that weren't drafted too.
        self._acceptance_rates = [min(0.9, 0.1 * length) for length in range(_MAX_MATCH + 1)]

    def propose(self, sequences: Items[Sequence], price: DraftPrice) -> Mapping[Sequence, Draft]:
        drafts = {}
        for sequence in sequences:
            if match := find_match(sequence.tokens):
                count = min(self._likely_count(match, price.threshold), MAX_STEP_DRAFTS // len(sequences))
                drafts[sequence] = Draft(match.tokens[:count], partial(self._observe, match))
        return drafts

    def _likely_count(self, match: NgramMatch, threshold: float) -> int:
        all_accepted = 1.0
        for count in range(len(match.tokens)):
            all_accepted *= self._acceptance_rates[min(match.length + count, _MAX_MATCH)]
            if all_accepted < threshold:
                return count
        return len(match.tokens)

    def _observe(self, match: NgramMatch, generated: list[int]) -> None:
        for length, (drafted, token) in enumerate(zip(match.tokens, generated, strict=False), match.length):
            index = min(length, _MAX_MATCH)
            self._acceptance_rates[index] += 0.03 * ((drafted == token) - self._acceptance_rates[index])
            if drafted != token:
                break


def find_match(tokens: "array[int]") -> NgramMatch | None:
    """The latest earlier occurrence of the longest n-gram that ends `tokens`."""
    recent = tokens[-_LOOKBACK:]
    data, width = recent.tobytes(), recent.itemsize
    for length in _NGRAM_SIZES:
        needle, at = data[-length * width :], len(data) - width
        while (at := data.rfind(needle, 0, at)) > 0 and at % width:  # the bytes matched across two tokens
            at += len(needle) - 1
        if at >= 0:
            end = at // width + length
            while length < min(end, _MAX_MATCH) and recent[end - length - 1] == recent[-length - 1]:
                length += 1
            following = recent[end : end + MAX_SEQUENCE_DRAFTS].tolist()
            # A match that runs up to the present is a loop, which goes on repeating.
            return NgramMatch((following * MAX_SEQUENCE_DRAFTS)[:MAX_SEQUENCE_DRAFTS], length)
    return None
