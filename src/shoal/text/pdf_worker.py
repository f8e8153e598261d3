"""Reads one PDF, as a program of its own, so that a bad one takes down nothing else. It imports nothing of Shoal's.

Its arguments are the most pages, characters and pictures. It reads the file on standard input, and prints JSON: an
error's kind, or for each page its text, and if it has only pictures or drawings, a JPEG of it in base64.
"""

import base64
import io
import json
import sys
from contextlib import suppress
from typing import Any

_LONGEST_SIDE = 1536  # pixels
_MEMORY_BYTES = 2 << 30


def _read(data: bytes, most_pages: int, characters: int, pictures: int) -> dict[str, Any]:
    import pypdfium2

    try:
        document = pypdfium2.PdfDocument(data)
    except pypdfium2.PdfiumError as error:
        return {"error": "locked" if "password" in str(error).lower() else "damaged"}
    if len(document) > most_pages:
        return {"error": "pages"}
    pages = []
    for page in document:
        text, picture = page.get_textpage().get_text_bounded().strip(), None
        if (characters := characters - len(text)) < 0:
            return {"error": "text"}
        if not text and next(page.get_objects(), None):
            picture, pictures = io.BytesIO(), pictures - 1
            if pictures >= 0:
                image = page.render(_LONGEST_SIDE / max(page.get_size())).to_pil()
                image.convert("RGB").save(picture, "JPEG", quality=90)
        pages.append([text, picture and base64.b64encode(picture.getvalue()).decode()])
        page.close()
    return {"pages": pages}


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # a lower limit is in force, or the system has none
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    json.dump(_read(sys.stdin.buffer.read(), *map(int, sys.argv[1:])), sys.stdout)
