"""Prevents a user's text from injecting control tokens, such as <|im_end|>.

`escape` inserts a random mark into each control token's name, and the mark passes through a chat template as ordinary
letters. `encode` removes the marks, and tokenises only the names that had none as control tokens.
"""

import re
import secrets
from collections.abc import Collection
from functools import lru_cache

from shoal.text.tokenizers.vocabulary import Vocabulary, check_unicode

_MARK = "x" + secrets.token_hex(8)  # lower-case ASCII, which `tojson` and `repr` leave alone
_PREFIX = "y" + secrets.token_hex(8)
_SEARCH_CHARACTERS = 1 << 16  # searched at a time, since a regex search holds the GIL


def unescape(text: str) -> str:
    return text.replace(_MARK, "")


class ControlTokens:
    """A vocabulary's special tokens, plus its `markers`: the other added tags in `sample`, a rendered chat."""

    def __init__(self, vocabulary: Vocabulary, sample: str) -> None:
        self._vocabulary = vocabulary
        self.markers, self._names, self._pattern = _find_control_tokens(
            vocabulary.special_names, vocabulary.added_names, sample
        )

    def escape(self, text: str, allowed: Collection[str] = ()) -> str:
        pieces, cut, position = [], 0, 0
        while position < len(text):
            end = position + _SEARCH_CHARACTERS
            found = self._pattern.search(text, position, end + _SEARCH_CHARACTERS)  # a name may cross `end`
            if not found or found.start() >= end:
                position = end
                continue
            position = found.start() + 1  # another name may start inside this one
            if found[0] not in allowed:
                pieces.append(text[cut:position])
                cut = position
        return _MARK.join([*pieces, text[cut:]])

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        if _MARK not in text:
            return self._vocabulary.encode(text, add_special=add_special)
        check_unicode(unescape(text))
        prefixed = unescape(self._pattern.sub(_PREFIX + r"\g<0>", text))
        return self._vocabulary.encode_prefixed(prefixed, _PREFIX, self._names, add_special=add_special)


@lru_cache(maxsize=16)
def _find_control_tokens(
    special: frozenset[str], added: frozenset[str], sample: str
) -> tuple[frozenset[str], frozenset[str], re.Pattern[str]]:
    """The markers, the names of all the control tokens, and a pattern that matches the longest of those names."""
    markers = frozenset(name for name in added - special if name.startswith(("<", "[")) and name in sample)
    names = frozenset(name for name in special | markers if len(name) > 1)
    endings: dict[str, list[str]] = {}  # by the first two characters, since there may be thousands
    for name in sorted(names, key=len, reverse=True):
        endings.setdefault(name[:2], []).append(re.escape(name[2:]))
    pattern = "|".join(f"{re.escape(start)}(?:{'|'.join(rest)})" for start, rest in endings.items())
    return markers, names, re.compile(pattern or "(?!)")
