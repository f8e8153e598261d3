"""What `shoal run` reads and prints: the files and pictures that go with a prompt, and answers as plain text."""

import re
import sys
import time
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from mimetypes import guess_type
from pathlib import Path
from typing import Any

from shoal._errors import RequestError
from shoal.engine.results import Chunk
from shoal.jobs.formats.text_files import decode_text, replace_invalid
from shoal.text.picture_source import data_url

_MAX_BYTES = 1 << 26  # far past any context, and a device such as /dev/zero never ends
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04")  # these may decode as text
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Attachments:
    """Reads everything at once, so that a bad file is refused before the model loads. `-` is standard input."""

    def __init__(self, files: Sequence[str] = (), pictures: Sequence[Path] = ()) -> None:
        self._texts = [_read(file) for file in dict.fromkeys(files)]
        self._pictures = [data_url(b64encode(path.read_bytes()).decode()) for path in pictures]

    def message(self, prompt: str) -> dict[str, Any]:
        """The prompt comes last, so that several prompts share the attachments' KV."""
        text = "\n\n".join([*(_quoted(name, text) for name, text in self._texts), prompt])
        pictures = [{"type": "image_url", "image_url": url} for url in self._pictures]
        return {"role": "user", "content": [*pictures, {"type": "text", "text": text}]}

    def plain(self, prompt: str) -> str:
        """Text to continue, with no names or fences."""
        return "\n\n".join([*(text for _, text in self._texts), prompt])


def _read(file: str) -> tuple[str, str]:
    """The file's name, without its folders, and its text."""
    source = "standard input" if file == "-" else file
    try:
        with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
    except OSError as error:
        raise RequestError(
            f"--attach names {file!r}, which can't be read ({error.strerror}); give a text file"
        ) from None
    if len(data) > _MAX_BYTES:
        raise RequestError(f"{source} has over {_MAX_BYTES >> 20} MiB; attach a part of it")
    text = None
    with suppress(UnicodeDecodeError):
        text = None if data.startswith(_BINARY_STARTS) else decode_text(data, source)
    if text is None or "\0" in text:
        is_picture = (guess_type(file)[0] or "").startswith("image/")
        raise RequestError(f"{source} is not text; {'give it to --image' if is_picture else 'save it as UTF-8 text'}")
    if not text.strip():
        raise RequestError(f"{source} is empty; attach some text, or leave it out")
    return replace_invalid(Path(source).name), re.sub("\r\n?", "\n", text).rstrip("\n")


def _quoted(name: str, text: str) -> str:
    """In a Markdown fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{name}:\n{fence}\n{text}\n{fence}"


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


class SpeedMeter:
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
