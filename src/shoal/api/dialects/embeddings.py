"""/v1/embeddings, llama.cpp's /embeddings, and Ollama's /api/embed and /api/embeddings"""

import base64
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import AliasChoices, Field
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.fields import Body, FailFastList, Prompts, split_prompts, unwrap_prompt
from shoal.api.dialects.ollama.generate import ModelFields
from shoal.api.service import ServiceDep, new_router
from shoal.api.streaming import JsonResponse
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.options import Sampling
from shoal.engine.requests.request import Request, check_count, check_purpose
from shoal.engine.requests.results import Result
from shoal.models.readouts import Pool

router = new_router()


class Embeddings(Body):
    model: str | None = None
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    priority: int = 0

    def build(self, model: LoadedModel) -> Request:
        return _request(model, split_prompts(self.input), self.dimensions, self.priority, truncate=False)

    def response_body(self, name: str, results: list[Result]) -> dict[str, Any]:
        encode = _floats if self.encoding_format == "float" else lambda r: base64.b64encode(r._embedding).decode()
        data = [{"object": "embedding", "index": result.index, "embedding": encode(result)} for result in results]
        tokens = sum(result.usage.prompt_tokens for result in results)
        return {
            "object": "list",
            "data": data,
            "model": name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


@router.post("/v1/embeddings")
async def embeddings(body: Embeddings, service: ServiceDep) -> Response:
    generation = await service.generate(await service.load(body.model), body.build)
    return await generation.respond(lambda results: body.response_body(generation.name, results))


class NativeEmbeddings(Embeddings):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {"embd_normalize": (2,), "encoding_format": ("float",)}

    input: Prompts = Field(validation_alias=AliasChoices("input", "content"))


@router.post("/embeddings")
@router.post("/embedding", include_in_schema=False)
async def native_embeddings(body: NativeEmbeddings, service: ServiceDep) -> Response:
    def item(result: Result) -> dict[str, Any]:
        """`embedding` has a row for each token where llama-server does no pooling, and else one, of length 1."""
        vector = np.frombuffer(result._embedding or b"", "<f4")
        return {"index": result.index, "embedding": [(vector / max(float(np.linalg.norm(vector)), 1e-12)).tolist()]}

    generation = await service.generate(await service.load(body.model), body.build)
    return await generation.respond(lambda results: [item(result) for result in results])


class OlderEmbed(ModelFields):
    prompt: str = ""


@router.post("/api/embeddings")
async def older_embed(body: OlderEmbed, service: ServiceDep) -> Response:
    lease = await service.load(body.model)
    if body.unloads:
        lease.unload_afterwards()
    if not body.prompt:
        return JsonResponse({"embedding": []})
    generation = await service.generate(
        lease, lambda model: _request(model, [body.prompt], None, body.priority, truncate=True)
    )
    return await generation.respond(lambda results: {"embedding": _floats(results[0])})


class Embed(ModelFields):
    input: str | FailFastList[str] = Field(default=[])
    truncate: bool = True
    dimensions: int | None = None


@router.post("/api/embed")
async def embed(body: Embed, service: ServiceDep) -> Response:
    started_at, lease = time.perf_counter_ns(), await service.load(body.model)
    loaded, texts = time.perf_counter_ns(), [body.input] if isinstance(body.input, str) else body.input
    if body.unloads:
        lease.unload_afterwards()

    def response_body(results: list[Result]) -> dict[str, Any]:
        return {
            "model": lease.runner.name,
            "embeddings": [_floats(result) for result in results],
            "total_duration": time.perf_counter_ns() - started_at,
            "load_duration": loaded - started_at,
            "prompt_eval_count": sum(result.usage.prompt_tokens for result in results),
        }

    def build(model: LoadedModel) -> Request:
        return _request(model, texts, body.dimensions, body.priority, truncate=body.truncate)

    return (
        await (await service.generate(lease, build)).respond(response_body)
        if body.input
        else JsonResponse(response_body([]))
    )


def _floats(result: Result) -> Any:
    return np.frombuffer(result._embedding or b"", "<f4").tolist()


def _unwrap(item: Any) -> Any:
    """llama.cpp also takes an input's text as a message's content parts."""
    parts = item.get("content") if isinstance(item, dict) else None
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return unwrap_prompt(item)


def _request(
    model: LoadedModel, inputs: Sequence[Any], dimensions: int | None, priority: int, *, truncate: bool
) -> Request:
    check_purpose(model, "embed")
    check_count(len(inputs), 1)
    spec, special_tokens = model.card.spec, model.vocabulary.encode("")
    if dimensions not in (None, spec.width):
        raise RequestError(f"this model's embeddings have {spec.width} dimensions; leave dimensions out", "dimensions")
    prompts = []
    for number, item in enumerate(map(_unwrap, inputs)):
        if isinstance(item, str):
            item = model.vocabulary.encode(
                item.lower() if isinstance(spec.readout, Pool) and spec.readout.lower_case else item
            )
        elif not isinstance(item, list) or not item or item[: len(special_tokens[:1])] != special_tokens[:1]:
            # Some clients send the ids of OpenAI's tokenizer, which would give a meaningless embedding.
            raise RequestError(
                f"input must be text, or this model's own token ids, which start with {special_tokens[:1]}", "input"
            )
        if len(item) > model.ctx_size and not truncate:
            raise RequestError(
                f"input[{number}] has {len(item):,} tokens and this model reads {model.ctx_size:,}; split it", "input"
            )
        prompts.append(
            item
            if len(item) <= model.ctx_size
            else item[: model.ctx_size - len(special_tokens[1:])] + special_tokens[1:]
        )
    return Request(prompts, Sampling(max_tokens=0), streamed=False, priority=priority, purpose="embed")
