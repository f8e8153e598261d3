"""Reads from a server that is running."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from typing import Annotated, Any

from typer import Option

from shoal._errors import ShoalError

Host = Annotated[str, Option(envvar="SHOAL_HOST", help="The server's address.")]
Port = Annotated[int, Option(envvar="SHOAL_PORT", min=1, max=65535, help="Its HTTP port.")]
ApiKey = Annotated[str | None, Option(envvar="SHOAL_API_KEY", help="Its key, if it has one.")]


def read_objects(host: str, port: int, key: str | None, path: str, field: str) -> Iterator[dict[str, Any]]:
    """A JSON response, or each event in a stream. One that lacks `field` is not Shoal's."""
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = "".join(filter(str.isprintable, key or ""))  # urllib's error for a bad header would print the key
    try:
        request = urllib.request.Request(url + path, headers={"Authorization": f"Bearer {key}"} if key else {})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as response:
            for line in filter(bytes.strip, response):
                body = json.loads(line.removeprefix(b"data: "))
                yield {field: body[field]} | body
        raise ShoalError(f"the server at {url} has stopped")
    except urllib.error.HTTPError as error:
        advice = "give its key with --api-key" if error.code == 401 else "check --host and --port"
        raise ShoalError(f"the server at {url} answered {error.code}; {advice}") from None
    except (OSError, ValueError, LookupError, TypeError, HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise ShoalError(f"no Shoal server answers at {url} ({reason}); check --host and --port") from None
