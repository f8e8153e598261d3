"""Who may call the server: API keys, and the Origin and Host checks that stop cross-site requests."""

import hmac
import ipaddress
import re
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal._errors import RequestError, ShoalError
from shoal.options import OptionError, ServerOptions
from shoal.service.call import Caller

DEFAULT_KEY_NAME = "default"  # of `api_key`
_PUBLIC_PATHS = ("/", "/health", "/v1/health")


@dataclass(frozen=True)
class Access:
    api_key: str | None = field(default=None, repr=False)
    origins: Sequence[str] = ()  # CORS origins that are allowed besides the server's own; "*" is any
    hosts: Sequence[str] = ()  # Host headers that are allowed besides the machine's own names
    image_hosts: Sequence[str] = ()  # where pictures may be fetched from, as HOST or HOST:PORT in lower case
    named_keys: Mapping[str, str] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(options: ServerOptions) -> "Access":
        """No error here holds a key."""
        if (single := options.api_key) is not None and not (single := single.strip()):
            raise OptionError("api_key", "is empty; give a key, or leave it out to serve without one")
        named: dict[str, str] = {}
        for number, pair in enumerate(options.api_keys, 1):
            name, _, key = (part.strip() for part in pair.partition("="))
            # A Base64 key with no name ends in =, and must not be taken for a name.
            if not key.strip("=") or not re.fullmatch(r"[\w.@-]{1,64}", name):
                raise RequestError(
                    f"entry {number} of `api_keys` is not NAME=KEY; a name is up to 64 letters, digits and . _ @ -"
                )
            taken = named | ({DEFAULT_KEY_NAME: single} if single else {})
            if name in taken:
                raise RequestError(f"two API keys are named {name}; rename one")
            if twin := next((other for other in taken if taken[other] == key), None):
                raise RequestError(f"{twin} and {name} have the same API key, so can't be counted apart; change one")
            named[name] = key
        origins = [origin.rstrip("/") for origin in options.allow_origin]
        return Access(single, origins, options.allow_host, [host.lower() for host in options.allow_image_host], named)

    @cached_property
    def keys(self) -> dict[str, str]:
        """Every key, by its name."""
        return ({DEFAULT_KEY_NAME: self.api_key} if self.api_key else {}) | dict(self.named_keys)

    def check(self, path: str, headers: Headers) -> Caller:
        """Raise unless the request is allowed, and return who sent it."""
        host, origin = headers.get("host", ""), headers.get("origin")
        # Checking Host stops DNS rebinding. An API key stops it too, so with one any Host is allowed.
        if not self.keys and not self._is_allowed_host(host):
            raise ShoalError(
                f"the Host {host!r:.100} is not this server's; start it with `allow_host` or `api_key`",
                code="forbidden",
            )
        if origin is not None and origin.partition("://")[2] != host and not {origin, "*"} & set(self.origins):
            raise ShoalError(
                f"pages from {origin!r:.100} may not call this server; start it with `allow_origin`", code="forbidden"
            )
        if not self.keys or path in _PUBLIC_PATHS or path.startswith("/web/"):
            return Caller()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            for name, key in self.keys.items():
                if hmac.compare_digest(offered.encode("latin-1"), key.encode()):
                    return Caller(name)
        raise ShoalError(
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            code="unauthorized",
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
