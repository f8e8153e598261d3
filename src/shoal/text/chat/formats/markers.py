"""Markers: the fixed text that a model writes around reasoning, calls and arguments, with placeholders for names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

# Placeholders, from Unicode's private use area: a tool's name, an argument's name, and a call's id or index.
NAME, KEY, ID = "\ue000", "\ue001", "\ue002"

TAG = re.compile(rf"<[^<>\s{NAME}{KEY}{ID}]+>|\[/?[A-Z_]+\]")  # such as <|call|> and [ARGS]
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)


def units(text: str) -> list[str]:
    """Tags, words and single characters. Markers are never cut inside one."""
    return _UNIT.findall(text)


def common_prefix(first: str, second: str) -> str:
    return "".join(_shared(units(first), units(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared(units(first)[::-1], units(second)[::-1])[::-1])


def _shared(first: list[str], second: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


@dataclass(frozen=True, slots=True)
class MarkerMatch:
    marker: str
    start: int
    end: int
    name: str  # what stood for the first NAME or KEY


class MarkerSet:
    """Finds any of some markers in text that is still arriving. Whitespace between a marker's units may vary."""

    def __init__(self, markers: Iterable[str], names: Iterable[str] = ()) -> None:
        letters = "".join(sorted(set("".join(names))))
        by_length = sorted(dict.fromkeys(filter(str.strip, markers)), key=lambda marker: -len(marker.strip()))
        self._patterns = [(marker, *_compile(marker, letters)) for marker in by_length]

    def find(self, text: str, *, ended: bool, at: int | None = None) -> MarkerMatch | int:
        """The earliest match, or the one at `at`. If there is none yet, the index from which one could still come.

        That index is `len(text)` when more text is all that could start one, and -1 when there can be none.
        """
        found, pending = None, -1
        for marker, whole, partial in self._patterns:
            match = whole.search(text) if at is None else whole.match(text, at)
            if match and (not found or match.start() < found.start):
                found = MarkerMatch(marker, *match.span(), match[1].strip() if match.lastindex else "")
            if not ended and (match := partial.search(text) if at is None else partial.match(text, at)):
                pending = match.start() if pending < 0 else min(pending, match.start())
        return found if found and not 0 <= pending <= found.start else pending


@lru_cache(maxsize=1024)
def _compile(marker: str, name_letters: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """A pattern for the marker, and one for any start of it that reaches the end of the text."""
    placeholders = {
        NAME: rf"([\w.\-{re.escape(name_letters)}]{{1,256}})",
        KEY: r'([^<>"\n]{1,256})',
        ID: r"[\w\-]{1,64}",
    }
    parts = [unit for unit in units(marker) if not unit.isspace()]

    def pattern(step: str) -> str:
        steps = ("".join(step.format(placeholders.get(each) or re.escape(each)) for each in part) for part in parts)
        return r"\s*".join(steps)

    ends_word = parts[-1] in placeholders or (parts[-1].isalnum() and marker[-1].isspace())
    boundary = r"(?![\w.\-])" if ends_word else ""
    return re.compile(pattern("{}") + boundary), re.compile(pattern(r"(?:{}|\Z)") + r"\Z")
