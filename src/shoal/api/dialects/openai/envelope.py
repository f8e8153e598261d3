"""The response around the choices of a completion or a chat completion, streamed or not."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

from starlette.responses import Response

from shoal.api.dialects.fields import Body, CompletionFields
from shoal.api.service import ActiveGeneration, Service, timings
from shoal.api.streaming import DONE, data_event, event_stream, new_id
from shoal.engine.requests.results import Chunk, Result


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiFields(CompletionFields):
    stream_options: StreamOptions = StreamOptions()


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

    def unstreamed(results: list[Result]) -> dict[str, Any]:
        all_choices = [choice for result in results for choice in choices(result)]
        return common | {"choices": all_choices, "usage": _usage(generation), "timings": timings(results[0].usage)}

    def encode(chunk: Chunk) -> Iterator[bytes]:
        for choice in choices(chunk):
            event: dict[str, Any] = {**common, "choices": [choice]}
            if body.stream_options.continuous_usage_stats:
                event["usage"] = _usage(generation)
            if choice["finish_reason"]:
                event["timings"] = timings(chunk.usage)
            yield data_event(event)

    async def pieces() -> AsyncGenerator[bytes]:
        async for piece in generation.encoded(encode):
            yield piece
        usage = data_event(common | {"choices": [], "usage": _usage(generation)})
        yield usage + DONE if body.stream_options.include_usage else DONE

    if not body.stream:
        return await generation.respond(unstreamed)
    return event_stream(pieces(), lambda error: data_event(service.error_body(error)))


def _usage(generation: ActiveGeneration) -> dict[str, Any]:
    context = generation.context
    return {
        "prompt_tokens": context.prompt_tokens,
        "completion_tokens": context.completion_tokens,
        "total_tokens": context.prompt_tokens + context.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": context.cached_tokens},
    }
