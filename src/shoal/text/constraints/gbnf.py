"""Translates GBNF to a grammar in llguidance's Lark syntax that matches the same strings.

`to_lark` parses the rules, inlines them, chooses the lexemes and writes the result. References to tokens stay as
placeholders, until `resolve_tokens` fills them in from a model's vocabulary.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import Literal, NoReturn

import numpy as np

from shoal.text.tokenizers.vocabulary import Vocabulary

_Kind = Literal["chars", "token", "rule", "sequence", "choice", "repeat"]
_Ranges = tuple[tuple[int, int], ...]  # inclusive, sorted and disjoint

_SCALARS = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # the code points that UTF-8 can encode

_MAX_REPEATS = 2000  # llama.cpp refuses a larger minimum, and treats a larger maximum as unbounded
_MAX_GROUP_DEPTH = 32  # a deeper group becomes a rule, which keeps the later passes within Python's stack

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_NAME = re.compile(r"[\w-]+")
_COUNT = re.compile(r"[0-9]{1,20}")
_TOKEN = re.compile(r"!?<(?:\[[0-9]{1,10}(?:-[0-9]{1,10})?(?:,[0-9]{1,10}(?:-[0-9]{1,10})?)*\]|(?!\[)[^>]*)>")
_CHARACTER = re.compile(r'[^\\]|\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[trn\\"\[\]-])')
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_MAX_INLINE_DEPTH = 48  # keeps the recursion within Python's stack and llguidance's
_MAX_COPIED = 2000  # the size of the largest rule that is copied to collapse a cycle of rules into one

_MAX_WORK = 1_500_000  # NFA states visited, which takes about a second; beyond it, every lexeme is one character
_TOKEN_SYMBOL = 1 << 256  # in a bitmask of bytes, the extra bit that stands for any token reference

# A placeholder is a whole line. A request's strings and regexes can't forge one, since their line breaks are escaped.
_PLACEHOLDER = re.compile(r"^(\w+): %token ([0-9a-f]+)$", re.MULTILINE)


class GbnfError(ValueError):
    pass


@lru_cache(maxsize=16)  # a batch job sends one grammar with every row
def to_lark(gbnf: str) -> str:
    """Raises `GbnfError`. The rules get new names, so that none clashes with Lark's own."""
    try:
        rules = _inline(_parse(gbnf))
        if rules["root"] is _NOTHING:
            raise GbnfError("no text matches root; give each recursive rule a way to end")
        return _LarkWriter(rules).text()
    except RecursionError:
        raise GbnfError("its brackets are nested too deeply; move some into rules") from None


class _Expression:
    """A node of a grammar's syntax tree. Expressions may be shared, and they compare by identity."""

    def __init__(
        self,
        kind: _Kind,
        items: tuple["_Expression", ...] = (),
        *,
        ranges: _Ranges = (),  # of "chars"
        name: str = "",  # a rule's name, or a token reference as it was written
        counts: tuple[int, int | None] = (1, 1),  # the minimum and maximum of a "repeat"
    ) -> None:
        self.kind, self.items, self.ranges, self.name, self.counts = kind, items, ranges, name, counts
        # The names of the rules that it refers to.
        self.rules: frozenset[str] = frozenset([name] if kind == "rule" else ()).union(*(each.rules for each in items))
        # Whether a regex can express it.
        self.regular: bool = kind not in ("rule", "token") and all(each.regular for each in items)
        self.size: int = 1 + sum(each.size for each in items)
        self.depth: int = 1 + max((each.depth for each in items), default=0)


_EMPTY = _Expression("sequence")  # matches the empty string
_NOTHING = _Expression("choice")  # matches no string


def _chars(ranges: Iterable[tuple[int, int]], *, negated: bool = False) -> _Expression:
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
    return _Expression("chars", ranges=kept) if kept else _NOTHING


def _sequence(items: Iterable[_Expression]) -> _Expression:
    kept = tuple(each for each in items if each is not _EMPTY)
    if _NOTHING in kept:
        return _NOTHING
    if len(kept) > 1:
        return _Expression("sequence", kept)
    return kept[0] if kept else _EMPTY


