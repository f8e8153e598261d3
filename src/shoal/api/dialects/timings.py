"""llama-server's `timings` and `prompt_progress`, which it adds to OpenAI's shapes as well as to its own."""

from typing import Any

from shoal.engine.requests.results import Chunk, PrefillProgress


def timings(chunk: Chunk) -> dict[str, float]:
    usage = chunk.usage
    computed = (chunk.processed if isinstance(chunk, PrefillProgress) else usage.prompt_tokens) - usage.cached_tokens
    decoded = max(usage.completion_tokens - 1, 0)  # the first token is produced by prefill
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": computed,
        **_rates("prompt", computed, usage.prompt_seconds),
        "predicted_n": usage.completion_tokens,
        **_rates("predicted", decoded, usage.completion_seconds),
    }


def _rates(name: str, tokens: int, seconds: float) -> dict[str, float]:
    return {
        f"{name}_ms": seconds * 1e3,
        f"{name}_per_token_ms": seconds * 1e3 / tokens if tokens > 0 else 0.0,
        f"{name}_per_second": tokens / seconds if tokens > 0 and seconds else 0.0,
    }


def progress_fields(chunk: Chunk) -> dict[str, Any]:
    """Empty, unless the chunk reports a prefill's progress."""
    if not isinstance(chunk, PrefillProgress):
        return {}
    usage = chunk.usage
    counts = {"total": usage.prompt_tokens, "cache": usage.cached_tokens, "processed": chunk.processed}
    return {"prompt_progress": counts | {"time_ms": round(usage.prompt_seconds * 1e3)}}
