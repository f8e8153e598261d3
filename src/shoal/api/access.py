"""Who may call the server: its API keys, and the checks that stop other sites' pages from calling it."""

import hmac
import ipaddress
import secrets
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from shoal._errors import ShoalError
from shoal._local_server import PROOF_PATH
from shoal.api.keys import Keyring
from shoal.options import ServerOptions
from shoal.service.callers import Caller

_PUBLIC_PATHS = ("/", "/health", "/v1/health", PROOF_PATH)
_VISITOR = Caller(is_admin=False, is_only_user=False, may_load=False)  # on a path that needs no key


class Access:
    def __init__(self, options: ServerOptions, read_changes: Callable[[], ServerOptions | None] = lambda: None) -> None:
        self.keys = Keyring(options, read_changes)
        self.secret = secrets.token_urlsafe(32)  # a key for the commands of the server's own user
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
        if origin is not None and not self._is_allowed_origin(origin, host):
            raise ShoalError(
                f"pages from {origin!r:.100} may not call this server; start it with `allow_origin`", code="forbidden"
            )
        if path in _PUBLIC_PATHS or path.startswith("/web/"):
            return _VISITOR
        if not needs_key:
            return Caller(may_load=origin is not None or method != "GET" or not self._may_be_cross_site(headers))
        scheme, _, token = headers.get("authorization", "").partition(" ")
        for offered in (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            is_own = hmac.compare_digest(offered.encode("latin-1"), self.secret.encode())
            if caller := self.keys.caller_named("") if is_own else self.keys.authenticate(offered.encode("latin-1")):
                return caller
        raise ShoalError(
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            code="unauthorized",
        )

    def _may_be_cross_site(self, headers: Headers) -> bool:
        """For a GET that has no Origin, as a page sends through a link or an image.

        Browsers send Sec-Fetch-Site only to localhost and over HTTPS, and a page can turn Referer off. Where both are
        missing, a browser's request may be any page's.
        """
        site, agent = headers.get("sec-fetch-site"), headers.get("user-agent", "")
        if site in ("same-origin", "none"):
            return False
        if referer := headers.get("referer"):
            return not self._is_allowed_origin("/".join(referer.split("/")[:3]), headers.get("host", ""))
        return bool(site) or (agent.startswith("Mozilla/") and "PowerShell" not in agent)

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        return origin.partition("://")[2] == host or bool({origin, "*"} & set(self.origins))

    def _is_allowed_host(self, host: str) -> bool:
        try:
            name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
            if not ({name, "*"} & self._hosts or name.endswith(".localhost")):
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
