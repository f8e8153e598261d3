"""/v1/embeddings, llama.cpp's /embeddings, and Ollama's /api/embed and /api/embeddings"""

import base64
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

import numpy as np
from pydantic import AliasChoices, Field, PrivateAttr

from shoal._errors import ContextError, RequestError
from shoal.backends.sampling.pooling import unit_length
from shoal.checkpoints.blocks import Floats
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import PoolRequest, Purpose, check_count, check_purpose, packed
from shoal.engine.results import Result
from shoal.models.spec import PooledEmbedding
from shoal.service.call import Call
from shoal.service.dialects.demands import POOLING, NeutralValues
from shoal.service.dialects.fields import FailFastList, Prompts, SchedulingFields, split_prompts, unwrap_prompt
from shoal.service.dialects.ollama import ModelFields
from shoal.service.registry import Registry
from shoal.text.retrieval import truncate_keeping_end
from shoal.text.tokenizers.vocabulary import check_tokens, first_tokens, last_tokens, tokens_within

# A model's names for the prompts that Cohere's, Voyage's and NVIDIA's `input_type` ask for, best first.
_INPUT_TYPES = {
    **dict.fromkeys(("query", "search_query"), ("query", "search_query")),
    **dict.fromkeys(("document", "search_document", "passage"), ("document", "passage", "search_document", "corpus")),
}


@dataclass(frozen=True, slots=True)
class _Truncation:
    limit: int  # tokens
    keeps_end: bool


class VectorFields(SchedulingFields):
    """What each text becomes before the model reads it, and how much of each embedding comes back."""

    purpose: ClassVar[Purpose] = "embed"
    neutral_values: ClassVar[NeutralValues] = POOLING
    # A route's defaults. Where they are None, the model's own apply.
    truncates: ClassVar[bool | None] = None
    normalises: ClassVar[bool | None] = None

    dimensions: int | None = Field(default=None, validation_alias=AliasChoices("dimensions", "output_dimension"))
    prompt_name: str | None = None
    input_type: str | None = None  # a hint: a model with no such prompt uses its default
    # A word is Cohere's and NVIDIA's form, and says which part goes.
    truncate: bool | Literal["NONE", "START", "END"] | None = Field(
        default=None, validation_alias=AliasChoices("truncate", "truncation")
    )
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)  # -1 is all that the model reads
    truncation_side: Literal["left", "right", "Left", "Right"] = Field(
        default="right", validation_alias=AliasChoices("truncation_side", "truncation_direction")
    )
    normalize: bool | None = Field(default=None, validation_alias=AliasChoices("normalize", "use_activation"))
    embd_normalize: Literal[-1, 2] | None = None  # llama.cpp's: none, or Euclidean
    _normalises: bool = PrivateAttr(False)
    _cut: set[int] = PrivateAttr(default_factory=set)  # the indices of the inputs that were truncated

    def check(self, pool: PooledEmbedding) -> str:
        """Check the fields against the model, and return the text that goes before each input."""
        if self.dimensions is not None and not 1 <= self.dimensions <= pool.dimensions:
            raise RequestError(
                f"this model's embeddings have {pool.dimensions} dimensions; ask for 1 to {pool.dimensions}",
                "dimensions",
            )
        asked = self.normalize if self.embd_normalize is None else self.embd_normalize == 2
        if asked is False and pool.normalised:
            field = "normalize or use_activation" if self.embd_normalize is None else "embd_normalize"
            raise RequestError(f"this model always normalises its embeddings; leave out {field}", field.split()[0])
        is_shortened = self.dimensions not in (None, pool.dimensions)
        self._normalises = is_shortened if pool.normalised else bool(self.normalises if asked is None else asked)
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
        return unit_length(kept) if self._normalises else kept

    def request(self, model: LoadedModel, inputs: Sequence[Any]) -> PoolRequest:
        check_purpose(model, "embed")
        check_count(len(inputs), 1)
        prefix, truncation = self.check(cast(PooledEmbedding, model.card.spec.readout)), self._truncation(model)

        def tokens(number: int, item: Any) -> list[int]:
            try:
                ids = self._tokens(model, prefix, item, truncation)
            except ContextError as error:
                raise _too_long(number, f"about {error.prompt_tokens:,}", model.ctx_size) from None
            if len(ids) <= (truncation.limit if truncation else model.ctx_size):
                return ids
            if not truncation:
                raise _too_long(number, f"{len(ids):,}", model.ctx_size)
            self._cut.add(number)
            before, after = model.vocabulary.surrounding_tokens
            if not truncation.keeps_end:
                return truncate_keeping_end(ids, truncation.limit, after)
            start = before + (_encode(model, prefix, add_special=False) if isinstance(item, str) else [])
            return truncate_keeping_end(
                start, truncation.limit, ids[-max(truncation.limit - len(start), len(after) + 1) :]
            )

        prompts = packed((tokens(number, _unwrap(item)) for number, item in enumerate(inputs)), "input")
        return PoolRequest(prompts, "embed")

    def cut_mark(self, result: Result) -> dict[str, bool]:
        return {"truncated": True} if result.index in self._cut else {}

    def _truncation(self, model: LoadedModel) -> _Truncation | None:
        """How to cut a text that is too long, or None to refuse it."""
        keeps_end, limit = (
            self.truncate == "START" or self.truncation_side.lower() == "left",
            self.truncate_prompt_tokens,
        )
        if limit is None:
            asked = next(each for each in (self.truncate, self.truncates, model.truncate_inputs) if each is not None)
            return None if asked in (False, "NONE") else _Truncation(model.ctx_size, keeps_end)
        if 0 <= limit <= (added := sum(map(len, model.vocabulary.surrounding_tokens))):
            raise RequestError(
                f"truncate_prompt_tokens leaves no room for text; give more than {added}", "truncate_prompt_tokens"
            )
        return _Truncation(model.ctx_size if limit < 0 else min(limit, model.ctx_size), keeps_end)

    def _tokens(self, model: LoadedModel, prefix: str, item: Any, truncation: _Truncation | None) -> list[int]:
        """An input's tokens. Of a very long text that will be cut, they cover only the part that is kept."""
        if isinstance(item, str):
            enough = tokens_within if not truncation else last_tokens if truncation.keeps_end else first_tokens
            return enough(lambda text: _encode(model, prefix + text, add_special=True), item, model.ctx_size)
        before, after = model.vocabulary.surrounding_tokens
        if not isinstance(item, list) or not item or not _is_framed(item, before, after):
            # Some clients send the ids of OpenAI's tokenizer, which would give a meaningless embedding.
            frame = f"start with {before}" if before else f"end with {after}"
            raise RequestError(f"input must be text, or this model's own token ids, which {frame}", "input")
        if self.prompt_name:
            raise RequestError("prompt_name applies to text; leave it out for token ids", "prompt_name")
        check_tokens(item, model.card.spec.vocabulary, "input")
        return item


