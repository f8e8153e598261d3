"""Opens text as people's programs save it."""

import codecs
import logging
import re
from pathlib import Path
from typing import TextIO

log = logging.getLogger(__name__)

DAMAGED = "it has bytes that are not text in the file's encoding; save the file as UTF-8"

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\ud800-\udfff]")
_BEYOND_ASCII = re.compile("[^\x00-\x7f\ud800-\udfff]")

# Bad bytes become half a surrogate pair, which no text has, so that only their own row fails.
codecs.register_error("shoal-mark", lambda error: ("\udcff", error.end))


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, name in _MARKS.items():
        if start.startswith(mark):
            return name
    if 4 * start.count(0) > len(start):
        return "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    good = bad = 0
    with open_text(path, "utf-8") as text:
        while part := text.read(1 << 16):
            good, bad = good + len(_BEYOND_ASCII.findall(part)), bad + len(_UNDECODED.findall(part))
    if bad > good:
        log.info("%s is not UTF-8, so it is read as Windows-1252", path)
    return "cp1252" if bad > good else "utf-8"


def open_text(path: Path, encoding: str) -> TextIO:
    """Every kind of line end becomes a newline."""
    return path.open(encoding=encoding, errors="shoal-mark")


def is_damaged(text: str) -> bool:
    return _UNDECODED.search(text) is not None


def replace_invalid(text: str) -> str:
    return _UNDECODED.sub("\ufffd", text)
