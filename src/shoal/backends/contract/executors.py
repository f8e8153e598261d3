"""What the engine runs steps on, here or on a cluster."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

from shoal._errors import ShoalError
from shoal.backends.contract.layout import CacheEntry, CacheLayout
from shoal.backends.contract.spans import Span, SpanResult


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


def steps_in_flight(depth: int, sequences: int) -> int:
    """A pipeline takes one step more than it has stages, to hide its links' delay, once the steps stay large.

    Under 16 tokens, a step spends much of its time reading the weights, so a smaller one costs nearly as much.
    """
    return depth + (depth > 1 and sequences >= 16 * (depth + 1))


class ExecutorLostError(Exception):
    """A step's error when its executor is gone for good. No request is at fault."""


# Given the executors that are ready. The error is set while none can be started.
Watcher = Callable[[Sequence[Executor], ShoalError | None], None]


class Executors(Protocol):
    """Where a model runs: one stage here, or replicas and pipelines that come and go with a cluster's nodes."""

    def watch(self, watcher: Watcher) -> None:
        """Call `watcher` now and after each change, on any thread."""

    def close(self) -> None: ...


class ClusterExecutors(Executors, Protocol):
    def reserve_on_head(self, size: int) -> bool:
        """Keep so many bytes of the head's memory from every stage, if they are spare."""
