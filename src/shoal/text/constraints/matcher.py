"""Follows an answer through its grammar, token by token."""

import re
from collections.abc import Sequence

import llguidance

from shoal._errors import RequestError, first_line
from shoal.text.constraints.digits import TAIL_BYTES, DigitLimit
from shoal.text.tokenizers.vocabulary import Vocabulary


def explain(message: str) -> str:
    """llguidance's error, without its place in a grammar that the caller never saw or its advice on its own options."""
    if regex := re.search(r"regex parse error:\n\s*(.*)\n(?s:.*?)error: (.*)", message):
        return f"the regex {regex[1]:.100} is at fault: {first_line(regex[2])}"
    if "coerce_one_of" in message:
        return "the options of a oneOf may overlap; use anyOf, or give each a required property with its own const"
    return first_line(re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|; consider making.*", "", message))


class Matcher:
    """One sequence's state in a grammar."""

    def __init__(
        self, matcher: llguidance.LLMatcher, field: str, vocabulary: Vocabulary, digits: DigitLimit | None, tail: bytes
    ) -> None:
        self._matcher, self._field, self._vocabulary, self._digits = matcher, field, vocabulary, digits
        self._tail = tail[-TAIL_BYTES:]

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._field, self._vocabulary, self._digits, self._tail)

    @property
    def complete(self) -> bool:
        """Whether only an end token can follow."""
        return self._matcher.is_stopped()

    def accept(self, token: int) -> None:
        self._consume(token)
        self._check()

    def count_valid(self, drafts: Sequence[int]) -> int:
        """How many of the leading draft tokens the grammar accepts."""
        return self._matcher.validate_tokens(list(drafts))

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The bitmask of allowed tokens for the next position, and for the one after each draft token."""
        masks = [self._mask()]
        self._check()
        ahead = self.copy() if drafts else self
        for token in drafts:
            ahead._consume(token)
            masks.append(ahead._mask())
            if ahead._matcher.is_error():
                return masks[:-1]
        return masks

    def _consume(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tail = (self._tail + self._vocabulary.piece(token))[-TAIL_BYTES:]

    def _mask(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        return self._digits.apply(mask, self._tail) if self._digits else mask

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = explain(self._matcher.get_error())
            raise RequestError(f"{self._field} can't be enforced on this answer: {reason}; simplify it", self._field)