def _choice(items: Iterable[_Expression]) -> _Expression:
    kept = [each for each in dict.fromkeys(items) if each is not _NOTHING]
    if _EMPTY in kept:
        return _repeat(_choice(each for each in kept if each is not _EMPTY), 0, 1)
    classes = [each for each in kept if each.kind == "chars"]
    if len(classes) > 1:
        kept = [_chars(pair for each in classes for pair in each.ranges), *(e for e in kept if e.kind != "chars")]
    if len(kept) > 1:
        return _Expression("choice", tuple(kept))
    return kept[0] if kept else _NOTHING


def _repeat(item: _Expression, least: int, most: int | None) -> _Expression:
    if item is _EMPTY or most == 0 or (item is _NOTHING and least == 0):
        return _EMPTY
    return item if item is _NOTHING or least == most == 1 else _Expression("repeat", (item,), counts=(least, most))


def _parse(text: str) -> dict[str, _Expression]:
    """A grammar's rules by name. If a name is defined twice, the later definition wins."""
    rules = _Parser(text).rules()
    if "root" not in rules:
        raise GbnfError("it has no rule named root; add one")
    for name, body in rules.items():
        if missing := body.rules - rules.keys():
            raise GbnfError(f"the rule {name:.80} uses {min(missing):.80}, which is not defined")
    return rules


@lru_cache(maxsize=1024)
def _single(code: int) -> _Expression:
    return _chars([(code, code)])


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rules: dict[str, _Expression] = {}

    def rules(self) -> dict[str, _Expression]:
        self._skip(lines=True)
        while self._next:
            name = self._read(_NAME, "a rule's name")
            self._skip(lines=False)
            self._expect("::=")
            self._rules[name] = self._alternatives(nested=False)
            if self._next not in ("", "\r", "\n"):
                self._fail("the end of the line")
            self._skip(lines=True)
        return self._rules

    def _alternatives(self, *, nested: bool) -> _Expression:
        """Outside brackets, a line break ends the rule unless it follows `::=` or `|`."""
        options: list[_Expression] = []
        while not options or self._take("|"):
            self._skip(lines=True)
            items = []
            while item := self._atom():
                self._skip(lines=nested)
                while counts := self._counts(nested=nested):
                    item = _repeat(item, *counts)
                    self._skip(lines=nested)
                items.append(item)
            options.append(_sequence(items))
        return _choice(options)

    def _atom(self) -> _Expression | None:
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._character('a closing "'))
            return _sequence(map(_single, codes))
        if self._take("["):
            return self._class()
        if self._take("("):
            group = self._alternatives(nested=True)
            self._expect(")")
            if group.depth <= _MAX_GROUP_DEPTH:
                return group
            self._rules[name := f"the group that ends at {self._at}"] = group
            return _Expression("rule", name=name)
        if self._take("."):
            return _chars([], negated=True)
        if self._next in ("<", "!"):
            return _Expression("token", name=self._read(_TOKEN, "a token such as <think> or <[42]>"))
        return _Expression("rule", name=self._read(_NAME, "")) if _NAME.match(self._next) else None

    def _class(self) -> _Expression:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = high = self._character("a closing ]")
            if not self._text.startswith("-]", self._at) and self._take("-"):
                high = self._character("a closing ]")
            ranges.append((low, high))
        return _chars(ranges, negated=negated) if ranges else _EMPTY

    def _character(self, closer: str) -> int:
        written = self._read(_CHARACTER, r"an escape such as \n, \x41 or \u00fc" if self._next else closer)
        return int(written[2:], 16) if len(written) > 2 else ord(_CONTROLS.get(written[1:], written[-1]))

    def _counts(self, *, nested: bool) -> tuple[int, int | None] | None:
        if counts := _OPERATORS.get(self._next):
            self._at += 1
            return counts
        if not self._take("{"):
            return None
        least = most = self._count(nested=nested)
        if self._take(","):
            most = self._count(nested=nested)
        if least is None or least > _MAX_REPEATS or (most is not None and most < least):
            self._fail(f"counts such as {{2}}, {{2,}} or {{2,5}}, with a minimum of at most {_MAX_REPEATS}")
        self._expect("}")
        return least, None if most is None or most > _MAX_REPEATS else most

    def _count(self, *, nested: bool) -> int | None:
        self._skip(lines=nested)
        count = int(self._read(_COUNT, "")) if _COUNT.match(self._next) else None
        self._skip(lines=nested)
        return count

    @property
    def _next(self) -> str:
        return self._text[self._at : self._at + 1]

    def _skip(self, *, lines: bool) -> None:
        self._read(_SPACE_AND_LINES if lines else _SPACE, "")

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        if found:
            self._at += len(text)
        return found

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(text)

    def _read(self, pattern: re.Pattern[str], wanted: str) -> str:
        found = pattern.match(self._text, self._at) or self._fail(wanted)
        self._at = found.end()
        return found[0]

    def _fail(self, wanted: str) -> NoReturn:
        line, rest = self._text.count("\n", 0, self._at) + 1, self._text[self._at : self._at + 20]
        raise GbnfError(f"line {line} needs {wanted} at {repr(rest) if rest else 'its end'}")


