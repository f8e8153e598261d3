"""Reads a picture's bytes from a data URL, or fetches them from a host that the operator allows."""

import base64
import time
import urllib.request
from collections.abc import Collection
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.parse import urlsplit

from shoal._errors import RequestError, first_line

MAX_BYTES = 24 << 20

_FETCH_SECONDS = 15


@dataclass(frozen=True)
class PictureSource:
    url: str
    low_detail: bool = False

    def read(self, hosts: Collection[str], field: str) -> bytes:
        if self.url[:5].lower() != "data:":
            return _fetch(self.url, hosts, field)
        kind, _, encoded = self.url.partition(",")
        try:
            if not kind.lower().endswith(";base64"):
                raise ValueError(kind)
            return base64.b64decode(encoded.encode("ascii").translate(None, b" \t\n\r\v\f"), validate=True)
        except ValueError:
            raise RequestError(f"{field} is not valid base64; send data:image/png;base64,DATA", field) from None


def data_url(encoded: str) -> str:
    """Wrap bare base64 in a data URL. The picture's format is detected when it is decoded."""
    return encoded if encoded.startswith("data:") else f"data:image/*;base64,{encoded}"


def _fetch(url: str, hosts: Collection[str], field: str) -> bytes:
    def checked(url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.netloc.lower() not in hosts:
            raise RequestError(
                f"{field} is at {parts.netloc or url!r:.80}, and only data URLs are read; send one, "
                "or have the operator add --allow-image-host",
                field,
            )
        return url

    class AllowedHostRedirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any, **more: Any) -> urllib.request.Request | None:
            checked(arguments[-1])
            return super().redirect_request(*arguments, **more)

    data, deadline = bytearray(), time.monotonic() + _FETCH_SECONDS
    try:
        with urllib.request.build_opener(AllowedHostRedirects).open(checked(url), timeout=_FETCH_SECONDS) as response:
            while piece := response.read1(1 << 16):
                data += piece
                if len(data) > MAX_BYTES or time.monotonic() > deadline:
                    raise OSError(f"it takes over {MAX_BYTES >> 20} MiB or {_FETCH_SECONDS} s")
    except RequestError:
        raise
    except (OSError, ValueError, HTTPException) as error:
        raise RequestError(f"{field} can't be fetched ({first_line(error)}); send it as a data URL", field) from None
    return bytes(data)
