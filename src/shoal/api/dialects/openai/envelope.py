"""The response around the choices of a completion or a chat completion, streamed or not."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from importlib.metadata import version
from typing import Any

from starlette.responses import Response

from shoal.api.dialects.fields import Body, CompletionFields
from shoal.api.dialects.timings import progress_fields, timings
from shoal.api.service import ActiveGeneration, Service
from shoal.api.streaming import DONE, data_event, event_stream, new_id
from shoal.engine.requests.results import Chunk, Result

_FINGERPRINT = f"shoal-{version('shoal')}"


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiFields(CompletionFields):
    stream_options: StreamOptions = StreamOptions()
    verbose: bool = False  # llama.cpp's: adds the prompt as the model read it


async def respond(
    service: Service,
    generation: ActiveGeneration,
    body: OpenAiFields,
    *,
    prefix: str,
    kind: str,
    choices: Callable[[Chunk], list[dict[str, Any]]],
) -> Response:
    """`choices` gives one choice for a whole result, and one for each event of a streamed chunk."""
    common = {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": generation.name}
    common["system_fingerprint"] = _FINGERPRINT
    latest: Chunk | None = None

    def unstreamed(results: list[Result]) -> dict[str, Any]:
        all_choices = [choice for result in results for choice in choices(result)]
        fields = {"choices": all_choices, "usage": _usage(generation), "timings": timings(results[0])}
        return common | fields | _verbose(generation, body, results[0])

    def encode(chunk: Chunk) -> Iterator[bytes]:
        nonlocal latest
        latest, progress = chunk, progress_fields(chunk)
        listed = choices(chunk) or [_empty_choice(chunk, kind)] * bool(progress)
        for choice in listed:
            event: dict[str, Any] = {**common, "choices": [choice], **progress}
            if body.stream_options.continuous_usage_stats:
                event["usage"] = _usage(generation)
            if choice["finish_reason"] or (body.timings_per_token and choice is listed[-1]):
                event["timings"] = timings(chunk)
            yield data_event(event | _verbose(generation, body, chunk) if choice["finish_reason"] else event)

    async def pieces() -> AsyncGenerator[bytes]:
        async for piece in generation.encoded(encode):
            yield piece
        if latest and body.stream_options.include_usage:
            yield data_event(common | {"choices": [], "usage": _usage(generation), "timings": timings(latest)}) + DONE
        else:
            yield DONE

    if not body.stream:
        return await generation.respond(unstreamed)
    return event_stream(pieces(), lambda error: data_event(service.error_body(error)))


def _empty_choice(chunk: Chunk, kind: str) -> dict[str, Any]:
    nothing: dict[str, Any] = {"text": ""} if kind == "text_completion" else {"delta": {}}
    return {"index": chunk.index, **nothing, "logprobs": None, "finish_reason": None}


def _verbose(generation: ActiveGeneration, body: OpenAiFields, chunk: Chunk) -> dict[str, Any]:
    prompt = generation.request.prompts[chunk.index // body.n]
    return {"__verbose": {"prompt": generation.model.vocabulary.decode(prompt)}} if body.verbose else {}


def _usage(generation: ActiveGeneration) -> dict[str, Any]:
    context = generation.context
    return {
        "prompt_tokens": context.prompt_tokens,
        "completion_tokens": context.completion_tokens,
        "total_tokens": context.prompt_tokens + context.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": context.cached_tokens},
    }
