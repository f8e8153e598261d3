"""Reads a picture's bytes from a data URL, or fetches them from a host that the operator allows."""

import base64
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from urllib.parse import urljoin, urlsplit

from shoal._errors import RequestError, first_line

MAX_BYTES = 24 << 20

_FETCH_SECONDS = 15
_MAX_REDIRECTS = 10


@dataclass(frozen=True)
class PictureSource:
    url: str
    low_detail: bool = False

    def read(self, hosts: Collection[str], field: str) -> bytes:
        """The picture's file. It may be fetched only from `hosts`. An error names the request's `field`."""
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
    """Follows redirects itself, to check each one's host and to leave their bodies unread."""
    import httpx2

    deadline = time.monotonic() + _FETCH_SECONDS
    headers = {"Accept-Encoding": "identity"}  # the body is never decompressed, since it could grow without bound
    try:
        _check_host(url, hosts, field)
        with httpx2.Client(headers=headers, timeout=_FETCH_SECONDS) as client:
            for _ in range(_MAX_REDIRECTS + 1):
                with client.stream("GET", url) as response:
                    if response.is_success:
                        return _read_body(response.iter_raw(), deadline)
                    if not response.has_redirect_location:
                        raise OSError(f"HTTP Error {response.status_code}: {response.reason_phrase}")
                url = urljoin(url, response.headers["Location"])
                _check_host(url, hosts, field)
        raise OSError(f"it redirects over {_MAX_REDIRECTS} times")
    except RequestError:
        raise
    # An ImportError means that the environment names a SOCKS proxy, which httpx2 supports only with an extra.
    except (OSError, ValueError, ImportError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise RequestError(f"{field} can't be fetched ({first_line(error)}); send it as a data URL", field) from None


def _check_host(url: str, hosts: Collection[str], field: str) -> None:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or "@" in parts.netloc or parts.netloc.lower() not in hosts:
        raise RequestError(
            f"{field} is at {parts.netloc or url!r:.80}, and only data URLs are read; send one, "
            "or have the operator add `allow_image_host`",
            field,
        )


def _read_body(pieces: Iterable[bytes], deadline: float) -> bytes:
    body = bytearray()
    for piece in pieces:
        body += piece
        if len(body) > MAX_BYTES or time.monotonic() > deadline:
            raise OSError(f"it takes over {MAX_BYTES >> 20} MiB or {_FETCH_SECONDS} s")
    return bytes(body)
