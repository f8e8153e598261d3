"""/v1/completions, and the response around the choices of any completion, which chats share."""

import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field

from shoal._errors import RequestError
from shoal.engine.loaded_model import LoadedModel
from shoal.engine.request import GenerateRequest, check_count, packed
from shoal.engine.results import Chunk, PrefillProgress, Result
from shoal.options.sampling import MAX_LOGPROBS
from shoal.service.call import Call, Event, EventStream, RunningRequest, new_id
from shoal.service.dialects.fields import Body, CompletionFields, Prompts, split_prompts, tokenise, unwrap_prompt
from shoal.service.dialects.logprobs import LegacyLogprobs, ranked_entries
from shoal.service.dialects.shapes import progress_fields, timings
from shoal.text.infill import Infill


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiFields(CompletionFields):
    stream_options: StreamOptions = StreamOptions()
    verbose: bool = False  # llama.cpp's: adds the prompt as the model read it
    # vLLM's
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def request(self, model: LoadedModel, prompts: Sequence[Sequence[int]], **more: Any) -> GenerateRequest:
        scores_prompt = {} if self.prompt_logprobs is None else {"prompt_logprobs": True}
        return replace(super().request(model, prompts, **more | scores_prompt), ranked_prompt=self.prompt_logprobs)


async def completion_response(
    running: RunningRequest[GenerateRequest],
    body: OpenAiFields,
    *,
    prefix: str,
    kind: str,
    choices: Callable[[Chunk], list[dict[str, Any]]],
) -> Any:
    """`choices` gives one choice for a whole result, and one for each event of a streamed chunk."""
    common = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": running.name}
    common["system_fingerprint"] = running.handle.provenance.system_fingerprint
    latest: Chunk | None = None
    started: set[int] = set()

    def with_ids(chunk: Chunk) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """A chunk's choices with vLLM's fields, and those that a chat has beside its choices."""
        listed, of_prompt = choices(chunk), dict[str, Any]()
        if isinstance(chunk, PrefillProgress):
            return listed, of_prompt
        if chunk.index not in started:
            started.add(chunk.index)
            if body.return_token_ids:
                of_prompt["prompt_token_ids"] = list(running.request.prompts[chunk.index // body.n])
            if body.prompt_logprobs is not None:
                of_prompt["prompt_logprobs"] = ranked_entries(running.model.vocabulary, chunk.prompt_logprobs)
        own = {"token_ids": list(chunk.tokens)} if body.return_token_ids else {}
        if own or of_prompt:
            listed = listed or [_empty_choice(chunk, kind)]
            listed[-1] |= own
            if kind == "text_completion":
                listed[0], of_prompt = listed[0] | of_prompt, {}
        return listed, of_prompt

    def unstreamed(results: list[Result]) -> dict[str, Any]:
        parts = list(map(with_ids, results))
        all_choices = [choice for listed, _ in parts for choice in listed]
        fields = {"choices": all_choices, "usage": _usage(running), "timings": timings(results[0])}
        return common | fields | parts[0][1] | _verbose(running, body, results[0])

    def translate(chunk: Chunk) -> Iterator[Event]:
        nonlocal latest
        latest, progress = chunk, progress_fields(chunk)
        listed, of_prompt = with_ids(chunk)
        listed = listed or ([_empty_choice(chunk, kind)] if progress else [])
        for choice in listed:
            event: dict[str, Any] = {**common, "choices": [choice], **progress}
            event |= of_prompt if choice is listed[0] else {}
            if body.stream_options.continuous_usage_stats:
                event["usage"] = _usage(running)
            if choice["finish_reason"] or (body.timings_per_token and choice is listed[-1]):
                event["timings"] = timings(chunk)
            yield (event | _verbose(running, body, chunk) if choice["finish_reason"] else event)

    async def events() -> AsyncIterator[list[Event]]:
        async for ready in running.events(translate):
            yield ready
        if latest and body.stream_options.include_usage:
            yield [common | {"choices": [], "usage": _usage(running), "timings": timings(latest)}]

    if not body.stream:
        return await running.answer(unstreamed)
    return EventStream(events(), ends_with_done=True)


def _empty_choice(chunk: Chunk, kind: str) -> dict[str, Any]:
    nothing: dict[str, Any] = {"text": ""} if kind == "text_completion" else {"delta": {}}
    return {"index": chunk.index, **nothing, "logprobs": None, "finish_reason": None}


def _verbose(running: RunningRequest[GenerateRequest], body: OpenAiFields, chunk: Chunk) -> dict[str, Any]:
    prompt = running.request.prompts[chunk.index // body.n]
    return {"__verbose": {"prompt": running.model.vocabulary.decode(prompt)}} if body.verbose else {}


def _usage(running: RunningRequest[GenerateRequest]) -> dict[str, Any]:
    counts = running.counts
    usage: dict[str, Any] = {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.generated_tokens,
        "total_tokens": counts.prompt_tokens + counts.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
    }
    if running.request.prediction:
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": running.accepted_prediction_tokens,
            "rejected_prediction_tokens": running.rejected_prediction_tokens,
        }
    return usage


class Completion(OpenAiFields):
    prompt: Prompts
    suffix: str = ""
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    best_of: int | None = None
    add_special_tokens: bool = True


async def complete(body: Completion, call: Call) -> Any:
    if body.best_of not in (None, 1, body.n):
        raise RequestError("best_of above n is not supported; ask for n choices with logprobs and pick one", "best_of")
    prompts, scored = split_prompts(body.prompt), body.logprobs is not None
    if body.suffix and (body.echo or not all(isinstance(prompt, str) for prompt in prompts)):
        raise RequestError("suffix needs a prompt of text, and no echo", "suffix")

    def build(model: LoadedModel) -> GenerateRequest:
        options = {"logprobs": scored, "top_logprobs": body.logprobs or 0, "prompt_logprobs": scored and body.echo}
        if not body.suffix:
            tokens = tokenise(model, prompts, body.n, add_special=body.add_special_tokens)
            return body.request(model, tokens, max_tokens=16, **options)
        check_count(len(prompts), body.n)
        layout = Infill(model.vocabulary, "suffix")
        tokens = packed((layout.prompt(prompt, body.suffix, model.ctx_size) for prompt in prompts), "prompt", body.n)
        return body.request(model, tokens, max_tokens=16, **options).stopping_at(layout.stop_tokens)

    running = await call.start(await call.load_for(body), build)
    vocabulary, started = running.model.vocabulary, dict[int, LegacyLogprobs]()

    def choices(chunk: Chunk) -> list[dict[str, Any]]:
        if isinstance(chunk, PrefillProgress):
            return []
        text, columns = chunk.text, None
        if chunk.index not in started:
            number = chunk.index // body.n
            prompt, tokens = unwrap_prompt(prompts[number]), running.request.prompts[number]
            if not isinstance(prompt, str):
                prompt = vocabulary.decode(tokens) if body.echo or scored else ""
            started[chunk.index] = LegacyLogprobs(
                vocabulary,
                prompt,
                shown=running.request.shown_tokens(vocabulary),
                as_ids=body.return_tokens_as_token_ids,
            )
            if body.echo:
                text = prompt + text
                columns = started[chunk.index].of_prompt(tokens, chunk.prompt_logprobs) if scored else None
        if scored:
            generated = started[chunk.index].of_completion(chunk.logprobs)
            columns = {name: columns[name] + values for name, values in generated.items()} if columns else generated
        choice = {"index": chunk.index, "text": text, "logprobs": columns, "finish_reason": chunk.finish_reason}
        return [choice] if text or columns or chunk.finish_reason else []

    return await completion_response(running, body, prefix="cmpl-", kind="text_completion", choices=choices)