def _inline(rules: Mapping[str, _Expression]) -> dict[str, _Expression]:
    """Inline rules and turn tail recursion into loops, so that regexes can express as much as possible.

    Tail recursion would also cost the Earley parser one item for each repetition so far, at every character. Returns
    the root and the rules that it still refers to.
    """
    inliner, kept, pending = _Inliner(rules), dict[str, _Expression](), ["root"]
    while pending:
        if (name := pending.pop()) not in kept:
            kept[name] = inliner.body(name, 0)
            pending += sorted(kept[name].rules)
    return kept


class _Inliner:
    def __init__(self, rules: Mapping[str, _Expression]) -> None:
        self._rules = rules
        self._done: dict[str, _Expression] = {}
        self._open: set[str] = set()  # the rules that are being expanded

    def body(self, name: str, depth: int) -> _Expression:
        if name not in self._done:
            self._open.add(name)
            loop, rest = _split_tail(self._expand(self._rules[name], depth), name)
            self._done[name] = _sequence([_repeat(loop, 0, None), rest])  # Arden's rule: R = a R | b is a* b
            self._open.remove(name)
        return self._done[name]

    def _expand(self, expression: _Expression, depth: int) -> _Expression:
        if not expression.rules:
            return _grouped(list(expression.items)) if expression.kind == "sequence" else expression
        if expression.kind == "rule":
            if expression.name in self._open or depth > _MAX_INLINE_DEPTH:
                return expression
            body = self.body(expression.name, depth + 1)
            in_cycle = body.rules & self._open and expression.name not in body.rules and body.size <= _MAX_COPIED
            return body if (body.regular or in_cycle) and body.depth <= _MAX_INLINE_DEPTH else expression
        items = [self._expand(each, depth + 1) for each in expression.items]
        if expression.kind == "repeat":
            return _repeat(items[0], *expression.counts)
        return _choice(items) if expression.kind == "choice" else _grouped(items)


def _grouped(items: list[_Expression]) -> _Expression:
    """A sequence in which each run of regular items is one expression, and so may become one lexeme."""
    grouped = []
    for is_regular, run in groupby(items, lambda each: each.regular):
        if is_regular:
            grouped.append(_sequence(run))
        else:
            grouped.extend(run)
    return _sequence(grouped)


def _split_tail(expression: _Expression, name: str) -> tuple[_Expression, _Expression]:
    """`a` and `b` such that the expression is `a name | b`."""
    if name not in expression.rules:
        return _NOTHING, expression
    if expression.kind == "rule":
        return _EMPTY, _NOTHING
    if expression.kind == "choice":
        loops, rests = zip(*(_split_tail(each, name) for each in expression.items), strict=True)
        return _choice(loops), _choice(rests)
    if expression.kind == "repeat" and expression.counts != (0, 1):
        return _NOTHING, expression
    *before, last = expression.items
    loop, rest = _split_tail(last, name)
    if expression.kind == "repeat":
        return loop, _repeat(rest, 0, 1)
    return _grouped([*before, loop]), _grouped([*before, rest])


def _choose_lexemes(rules: Mapping[str, _Expression]) -> Callable[[_Expression], bool]:
    """Return a test of whether an expression should be a lexeme, given that it is not already inside one.

    GBNF has no lexer. llguidance's makes its masks fast, but is greedy: it never ends a lexeme while any lexeme can
    take the next byte. That loses strings only at a conflict, where one parse would end a lexeme and another would
    continue one. So this starts with the largest regular expressions as lexemes, and splits any that would continue at
    a conflict, until no conflict is left. A lexeme of one character never continues.
    """
    if rules["root"].regular:
        return lambda expression: expression.regular
    search = _LexemeSearch(rules)
    try:
        while conflicting := search.conflicting():
            search.split |= conflicting
    except _TooMuchWork:
        return lambda expression: expression.kind == "chars"
    return search.is_lexeme


