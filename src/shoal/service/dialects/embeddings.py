"""/v1/embeddings, llama.cpp's /embeddings, and Ollama's /api/embed and /api/embeddings"""

import base64
import time
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, cast

import numpy as np
from pydantic import AliasChoices, Field, PrivateAttr

from shoal._errors import ContextError, RequestError
from shoal.backends.sampling.pooling import unit_length
from shoal.checkpoints.blocks import Floats
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import PoolRequest, check_count, check_purpose, packed
from shoal.engine.results import Result
from shoal.models.spec import PooledEmbedding
from shoal.service.call import Call
from shoal.service.dialects.fields import FailFastList, Prompts, SchedulingFields, split_prompts, unwrap_prompt
from shoal.service.dialects.ollama import ModelFields
from shoal.service.registry import Registry
from shoal.text.retrieval import truncate_keeping_end
from shoal.text.tokenizers.vocabulary import check_tokens, first_tokens, tokens_within

# A model's names for the prompts that Cohere's, Voyage's and NVIDIA's `input_type` ask for, best first.
_INPUT_TYPES = {
    **dict.fromkeys(("query", "search_query"), ("query", "search_query")),
    **dict.fromkeys(("document", "search_document", "passage"), ("document", "passage", "search_document", "corpus")),
}


class _VectorFields(SchedulingFields):
    """Which of the model's prompts goes before each text, and how much of each embedding comes back."""

    dimensions: int | None = None
    prompt_name: str | None = None
    input_type: str | None = None  # a hint: a model with no such prompt uses its default
    _renormalises: bool = PrivateAttr(False)

    def check(self, pool: PooledEmbedding) -> str:
        """Check the fields against the model, and return the text that goes before each input."""
        if self.dimensions is not None and not 1 <= self.dimensions <= pool.dimensions:
            raise RequestError(
                f"this model's embeddings have {pool.dimensions} dimensions; ask for 1 to {pool.dimensions}",
                "dimensions",
            )
        self._renormalises = pool.normalised and self.dimensions not in (None, pool.dimensions)
        prompts = dict(pool.prompts)
        if self.prompt_name is None:
            names = _INPUT_TYPES.get(self.input_type or "", (self.input_type or "",))
            return next((prompts[name] for name in names if prompts.get(name)), pool.default_prompt)
        if self.prompt_name not in prompts:
            way = f"use one of {', '.join(prompts)}" if prompts else "it has none, so write any prompt in the input"
            raise RequestError(f"this model has no prompt named {self.prompt_name!r:.40}; {way}", "prompt_name")
        return prompts[self.prompt_name]

    def vector(self, result: Result) -> Floats:
        kept = np.frombuffer(result._embedding or b"", "<f4")[: self.dimensions]
        return unit_length(kept) if self._renormalises else kept


