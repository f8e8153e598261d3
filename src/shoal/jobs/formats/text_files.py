"""Reads text in UTF-8, UTF-16 or Windows-1252, for job inputs, flags that name a file, and standard input.

charset-normalizer is not used: it rejects an encoding over one bad byte, so a single damaged row would garble a whole
UTF-8 file, and it takes many short Windows-1252 and UTF-8 texts for UTF-16.
"""

import codecs
import io
import logging
import re
from pathlib import Path
from typing import BinaryIO, TextIO

log = logging.getLogger(__name__)

DAMAGED_MESSAGE = "it has bytes that are not text in the file's encoding; save the file as UTF-8"

_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_NON_ASCII = re.compile("[^\x00-\x7f\ud800-\udfff]")

# Undecodable bytes become a lone surrogate, which valid text never has, so that only their own row fails.
codecs.register_error("shoal-mark", lambda error: ("\udcff", error.end))


def file_encoding(path: Path) -> str:
    with path.open("rb") as file:
        return _detect_encoding(file, str(path))


def decode_text(data: bytes, source: str) -> str:
    """Raises UnicodeDecodeError at a bad byte. `source` names the data in the log."""
    return data.decode(_detect_encoding(io.BytesIO(data), source))


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line end becomes a newline."""
    return path.open(encoding=encoding, errors="shoal-mark")


def decode_utf8(data: bytes) -> str:
    """Marks bad bytes as `open_text` does."""
    return data.decode("utf-8", "shoal-mark")


def is_damaged(text: str) -> bool:
    """Whether `open_text` met bytes here that it could not decode."""
    return _SURROGATE.search(text) is not None


def replace_invalid(text: str) -> str:
    """Replace lone surrogates, which can't be encoded, with U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def _detect_encoding(file: BinaryIO, source: str) -> str:
    """By the BOM; else UTF-16 if many bytes are zero; else UTF-8, unless most non-ASCII bytes are invalid in it."""
    start = file.read(4096)
    for bom, name in _BOMS.items():
        if start.startswith(bom):
            return name
    if 4 * start.count(0) > len(start):
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    file.seek(0)
    valid = invalid = 0
    with io.TextIOWrapper(file, "utf-8", "shoal-mark") as text:
        while chunk := text.read(1 << 16):
            valid += len(_NON_ASCII.findall(chunk))
            invalid += len(_SURROGATE.findall(chunk))
    if invalid <= valid:
        return "utf-8"
    log.info("%s is not UTF-8, so it is read as Windows-1252", source)
    return "cp1252"
