"""Chooses lexemes that leave a grammar's language as it is.

GBNF has no lexer. llguidance has one, which is what makes its masks fast, but it never ends a lexeme while any lexeme
can take the next byte. That loses strings only where one parse would end a lexeme and another would go on, at the same
byte. So start from the largest regular nodes, look for such a place, and split the lexeme that goes on, until there is
none. A lexeme of one character never goes on.

The search runs on an NFA that accepts more than the grammar does, and so can only split too much: a rule returns to all
its callers, counted repeats are loops, and characters are known by their first byte.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from shoal.text.constraints.gbnf.nodes import Node, Ranges

_MAX_WORK = 1_500_000  # NFA states visited, about a second; past it, every lexeme is one character
_TOKEN = 1 << 256  # a symbol beside the bytes


def choose(rules: Mapping[str, Node]) -> Callable[[Node], bool]:
    """A test of whether a node, when it is not inside a lexeme, is one."""
    if rules["root"].regular:
        return lambda node: node.regular
    search = _Search(rules)
    try:
        while overrunning := search.overrunning():
            search.split |= overrunning
    except _TooMuchWork:
        return lambda node: node.kind == "chars"
    return search.is_lexeme


class _TooMuchWork(Exception):
    pass


@dataclass(eq=False, slots=True)
class _State:
    following: list["_State"] = field(default_factory=list)
    symbols: int = 0  # a bitmask, of which one must be read to go on; 0 to go on without reading
    lexeme: Node | None = None  # that it is inside


class _Search:
    def __init__(self, rules: Mapping[str, Node]) -> None:
        self.split: set[Node] = set()
        self._rules, self._work = rules, 0
        self._ends: dict[str, tuple[_State, _State]] = {}  # each rule's entry and exit

    def is_lexeme(self, node: Node) -> bool:
        return node.regular and node not in self.split

    def overrunning(self) -> set[Node]:
        """The lexemes that can take a byte which could also start the next lexeme."""
        self._ends = {name: (_State(), _State()) for name in self._rules}
        for name, (entry, end) in self._ends.items():
            entry.following.append(self._build(self._rules[name], end, None))
        found: set[Node] = set()
        pending = [frozenset([self._ends["root"][0]])]
        seen = set(pending)
        while pending:
            states = pending.pop()
            within = self._closure(states, leaves_lexemes=False)
            starting = [each for each in self._closure(within - _inside(within), leaves_lexemes=True) if each.symbols]
            continuing = [each for each in _inside(within) if each.symbols]
            first_bytes = 0
            for state in starting:
                first_bytes |= state.symbols
            found |= {each.lexeme for each in continuing if each.lexeme and each.symbols & first_bytes}
            successors = self._successors([*starting, *continuing]) - seen
            seen |= successors
            pending += successors
        return found

    def _build(self, node: Node, after: _State, lexeme: Node | None) -> _State:
        """The state from which reading the node leads to `after`."""
        self._spend(4)
        if lexeme is None and self.is_lexeme(node):
            return _State([self._build(node, _State([after]), node)])
        if node.kind in ("chars", "token"):
            return _State([after], _first_bytes(node.ranges) or _TOKEN, lexeme)
        if node.kind == "rule":
            entry, end = self._ends[node.name]
            end.following.append(after)
            return entry
        if node.kind == "sequence":
            for item in reversed(node.items):
                after = self._build(item, after, lexeme)
            return after
        if node.kind == "choice":
            return _State([self._build(item, after, lexeme) for item in node.items], 0, lexeme)
        least, most = node.counts
        end = _State([after], 0, lexeme)
        start = self._build(node.items[0], end, lexeme)
        if most != 1:
            end.following.append(start)
        return start if least else _State([start, after], 0, lexeme)

    def _closure(self, states: Iterable[_State], *, leaves_lexemes: bool) -> set[_State]:
        reached = set(states)
        pending = list(reached)
        while pending:
            state = pending.pop()
            if not state.symbols and (state.lexeme or leaves_lexemes):
                fresh = [each for each in state.following if each not in reached]
                reached.update(fresh)
                pending += fresh
        self._spend(len(reached) + 4)
        return reached

    def _successors(self, readers: list[_State]) -> set[frozenset[_State]]:
        """The sets of states that one symbol can lead to."""
        by_symbols: dict[int, list[_State]] = {}
        for state in readers:
            by_symbols.setdefault(state.symbols, []).extend(state.following)
        classes = [2 * _TOKEN - 1]
        for symbols in by_symbols:
            classes = [part for each in classes for part in (each & symbols, each & ~symbols) if part]
        self._spend(len(classes) * len(by_symbols) // 4)
        return {
            frozenset(state for symbols, states in by_symbols.items() if symbols & each for state in states)
            for each in classes
        }

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise _TooMuchWork


def _inside(states: set[_State]) -> set[_State]:
    return {each for each in states if each.lexeme}


def _first_bytes(ranges: Ranges) -> int:
    mask = 0
    for low, high in ranges:
        mask |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return mask
