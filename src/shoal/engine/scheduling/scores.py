"""Keeps the log probabilities of prompts' tokens, so that prompts which are scored can share a prefix too."""

from collections import OrderedDict
from itertools import count

from shoal.backends.contract import Logprob, SamplingParams
from shoal.engine.scheduling.sequence import Sequence

_CAPACITY = 200_000  # tokens and their alternatives, at about 150 bytes each

# What the scores from one page's rows depend on: the page's key, the token after it, the number of alternatives, and
# whether they have ranks.
_Key = tuple[bytes, int, int, bool]


class ScoreCache:
    def __init__(self, page_size: int) -> None:
        self._page_size, self._size = page_size, 0
        self._pages: OrderedDict[_Key, list[Logprob]] = OrderedDict()  # least recently used first

    def key(self, sequence: Sequence, page: int) -> _Key | None:
        """None unless the sequence shares its prompt's scores, and the prompt goes on past this page."""
        end = (page + 1) * self._page_size
        if sequence.next_unscored is None or not sequence.group.reuses_prefixes or end >= len(sequence.tokens):
            return None
        return sequence.key(page, self._page_size), sequence.tokens[end], *_detail(sequence)

    def give(self, sequence: Sequence) -> None:
        """Give a waiting sequence the next scores that it needs, as far as they are known."""
        for page in count(len(sequence.scores) // self._page_size):
            if (key := self.key(sequence, page)) is None or key not in self._pages:
                return
            self._pages.move_to_end(key)
            sequence.scores[page * self._page_size :] = self._pages[key]
            sequence.next_unscored = len(sequence.scores)

    def keep(self, sequence: Sequence, start: int) -> None:
        """Keep the scores of a sequence's whole pages, from the page that has position `start`."""
        size = self._page_size
        for page in range(start // size, len(sequence.scores) // size if sequence.group.reuses_prefixes else 0):
            scores = sequence.scores[page * size : (page + 1) * size]
            if (key := (sequence.key(page, size), scores[-1].token, *_detail(sequence))) not in self._pages:
                self._pages[key], self._size = scores, self._size + size * (1 + key[2])
        while self._size > _CAPACITY:
            self._size -= size * (1 + self._pages.popitem(last=False)[0][2])


def _detail(sequence: Sequence) -> tuple[int, bool]:
    params = sequence.sampling.params if sequence.sampling else SamplingParams()
    return (params.logprobs or 0, False) if params.ranked_targets is None else (params.ranked_targets, True)