class _TooMuchWork(Exception):
    pass


@dataclass(eq=False, slots=True)
class _NfaState:
    following: list["_NfaState"] = field(default_factory=list)
    symbols: int = 0  # a bitmask of the bytes that it can read; 0 for an epsilon transition
    lexeme: _Expression | None = None  # the lexeme that this state is inside


class _LexemeSearch:
    """Finds conflicts on an NFA that accepts more than the grammar does, so it can only split too many lexemes.

    In that NFA a rule returns to all its callers, counted repeats are loops, and a character is only its first byte.
    """

    def __init__(self, rules: Mapping[str, _Expression]) -> None:
        self.split: set[_Expression] = set()
        self._rules, self._work = rules, 0
        self._ends: dict[str, tuple[_NfaState, _NfaState]] = {}  # each rule's entry and exit

    def is_lexeme(self, expression: _Expression) -> bool:
        return expression.regular and expression not in self.split

    def conflicting(self) -> set[_Expression]:
        """The lexemes that can take a byte which could also start the next lexeme."""
        self._ends = {name: (_NfaState(), _NfaState()) for name in self._rules}
        for name, (entry, end) in self._ends.items():
            entry.following.append(self._build(self._rules[name], end, None))
        found: set[_Expression] = set()
        pending = [frozenset([self._ends["root"][0]])]
        seen = set(pending)
        while pending:
            states = pending.pop()
            within = self._closure(states, leaves_lexemes=False)
            starting = [
                each for each in self._closure(within - _inside_lexemes(within), leaves_lexemes=True) if each.symbols
            ]
            continuing = [each for each in _inside_lexemes(within) if each.symbols]
            first_bytes = 0
            for state in starting:
                first_bytes |= state.symbols
            found |= {each.lexeme for each in continuing if each.lexeme and each.symbols & first_bytes}
            successors = self._successors([*starting, *continuing]) - seen
            seen |= successors
            pending += successors
        return found

    def _build(self, expression: _Expression, after: _NfaState, lexeme: _Expression | None) -> _NfaState:
        """The state from which reading the expression leads to `after`."""
        self._spend(4)
        if lexeme is None and self.is_lexeme(expression):
            return _NfaState([self._build(expression, _NfaState([after]), expression)])
        if expression.kind in ("chars", "token"):
            return _NfaState([after], _first_bytes(expression.ranges) or _TOKEN_SYMBOL, lexeme)
        if expression.kind == "rule":
            entry, end = self._ends[expression.name]
            end.following.append(after)
            return entry
        if expression.kind == "sequence":
            for item in reversed(expression.items):
                after = self._build(item, after, lexeme)
            return after
        if expression.kind == "choice":
            return _NfaState([self._build(item, after, lexeme) for item in expression.items], 0, lexeme)
        least, most = expression.counts
        end = _NfaState([after], 0, lexeme)
        start = self._build(expression.items[0], end, lexeme)
        if most != 1:
            end.following.append(start)
        return start if least else _NfaState([start, after], 0, lexeme)

    def _closure(self, states: Iterable[_NfaState], *, leaves_lexemes: bool) -> set[_NfaState]:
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

    def _successors(self, readers: list[_NfaState]) -> set[frozenset[_NfaState]]:
        """The sets of states that one symbol can lead to."""
        by_symbols: dict[int, list[_NfaState]] = {}
        for state in readers:
            by_symbols.setdefault(state.symbols, []).extend(state.following)
        classes = [2 * _TOKEN_SYMBOL - 1]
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


def _inside_lexemes(states: set[_NfaState]) -> set[_NfaState]:
    return {each for each in states if each.lexeme}


