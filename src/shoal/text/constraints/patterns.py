"""A schema's `pattern` is JavaScript's kind of regex. llguidance reads Rust's, which has no look-arounds."""

import json
import re
from functools import lru_cache

import llguidance

# Look-aheads in Zod's patterns that rule out nothing which the format beside them allows.
_IMPLIED = {"email": (r"(?!\.)", r"(?!.*\.\.)"), "duration": (r"(?!.*W)", r"(?=\d|T\d)", r"(?=\d)")}
_PIECE = re.compile(r"\\[pPu]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{\d+(?:,\d*)?\}|\(\?=|.", re.DOTALL)
_IN_CLASS = re.compile(r"(\\[dDsSwW])-|-(?=\\[dDsSwW])|\\.|[\[&~]", re.DOTALL)
_RESPELLED = {"[^]": r"[\s\S]", "[]": r"[^\s\S]", "{": r"\{", "}": r"\}", r"\0": r"\x00", r"\<": "<", r"\>": ">"}


def equivalents(pattern: str, format: str = "") -> list[str] | None:
    """Patterns that llguidance takes, which a string matches all of just if it matches this one. None if none do."""
    if _compiles(pattern):
        return [pattern]
    for implied in _IMPLIED.get(format, ()):
        pattern = pattern.replace(implied, "")
    patterns = _split_look_aheads([_respelled(piece) for piece in _PIECE.findall(pattern)])
    return patterns if all(map(_compiles, patterns)) else None


@lru_cache(maxsize=256)
def _compiles(pattern: str) -> bool:
    return not llguidance.LLMatcher.validate_grammar(f"start: %json {json.dumps({'pattern': pattern})}")


def _respelled(piece: str) -> str:
    if piece in _RESPELLED or not piece.startswith("[") or len(piece) == 1:
        return _RESPELLED.get(piece, piece)

    def escaped(found: re.Match[str]) -> str:
        return found[1] + r"\-" if found[1] else found[0].rjust(2, "\\")

    return "[" + _IN_CLASS.sub(escaped, piece[1:])


def _split_look_aheads(pieces: list[str]) -> list[str]:
    """`^(?=a)(?=b)c` as `^(?:a)`, `^(?:b)` and `^c`."""
    whole, patterns, depth, start = "".join(pieces), [], 0, 1
    if pieces[:1] != ["^"]:
        return [whole]
    for index, piece in enumerate(pieces):
        depth += (piece in ("(", "(?=")) - (piece == ")")
        if depth == 0 and piece == "|":
            return [whole]
        if depth == 0 and piece == ")" and pieces[start] == "(?=":
            patterns.append(f"^(?:{''.join(pieces[start + 1 : index])})")
            start = index + 1
    return [*patterns, "^" + "".join(pieces[start:])]
