"""A step as data: its spans, and their results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoints.blocks import Floats
from shoal.models.readouts import Classify, Pool


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How a token is chosen from logits. The defaults pick the likeliest."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    bias: Mapping[int, float] = field(default_factory=dict)  # -inf bans a token
    repetition_penalty: float = 1.0
    repetition_window: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None  # alternatives to report; None reports no logprobs at all

    @property
    def needs_history(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(frozen=True, slots=True)
class Readout:
    """What to do with a span's last rows: score `targets`, then sample `samples` rows. It needs no other state.

    With several samples, the span ends in `samples - 1` drafts, and sampling stops after the first that differs.
    """

    params: SamplingParams
    seed: int = 0
    choice: int = 0
    samples: int = 1
    targets: Sequence[int] = ()
    history: Sequence[int] = ()  # for penalties: every token before the first sample
    prompt_length: int = 0  # how much of `history` is prompt
    masks: Sequence[bytes] = ()  # for each sample, a little-endian bit for each allowed token
    pooling: Pool | Classify | None = None  # the rows, as many as `samples`, become one embedding or score instead
    position_offset: int = 0  # added to a position for its random number, where a draft model skips the first tokens
    second_text: int = 0  # in a cross-encoder's pair, the position from which tokens have type 1; 0 if none do
    hidden_rows: int = 0  # the result also has the last layer's rows for so many of the span's last tokens
    candidates: Sequence[Sequence[int]] = ()  # in place of `targets` and `samples`: for each row, tokens to score

    @property
    def rows(self) -> int:
        return max(len(self.targets) + len(self.candidates) + self.samples, self.hidden_rows)

    @property
    def is_plain(self) -> bool:
        """One token, drawn from the logits as they are, with nothing reported."""
        is_more = self.targets or self.is_processed or self.pooling
        return self.samples == 1 and not is_more and self.params.logprobs is None

    @property
    def is_processed(self) -> bool:
        """Whether a penalty, a bias or a mask changes the logits before the draw."""
        return bool(self.params.needs_history or self.params.bias or self.masks)


@dataclass(frozen=True, slots=True)
class ImageRows:
    """A picture's embeddings, which replace those of consecutive tokens of a span.

    Where a picture's tokens see each other, the span has all of them that are not cached yet.
    """

    offset: int
    rows: Floats


@dataclass(frozen=True, slots=True)
class StateUse:
    """The slots of recurrent state that a span reads and writes. No other span of its step writes to any of them."""

    source: int | None  # holds the state before the span's first token; None at position 0, where that is zeros
    # (count, slot), by rising count: the state after so many of the span's tokens goes to the slot, which may be the
    # source. Drafts come after the last of these, and so leave no trace.
    saves: Sequence[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, with all that a stage needs to compute them."""

    start: int  # tokens already in the cache
    tokens: Sequence[int]  # a prompt chunk, one token, or one token and its drafts
    # For each cache group, the pages that cover [0, start + len(tokens)). Any before its `first_page` are gone.
    pages: Sequence[Sequence[int]]
    readout: Readout | None  # None only fills the cache
    images: Sequence[ImageRows] = ()
    state: StateUse | None = None  # in a model with recurrent layers
    # [tokens, (time, down, across)] for a RoPE with `axes`. None gives each token its own position on all three.
    coordinates: NDArray[np.int32] | None = None
    adapter: int | None = None  # an index into the model's adapters


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's natural log probability under the model itself, before any penalty, bias, mask or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, best first


@dataclass(frozen=True, slots=True)
class SpanResult:
    tokens: Sequence[int] = ()  # accepted drafts, then one new token
    logprobs: Sequence[Logprob] = ()  # of `tokens`, if asked for
    scores: Sequence[Logprob] = ()  # of the readout's targets
    error: str | None = None  # this span alone failed
    embedding: bytes | None = None  # little-endian float32; from a reranker, its one score
    hidden: Floats | None = None  # [the readout's `hidden_rows`, width], before the final norm
    candidate_logprobs: Sequence[Sequence[float]] = ()  # of the readout's `candidates`
