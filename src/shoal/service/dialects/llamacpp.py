"""llama-server's own API: completion, infill, tokenising, and a model's properties."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from shoal._errors import ContextError, RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.prompts import count_tokens
from shoal.engine.request import GenerateRequest, LineLimits, sampling_value
from shoal.engine.results import Chunk, Result
from shoal.engine.runner import Runner
from shoal.options.sampling import MAX_LOGPROBS, SAMPLING_DEFAULTS
from shoal.service.bodies import MAX_BODY_BYTES
from shoal.service.call import Call, Event, EventStream, RunningRequest
from shoal.service.dialects.fields import (
    Body,
    CompletionFields,
    FailFastList,
    PlainSamplerFields,
    Prompts,
    split_prompts,
    tokenise,
)
from shoal.service.dialects.logprobs import as_entry
from shoal.service.dialects.openai.chat import ChatFields
from shoal.service.dialects.shapes import progress_fields, timings
from shoal.service.registry import Registry
from shoal.text.infill import Infill
from shoal.text.tokenizers.vocabulary import MAX_COUNTED_TOKENS, check_tokens

# What `generation_settings` says of the samplers that Shoal lacks.
_SAMPLERS_OFF = {"adaptive_target": -1.0, "adaptive_decay": 0.9, "mirostat": 0, "dynatemp_range": 0.0}


class NativeFields(CompletionFields):
    n_probs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    logprobs: Literal[False] | Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] = 0  # another name for `n_probs`
    n_indent: int = Field(default=0, ge=0)
    t_max_predict_ms: float = 0  # 0 or less is no limit
    return_tokens: bool = True
    response_fields: FailFastList[str] = Field(default=[], max_length=256)

    def native_request(self, model: LoadedModel, prompts: Sequence[Sequence[int]]) -> GenerateRequest:
        self.n_probs = self.n_probs or int(self.logprobs)
        limits = LineLimits(self.n_indent, self.t_max_predict_ms / 1e3 if self.t_max_predict_ms > 0 else math.inf)
        request = self.request(model, prompts, top_logprobs=self.n_probs)
        return replace(request, line_limits=None if limits == LineLimits() else limits)


class NativeCompletion(NativeFields):
    prompt: Prompts = None
    prompts: list[Prompts] | None = None
    add_special_tokens: bool = True

    def build(self, model: LoadedModel) -> GenerateRequest:
        field = "prompts" if self.prompts else "prompt"
        prompts = self.prompts or split_prompts(self.prompt)
        return self.native_request(model, tokenise(model, prompts, self.n, field, add_special=self.add_special_tokens))


async def complete(body: NativeCompletion, call: Call) -> Any:
    if (body.prompt is None) == (body.prompts is None):
        raise RequestError("send either prompt or prompts", "prompt")
    if body.prompts == []:
        raise RequestError("prompts is empty; send at least one", "prompts")
    running = await call.start(await call.load_for(body), body.build)
    if body.prompts and not body.stream:
        return await running.answer(lambda results: {"results": [result.text for result in results]})
    return await _CompletionWriter(body, running).respond()


class ExtraFile(Body):
    filename: str = "tmp"
    text: str


class InfillRequest(NativeFields):
    input_prefix: str
    input_suffix: str
    input_extra: FailFastList[ExtraFile] = Field(default=[])
    prompt: str = ""  # follows the prefix: the cursor's line, up to the cursor


async def infill(body: InfillRequest, call: Call) -> Any:
    truncated = False

    def build(model: LoadedModel) -> GenerateRequest:
        nonlocal truncated
        layout, request = Infill(model.vocabulary, "input_suffix"), body.native_request(model, [])
        # The floor lets a request that only warms the cache, with n_predict 0, keep the same files as the next.
        for_answer = max(model.ctx_size // 8, min(request.sampling.max_tokens or 0, model.ctx_size // 2))
        files = [(file.filename, file.text) for file in body.input_extra]
        prompt = layout.repository_prompt(
            body.input_prefix + body.prompt, body.input_suffix, files, model.ctx_size - for_answer
        )
        truncated = prompt.truncated
        return replace(request, prompts=[prompt.tokens]).stopping_at(layout.stop_tokens)

    running = await call.start(await call.load_for(body), build)
    return await _CompletionWriter(body, running, truncated=truncated).respond()


class _CompletionWriter:
    def __init__(
        self, body: NativeFields, running: RunningRequest[GenerateRequest], *, truncated: bool = False
    ) -> None:
        self._body, self._running, self._truncated = body, running, truncated
        self._has_new_line: defaultdict[int, bool] = defaultdict(bool)

    async def respond(self) -> Any:
        if not self._body.stream:
            return await self._running.answer(self._unstreamed)
        return EventStream(self._running.events(self._events))

    def _unstreamed(self, results: list[Result]) -> Any:
        finals = [self._final(result) for result in results]
        return finals if len(finals) > 1 else finals[0]

    def _events(self, chunk: Chunk) -> Iterator[Event]:
        event = self._partial(chunk) | progress_fields(chunk)
        yield (event | {"timings": timings(chunk)} if self._body.timings_per_token else event)
        if chunk.finish_reason:
            yield (self._final(replace(chunk, text="", tokens=[], logprobs=())))

    def _partial(self, chunk: Chunk) -> dict[str, Any]:
        self._has_new_line[chunk.index] |= "\n" in chunk.text
        fields = {"index": chunk.index, "content": chunk.text, "tokens": chunk.tokens, "stop": False, "id_slot": -1}
        fields |= {"tokens_predicted": chunk.usage.completion_tokens, "tokens_evaluated": chunk.usage.prompt_tokens}
        if self._body.n_probs:
            vocabulary = self._running.model.vocabulary
            fields["completion_probabilities"] = [as_entry(vocabulary, each) for each in chunk.logprobs]
        return fields

    def _final(self, chunk: Chunk) -> dict[str, Any]:
        body, running = self._body, self._running
        is_context_full = chunk.usage.prompt_tokens + chunk.usage.completion_tokens >= running.model.ctx_size
        fields = self._partial(chunk) | {
            "tokens": chunk.tokens if body.return_tokens else [],
            "stop": True,
            "model": running.name,
            "generation_settings": self._settings(),
            "has_new_line": self._has_new_line[chunk.index],
            "stop_type": "limit" if chunk.finish_reason == "length" else "word" if chunk.stop_match else "eos",
            "stopping_word": chunk.stop_match or "",
            "truncated": self._truncated or (chunk.finish_reason == "length" and is_context_full),
            "tokens_cached": chunk.usage.cached_tokens,
            "timings": timings(chunk),
        }
        if not body.response_fields or "prompt" in body.response_fields:
            fields["prompt"] = running.model.vocabulary.decode(running.request.prompts[chunk.index // body.n])
        return dict(_select(fields, body.response_fields)) if body.response_fields else fields

    def _settings(self) -> dict[str, Any]:
        """The settings that took effect, under llama.cpp's names."""
        body, sampling = self._body, self._running.request.sampling
        settings = {
            name: sampling_value(name, sampling, self._running.model) for name in (*SAMPLING_DEFAULTS, "max_tokens")
        }
        settings["repeat_penalty"] = settings.pop("repetition_penalty")
        limits = dict.fromkeys(("n_predict", "max_tokens"), settings["max_tokens"])
        limits |= {"seed": sampling.seed, "repeat_last_n": sampling.repetition_window}
        settings |= {name: -1 if value is None else value for name, value in limits.items()}
        for name in ("stop", "ignore_eos", *PlainSamplerFields.model_fields):
            settings[name] = getattr(sampling, name)
        settings["top_n_sigma"] = sampling.top_n_sigma or -1.0
        settings |= body.model_dump(include={"stream", "n_probs", "n_indent", "timings_per_token"})
        bias = [{"token": token, "bias": None if by == -math.inf else by} for token, by in sampling.logit_bias.items()]
        return _SAMPLERS_OFF | settings | {"logit_bias": bias, "grammar": body.grammar or ""}


