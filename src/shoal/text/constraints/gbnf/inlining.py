"""Inlines rules and turns tail recursion into loops, so that regexes can stand for as much as possible.

Right recursion also costs an Earley parser an item for each repetition so far, at every character.
"""

from collections.abc import Mapping
from itertools import groupby

from shoal.text.constraints.gbnf.nodes import EMPTY, NOTHING, Node, choice, repeat, sequence

_MAX_DEPTH = 48  # keeps within Python's stack, and llguidance's
_MAX_COPIED = 2000  # nodes of a body that is copied to bring a cycle of rules into one rule


def inline(rules: Mapping[str, Node]) -> dict[str, Node]:
    """Root and the rules that it still refers to, each with the language that it had."""
    inliner, kept, pending = _Inliner(rules), dict[str, Node](), ["root"]
    while pending:
        if (name := pending.pop()) not in kept:
            kept[name] = inliner.body(name, 0)
            pending += sorted(kept[name].rules)
    return kept


class _Inliner:
    def __init__(self, rules: Mapping[str, Node]) -> None:
        self._rules = rules
        self._done: dict[str, Node] = {}
        self._open: set[str] = set()

    def body(self, name: str, depth: int) -> Node:
        if name not in self._done:
            self._open.add(name)
            loop, rest = _split_tail(self._expand(self._rules[name], depth), name)
            self._done[name] = sequence([repeat(loop, 0, None), rest])  # Arden's rule: R = a R | b is a* b
            self._open.remove(name)
        return self._done[name]

    def _expand(self, node: Node, depth: int) -> Node:
        if not node.rules:
            return _grouped(list(node.items)) if node.kind == "sequence" else node
        if node.kind == "rule":
            if node.name in self._open or depth > _MAX_DEPTH:
                return node
            body = self.body(node.name, depth + 1)
            in_cycle = body.rules & self._open and node.name not in body.rules and body.size <= _MAX_COPIED
            return body if (body.regular or in_cycle) and body.depth <= _MAX_DEPTH else node
        items = [self._expand(each, depth + 1) for each in node.items]
        if node.kind == "repeat":
            return repeat(items[0], *node.counts)
        return choice(items) if node.kind == "choice" else _grouped(items)


def _grouped(items: list[Node]) -> Node:
    """A sequence in which each run of regular items is one node, and so may become one lexeme."""
    runs = groupby(items, lambda each: each.regular)
    return sequence(each for regular, run in runs for each in ([sequence(run)] if regular else run))


def _split_tail(node: Node, name: str) -> tuple[Node, Node]:
    """`a` and `b` such that the node is `a name | b`."""
    if name not in node.rules:
        return NOTHING, node
    if node.kind == "rule":
        return EMPTY, NOTHING
    if node.kind == "choice":
        loops, rests = zip(*(_split_tail(each, name) for each in node.items), strict=True)
        return choice(loops), choice(rests)
    if node.kind == "repeat" and node.counts != (0, 1):
        return NOTHING, node
    *before, last = node.items
    loop, rest = _split_tail(last, name)
    if node.kind == "repeat":
        return loop, repeat(rest, 0, 1)
    return _grouped([*before, loop]), _grouped([*before, rest])
