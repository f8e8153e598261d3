"""Speculative decoding: drafters propose a sequence's next tokens, which the same step then verifies.

`TextDrafter` needs no model. For each token it asks the sequence's own text, its key's earlier answers, its request's
prediction and its grammar, and takes the guess whose kind has most often been right.
"""

import time
from array import array
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Items
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from shoal._errors import RequestError
from shoal.backends.contract import Span, SpanResult
from shoal.engine.scheduling.history import AnswerHistory, AnswerIndex
from shoal.engine.scheduling.prediction import LONGEST_MATCH
from shoal.engine.scheduling.sequence import Sequence
from shoal.text.constraints.matcher import Matcher, allows

T = TypeVar("T")

MAX_SEQUENCE_DRAFTS = 15
MAX_STEP_DRAFTS = 64

_SHORTEST_MATCH = 2  # in a sequence's own text
_LOOKBACK = 32768  # tokens

# First estimates of the chance that a guess is right. Those of a match are by its length, and equal ones are one kind.
_TEXT_PRIORS = (0.0, 0.08, 0.25, 0.4, 0.55, 0.55, 0.7, 0.7, *[0.82] * 8, 0.93)
_PREDICTION_PRIORS = (0.1, 0.5, 0.7, 0.8, *[0.9] * 4, *[0.94] * 8, 0.97)
_CHANGED_PRIORS = (0.25, 0.5, 0.65)  # by the tokens since the one that differs
_GRAMMAR_PRIORS = {"only": 0.99, "forced": 0.92, "shared": 0.85, "fork": 0.8}  # a fork's is divided among its branches
_MOST_BRANCHES = 8  # a wider fork is not guessed
_PRIOR_TOKENS = 8  # a first estimate weighs as much as so many tokens
_RATE_WEIGHT, _PACE_WEIGHT = 0.02, 0.1  # of one token and one step in the moving averages


@dataclass(frozen=True, slots=True)
class Draft:
    tokens: list[int]  # the step may verify fewer
    observe: Callable[[list[int]], None]  # called with the tokens that the model really generated
    expected: float = 0.0  # how many of the tokens should be accepted
    masks: list[bytes] | None = None  # the grammar's after each token, if the drafter has computed them


@dataclass(frozen=True, slots=True)
class DraftPrice:
    threshold: float  # the chance of acceptance below which no token is worth verifying
    step_seconds: float  # of the step without drafts
    verifying_seconds: Callable[[int], float]  # the time that a number of drafts adds to the step
    running: int  # the model's running sequences, counting those in a cluster's other steps and replicas


def least_chance(chances: Items[float], worth: float, price: DraftPrice) -> float:
    """The cut-off for verifying drafts that saves the most time. It is above 1 if no draft should be verified."""
    best, least, saved = 0.0, 2.0, 0.0
    for count, chance in enumerate(sorted(chances, reverse=True), 1):
        saved += chance * worth
        if (gain := saved - price.verifying_seconds(count)) > best:
            best, least = gain, chance
    return least


class DraftingPace:
    """An accepted token saves the time that a token has lately taken, which is less while drafts do well."""

    def __init__(self) -> None:
        self._time = self._yield = 1.0  # of recent steps, each as a multiple of a step without drafts

    def worth(self, decodes: int, price: DraftPrice) -> float:
        """The seconds that an accepted token saves."""
        return price.step_seconds / decodes * min(self._time / self._yield, 1.0)

    def observe(self, verified: Items[float], decodes: int, price: DraftPrice, drafting_seconds: float = 0.0) -> None:
        """`verified` has the chance of each draft that a step verifies."""
        added = (price.verifying_seconds(len(verified)) + drafting_seconds) / price.step_seconds
        self._time += _PACE_WEIGHT * (1 + added - self._time)
        self._yield += _PACE_WEIGHT * (1 + sum(verified) / decodes - self._yield)


class GrammarThreads(Protocol):
    def look_ahead(self, tasks: Mapping[Sequence, Callable[[Matcher, float], T]]) -> dict[Sequence, T]:
        """Give each task a copy of its sequence's matcher and its seconds. Returns the results that came in time."""


