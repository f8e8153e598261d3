"""What a request gives back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal

from shoal.backends.contract import Logprob


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # of the prompt, found in the cache
    completion_tokens: int  # so far, with any end token
    prompt_seconds: float  # from the first step to the first token
    completion_seconds: float


@dataclass(frozen=True, slots=True)
class Chunk:
    """What one step added to one choice. The last has a `finish_reason`."""

    index: int  # prompt number x n + choice number
    text: str
    tokens: Sequence[int]
    usage: Usage
    finish_reason: Literal["stop", "length"] | None = None
    stop_match: str | None = None  # the stop string that ended it
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()  # in the first chunk: of each prompt token but the first
    _embedding: bytes | None = field(default=None, repr=False)  # from an encoder, as little-endian float32
    _label_logprobs: Sequence[float] = field(default=(), repr=False)  # of each label, with its end


@dataclass(frozen=True, slots=True)
class PrefillProgress(Chunk):
    """A chunk with no tokens, for a request that asks how far its prompt has come."""

    processed: int = 0  # prompt tokens, with the cached ones


@dataclass(frozen=True, slots=True)
class Result(Chunk):
    """A whole choice."""

    def __str__(self) -> str:
        return self.text


def join(chunks: Iterable[Chunk]) -> list[Result]:
    """Each choice's chunks as one result, in order of index."""
    choices: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        choices.setdefault(chunk.index, []).append(chunk)
    results = []
    for _, parts in sorted(choices.items()):
        values = {each.name: getattr(parts[-1], each.name) for each in fields(Chunk)}
        for name in ("tokens", "logprobs", "prompt_logprobs"):
            values[name] = [item for part in parts for item in getattr(part, name)]
        values["text"] = "".join(part.text for part in parts)
        results.append(Result(**values))
    return results
