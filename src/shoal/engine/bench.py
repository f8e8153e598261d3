"""Times the whole engine, sampling and detokenising included, as llama.cpp's batched benchmark times its model."""

import random
import time

from shoal._errors import RequestError
from shoal.engine.request import GenerateRequest
from shoal.engine.runner import Runner
from shoal.options.sampling import Sampling


def measure(runner: Runner, pp: int, tg: int, pl: int, shared: bool = False) -> dict[str, float]:
    """Time `pl` requests, each with `pp` random prompt tokens and `tg` decode steps. The names are llama.cpp's.

    The two phases are timed apart, or early requests would decode while late ones are still being read. The prompts
    run once to fill the cache and then again, and the second run is timed from when every request is decoding.
    If the prompt is `shared`, it is read once, and each request adds a token of its own.
    """
    size = runner.model.card.spec.vocabulary
    prompts = [[random.randrange(size) for _ in range(pp)] for _ in range(1 if shared else pl)]
    began = time.perf_counter()
    runner.submit(GenerateRequest(prompts, Sampling(max_tokens=1), streamed=False)).mailbox.take()
    t_pp, read = time.perf_counter() - began, len(prompts) * pp
    if shared:
        prompts = [[*prompts[0], own % size] for own in range(pl)]
    t_tg = _decode_seconds(runner, prompts, tg) if tg else 0.0
    return {
        "pp": pp,
        "tg": tg,
        "pl": pl,
        "n_kv": read + pl * tg,
        "t_pp": t_pp,
        "speed_pp": read / t_pp,
        "t_tg": t_tg,
        "speed_tg": pl * tg / t_tg if tg else 0.0,
        "t": t_pp + t_tg,
        "speed": (read + pl * tg) / (t_pp + t_tg),
    }


def _decode_seconds(runner: Runner, prompts: list[list[int]], steps: int) -> float:
    handle = runner.submit(GenerateRequest(prompts, Sampling(ignore_eos=True)))
    started: set[int] = set()
    # Each choice's own clock, on the model's thread: (tokens, seconds) when the last of them got its first token.
    marks: dict[int, tuple[int, float]] = {}
    try:
        while chunks := handle.mailbox.take():
            for chunk in chunks:
                started.add(chunk.index)
                if len(started) == len(prompts):
                    usage = chunk.usage
                    tokens, seconds = marks.setdefault(chunk.index, (usage.completion_tokens, usage.completion_seconds))
                    if usage.completion_tokens - tokens == steps:
                        return usage.completion_seconds - seconds
    finally:
        handle.cancel()
    raise RequestError(
        "the context ended before the benchmark did; use fewer prompt or answer tokens, or raise `ctx_size`"
    )
