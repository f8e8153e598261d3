"""What the dialects use of the engine. Anything slow runs on a worker thread, never on the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends
from fastapi import Request as HttpRequest

from shoal._errors import ShoalError
from shoal.api.errors import Failure, as_failure
from shoal.api.middleware import HUNG_UP, JsonRoute, RequestContext
from shoal.api.streaming import Json
from shoal.engine.hosting.loading import LoadedModel
from shoal.engine.hosting.registry import Lease, Registry
from shoal.engine.requests.prompts import encode_chat
from shoal.engine.requests.request import Request, RequestHandle, check_purpose
from shoal.engine.requests.results import Chunk, Result, Usage, join
from shoal.text.chat.conversation import ChatPrompt, Conversation
from shoal.text.chat.replies import Event, ReplyFormat, ReplyParser
from shoal.text.pictures import Picture

_JOB_PRIORITY = 1 << 62


def new_router() -> APIRouter:
    return APIRouter(route_class=JsonRoute, default_response_class=Json)


@dataclass(frozen=True, slots=True)
class Delta:
    """A chunk of a chat's reply, parsed."""

    chunk: Chunk
    events: list[Event]
    called: bool  # whether the reply has a tool call so far


class Generation:
    """A running request, with the token counts of the chunks that have been read."""

    def __init__(
        self, name: str, model: LoadedModel, request: Request, handle: RequestHandle, visit: RequestContext
    ) -> None:
        self.name, self.model, self.request = name, model, request
        self.format = ReplyFormat(thinking=None)
        self.visit = visit
        self._handle = handle
        self._unfinished = len(request.prompts) * request.sampling.n
        self._counted: set[int] = set()
        self._parsers: defaultdict[int, ReplyParser] = defaultdict(lambda: ReplyParser(self.format))
        visit.model, visit.prompt_tokens = name, sum(map(len, request.prompts))

    async def _batches(self) -> AsyncIterator[list[Chunk]]:
        """All chunks that are ready, each time that there are some."""
        try:
            while chunks := await self._handle.mailbox.take_async():
                yield chunks
        except ShoalError:
            self.visit.outcome = "failed"
            raise
        if self._unfinished:
            self.visit.outcome = "cancelled"
            raise Failure(HUNG_UP, "the client hung up")

    def _count(self, chunk: Chunk) -> None:
        self.visit.completion_tokens += len(chunk.tokens)
        self._unfinished -= chunk.finish_reason is not None
        if chunk.index % self.request.sampling.n == 0 and chunk.index not in self._counted:
            self._counted.add(chunk.index)
            self.visit.cached_tokens += chunk.usage.cached_tokens

    def parse(self, chunk: Chunk) -> Delta:
        parser = self._parsers[chunk.index]
        return Delta(chunk, parser.feed(chunk.text, last=chunk.finish_reason is not None), parser.calls > 0)

    async def encoded(self, encode: Callable[[Chunk], Iterable[bytes]]) -> AsyncGenerator[bytes]:
        """The stream's bytes, with all that is ready in one piece."""

        def encode_all(chunks: list[Chunk]) -> bytes:
            pieces: list[bytes] = []
            for chunk in chunks:
                self._count(chunk)
                pieces += encode(chunk)
            return b"".join(pieces)

        async for chunks in self._batches():
            is_large = len(chunks) > 64 or any(chunk.prompt_logprobs for chunk in chunks)
            yield await asyncio.to_thread(encode_all, chunks) if is_large else encode_all(chunks)

    async def respond(self, build: Callable[[list[Result]], Any]) -> Json:
        """Wait for the end, and answer with what `build` makes of the results."""

        def gather(chunks: list[Chunk]) -> list[Result]:
            for chunk in chunks:
                self._count(chunk)
            return join(chunks)

        results: list[Result] = []
        async for chunks in self._batches():  # once, as an unstreamed request's chunks all come at its end
            results = await asyncio.to_thread(gather, chunks)
        return await asyncio.to_thread(lambda: Json(build(results)))


