"""/completion and /infill"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import AliasChoices, Field
from starlette.responses import Response

from shoal._errors import RequestError
from shoal.api.dialects.fields import Body, CompletionFields, FailFastList, Prompts, split_prompts, tokenise
from shoal.api.dialects.logprobs import as_entries
from shoal.api.dialects.timings import progress_fields, timings
from shoal.api.service import ActiveGeneration, Service, ServiceDep, new_router
from shoal.api.streaming import data_event, event_stream
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.requests.line_limits import LineLimits
from shoal.engine.requests.options import MAX_CHOICES, MAX_LOGPROBS
from shoal.engine.requests.request import DEFAULTS, Request, setting
from shoal.engine.requests.results import Chunk, Result
from shoal.text.infill import Infill

router = new_router()

# What `generation_settings` says of the samplers that Shoal lacks.
_SAMPLERS_OFF = {"typical_p": 1.0, "top_n_sigma": -1.0, "adaptive_target": -1.0, "adaptive_decay": 0.9, "mirostat": 0}
_SAMPLERS_OFF |= dict.fromkeys(("dynatemp_range", "xtc_probability", "dry_multiplier"), 0.0)


class NativeFields(CompletionFields):
    unsupported: ClassVar[Mapping[str, Sequence[Any]]] = {
        name: values
        for name, values in CompletionFields.unsupported.items()
        if name not in ("n_indent", "response_fields")
    }

    n: int = Field(default=1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))
    n_probs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    n_indent: int = Field(default=0, ge=0)
    t_max_predict_ms: float = 0  # 0 or less is no limit
    return_tokens: bool = True
    response_fields: FailFastList[str] = Field(default=[], max_length=256)

    def native_request(self, model: LoadedModel, prompts: Sequence[Sequence[int]]) -> Request:
        limits = LineLimits(self.n_indent, self.t_max_predict_ms / 1e3 if self.t_max_predict_ms > 0 else math.inf)
        request = self.request(model, prompts, top_logprobs=self.n_probs)
        return replace(request, line_limits=None if limits == LineLimits() else limits)


class NativeCompletion(NativeFields):
    prompt: Prompts = None
    prompts: list[Prompts] | None = None

    def build(self, model: LoadedModel) -> Request:
        field = "prompts" if self.prompts else "prompt"
        return self.native_request(model, tokenise(model, self.prompts or split_prompts(self.prompt), self.n, field))


@router.post("/completion")
@router.post("/completions")
async def complete(body: NativeCompletion, service: ServiceDep) -> Response:
    if (body.prompt is None) == (body.prompts is None):
        raise RequestError("send either prompt or prompts", "prompt")
    if body.prompts == []:
        raise RequestError("prompts is empty; send at least one", "prompts")
    generation = await service.generate(await service.load(body.model), body.build)
    if body.prompts and not body.stream:
        return await generation.respond(lambda results: {"results": [result.text for result in results]})
    return await _Writer(body, generation).respond(service)


class ExtraFile(Body):
    filename: str = "tmp"
    text: str


class InfillRequest(NativeFields):
    input_prefix: str
    input_suffix: str
    input_extra: FailFastList[ExtraFile] = Field(default=[])
    prompt: str = ""  # follows the prefix: the cursor's line, up to the cursor


@router.post("/infill")
async def infill(body: InfillRequest, service: ServiceDep) -> Response:
    truncated = False

    def build(model: LoadedModel) -> Request:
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

    generation = await service.generate(await service.load(body.model), build)
    return await _Writer(body, generation, truncated=truncated).respond(service)


class _Writer:
    def __init__(self, body: NativeFields, generation: ActiveGeneration, *, truncated: bool = False) -> None:
        self._body, self._generation, self._truncated = body, generation, truncated
        self._has_new_line: defaultdict[int, bool] = defaultdict(bool)

    async def respond(self, service: Service) -> Response:
        if not self._body.stream:
            return await self._generation.respond(self._unstreamed)
        return event_stream(self._generation.encoded(self._encode), lambda error: data_event(service.error_body(error)))

    def _unstreamed(self, results: list[Result]) -> Any:
        finals = [self._final(result) for result in results]
        return finals if len(finals) > 1 else finals[0]

    def _encode(self, chunk: Chunk) -> Iterator[bytes]:
        event = self._partial(chunk) | progress_fields(chunk)
        yield data_event(event | {"timings": timings(chunk)} if self._body.timings_per_token else event)
        if chunk.finish_reason:
            yield data_event(self._final(replace(chunk, text="", tokens=[], logprobs=())))

    def _partial(self, chunk: Chunk) -> dict[str, Any]:
        self._has_new_line[chunk.index] |= "\n" in chunk.text
        fields = {"index": chunk.index, "content": chunk.text, "tokens": chunk.tokens, "stop": False, "id_slot": -1}
        fields |= {"tokens_predicted": chunk.usage.completion_tokens, "tokens_evaluated": chunk.usage.prompt_tokens}
        if self._body.n_probs:
            fields["completion_probabilities"] = as_entries(self._generation.model.vocabulary, chunk.logprobs)
        return fields

    def _final(self, chunk: Chunk) -> dict[str, Any]:
        body, generation = self._body, self._generation
        is_context_full = chunk.usage.prompt_tokens + chunk.usage.completion_tokens >= generation.model.ctx_size
        fields = self._partial(chunk) | {
            "tokens": chunk.tokens if body.return_tokens else [],
            "stop": True,
            "model": generation.name,
            "generation_settings": self._settings(),
            "has_new_line": self._has_new_line[chunk.index],
            "stop_type": "limit" if chunk.finish_reason == "length" else "word" if chunk.stop_match else "eos",
            "stopping_word": chunk.stop_match or "",
            "truncated": self._truncated or (chunk.finish_reason == "length" and is_context_full),
            "tokens_cached": chunk.usage.cached_tokens,
            "timings": timings(chunk),
        }
        if not body.response_fields or "prompt" in body.response_fields:
            fields["prompt"] = generation.model.vocabulary.decode(generation.request.prompts[chunk.index // body.n])
        return dict(_select(fields, body.response_fields)) if body.response_fields else fields

    def _settings(self) -> dict[str, Any]:
        """The settings that took effect, under llama.cpp's names."""
        body, sampling = self._body, self._generation.request.sampling
        settings = {name: setting(name, sampling, self._generation.model) for name in (*DEFAULTS, "max_tokens")}
        settings["repeat_penalty"] = settings.pop("repetition_penalty")
        limits = dict.fromkeys(("n_predict", "max_tokens"), settings["max_tokens"])
        limits |= {"seed": sampling.seed, "repeat_last_n": sampling.repetition_window}
        settings |= {name: -1 if value is None else value for name, value in limits.items()}
        for name in ("stop", "ignore_eos"):
            settings[name] = getattr(sampling, name)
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
