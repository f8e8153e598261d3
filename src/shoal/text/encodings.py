"""Turns bytes into text, for job inputs, attached files, flags that name a file, and standard input."""

import codecs
import io
import logging
import re
from pathlib import Path
from typing import BinaryIO, TextIO

log = logging.getLogger(__name__)

DAMAGED_MESSAGE = "it has bytes that are not text in the file's encoding; save the file as UTF-8"

# What spreadsheets save besides Unicode: the code pages of Windows.
_CODE_PAGES = ["cp1250", "cp1252", "cp1254", "cp1257", "cp932", "cp949", "cp950", "gb18030"]
_OTHER_ALPHABETS = ["cp874", "cp1251", "cp1253", "cp1255", "cp1256"]  # whose words have no ASCII letters
_WESTERN = "cp1252"
# A few accents fit many code pages. Another must reach this confidence, and this multiple of Windows-1252's.
_MIN_CONFIDENCE, _MIN_LEAD = 0.03, 5
_EVIDENCE_BYTES = 1 << 16
_SAMPLE_CHARS = 60
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_SURROGATE = re.compile("[\ud800-\udfff]")
_WORD = re.compile(rb'[^\x00-\x20",;]{2,}')  # a letter by itself, such as à, is a word in some other alphabet too
_NON_ASCII = re.compile("[^\x00-\x7f\ud800-\udfff]")

# Undecodable bytes become a lone surrogate, which valid text never has, so that only their own row fails.
codecs.register_error("shoal-mark", lambda error: ("\udcff", error.end))


def file_encoding(path: Path) -> str:
    with path.open("rb") as file:
        return _detect_encoding(file)


def declared_encoding(start: bytes) -> str | None:
    """The encoding that a byte order mark declares."""
    return next((name for bom, name in _BOMS.items() if start.startswith(bom)), None)


def text_sample(path: Path, encoding: str) -> str | None:
    """The first text that another encoding would spell differently. Valid UTF-8 is never in doubt, so it has none."""
    doubtful = _SURROGATE if encoding.startswith("utf-8") else re.compile("[^\x00-\x7f]")
    with open_text(path, encoding) as file:
        for line in file:
            if not line.isascii() and (found := doubtful.search(line)):
                start = max(found.start() - _SAMPLE_CHARS // 3, 0)
                return replace_invalid(line[start : start + _SAMPLE_CHARS].strip())
    return None


def decode_text(data: bytes, source: str) -> str:
    """Raises UnicodeDecodeError at a bad byte. `source` names the data in the log."""
    if not (encoding := _detect_encoding(io.BytesIO(data))).startswith("utf"):
        log.info("%s is not UTF-8, so it is read as %s", source, encoding)
    return data.decode(encoding)


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Every kind of line end becomes a newline."""
    return path.open(encoding=encoding or "utf-8", errors="shoal-mark")


def decode_utf8(data: bytes) -> str:
    """Marks bad bytes as `open_text` does."""
    return data.decode("utf-8", "shoal-mark")


def is_damaged(text: str) -> bool:
    """Whether `open_text` met bytes here that it could not decode."""
    return _SURROGATE.search(text) is not None


def replace_invalid(text: str) -> str:
    """Replace lone surrogates, which can't be encoded, with U+FFFD."""
    return _SURROGATE.sub("\ufffd", text)


def _detect_encoding(file: BinaryIO) -> str:
    """Unicode is recognised first, since chardet rules an encoding out over one bad byte and would garble the rest."""
    start = file.read(4096)
    if declared := declared_encoding(start):
        return declared
    if 4 * start.count(0) > len(start):
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    file.seek(0)
    valid, invalid, words = 0, 0, bytearray()
    while chunk := file.read(1 << 16) + file.readline(1 << 16):
        if not chunk.isascii():
            text = decode_utf8(chunk)
            valid, invalid = valid + len(_NON_ASCII.findall(text)), invalid + len(_SURROGATE.findall(text))
            if len(words) < _EVIDENCE_BYTES:
                words += b"".join(word + b" " for word in _WORD.findall(chunk) if not word.isascii())
    return "utf-8" if invalid <= valid else _code_page(bytes(words))


def _code_page(words: bytes) -> str:
    """`words` are those that aren't ASCII. If no code page fits, they are read as UTF-8, and so fail as damaged."""
    if not words:
        return _WESTERN
    import chardet  # it takes a while to import

    pages = _CODE_PAGES + (_OTHER_ALPHABETS if re.search(rb"[\x80-\xff]{2}", words) else [])
    guesses = chardet.detect_all(words, ignore_threshold=True, include_encodings=pages, compat_names=False)
    best, western = guesses[0], max((each["confidence"] for each in guesses if each["encoding"] == _WESTERN), default=0)
    if best["encoding"] and best["confidence"] >= max(_MIN_CONFIDENCE, _MIN_LEAD * western):
        return best["encoding"]
    in_long_runs = sum(map(len, re.findall(rb"[\x80-\xff]{4,}", words)))  # as in no Western language
    return "utf-8" if 4 * in_long_runs > len(words) else _WESTERN