class Service:
    """One HTTP request's way to the models. What it takes is given back when the response has ended."""

    def __init__(self, http: HttpRequest) -> None:
        self.registry: Registry = http.app.state.registry
        self._http = http
        self._visit: RequestContext = http.scope["shoal.visit"]

    async def load(self, name: str | None) -> Lease:
        name = await asyncio.to_thread(self.registry.resolve, name)
        lease = self.registry.lease(name, is_background=self._visit.is_job)
        self._visit.cleanup.callback(lease.close)
        if not lease.runner.loaded.done():
            await asyncio.wrap_future(lease.runner.loaded)
        lease.runner.loaded.result()
        return lease

    async def generate(self, lease: Lease, build: Callable[[LoadedModel], Request]) -> Generation:
        """Start a request, which is cancelled if the client hangs up."""
        runner = lease.runner

        def submit() -> tuple[Request, RequestHandle]:
            request = build(runner.model)
            request = replace(request, priority=_JOB_PRIORITY) if self._visit.is_job else request
            return request, runner.submit(request)

        request, handle = await asyncio.to_thread(submit)
        self._visit.cleanup.callback(handle.cancel)
        self._visit.cleanup.callback(asyncio.create_task(self._cancel_on_hang_up(handle)).cancel)
        return Generation(runner.name, runner.model, request, handle, self._visit)

    async def chat(self, lease: Lease, build: Callable[[LoadedModel], tuple[Conversation, Request]]) -> Generation:
        """Start a reply. The request's prompts, if any, are tokens that go before the conversation's."""
        formats = []

        def render(model: LoadedModel) -> Request:
            check_purpose(model, embeds=False)
            conversation, request = build(model)
            prompt = replace(conversation, answer=request.constraint).prompt(model.vocabulary)
            formats.append(prompt.reply)
            tokens, pictures = self.encode(prompt, model)
            return replace(
                request,
                prompts=[[*(token for before in request.prompts for token in before), *tokens]],
                pictures=[pictures],
                constraint=prompt.constraint,
                starts_text=not conversation.continues,
            )

        generation = await self.generate(lease, render)
        generation.format = formats[0]
        return generation

    def encode(self, prompt: ChatPrompt, model: LoadedModel) -> tuple[list[int], list[Picture]]:
        return encode_chat(prompt, model, self._http.app.state.access.image_hosts)

    def error_body(self, error: ShoalError) -> dict[str, Any]:
        return as_failure(error).body(self._http.scope["path"])

    async def ticks(self, seconds: float) -> AsyncIterator[None]:
        """For a stream with no end of its own: until the client hangs up or the server starts to drain."""
        hung_up = asyncio.create_task(self._hang_up())
        self._visit.cleanup.callback(hung_up.cancel)
        while not hung_up.done() and not self._http.app.state.is_draining():
            yield
            await asyncio.wait([hung_up], timeout=seconds)

    async def _hang_up(self) -> None:
        while (await self._http.receive())["type"] != "http.disconnect":
            pass

    async def _cancel_on_hang_up(self, handle: RequestHandle) -> None:
        await self._hang_up()
        handle.cancel()


async def _service(http: HttpRequest) -> Service:
    return Service(http)


Serving = Annotated[Service, Depends(_service)]


def timings(usage: Usage) -> dict[str, float]:
    """As llama-server reports them."""
    computed = usage.prompt_tokens - usage.cached_tokens
    # The first token comes with the prompt.
    decoded = max(usage.completion_tokens - 1, 0)
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": usage.prompt_seconds * 1e3,
        "prompt_per_second": computed / usage.prompt_seconds if usage.prompt_seconds else 0.0,
        "predicted_n": usage.completion_tokens,
        "predicted_ms": usage.completion_seconds * 1e3,
        "predicted_per_second": decoded / usage.completion_seconds if usage.completion_seconds else 0.0,
    }
