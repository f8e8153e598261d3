"""Turns generated tokens into text incrementally, and finds stop strings in it."""

import codecs
from collections.abc import Collection, Sequence

from shoal.text.tokenizers.vocabulary import Vocabulary

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def partial_match_start(text: str, needles: Sequence[str]) -> int:
    """The start of the longest suffix of `text` that is a proper prefix of a needle, or `len(text)` if none is."""
    start = len(text)
    for needle in needles:
        at = text.find(needle[0], max(0, len(text) - len(needle) + 1), start)
        while at >= 0 and not needle.startswith(text[at:]):
            at = text.find(needle[0], at + 1, start)
        start = at if at >= 0 else start
    return start


def first_match(text: str, needles: Sequence[str]) -> tuple[int, str] | None:
    """The index and the needle of the earliest match in `text`."""
    if not needles:  # the usual case, on the path of every streamed token
        return None
    return min(((at, needle) for needle in needles if (at := text.find(needle)) >= 0), default=None)


class Detokenizer:
    """Emits only whole characters that can't be the start of a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stops: Sequence[str] = (),
        *,
        starts_text: bool = False,
        kept: Collection[int] = (),
        keeps_stop: bool = False,
    ) -> None:
        """Special tokens are left out of the text, except for those in `kept`."""
        self._kept, self._keeps_stop = kept, keeps_stop
        self.may_stop = True  # while it is False, a stop string that ends is passed over
        self._vocabulary = vocabulary
        self._stops = stops
        self._decoder = _Utf8Decoder(errors="replace")
        self._strip_space = starts_text and vocabulary.strips_first_space
        self._held = ""
        self._unshown: set[int] = set()  # the positions in `_held` of special tokens' names
        self.matched: str | None = None  # the stop string that ended the text

    @property
    def is_inside_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def add(self, token: int) -> str:
        return self.add_hidden(token) if self.hides(token) else self.until_stop(self.decode(token))

    def hides(self, token: int) -> bool:
        return token in self._vocabulary.hidden and token not in self._kept

    def add_hidden(self, token: int) -> str:
        """Add a special token that the text leaves out. A stop string that has its whole name still matches it."""
        name = self._vocabulary.piece(token).decode()
        if not any(name in stop for stop in self._stops):
            return ""
        self._unshown.update(range(len(self._held), len(self._held) + len(name)))
        return self.until_stop(name)

    def decode(self, token: int) -> str:
        if self.hides(token):
            return ""
        text = self._decoder.decode(self._vocabulary.piece(token))
        if self._strip_space:
            text, self._strip_space = text.removeprefix(" "), False
        return text

    def until_stop(self, text: str) -> str:
        """The part of `text` that is safe to emit. A possible start of a stop string is held back."""
        if not self._stops:
            return text
        self._held += text
        if found := first_match(self._held, self._stops if self.may_stop else ()):
            end = found[0] + len(found[1]) * self._keeps_stop
            text, self._held, self.matched = self._release(end), "", found[1]
            return text
        return self._release(partial_match_start(self._held, self._stops))

    def finish(self) -> str:
        """Return the text that was held back. An incomplete UTF-8 character at the end is dropped."""
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        """Take the first `count` held characters, less any special token's name."""
        text, self._held = self._held[:count], self._held[count:]
        if self._unshown:
            text = "".join(character for at, character in enumerate(text) if at not in self._unshown)
            self._unshown = {at - count for at in self._unshown if at >= count}
        return text
