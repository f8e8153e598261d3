"""Writes a GBNF grammar in llguidance's Lark syntax."""

import json
from functools import lru_cache

from shoal.text.constraints.gbnf import lexemes, tokens
from shoal.text.constraints.gbnf.inlining import inline
from shoal.text.constraints.gbnf.nodes import EMPTY, NOTHING, Node
from shoal.text.constraints.gbnf.parser import GbnfError, parse


@lru_cache(maxsize=16)  # a batch job sends one grammar with every row
def to_lark(gbnf: str) -> str:
    """The grammar's own names are not used, so none can clash with Lark's. Tokens are left for `tokens.resolve`."""
    try:
        rules = inline(parse(gbnf))
        if rules["root"] is NOTHING:
            raise GbnfError("no text matches root; give each recursive rule a way to end")
        return _Writer(rules).text()
    except RecursionError:
        raise GbnfError("its brackets are nested too deeply; move some into rules") from None


class _Writer:
    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules, self._is_lexeme = rules, lexemes.choose(rules)
        self._rule_names = {name: f"rule_{index}" for index, name in enumerate(rules)}
        self._written: dict[tuple[Node, bool], str] = {}
        self._names: dict[tuple[str, bool], str] = {}  # by definition, and whether it is a terminal's

    def text(self) -> str:
        lines = [f"{self._rule_names[name]}: {self._symbol(body, False)}" for name, body in self._rules.items()]
        lines += [f"{name}: {definition}" for (definition, _), name in self._names.items()]
        return "\n".join([f"start: {self._rule_names['root']}", *lines])

    def _symbol(self, node: Node, terminal: bool) -> str:
        if node.kind == "rule":
            return self._rule_names[node.name]
        if node is EMPTY:
            return '""'
        key = node, terminal or self._is_lexeme(node)
        if key not in self._written:
            name = f"{'T' if key[1] else 'part'}_{len(self._written)}"
            self._written[key] = name  # takes its number before its items take theirs
            self._written[key] = self._names.setdefault((self._definition(*key), key[1]), name)
        return self._written[key]

    def _definition(self, node: Node, terminal: bool) -> str:
        if node.kind == "token":
            return tokens.placeholder(node.name)
        if node is NOTHING:
            return r"/[^\s\S]/"
        if node.kind == "chars":
            return "/[" + "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges) + "]/"
        if terminal and node.kind == "sequence" and all(map(_is_printable, node.items)):
            return json.dumps("".join(chr(each.ranges[0][0]) for each in node.items), ensure_ascii=False)
        symbols = [self._symbol(each, terminal) for each in node.items]
        if node.kind == "repeat":
            least, most = node.counts
            return f"{symbols[0]}{{{least},{most or ''}}}"
        return (" | " if node.kind == "choice" else " ").join(symbols)


def _is_printable(node: Node) -> bool:
    """Whether the node is one character, which a Lark string can hold as it is."""
    return len(node.ranges) == 1 and node.ranges[0][0] == node.ranges[0][1] and chr(node.ranges[0][0]).isprintable()
