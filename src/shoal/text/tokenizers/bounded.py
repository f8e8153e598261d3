"""Tokenises only as much of a long text as can be used, since a tokenizer takes up to 200 bytes for each character."""

from collections.abc import Callable

from shoal._errors import ContextError

Encode = Callable[[str], list[int]]

MAX_COUNTED_TOKENS = 1 << 20  # for the routes that only tokenise or count, unless the context is longer

_WHOLE_CHARACTERS = 1 << 18  # a text up to this long is tokenised whole
_CUT_TOKENS = 1024  # cutting a text changes only the tokens beside the cut, and far fewer than this


def tokens_within(encode: Encode, text: str, limit: int) -> list[int]:
    """All the tokens, which may be more than `limit`. Raises a `ContextError` if a part of the text has far more."""
    tokens, length = _enough(lambda length: encode(text[:length]), len(text), limit)
    if length < len(text):
        raise ContextError(len(tokens) * len(text) // length, limit, is_estimate=True)
    return tokens


def first_tokens(encode: Encode, text: str, count: int) -> list[int]:
    """All the tokens, or else more than `count`, of which the first `count` are the whole text's."""
    return _enough(lambda length: encode(text[:length]), len(text), count)[0]


def last_tokens(encode: Encode, text: str, count: int) -> list[int]:
    """As `first_tokens`, from the end."""
    return _enough(lambda length: encode(text[-length:]), len(text), count)[0]


def _enough(encode_part: Callable[[int], list[int]], whole: int, count: int) -> tuple[list[int], int]:
    """The tokens of the whole, or of a part that has well over `count`, and its length in characters."""
    length = max(_WHOLE_CHARACTERS, count + 2 * _CUT_TOKENS)
    while len(tokens := encode_part(length)) <= count + _CUT_TOKENS and length < whole:
        length *= 2
    return tokens, length
