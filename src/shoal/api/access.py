"""Who may call the server: API keys, and the checks that keep other sites' pages out."""

import hmac
import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal.api.errors import Failure

_OPEN_PATHS = ("/", "/health", "/v1/health")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # pages that may call, besides the server's own; "*" is any
    hosts: Sequence[str] = ()  # names that the server may be called by, besides the machine's own
    image_hosts: Sequence[str] = ()  # that requests may name pictures on, as HOST or HOST:PORT in lower case

    def check(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A page can point its own name at this address. With a key it gains nothing by that.
        if not self.api_key and not self._is_own(host):
            raise Failure(403, f"the Host {host!r:.100} is not this server's; start it with --allow-host or --api-key")
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"} & set(self.origins):
            raise Failure(403, f"pages from {origin!r:.100} may not call this server; start it with --allow-origin")
        if self.api_key and path not in _OPEN_PATHS and not path.startswith("/web/"):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in offered):
                raise Failure(
                    401,
                    "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    @cached_property
    def _names(self) -> set[str]:
        machine = socket.gethostname().lower()
        return {"", "localhost", "host.docker.internal", machine, f"{machine}.local", *map(str.lower, self.hosts)}

    def _is_own(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            if not ({name, "*"} & self._names or name.endswith(".localhost")):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
