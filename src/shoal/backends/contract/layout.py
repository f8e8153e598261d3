"""How a model's KV pages and recurrent states are pooled and numbered."""

from dataclasses import dataclass
from typing import NamedTuple

WINDOW_LOOKAHEAD = 256
MAX_SAVES = 6  # of a span's recurrent state
SEGMENT = 128  # attention reads keys in runs of so many positions, anchored at 0, so a window frees only whole ones


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers whose KV lives and dies together. Each group numbers its pages from 0."""

    layers: tuple[int, ...]  # that read its pages
    window: int | None  # None keeps every position, whatever windows its layers have
    pages: int
    lookahead: int = WINDOW_LOOKAHEAD  # tokens of a prompt's chunk, that a sequence holds beyond the window

    def first_page(self, position: int, page_size: int) -> int:
        """The index, in a sequence's table, of the first page that a token at `position` or later may read."""
        return max(0, position + 1 - self.window) // SEGMENT * SEGMENT // page_size if self.window else 0


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """A model's pools, which are numbered alike in all its stages."""

    page_size: int  # tokens
    groups: tuple[CacheGroup, ...]  # the first has no window, and may have no layers
    state_slots: int = 0

    def group_of(self, layer: int) -> int:
        return next(index for index, group in enumerate(self.groups) if layer in group.layers)


class CacheEntry(NamedTuple):
    """A full page or a snapshot of the state, by its key in the prefix cache."""

    pool: int  # a cache group, or one past the last for the states
    key: bytes