def _select(fields: dict[str, Any], paths: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """Each path such as `timings/prompt_n` that exists, with its value."""
    for path in paths:
        value: Any = fields
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            yield path, value


class Tokenize(Body):
    model: str | None = None
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(default=False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False  # vLLM's


async def tokenize(body: Tokenize, call: Call) -> Any:
    model = (await call.load(body.model)).runner.model

    @cache
    def with_piece(token: int) -> dict[str, Any]:
        piece = model.vocabulary.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def respond() -> Any:
        limit = max(model.ctx_size, MAX_COUNTED_TOKENS)
        too_long = RequestError(f"content has more than {limit:,} tokens; split it", "content")
        try:
            tokens = model.vocabulary.encode_within(
                body.content, limit, add_special=body.add_special, parse_special=body.parse_special
            )
        except ContextError:
            raise too_long from None
        if len(tokens) > limit:
            raise too_long
        listed = [with_piece(token) for token in tokens] if body.with_pieces else tokens
        names = {"token_strs": list(map(model.vocabulary.stored_name, tokens))} if body.return_token_strs else {}
        return {"tokens": listed, "count": len(tokens), "max_model_len": model.ctx_size} | names

    return await call.body.run(respond)


class Detokenize(Body):
    model: str | None = None
    tokens: FailFastList[int]


async def detokenize(body: Detokenize, call: Call) -> Any:
    model = (await call.load(body.model)).runner.model

    def respond() -> Any:
        check_tokens(body.tokens, model.card.spec.vocabulary, "tokens")
        if sum(len(model.vocabulary.piece(token)) for token in body.tokens) > MAX_BODY_BYTES:
            raise RequestError(f"tokens spell more than {MAX_BODY_BYTES:,} bytes; split them", "tokens")
        return dict.fromkeys(("content", "prompt"), model.vocabulary.decode(body.tokens))

    return await call.body.run(respond)


async def apply_template(body: ChatFields, call: Call) -> Any:
    vocabulary = (await call.load(body.model)).runner.model.vocabulary

    def render() -> dict[str, str]:
        return {"prompt": replace(body.conversation(), notes_old_pictures=True).prompt(vocabulary).text}

    return await call.body.run(render)


async def count_input_tokens(body: ChatFields, call: Call) -> Any:
    model = (await call.load(body.model)).runner.model
    count = await call.body.run(lambda: count_tokens(model, body.conversation(), call.image_hosts))
    return {"object": "response.input_tokens", "input_tokens": count}


async def tokenizer_info(call: Call, registry: Registry, model: str | None = None) -> dict[str, Any]:
    return _tokenizer_fields((await _runner(call, registry, model)).model)


async def props(call: Call, registry: Registry, model: str | None = None) -> dict[str, Any]:
    runner = await _runner(call, registry, model)
    loaded = runner.model
    params = SAMPLING_DEFAULTS | dict(loaded.sampling_defaults) | {"seed": -1}
    params["n_predict"] = params.pop("max_tokens", -1)
    params["repeat_penalty"] = params.pop("repetition_penalty")
    return _tokenizer_fields(loaded) | {
        "default_generation_settings": {"n_ctx": loaded.ctx_size, "params": params},
        "total_slots": loaded.parallel,
        "model_alias": runner.name,
        "model_path": runner.name,  # the server's own paths stay private
        "modalities": {"vision": loaded.vocabulary.config.accepts_images, "audio": False},
    }


async def slots(call: Call, registry: Registry, model: str | None = None) -> list[dict[str, Any]]:
    runner = await _runner(call, registry, model)
    busy, loaded = runner.stats.running, runner.model
    return [{"id": slot, "n_ctx": loaded.ctx_size, "is_processing": slot < busy} for slot in range(loaded.parallel)]


async def _runner(call: Call, registry: Registry, model: str | None) -> Runner:
    """A GET that another site may have sent can read about a loaded model. It neither loads one nor keeps it loaded."""
    if not call.caller.may_load:
        name = await call.body.run(lambda: registry.resolve(model, call.caller))
        if loaded := next((runner for runner in registry.runners() if runner.name == name), None):
            return loaded
    return (await call.load(model)).runner


def _tokenizer_fields(model: LoadedModel) -> dict[str, Any]:
    config = model.vocabulary.config
    names = {name: config.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return {**names, "chat_template": config.templates.get("default", ""), "model_max_length": model.ctx_size}