class Embeddings(VectorFields):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"

    def build(self, model: LoadedModel) -> PoolRequest:
        return self.request(model, split_prompts(self.input))

    def response_body(self, name: str, results: list[Result]) -> dict[str, Any]:
        def encode(result: Result) -> Any:
            vector = self.vector(result)
            return vector.tolist() if self.encoding_format == "float" else base64.b64encode(vector.tobytes()).decode()

        data = [{"object": "embedding", "index": r.index, "embedding": encode(r)} | self.cut_mark(r) for r in results]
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
    normalises: ClassVar[bool | None] = True

    input: Prompts = Field(validation_alias=AliasChoices("input", "content"))
    encoding_format: Literal["float"] = "float"


async def native_embeddings(body: NativeEmbeddings, call: Call) -> Any:
    def item(result: Result) -> dict[str, Any]:
        """`embedding` has a row for each token where llama-server does no pooling, and else one."""
        return {"index": result.index, "embedding": [body.vector(result).tolist()]} | body.cut_mark(result)

    running = await call.start(await call.load_for(body), body.build)
    return await running.answer(lambda results: [item(result) for result in results])


class OlderEmbed(VectorFields, ModelFields):
    truncates: ClassVar[bool | None] = True

    prompt: str = ""


async def older_embed(body: OlderEmbed, call: Call, registry: Registry) -> Any:
    lease = await body.load(call, registry)
    if not body.prompt:
        return {"embedding": []}
    running = await call.start(lease, lambda model: body.request(model, [body.prompt]))
    return await running.answer(lambda results: {"embedding": body.vector(results[0]).tolist()})


class Embed(VectorFields, ModelFields):
    truncates: ClassVar[bool | None] = True
    normalises: ClassVar[bool | None] = True

    input: str | FailFastList[str] = Field(default=[])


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

    if not body.input:
        return response_body([])
    running = await call.start(lease, lambda model: body.request(model, texts))
    return await running.answer(response_body)


def _unwrap(item: Any) -> Any:
    """llama.cpp also takes an input's text as a message's content parts."""
    parts = item.get("content") if isinstance(item, dict) else None
    if isinstance(parts, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        return "".join(part["text"] for part in parts)
    return unwrap_prompt(item)


def _encode(model: LoadedModel, text: str, *, add_special: bool) -> list[int]:
    lower_case = cast(PooledEmbedding, model.card.spec.readout).lower_case
    return model.vocabulary.encode(text.lower() if lower_case else text, add_special=add_special)


def _too_long(number: int, tokens: str, context: int) -> RequestError:
    return RequestError(
        f"input[{number}] has {tokens} tokens and this model reads {context:,}; split it, or have it cut: "
        "set truncate to true in the request, or load the model with `truncate_inputs=True`",
        "input",
        code=ContextError.code,
    )


def _is_framed(tokens: list[Any], before: list[int], after: list[int]) -> bool:
    return tokens[: len(before)] == before if before else tokens[len(tokens) - len(after) :] == after