def _first_bytes(ranges: _Ranges) -> int:
    mask = 0
    for low, high in ranges:
        mask |= (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
    return mask


class _LarkWriter:
    def __init__(self, rules: dict[str, _Expression]) -> None:
        self._rules, self._is_lexeme = rules, _choose_lexemes(rules)
        self._rule_names = {name: f"rule_{index}" for index, name in enumerate(rules)}
        self._written: dict[tuple[_Expression, bool], str] = {}
        self._names: dict[tuple[str, bool], str] = {}  # by the definition's text, and whether it is a terminal

    def text(self) -> str:
        lines = [f"{self._rule_names[name]}: {self._symbol(body, False)}" for name, body in self._rules.items()]
        lines += [f"{name}: {definition}" for (definition, _), name in self._names.items()]
        return "\n".join([f"start: {self._rule_names['root']}", *lines])

    def _symbol(self, expression: _Expression, terminal: bool) -> str:
        if expression.kind == "rule":
            return self._rule_names[expression.name]
        if expression is _EMPTY:
            return '""'
        terminal = terminal or self._is_lexeme(expression)
        key = expression, terminal
        if key not in self._written:
            name = f"{'T' if terminal else 'part'}_{len(self._written)}"
            self._written[key] = name  # reserves its number before its items get theirs
            self._written[key] = self._names.setdefault((self._definition(expression, terminal), terminal), name)
        return self._written[key]

    def _definition(self, expression: _Expression, terminal: bool) -> str:
        if expression.kind == "token":
            return f"%token {expression.name.encode().hex()}"
        if expression is _NOTHING:
            return r"/[^\s\S]/"
        if expression.kind == "chars":
            return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in expression.ranges) + "]/"
        if terminal and expression.kind == "sequence" and all(map(_is_printable, expression.items)):
            return json.dumps("".join(chr(each.ranges[0][0]) for each in expression.items), ensure_ascii=False)
        symbols = [self._symbol(each, terminal) for each in expression.items]
        if expression.kind == "repeat":
            least, most = expression.counts
            return f"{symbols[0]}{{{least},{most or ''}}}"
        return (" | " if expression.kind == "choice" else " ").join(symbols)


def _is_printable(expression: _Expression) -> bool:
    """Whether the expression is one character that a Lark string can hold unescaped."""
    ranges = expression.ranges
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1] and chr(ranges[0][0]).isprintable()


def resolve_tokens(lark: str, vocabulary: Vocabulary, size: int) -> str:
    """Replace the placeholders for GBNF's `<think>`, `<[42]>` and `!<...>` by token ids below `size`."""
    keys = dict.fromkeys(key for _, key in _PLACEHOLDER.findall(lark))
    if not keys:
        return lark
    if len(keys) > 256:
        raise GbnfError(f"it names {len(keys)} tokens; name up to 256, or list ids as in <[1,5-9]>")
    sets = {key: _matching_tokens(bytes.fromhex(key).decode(), vocabulary, size) for key in keys}
    # If sets overlap, llguidance follows only the first that has the token. So each is a choice of disjoint parts.
    parts = np.zeros(size, np.int64)
    for members in sets.values():
        parts = np.unique(2 * parts + members, return_inverse=True)[1]

    def definition(line: re.Match[str]) -> str:
        own = np.unique(parts[sets[line[2]]])
        return f"{line[1]}: " + " | ".join(_id_ranges(np.flatnonzero(parts == part).tolist()) for part in own)

    return _PLACEHOLDER.sub(definition, lark)


def _matching_tokens(written: str, vocabulary: Vocabulary, size: int) -> "np.typing.NDArray[np.bool_]":
    members, name = np.zeros(size, np.bool_), written.removeprefix("!")
    if name.startswith("<["):
        for each in name[2:-2].split(","):
            low, _, high = each.partition("-")
            members[int(low) : int(high or low) + 1] = True
    else:
        ids = vocabulary.encode(name, add_special=False)
        if len(ids) != 1:
            raise GbnfError(f"{name:.80} is not one token of this model; put it in quotes to match its text")
        members[ids[0] : ids[0] + 1] = True
    if written.startswith("!"):
        members = ~members
    # An end token can only come where the grammar is complete.
    members[[token for token in vocabulary.end_tokens if 0 <= token < size]] = False
    if not members.any():
        raise GbnfError(f"{written:.80} matches no token; use ids below {size}, and leave out the end tokens")
    return members


def _id_ranges(ids: Iterable[int]) -> str:
    runs = [[token for _, token in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    return "<[" + ",".join(f"{run[0]}-{run[-1]}" for run in runs) + "]>"
