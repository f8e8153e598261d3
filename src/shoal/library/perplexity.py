"""A model's perplexity on a text, and how far its predictions lie from another model's. The method is llama.cpp's."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from shoal._errors import RequestError
from shoal.checkpoints.blocks import Floats
from shoal.engine.request import ContinuationRequest, check_purpose
from shoal.engine.results import ScoredTokens
from shoal.library.engine import Engine
from shoal.library.waiting import progress_bar

_BATCH_WINDOWS = 8
_COMPARED_ROWS = 256  # of distributions at a time, since each can take a megabyte


@dataclass
class Measurement:
    """A value for each scored token. The last three lists are filled only by a comparison."""

    windows: int
    losses: list[float] = field(default_factory=list)  # negative log probabilities
    base_losses: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)  # KL, of the model from the base, in nats
    agreements: list[bool] = field(default_factory=list)  # both have the same likeliest token


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and its standard error."""
    return float(np.mean(values)), float(np.std(values)) / math.sqrt(max(len(values) - 1, 1))


def measure(engine: Engine, text: str, window: int, most: int | None, base: Engine | None = None) -> Measurement:
    """Cut the text into windows, and score the second half of each, so that every token has some context."""
    windows, first = _windows(engine, text, window, most), window // 2 + 1
    if base and (_windows(base, text, window, most) != windows or _vocabulary(base) != _vocabulary(engine)):
        raise RequestError("the two models have different tokenizers; compare two files of one model", "against")
    result = Measurement(len(windows))
    with progress_bar(len(windows), None) as advance:
        for start in range(0, len(windows), step := 1 if base else _BATCH_WINDOWS):
            some = windows[start : start + step]
            if base:
                for cut in range(first, window, _COMPARED_ROWS):
                    _compare(result, engine, base, some[0][: cut + _COMPARED_ROWS], cut)
            else:
                result.losses += (-each for own in _scored(engine, some, first) for each in own.logprobs)
            if advance:
                advance(len(some))
    return result


def _vocabulary(engine: Engine) -> int:
    return engine._runner.model.card.spec.vocabulary


def _windows(engine: Engine, text: str, size: int, most: int | None) -> list[list[int]]:
    """Any BOS takes the place of each one's first token. A text that is shorter than a window is refused."""
    check_purpose(model := engine._runner.model, "generate")
    if size > model.ctx_size:
        raise RequestError(f"the window is longer than the model's {model.ctx_size:,} tokens; lower --window")
    bos = model.vocabulary.surrounding_tokens[0]
    tokens = bos + model.vocabulary.encode(text, add_special=False, parse_special=False)
    if len(tokens) < size:
        raise RequestError(f"the text has {len(tokens):,} tokens, too few for a window; give more, or lower --window")
    return [bos + tokens[start + len(bos) : start + size] for start in range(0, len(tokens) - size + 1, size)][:most]


def _scored(engine: Engine, windows: list[list[int]], first: int, *, with_all: bool = False) -> Iterator[ScoredTokens]:
    contexts, rests = [each[:first] for each in windows], [[each[first:]] for each in windows]
    results = engine._runs(0, None)(ContinuationRequest(contexts, rests, with_distributions=with_all), None)
    return (result._continuations[0] for result in results)


def _compare(result: Measurement, engine: Engine, base: Engine, tokens: list[int], first: int) -> None:
    own, theirs = (next(_scored(each, [tokens], first, with_all=True)) for each in (engine, base))
    result.losses += (-each for each in own.logprobs)
    result.base_losses += (-each for each in theirs.logprobs)
    for mine, true in zip(own.distributions, theirs.distributions, strict=True):
        result.divergences.append(_divergence(true, mine))
        result.agreements.append(bool(mine.argmax() == true.argmax()))


def _divergence(true: Floats, other: Floats) -> float:
    return max(0.0, float((np.exp(true) * (true - other)).sum(dtype=np.float64)))
