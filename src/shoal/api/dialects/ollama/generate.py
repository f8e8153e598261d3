"""/api/chat and /api/generate"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal

from pydantic import Field
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.fields import (
    ANY_OBJECT,
    MAX_TOOLS,
    Body,
    FailFastList,
    FunctionTool,
    SamplerFields,
    Schema,
    image_part,
    text_part,
)
from shoal.api.dialects.logprobs import as_entries
from shoal.api.dialects.openai.chat import Message
from shoal.api.service import ActiveGeneration, Service, ServiceDep, new_router
from shoal.api.streaming import JsonResponse, json_line, json_line_stream
from shoal.engine.hosting.durations import idle_seconds
from shoal.engine.hosting.registry import Lease
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import MAX_LOGPROBS
from shoal.engine.requests.request import Request
from shoal.engine.requests.results import Chunk
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import Reply
from shoal.text.constraints.grammar import Constraint
from shoal.text.infill import Infill
from shoal.text.pictures.sources import data_url
from shoal.text.tokenizers.vocabulary import check_tokens

router = new_router()

Fields = dict[str, Any]


class Options(SamplerFields):
    num_predict: int = -1  # below 0 is no limit


class ModelFields(Body):
    model: str | None = None
    options: Options = Options()
    keep_alive: float | str | None = None
    priority: int = 0

    @property
    def idle_timeout(self) -> float | None:
        """`keep_alive` in seconds. It is a hint, so a malformed one is passed over."""
        return None if self.keep_alive is None else idle_seconds(self.keep_alive)

    async def load(self, service: Service) -> Lease:
        lease = await service.load(self.model)
        if (seconds := self.idle_timeout) is not None:
            lease.set_idle_timeout(seconds)
        return lease


class OllamaFields(ModelFields):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"template": ("",)}

    stream: bool = True
    format: Literal["", "json"] | Schema = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    def request(self, model: LoadedModel, prompts: Sequence[Sequence[int]]) -> Request:
        limit = None if self.options.num_predict < 0 else self.options.num_predict
        sampling = self.options.sampling(max_tokens=limit, logprobs=self.logprobs, top_logprobs=self.top_logprobs)
        schema = ANY_OBJECT if self.format == "json" else self.format
        constraint = None if isinstance(schema, str) else Constraint.from_schema(schema, "format")
        return Request(prompts, sampling, self.stream, self.priority, constraint=constraint)


def _content(text: str, images: Sequence[str]) -> str | list[Fields]:
    return [*(image_part(data_url(image)) for image in images), text_part(text)] if images else text


class OllamaMessage(Message):
    content: str = ""
    images: FailFastList[str] = Field(default=[])
    name: str | None = Field(default=None, validation_alias="tool_name")
    reasoning_content: str | None = Field(default=None, validation_alias="thinking")


class OllamaChat(OllamaFields):
    messages: FailFastList[OllamaMessage] = Field(default=[])
    tools: FailFastList[FunctionTool] = Field(default=[], max_length=MAX_TOOLS)

    def build(self, model: LoadedModel) -> tuple[Conversation, Request]:
        last = self.messages[-1]
        conversation = Conversation(
            [m.model_dump(exclude={"images"}) | {"content": _content(m.content, m.images)} for m in self.messages],
            [tool.function.tool() for tool in self.tools],
            continues=last.role == "assistant" and not last.tool_calls,
            think=self.think,
        )
        return conversation, self.request(model, [])


class OllamaGenerate(OllamaFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: FailFastList[str] = Field(default=[])
    raw: bool = False
    context: FailFastList[int] = Field(default=[])

    def build_chat(self, model: LoadedModel) -> tuple[Conversation, Request]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        question = {"role": "user", "content": _content(self.prompt, self.images)}
        conversation = Conversation([*messages, question], think=self.think)
        return conversation, self.request(model, [self._context(model)])

    def build_raw(self, model: LoadedModel) -> Request:
        if name := next((name for name in ("system", "images") if getattr(self, name)), None):
            raise RequestError(f"{name} needs the chat template, which raw leaves out; drop one of them", name)
        tokens = model.vocabulary.encode_within(self.prompt, model.ctx_size, add_special=not self.context)
        return self.request(model, [self._context(model) + tokens])

    def build_infill(self, model: LoadedModel) -> Request:
        if name := next((name for name in ("raw", "system", "images", "context") if getattr(self, name)), None):
            raise RequestError(f"suffix and {name} can't be used together; keep one", "suffix")
        layout = Infill(model.vocabulary, "suffix")
        return self.request(model, [layout.prompt(self.prompt, self.suffix, model.ctx_size)]).stopping_at(
            layout.stop_tokens
        )

    def _context(self, model: LoadedModel) -> list[int]:
        check_tokens(self.context, model.card.spec.vocabulary, "context")
        return self.context


@router.post("/api/chat")
async def chat(body: OllamaChat, service: ServiceDep) -> Response:
    def fields(reply: Reply) -> Fields:
        message: Fields = {"role": "assistant", "content": reply.content}
        for index, call in enumerate(reply.calls):
            if (values := call.parsed()) is None:  # a call with made-up arguments would be worse than none
                message["content"] += call.as_text()
            else:
                function = {"index": index, "name": call.name, "arguments": values}
                message.setdefault("tool_calls", []).append({"id": call.id, "function": function})
        return {"message": message | ({"thinking": reply.reasoning} if reply.reasoning else {})}

    responder = _Responder(body, service, fields)
    lease = await responder.load()
    return (
        await responder.respond(await service.chat(lease, body.build))
        if body.messages
        else responder.load_only_response(lease)
    )


@router.post("/api/generate")
async def generate(body: OllamaGenerate, service: ServiceDep) -> Response:
    def fields(reply: Reply) -> Fields:
        return {"response": reply.content} | ({"thinking": reply.reasoning} if reply.reasoning else {})

    responder = _Responder(body, service, fields, with_context=not body.raw)
    lease = await responder.load()
    if body.suffix:
        return await responder.respond(await service.generate(lease, body.build_infill))
    if not body.prompt and not body.images:
        return responder.load_only_response(lease)
    if body.raw or not lease.runner.model.vocabulary.config.templates:
        return await responder.respond(await service.generate(lease, body.build_raw))
    return await responder.respond(await service.chat(lease, body.build_chat))


class _Responder:
    """Times and writes the response of /api/chat or /api/generate. `fields` gives the keys in which they differ."""

    def __init__(
        self, body: OllamaFields, service: Service, fields: Callable[[Reply], Fields], *, with_context: bool = False
    ) -> None:
        self._body, self._service, self._fields, self._with_context = body, service, fields, with_context
        self._started_at = self._loaded = time.perf_counter_ns()
        self._reply = Reply()  # its text is sent as it comes, and its calls when they are whole
        self._tokens: list[int] = []

    async def load(self) -> Lease:
        lease = await self._body.load(self._service)
        self._loaded = time.perf_counter_ns()
        return lease

    def load_only_response(self, lease: Lease) -> Response:
        reason = "unload" if self._body.idle_timeout == 0 else "load"
        return JsonResponse(self._line(lease.name, Reply()) | {"done": True, "done_reason": reason})

    async def respond(self, generation: ActiveGeneration) -> Response:
        def progress(chunk: Chunk) -> Fields:
            self._reply.add(generation.parse(chunk).events)
            self._tokens += chunk.tokens
            ready = Reply(self._reply.content, self._reply.reasoning, self._reply.calls if chunk.finish_reason else [])
            self._reply.content = self._reply.reasoning = ""
            logprobs = {"logprobs": as_entries(generation.model.vocabulary, chunk.logprobs)} if chunk.logprobs else {}
            return self._line(generation.name, ready) | logprobs

        def encode(chunk: Chunk) -> Iterator[bytes]:
            yield json_line(progress(chunk))
            if chunk.finish_reason:
                yield json_line(self._line(generation.name, Reply()) | self._final_fields(generation, chunk))

        if not self._body.stream:
            return await generation.respond(
                lambda results: progress(results[0]) | self._final_fields(generation, results[0])
            )
        pieces = generation.encoded(encode)
        return json_line_stream(pieces, lambda error: json_line(self._service.error_body(error)))

    def _line(self, name: str, reply: Reply) -> Fields:
        return {"model": name, "created_at": datetime.now(UTC), **self._fields(reply), "done": False}

    def _final_fields(self, generation: ActiveGeneration, last: Chunk) -> Fields:
        return {
            "done": True,
            "done_reason": last.finish_reason,
            **({"context": [*generation.request.prompts[0], *self._tokens]} if self._with_context else {}),
            "total_duration": time.perf_counter_ns() - self._started_at,
            "load_duration": self._loaded - self._started_at,
            "prompt_eval_count": last.usage.prompt_tokens,
            "prompt_eval_duration": int(last.usage.prompt_seconds * 1e9),
            "eval_count": last.usage.completion_tokens,
            # Clients divide by it.
            "eval_duration": max(1, int(last.usage.completion_seconds * 1e9)),
        }
