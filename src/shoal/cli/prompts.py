"""What `shoal run` reads and prints: the files and pictures that go with a prompt, and answers as plain text."""

import re
import sys
import time
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from mimetypes import guess_type
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from shoal._errors import RequestError
from shoal.text.documents import Document, file_part, quoted, read_document
from shoal.text.encodings import replace_invalid
from shoal.text.picture_source import data_url

if TYPE_CHECKING:  # a command that only talks to a server starts sooner without the engine
    from shoal.engine.results import Chunk

_MAX_BYTES = 1 << 26  # far past any context, and a device such as /dev/zero never ends
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class AnswerPiece(NamedTuple):
    """What the terminal needs of a `Chunk`, as a server sends it."""

    index: int  # type: ignore[assignment]
    text: str
    tokens: Sequence[int]
    finish_reason: str | None


Piece: TypeAlias = "AnswerPiece | Chunk"


class Answers(Protocol):
    """A stream of an `Engine` or of a server. Closing it cancels the request."""

    def __iter__(self) -> Iterator[Piece]: ...

    def close(self) -> None: ...


class Attachments:
    """Reads everything at once, so that a bad file is refused before the model loads. `-` is standard input."""

    def __init__(self, files: Sequence[str] = (), pictures: Sequence[Path] = ()) -> None:
        self._files = [_read(file) for file in dict.fromkeys(files)]
        self._pictures = [data_url(b64encode(path.read_bytes()).decode()) for path in pictures]

    def message(self, prompt: str) -> dict[str, Any]:
        """The prompt comes last, so that several prompts share the attachments' KV."""
        parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": url} for url in self._pictures]
        # Only the model's side knows whether it reads pictures, so a PDF that has some goes whole.
        parts += [file_part(name, data) for name, data, own in self._files if own.pictures]
        texts = (quoted(name, own.text) for name, _, own in self._files if not own.pictures)
        return {"role": "user", "content": [*parts, {"type": "text", "text": "\n\n".join([*texts, prompt])}]}

    def plain(self, prompt: str) -> str:
        """Text to continue, with no names or fences."""
        read = (
            read_document(data, name, with_pictures=False) if own.pictures else own for name, data, own in self._files
        )
        return "\n\n".join([*(each.text for each in read), prompt])


def _read(file: str) -> tuple[str, bytes, Document]:
    """The file's name, without its folders, its bytes and what they hold."""
    source = "standard input" if file == "-" else file
    try:
        with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(
            f"--attach names {file!r}, which can't be read ({error.strerror}); give a text file or a PDF"
        ) from None
    if len(data) > _MAX_BYTES:
        raise RequestError(f"{source} has over {_MAX_BYTES >> 20} MiB; attach a part of it")
    try:
        return replace_invalid(Path(source).name), data, read_document(data, source, with_pictures=True)
    except RequestError:
        if (guess_type(file)[0] or "").startswith("image/"):
            raise RequestError(f"{source} is not text; give it to --image") from None
        raise


def without_controls(text: str) -> str:
    """A model's text must not send escape sequences to the terminal. Tabs and newlines stay."""
    return _CONTROL_CHARACTERS.sub("", text)


def print_answers(chunks: Iterable[Piece], count: int = 1) -> list[str]:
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


class SpeedMeter:
    """Counts the tokens that pass through it."""

    def __init__(self, chunks: Iterable[Piece]) -> None:
        self._chunks, self._tokens, self._started_at = chunks, 0, time.perf_counter()

    def __iter__(self) -> Iterator[Piece]:
        for chunk in self._chunks:
            self._tokens += len(chunk.tokens)
            yield chunk

    def __str__(self) -> str:
        seconds = time.perf_counter() - self._started_at
        return f"{self._tokens:,} tokens in {seconds:.1f} s, {self._tokens / seconds:,.0f} a second"


def _write(text: str) -> None:
    print(without_controls(text) if sys.stdout.isatty() else text, end="", flush=True)
