"""Scores continuations of contexts, and tokenises the two so that they spell their joined text."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, takewhile
from numbers import Integral
from operator import eq
from typing import Any

from shoal._errors import RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import ContinuationRequest, GenerateRequest, Request
from shoal.engine.results import Result
from shoal.library import arguments
from shoal.library.waiting import Advance, progress_bar
from shoal.text.picture import Picture
from shoal.text.tokenizers.vocabulary import Vocabulary

_SLICE_CONTEXTS = 1024


@dataclass(frozen=True, slots=True)
class Score:
    """How likely the model finds a continuation."""

    logprob: float  # the sum of `token_logprobs`
    is_greedy: bool  # each token was the likeliest in its place
    tokens: Sequence[int]
    token_logprobs: Sequence[float]


@dataclass(frozen=True, slots=True)
class TokenPair:
    context: tuple[int, ...]
    continuation: Sequence[int]
    pictures: tuple[Picture, ...] = ()


def start_token(vocabulary: Vocabulary) -> int:
    """What stands for an empty context: BOS, or else the token that ends a document."""
    names = (vocabulary.config.special_tokens.get(name) for name in ("bos_token", "eos_token"))
    tokens = (token for name in names if name and (token := vocabulary.token_id(name)) is not None)
    if (token := next(tokens, None)) is None:
        raise RequestError("this model has no start token, so it can't score a first token; give a context", "context")
    return token


def token_pairs(
    model: LoadedModel, context: Any, continuations: Iterable[Any], encode: Callable[[Any], GenerateRequest]
) -> Iterator[TokenPair]:
    """`encode` tokenises a prompt of any kind.

    Texts are tokenised together. The context's last whitespace, and any token across the seam, count as continuation.
    """
    vocabulary, is_text = model.vocabulary, isinstance(context, str)
    request = lru_cache(lambda strips: encode(context.rstrip() if strips else context))
    for each in continuations:
        if is_text and isinstance(each, str):
            if not each:
                raise RequestError("a continuation is empty; give it some text", "continuations")
            whole = list(encode(context + each).prompts[0])
            shared = sum(takewhile(bool, map(eq, request(True).prompts[0], whole[:-1])))
            yield TokenPair(tuple(whole[:shared]) or (start_token(vocabulary),), whole[shared:])
            continue
        if isinstance(each, str):
            tokens = vocabulary.encode_within(each, model.ctx_size, add_special=False, parse_special=False)
        else:
            items = arguments.as_list(each, "a continuation must be text or a list of token ids", "continuations")
            tokens = [int(token) if isinstance(token, Integral) else token for token in items]
        own = request(False)
        yield TokenPair(tuple(own.prompts[0]) or (start_token(vocabulary),), tokens, tuple(own.pictures[0]))


def score_pairs(
    pairs: Sequence[TokenPair], run: Callable[[Request, Advance | None], list[Result]], progress: bool | None
) -> list[Score]:
    """Each context is computed once. They run in sorted order, so that those that start alike share that part."""
    groups: dict[tuple[tuple[int, ...], tuple[bytes, ...]], list[int]] = {}
    for index, pair in enumerate(pairs):
        groups.setdefault((pair.context, tuple(each.digest for each in pair.pictures)), []).append(index)
    pending, scores = (groups[key] for key in sorted(groups)), dict[int, Score]()
    with progress_bar(len(groups), progress) as advance:
        while some := list(islice(pending, _SLICE_CONTEXTS)):
            request = ContinuationRequest(
                [pairs[group[0]].context for group in some],
                [[pairs[index].continuation for index in group] for group in some],
                pictures=[pairs[group[0]].pictures for group in some],
            )
            for group, result in zip(some, run(request, advance), strict=True):
                for index, own in zip(group, result._continuations, strict=True):
                    scores[index] = Score(
                        math.fsum(own.logprobs), own.is_greedy, pairs[index].continuation, own.logprobs
                    )
    return [scores[index] for index in range(len(pairs))]
