"""Ollama's API: chatting, generating, and the lists of models. Its embeddings are in `embeddings`."""

import hashlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from shoal._errors import RequestError
from shoal.catalog.listing import ModelCard, describe_model
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import count_tokens, prompt_room, truncated
from shoal.engine.request import GenerateRequest
from shoal.engine.results import Chunk
from shoal.engine.runner import Runner
from shoal.models.spec import PooledEmbedding
from shoal.options import parse_duration
from shoal.options.sampling import MAX_LOGPROBS
from shoal.service.call import Call, Event, EventStream, RunningRequest
from shoal.service.dialects.demands import CHAT_REPLY, NeutralValues
from shoal.service.dialects.fields import (
    ANY_OBJECT,
    MAX_TOOLS,
    Body,
    FailFastList,
    SamplerFields,
    SchedulingFields,
    Schema,
    image_part,
    text_part,
    tokenise,
)
from shoal.service.dialects.logprobs import ContentLogprobs
from shoal.service.dialects.openai.chat import Message
from shoal.service.dialects.openai.tools import ChatTool, Toolbox, ToolChoice
from shoal.service.registry import Lease, Registry
from shoal.text.chat.capabilities import can_think
from shoal.text.chat.conversation import Conversation
from shoal.text.chat.replies import ParsedReply
from shoal.text.constraints.constraint import Constraint
from shoal.text.infill import Infill, can_infill
from shoal.text.picture_source import data_url
from shoal.text.tokenizers.tokenizer import read_vocabulary
from shoal.text.tokenizers.vocabulary import check_tokens

Fields = dict[str, Any]
# Clients compare this with the Ollama release that brought a feature, so it is Ollama's number and not Shoal's.
_OLLAMA_VERSION = "0.13.0"
_NEVER = datetime(2318, 1, 1, tzinfo=UTC)  # for a model with no idle timeout


class ModelFields(SchedulingFields):
    keep_alive: float | str | None = None

    @property
    def idle_timeout(self) -> float | None:
        """`keep_alive` in seconds. It is a hint, so it is passed over if it is malformed or not an admin's."""
        return None if self.keep_alive is None else parse_duration(self.keep_alive)

    async def load(self, call: Call, registry: Registry) -> Lease:
        lease = await call.load_for(self)
        if call.caller.is_admin and (seconds := self.idle_timeout) is not None:
            registry.set_idle_timeout(lease.runner.name, seconds)
        return lease


class OllamaFields(SamplerFields, ModelFields):
    neutral_values: ClassVar[NeutralValues] = {
        **CHAT_REPLY,
        **dict.fromkeys(("width", "height", "steps"), (0,)),  # of a picture to generate
        "_debug_render_only": (False,),
    }

    options: SamplerFields = SamplerFields()
    stream: bool = True
    truncate: bool = False  # Ollama's default is true, and it drops turns without a sign
    chat_template_kwargs: dict[str, Any] = Field(default={})
    format: Literal["", "json"] | Schema = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)

    @model_validator(mode="after")
    def _adopt_options(self) -> Self:
        """Ollama has the sampler's fields in `options`, and some clients put them beside it."""
        for name in self.options.model_fields_set:
            setattr(self, name, getattr(self.options, name))
        return self

    def request(self, model: LoadedModel, prompts: Sequence[Sequence[int]]) -> GenerateRequest:
        schema = ANY_OBJECT if self.format == "json" else self.format
        constraint = None if isinstance(schema, str) else Constraint.from_schema(schema, "format")
        scores: Fields = {"logprobs": self.logprobs, "top_logprobs": self.top_logprobs}
        return self.generation(model, prompts, streamed=self.stream, constraint=constraint, **scores)


def _content(text: str, images: Sequence[str]) -> str | list[Fields]:
    return [*(image_part(data_url(image)) for image in images), text_part(text)] if images else text


class OllamaMessage(Message):
    content: str = ""
    images: FailFastList[str] = Field(default=[])
    name: str | None = Field(default=None, validation_alias="tool_name")
    reasoning_content: str | None = Field(default=None, validation_alias="thinking")


