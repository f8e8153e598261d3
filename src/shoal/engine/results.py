"""What a request gives back, and the mailbox that carries it from the model's thread to the reader."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Literal

from shoal._errors import ShoalError
from shoal.backends.contract import Logprob
from shoal.checkpoints.blocks import Floats

MAX_UNREAD_CHUNKS = 4096  # unread chunks that pause a streamed request


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # prompt tokens found in the prefix cache
    completion_tokens: int  # so far, counting any end token
    prompt_seconds: float  # from the first step to the first token
    completion_seconds: float
    accepted_prediction_tokens: int = 0  # of the request's prediction, those that the answer has followed
    rejected_prediction_tokens: int = 0  # the rest of it, once the answer has ended


@dataclass(slots=True)
class ScoredTokens:
    """What a model makes of each token of a continuation."""

    logprobs: list[float] = field(default_factory=list)
    is_greedy: bool = True  # no token had a likelier one in its place
    distributions: list[Floats] = field(default_factory=list)  # if asked for: every token's log probability there


@dataclass(frozen=True, slots=True)
class Chunk:
    """What one step added to one choice. The last has a `finish_reason`."""

    index: int  # prompt number x n + choice number
    text: str
    tokens: Sequence[int]
    usage: Usage
    finish_reason: Literal["stop", "length"] | None = None
    stop_match: str | None = None  # the stop string that ended it
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()  # in the first chunk: of each prompt token but the first
    _embedding: bytes | None = field(default=None, repr=False)  # from an encoder, as little-endian float32
    _label_logprobs: Sequence[float] = field(default=(), repr=False)  # of each label, with its end
    _baseline_logprobs: Sequence[float] = field(default=(), repr=False)  # the same in any baseline, once all have ended
    _continuations: "Sequence[ScoredTokens]" = field(default=(), repr=False)


@dataclass(frozen=True, slots=True)
class PrefillProgress(Chunk):
    """A chunk with no tokens, for a request that asks how far its prompt has come."""

    processed: int = 0  # prompt tokens, with the cached ones


@dataclass(frozen=True, slots=True)
class Result(Chunk):
    """A whole choice."""

    prompt_token_ids: Sequence[int] = field(default=(), repr=False, kw_only=True)  # with any chat template's

    def __str__(self) -> str:
        return self.text


def join(chunks: Iterable[Chunk]) -> list[Result]:
    """Each choice's chunks as one result, in order of index."""
    choices: dict[int, list[Chunk]] = {}
    for chunk in chunks:
        choices.setdefault(chunk.index, []).append(chunk)
    results = []
    for _, parts in sorted(choices.items()):
        values = {each.name: getattr(parts[-1], each.name) for each in fields(Chunk)}
        for name in ("tokens", "logprobs", "prompt_logprobs"):
            values[name] = [item for part in parts for item in getattr(part, name)]
        values["text"] = "".join(part.text for part in parts)
        results.append(Result(**values))
    return results


class Mailbox:
    """Carries a request's chunks to its reader, which may be a thread or an event loop.

    The lock is held only to swap lists, so an event loop never waits on it for long.
    """

    def __init__(self, *, streamed: bool, on_drained: Callable[[], None]) -> None:
        self._streamed = streamed  # if not, the reader is woken only at the end
        self._on_drained = on_drained
        self._changed = threading.Condition(threading.Lock())
        self._chunks: list[Chunk] = []
        self._ended, self.finished_choices = False, 0
        self._error: ShoalError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, chunk: Chunk) -> bool:
        """Add a chunk, and return whether the reader has fallen behind. The caller must then call `wake`.

        `on_drained` is called when a reader that has fallen behind catches up.
        """
        with self._changed:
            self._chunks.append(chunk)
            self.finished_choices += chunk.finish_reason is not None
            return self._is_full()

    def end(self, error: ShoalError | None = None) -> None:
        with self._changed:
            self._ended, self._error = True, error

    def take(self) -> list[Chunk]:
        """Wait for chunks and take them all. An empty list is the end."""
        with self._changed:
            self._changed.wait_for(self._is_ready)
            return self._drain()

    def wait(self, seconds: float) -> bool:
        """Whether `take` would return at once, after waiting up to this long for that."""
        with self._changed:
            return self._changed.wait_for(self._is_ready, seconds)

    async def take_async(self) -> list[Chunk]:
        while True:
            with self._changed:
                if self._is_ready():
                    return self._drain()
                waiter = self._waiter = asyncio.get_running_loop().create_future()
            await waiter

    def _is_full(self) -> bool:
        return self._streamed and len(self._chunks) >= MAX_UNREAD_CHUNKS

    def _is_ready(self) -> bool:
        return self._ended or (self._streamed and bool(self._chunks))

    def _drain(self) -> list[Chunk]:
        if self._error and not (self._streamed and self._chunks):
            raise self._error
        if self._is_full():
            self._on_drained()
        chunks, self._chunks = self._chunks, []
        return chunks

    @staticmethod
    def wake(mailboxes: Iterable["Mailbox"]) -> None:
        """Wake the mailboxes' readers, with one system call for each event loop."""
        waiters: dict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = {}
        for mailbox in mailboxes:
            with mailbox._changed:
                if mailbox._is_ready():
                    mailbox._changed.notify_all()
                    if waiter := mailbox._waiter:
                        waiters.setdefault(waiter.get_loop(), []).append(waiter)
                    mailbox._waiter = None
        for loop, futures in waiters.items():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(_resolve, futures)


def _resolve(futures: list[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)
