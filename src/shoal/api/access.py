"""Who may call the server: API keys, and the Origin and Host checks that stop cross-site requests."""

import hmac
import ipaddress
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal.api.errors import ApiError

_PUBLIC_PATHS = ("/", "/health", "/v1/health")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    origins: Sequence[str] = ()  # CORS origins that are allowed besides the server's own; "*" is any
    hosts: Sequence[str] = ()  # Host headers that are allowed besides the machine's own names
    image_hosts: Sequence[str] = ()  # where pictures may be fetched from, as HOST or HOST:PORT in lower case

    def check(self, path: str, headers: Headers) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # Checking Host stops DNS rebinding. An API key stops it too, so with one any Host is allowed.
        if not self.api_key and not self._is_allowed_host(host):
            raise ApiError(403, f"the Host {host!r:.100} is not this server's; start it with --allow-host or --api-key")
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"} & set(self.origins):
            raise ApiError(403, f"pages from {origin!r:.100} may not call this server; start it with --allow-origin")
        if self.api_key and path not in _PUBLIC_PATHS and not path.startswith("/web/"):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
            if not any(hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in offered):
                raise ApiError(
                    401,
                    "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    @cached_property
    def _allowed_hosts(self) -> set[str]:
        machine = socket.gethostname().lower()
        return {"", "localhost", "host.docker.internal", machine, f"{machine}.local", *map(str.lower, self.hosts)}

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            if not ({name, "*"} & self._allowed_hosts or name.endswith(".localhost")):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