class Drafter:
    """The interface of all drafters. This base class proposes nothing."""

    grammar_threads: GrammarThreads  # the step loop sets it

    def propose(self, sequences: Items[Sequence], price: DraftPrice) -> Mapping[Sequence, Draft]:
        """Propose drafts for some of the sequences in a decode step."""
        return {}

    def annotate(self, sequence: Sequence, span: Span, running: int) -> Span:
        """Called for each of the target's spans, so that a drafter can ask for its hidden states."""
        return span

    def read_hidden(self, sequence: Sequence, span: Span, result: SpanResult) -> None:
        """Called for each result that has hidden states."""

    def remember(self, sequence: Sequence) -> None:
        """Called once for each sequence, when it has ended."""


class _Guess(NamedTuple):
    token: int
    source: str
    prior: float  # with the source, it names the kind of guess


class _HitRates:
    """How often each kind of guess has been right, verified or not. It holds no text, so all keys share it."""

    def __init__(self) -> None:
        self._rates: dict[tuple[str, float], tuple[float, int]] = {}  # each with its count

    def chance(self, guess: _Guess) -> float:
        known = self._rates.get(guess[1:])
        return known[0] if known else guess.prior

    def observe(self, guess: _Guess, token: int) -> None:
        rate, count = self._rates.get(guess[1:], (guess.prior, _PRIOR_TOKENS))
        self._rates[guess[1:]] = rate + max(_RATE_WEIGHT, 1 / count) * ((guess.token == token) - rate), count + 1


class _Chain:
    """One sequence's draft for one step. It changes nothing outside itself, so it may grow on a grammar's thread."""

    def __init__(
        self, sequence: Sequence, answers: AnswerIndex | None, rates: _HitRates, threshold: float, most: int
    ) -> None:
        self._answers, self._rates, self._threshold, self._most = answers, rates, threshold, most
        self._text, self._cursor = sequence.tokens[-_LOOKBACK:], copy(sequence.prediction)
        self._copied: NgramMatch | None = None  # what is left of the match in its own text
        self._guesses: list[list[_Guess]] = []  # for each token, and for the one after those
        self.tokens: list[int] = []
        self.chances: list[float] = []  # that each token is accepted, with all before it
        self.masks: list[bytes] = []
        self.next = self._choose(sequence.matcher)  # a token that is worth adding, and its chance

    def grow(self, matcher: Matcher | None = None, seconds: float = 0.0) -> "_Chain":
        """Add tokens while they are likely enough. `matcher` is advanced through them, for at most `seconds`."""
        deadline = time.thread_time() + seconds
        with suppress(RequestError):  # the sequence's own matcher reports it, if the answer comes this way
            while self.next:
                token, chance = self.next
                if matcher:
                    matcher.accept(token)
                    if matcher.complete or time.thread_time() > deadline:  # no row is needed after the last token
                        break
                    self.masks.append(matcher.compute_mask())
                self._add(token, chance)
                self.next = self._choose(matcher)
        return self

    def observe(self, generated: list[int]) -> None:
        for index, (guesses, token) in enumerate(zip(self._guesses, generated, strict=False)):
            for guess in guesses:
                self._rates.observe(guess, token)
            if self.tokens[index : index + 1] != [token]:
                break

    def _add(self, token: int, chance: float) -> None:
        self.tokens.append(token)
        self.chances.append(chance)
        self._text.append(token)
        if self._cursor:
            self._cursor.advance(token)
        match = self._copied
        goes_on = match and len(match.tokens) > 1 and match.tokens[0] == token
        self._copied = NgramMatch(match.tokens[1:], match.length + 1) if match and goes_on else None

    def _choose(self, matcher: Matcher | None) -> tuple[int, float] | None:
        if len(self.tokens) >= self._most:
            return None
        guesses = self._from_text()
        if matcher and (mask := matcher.mask):
            guesses = [each for each in guesses if allows(mask, each.token)]
            if (likely := matcher.likely_token()) and likely.branches <= _MOST_BRANCHES:
                guesses = [_Guess(each.token, f"allowed {each.source}", _surer(each.prior)) for each in guesses]
                guesses.append(_Guess(likely.token, likely.kind, _GRAMMAR_PRIORS[likely.kind] / likely.branches))
        if len(guesses) > 1:
            tokens = [each.token for each in guesses]
            guesses = [
                _Guess(each.token, f"agreed {each.source}", _surer(each.prior))
                if tokens.count(each.token) > 1
                else each
                for each in guesses
            ]
        self._guesses.append(guesses)
        if not guesses:
            return None
        best = max(guesses, key=self._rates.chance)
        chance = self._rates.chance(best) * (self.chances[-1] if self.chances else 1.0)
        return (best.token, chance) if chance >= self._threshold else None

    def _from_text(self) -> list[_Guess]:
        guesses = []
        if (cursor := self._cursor) and (token := cursor.expected) is not None:
            guesses.append(_Guess(token, "prediction", _PREDICTION_PRIORS[min(cursor.matched, LONGEST_MATCH)]))
        self._copied = match = self._copied or find_match(self._text)
        if match:
            guesses.append(_Guess(match.tokens[0], "own", _TEXT_PRIORS[min(match.length, LONGEST_MATCH)]))
        return guesses + self._from_answers(self._answers) if self._answers else guesses

    def _from_answers(self, answers: AnswerIndex) -> list[_Guess]:
        guesses = []
        if found := answers.recall(self._text):
            prior = _TEXT_PRIORS[found.length]
            if found.votes < found.matches:
                guesses.append(_Guess(found.token, "disputed", prior * round(4 * found.votes / found.matches) / 4))
            else:
                guesses.append(_Guess(found.token, "earlier", _surer(prior) if found.votes > 1 else prior))
        # An answer that is like another often differs from it in one name or number, and then goes on as it did.
        since = found.length if found else 0
        if since < len(_CHANGED_PRIORS) and (token := answers.recall_past_change(self._text, since)) is not None:
            guesses.append(_Guess(token, "changed", _CHANGED_PRIORS[since]))
        return guesses


