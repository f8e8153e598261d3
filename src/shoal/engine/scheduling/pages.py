"""The KV pages' reference counts, and the prefix cache: an index of full pages by a hash of their prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def page_key(previous: bytes, tokens: "array[int]") -> bytes:
    """Chains the key of the page before, so equal keys mean equal prefixes."""
    return hashlib.blake2b(previous + tokens.tobytes(), digest_size=20).digest()


class PagePool:
    """A page is held by sequences, cached (indexed, with no holder), or free. State slots are pooled alike."""

    def __init__(self, pages: int) -> None:
        self.size = pages
        self.touched = 0  # pages from here on were never used, so their memory isn't committed
        self._free: list[int] = []
        self._references: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.size - self.held

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def get(self, key: bytes) -> int:
        return self._by_key[key]

    def is_referenced(self, page: int) -> bool:
        return page in self._references

    def share(self, page: int) -> int:
        self._cached.pop(page, None)
        self._references[page] = self._references.get(page, 0) + 1
        return page

    def allocate(self) -> int:
        """A page to write. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.size:
            page, self.touched = self.touched, self.touched + 1
        else:
            page = self._cached.popitem(last=False)[0]
            del self._by_key[self._key_of.pop(page)]
        self._references[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Add a full page to the prefix cache, unless others hold one with this key. An idle one gives way to it."""
        self.evict(key)
        if key not in self._by_key:
            self._by_key[key], self._key_of[page] = page, key

    def evict(self, key: bytes) -> None:
        """Free the page with this key, if it is cached and nobody holds it."""
        if (page := self._by_key.get(key)) is not None and page in self._cached:
            del self._cached[page], self._by_key[key], self._key_of[page]
            self._free.append(page)

    def release(self, pages: "array[int] | list[int]") -> None:
        # Last first, so that the start of a prefix, which more requests share, is evicted last.
        for page in reversed(pages):
            self._references[page] -= 1
            if not self._references[page]:
                del self._references[page]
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
        if set(held) != self._references.keys() or len(self._free) + len(self._cached) + self.held != self.touched:
            raise AssertionError("KV pages have leaked")
