"""Who may call the server: its API keys, and the checks that stop other sites' pages from calling it."""

import ipaddress
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal._errors import ShoalError
from shoal.api.keys import Keyring
from shoal.options import ServerOptions
from shoal.service.callers import Caller

_PUBLIC_PATHS = ("/", "/health", "/v1/health")
_VISITOR = Caller(is_admin=False, is_only_user=False, may_load=False)  # on a path that needs no key


class Access:
    def __init__(self, options: ServerOptions, read_changes: Callable[[], ServerOptions | None] = lambda: None) -> None:
        self.keys = Keyring(options, read_changes)
        self.origins = [origin.rstrip("/") for origin in options.allow_origin]  # besides the server's own; * is any
        self.image_hosts = [host.lower() for host in options.allow_image_host]
        machine = socket.gethostname().lower()
        own = "", "localhost", "host.docker.internal", machine, f"{machine}.local"
        self._hosts = {*own, *map(str.lower, options.allow_host)}

    def check(self, method: str, path: str, headers: Headers) -> Caller:
        """Raise unless the request is allowed, and return who sent it."""
        host, origin, needs_key = headers.get("host", ""), headers.get("origin"), self.keys.is_required
        # Checking Host stops DNS rebinding. An API key stops it too, so with one any Host is allowed.
        if not needs_key and not self._is_allowed_host(host):
            raise ShoalError(
                f"the Host {host!r:.100} is not this server's; start it with `allow_host` or `api_key`",
                code="forbidden",
            )
        if origin is not None:
            self._check_origin(origin, host)
        if path in _PUBLIC_PATHS or path.startswith("/web/"):
            return _VISITOR
        if not needs_key:
            return self._without_origin(headers) if origin is None and method in ("GET", "HEAD") else Caller()
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if caller := self.keys.authenticate(offered.encode("latin-1")):
                return caller
        raise ShoalError(
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            code="unauthorized",
        )

    def _without_origin(self, headers: Headers) -> Caller:
        """The caller of a GET that has no Origin, as a page sends through a link or an image.

        Browsers send Sec-Fetch-Site only to localhost and over HTTPS, and a page can turn Referer off. Where both are
        missing, a browser's request may be anyone's, so it can read but can't load a model.
        """
        site, referer = headers.get("sec-fetch-site"), headers.get("referer")
        if site in ("same-origin", "none"):
            return Caller()
        if site or referer:
            self._check_origin("/".join(referer.split("/")[:3]) if referer else "another site", headers.get("host", ""))
            return Caller()
        agent = headers.get("user-agent", "")
        return Caller(may_load=not agent.startswith("Mozilla/") or "PowerShell" in agent)

    def _check_origin(self, origin: str, host: str) -> None:
        if not origin.endswith(f"://{host}") and not {origin, "*"} & set(self.origins):
            raise ShoalError(
                f"pages from {origin!r:.100} may not call this server; start it with `allow_origin`", code="forbidden"
            )

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            if not ({name, "*"} & self._hosts or name.endswith(".localhost")):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
