"""A grammar's expressions. Nodes may be shared, and compare by identity."""

from collections.abc import Iterable
from typing import Literal

Kind = Literal["chars", "token", "rule", "sequence", "choice", "repeat"]
Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted and disjoint

_SCALARS = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # the code points that UTF-8 can write


class Node:
    def __init__(
        self,
        kind: Kind,
        items: tuple["Node", ...] = (),
        *,
        ranges: Ranges = (),  # of chars
        name: str = "",  # of a rule, or a token as it was written
        counts: tuple[int, int | None] = (1, 1),  # the least and most of a repeat
    ) -> None:
        self.kind, self.items, self.ranges, self.name, self.counts = kind, items, ranges, name, counts
        self.rules: frozenset[str] = frozenset([name] if kind == "rule" else ()).union(*(each.rules for each in items))
        # Whether a regex can stand for it.
        self.regular: bool = kind not in ("rule", "token") and all(each.regular for each in items)
        self.size: int = 1 + sum(each.size for each in items)
        self.depth: int = 1 + max((each.depth for each in items), default=0)


EMPTY = Node("sequence")  # matches the empty string
NOTHING = Node("choice")  # matches no string


def chars(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> Node:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(each for each in ranges if each[0] <= each[1]):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    if negated:
        starts, ends = [0, *(high + 1 for _, high in merged)], [*(low - 1 for low, _ in merged), _SCALARS[-1][1]]
        merged = list(zip(starts, ends, strict=True))
    clipped = [(max(low, first), min(high, last)) for low, high in merged for first, last in _SCALARS]
    kept = tuple((low, high) for low, high in clipped if low <= high)
    return Node("chars", ranges=kept) if kept else NOTHING


def sequence(items: Iterable[Node]) -> Node:
    kept = tuple(each for each in items if each is not EMPTY)
    if NOTHING in kept:
        return NOTHING
    return Node("sequence", kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def choice(items: Iterable[Node]) -> Node:
    kept = [each for each in dict.fromkeys(items) if each is not NOTHING]
    if EMPTY in kept:
        return repeat(choice(each for each in kept if each is not EMPTY), 0, 1)
    classes = [each for each in kept if each.kind == "chars"]
    if len(classes) > 1:
        kept = [chars(pair for each in classes for pair in each.ranges), *(e for e in kept if e.kind != "chars")]
    return Node("choice", tuple(kept)) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeat(item: Node, least: int, most: int | None) -> Node:
    if item is EMPTY or most == 0 or (item is NOTHING and least == 0):
        return EMPTY
    return item if item is NOTHING or least == most == 1 else Node("repeat", (item,), counts=(least, most))
