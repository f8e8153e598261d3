"""Reads GBNF's syntax."""

import re
from functools import lru_cache
from typing import NoReturn

from shoal.text.constraints.gbnf.nodes import EMPTY, Node, chars, choice, repeat, sequence

MAX_REPEATS = 2000  # llama.cpp refuses a larger minimum, and reads a larger maximum as none
_MAX_DEPTH = 32  # a deeper group becomes a rule, which keeps the later passes within Python's stack

_SPACE = re.compile(r"(?:[ \t]|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]|#[^\r\n]*)*+")
_NAME = re.compile(r"[\w-]+")
_COUNT = re.compile(r"[0-9]{1,20}")
_TOKEN = re.compile(r"!?<(?:\[[0-9]{1,10}(?:-[0-9]{1,10})?(?:,[0-9]{1,10}(?:-[0-9]{1,10})?)*\]|(?!\[)[^>]*)>")
_CHARACTER = re.compile(r'[^\\]|\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|[trn\\"\[\]-])')
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class GbnfError(ValueError):
    pass


def parse(text: str) -> dict[str, Node]:
    """A grammar's rules by name. Of two with one name, the later stands."""
    rules = _Parser(text).rules()
    if "root" not in rules:
        raise GbnfError("it has no rule named root; add one")
    for name, body in rules.items():
        if missing := body.rules - rules.keys():
            raise GbnfError(f"the rule {name:.80} uses {min(missing):.80}, which is not defined")
    return rules


@lru_cache(maxsize=1024)
def _single(code: int) -> Node:
    return chars([(code, code)])


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0
        self._rules: dict[str, Node] = {}

    def rules(self) -> dict[str, Node]:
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

    def _alternatives(self, *, nested: bool) -> Node:
        """Outside brackets, a line's end closes the rule unless it follows `::=` or `|`."""
        options: list[Node] = []
        while not options or self._take("|"):
            self._skip(lines=True)
            items = []
            while item := self._atom():
                self._skip(lines=nested)
                while counts := self._counts(nested=nested):
                    item = repeat(item, *counts)
                    self._skip(lines=nested)
                items.append(item)
            options.append(sequence(items))
        return choice(options)

    def _atom(self) -> Node | None:
        if self._take('"'):
            codes = []
            while not self._take('"'):
                codes.append(self._character('a closing "'))
            return sequence(map(_single, codes))
        if self._take("["):
            return self._class()
        if self._take("("):
            group = self._alternatives(nested=True)
            self._expect(")")
            if group.depth <= _MAX_DEPTH:
                return group
            self._rules[name := f"the group that ends at {self._at}"] = group
            return Node("rule", name=name)
        if self._take("."):
            return chars([], negated=True)
        if self._next in ("<", "!"):
            return Node("token", name=self._read(_TOKEN, "a token such as <think> or <[42]>"))
        return Node("rule", name=self._read(_NAME, "")) if _NAME.match(self._next) else None

    def _class(self) -> Node:
        negated, ranges = self._take("^"), []
        while not self._take("]"):
            low = high = self._character("a closing ]")
            if not self._text.startswith("-]", self._at) and self._take("-"):
                high = self._character("a closing ]")
            ranges.append((low, high))
        return chars(ranges, negated=negated) if ranges else EMPTY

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
        if least is None or least > MAX_REPEATS or (most is not None and most < least):
            self._fail(f"counts such as {{2}}, {{2,}} or {{2,5}}, with a minimum of at most {MAX_REPEATS}")
        self._expect("}")
        return least, None if most is None or most > MAX_REPEATS else most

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
        self._at += found * len(text)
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
