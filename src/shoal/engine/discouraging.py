"""Bans and penalties that depend on a sequence's latest tokens: `min_tokens`, `bad_words` and DRY.

Each is a function of the tokens alone, so a draft gets the bias that the same token would get in a step of its own.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache, partial

from shoal._errors import RequestError
from shoal.models import maths
from shoal.options.sampling import Sampling
from shoal.text.tokenizers.vocabulary import Vocabulary

# Takes a sequence's tokens and how many of them were generated. Gives tokens, each with what to add to its logit.
BiasRule = Callable[["array[int]", int], Iterator[tuple[int, float]]]

# llama.cpp's limits on DRY's breakers.
_BREAKER_BYTES, _BREAKER_TOKENS = 40, 20
_LOG_OF_MOST_PENALTY = 40.0  # far past the point where a token has no chance, and its square still fits float32


def bias_rules(sampling: Sampling, vocabulary: Vocabulary, stop_tokens: Collection[int]) -> list[BiasRule]:
    def before_minimum(tokens: "array[int]", generated: int) -> Iterator[tuple[int, float]]:
        return ((token, -math.inf) for token in (stop_tokens if generated < sampling.min_tokens else ()))

    rules: list[BiasRule] = [before_minimum] if sampling.min_tokens else []
    if sampling.bad_words:
        rules.append(_BadWords(sampling.bad_words, vocabulary))
    if sampling.dry_multiplier and sampling.dry_base >= 1 and sampling.dry_penalty_last_n:
        rules.append(_Dry(sampling, vocabulary))
    return rules


def biases(
    rules: Sequence[BiasRule], tokens: "array[int]", generated: int, drafts: Sequence[int]
) -> list[dict[int, float]]:
    """The bias of the next token, and of the one after each draft."""
    result = []
    for count in range(len(drafts) + 1):
        history, bias = tokens + array("i", drafts[:count]) if count else tokens, dict[int, float]()
        for rule in rules:
            for token, amount in rule(history, generated + count):
                bias[token] = bias.get(token, 0.0) + amount
        result.append(bias)
    return result


class _BadWords:
    """Bans a word's last token once the answer ends with its others."""

    def __init__(self, words: Sequence[str], vocabulary: Vocabulary) -> None:
        self._endings: dict[tuple[int, ...], set[int]] = {}
        for word in words:
            for text in (word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,):
                if not (tokens := vocabulary.encode(text, add_special=False)):
                    raise RequestError(f"bad_words has {word!r:.40}, which has no tokens; leave it out", "bad_words")
                self._endings.setdefault(tuple(tokens[:-1]), set()).add(tokens[-1])
        self._lengths = set(map(len, self._endings))

    def __call__(self, tokens: "array[int]", generated: int) -> Iterator[tuple[int, float]]:
        for length in self._lengths:
            if length <= generated:
                for token in self._endings.get(tuple(tokens[len(tokens) - length :]), ()):
                    yield token, -math.inf


class _Dry:
    """Penalises a token that has followed the latest tokens before, exponentially in how many of them repeat."""

    def __init__(self, sampling: Sampling, vocabulary: Vocabulary) -> None:
        self._sampling, self._vocabulary = sampling, vocabulary
        self._breakers = [each.encode(errors="replace")[:_BREAKER_BYTES] for each in sampling.dry_sequence_breakers]
        self._growth, self._tails = maths.log(sampling.dry_base), cache(self._breaker_tails)

    def __call__(self, tokens: "array[int]", generated: int) -> Iterator[tuple[int, float]]:
        sampling, allowed = self._sampling, self._sampling.dry_allowed_length
        window = tokens[-sampling.dry_penalty_last_n :] if sampling.dry_penalty_last_n > 0 else tokens
        longest = _longest_repeats(window, allowed)
        limit = self._since_breaker(window, max(longest.values())) if longest else 0
        for token, length in longest.items() if limit >= allowed else ():
            if () not in self._tails(token):
                exponent = min((min(length, limit) - allowed) * self._growth, _LOG_OF_MOST_PENALTY)
                yield token, -sampling.dry_multiplier * maths.exp(exponent)

    def _since_breaker(self, window: "array[int]", most: int) -> int:
        """How many tokens follow the latest breaker, if that is under `most`."""
        for after in range(min(len(window), most + _BREAKER_TOKENS + 1)):
            if tails := self._tails(window[-1 - after]):
                following = tuple(window[len(window) - after :][:_BREAKER_TOKENS])
                if lengths := [len(tail) for tail in tails if following[: len(tail)] == tail]:
                    return after - max(lengths)
        return most

    def _breaker_tails(self, token: int) -> set[tuple[int, ...]]:
        """For each breaker that starts in a token, the tokens that complete it."""
        piece, tails = self._vocabulary.piece(token), set[tuple[int, ...]]()
        for breaker in self._breakers:
            if breaker in piece:
                tails.add(())
                continue
            for rest in (breaker[cut:] for cut in range(1, len(breaker)) if piece.endswith(breaker[:cut])):
                tail = self._vocabulary.encode(rest.decode(errors="replace"), add_special=False, parse_special=False)
                tails.add(tuple(tail[:_BREAKER_TOKENS]))
        return tails


def _longest_repeats(tokens: "array[int]", least: int) -> dict[int, int]:
    """Each token that has followed the last `least` tokens before, with the most of the last tokens that it has."""
    data, size, longest = tokens.tobytes(), tokens.itemsize, dict[int, int]()

    def differs(end: int, length: int) -> bool:
        return length > end or not data.endswith(memoryview(data)[(end - length) * size : end * size])

    ending, stop = data[len(data) - least * size :], len(data) - size
    while len(tokens) > least and stop >= 0 and (at := data.rfind(ending, 0, stop)) >= 0:
        stop, end = at + len(ending) - 1, at // size + least
        if end and not at % size and not differs(end, known := longest.get(tokens[end], least - 1) + 1):
            is_all = differs(end, known + 1)
            more = 0 if is_all else bisect_left(range(known + 1, end + 1), True, key=partial(differs, end))
            longest[tokens[end]] = known + more
    return longest
