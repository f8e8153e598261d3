"""Follows an answer through the text that its request predicted, and finds its place again after an edit."""

from collections.abc import Iterable

LONGEST_MATCH = 16  # tokens; a longer match counts as this long

TRUSTED_MATCH = 4  # a shorter match may be chance
_NEAR = 32  # tokens ahead within which one equal token is a match
_FAR = 16384  # tokens on each side that are searched


def as_characters(tokens: Iterable[int]) -> str:
    """One character for each token, so that a string's methods can search and compare tokens."""
    return "".join(map(chr, tokens))


class PredictionCursor:
    """An answer's place in its prediction. It depends on the answer's tokens alone, and a shallow copy is separate."""

    def __init__(self, prediction: str) -> None:
        """`prediction` is from `as_characters`."""
        self._prediction = prediction
        self._recent = ""  # the answer's last tokens
        self._anchor = 0  # where the latest trusted match ended
        self.position = 0  # of the token that should come next
        self.matched = 0  # the answer's last tokens that equal those before `position`

    @property
    def size(self) -> int:
        return len(self._prediction)

    @property
    def expected(self) -> int | None:
        return ord(self._prediction[self.position]) if self.position < self.size else None

    def advance(self, token: int) -> None:
        self._recent = self._recent[1 - LONGEST_MATCH :] + chr(token)
        if token == self.expected:
            self.position, self.matched = self.position + 1, self.matched + 1
        else:
            self._realign()
        if self.matched >= TRUSTED_MATCH:
            self._anchor = self.position

    def _realign(self) -> None:
        """Go to the longest match of the answer's end: the first after the anchor, or else the last before it."""
        text, anchor = self._prediction, self._anchor
        self.position, self.matched = anchor, 0
        for length in range(1, len(self._recent) + 1):
            needle = self._recent[-length:]
            at = text.find(needle, max(0, anchor - length), anchor + (_NEAR if length == 1 else _FAR))
            if at < 0 and length > 1:
                at = text.rfind(needle, max(0, anchor - _FAR), anchor)
            if at >= 0:
                self.position, self.matched = at + length, length
            elif length > 1:
                return
