"""Learns what steps cost, to size them by time and to tell when drafts pay. It never changes an output."""

from shoal.engine.scheduling.scheduler import Budget
from shoal.models.spec import Model, ModelSpec

_STREAMING_SECONDS = 0.2  # a step, while others wait on it for their next token
_QUIET_SECONDS = 0.4  # a step, while only a newcomer or a cancellation could be waiting
_LEAST_CHUNK = 8
_LEAST_MEASURED = 16  # smaller steps are bound by memory, and say little of what a token costs
_ATTENTION_PENALTY = 3  # a float multiply-add against an integer one
_DRAFT_MARGIN = 1.5  # a draft's row also pays for the head and the sampler


def prompt_tokens(spec: ModelSpec) -> int:
    """The most in a step."""
    return 256 if spec.causal else max(spec.context, 512)


class Pacer:
    def __init__(self, model: Model, threads: int, least_tokens: int = _LEAST_MEASURED) -> None:
        """A step may always have `least_tokens` of prompts, however long they take."""
        spec, self._least = model.spec, least_tokens
        self._whole, self._tokens = not spec.causal, prompt_tokens(spec)
        weights = model.active_parameters / spec.layers
        self._crossover = weights / (2 * spec.heads * spec.head_size * _ATTENTION_PENALTY)
        self._token_seconds = model.active_parameters / (threads * 80e9)  # a guess, until a step is measured
        self._decode_seconds: dict[int, float] = {}  # of steps with only so many decodes

    def budget(self, decodes: int) -> Budget:
        cost = (_STREAMING_SECONDS if decodes else _QUIET_SECONDS) / self._token_seconds
        cost = max(cost - decodes, cost / 2, self._least)
        return Budget(min(cost, 1e6), self._tokens, self._crossover, _LEAST_CHUNK, self._whole)

    def draft_threshold(self, decodes: int) -> float:
        """How likely a draft must be to earn its row. At 1 or more the batch has no spare room."""
        if decodes not in self._decode_seconds:
            return 1.0
        return _DRAFT_MARGIN * self._token_seconds * decodes / self._decode_seconds[decodes]

    def observe(self, seconds: float, cost: float, *, spans: int, tokens: int) -> None:
        if tokens == spans:
            self._decode_seconds[spans] = _blend(self._decode_seconds.get(spans, seconds), seconds)
        elif tokens >= _LEAST_MEASURED:
            self._token_seconds = _blend(self._token_seconds, seconds / cost)


def _blend(old: float, new: float) -> float:
    # One stalled step shouldn't undo what many have shown.
    return 0.7 * old + 0.3 * min(new, 4 * old)
