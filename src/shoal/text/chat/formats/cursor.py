"""Reading text that is still arriving. Each step is a generator that yields when it needs more."""

from collections.abc import Callable, Generator
from typing import TypeVar

from shoal.text.chat.formats.markers import MarkerMatch, MarkerSet

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], None]


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # received, but not yet consumed
        self.ended = False

    def take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def need(self, count: int) -> Parsing[bool]:
        """Wait for so many characters. False if the text ends first."""
        while len(self.text) < count and not self.ended:
            yield
        return len(self.text) >= count

    def next_visible(self) -> Parsing[str]:
        """The next character that is not whitespace, or nothing at the end."""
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
        """Drop the rest of the text if it is only the start of a marker, as where a reply reached its token limit."""
        while self.text and markers.find(self.text, ended=False, at=0) == 0:
            if self.ended:
                self.text = ""
            else:
                yield

    def emit_until(self, markers: MarkerSet, emit: Emit) -> Parsing[bool]:
        """Emit the text up to a marker, and leave it and the whitespace before it. False if the text ends first."""
        while isinstance(found := markers.find(self.text, ended=self.ended), int):
            emit(self.take(len(self.text if found < 0 else self.text[:found].rstrip())))
            if self.ended:
                return False
            yield
        emit(self.take(len(self.text[: found.start].rstrip())))
        return True
