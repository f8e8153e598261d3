"""Converts a Lark grammar without recursion to a regex, which unlike a grammar can constrain a JSON string."""

import json
import re

_MAX_LENGTH = 64 << 10
_TOKEN = re.compile(
    r"""(?P<head> ^[ \t]*[?!]?\w+(?:\.\d+)?[ \t]*: )
      | (?P<skipped> [ \t\r]+ | (?://|\#)[^\n]* | ->[ \t]*\w+ | %import[ ]+common\.\w+ )
      | (?P<string> "(?:\\.|[^"\\\n])*"i? )
      | (?P<regex> /(?:\\.|[^/\\\n])+/[ims]* )
      | (?P<repeat> ~[ ]*\d+(?:\.\.\d+)? | \{\d+(?:,\d*)?\} )
      | (?P<name> \w+ )
      | (?P<other> [\s\S] )""",
    re.VERBOSE | re.MULTILINE,
)
_OPERATORS = {"(": "(?:", "[": "(?:", "]": ")?", "\n": "", **{each: each for each in ")|?*+"}}
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[_A-Za-z][_A-Za-z0-9]*",
}


def lark_to_regex(grammar: str) -> str | None:
    """Returns None if the grammar is recursive, or uses directives, templates or ranges."""
    rules: dict[str, list[re.Match[str]]] = {}
    expanded: dict[str, str] = {}

    def expand(name: str) -> str:
        if name not in expanded:
            # A rule is removed from `rules` while it is expanded, so recursion raises a KeyError.
            pieces, length = [], 0
            for token in rules.pop(name):
                pieces.append(convert(token.lastgroup, token[0]))
                if (length := length + len(pieces[-1])) > _MAX_LENGTH:
                    raise ValueError
            expanded[name] = "".join(pieces)
        return expanded[name]

    def convert(kind: str | None, text: str) -> str:
        if kind == "name":
            return f"(?:{expand(text)})"
        if kind == "string":
            literal = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", json.loads(text.removesuffix("i"), strict=False))
            return f"(?i:{literal})" if text.endswith("i") else f"(?:{literal})"
        if kind == "regex":
            pattern, _, flags = text[1:].rpartition("/")
            return f"(?{flags}:{pattern})"
        if kind == "repeat":
            return "{" + text.strip("~ {}").replace("..", ",") + "}"
        return _OPERATORS[text]

    if len(grammar) > _MAX_LENGTH:
        return None
    body: list[re.Match[str]] = []
    for token in _TOKEN.finditer(grammar):
        if token.lastgroup == "head":
            body = rules[token[0].strip(" \t?!:").partition(".")[0]] = []
        elif token[0] == "%":
            return None
        elif token.lastgroup != "skipped":
            body.append(token)
    expanded |= {name: pattern for name, pattern in _COMMON.items() if name not in rules}
    try:
        return expand("start")
    except (KeyError, ValueError, RecursionError):
        return None
