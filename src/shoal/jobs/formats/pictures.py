"""A row's picture. A job stores its path, and reads the file only when the row is sent."""

import json
import re
import stat
from base64 import b64encode
from pathlib import Path
from typing import Any

from shoal.jobs.formats.rows import JobError
from shoal.text.pictures.sources import MAX_BYTES, data_url

PICTURE_KEY = "picture"  # in a stored request: a path as it was typed, or a data URL
_REQUEST_FIELD = re.compile(r"^(messages|input)\[\d+\]\.content\[0\]\S*")


def picture_url(data: bytes) -> str:
    return data_url(b64encode(data).decode())


def attach_picture(body: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The request with its picture before its prompt. This reads local files, so it is not for a client's request."""
    body = dict(body)
    name, (message,) = body.pop(PICTURE_KEY), body["messages"]
    url = name if name.startswith("data:") else picture_url(_read(name, folder))
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": message["content"]}]
    return body | {"messages": [message | {"content": parts}]}


def name_picture(message: str, stored_body: str) -> str:
    """A route's error, with the picture's path in place of its field in a request that the user never saw."""
    name = json.loads(stored_body)[PICTURE_KEY]
    subject = "its picture" if name.startswith("data:") else f"its picture {name!r:.200}"
    return _REQUEST_FIELD.sub(lambda _: subject, message)


def _read(name: str, folder: Path) -> bytes:
    if name.lower().startswith(("http://", "https://")):
        raise JobError(f"its picture {name!r:.200} is a URL; download it, and give its path")
    try:
        if not (path := folder / name).exists():
            path = folder / Path(name.strip('"').replace("\\", "/")).expanduser()  # as Windows and shells write it
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise JobError(f"its picture {name!r:.200} is not a file; give the path of a PNG, JPEG or WebP")
        if status.st_size > MAX_BYTES:
            raise JobError(f"its picture {name!r:.200} is over {MAX_BYTES >> 20} MiB; scale it down")
        return path.read_bytes()
    except (OSError, ValueError, RuntimeError) as error:  # the last two are for a NUL and for an unknown ~user
        cause = getattr(error, "strerror", None) or error
        raise JobError(f"its picture {name!r:.200} can't be read ({cause}); paths start from {folder}") from None
