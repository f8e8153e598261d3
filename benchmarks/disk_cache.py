"""The disk cache, through `shoal serve`.

restart: a 4,000-token prompt's first token, cold and then from a new server, with the files out of the page cache.
writing: what saving costs a server that is busy with prompts that it has never seen.

MODEL and TOKENS in the environment replace either one's model and prompt length, and DURATION writing's 90 seconds.
"""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from benchmarks.support.server import HTTP, ServerProcess, serve

_CLIENTS = 2


def restart() -> None:
    model, length = _chosen("1.7B-Q4_0", 4000)
    seconds, logprobs = [], []
    with tempfile.TemporaryDirectory() as home:
        for name in ("cold", "after a restart"):
            with serve(model, "--ctx-size", length + 64, "--parallel", 1, home=Path(home)) as server:
                _complete(server, _prompt(-1, 20), 1)
                began = time.perf_counter()
                first = _complete(server, _prompt(0, length), 1)
                seconds.append(time.perf_counter() - began)
                usage, longer = first["usage"], _complete(server, _prompt(0, length), 16)
                logprobs.append([each["choices"][0]["logprobs"] for each in (first, longer)])
            files = list(Path(home).glob("prompt-cache/*/*.kv"))
            size, cached = sum(map(_drop_from_page_cache, files)), usage["prompt_tokens_details"]["cached_tokens"]
            print(f"{name}: {seconds[-1]:.2f} s, {cached:,} tokens cached; {size / 1e6:.0f} MB in {len(files)} files")
    print(f"{seconds[0] / seconds[1]:.0f}x sooner; the same log probabilities: {logprobs[0] == logprobs[1]}")


def writing() -> None:
    model, length = _chosen("1.7B-Q4_0", 520)
    seeds = iter(range(10**6))

    def busy(server: ServerProcess) -> float:
        prompts, began = new_prompts(next(seeds), length), time.perf_counter()
        complete_together(server, prompts)
        seconds = time.perf_counter() - began
        time.sleep(0.2)  # so that its last write isn't charged to the other server
        return seconds

    with servers_off_and_on(model, length) as (off, on):
        busy(off), busy(on)
        pairs, deadline = [], time.monotonic() + float(os.environ.get("DURATION", 90))
        while len(pairs) < 2 or time.monotonic() < deadline:
            pairs.append((busy(off), busy(on)) if len(pairs) % 2 else (busy(on), busy(off))[::-1])
    without, saving = map(statistics.median, zip(*pairs, strict=True))
    low, cost, high = statistics.quantiles([second / first - 1 for first, second in pairs], method="inclusive")
    print(f"{without:.2f} s without the disk cache and {saving:.2f} s with it")
    print(f"it costs {cost:+.1%}; the middle half of {len(pairs)} pairs is from {low:+.1%} to {high:+.1%}")


@contextmanager
def servers_off_and_on(model: Path, length: int) -> Iterator[tuple[ServerProcess, ServerProcess]]:
    """One server without the disk cache and one with it, for prompts of up to `length` tokens."""
    # With room for only these requests, one round touches all the KV pages, so no later one pays for their faults.
    context = length + 64
    flags = model, "--ctx-size", context, "--parallel", _CLIENTS, "--kv-tokens", _CLIENTS * context, "--no-drafts"
    with serve(*flags, "--disk-cache", 0) as off, serve(*flags) as on:
        yield off, on


def new_prompts(seed: int, length: int) -> list[list[int]]:
    return [_prompt(seed * _CLIENTS + index, length) for index in range(_CLIENTS)]


def complete_together(server: ServerProcess, prompts: list[list[int]]) -> list[dict]:
    with ThreadPoolExecutor(_CLIENTS) as pool:
        return list(pool.map(lambda prompt: _complete(server, prompt, 16), prompts))


def _chosen(model: str, tokens: int) -> tuple[Path, int]:
    return gguf_file(os.environ.get("MODEL", model)), int(os.environ.get("TOKENS", tokens))


def _prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 20000), k=length)


def _complete(server: ServerProcess, prompt: list[int], tokens: int) -> dict:
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 5}
    return HTTP.post(f"{server.url}/v1/completions", json=body).raise_for_status().json()


def _drop_from_page_cache(path: Path) -> int:
    """Returns its size."""
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path.stat().st_size


if __name__ == "__main__":
    for benchmark in selected(__doc__, restart, writing):
        benchmark()
