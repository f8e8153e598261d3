"""The interface between the scheduler, the executors and the back ends.

The scheduler numbers its pages by a `CacheLayout`, and describes each step as a list of `Span`s. An `Executor` runs the
step on one `Stage` or on several, and returns a `SpanResult` for each span.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shoal._errors import ShoalError
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.models.spec import Classify, Model, PooledEmbedding

LOGIT_ROWS = 64  # the most rows whose logits exist at once
SHORTLIST_RUN = 32  # tokens with neighbouring ids, which a drafter scores or skips together
MAX_SAVES = 6  # the most times that one span may save its recurrent state
SEGMENT = 128  # attention reads keys in runs of this many positions, anchored at 0, so a window frees only whole runs
WINDOW_LOOKAHEAD = 256


# The layout of the cache


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers whose KV is allocated and freed together. Each group has its own pool of pages, numbered from 0."""

    layers: tuple[int, ...]
    window: int | None  # None keeps every position, whatever windows its layers have
    pages: int
    lookahead: int = WINDOW_LOOKAHEAD  # how many tokens of a prompt's chunk a sequence may hold beyond the window

    def first_page(self, position: int, page_size: int) -> int:
        """The index, in a sequence's page table, of the first page that a token at `position` or later may read."""
        return max(0, position + 1 - self.window) // SEGMENT * SEGMENT // page_size if self.window else 0


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """A model's pools of KV pages and recurrent states. All of its stages number them the same way."""

    page_size: int  # tokens
    groups: tuple[CacheGroup, ...]  # the first has no window, and may have no layers
    state_slots: int = 0

    def group_of(self, layer: int) -> int:
        return next(index for index, group in enumerate(self.groups) if layer in group.layers)


class CacheEntry(NamedTuple):
    """A full KV page or a snapshot of the recurrent state, named by its key in the prefix cache."""

    pool: int  # the index of a cache group, or one past the last group for the states
    key: bytes


# Steps and their results


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How a token is chosen from logits. The defaults are greedy."""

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
    typical_p: float = 1.0
    top_n_sigma: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    ranked_targets: int | None = None  # if set, a readout's targets get their ranks, and this many alternatives

    @property
    def needs_host(self) -> bool:
        """Whether it has a setting that no `DeviceSampler` applies."""
        return self.typical_p < 1 or self.top_n_sigma > 0 or self.xtc_probability > 0 or self.ranked_targets is not None

    @property
    def needs_history(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


@dataclass(frozen=True, slots=True)
class SampleReadout:
    """Score `targets` on a span's last rows, and then sample `samples` rows. It needs no other state.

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
    position_offset: int = 0  # added to a position for its random number, where a draft model skips the first tokens
    hidden_rows: int = 0  # the result also has the last layer's rows for so many of the span's last tokens
    biases: Sequence[Mapping[int, float]] = ()  # for each sample, beside that of `params`

    @property
    def rows(self) -> int:
        """How many of the span's last rows it reads."""
        return max(len(self.targets) + self.samples, self.hidden_rows)

    @property
    def is_processed(self) -> bool:
        """Whether a penalty, a bias or a mask changes the logits before sampling."""
        return bool(self.params.needs_history or self.params.bias or self.masks or any(self.biases))

    def biases_after(self, accepted: Sequence[int]) -> list[Mapping[int, float]]:
        """What is added to the logits of the sample that follows these drafts."""
        return [bias for bias in (self.params.bias, *self.biases[len(accepted) : len(accepted) + 1]) if bias]


@dataclass(frozen=True, slots=True)
class ScoreReadout:
    """Give the log probabilities of some tokens at each of a span's last rows."""

    candidates: Sequence[Sequence[int]]  # for each row
    with_best: bool = False  # each row's result ends with the likeliest token's
    with_all: bool = False  # the result has `distributions`

    @property
    def rows(self) -> int:
        return len(self.candidates)


@dataclass(frozen=True, slots=True)
class PoolReadout:
    """Make one embedding, or a reranker's score, of a span's last `rows`."""

    pooling: PooledEmbedding | Classify
    rows: int
    second_text: int = 0  # in a cross-encoder's pair, the position from which tokens have type 1; 0 if none do


SpanReadout = SampleReadout | ScoreReadout | PoolReadout


@dataclass(frozen=True, slots=True)
class ImageRows:
    """An image's embeddings, which replace those of consecutive tokens of a span.

    If attention within an image is bidirectional, the span must have all of the image's tokens that aren't cached.
    """

    offset: int  # within the span
    rows: Floats  # the model's width for the embeddings, and as much again for each of `ModelSpec.deep_layers`


