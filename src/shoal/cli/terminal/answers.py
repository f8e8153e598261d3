"""Prints answers as plain text."""

import re
import sys
import time
from collections.abc import Iterable, Iterator

from shoal.engine.requests.results import Chunk

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def without_controls(text: str) -> str:
    """A model's text must not send escape sequences to the terminal. Tabs and newlines stay."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_answers(chunks: Iterable[Chunk], count: int = 1) -> list[str]:
    """Print the answers in order, an empty line apart. The earliest streams while later ones are buffered."""
    answers, ended = [""] * count, set[int]()
    current = shown = 0
    for chunk in chunks:
        answers[chunk.index] += chunk.text
        if chunk.finish_reason:
            ended.add(chunk.index)
        while current < count:
            _write(answers[current][shown:])
            shown = len(answers[current])
            if current not in ended:
                break
            current, shown = current + 1, 0
            _write("\n\n" if current < count else "\n")
    return answers


class Speed:
    """Counts the tokens that pass through it."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks, self._tokens, self._started_at = chunks, 0, time.perf_counter()

    def __iter__(self) -> Iterator[Chunk]:
        for chunk in self._chunks:
            self._tokens += len(chunk.tokens)
            yield chunk

    def __str__(self) -> str:
        seconds = time.perf_counter() - self._started_at
        return f"{self._tokens:,} tokens in {seconds:.1f} s, {self._tokens / seconds:,.0f} a second"


def _write(text: str) -> None:
    print(without_controls(text) if sys.stdout.isatty() else text, end="", flush=True)
