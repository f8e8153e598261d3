"""A model's running totals. Its own thread writes them, and any thread may read them."""

import itertools
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from shoal.backends.common.sizing import PAGE
from shoal.engine.results import Chunk
from shoal.engine.scheduling.scheduler import Scheduler

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = _SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # the last is above every bound
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(eq=False, slots=True)
class Trace:
    """A request's times on `perf_counter`, each 0 until it is reached. It has none of the request's text."""

    prompt_tokens: int
    key_name: str = ""
    number: int = field(default_factory=itertools.count(1).__next__)
    submitted: float = field(default_factory=time.perf_counter)
    began: float = 0.0
    first_token: float = 0.0
    ended: float = 0.0
    generated_tokens: int = 0
    outcome: str = ""


@dataclass
class Stats:
    since: float = field(default_factory=time.time)
    running: int = 0  # sequences
    # The model's thread sees new sequences only between steps, which may be seconds apart.
    submitted: int = 0  # written by `Runner.submit`, under its lock
    dequeued: int = 0  # of those, the ones that are running or have ended
    pages_held: int = 0  # of `PAGE` tokens
    # Of each of a replica's pools, as `LoadedModel.pools` lists them: the entries ever written, and so committed.
    touched: Sequence[int] = ()
    preemptions: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    disk_hit_tokens: int = 0  # of the cached ones
    prefilled_tokens: int = 0  # computed, and counted at each step
    disk_saved_bytes: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0
    failed_steps: int = 0
    steps: int = 0
    step_seconds: float = 0.0  # of the latest step
    batch_size: Histogram = field(default_factory=lambda: Histogram(_SIZES))
    first_token_seconds: Histogram = field(default_factory=Histogram)
    gap_seconds: Histogram = field(default_factory=Histogram)  # inter-token latency
    active: dict[Trace, None] = field(default_factory=dict)
    recent: deque[Trace] = field(default_factory=lambda: deque(maxlen=64))

    @property
    def waiting(self) -> int:
        return self.submitted - self.dequeued

    def retire(self, trace: Trace, outcome: str) -> None:
        trace.ended, trace.outcome = time.perf_counter(), outcome
        self.active.pop(trace, None)
        self.recent.append(trace)

    def record_chunk(self, trace: Trace, chunk: Chunk, previous_token_at: float, now: float) -> None:
        """`previous_token_at` is 0 for a choice's first chunk."""
        if previous_token_at:
            self.gap_seconds.observe(now - previous_token_at)
        else:
            self.first_token_seconds.observe(now - trace.submitted)
            trace.first_token = trace.first_token or now
            self.prompt_tokens += chunk.usage.prompt_tokens
            self.cached_tokens += chunk.usage.cached_tokens
        self.generated_tokens += len(chunk.tokens)
        trace.generated_tokens += len(chunk.tokens)
        self.accepted_drafts += max(len(chunk.tokens) - 1, 0)

    def update(self, schedulers: Sequence[Scheduler], *, received: int, unscheduled: int) -> None:
        """`received` counts all sequences that the model's thread has seen, and `unscheduled` those with no replica."""
        self.running = sum(len(each.running) for each in schedulers)
        self.dequeued = received - unscheduled - sum(each.waiting for each in schedulers)
        self.pages_held = sum(each.cache.pools[0].held * each.page_size // PAGE for each in schedulers)
        for each in schedulers:
            self.preemptions, each.preemptions = self.preemptions + each.preemptions, 0
            self.touched = [pool.touched for pool in (*each.cache.pools, each.cache.states)]
            if disk := each.offloader:
                self.disk_hit_tokens, disk.hit_tokens = self.disk_hit_tokens + disk.hit_tokens, 0
                self.disk_saved_bytes, disk.saved_bytes = self.disk_saved_bytes + disk.saved_bytes, 0
