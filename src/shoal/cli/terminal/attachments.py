"""The files and pictures that go with a prompt."""

import re
import sys
from base64 import b64encode
from collections.abc import Sequence
from contextlib import suppress
from mimetypes import guess_type
from pathlib import Path
from typing import Any

from shoal._errors import RequestError
from shoal.jobs.formats.text_files import decode_text, replace_invalid
from shoal.text.pictures.sources import data_url

_MAX_BYTES = 1 << 26  # far past any context, and a device such as /dev/zero never ends
_BINARY_STARTS = (b"%PDF-", b"PK\x03\x04")  # these may decode as text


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
