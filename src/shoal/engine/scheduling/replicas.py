"""A model's replicas, each with its own scheduler, and the router that shares sequences out among them."""

from collections import OrderedDict, deque
from collections.abc import Sequence as Items
from concurrent.futures import Future
from dataclasses import dataclass

from shoal.backends.contract import Executor, SpanResult
from shoal.engine.scheduling.pacing import Pacer
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import ScheduledSpan, Sequence

ANSWER_TOKENS = 128  # the router's guess, since an answer's length is unknown until it ends

_REMEMBERED_PREFIXES = 8192
_LARGE_STEP = 8  # tokens; a smaller step costs nearly as much


@dataclass(frozen=True, slots=True)
class PendingStep:
    works: list[ScheduledSpan]
    tokens: int
    cost: float
    began: float
    future: Future[list[SpanResult]]


class Replica:
    def __init__(self, executor: Executor, pacer: Pacer, parallel: int) -> None:
        self.executor, self.pacer = executor, pacer
        self.scheduler = Scheduler(executor.layout, parallel, executor.depth)
        self.capacity = executor.layout.pages * executor.layout.page_size  # tokens
        self.in_flight: deque[PendingStep] = deque()
        self.last_end = 0.0
        self.backlog = 0  # tokens that its sequences are expected to take
        self.prefixes: OrderedDict[int, None] = OrderedDict()  # hashes, least recently routed here first
        self._charges: dict[Sequence, int] = {}

    @property
    def has_result(self) -> bool:
        return bool(self.in_flight) and self.in_flight[0].future.done()

    def has_room(self) -> bool:
        """A pipeline takes one step more than it has stages, to hide its links' delay, once the steps stay large."""
        depth = self.executor.depth
        self.scheduler.depth = depth + (depth > 1 and len(self.scheduler.running) >= _LARGE_STEP * (depth + 1))
        return len(self.in_flight) < self.scheduler.depth

    def charge(self, sequence: Sequence, tokens: int) -> None:
        """Set a sequence's share of the backlog."""
        self.backlog += tokens - self._charges.pop(sequence, 0)
        if tokens:
            self._charges[sequence] = tokens


def route(replicas: Items[Replica], sequence: Sequence, remaining: int) -> Replica:
    """The lane that should end a sequence soonest, given what each has to do and which prefixes it has seen."""
    length, answer = len(sequence.tokens), min(remaining, ANSWER_TOKENS)
    # Prefixes of 16, 24, 32, 48 ... tokens: few enough to hash for every prompt, and close enough for an estimate.
    sizes = [size << power for power in range(length.bit_length()) for size in (16, 24) if size << power < length]
    hashes = {size: hash(sequence.tokens[:size].tobytes()) for size in sizes} if len(replicas) > 1 else {}

    def cost(replica: Replica) -> int:
        return length + answer - max((size for size, key in hashes.items() if key in replica.prefixes), default=0)

    def rank(replica: Replica) -> tuple[int, float]:
        return max(0, length + remaining - replica.capacity), (replica.backlog + cost(replica)) / replica.executor.speed

    best = min(replicas, key=rank)
    best.charge(sequence, cost(best))
    for key in hashes.values():
        best.prefixes[key] = None
        best.prefixes.move_to_end(key)
    while len(best.prefixes) > _REMEMBERED_PREFIXES:
        best.prefixes.popitem(last=False)
    return best
