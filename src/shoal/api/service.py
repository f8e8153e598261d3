"""What the dialects use of the engine. Anything slow runs on a worker thread, never on the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends
from fastapi import Request as HttpRequest

from shoal._errors import ShoalError
from shoal.api.bodies import BodyShare
from shoal.api.errors import ApiError, as_api_error
from shoal.api.middleware import CLIENT_CLOSED_REQUEST, JsonRoute, RequestContext
from shoal.api.streaming import JsonResponse
from shoal.engine.hosting.registry import Lease, Registry
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.prompts import chat_request
from shoal.engine.requests.request import Request, RequestHandle
from shoal.engine.requests.results import Chunk, Result, join
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import ReplyEvent, ReplyFormat, ReplyParser

T = TypeVar("T")

_JOB_PRIORITY = 1 << 62  # lower goes first, so batch jobs yield to interactive requests


def new_router() -> APIRouter:
    return APIRouter(route_class=JsonRoute, default_response_class=JsonResponse)


@dataclass(slots=True)  # one is made for each token, and a frozen one is slower to make
class ParsedChunk:
    """A chunk of a chat's reply, split into reasoning, content and tool calls."""

    chunk: Chunk
    events: list[ReplyEvent]
    has_tool_calls: bool  # whether the reply has a tool call so far


class ActiveGeneration:
    """A running request, with the token counts of the chunks that have been read."""

    def __init__(
        self, name: str, model: LoadedModel, request: Request, handle: RequestHandle, context: RequestContext
    ) -> None:
        self.name, self.model, self.request = name, model, request
        self.format = ReplyFormat()
        self.context = context
        self._handle = handle
        self._unfinished = len(request.prompts) * request.sampling.n
        self._counted: set[int] = set()
        self._parsers: defaultdict[int, ReplyParser] = defaultdict(lambda: ReplyParser(self.format))
        context.model, context.prompt_tokens = name, sum(map(len, request.prompts))
        context.cleanup.callback(self._record_if_cancelled)

    async def _ready_chunks(self) -> AsyncIterator[list[Chunk]]:
        """All chunks that are ready, each time that there are some."""
        try:
            while chunks := await self._handle.mailbox.take_async():
                yield chunks
        except ShoalError:
            self.context.outcome = "failed"
            raise
        if self._unfinished:
            raise ApiError(CLIENT_CLOSED_REQUEST, "the client disconnected")

    def _record_if_cancelled(self) -> None:
        """Runs at clean-up, because a streaming response stops reading chunks as soon as its client disconnects."""
        if self._unfinished and not self.context.outcome:
            self.context.outcome = "cancelled"

    def _count(self, chunk: Chunk) -> None:
        self.context.completion_tokens += len(chunk.tokens)
        self._unfinished -= chunk.finish_reason is not None
        if chunk.index % self.request.sampling.n == 0 and chunk.index not in self._counted:
            self._counted.add(chunk.index)
            self.context.cached_tokens += chunk.usage.cached_tokens

    def parse(self, chunk: Chunk) -> ParsedChunk:
        parser = self._parsers[chunk.index]
        return ParsedChunk(chunk, parser.feed(chunk.text, last=chunk.finish_reason is not None), parser.calls > 0)

    async def encoded(self, encode: Callable[[Chunk], Iterable[bytes]]) -> AsyncGenerator[bytes]:
        """The stream's bytes, with all that is ready in one piece."""

        def encode_all(chunks: list[Chunk]) -> bytes:
            pieces: list[bytes] = []
            for chunk in chunks:
                self._count(chunk)
                pieces += encode(chunk)
            return b"".join(pieces)

        scores_prompt = self.request.sampling.prompt_logprobs
        async for chunks in self._ready_chunks():
            is_large = len(chunks) > 64 or (scores_prompt and any(chunk.prompt_logprobs for chunk in chunks))
            yield await asyncio.to_thread(encode_all, chunks) if is_large else encode_all(chunks)

    async def respond(self, build: Callable[[list[Result]], Any]) -> JsonResponse:
        """Wait for the end, and answer with what `build` makes of the results."""

        def gather(chunks: list[Chunk]) -> list[Result]:
            for chunk in chunks:
                self._count(chunk)
            return join(chunks)

        results: list[Result] = []
        async for chunks in self._ready_chunks():  # once, as an unstreamed request's chunks all come at its end
            results = await asyncio.to_thread(gather, chunks)
        return await asyncio.to_thread(lambda: JsonResponse(build(results)))


class Service:
    """One HTTP request's access to the models. Its leases and generations are released when the response ends."""

    def __init__(self, http: HttpRequest) -> None:
        self.registry: Registry = http.app.state.registry
        self.image_hosts: Sequence[str] = http.app.state.access.image_hosts
        self._http = http
        self._context: RequestContext = http.scope["shoal.context"]

    async def load(self, name: str | None) -> Lease:
        name = await asyncio.to_thread(self.registry.resolve, name)
        lease = self.registry.lease(name, is_background=self._context.is_job)
        self._context.cleanup.callback(lease.close)
        if not lease.runner.loaded.done():
            await asyncio.wrap_future(lease.runner.loaded)
        lease.runner.loaded.result()
        return lease

    async def prepare(self, work: Callable[[], T]) -> T:
        """Do what renders or tokenises the request's body."""
        share: BodyShare = self._http.scope["shoal.body"]
        return await share.run(work)

    async def generate(self, lease: Lease, build: Callable[[LoadedModel], Request]) -> ActiveGeneration:
        """Start a request, which is cancelled if the client disconnects."""
        runner = lease.runner

        def submit() -> tuple[Request, RequestHandle]:
            request = replace(build(runner.model), adapter=lease.adapter)
            request = replace(request, priority=_JOB_PRIORITY) if self._context.is_job else request
            return request, runner.submit(request)

        request, handle = await self.prepare(submit)
        self._context.cleanup.callback(handle.cancel)
        self._context.cleanup.callback(asyncio.create_task(self._cancel_on_disconnect(handle)).cancel)
        return ActiveGeneration(lease.name, runner.model, request, handle, self._context)

    async def chat(
        self, lease: Lease, build: Callable[[LoadedModel], tuple[Conversation, Request]]
    ) -> ActiveGeneration:
        """Start a reply. `build` gives the conversation and the base request of `chat_request`."""
        reply_format = ReplyFormat()

        def build_request(model: LoadedModel) -> Request:
            nonlocal reply_format
            request, reply_format = chat_request(model, *build(model), self.image_hosts)
            return request

        generation = await self.generate(lease, build_request)
        generation.format = reply_format
        return generation

    def error_body(self, error: ShoalError) -> dict[str, Any]:
        return as_api_error(error).body(self._http.scope["path"])

    async def ticks(self, seconds: float) -> AsyncIterator[None]:
        """Yield every `seconds`, until the client disconnects or the server starts to shut down."""
        disconnected = asyncio.create_task(self._wait_for_disconnect())
        self._context.cleanup.callback(disconnected.cancel)
        while not disconnected.done() and not self._http.app.state.is_draining():
            yield
            await asyncio.wait([disconnected], timeout=seconds)

    async def _wait_for_disconnect(self) -> None:
        while (await self._http.receive())["type"] != "http.disconnect":
            pass

    async def _cancel_on_disconnect(self, handle: RequestHandle) -> None:
        await self._wait_for_disconnect()
        handle.cancel()


async def _service(http: HttpRequest) -> Service:
    return Service(http)


ServiceDep = Annotated[Service, Depends(_service)]
