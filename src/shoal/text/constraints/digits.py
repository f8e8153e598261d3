"""Brings a JSON number to an end. A schema bounds a number's value, and a model could add digits to it for ever."""

import re
from collections.abc import Sequence

import numpy as np

TAIL_BYTES = 96  # of the output, which is enough to hold the longest number

# A double has 17 significant digits, and an exponent of three.
_TOO_LONG = re.compile(rb"(?:^|[\s:,\[=>])-?(?:\d{24,}|\d+\.\d{20,}|\d+(?:\.\d+)?[eE][-+]?\d{3,})\Z")
_ONLY_ZEROS = re.compile(rb"\.0+\Z")


class DigitLimit:
    def __init__(self, pieces: Sequence[bytes]) -> None:
        first = np.array([piece[0] if piece else 0 for piece in pieces])
        self._digits = _bitmask((first >= ord("0")) & (first <= ord("9")))
        self._zeros = _bitmask(first == ord("0"))
        self._quotes = _bitmask(first == ord('"'))

    def apply(self, mask: bytes, tail: bytes) -> bytes:
        """The mask without digits, if the output ends in a long number and something else can follow."""
        if not (tail[-1:].isdigit() and _TOO_LONG.search(tail)):
            return mask
        allowed = int.from_bytes(mask, "little")
        if allowed & self._quotes:  # these digits are in a string
            return mask
        narrowed = allowed & ~self._digits
        if not narrowed and _ONLY_ZEROS.search(tail):  # the number must be above zero, and is not yet
            narrowed = allowed & ~self._zeros
        return (narrowed or allowed).to_bytes(len(mask), "little")


def _bitmask(members: "np.typing.NDArray[np.bool_]") -> int:
    return int.from_bytes(np.packbits(members, bitorder="little").tobytes(), "little")
