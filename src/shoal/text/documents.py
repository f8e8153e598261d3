"""Turns an attached PDF or text file into text for a prompt, and its pages that have no text into pictures."""

import base64
import hashlib
import json
import re
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from shoal._errors import RequestError
from shoal.text.encodings import decode_text, replace_invalid

MAX_BYTES = 23 << 20  # in base64, it fits a request's body
MAX_PAGES, MAX_CHARACTERS, MAX_PICTURES = 1000, 4_000_000, 64
PDF_SECONDS = 30

_PROBLEMS = {
    "locked": "needs a password; save a copy without one",
    "damaged": "is a damaged PDF, or takes too much memory to read; save or print it again",
    "slow": f"takes over {PDF_SECONDS} s to read; save it again, or attach a part of it",
    "pages": f"has over {MAX_PAGES:,} pages; attach a part of it",
    "text": f"has over {MAX_CHARACTERS:,} characters; attach a part of it",
}
_KEPT_BYTES = 16 << 20  # of the worker's answers, since a chat sends its attachments again with each turn
_kept = OrderedDict[tuple[bytes, bool], bytes]()
_lock, _readers = threading.Lock(), threading.Semaphore(2)


@dataclass(frozen=True)
class Document:
    text: str
    pictures: Sequence[str] = ()  # data URLs, of the pages that the text says are pictures


def is_pdf(data: bytes) -> bool:
    return data.lstrip(b"\xef\xbb\xbf\0 \t\r\n").startswith(b"%PDF-")


def read_document(data: bytes, name: str, *, with_pictures: bool) -> Document:
    """Errors call the file `name`. Without `with_pictures`, a page that has only pictures is one of them."""
    if not is_pdf(data):
        return Document(_read_text(data, name))
    if len(data) > MAX_BYTES:
        raise RequestError(f"{name} has over {MAX_BYTES >> 20} MiB; attach a part of it")
    key = hashlib.sha256(data).digest(), with_pictures
    with _lock:
        answer = _kept.pop(key, None)
    answer = answer or _run_worker(data, with_pictures)
    with _lock:
        _kept[key] = answer
        while sum(len(each) + 1024 for each in _kept.values()) > _KEPT_BYTES:
            _kept.popitem(last=False)
    return _from_pages(json.loads(answer), name, with_pictures)


def quoted(name: str, text: str) -> str:
    """In a Markdown fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{name}:\n{fence}\n{text}\n{fence}"


def file_part(name: str, data: bytes | str) -> dict[str, Any]:
    """OpenAI's part of a message, from a file's bytes or from those in base64."""
    encoded = data if isinstance(data, str) else base64.b64encode(data).decode()
    return {"type": "file", "file": {"filename": name, "file_data": encoded}}


def decoded(encoded: str, name: str) -> bytes:
    """From base64, bare or in a data URL."""
    bare = encoded.partition(",")[2] if encoded[:5].lower() == "data:" else encoded
    try:
        return base64.b64decode("".join(bare.split()), validate=True)
    except ValueError:
        raise RequestError(f"{name} is not valid base64; send data:application/pdf;base64,DATA") from None


def file_as_parts(part: Mapping[str, Any], location: str, *, with_pictures: bool) -> list[dict[str, Any]]:
    """The text and the pictures that take the place of a message's file."""
    file = part.get("file")
    if not (isinstance(file, Mapping) and isinstance(file.get("file_data"), str)):
        raise RequestError(f"{location} needs the file itself as file_data; an id or an address is not read", location)
    name = " ".join(str(file.get("filename") or "document").split())[:200]
    try:
        document = read_document(decoded(file["file_data"], name), name, with_pictures=with_pictures)
    except RequestError as error:
        raise RequestError(str(error), location) from None
    pictures = ({"type": "image_url", "image_url": {"url": url}} for url in document.pictures)
    return [*pictures, {"type": "text", "text": quoted(name, document.text) + "\n"}]


def _read_text(data: bytes, name: str) -> str:
    text = None
    with suppress(UnicodeDecodeError):
        text = None if data.startswith(b"PK\x03\x04") else decode_text(data, name)  # a zip file may decode as text
    if text is None or "\0" in text:
        raise RequestError(f"{name} is not text or a PDF; save it as one of those")
    if not text.strip():
        raise RequestError(f"{name} is empty; attach some text, or leave it out")
    return re.sub("\r\n?", "\n", text).rstrip("\n")


def _run_worker(data: bytes, with_pictures: bool) -> bytes:
    """The JSON that `pdf_worker` prints."""
    limits = MAX_PAGES, MAX_CHARACTERS, MAX_PICTURES if with_pictures else 0
    command = [sys.executable, "-P", str(Path(__file__).with_name("pdf_worker.py")), *map(str, limits)]
    try:
        with _readers:
            done = subprocess.run(command, input=data, capture_output=True, timeout=PDF_SECONDS)
    except subprocess.TimeoutExpired:
        return b'{"error": "slow"}'
    return b'{"error": "damaged"}' if done.returncode else done.stdout


def _from_pages(answer: Mapping[str, Any], name: str, with_pictures: bool) -> Document:
    if "error" in answer:
        raise RequestError(f"{name} {_PROBLEMS[answer['error']]}")
    pages = dict(enumerate(answer["pages"], 1))
    drawn = [number for number, (_, picture) in pages.items() if picture is not None]
    if drawn and not with_pictures:
        raise RequestError(
            f"{name} has no text on {_page_numbers(drawn)}, and this model reads no pictures; "
            "use one that does, or add the text with OCR"
        )
    if len(drawn) > MAX_PICTURES:
        raise RequestError(f"{name} has {len(drawn):,} pages with no text; attach up to {MAX_PICTURES} of those")
    notes = {number: f"(This page is the attached picture {at}.)" for at, number in enumerate(drawn, 1)}
    texts = [f"[Page {number}]\n{own}" for number, (text, _) in pages.items() if (own := text or notes.get(number))]
    if not texts:
        raise RequestError(f"{name} has only blank pages; attach another file")
    # PDFium writes these two for a hyphen at the end of a line, and has joined the lines.
    text = replace_invalid(re.sub("\r\n?", "\n", re.sub("[\x02\ufffe]", "-", "\n\n".join(texts))).replace("\0", ""))
    return Document(text, [f"data:image/jpeg;base64,{pages[number][1]}" for number in drawn])


def _page_numbers(numbers: Sequence[int]) -> str:
    """As in "pages 2, 5-7"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:20])
    return f"page{'s' * (len(numbers) > 1)} {listed}{' and more' * (len(runs) > 20)}"
