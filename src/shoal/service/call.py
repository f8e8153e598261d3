"""One call to the service: who makes it, the model that it leases, and the request that it runs.

An endpoint is a function from a body and a `Call` to a JSON value or an `EventStream`. HTTP routes and jobs call the
same functions. Anything slow runs on a worker thread, never on the event loop.
"""

import asyncio
import secrets
import threading
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Generic, Literal, TypeVar, cast

from shoal._errors import ShoalError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import chat_request
from shoal.engine.request import GenerateRequest, Request, sampling_constraint
from shoal.engine.results import Chunk, Result, join
from shoal.options import JobOptions
from shoal.service.bodies import BodyBudget, BodyShare
from shoal.service.errors import ErrorReply
from shoal.service.registry import Lease, Models
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import ReplyEvent, ReplyParser

T = TypeVar("T")
AnyRequest = TypeVar("AnyRequest", bound=Request)

Event = dict[str, Any]

_JOB_PRIORITY = 1 << 62  # lower goes first, so jobs yield to interactive requests
_INLINE_CHUNKS = 64  # more are turned into events on a worker thread


@dataclass(frozen=True)
class Caller:
    key_name: str = ""  # empty on a server that has no API keys


@dataclass(frozen=True)
class JobRow:
    """What a job adds to the request of one of its rows."""

    options: JobOptions
    seed: int  # for a request that has none


@dataclass
class TokenCounts:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0


@dataclass(frozen=True)
class EventStream:
    """A streamed answer. Each item of `events` has all the events that were ready together."""

    events: AsyncIterable[Sequence[Event]]
    # Server-sent events with data alone, with each one's type as its name too, or lines of JSON.
    framing: Literal["data", "named", "lines"] = "data"
    ends_with_done: bool = False  # OpenAI's [DONE] follows the last event
    failure: Callable[[ErrorReply], Event] | None = None  # the event for an error, in place of the error's body


class Service:
    """The models, and what all calls share."""

    def __init__(self, models: Models, image_hosts: Collection[str] = ()) -> None:
        """`image_hosts` are where pictures may be fetched from, as HOST or HOST:PORT in lower case."""
        self.models, self.image_hosts = models, image_hosts
        self.bodies = BodyBudget()
        self.usage: dict[tuple[str, str], TokenCounts] = {}  # by key name and model; it outlives a model's unloading
        self._usage_lock = threading.Lock()

    def add_usage(self, caller: Caller, model: str, counts: TokenCounts) -> None:
        """A server with no keys counts nothing."""
        if caller.key_name:
            with self._usage_lock:
                before = self.usage.get((caller.key_name, model), TokenCounts())
                sums = (old + new for old, new in zip(astuple(before), astuple(counts), strict=True))
                self.usage[caller.key_name, model] = TokenCounts(*sums)


class Call:
    """One caller's access to the models, for one request. Closing it cancels the request and releases the model."""

    def __init__(self, service: Service, caller: Caller, job: JobRow | None = None) -> None:
        self.caller, self.job, self.image_hosts = caller, job, service.image_hosts
        self.body = BodyShare(service.bodies)
        self.running: RunningRequest[Any] | None = None
        self._service = service
        self._leases: list[Lease] = []
        self._is_cancelled = False

    @property
    def job_system(self) -> str | None:
        """The system message that a job gives each of its rows."""
        return self.job.options.system if self.job else None

    async def load(self, name: str | None) -> Lease:
        """Lease a model until the call ends, and wait for it to load."""
        models = self._service.models
        lease = models.lease(await asyncio.to_thread(models.resolve, name), is_background=bool(self.job))
        self._leases.append(lease)
        if not lease.runner.loaded.done():
            await asyncio.wrap_future(lease.runner.loaded)
        lease.runner.loaded.result()
        return lease

    async def start(self, lease: Lease, build: Callable[[LoadedModel], AnyRequest]) -> "RunningRequest[AnyRequest]":
        """Submit the request that `build` makes, which it does on a worker thread."""
        return await self.body.run(lambda: self._submit(lease, self._with_job_options(build(lease.runner.model))))

    async def start_chat(
        self, lease: Lease, build: Callable[[LoadedModel], tuple[Conversation, GenerateRequest]]
    ) -> "RunningRequest[GenerateRequest]":
        """Start a reply. `build` gives the conversation, and the base request of `chat_request`."""

        def submit() -> RunningRequest[GenerateRequest]:
            conversation, base = build(model := lease.runner.model)
            return self._submit(
                lease, chat_request(model, conversation, self._with_job_options(base), self.image_hosts)
            )

        return await self.body.run(submit)

    def cancel(self) -> None:
        """Stop the request, as when its client has gone. Whoever waits for it gets an error."""
        was_cancelled, self._is_cancelled = self._is_cancelled, True
        if self.running and not was_cancelled:
            self.running.handle.cancel()

    def close(self) -> None:
        self.cancel()
        for lease in self._leases:
            lease.close()
        self.body.resize(0)
        if self.running:
            self._service.add_usage(self.caller, self.running.name, self.running.counts)

    def _submit(self, lease: Lease, request: AnyRequest) -> "RunningRequest[AnyRequest]":
        request = replace(request, adapter=lease.adapter, priority=_JOB_PRIORITY if self.job else request.priority)
        running = self.running = RunningRequest(lease, request)
        if self._is_cancelled:  # while the request was being built
            running.handle.cancel()
        return running

    def _with_job_options(self, request: AnyRequest) -> AnyRequest:
        """A job's options override those of its rows."""
        if not (self.job and isinstance(request, GenerateRequest)):
            return request
        options, seed = self.job.options, self.job.seed if request.sampling.seed is None else request.sampling.seed
        sampling = replace(request.sampling, **{"seed": seed, "json_schema": options.json_schema, **options.sampling})
        constraint = sampling_constraint(sampling) or request.constraint
        return cast(AnyRequest, replace(request, sampling=sampling, constraint=constraint))


