"""Earlier answers, kept so that later ones can be drafted from them.

A quick answer shows that its drafts were right. So a sequence reads only the answers of its own key and cache salt.
"""

from array import array
from bisect import bisect_left, insort_left
from collections import Counter
from dataclasses import dataclass

import numpy as np

from shoal.engine.scheduling.prediction import LONGEST_MATCH, TRUSTED_MATCH, as_characters
from shoal.engine.scheduling.sequence import Sequence, SequenceGroup

# In tokens, each of which takes up to 8 bytes.
KEY_TOKENS = 1 << 16
TOTAL_TOKENS = 1 << 21
_INDEX_TOKENS = 128  # what an empty index counts as
_ANSWER_TOKENS = range(4, 4096)  # a shorter answer is not kept, and a longer one is cut
_FREED_PARTS = 8  # a key frees one such part of its limit at a time, so that it doesn't trim at every answer
_COUNTED = 8  # matches on each side of a lookup's place that vote


@dataclass(frozen=True, slots=True)
class Recollection:
    token: int  # that most often followed the longest match
    length: int  # of that match
    votes: int  # the times that this token followed it
    matches: int


class AnswerIndex:
    """A suffix array of answers. They are stored backwards, so the tokens that led to each one come after it."""

    def __init__(self) -> None:
        self._text = ""
        self._order = array("i")  # the answers' positions, sorted by what led to each, and then the newest first

    @property
    def size(self) -> int:
        return len(self._text) + _INDEX_TOKENS

    def add(self, lead: "array[int]", answer: "array[int]") -> None:
        """`lead` is the end of the answer's prompt."""
        start = len(self._text)
        self._text += as_characters(lead + answer).rjust(LONGEST_MATCH + len(answer), "\0")[::-1]
        for position in reversed(range(start, start + len(answer))):
            insort_left(self._order, position, key=self._lead)

    def drop_oldest(self, tokens: int) -> None:
        order = np.frombuffer(self._order, np.intc)
        self._text, self._order = self._text[tokens:], array("i", (order[order >= tokens] - tokens).tobytes())

    def recall(self, tokens: "array[int]") -> Recollection | None:
        """What followed the longest match of the end of `tokens`."""
        length, positions = self._matches(as_characters(tokens[: -LONGEST_MATCH - 1 : -1]))
        if not positions:
            return None
        followers = [self._text[each] for each in positions]
        token, votes = Counter(followers).most_common(1)[0] if len(followers) > 1 else (followers[0], 1)
        return Recollection(ord(token), length, votes, len(followers))

    def recall_past_change(self, tokens: "array[int]", since: int) -> int | None:
        """What followed a long match in which one token differs. That token has `since` others after it."""
        recent = as_characters(tokens[: -LONGEST_MATCH - since - 2 : -1])
        length, positions = self._matches(recent[since + 1 :])
        for position in positions if length >= TRUSTED_MATCH else ():
            if position > since and self._text.startswith(recent[:since], position - since):
                return ord(self._text[position - since - 1])
        return None

    def _matches(self, lead: str) -> tuple[int, list[int]]:
        """The length of the longest match, and some of the positions that follow one, the newest first."""
        at, order = bisect_left(self._order, lead, key=self._lead), self._order
        neighbours = order[max(0, at - 1) : at + 1]
        if not (length := max((_shared_length(lead, self._lead(each)) for each in neighbours), default=0)):
            return 0, []
        near = sorted(order[max(0, at - _COUNTED) : at + _COUNTED], reverse=True)
        return length, [each for each in near if self._text.startswith(lead[:length], each + 1)]

    def _lead(self, position: int) -> str:
        return self._text[position + 1 : position + 1 + LONGEST_MATCH]


def _shared_length(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (one, other) in pairs if one != other), min(len(first), len(second)))


class AnswerHistory:
    """Each key has up to `KEY_TOKENS` over all its salts. Past `TOTAL_TOKENS`, the key that has the most gives way."""

    def __init__(self) -> None:
        self._indexes: dict[str, dict[bytes, AnswerIndex]] = {}  # by key and salt, the least recently written first
        self._sizes = Counter[str]()  # by key

    def index_for(self, group: SequenceGroup) -> AnswerIndex | None:
        return self._indexes.get(group.sender.key_name, {}).get(group.salt)

    def add(self, sequence: Sequence) -> None:
        group, start = sequence.group, len(sequence.tokens) - sequence.generated
        if not group.reuses_prefixes or sequence.generated < _ANSWER_TOKENS.start:
            return
        key, answer = group.sender.key_name, sequence.tokens[start : start + _ANSWER_TOKENS.stop]
        self._make_room(key, len(answer) + LONGEST_MATCH + _INDEX_TOKENS)
        indexes = self._indexes.setdefault(key, {})
        old = indexes.pop(group.salt, None)
        before = old.size if old else 0
        index = indexes[group.salt] = old or AnswerIndex()
        index.add(sequence.tokens[max(0, start - LONGEST_MATCH) : start], answer)
        self._sizes[key] += index.size - before

    def _make_room(self, key: str, tokens: int) -> None:
        part = KEY_TOKENS // _FREED_PARTS
        while self._sizes[key] + tokens > KEY_TOKENS:
            self._free(key, part)
        while self._sizes.total() + tokens > TOTAL_TOKENS:
            self._free(self._sizes.most_common(1)[0][0], part)

    def _free(self, key: str, tokens: int) -> None:
        """Drop so many of a key's oldest tokens, or all that it has."""
        indexes = self._indexes[key]
        while tokens > 0 and indexes:
            salt, index = next(iter(indexes.items()))
            if tokens < index.size - _INDEX_TOKENS:
                freed = tokens
                index.drop_oldest(tokens)
            else:
                freed = indexes.pop(salt).size
            tokens -= freed
            self._sizes[key] -= freed
        if not indexes:
            del self._indexes[key], self._sizes[key]
