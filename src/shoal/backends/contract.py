"""The interface between the scheduler, the executors and the back ends."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shoal._errors import ShoalError
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.models.readouts import Classify, Pool
from shoal.models.spec import ModelSpec

WINDOW_LOOKAHEAD = 256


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

    @property
    def rows(self) -> int:
        return len(self.targets) + self.samples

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


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers whose KV lives and dies together. Each group numbers its pages from 0."""

    layers: tuple[int, ...]  # that read its pages
    window: int | None  # None keeps every position, whatever windows its layers have
    pages: int
    lookahead: int = WINDOW_LOOKAHEAD  # tokens of a prompt's chunk, that a sequence holds beyond the window

    def first_page(self, position: int, page_size: int) -> int:
        """The index, in a sequence's table, of the first page that a token at `position` or later may read."""
        return max(0, position + 1 - self.window) // SEGMENT * SEGMENT // page_size if self.window else 0


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """A model's pools, which are numbered alike in all its stages."""

    page_size: int  # tokens
    groups: tuple[CacheGroup, ...]  # the first has no window, and may have no layers
    state_slots: int = 0

    def group_of(self, layer: int) -> int:
        return next(index for index, group in enumerate(self.groups) if layer in group.layers)


class Stage(Protocol):
    """A range of layers with their weights and KV memory. It knows nothing of requests, and one thread uses it."""

    layout: CacheLayout

    def forward(self, spans: Sequence[Span], hidden: Floats | None) -> Floats:
        """[tokens, width], or from a decoder's last stage only the rows that are read.

        `hidden` is the previous stage's result, or the patches for a tower's first layer.
        """

    def logits(self, rows: Floats) -> Floats:
        """[rows, vocabulary] for at most `LOGIT_ROWS` rows. The next call may overwrite it."""

    def close(self) -> None: ...


class SamplingStage(Protocol):
    """A stage that samples on its device, since copying logits to the host is slow."""

    def sample(self, rows: Floats, params: Sequence[SamplingParams], quantiles: Sequence[float]) -> list[int]:
        """A token for each of at most `LOGIT_ROWS` rows of plain readouts, or -1 if its logits aren't finite."""


class AdaptedStage(Protocol):
    """A stage that runs LoRA adapters. No other is given a span that names one."""

    def logits(self, rows: Floats, adapters: Sequence[int | None] = ()) -> Floats:
        """With each row's adapter, or none at all."""


class KernelTasks(NamedTuple):
    """The addresses of a compiled kernel(arguments, first, last) and of its arguments."""

    kernel: int
    arguments: int
    tasks: int
    grain: int  # the fewest tasks that are worth giving to a thread


class ThreadedStage(Protocol):
    """A stage that lends its threads, so that sampling runs on all of them."""

    def run_kernels(self, calls: Sequence[KernelTasks]) -> None:
        """Each call starts when the one before has ended."""


class CacheEntry(NamedTuple):
    """A full page or a snapshot of the state, by its key in the prefix cache."""

    pool: int  # a cache group, or one past the last for the states
    key: bytes


class CopyingStage(Protocol):
    """A stage whose pages and state slots can be copied, between steps."""

    entry_bytes: Sequence[int]  # for each pool

    def copy_out(self, pool: int, index: int, data: Bytes) -> None:
        """Here and in `copy_in`, `data` may be longer than the entry."""

    def copy_in(self, pool: int, index: int, data: Bytes) -> None: ...


class DiskTier(Protocol):
    """An executor's `disk`, if it has one. No call waits for I/O, and each stage keeps its own entries' bytes.

    `save` and `load` are steps with no spans: they run in order with those submitted, and name pages or slots alike.
    """

    capacity: int  # bytes
    entry_bytes: Sequence[int]  # for each pool

    def holds(self, entry: CacheEntry) -> bool:
        """As far as is known. A fetch may yet find it gone or damaged."""

    def wants(self, entry: CacheEntry) -> bool:
        """False if it is saved or on its way, or the disk can't be written."""

    def save(self, sources: Mapping[CacheEntry, int], prefix: Sequence[CacheEntry]) -> Future[None]:
        """Also marks `prefix` as used, so that its start is evicted last. The future ends with the write."""

    def fetch(self, entries: Sequence[CacheEntry]) -> Future[None]:
        """Read and check entries up to the first bad one. Each fetch is later taken by one `load`, in order."""

    def is_fetched(self, entry: CacheEntry) -> bool:
        """By the oldest fetch, which must have ended."""

    def load(self, targets: Mapping[CacheEntry, int]) -> None:
        """Copy entries of the oldest fetch to these pages or slots, and drop that fetch."""

    def close(self) -> None: ...


