"""Shares a replica's slots and steps fairly among API keys, and among the users of one key."""

from dataclasses import dataclass
from weakref import WeakValueDictionary

_HALF_LIFE_TOKENS = 1024  # past use halves each time that the replica has computed this many tokens


@dataclass(frozen=True, slots=True)
class Sender:
    """Whose a request is. The default is the only user of an engine."""

    key_name: str = ""
    user: str = ""  # as the request names it
    priority: int = 0  # among its key's own requests; lower goes first
    cache_owner: str = ""  # its key's name, or empty where all keys share the prefix cache
    cache_salt: str = ""  # divides its owner's cache further


@dataclass(eq=False, slots=True, weakref_slot=True)
class Share:
    """What one key, or one of its users, is getting at one priority."""

    running: int = 0  # sequences
    tokens: float = 0.0  # computed lately


class Shares:
    """A share lasts while a request refers to it, or its past use still counts."""

    def __init__(self) -> None:
        self._by_name: WeakValueDictionary[tuple[object, ...], Share] = WeakValueDictionary()
        self._used: set[Share] = set()

    def find(self, priority: int, *names: str) -> Share:
        return self._by_name.setdefault((priority, *names), Share())

    def charge(self, share: Share, tokens: int) -> None:
        share.tokens += tokens
        self._used.add(share)

    def decay(self, step_tokens: int) -> None:
        factor = 0.5 ** (step_tokens / _HALF_LIFE_TOKENS)
        for share in self._used:
            share.tokens *= factor
        self._used = {share for share in self._used if share.tokens >= 0.5}
