"""What a request asks for, checked where it is made."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from shoal._errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOPS = 256
MAX_STOP_LENGTH = 1024

# name: (kind, lowest, highest, whether None is allowed)
_RANGES: dict[str, tuple[type, float, float, bool]] = {
    "max_tokens": (Integral, 0, math.inf, True),
    "temperature": (Real, 0, 100, True),
    "top_k": (Integral, 0, math.inf, True),
    "top_p": (Real, 0, 1, True),
    "min_p": (Real, 0, 1, True),
    "seed": (Integral, -(2**63), 2**64 - 1, True),
    "n": (Integral, 1, MAX_CHOICES, False),
    "repetition_penalty": (Real, 0.01, 100, True),
    "repetition_window": (Integral, 0, math.inf, True),
    "presence_penalty": (Real, -2, 2, True),
    "frequency_penalty": (Real, -2, 2, True),
    "top_logprobs": (Integral, 0, MAX_LOGPROBS, False),
}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to generate.

    Where `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is None, the checkpoint's own default
    applies. Without one, the temperature is 0.8 and the others are off.
    """

    max_tokens: int | None = None  # None runs until an end token or the end of the context
    temperature: float | None = None  # 0 always picks the likeliest token
    top_k: int | None = None  # 0 is off
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None  # None draws a new one for each prompt
    n: int = 1  # choices for each prompt
    logit_bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    repetition_penalty: float | None = None  # on the prompt's tokens too
    repetition_window: int | None = None  # tokens that it looks back over; None is all
    presence_penalty: float | None = 0.0  # this and the next count only generated tokens; None is the server's default
    frequency_penalty: float | None = 0.0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None  # GBNF

    def __post_init__(self) -> None:
        for name in _RANGES:
            object.__setattr__(self, name, checked_number(name, getattr(self, name)))
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        if not isinstance(stops, Sequence) or not all(isinstance(stop, str) for stop in stops):
            raise RequestError("stop must be a string or a list of strings", "stop")
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
            raise RequestError(f"stop takes up to {MAX_STOPS} strings of up to {MAX_STOP_LENGTH:,} characters", "stop")
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(bias, Real) and (bias == -math.inf or abs(bias) <= 1e6) for bias in self.logit_bias.values()
        ):
            raise RequestError("logit_bias must map token ids to numbers from -1e6 to 1e6, or to -inf", "logit_bias")
        constraints = [name for name in ("json_schema", "regex", "grammar") if getattr(self, name) is not None]
        if len(constraints) > 1:
            raise RequestError(f"{' and '.join(constraints)} can't be used together; keep one", constraints[1])
        for name in constraints:
            kind = Mapping if name == "json_schema" else str
            if not isinstance(getattr(self, name), kind):
                raise RequestError(f"{name} must be {'a string' if kind is str else 'a dictionary'}", name)
        object.__setattr__(self, "stop", tuple(stop for stop in stops if stop))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias))


def checked_number(name: str, value: Any) -> int | float | None:
    """One of `Sampling`'s numbers as a plain int or float."""
    kind, lowest, highest, optional = _RANGES[name]
    if value is None and optional:
        return None
    number: Any = value
    if isinstance(value, bool) or not isinstance(value, kind) or not lowest <= number <= highest:
        limits = f"from {lowest:,} to {highest:,}" if highest < math.inf else f"of {lowest} or more"
        raise RequestError(
            f"{name} is {value!r:.40}; use {'an integer' if kind is Integral else 'a number'} {limits}", name
        )
    return int(number) if kind is Integral else float(number)