class Executor(Protocol):
    """Runs a model's steps, on one stage or a pipeline of them. Steps run in the order submitted."""

    layout: CacheLayout
    depth: int  # steps that it works on at once; any more wait their turn
    speed: float  # relative to the model's other executors

    def submit(self, spans: Sequence[Span]) -> Future[list[SpanResult]]: ...


class ExecutorLostError(Exception):
    """A step's error when its executor is gone for good. No request is at fault."""


# Given the executors that are ready. The error is set while none can be started.
Watcher = Callable[[Sequence[Executor], ShoalError | None], None]


class Executors(Protocol):
    """Where a model runs: one stage here, or replicas and pipelines that come and go with a cluster's nodes."""

    def watch(self, watcher: Watcher) -> None:
        """Call `watcher` now and after each change, on any thread."""

    def close(self) -> None: ...


LOGIT_ROWS = 64
MAX_SAVES = 6  # of a span's recurrent state
SEGMENT = 128  # attention reads keys in runs of so many positions, anchored at 0, so a window frees only whole ones


def check_span(span: Span, context: int, layout: CacheLayout) -> int:
    """How many entries of each page table a span uses. Kernels index with its numbers, so a stage checks it first.

    The page numbers themselves are left to the stage, which checks them all at once.
    """
    count = len(span.tokens)
    end = span.start + count
    pages = -(-end // layout.page_size)
    has_pages = len(span.pages) == len(layout.groups) and all(len(table) >= pages for table in span.pages)
    if not (0 <= span.start < end <= context and has_pages):
        raise ValueError(f"positions {span.start} to {end} lie outside the context or the span's pages")
    edges = [0, *(edge for each in span.images for edge in (each.offset, each.offset + len(each.rows))), count]
    if edges != sorted(edges):
        raise ValueError("a picture's rows lie outside their span, or out of order")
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


def rows_read(spans: Sequence[Span]) -> list[int]:
    """The indices, among a step's tokens, of the rows that readouts read."""
    rows: list[int] = []
    end = 0
    for span in spans:
        end += len(span.tokens)
        if span.readout:
            rows += range(end - span.readout.rows, end)
    return rows


def row_adapters(spans: Sequence[Span], *, read_only: bool = False) -> list[int | None]:
    """The adapter of each of a step's tokens, or of each row that a readout reads."""
    adapters: list[int | None] = []
    for span in spans:
        adapters += [span.adapter] * ((span.readout.rows if span.readout else 0) if read_only else len(span.tokens))
    return adapters


def position_rows(spans: Sequence[Span], spec: ModelSpec) -> list[int]:
    """Each token's row in a table of learned positions."""
    has_types, rows = isinstance(spec.readout, Classify) and spec.readout.has_token_types, list[int]()
    for span in spans:
        end = second = span.start + len(span.tokens)
        if has_types and span.readout and span.start < span.readout.second_text < end:
            second = span.readout.second_text
        rows += [*range(span.start, second), *range(spec.context + second, spec.context + end)]
    return rows


def rope_coordinates(spans: Sequence[Span]) -> NDArray[np.int32]:
    """[tokens, 3] for a step."""
    positions = [position for span in spans for position in range(span.start, span.start + len(span.tokens))]
    coordinates, first = np.array(positions, np.int32)[:, None].repeat(3, axis=1), 0
    for span in spans:
        if span.coordinates is not None:
            coordinates[first : first + len(span.tokens)] = span.coordinates
        first += len(span.tokens)
    return coordinates


def image_rows(spans: Sequence[Span]) -> Iterator[tuple[int, Floats]]:
    """The rows of a step's pictures, each run with the index of its first token."""
    first = 0
    for span in spans:
        for image in span.images:
            yield first + image.offset, image.rows
        first += len(span.tokens)


def visible_ends(span: Span, *, bidirectional_pictures: bool) -> list[int]:
    """For each of a decoder's tokens, the position after the last that it sees."""
    ends = list(range(span.start + 1, span.start + len(span.tokens) + 1))
    for image in span.images if bidirectional_pictures else ():
        stop = image.offset + len(image.rows)
        ends[image.offset : stop] = [span.start + stop] * len(image.rows)
    return ends
