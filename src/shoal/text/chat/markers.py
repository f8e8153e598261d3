"""Finds markers in text that is still arriving.

A marker is the fixed text that a model writes around reasoning, tool calls and arguments, such as <tool_call>. It may
have placeholders for names and ids.
"""

import re
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import TypeVar

# Placeholders, from Unicode's private use area: a tool's name, an argument's name, and a call's id or index.
NAME, KEY, ID = "\ue000", "\ue001", "\ue002"

TAG = re.compile(rf"<[^<>\s{NAME}{KEY}{ID}]+>|\[/?[A-Z_]+\]")  # such as <|call|> and [ARGS]
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], None]


def split_units(text: str) -> list[str]:
    """Split text into units: tags, words and single characters. A marker never starts or ends inside a unit."""
    return _UNIT.findall(text)


def common_prefix(first: str, second: str) -> str:
    return "".join(_shared_start(split_units(first), split_units(second)))


def common_suffix(first: str, second: str) -> str:
    return "".join(_shared_start(split_units(first)[::-1], split_units(second)[::-1])[::-1])


def _shared_start(first: list[str], second: list[str]) -> list[str]:
    return [unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


@dataclass(frozen=True, slots=True)
class MarkerMatch:
    marker: str
    start: int
    end: int
    name: str  # the text that matched the first NAME or KEY


class MarkerSet:
    """Matches any of several markers, with any whitespace between their units. `names` are those of the tools."""

    def __init__(self, markers: Iterable[str], names: Iterable[str] = ()) -> None:
        letters = "".join(sorted(set("".join(names))))
        by_length = sorted(dict.fromkeys(filter(str.strip, markers)), key=lambda marker: -len(marker.strip()))
        self._patterns = [(marker, *_compile(marker, letters)) for marker in by_length]

    def find(self, text: str, *, ended: bool, at: int | None = None) -> MarkerMatch | int:
        """The earliest match, or the match at index `at`. `ended` says that no more text will arrive.

        Without a certain match, returns the index at which one could still start once more text arrives. That may be
        `len(text)`. It is -1 if no match is possible.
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
    """A pattern for the whole marker, and one for any prefix of it at the end of the text."""
    placeholders = {
        NAME: rf"([\w.\-{re.escape(name_letters)}]{{1,256}})",
        KEY: r'([^<>"\n]{1,256})',
        ID: r"[\w\-]{1,64}",
    }
    parts = [unit for unit in split_units(marker) if not unit.isspace()]

    def pattern(step: str) -> str:
        steps = ("".join(step.format(placeholders.get(each) or re.escape(each)) for each in part) for part in parts)
        return r"\s*".join(steps)

    ends_word = parts[-1] in placeholders or (parts[-1].isalnum() and marker[-1].isspace())
    boundary = r"(?![\w.\-])" if ends_word else ""
    return re.compile(pattern("{}") + boundary), re.compile(pattern(r"(?:{}|\Z)") + r"\Z")


class Cursor:
    """A position in text that is still arriving. The `Parsing` methods are generators that yield to wait for more."""

    def __init__(self) -> None:
        self.text = ""  # received, but not yet consumed
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def need(self, count: int) -> Parsing[bool]:
        """Wait for `count` characters. Returns False if the text ends first."""
        while len(self.text) < count and not self.ended:
            yield
        return len(self.text) >= count

    def next_visible(self) -> Parsing[str]:
        """The next character that is not whitespace, or an empty string at the end. Nothing is consumed."""
        while not (rest := self.text.lstrip()) and not self.ended:
            yield
        return rest[:1]

    def skip_spaces(self) -> Parsing[None]:
        yield from self.next_visible()
        self.text = self.text.lstrip()

    def skip_exactly(self, text: str) -> Parsing[bool]:
        while text.startswith(self.text) and text != self.text and not self.ended:
            yield
        found, self.text = self.text.startswith(text), self.text.removeprefix(text)
        return found

    def peek(self, markers: MarkerSet) -> Parsing[MarkerMatch | None]:
        """The marker that comes next, after any whitespace."""
        while True:
            found = markers.find(self.text, ended=self.ended, at=len(self.text) - len(self.text.lstrip()))
            if not isinstance(found, int):
                return found
            if found < 0:
                return None
            yield

    def skip(self, markers: MarkerSet) -> Parsing[MarkerMatch | None]:
        if found := (yield from self.peek(markers)):
            self.take(found.end)
        return found

    def skip_cut_off(self, markers: MarkerSet) -> Parsing[None]:
        """Drop the rest of the text if it is an incomplete marker, as when a reply reaches its token limit."""
        while self.text and markers.find(self.text, ended=False, at=0) == 0:
            if self.ended:
                self.text = ""
            else:
                yield

    def emit_until(self, markers: MarkerSet, emit: Emit) -> Parsing[bool]:
        """Emit the text before a marker, except for whitespace next to it. Returns False if the text ends first."""
        while isinstance(found := markers.find(self.text, ended=self.ended), int):
            emit(self.take(len(self.text if found < 0 else self.text[:found].rstrip())))
            if self.ended:
                return False
            yield
        emit(self.take(len(self.text[: found.start].rstrip())))
        return True
