"""What the scheduler knows of a request and of each of its choices."""

import hashlib
from array import array
from collections import deque
from collections.abc import Callable
from collections.abc import Sequence as Items
from dataclasses import dataclass, field

from shoal.backends.contract import Logprob, SampleReadout, StateUse
from shoal.checkpoints.blocks import Floats
from shoal.engine.scheduling.fairness import Sender, Share
from shoal.engine.scheduling.prediction import PredictionCursor
from shoal.text.constraints.matcher import Matcher


@dataclass(eq=False, slots=True)
class SequenceGroup:
    """The sequences of one request."""

    priority: int = 0  # lower goes first
    sender: Sender = field(default_factory=Sender)
    reuses_prefixes: bool = True  # of other requests; after a preemption, a sequence reuses its own pages anyway
    is_causal: bool = True  # an encoder's keys and values depend on later tokens too, so none are ever reused
    is_streamed: bool = False
    paused: bool = False  # while its reader has too many unread chunks
    arrival: int = 0  # its place in the queue
    running: int = 0
    waiting: "deque[Sequence]" = field(default_factory=deque)
    adapter: int | None = None  # as in `Span`
    added_embeddings: Callable[[Items[int]], Floats] | None = None  # of some tokens, if that adapter has any
    salt: bytes = b""  # of its prefix keys: sequences with different salts share no pages
    key_share: Share = field(default_factory=Share)  # its scheduler sets these two
    user_share: Share = field(default_factory=Share)

    def add_running(self, count: int) -> None:
        self.running += count
        self.key_share.running += count
        self.user_share.running += count


@dataclass(eq=False, slots=True)
class Sequence:
    """A choice's tokens so far, of which the first `computed` are in the KV cache or in a step in flight."""

    group: SequenceGroup
    tokens: "array[int]"  # may be shared with other choices until the first is added
    next_unscored: int | None = None  # for prompt logprobs: the first position whose logits are still needed
    scores: list[Logprob] = field(default_factory=list)  # of the prompt's tokens after the first, until it is done
    computed: int = 0
    pages: "list[array[int]]" = field(default_factory=list)  # a table for each cache group
    first_pages: list[int] = field(default_factory=list)  # where each table starts, once its window has slid
    keys: list[bytes] = field(default_factory=list)  # the prefix cache's keys for its first full pages
    published: int = 0  # how many of its pages have been offered to the prefix cache
    cached: int | None = None  # tokens found in the cache at its first admission
    blocked_on: bytes | None = None  # the key of a page that another sequence is computing
    admission: int = 0  # its number while it runs, else 0; results from an earlier admission are dropped
    failures: int = 0  # failed steps since its last token
    generated: int = 0
    most_generated: int = 0  # its limit
    pictures: dict[int, bytes] = field(default_factory=dict)  # digests, by the position where each starts
    unencoded_end: int = 0  # it can't start before this position, since a picture there has no embeddings yet
    unsplit: tuple[range, ...] = ()  # positions of pictures whose tokens see each other, so no span may end inside
    likely_branches: tuple[int, ...] = ()  # positions at which later prompts are likely to diverge from this one
    resume_points: set[int] = field(default_factory=set)  # page boundaries at which it saves its windows and state
    state_slot: int | None = None  # its own recurrent state
    source_slot: int | None = None  # the snapshot that it resumes from, until its first span has ended
    snapshots: dict[int, int] = field(default_factory=dict)  # slots that spans in flight save to, by page boundary
    sampling: SampleReadout | None = None  # its settings and seed, for a draft model to draw with
    matcher: Matcher | None = None  # its place in its grammar, once it has a token
    prediction: PredictionCursor | None = None  # its place in the text that its request predicted
    rolling_key: bytes = b""  # of its latest snapshot, if its next one is to replace that
    offered: int = 0  # how many of its pages have been offered to the disk tier
    disk_loads: int = 0  # loads from the disk that were begun for its next admission
    memory_hit: int = 0  # pages that it could start from without those loads
    awaits_mask: bool = False  # its grammar's next token mask is being computed
    # If it scores labels, its prompt's length. The tokens from there on are one label after another, and never cached.
    label_start: int | None = None
    prompt_slot: int | None = None  # the recurrent state at `label_start`

    @property
    def uncomputed(self) -> int:
        """Tokens that are left to compute. It is 0 or less while the span that samples is in flight."""
        return len(self.tokens) - self.computed

    def key(self, index: int, page_size: int) -> bytes:
        """The prefix cache's key for one of its full pages."""
        while len(self.keys) <= index:
            start = len(self.keys) * page_size
            pictures = b"".join(digest for at, digest in self.pictures.items() if start <= at < start + page_size)
            previous = self.keys[-1] if self.keys else self.group.salt
            self.keys.append(page_key(previous + pictures, self.tokens[start : start + page_size]))
        return self.keys[index]

    def reusable_pages(self, page_size: int) -> int:
        """How many of its pages may come from the prefix cache: those before the first token whose logits it needs."""
        first_read = len(self.tokens) - 1 if self.next_unscored is None else self.next_unscored
        first_read = first_read if self.label_start is None else self.label_start - 1
        may_reuse = self.group.is_causal and (self.group.reuses_prefixes or self.cached is not None)
        return first_read // page_size if may_reuse else 0

    def cacheable(self, tokens: int) -> int:
        """How many of its first `tokens` may go into the prefix cache. A label's may not."""
        return tokens if self.label_start is None else min(tokens, self.label_start)

    def unsplit_at(self, end: int) -> range | None:
        """The picture that a span would cut if it ended here."""
        return next((each for each in self.unsplit if each.start < end < each.stop), None)

    def slots(self) -> list[int]:
        """All state slots that it holds."""
        held = self.state_slot, self.source_slot, self.prompt_slot, *self.snapshots.values()
        return [slot for slot in held if slot is not None]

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
    state: StateUse | None

    @property
    def is_current(self) -> bool:
        """False once the sequence has ended or been preempted."""
        return self.admission == self.sequence.admission


def page_key(previous: bytes, tokens: "array[int]") -> bytes:
    """A page's key in the prefix cache. It hashes the previous page's key too, so equal keys mean equal prefixes."""
    return hashlib.blake2b(previous + tokens.tobytes(), digest_size=20).digest()
