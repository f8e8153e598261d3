"""--api-key and --api-keys. No error here holds a key."""

import re
from collections.abc import Sequence

from shoal._errors import RequestError


def api_keys(single: str | None, pairs: Sequence[str]) -> tuple[str | None, dict[str, str]]:
    """The one key and the named ones, checked."""
    from shoal.api.access import DEFAULT_KEY_NAME  # slow to import

    if single is not None and not (single := single.strip()):
        raise RequestError("--api-key is empty; give a key, or leave the flag out to serve without one")
    named: dict[str, str] = {}
    for number, pair in enumerate(pairs, 1):
        name, _, key = (part.strip() for part in pair.partition("="))
        # A Base64 key with no name ends in =, and must not be taken for a name.
        if not key.strip("=") or not re.fullmatch(r"[\w.@-]{1,64}", name):
            raise RequestError(
                f"entry {number} of --api-keys is not NAME=KEY; a name is up to 64 letters, digits and . _ @ -"
            )
        taken = named | ({DEFAULT_KEY_NAME: single} if single else {})
        if name in taken:
            raise RequestError(f"two API keys are named {name}; rename one")
        if twin := next((other for other in taken if taken[other] == key), None):
            raise RequestError(f"{twin} and {name} have the same API key, so can't be counted apart; change one")
        named[name] = key
    return single, named
