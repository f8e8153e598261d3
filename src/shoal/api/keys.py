"""A server's API keys, and the caller that each stands for. They may change while it runs.

No message here holds a key.
"""

import hmac
import logging
import re
import threading
from collections.abc import Callable, Sequence

from shoal._errors import RequestError, ShoalError
from shoal.options import OptionError, ServerOptions
from shoal.service.callers import Caller

log = logging.getLogger(__name__)

DEFAULT_KEY_NAME = "default"  # of `api_key`
KEY_SETTINGS = ("api_key", "api_keys", "admin_keys", "key_max_requests", "key_tokens_per_minute")
MIN_NETWORK_KEY_LENGTH = 12
_EVERY_KEY = "*"


class Keyring:
    """It is thread-safe. A change of keys never turns authentication off, and never widens what a key may see."""

    def __init__(self, options: ServerOptions, read_changes: Callable[[], ServerOptions | None] = lambda: None) -> None:
        """`read_changes` is called before each look-up, and returns the `KEY_SETTINGS` if they have changed."""
        self._read_changes, self._shares_cache = read_changes, options.share_cache
        self._names_seen: set[str] = set()  # since the start
        self._keys: dict[str, tuple[bytes, Caller]] = {}
        self._is_on_network = False
        self._lock = threading.Lock()
        if "api_keys" in options.model_fields_set and not options.api_keys and options.api_key is None:
            raise OptionError("api_keys", "is set and has no key in it; add one, or remove it to serve without keys")
        if problems := self._apply(options):
            raise RequestError(problems[0])
        self._warn_if_no_admin()

    @property
    def is_required(self) -> bool:
        self._refresh()
        return bool(self._names_seen)

    def open_to_network(self) -> None:
        """Refuse keys that could be guessed, now and from now on."""
        self._is_on_network = True
        for name, (key, _) in self._keys.items():
            if len(key) < MIN_NETWORK_KEY_LENGTH:
                raise RequestError(_too_short(name))

    def authenticate(self, offered: bytes) -> Caller | None:
        return next((caller for key, caller in self._keys.values() if hmac.compare_digest(offered, key)), None)

    def caller_named(self, name: str) -> Caller | None:
        """Who a stored job runs as. None if its key is revoked."""
        self._refresh()
        if self._has_one_user:
            return Caller(name)
        if found := self._keys.get(name):
            return found[1]
        return None if name else Caller(is_only_user=False)

    @property
    def _has_one_user(self) -> bool:
        return self._names_seen <= {DEFAULT_KEY_NAME}

    def _refresh(self) -> None:
        with self._lock:
            try:
                if not (options := self._read_changes()):
                    return
                for problem in self._apply(options):
                    log.warning("%s", problem)
                log.info("the API keys are now: %s", ", ".join(self._keys) or "none")
                self._warn_if_no_admin()
            except ShoalError as error:
                log.error("the API keys stay as they were: %s", error)

    def _warn_if_no_admin(self) -> None:
        if self._keys and not any(caller.is_admin for _, caller in self._keys.values()):
            log.warning(
                "no key is an admin, so none can unload a model or see what was stored without a key; "
                "name one in `admin_keys`"
            )

    def _apply(self, options: ServerOptions) -> list[str]:
        """Returns the problems that don't keep the other keys from changing, so that none delays a revocation."""
        keys = _keys_by_name(options)
        requests, tokens = _limits(options, "key_max_requests"), _limits(options, "key_tokens_per_minute")
        named: dict[str, Sequence[str]] = {
            "admin_keys": options.admin_keys,
            "key_max_requests": [name for name in requests if name != _EVERY_KEY],
            "key_tokens_per_minute": [name for name in tokens if name != _EVERY_KEY],
        }
        problems = [
            f"entry {number} of `{setting}` names no API key; the names are {', '.join(keys) or 'none'}"
            for setting, names in named.items()
            for number, name in enumerate(names, 1)
            if name not in keys
        ]
        if not keys and (requests or tokens):
            problems.append("a limit on keys needs a key; set `api_key` or `api_keys`")
        short = [name for name, key in keys.items() if self._is_on_network and len(key) < MIN_NETWORK_KEY_LENGTH]
        self._names_seen |= keys.keys()

        def caller(name: str) -> Caller:
            return Caller(
                name,
                is_admin=name in (DEFAULT_KEY_NAME, *options.admin_keys) or len(self._names_seen) == 1,
                is_only_user=self._has_one_user,
                shares_cache=self._shares_cache or self._has_one_user,
                max_requests=requests.get(name, requests.get(_EVERY_KEY)),
                tokens_per_minute=tokens.get(name, tokens.get(_EVERY_KEY)),
            )

        self._keys = {name: (key, caller(name)) for name, key in keys.items() if name not in short}
        return [*problems, *map(_too_short, short)]


def _keys_by_name(options: ServerOptions) -> dict[str, bytes]:
    keys: dict[str, bytes] = {}
    if options.api_key is not None:
        if not options.api_key.strip():
            raise OptionError("api_key", "is empty; give a key, or leave it out to serve without one")
        keys[DEFAULT_KEY_NAME] = options.api_key.strip().encode()
    for number, pair in enumerate(options.api_keys, 1):
        name, _, key = (part.strip() for part in pair.partition("="))
        # A Base64 key with no name ends in =, and must not be taken for a name.
        if not key.strip("=") or not re.fullmatch(r"[\w.@-]{1,64}", name):
            raise RequestError(
                f"entry {number} of `api_keys` is not NAME=KEY; a name is up to 64 letters, digits and . _ @ -"
            )
        if name in keys:
            raise RequestError(f"two API keys are named {name}; rename one")
        if twin := next((other for other in keys if keys[other] == key.encode()), None):
            raise RequestError(f"{twin} and {name} have the same API key, so can't be told apart; change one")
        keys[name] = key.encode()
    return keys


def _limits(options: ServerOptions, setting: str) -> dict[str, int]:
    limits = {}
    for entry in getattr(options, setting):
        name, _, number = (part.strip() for part in entry.rpartition("="))
        if not re.fullmatch(r"[1-9][0-9]{0,14}", number):
            raise OptionError(setting, f"has {number!r:.40}; give a whole number of 1 or more, as N or NAME=N")
        limits[name or _EVERY_KEY] = int(number)
    return limits


def _too_short(name: str) -> str:
    return (
        f"the API key named {name} is too short for a server that a network can reach; "
        f"use {MIN_NETWORK_KEY_LENGTH} or more random characters, as from `openssl rand -hex 16`"
    )
