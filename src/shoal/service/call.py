"""One call to the service: who makes it, the model that it leases, and the request that it runs.

An endpoint is a function from a body and a `Call` to a JSON value or an `EventStream`. HTTP routes and jobs call the
same functions. Anything slow runs on a worker thread, never on the event loop.
"""

import asyncio
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar, cast

from shoal._errors import ShoalError, Spelling
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import chat_request, with_chat_options
from shoal.engine.request import GenerateRequest, Purpose, Request, sampling_constraint
from shoal.engine.results import Chunk, Result, join
from shoal.engine.scheduling.fairness import Sender
from shoal.options import SERVER_FLAGS, JobOptions
from shoal.service.bodies import BodyShare
from shoal.service.callers import Account, Caller, Ticket, TokenCounts
from shoal.service.errors import ErrorReply, error_reply, logged_cause
from shoal.service.registry import Lease, Models
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import ReplyEvent, ReplyParser

T = TypeVar("T")
AnyRequest = TypeVar("AnyRequest", bound=Request)

Event = dict[str, Any]

_JOB_PRIORITY = 1 << 62  # lower goes first, so jobs yield to interactive requests
_INLINE_CHUNKS = 64  # more are turned into events on a worker thread


class Scheduling(Protocol):
    """The fields of a body that say which model runs it, when, and with which cache."""

    purpose: ClassVar[Purpose]
    model: str | None
    priority: int
    cache_prompt: bool
    cache_salt: str

    @property
    def user_name(self) -> str: ...


@dataclass(frozen=True)
class JobRow:
    """What a job adds to the request of one of its rows."""

    options: JobOptions
    seed: int  # for a request that has none
    question_version: int  # of the prompt that asks for a label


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
        self.accounts: dict[str, Account] = {}  # by key name

    def account_of(self, caller: Caller) -> Account:
        return self.accounts.get(caller.key_name) or self.accounts.setdefault(caller.key_name, Account())


