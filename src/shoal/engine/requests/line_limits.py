"""Ends a code completion at a line, as editors ask with llama.cpp's `n_indent` and `t_max_predict_ms`."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class LineLimits:
    min_indent: int = 0  # spaces or tabs, on each line after the first; an empty line has none
    seconds: float = math.inf  # from the first token; the line that is being written then is the last


class LineCutter:
    """Applies the limits to one choice's text, as it comes."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._indent: int | None = None  # of the current line, while it has only whitespace
        self.has_cut = False

    def keep(self, text: str, seconds: float) -> str:
        """The part of `text` that is within the limits. `seconds` have passed since the first token."""
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._limits.min_indent:
                self.has_cut = True
                return text[:at]
            elif character == "\n" and seconds > self._limits.seconds:
                self.has_cut = True
                return text[: at + 1]
            else:
                self._indent = 0 if character == "\n" else None
        return text