class OllamaChat(OllamaFields):
    messages: FailFastList[OllamaMessage] = Field(default=[])
    tools: FailFastList[ChatTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    def build(self, model: LoadedModel, image_hosts: Collection[str]) -> tuple[Conversation, GenerateRequest]:
        last = self.messages[-1]
        conversation = Conversation(
            [m.model_dump(exclude={"images"}) | {"content": _content(m.content, m.images)} for m in self.messages],
            parallel_calls=self.parallel_tool_calls,
            continues=last.role == "assistant" and not last.tool_calls,
            think=self.think,
            variables=self.chat_template_kwargs,
        )
        conversation = Toolbox(self.tools).offer(conversation, self.tool_choice)
        if self.truncate:
            count = partial(count_tokens, model, image_hosts=image_hosts)
            conversation = truncated(conversation, prompt_room(model, self.token_limit()), count)
        return conversation, self.request(model, [])


class OllamaGenerate(OllamaFields):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: FailFastList[str] = Field(default=[])
    raw: bool = False
    context: FailFastList[int] = Field(default=[])

    def build_chat(self, model: LoadedModel, image_hosts: Collection[str]) -> tuple[Conversation, GenerateRequest]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        question = {"role": "user", "content": _content(self.prompt, self.images)}
        conversation = Conversation([*messages, question], think=self.think, variables=self.chat_template_kwargs)
        length = count_tokens(model, conversation, image_hosts) if self.truncate else 0
        return conversation, self.request(model, [self._context(model, length)])

    def build_raw(self, model: LoadedModel) -> GenerateRequest:
        if name := next((name for name in ("system", "images") if getattr(self, name)), None):
            raise RequestError(f"{name} needs the chat template, which raw leaves out; drop one of them", name)
        (tokens,) = tokenise(model, [self.prompt], 1, add_special=not self.context)
        return self.request(model, [[*self._context(model, len(tokens)), *tokens]])

    def build_infill(self, model: LoadedModel) -> GenerateRequest:
        if name := next((name for name in ("raw", "system", "images", "context") if getattr(self, name)), None):
            raise RequestError(f"suffix and {name} can't be used together; keep one", "suffix")
        layout = Infill(model.vocabulary, "suffix")
        return self.request(model, [layout.prompt(self.prompt, self.suffix, model.ctx_size)]).stopping_at(
            layout.stop_tokens
        )

    def _context(self, model: LoadedModel, prompt_length: int) -> list[int]:
        """The tokens of the earlier turns. With `truncate`, the oldest go but for BOS, to make room for the prompt."""
        check_tokens(self.context, model.card.spec.vocabulary, "context")
        excess = len(self.context) + prompt_length - prompt_room(model, self.token_limit())
        if not self.truncate or excess <= 0:
            return self.context
        kept = int(self.context[:1] == [model.vocabulary.bos])
        return self.context[:kept] + self.context[kept + excess :]


async def chat(body: OllamaChat, call: Call, registry: Registry) -> Any:
    def fields(reply: ParsedReply) -> Fields:
        message: Fields = {"role": "assistant", "content": reply.content}
        for index, tool_call in enumerate(reply.calls):
            if (values := tool_call.parsed()) is None:  # a call with made-up arguments would be worse than none
                message["content"] += tool_call.as_text()
            else:
                function = {"index": index, "name": tool_call.name, "arguments": values}
                message.setdefault("tool_calls", []).append({"id": tool_call.id, "function": function})
        return {"message": message | ({"thinking": reply.reasoning} if reply.reasoning else {})}

    responder = _Responder(body, fields)
    lease = await responder.load(call, registry, has_prompt=bool(body.messages))
    if not body.messages:
        return responder.load_only_response(lease)
    return await responder.respond(await call.start_chat(lease, partial(body.build, image_hosts=call.image_hosts)))


async def generate(body: OllamaGenerate, call: Call, registry: Registry) -> Any:
    def fields(reply: ParsedReply) -> Fields:
        return {"response": reply.content} | ({"thinking": reply.reasoning} if reply.reasoning else {})

    responder = _Responder(body, fields, with_context=not body.raw)
    lease = await responder.load(call, registry, has_prompt=bool(body.prompt or body.images or body.suffix))
    if body.suffix:
        return await responder.respond(await call.start(lease, body.build_infill))
    if not body.prompt and not body.images:
        return responder.load_only_response(lease)
    if body.raw or not lease.runner.model.vocabulary.config.templates:
        return await responder.respond(await call.start(lease, body.build_raw))
    return await responder.respond(await call.start_chat(lease, partial(body.build_chat, image_hosts=call.image_hosts)))


class _Responder:
    """Times and writes the response of /api/chat or /api/generate. `fields` gives the keys in which they differ."""

    def __init__(
        self, body: OllamaFields, fields: Callable[[ParsedReply], Fields], *, with_context: bool = False
    ) -> None:
        self._body, self._fields, self._with_context = body, fields, with_context
        self._started_at = self._loaded = time.perf_counter_ns()
        self._reply = ParsedReply()  # its text is sent as it comes, and its calls when they are whole
        self._tokens: list[int] = []

    async def load(self, call: Call, registry: Registry, *, has_prompt: bool) -> Lease:
        if self._body.idle_timeout == 0 and not has_prompt:
            call.caller.check_admin("unload a model")
        lease = await self._body.load(call, registry)
        self._loaded = time.perf_counter_ns()
        return lease

    def load_only_response(self, lease: Lease) -> Any:
        reason = "unload" if self._body.idle_timeout == 0 else "load"
        return self._line(lease.name, ParsedReply()) | {"done": True, "done_reason": reason}

    async def respond(self, running: RunningRequest[GenerateRequest]) -> Any:
        logprobs = ContentLogprobs(running.model.vocabulary, running.request)

        def progress(chunk: Chunk) -> Fields:
            parsed = running.parse(chunk)
            self._reply.add(parsed.events)
            self._tokens += chunk.tokens
            ready = ParsedReply(
                self._reply.content, self._reply.reasoning, self._reply.calls if chunk.finish_reason else []
            )
            self._reply.content = self._reply.reasoning = ""
            entries = logprobs.add(parsed)
            return self._line(running.name, ready) | ({"logprobs": entries} if entries else {})

        def events(chunk: Chunk) -> Iterator[Event]:
            yield (progress(chunk))
            if chunk.finish_reason:
                yield (self._line(running.name, ParsedReply()) | self._final_fields(running, chunk))

        if not self._body.stream:
            return await running.answer(lambda results: progress(results[0]) | self._final_fields(running, results[0]))
        return EventStream(running.events(events), "lines")

    def _line(self, name: str, reply: ParsedReply) -> Fields:
        return {"model": name, "created_at": datetime.now(UTC), **self._fields(reply), "done": False}

    def _final_fields(self, running: RunningRequest[GenerateRequest], last: Chunk) -> Fields:
        return {
            "done": True,
            "done_reason": last.finish_reason,
            **({"context": [*running.request.prompts[0], *self._tokens]} if self._with_context else {}),
            "total_duration": time.perf_counter_ns() - self._started_at,
            "load_duration": self._loaded - self._started_at,
            "prompt_eval_count": last.usage.prompt_tokens,
            "prompt_eval_duration": int(last.usage.prompt_seconds * 1e9),
            "eval_count": last.usage.completion_tokens,
            # Clients divide by it.
            "eval_duration": max(1, int(last.usage.completion_seconds * 1e9)),
        }


class Show(Body):
    model: str | None = Field(default=None, validation_alias=AliasChoices("model", "name"))


async def version() -> dict[str, str]:
    return {"version": _OLLAMA_VERSION}


def tags(registry: Registry) -> dict[str, Any]:
    return {"models": [_model(name, card) for name, card in registry.cards().items()]}


async def ps(registry: Registry) -> dict[str, Any]:
    return {"models": [_loaded_model(registry, runner) for runner in registry.runners()]}


def show(body: Show, call: Call, registry: Registry) -> dict[str, Any]:
    name = registry.resolve(body.model, call.caller)
    path = registry.names.downloaded_path(name)
    card, template = describe_model(path), registry.names.options(name).chat_template
    vocabulary = read_vocabulary(open_checkpoint(path))
    template = template or vocabulary.config.templates.get("default", "")
    spec = card.spec
    shape = {
        "context_length": spec.context,
        "embedding_length": spec.width,
        "block_count": spec.layers,
        "feed_forward_length": spec.mlp_width,
        "attention.head_count": spec.heads,
        "attention.head_count_kv": spec.kv_heads,
        "vocab_size": spec.vocabulary,
    }
    general = {"general.architecture": spec.architecture, "general.parameter_count": card.parameters}
    capabilities = {"completion": spec.generates, "tools": template, "thinking": can_think(template)}
    capabilities |= {"vision": bool(spec.pictures), "embedding": isinstance(spec.readout, PooledEmbedding)}
    capabilities["insert"] = spec.generates and can_infill(vocabulary)
    return {
        "modelfile": "",
        "parameters": "",
        "template": template,
        "details": _details(card),
        "model_info": general | {f"{spec.architecture}.{key}": value for key, value in shape.items()},
        "capabilities": [name for name, has in capabilities.items() if has],
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
    }


def _model(name: str, card: ModelCard) -> dict[str, Any]:
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(card.modified, UTC),
        "size": card.size,
        # It tells models and their revisions apart; it is not a checksum of the weights.
        "digest": hashlib.sha256(f"{name} {card.modified}".encode()).hexdigest(),
        "details": _details(card),
    }


def _loaded_model(registry: Registry, runner: Runner) -> dict[str, Any]:
    model, stats, left = runner.model, runner.stats, registry.seconds_left(runner.name)
    return _model(runner.name, model.card) | {
        "expires_at": _NEVER if left == math.inf else datetime.now(UTC) + timedelta(seconds=left),
        "size_vram": 0,
        "context_length": model.ctx_size,
        # The rest are Shoal's own, for `shoal ps`.
        "aliases": [alias for alias, name in registry.names.aliases.items() if name == runner.name],
        "memory": model.weight_bytes + model.cache_bytes(stats.touched),
        "running": stats.running,
        "waiting": stats.waiting,
        "expires_in": None if left == math.inf else left,
    }


def _details(card: ModelCard) -> dict[str, Any]:
    return {
        "parent_model": "",
        "format": card.container,
        "family": card.spec.architecture,
        "families": [card.spec.architecture],
        "parameter_size": card.parameter_size,
        "quantization_level": card.format,
    }
