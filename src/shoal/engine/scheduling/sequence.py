"""What the scheduler knows of a request and of each of its choices."""

from array import array
from collections import deque
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request."""

    priority: int = 0  # lower goes first
    reuses_prefixes: bool = True
    paused: bool = False  # while its reader has too many unread chunks
    arrival: int = 0  # its place in the queue
    running: int = 0
    waiting: "deque[Sequence]" = field(default_factory=deque)


@dataclass(eq=False, slots=True)
class Sequence:
    """A choice's tokens so far, of which the first `computed` are in the KV cache or in a step in flight."""

    group: SequenceGroup
    tokens: "array[int]"  # may be shared with other choices until the first is added
    next_unscored: int | None = None  # for prompt logprobs: the first position whose logits are still needed
    computed: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)  # the prefix cache's keys for its first full pages
    published: int = 0  # how many of its pages have been offered to the prefix cache
    cached: int | None = None  # tokens found in the cache at its first admission
    blocked_on: bytes | None = None  # the key of a page that another sequence is computing
    admission: int = 0  # its number while it runs, else 0; results from an earlier admission are dropped
    failures: int = 0  # failed steps since its last token
    generated: int = 0
    pictures: dict[int, bytes] = field(default_factory=dict)  # digests, by the position where each starts

    @property
    def uncomputed(self) -> int:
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
    count: int  # tokens, without any drafts

    @property
    def is_current(self) -> bool:
        """False once the sequence has ended or been preempted."""
        return self.admission == self.sequence.admission
