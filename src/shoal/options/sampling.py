"""How to generate: the settings of one request, with their ranges and flags."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from types import NoneType
from typing import Annotated, Any, get_args

from shoal._errors import RequestError
from shoal.options.flag import Flag

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024
SAMPLING_DEFAULTS: dict[str, Any] = {
    "temperature": 0.8,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
CONSTRAINT_FIELDS = ("json_schema", "regex", "grammar", "structured_outputs")


@dataclass(frozen=True)
class Range:
    """The values that one of `Sampling`'s numbers may have."""

    kind: type
    lowest: float
    highest: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to generate.

    Where `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is None, the checkpoint's own default
    applies. Without one, the temperature is 0.8 and the others are off.
    """

    max_tokens: Annotated[
        int | None, Range(Integral, 0), Flag("The longest answer.  [default: the rest of the context]")
    ] = None
    temperature: Annotated[
        float | None, Range(Real, 0, 100), Flag("0 picks the likeliest token.  [default: the model's, or 0.8]")
    ] = None
    top_k: Annotated[int | None, Range(Integral, 0), Flag("Keep this many of the likeliest tokens; 0 is all.")] = None
    top_p: Annotated[float | None, Range(Real, 0, 1), Flag("Keep the likeliest tokens up to this probability.")] = None
    min_p: Annotated[
        float | None, Range(Real, 0, 1), Flag("Drop tokens under this share of the best one's probability.")
    ] = None
    seed: Annotated[
        int | None, Range(Integral, -(2**63), 2**64 - 1), Flag("Makes sampling reproducible.  [default: random]")
    ] = None
    n: Annotated[int, Range(Integral, 1, MAX_CHOICES)] = 1  # choices for each prompt
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    repetition_penalty: Annotated[
        float | None, Range(Real, 0.01, 100), Flag("Above 1 discourages tokens already seen, in the prompt too.")
    ] = None
    repetition_window: Annotated[int | None, Range(Integral, 0)] = None  # tokens that it looks back over; None is all
    # For these two, None is the server's default.
    presence_penalty: Annotated[
        float | None, Range(Real, -2, 2), Flag("Subtracted from the logits of tokens that were generated.")
    ] = 0.0
    frequency_penalty: Annotated[float | None, Range(Real, -2, 2), Flag("The same, once for each occurrence.")] = 0.0
    typical_p: Annotated[
        float, Range(Real, 0, 1), Flag("Keep the tokens of the most typical surprise, up to this probability.")
    ] = 1.0
    top_n_sigma: Annotated[
        float, Range(Real, -1, 100), Flag("Drop logits this many standard deviations under the best; 0 is off.")
    ] = 0.0
    xtc_probability: Annotated[
        float, Range(Real, 0, 1), Flag("How often the tokens above the next flag are dropped, but for the last.")
    ] = 0.0
    xtc_threshold: Annotated[float, Range(Real, 0, 1), Flag("The probability from which XTC drops a token.")] = 0.1
    dry_multiplier: Annotated[
        float, Range(Real, 0, 100), Flag("Penalise a token that would extend a repeated phrase; 0.8 is usual.")
    ] = 0.0
    dry_base: Annotated[float, Range(Real, 0, 100)] = 1.75  # the penalty's growth with each token; under 1 is off
    dry_allowed_length: Annotated[int, Range(Integral, 0, 1 << 24)] = 2  # the shortest repetition that is penalised
    dry_penalty_last_n: Annotated[int, Range(Integral, -1)] = 64  # tokens that it looks back over; -1 is all
    dry_sequence_breakers: Sequence[str] = ("\n", ":", '"', "*")  # no repetition reaches back past one
    bad_words: str | Sequence[str] = ()  # never written, with or without a space before
    allowed_token_ids: Sequence[int] | None = None
    min_tokens: Annotated[int, Range(Integral, 0), Flag("No end token or stop string ends the answer sooner.")] = 0
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stop: Annotated[str | Sequence[str], Flag("End an answer before this text.")] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: Annotated[bool, Flag("Go on past the model's end token.")] = False
    logprobs: bool | int | None = False  # as in vLLM, a number turns it on and sets `top_logprobs`
    top_logprobs: Annotated[int, Range(Integral, 0, MAX_LOGPROBS)] = 0
    prompt_logprobs: bool | int | None = False  # likewise
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None  # GBNF
    structured_outputs: Mapping[str, Any] | None = None  # vLLM's: one of json, regex, choice, grammar and json_object

    def __post_init__(self) -> None:
        self._take_vllm_forms()
        for name in _RANGES:
            object.__setattr__(self, name, checked_number(name, getattr(self, name)))
        for name in ("stop", "bad_words", "dry_sequence_breakers"):
            object.__setattr__(self, name, _checked_texts(name, getattr(self, name)))
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            if not isinstance(value := getattr(self, name), bool):
                raise RequestError(f"{name} is {value!r:.40}; use True or False", name)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError("min_tokens is above max_tokens; lower the first or raise the second", "min_tokens")
        if (allowed := self.allowed_token_ids) is not None:
            if not isinstance(allowed, Collection) or not len(allowed):
                raise RequestError("allowed_token_ids must list at least one token id", "allowed_token_ids")
            object.__setattr__(self, "allowed_token_ids", tuple(allowed))
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(bias, Real) and (bias == -math.inf or abs(bias) <= 1e6) for bias in self.logit_bias.values()
        ):
            raise RequestError("logit_bias must map token ids to numbers from -1e6 to 1e6, or to -inf", "logit_bias")
        constraints = [name for name in CONSTRAINT_FIELDS if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise RequestError(f"{' and '.join(constraints)} can't be used together; keep one", constraints[1])
        for name in constraints:
            kind = str if name in ("regex", "grammar") else Mapping
            if not isinstance(getattr(self, name), kind):
                raise RequestError(f"{name} must be {'a string' if kind is str else 'a dictionary'}", name)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))

    def _take_vllm_forms(self) -> None:
        if isinstance(self.top_k, Integral) and self.top_k == -1:
            object.__setattr__(self, "top_k", 0)
        for name in ("logprobs", "prompt_logprobs"):
            count: Any = getattr(self, name)
            if not isinstance(count, bool | None):
                if not (isinstance(count, Integral) and 0 <= int(count) <= MAX_LOGPROBS):
                    raise RequestError(f"{name} is {count!r:.40}; use True, or a count from 0 to {MAX_LOGPROBS}", name)
                if count and self.top_logprobs not in (0, count):
                    raise RequestError(f"{name} and another field ask for different counts of tokens; give one", name)
                object.__setattr__(self, "top_logprobs", count or self.top_logprobs)
            object.__setattr__(self, name, count is not None and count is not False)


def _checked_texts(name: str, value: Any) -> tuple[str, ...]:
    texts = (value,) if isinstance(value, str) else value or ()
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise RequestError(f"{name} must be a string or a list of strings", name)
    if len(texts) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in texts):
        raise RequestError(f"{name} takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH:,} characters", name)
    return tuple(text for text in texts if text)


# name: (its range, whether it may be None)
_RANGES = {
    name: (each, NoneType in get_args(get_args(hint)[0]))
    for name, hint in Sampling.__annotations__.items()
    for each in get_args(hint)
    if isinstance(each, Range)
}


def checked_number(name: str, value: Any) -> int | float | None:
    """Check one of `Sampling`'s numbers, and return it as a plain int or float."""
    allowed, is_optional = _RANGES[name]
    if value is None and is_optional:
        return None
    number: Any = value
    lowest, highest, is_integer = allowed.lowest, allowed.highest, allowed.kind is Integral
    if isinstance(value, bool) or not isinstance(value, allowed.kind) or not lowest <= number <= highest:
        limits = f"from {lowest:,} to {highest:,}" if highest < math.inf else f"of {lowest} or more"
        raise RequestError(f"{name} is {value!r:.40}; use {'an integer' if is_integer else 'a number'} {limits}", name)
    return int(number) if is_integer else float(number)


def changed_sampling(sampling: Sampling) -> dict[str, Any]:
    """The fields that differ from their defaults, for `JobOptions.sampling`."""
    defaults = vars(Sampling())
    return {name: value for name, value in vars(sampling).items() if value != defaults[name]}