@dataclass(frozen=True, slots=True)
class StateUse:
    """The slots of recurrent state that a span reads and writes. No other span of its step writes to any of them."""

    source: int | None  # holds the state before the span's first token; None at position 0, where the state is zeros
    # (count, slot), by rising count: the state after `count` of the span's tokens is saved to the slot, which may be
    # the source. Drafts come after the last save, so a rejected draft changes no slot.
    saves: Sequence[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence, with all that a stage needs to compute them."""

    start: int  # tokens already in the cache
    tokens: Sequence[int]  # a prompt chunk, one token, or one token and its drafts
    # For each cache group, the pages that cover [0, start + len(tokens)). Any before its `first_page` are gone.
    pages: Sequence[Sequence[int]]
    readout: SpanReadout | None  # None only fills the cache
    images: Sequence[ImageRows] = ()
    state: StateUse | None = None  # in a model with recurrent layers
    # [tokens, (time, down, across)] for a RoPE with `axes`. None gives each token its own position on all three.
    coordinates: NDArray[np.int32] | None = None
    adapter: int | None = None  # an index into the model's adapters
    added_embeddings: Floats | None = None  # [tokens, width], from an adapter that changes the embedding


def check_span(span: Span, context: int, layout: CacheLayout) -> int:
    """Raise ValueError unless a span is valid, and return how many entries of each page table it uses.

    Token ids and page numbers are not checked here. `StepTables` checks those for a whole step at once.
    """
    count = len(span.tokens)
    end = span.start + count
    pages = -(-end // layout.page_size)
    has_pages = len(span.pages) == len(layout.groups) and min(map(len, span.pages)) >= pages
    if not (0 <= span.start < end <= context and has_pages):
        raise ValueError(f"positions {span.start} to {end} lie outside the context or the span's pages")
    if span.images:
        edges = [0, *(edge for each in span.images for edge in (each.offset, each.offset + len(each.rows))), count]
        if edges != sorted(edges):
            raise ValueError("an image's rows lie outside their span, or out of order")
    if span.readout and not 0 <= span.readout.rows <= count:
        raise ValueError(f"a readout has {span.readout.rows} rows in a span of {count}")
    if span.coordinates is not None and span.coordinates.shape != (count, 3):
        raise ValueError(f"a span of {count} tokens has coordinates in shape {span.coordinates.shape}")
    if layout.state_slots:
        _check_state(span, layout.state_slots)
    return pages


def _check_state(span: Span, slots: int) -> None:
    if not span.state or (span.state.source is None) != (span.start == 0) or len(span.state.saves) > MAX_SAVES:
        raise ValueError(f"a span needs a state to start from unless it starts at 0, and at most {MAX_SAVES} saves")
    counts = [1, *(count for count, _ in span.state.saves), len(span.tokens)]
    used = [span.state.source or 0, *(slot for _, slot in span.state.saves)]
    if counts != sorted(counts) or not all(0 <= slot < slots for slot in used):
        raise ValueError(f"a state is saved outside its span, or a slot lies outside 0 to {slots - 1}")


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's natural log probability under the model itself, before any penalty, bias, mask or temperature."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest tokens, best first
    rank: int | None = field(default=None, repr=False)  # 1 is the likeliest; only where `ranked_targets` asks


@dataclass(frozen=True, slots=True)
class SpanResult:
    tokens: Sequence[int] = ()  # accepted drafts, then one new token
    logprobs: Sequence[Logprob] = ()  # of `tokens`, if asked for
    scores: Sequence[Logprob] = ()  # of the readout's targets
    error: str | None = None  # set if this span failed and the rest of its step didn't
    embedding: bytes | None = None  # little-endian float32; from a reranker, its one score
    hidden: Floats | None = None  # [the readout's `hidden_rows`, width] before the final norm, and then any taps
    candidate_logprobs: Sequence[Sequence[float]] = ()  # of the readout's `candidates`
    distributions: Sequence[Floats] = ()  # for each of its rows, every token's log probability


# Stages


# Runs a step with no `PoolReadout`, as `Stage.forward` does, and gives each span's result.
DeviceSampler = Callable[[Sequence[Span], Floats | None], list[SpanResult]]


class KernelTasks(NamedTuple):
    """One call of a compiled kernel(arguments, first, last). The first two fields are addresses."""

    kernel: int
    arguments: int
    tasks: int
    grain: int  # the fewest tasks that are worth giving to a thread


class KernelRunner(Protocol):
    def run_kernels(self, calls: Sequence[KernelTasks]) -> None:
        """Share each call's tasks among threads. A call starts when the one before it has ended."""


class CacheCopier(Protocol):
    """Copies a stage's KV pages and state slots to and from buffers, between steps."""

    entry_bytes: Sequence[int]  # the size of an entry of each pool

    @property
    def arithmetic(self) -> str:
        """Identifies all that an entry's bytes depend on, besides the model and the tokens."""

    def copy_out(self, pool: int, index: int, data: Bytes) -> None:
        """Copy an entry to the start of `data`."""

    def copy_in(self, pool: int, index: int, data: Bytes) -> None:
        """Fill an entry from the start of `data`."""


class Stage(ABC):
    """A range of layers with their weights and KV cache. It knows nothing of requests, and one thread uses it.

    Its three properties are optional features. Each is None unless a back end overrides it.
    """

    layout: CacheLayout

    @abstractmethod
    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        """Run a step. Returns [tokens, width], but a decoder's last stage returns only the rows that readouts read.

        `hidden` is the previous stage's result, or the patches for a vision tower's first layer.
        """

    @abstractmethod
    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        """[rows, vocabulary] for at most `LOGIT_ROWS` rows. The next call may overwrite the result.

        `adapters` has each row's LoRA adapter, or is empty if no row has one.
        """

    def shortlist(self, wanted: NDArray[np.bool_]) -> None:
        """Tell a drafter's stage which logits its next rows need: [rows, runs of `SHORTLIST_RUN` tokens].

        It may then give -inf for the others. This default computes them all.
        """
        return

    def set_adapters(self, model: Model) -> None:
        """Take the adapters of `model`, which differs from the stage's own in nothing else. The KV cache stays.

        An update that the stage has already is not read again. If this raises, the adapters that both models have
        still work. A back end with the capability `adapters` overrides it.
        """
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None: ...

    @property
    def device_sampler(self) -> DeviceSampler | None:
        """Samples on the device, which saves copying rows and logits to the host."""
        return None

    @property
    def kernel_runner(self) -> KernelRunner | None:
        """The stage's threads, on which the sampling kernels may run between steps."""
        return None

    @property
    def cache_copier(self) -> CacheCopier | None:
        """What the disk cache needs."""
        return None


class GatherAttempt(NamedTuple):
    """The addresses of a compiled all-gather, function(state, parts, is_done), and of its state.

    `parts` has each rank's address and size, as int64. If the function succeeds, it sets the int64 at `is_done` to 1.
    Otherwise `Collective.all_gather` must be called next, with the same parts.
    """

    function: int
    state: int


class Collective(Protocol):
    """One rank's connection to the others in a tensor split. Any of its stage's threads may call it, one at a time."""

    @property
    def attempt(self) -> GatherAttempt | None:
        """A fast path that needs no Python, if it has one."""

    def all_gather(self, parts: Sequence[memoryview]) -> None:
        """Send this rank's part to the others, and fill in theirs. All ranks give the same lengths, and some may be 0.

        If it raises, the stage skips the other gathers of that `forward` or `logits`, and raises the same error.
        """


# Executors


class DiskTier(Protocol):
    """An executor's disk cache. No call waits for I/O, and each stage stores its own part of an entry.

    `save` and `load` run in order with the submitted steps, and number pages and slots as spans do.
    """

    capacity: int  # bytes
    entry_bytes: Sequence[int]  # the size of an entry of each pool

    def holds(self, entry: CacheEntry) -> bool:
        """Whether an entry is believed to be on disk. A fetch may still find it missing or damaged."""

    def wants(self, entry: CacheEntry) -> bool:
        """False if the entry is saved or being saved, or the disk can't be written."""

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry], owner: str) -> Future[None]:
        """Save entries from these pages or slots. The future resolves when the write ends.

        It also marks `prefix` as used, so that the start of the prefix is evicted last. The entries count against the
        share of `owner`, which is an API key's name or empty.
        """

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        """Read and check entries, up to the first bad one. One `load` must follow each fetch, in the same order."""

    def is_fetched(self, entry: CacheEntry) -> bool:
        """Whether the oldest fetch, which must have ended, has read this entry."""

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        """Copy entries of the oldest fetch to these pages or slots, and drop that fetch."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class OnDisk:
    """What stays in a model's files because memory is short, and is read as each step needs it."""

    expert_share: float  # of the routed experts' bytes, what memory is given to them; at 1, none is read again
    has_embedding: bool  # the table of token embeddings stays, as any table of per-layer inputs always does
    prompt_tokens: int  # the most in a step
    sweep_seconds: float = 0.0  # to read each expert that is not in memory once


