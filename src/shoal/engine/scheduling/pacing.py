"""Learns what steps cost, to size them by time and to tell when drafts pay. It never changes an output."""

from shoal.engine.scheduling.scheduler import Budget
from shoal.models.mixers import state_size
from shoal.models.spec import Model, ModelSpec

_STREAMING_SECONDS = 0.2  # the target for a step while others wait on it for their next token
_PREFILL_SECONDS = 0.4  # the target while only a new request or a cancellation could be waiting
_EFFICIENT_TOKENS = 64  # from which unpacking the weights is a small part of a step
_LONGEST_SECONDS = 1.2  # that a step of prompts alone may take to reach that many
_MIN_CHUNK = 8
_MIN_MEASURED_TOKENS = 16  # smaller steps are bound by memory, and say little of what a token costs
_ATTENTION_PENALTY = 3  # the cost of a float multiply-add over an integer one's
_DRAFT_MARGIN = 1.5  # a draft's row also pays for the head and the sampler


def max_prompt_tokens(spec: ModelSpec) -> int:
    """In one step."""
    return 256 if spec.causal else max(spec.context, 512)


class Pacer:
    def __init__(self, model: Model, threads: int, min_tokens: int = _MIN_MEASURED_TOKENS) -> None:
        """A step may always have `min_tokens` of prompts, however long they take."""
        spec, self._min_tokens = model.spec, min_tokens
        self._unchunked, self._tokens = not spec.causal, max_prompt_tokens(spec)
        attending = [layer.heads for layer in model.layers if layer.heads and not layer.heads.window]
        per_position = sum(heads.count * (heads.size + heads.value_size) for heads in attending)  # multiply-adds
        self._attention_crossover = model.active_parameters / max(per_position * _ATTENTION_PENALTY, 1)
        # A recurrent model computes an accepted draft twice.
        self._draft_cost = _DRAFT_MARGIN + any(state_size(layer.mixer) for layer in model.layers)
        self._token_seconds = model.active_parameters / (threads * 80e9)  # a guess, until a step is measured
        self._decode_seconds: dict[int, float] = {}  # of decode-only steps, by batch size

    def budget(self, decodes: int) -> Budget:
        cost = (_STREAMING_SECONDS if decodes else _PREFILL_SECONDS) / self._token_seconds
        if not decodes:
            cost = max(cost, min(_EFFICIENT_TOKENS, _LONGEST_SECONDS / self._token_seconds))
        cost = max(cost - decodes, cost / 2, self._min_tokens)
        return Budget(min(cost, 1e6), self._tokens, self._attention_crossover, _MIN_CHUNK, self._unchunked)

    def draft_threshold(self, decodes: int) -> float:
        """The chance of acceptance from which a draft saves time. At 1 or more, no draft does."""
        if decodes not in self._decode_seconds:
            return 1.0
        return self._draft_cost * self._token_seconds * decodes / self._decode_seconds[decodes]

    def decode_seconds(self, decodes: int) -> float:
        return self._decode_seconds.get(decodes, self._token_seconds * decodes)

    def observe(self, seconds: float, cost: float, *, spans: int, tokens: int) -> None:
        if tokens == spans:
            self._decode_seconds[spans] = _moving_average(self._decode_seconds.get(spans, seconds), seconds)
        elif tokens >= _MIN_MEASURED_TOKENS:
            self._token_seconds = _moving_average(self._token_seconds, seconds / cost)


def _moving_average(old: float, new: float) -> float:
    # One stalled step shouldn't undo what many have shown.
    return 0.7 * old + 0.3 * min(new, 4 * old)
