"""A replica is one copy of a model, with its own executor, scheduler and KV pages."""

from collections import OrderedDict, deque
from collections.abc import Mapping
from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import dataclass

from shoal.backends.contract import CacheEntry, DiskTier, Executor, Span, SpanResult, steps_in_flight
from shoal.engine.scheduling.drafts import Draft
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence

EXPECTED_ANSWER_TOKENS = 128  # for routing, since an answer's length is unknown until it ends

_MAX_PREFIX_HASHES = 8192


@dataclass(frozen=True, slots=True)
class PendingStep:
    plan: list[ScheduledSpan]
    spans: list[Span]
    drafts: Mapping[Sequence, Draft]
    tokens: int
    cost: float
    began: float
    future: Future[list[SpanResult]]


class Replica:
    def __init__(self, executor: Executor, pacer: Pacer, parallel: int) -> None:
        self.executor, self.pacer = executor, pacer
        self._disk: DiskTier | None = getattr(executor, "disk", None)
        self.scheduler = Scheduler(executor.layout, parallel, executor.depth, self._disk)
        self.kv_tokens = executor.layout.groups[0].pages * executor.layout.page_size
        self.in_flight: deque[PendingStep] = deque()
        self.last_step_end = 0.0
        self.backlog = 0  # tokens that its sequences are expected to take
        self.prefixes: OrderedDict[int, None] = OrderedDict()  # hashes, least recently routed here first
        self._backlogs: dict[Sequence, int] = {}

    @property
    def has_result(self) -> bool:
        return bool(self.in_flight) and self.in_flight[0].future.done()

    def can_launch(self) -> bool:
        self.scheduler.depth = steps_in_flight(self.executor.depth, len(self.scheduler.running))
        return len(self.in_flight) < self.scheduler.depth

    def has_saved(self, sequence: Sequence, tokens: int) -> bool:
        """Whether its disk tier has the last full page of so many of a sequence's tokens."""
        size = self.scheduler.page_size
        return self._disk is not None and self._disk.holds(CacheEntry(0, sequence.key(tokens // size - 1, size)))

    def set_backlog(self, sequence: Sequence, tokens: int) -> None:
        """Set a sequence's share of the backlog."""
        self.backlog += tokens - self._backlogs.pop(sequence, 0)
        if tokens:
            self._backlogs[sequence] = tokens


def assign_replica(replicas: Items[Replica], sequence: Sequence, remaining: int) -> Replica:
    """Choose the replica that should finish a sequence soonest, by its backlog and the prefixes that it has."""
    length, answer = len(sequence.tokens), min(remaining, EXPECTED_ANSWER_TOKENS)
    salt = sequence.group.salt
    # Prefixes of 16, 24, 32, 48 ... tokens: few enough to hash for every prompt, and close enough for an estimate.
    sizes = [size << power for power in range(length.bit_length()) for size in (16, 24) if size << power < length]
    hashes = {size: hash(salt + sequence.tokens[:size].tobytes()) for size in sizes} if len(replicas) > 1 else {}

    def cost(replica: Replica) -> int:
        known = (size for size, key in hashes.items() if key in replica.prefixes or replica.has_saved(sequence, size))
        return length + answer - max(known, default=0)

    def rank(replica: Replica) -> tuple[int, float]:
        return max(0, length + remaining - replica.kv_tokens), (
            replica.backlog + cost(replica)
        ) / replica.executor.speed

    best = min(replicas, key=rank)
    best.set_backlog(sequence, cost(best))
    sequence.keys = []  # they may be of another replica's pages, which have another size
    for key in hashes.values():
        best.prefixes[key] = None
        best.prefixes.move_to_end(key)
    while len(best.prefixes) > _MAX_PREFIX_HASHES:
        best.prefixes.popitem(last=False)
    return best
