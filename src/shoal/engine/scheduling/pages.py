"""Who holds each KV page, and the index of full pages by the tokens that lead up to their end."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def page_key(previous: bytes, tokens: "array[int]") -> bytes:
    """Chains the key of the page before, so equal keys mean equal prefixes."""
    return hashlib.blake2b(previous + tokens.tobytes(), digest_size=20).digest()


class PagePool:
    """A page is held by sequences, cached (indexed, with no holder), or free."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.touched = 0  # pages from here on were never used, so their memory isn't committed
        self._free: list[int] = []
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - self.held

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def share(self, page: int) -> None:
        self._cached.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def take(self) -> int:
        """A page to write. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page, self.touched = self.touched, self.touched + 1
        else:
            page = self._cached.popitem(last=False)[0]
            del self._by_key[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Offer a full page to others. If they already have one with this key, it stays private."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def release(self, pages: "array[int] | list[int]") -> None:
        # Last first, so that the start of a prefix, which more requests share, is evicted last.
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._key_of:
                    self._cached[page] = None
                else:
                    self._free.append(page)

    def forget(self) -> None:
        """Empty the index, when what the pages hold can't be trusted."""
        self._free += self._cached
        self._cached.clear()
        self._by_key.clear()
        self._key_of.clear()

    def check(self, held: Iterable[int]) -> None:
        """Raise unless exactly these pages are held and every other is accounted for."""
        if set(held) != self._holders.keys() or len(self._free) + len(self._cached) + self.held != self.touched:
            raise AssertionError("KV pages have leaked")
