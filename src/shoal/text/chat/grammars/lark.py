"""Collects the rules of a grammar in llguidance's Lark syntax, where a marker may be special tokens or plain text."""

import json
import re
from collections.abc import Iterable, Mapping

from shoal.text.chat.formats.markers import ID

ANY_TEXT = r"/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(alternatives: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(alternative or '""' for alternative in alternatives)) + ")"


class LarkBuilder:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are those in the markers. llguidance matches them by id, and never as text."""
        self._special_tokens = special_tokens
        names = sorted(special_tokens, key=len, reverse=True)
        self._cuts = re.compile("(" + "|".join([*map(re.escape, names), ID]) + ")")
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._count = 0

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """A name for a rule that refers to itself, to be given its body by `define`."""
        self._count += 1
        return f"rule_{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body or literal('')}")

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def marker(self, text: str, fills: Mapping[str, str] | None = None) -> str:
        """`fills` replace placeholders. They come from the request, so they are never special tokens."""
        return " ".join(self._piece(piece, fills or {}) for piece in self._cuts.split(text) if piece)

    def opening(self, marker: str) -> str:
        """A marker at the start of a reply, where it may share its first letters with others.

        llguidance's lexer never backs out of a longer terminal, so each character is one.
        """
        pieces = self._cuts.split(marker.lstrip())  # text and cuts by turns
        parts = [part for at, piece in enumerate(pieces) for part in ([piece] if at % 2 else piece)]
        return " ".join([r'(" " | "\n"){0,2}', *(self._piece(part, {}) for part in parts)])

    def without(self, markers: Iterable[str], body: str = ANY_TEXT) -> str:
        """A terminal for the texts of `body` that spell none of the markers."""
        spelled = either(literal(marker.strip()) for marker in markers)
        return self.terminal(body if spelled == "()" else f"({body}) & ~({ANY_TEXT} {spelled} {ANY_TEXT})")

    def until(self, marker: str, body: str, fills: Mapping[str, str] | None = None) -> str:
        """Text that fits the terminal `body`, and then the marker."""
        text, *rest = self._cuts.split(marker, maxsplit=1)
        whole = self.terminal(f"{body} {self._piece(text, fills or {})}" if text else body)
        # A special token ends the text by itself. A marker that is all text has to be watched for.
        return f"{whole} {self.marker(''.join(rest), fills)}" if rest else self._named("rule", whole, "[lazy]")

    def _piece(self, piece: str, fills: Mapping[str, str]) -> str:
        if piece in self._special_tokens:
            return f"<[{self._special_tokens[piece]}]>"
        return "/[A-Za-z0-9_-]{1,40}/" if piece == ID else literal(piece.translate(str.maketrans(dict(fills))))

    def _named(self, kind: str, body: str, options: str = "") -> str:
        if (key := (kind + options, body)) not in self._names:
            self._count += 1
            self._names[key] = f"{kind}_{self._count}"
            self.define(self._names[key] + options, body)
        return self._names[key]
