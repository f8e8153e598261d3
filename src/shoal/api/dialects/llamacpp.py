"""llama-server's own routes, and the tokenising routes that lm-eval expects."""

import asyncio
from collections.abc import Iterator
from typing import Any

from pydantic import AliasChoices, Field
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.fields import Body, CompletionFields, FailFastList, Prompts, split_prompts, tokenise
from shoal.api.dialects.logprobs import as_entries
from shoal.api.dialects.openai.chat import ChatFields
from shoal.api.dialects.timings import timings
from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse, data_event, event_stream
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import MAX_CHOICES, MAX_LOGPROBS
from shoal.engine.requests.request import DEFAULTS, Request
from shoal.engine.requests.results import Chunk, Result
from shoal.text.tokenizers.vocabulary import check_tokens

router = new_router()


class NativeCompletion(CompletionFields):
    prompt: Prompts = None
    prompts: list[Prompts] | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    n_probs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)


@router.post("/completion")
@router.post("/completions")
async def complete(body: NativeCompletion, service: ServiceDep) -> Response:
    if (body.prompt is None) == (body.prompts is None):
        raise RequestError("send either prompt or prompts", "prompt")
    if body.prompts == []:
        raise RequestError("prompts is empty; send at least one", "prompts")

    def build(model: LoadedModel) -> Request:
        tokens = tokenise(
            model, body.prompts or split_prompts(body.prompt), body.n, "prompts" if body.prompts else "prompt"
        )
        return body.request(model, tokens, top_logprobs=body.n_probs)

    generation = await service.generate(await service.load(body.model), build)

    def progress(chunk: Chunk) -> dict[str, Any]:
        fields = {"index": chunk.index, "content": chunk.text, "tokens": chunk.tokens, "stop": False}
        fields |= {"tokens_predicted": chunk.usage.completion_tokens, "tokens_evaluated": chunk.usage.prompt_tokens}
        if body.n_probs:
            fields["completion_probabilities"] = as_entries(generation.model.vocabulary, chunk.logprobs)
        return fields

    def final(chunk: Chunk) -> dict[str, Any]:
        return progress(chunk) | {
            "stop": True,
            "model": generation.name,
            "stop_type": "limit" if chunk.finish_reason == "length" else "word" if chunk.stop_match else "eos",
            "stopping_word": chunk.stop_match or "",
            "truncated": False,
            "tokens_cached": chunk.usage.cached_tokens,
            "timings": timings(chunk),
        }

    def unstreamed(results: list[Result]) -> Any:
        if body.prompts:
            return {"results": [result.text for result in results]}
        return [final(result) for result in results] if len(results) > 1 else final(results[0])

    def encode(chunk: Chunk) -> Iterator[bytes]:
        yield data_event(progress(chunk))
        if chunk.finish_reason:
            yield data_event(final(Chunk(chunk.index, "", [], chunk.usage, chunk.finish_reason, chunk.stop_match)))

    if not body.stream:
        return await generation.respond(unstreamed)
    return event_stream(generation.encoded(encode), lambda error: data_event(service.error_body(error)))


class Tokenize(Body):
    model: str | None = None
    content: str = Field(validation_alias=AliasChoices("content", "prompt"))
    add_special: bool = Field(default=False, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False


@router.post("/tokenize")
async def tokenize(body: Tokenize, service: ServiceDep) -> Response:
    model = (await service.load(body.model)).runner.model

    def with_piece(token: int) -> dict[str, Any]:
        piece = model.vocabulary.piece(token)
        try:
            return {"id": token, "piece": piece.decode()}
        except UnicodeDecodeError:
            return {"id": token, "piece": list(piece)}

    def respond() -> Response:
        tokens = model.vocabulary.encode(body.content, add_special=body.add_special, parse_special=body.parse_special)
        listed = [with_piece(token) for token in tokens] if body.with_pieces else tokens
        return JsonResponse({"tokens": listed, "count": len(tokens), "max_model_len": model.ctx_size})

    return await asyncio.to_thread(respond)


class Detokenize(Body):
    model: str | None = None
    tokens: FailFastList[int]


@router.post("/detokenize")
async def detokenize(body: Detokenize, service: ServiceDep) -> Response:
    model = (await service.load(body.model)).runner.model

    def respond() -> Response:
        check_tokens(body.tokens, model.card.spec.vocabulary, "tokens")
        return JsonResponse(dict.fromkeys(("content", "prompt"), model.vocabulary.decode(body.tokens)))

    return await asyncio.to_thread(respond)


@router.post("/apply-template")
async def apply_template(body: ChatFields, service: ServiceDep) -> Response:
    vocabulary = (await service.load(body.model)).runner.model.vocabulary
    return await asyncio.to_thread(lambda: JsonResponse({"prompt": body.conversation().prompt(vocabulary).text}))


@router.get("/tokenizer_info")
async def tokenizer_info(service: ServiceDep, model: str | None = None) -> dict[str, Any]:
    return _tokenizer_fields((await service.load(model)).runner.model)


@router.get("/props")
async def props(service: ServiceDep, model: str | None = None) -> dict[str, Any]:
    runner = (await service.load(model)).runner
    loaded = runner.model
    params = DEFAULTS | dict(loaded.sampling_defaults) | {"n_predict": -1, "seed": -1}
    params["repeat_penalty"] = params.pop("repetition_penalty")
    return _tokenizer_fields(loaded) | {
        "default_generation_settings": {"n_ctx": loaded.ctx_size, "params": params},
        "total_slots": loaded.parallel,
        "model_alias": runner.name,
        "model_path": runner.name,  # the server's own paths stay private
        "modalities": {"vision": loaded.vocabulary.config.accepts_images, "audio": False},
    }


@router.get("/slots")
async def slots(service: ServiceDep, model: str | None = None) -> list[dict[str, Any]]:
    runner = (await service.load(model)).runner
    busy, loaded = runner.stats.running, runner.model
    return [{"id": slot, "n_ctx": loaded.ctx_size, "is_processing": slot < busy} for slot in range(loaded.parallel)]


def _tokenizer_fields(model: LoadedModel) -> dict[str, Any]:
    config = model.vocabulary.config
    names = {name: config.special_tokens.get(name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return {**names, "chat_template": config.templates.get("default", ""), "model_max_length": model.ctx_size}
