"""Guesses the next token where a grammar allows only a few.

The guess comes from the mask, which verifying a draft needs anyway. llguidance's forced bytes would not do: they end at
each optional space, and say nothing of a fork such as `true` or `false`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

_MOST_ALLOWED = 1024  # tokens; with more, the text is free

_SEPARATOR = re.compile(rb'"[:,](.)', re.DOTALL)
# What is unlikely in an answer with a space after JSON's separators, and in one without. Few numbers are negative.
_UNLIKE_SPACED, _UNLIKE_COMPACT = re.compile(rb"[:,](?:[^ \n]| -)"), re.compile(rb"[:,][ -]")


@dataclass(frozen=True, slots=True)
class LikelyToken:
    token: int
    # "only": no other is allowed. "forced": all others are shorter spellings of the same text.
    # "shared": all others spell it too, but some go on in different ways. "fork": it is one of several texts.
    kind: Literal["only", "forced", "shared", "fork"]
    branches: int = 1  # of a fork


def likely_token(mask: bytes, tail: bytes, piece: Callable[[int], bytes]) -> LikelyToken | None:
    """`tail` is the end of the answer so far, and `piece` gives a token's bytes."""
    allowed = _few_allowed(mask)
    if len(allowed) == 1:
        return LikelyToken(allowed[0], "only")
    tokens = {text: token for token in allowed if (text := piece(token))}
    if not tokens:
        return None
    separators = _SEPARATOR.findall(tail)
    unlikely, last = _UNLIKE_COMPACT if separators and separators[-1] != b" " else _UNLIKE_SPACED, tail[-1:]
    texts = sorted([text for text in tokens if not unlikely.search(last + text)] or tokens)
    # In sorted order, a text's extensions come directly after it.
    ends = [text for text, following in zip(texts, [*texts[1:], b""], strict=True) if not following.startswith(text)]
    if len(ends) == 1:
        return LikelyToken(tokens[ends[0]], "forced")
    stem = max((text for text in texts if ends[0].startswith(text) and ends[-1].startswith(text)), default=b"")
    # A model ends a token after punctuation, but seldom inside a word or after the space before one.
    if stem and not ((stem[-1:].isalpha() or stem.isspace()) and ends[-1][len(stem) :][:1].isalpha()):
        return LikelyToken(tokens[stem], "shared")
    return LikelyToken(tokens[max(ends, key=len)], "fork", len(ends))


def _few_allowed(mask: bytes) -> list[int]:
    """The tokens that a mask allows, or none if they are many."""
    data = np.frombuffer(mask, np.uint8)
    if len(places := (data != 0).nonzero()[0]) > _MOST_ALLOWED:
        return []
    rows, bits = np.unpackbits(data[places, None], axis=1, bitorder="little").nonzero()
    return (places[rows] * 8 + bits).tolist() if len(rows) <= _MOST_ALLOWED else []
