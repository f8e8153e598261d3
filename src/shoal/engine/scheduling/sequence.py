"""What the scheduler knows of a request and of each of its choices."""

from array import array
from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request."""

    priority: int = 0  # lower goes first
    reuses_prefixes: bool = True
    paused: bool = False  # its reader is behind
    arrival: int = 0
    running: int = 0
    waiting: "deque[Sequence]" = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class Sequence:
    """Known tokens, of which `computed` are in the cache or on their way there. Each step narrows the gap."""

    group: SequenceGroup
    tokens: "array[int]"  # may be shared with other choices until the first is added
    unscored: int | None = None  # the first row whose successor in the prompt still needs its logprob
    computed: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)  # of the first full pages of `tokens`
    published: int = 0  # pages that the prefix index has been offered
    cached: int | None = None  # tokens found in the cache at its first admission
    blocked_on: bytes | None = None  # the key of a page that another sequence is computing
    admission: int = 0  # its number while it runs, else 0; results from an earlier admission are dropped
    failures: int = 0  # failed steps since its last token
    generated: int = 0
    pictures: dict[int, bytes] = field(default_factory=dict)  # digests, by the position where each starts

    @property
    def gap(self) -> int:
        """At most 0 while its sampling span is in flight."""
        return len(self.tokens) - self.computed

    def extend(self, tokens: list[int]) -> None:
        if not self.generated:
            self.tokens = self.tokens[:]
        self.tokens.extend(tokens)
        self.generated += len(tokens)


@dataclass(slots=True)
class ScheduledSpan:
    """One sequence's part of a step."""

    sequence: Sequence
    admission: int
    start: int
    count: int  # known tokens, without any drafts

    @property
    def is_current(self) -> bool:
        return self.admission == self.sequence.admission