def _surer(chance: float) -> float:
    """A chance with its odds doubled."""
    return 2 * chance / (1 + chance)


class TextDrafter(Drafter):
    def __init__(self) -> None:
        self._history, self._hit_rates, self._text_pace = AnswerHistory(), _HitRates(), DraftingPace()

    def propose(self, sequences: Items[Sequence], price: DraftPrice) -> Mapping[Sequence, Draft]:
        most = min(MAX_SEQUENCE_DRAFTS, MAX_STEP_DRAFTS // len(sequences))
        chains = {
            each: _Chain(each, self._history.index_for(each.group), self._hit_rates, price.threshold, most)
            for each in sequences
        }
        constrained = {each: chain.grow for each, chain in chains.items() if each.matcher and chain.next}
        chains = {each: chain.grow() for each, chain in chains.items() if each not in constrained}
        chains |= self.grammar_threads.look_ahead(constrained)
        chances = [chance for each in chains.values() for chance in each.chances]
        least = least_chance(chances, self._text_pace.worth(len(sequences), price), price)
        self._text_pace.observe([chance for chance in chances if chance >= least], len(sequences), price)
        drafts = {}
        for sequence, chain in chains.items():
            chances = [chance for chance in chain.chances if chance >= least]
            drafts[sequence] = Draft(chain.tokens[: len(chances)], chain.observe, sum(chances), chain.masks)
        return drafts

    def remember(self, sequence: Sequence) -> None:
        self._history.add(sequence)


@dataclass(frozen=True, slots=True)
class NgramMatch:
    tokens: list[int]  # that followed the match
    length: int  # of the match


def find_match(tokens: "array[int]") -> NgramMatch | None:
    """The latest earlier occurrence of the longest n-gram that ends `tokens`. It reads them once, from the end."""
    data, width = tokens.tobytes(), tokens.itemsize
    end, length, stop = 0, _SHORTEST_MATCH - 1, len(data) - width
    while length < LONGEST_MATCH and (at := data.rfind(data[-(length + 1) * width :], 0, stop)) >= 0:
        stop = at + (length + 1) * width - 1
        if at % width == 0:  # otherwise the bytes matched across two tokens
            end = at // width + length + 1
            while length < min(end, LONGEST_MATCH) and tokens[end - length - 1] == tokens[-length - 1]:
                length += 1
    return NgramMatch(tokens[end : end + MAX_SEQUENCE_DRAFTS].tolist(), length) if end else None