class Executor(Protocol):
    """Runs a model's steps, on one stage or a pipeline of them. Steps run in the order submitted."""

    layout: CacheLayout
    depth: int  # how many steps it works on at once; any more wait their turn
    speed: float  # relative to the model's other executors
    on_disk: OnDisk | None

    def submit(self, spans: Sequence[Span]) -> Future[list[SpanResult]]: ...


def steps_in_flight(depth: int, sequences: int) -> int:
    """How many steps to keep submitted: one for each stage, and in a pipeline one more to hide the links' latency.

    The extra step must leave each step 16 tokens. A smaller step costs nearly as much, since it reads all the weights.
    """
    return depth + 1 if depth > 1 and sequences >= 16 * (depth + 1) else depth


class ExecutorLostError(Exception):
    """The error of a step whose executor is gone for good. No request is at fault."""


# Takes the executors that are ready, and an error while none can be started.
Watcher = Callable[[Sequence[Executor], ShoalError | None], None]


class Executors(Protocol):
    """Where a model runs: one local stage, or replicas and pipelines that come and go with a cluster's nodes."""

    def watch(self, watcher: Watcher) -> None:
        """Call `watcher` now and after each change, on any thread."""

    def close(self) -> None: ...


class ClusterExecutors(Executors, Protocol):
    def reserve_on_head(self, size: int) -> bool:
        """Set aside `size` bytes of the head node's memory, which no stage may then use. False if it has too few."""
