"""Who may call the server: API keys, and the Origin and Host checks that stop cross-site requests."""

import hmac
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal.api.errors import ApiError

DEFAULT_KEY_NAME = "default"  # of --api-key
_PUBLIC_PATHS = ("/", "/health", "/v1/health")


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    origins: Sequence[str] = ()  # CORS origins that are allowed besides the server's own; "*" is any
    hosts: Sequence[str] = ()  # Host headers that are allowed besides the machine's own names
    image_hosts: Sequence[str] = ()  # where pictures may be fetched from, as HOST or HOST:PORT in lower case
    named_keys: Mapping[str, str] = field(default_factory=dict, repr=False)

    @cached_property
    def keys(self) -> dict[str, str]:
        """Every key, by its name."""
        return ({DEFAULT_KEY_NAME: self.api_key} if self.api_key else {}) | dict(self.named_keys)

    def check(self, path: str, headers: Headers) -> str:
        """Returns the name of the request's key, or "" if it needs none."""
        host, origin = headers.get("host", ""), headers.get("origin")
        # Checking Host stops DNS rebinding. An API key stops it too, so with one any Host is allowed.
        if not self.keys and not self._is_allowed_host(host):
            raise ApiError(403, f"the Host {host!r:.100} is not this server's; start it with --allow-host or --api-key")
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"} & set(self.origins):
            raise ApiError(403, f"pages from {origin!r:.100} may not call this server; start it with --allow-origin")
        if not self.keys or path in _PUBLIC_PATHS or path.startswith("/web/"):
            return ""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for name, key in self.keys.items():
                if hmac.compare_digest(offered.encode("latin-1"), key.encode()):
                    return name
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