@dataclass(slots=True)  # one is made for each token, and a frozen one is slower to make
class ParsedChunk:
    """A chunk of a chat's reply, split into reasoning, content and tool calls."""

    chunk: Chunk
    events: list[ReplyEvent]
    has_tool_calls: bool  # whether the reply has a tool call so far


class RunningRequest(Generic[AnyRequest]):
    """A submitted request, with the token counts of the chunks that have been read."""

    def __init__(self, lease: Lease, request: AnyRequest) -> None:
        self.name, self.model, self.request = lease.name, lease.runner.model, request
        self.handle = lease.runner.submit(request)
        self.counts = TokenCounts(requests=1, prompt_tokens=sum(map(len, request.prompts)))
        self._unfinished, self._has_failed = len(request.prompts) * request.n, False
        self._counted: set[int] = set()
        self._parsers: dict[int, ReplyParser] = {}

    @property
    def outcome(self) -> Literal["done", "failed", "cancelled"]:
        """How it ended, once its call is closed."""
        return "failed" if self._has_failed else "cancelled" if self._unfinished else "done"

    def parse(self: "RunningRequest[GenerateRequest]", chunk: Chunk) -> ParsedChunk:
        if not (parser := self._parsers.get(chunk.index)):
            parser = self._parsers[chunk.index] = ReplyParser(self.request.reply)
        return ParsedChunk(chunk, parser.feed(chunk.text, last=chunk.finish_reason is not None), parser.calls > 0)

    async def events(self, translate: Callable[[Chunk], Iterable[Event]]) -> AsyncIterator[list[Event]]:
        """Translate the chunks as they arrive, all that are ready at a time."""

        def translate_all(chunks: list[Chunk]) -> list[Event]:
            events: list[Event] = []
            for chunk in chunks:
                self._count(chunk)
                events += translate(chunk)
            return events

        async for chunks in self._ready_chunks():
            is_large = len(chunks) > _INLINE_CHUNKS or any(chunk.prompt_logprobs for chunk in chunks)
            yield await asyncio.to_thread(translate_all, chunks) if is_large else translate_all(chunks)

    async def answer(self, translate: Callable[[list[Result]], T]) -> T:
        """Wait for an unstreamed request to end, and translate its results."""
        chunks: list[Chunk] = []

        def translate_all() -> T:
            for chunk in chunks:
                self._count(chunk)
            self._check_finished()
            return translate(join(chunks))

        while taken := await self._take():
            chunks += taken
        return await asyncio.to_thread(translate_all)

    async def _ready_chunks(self) -> AsyncIterator[list[Chunk]]:
        while chunks := await self._take():
            yield chunks
        self._check_finished()

    async def _take(self) -> list[Chunk]:
        try:
            return await self.handle.mailbox.take_async()
        except ShoalError:
            self._has_failed = True
            raise

    def _check_finished(self) -> None:
        if self._unfinished:
            raise ShoalError("the client disconnected", code="cancelled")

    def _count(self, chunk: Chunk) -> None:
        self.counts.generated_tokens += len(chunk.tokens)
        self._unfinished -= chunk.finish_reason is not None
        if chunk.index % self.request.n == 0 and chunk.index not in self._counted:
            self._counted.add(chunk.index)
            self.counts.cached_tokens += chunk.usage.cached_tokens


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