class Call:
    """One caller's access to the models, for one request. Closing it cancels the request and releases the model."""

    def __init__(self, service: Service, caller: Caller, job: JobRow | None = None) -> None:
        self.caller, self.job, self.image_hosts = caller, job, service.image_hosts
        self._service, self._account, self._ticket = service, service.account_of(caller), Ticket(is_job=bool(job))
        self.body = BodyShare(self._account.bodies)
        self.running: RunningRequest[Any] | None = None
        self.cause: dict[str, str] = {}  # of its failure, for the log
        self._scheduling: Scheduling | None = None
        self._leases: list[Lease] = []
        self._is_cancelled = False

    @property
    def job_system(self) -> str | None:
        """The system message that a job gives each of its rows."""
        return self.job.options.system if self.job else None

    async def load(self, name: str | None, purpose: Purpose = "generate") -> Lease:
        """Lease a model until the call ends, and wait for it to load."""
        models, caller = self._service.models, self.caller
        if not caller.may_load:
            raise ShoalError(
                "this would load a model, and another site's page may have sent the request; "
                "send it from a program such as curl, or start the server with `api_key`",
                code="forbidden",
            )
        self._account.open(self._ticket, caller)
        name = await self.body.run(partial(models.resolve, name, caller, purpose))
        self._leases.append(lease := models.lease(name, caller.key_name, is_background=bool(self.job)))
        if not lease.runner.loaded.done():
            await asyncio.wrap_future(lease.runner.loaded)
        lease.runner.loaded.result()
        return lease

    async def load_for(self, body: Scheduling) -> Lease:
        """Lease the model of a request that will run. This must come before `start` or `start_chat`."""
        self._scheduling = body
        return await self.load(body.model, body.purpose)

    async def start(self, lease: Lease, build: Callable[[LoadedModel], AnyRequest]) -> "RunningRequest[AnyRequest]":
        """Submit the request that `build` makes, which it does on a worker thread."""
        return await self.body.run(lambda: self._submit(lease, self._with_job_options(build(lease.runner.model))))

    async def start_chat(
        self, lease: Lease, build: Callable[[LoadedModel], tuple[Conversation, GenerateRequest]]
    ) -> "RunningRequest[GenerateRequest]":
        """Start a reply. `build` gives the conversation, and the base request of `chat_request`."""

        def submit() -> RunningRequest[GenerateRequest]:
            conversation, base = build(model := lease.runner.model)
            conversation = with_chat_options(conversation, self.job.options) if self.job else conversation
            return self._submit(
                lease, chat_request(model, conversation, self._with_job_options(base), self.image_hosts)
            )

        return await self.body.run(submit)

    def cancel(self) -> None:
        """Stop the request, as when its client has gone. Whoever waits for it gets an error."""
        was_cancelled, self._is_cancelled = self._is_cancelled, True
        if self.running and not was_cancelled:
            self.running.handle.cancel()

    def fail(self, error: Exception, spelling: Spelling = SERVER_FLAGS) -> ErrorReply:
        """Note an error for the log, and return what the caller may read of it."""
        self.cause, reply = logged_cause(error), error_reply(error, spelling)
        return replace(reply, message=self._service.models.without_paths(reply.message))

    def close(self) -> None:
        self.cancel()
        for lease in self._leases:
            lease.close()
        self._account.close(self._ticket, self.caller)
        self.body.resize(0)
        if running := self.running:
            running.counts.generated_tokens = running.handle.trace.generated_tokens  # read by the client or not
            self._account.add_usage(running.name, running.counts)

    def _submit(self, lease: Lease, request: AnyRequest) -> "RunningRequest[AnyRequest]":
        tokens, choices = sum(map(len, request.prompts)), len(request.prompts) * request.n
        self._account.reserve(self._ticket, self.caller, tokens, choices)
        running = self.running = RunningRequest(lease, self._scheduled(replace(request, adapter=lease.adapter)))
        self._ticket.trace = running.handle.trace
        if self._is_cancelled:  # while the request was being built
            running.handle.cancel()
        return running

    def _scheduled(self, request: AnyRequest) -> AnyRequest:
        """Only an admin goes ahead of other keys. Any other's negative priority orders that key's own requests."""
        body, caller = self._scheduling, self.caller
        assert body
        asked = _JOB_PRIORITY if self.job else body.priority
        priority = asked if caller.is_admin else max(asked, 0)
        sender = Sender(caller.key_name, body.user_name, asked - priority, caller.cache_owner, body.cache_salt)
        return replace(request, priority=priority, sender=sender, uses_cache=body.cache_prompt)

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
    consumed: int  # the characters of the reply that are parsed so far


class RunningRequest(Generic[AnyRequest]):
    """A submitted request, with the token counts of the chunks that have been read."""

    def __init__(self, lease: Lease, request: AnyRequest) -> None:
        self.name, self.model, self.request = lease.name, lease.runner.model, request
        self.handle = lease.runner.submit(request)
        self.counts = TokenCounts(requests=1, prompt_tokens=sum(map(len, request.prompts)))
        self._unfinished, self._has_failed = len(request.prompts) * request.n, False
        self.accepted_prediction_tokens = self.rejected_prediction_tokens = 0  # of the choices that have ended
        self._counted: set[int] = set()
        self._parsers: dict[int, ReplyParser] = {}

    @property
    def outcome(self) -> Literal["done", "failed", "cancelled"]:
        """How it ended, once its call is closed."""
        return "failed" if self._has_failed else "cancelled" if self._unfinished else "done"

    def parse(self: "RunningRequest[GenerateRequest]", chunk: Chunk) -> ParsedChunk:
        if not (parser := self._parsers.get(chunk.index)):
            parser = self._parsers[chunk.index] = ReplyParser(self.request.reply)
        events = parser.feed(chunk.text, last=chunk.finish_reason is not None)
        return ParsedChunk(chunk, events, parser.calls > 0, parser.consumed)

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
        if chunk.finish_reason:
            self._unfinished -= 1
            self.accepted_prediction_tokens += chunk.usage.accepted_prediction_tokens
            self.rejected_prediction_tokens += chunk.usage.rejected_prediction_tokens
        if chunk.index % self.request.n == 0 and chunk.index not in self._counted:
            self._counted.add(chunk.index)
            self.counts.cached_tokens += chunk.usage.cached_tokens


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