class Embeddings(_VectorFields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"

    def build(self, model: LoadedModel) -> PoolRequest:
        return embedding_request(model, split_prompts(self.input), self, truncate=False)

    def response_body(self, name: str, results: list[Result]) -> dict[str, Any]:
        def encode(result: Result) -> Any:
            vector = self.vector(result)
            return vector.tolist() if self.encoding_format == "float" else base64.b64encode(vector.tobytes()).decode()

        data = [{"object": "embedding", "index": result.index, "embedding": encode(result)} for result in results]
        tokens = sum(result.usage.prompt_tokens for result in results)
        return {
            "object": "list",
            "data": data,
            "model": name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


async def embeddings(body: Embeddings, call: Call) -> Any:
    running = await call.start(await call.load_for(body), body.build)
    return await running.answer(lambda results: body.response_body(running.name, results))


class NativeEmbeddings(Embeddings):
    neutral_values: ClassVar[Mapping[str, Sequence[Any]]] = {"embd_normalize": (2,), "encoding_format": ("float",)}

    input: Prompts = Field(validation_alias=AliasChoices("input", "content"))


async def native_embeddings(body: NativeEmbeddings, call: Call) -> Any:
    def item(result: Result) -> dict[str, Any]:
        """`embedding` has a row for each token where llama-server does no pooling, and else one, of length 1."""
        return {"index": result.index, "embedding": [unit_length(body.vector(result)).tolist()]}

    running = await call.start(await call.load_for(body), body.build)
    return await running.answer(lambda results: [item(result) for result in results])


class OlderEmbed(ModelFields, _VectorFields):
    prompt: str = ""


async def older_embed(body: OlderEmbed, call: Call, registry: Registry) -> Any:
    lease = await body.load(call, registry)
    if not body.prompt:
        return {"embedding": []}
    running = await call.start(lease, lambda model: embedding_request(model, [body.prompt], body, truncate=True))
    return await running.answer(lambda results: {"embedding": body.vector(results[0]).tolist()})


class Embed(ModelFields, _VectorFields):
    input: str | FailFastList[str] = Field(default=[])
    truncate: bool = True


async def embed(body: Embed, call: Call, registry: Registry) -> Any:
    started_at, lease = time.perf_counter_ns(), await body.load(call, registry)
    loaded, texts = time.perf_counter_ns(), [body.input] if isinstance(body.input, str) else body.input

    def response_body(results: list[Result]) -> dict[str, Any]:
        return {
            "model": lease.runner.name,
            "embeddings": [body.vector(result).tolist() for result in results],
            "total_duration": time.perf_counter_ns() - started_at,
            "load_duration": loaded - started_at,
            "prompt_eval_count": sum(result.usage.prompt_tokens for result in results),
        }

    def build(model: LoadedModel) -> PoolRequest:
        return embedding_request(model, texts, body, truncate=body.truncate)

    return await (await call.start(lease, build)).answer(response_body) if body.input else (response_body([]))


def _unwrap(item: Any) -> Any:
    """llama.cpp also takes an input's text as a message's content parts."""
    parts = item.get("content") if isinstance(item, dict) else None
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return unwrap_prompt(item)


def _pool(model: LoadedModel) -> PooledEmbedding:
    check_purpose(model, "embed")
    return cast(PooledEmbedding, model.card.spec.readout)


def embedding_request(
    model: LoadedModel, inputs: Sequence[Any], fields: _VectorFields, *, truncate: bool
) -> PoolRequest:
    pool, (before, after) = _pool(model), model.vocabulary.surrounding_tokens
    check_count(len(inputs), 1)
    prefix, context = fields.check(pool), model.ctx_size

    def encode(text: str) -> list[int]:
        return model.vocabulary.encode((prefix + text).lower() if pool.lower_case else prefix + text)

    def tokens(number: int, item: Any) -> list[int]:
        if isinstance(item, str):
            try:
                ids = (first_tokens if truncate else tokens_within)(encode, item, context)
            except ContextError as error:
                raise _too_long(number, f"about {error.prompt_tokens:,}", context) from None
        elif not isinstance(item, list) or not item or not _is_framed(item, before, after):
            # Some clients send the ids of OpenAI's tokenizer, which would give a meaningless embedding.
            frame = f"start with {before}" if before else f"end with {after}"
            raise RequestError(f"input must be text, or this model's own token ids, which {frame}", "input")
        elif fields.prompt_name:
            raise RequestError("prompt_name applies to text; leave it out for token ids", "prompt_name")
        else:
            check_tokens(ids := item, model.card.spec.vocabulary, "input")
        if len(ids) > context and not truncate:
            raise _too_long(number, f"{len(ids):,}", context)
        return ids if len(ids) <= context else truncate_keeping_end(ids, context, after)

    prompts = packed((tokens(number, _unwrap(item)) for number, item in enumerate(inputs)), "input")
    return PoolRequest(prompts, "embed")


def _too_long(number: int, tokens: str, context: int) -> RequestError:
    return RequestError(f"input[{number}] has {tokens} tokens and this model reads {context:,}; split it", "input")


def _is_framed(tokens: list[Any], before: list[int], after: list[int]) -> bool:
    return tokens[: len(before)] == before if before else tokens[len(tokens) - len(after) :] == after
