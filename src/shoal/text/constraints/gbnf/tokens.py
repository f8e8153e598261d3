"""GBNF's `<think>`, `<[42]>` and `!<...>`. They need a model's vocabulary, which a request meets only later."""

import re
from collections.abc import Iterable
from itertools import groupby

import numpy as np

from shoal.text.constraints.gbnf.parser import GbnfError
from shoal.text.tokenizers.vocabulary import Vocabulary

# A whole line, so that no string or regex of a request can spell one: those have their line ends escaped.
_PLACEHOLDER = re.compile(r"^(\w+): %token ([0-9a-f]+)$", re.MULTILINE)


def placeholder(written: str) -> str:
    return f"%token {written.encode().hex()}"


def resolve(lark: str, vocabulary: Vocabulary, size: int) -> str:
    """The grammar with token ids in place of its placeholders."""
    keys = dict.fromkeys(key for _, key in _PLACEHOLDER.findall(lark))
    if not keys:
        return lark
    if len(keys) > 256:
        raise GbnfError(f"it names {len(keys)} tokens; name up to 256, or list ids as in <[1,5-9]>")
    sets = {key: _members(bytes.fromhex(key).decode(), vocabulary, size) for key in keys}
    # llguidance follows only the first set that holds a token, so write each set as a choice of disjoint parts.
    parts = np.zeros(size, np.int64)
    for members in sets.values():
        parts = np.unique(2 * parts + members, return_inverse=True)[1]

    def definition(line: re.Match[str]) -> str:
        own = np.unique(parts[sets[line[2]]])
        return f"{line[1]}: " + " | ".join(_ranges(np.flatnonzero(parts == part).tolist()) for part in own)

    return _PLACEHOLDER.sub(definition, lark)


def _members(written: str, vocabulary: Vocabulary, size: int) -> "np.typing.NDArray[np.bool_]":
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
    members ^= name != written
    # An end token can only come where the grammar is complete.
    members[[token for token in vocabulary.end_tokens if 0 <= token < size]] = False
    if not members.any():
        raise GbnfError(f"{written:.80} matches no token; use ids below {size}, and leave out the end tokens")
    return members


def _ranges(ids: Iterable[int]) -> str:
    runs = [[token for _, token in run] for _, run in groupby(enumerate(ids), lambda pair: pair[1] - pair[0])]
    return "<[" + ",".join(f"{run[0]}-{run[-1]}" for run in runs) + "]>"
