"""64 clients against a real server with a small KV pool: mixed lengths, schemas, streams and disconnects.

The server has SmolLM2-135M with two adapters, a tiny recurrent model and a small disk cache. It is stopped and started
again on the same home, by SIGKILL and by SIGTERM in turn.

python -m benchmarks.soak [--minutes 20] [--starts 3]

It prints each check with its figure, and exits with 1 if any fails.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import httpx
import psutil

from benchmarks.support.server import serve
from shoal.checkpoints.locate import locate
from tests.support.adapters import write_adapter
from tests.support.models import SMOL
from tests.support.tiny_models.recorded import write_safetensors

_STUCK_SECONDS = 300
_SAMPLED = 20
_METRIC = r'^shoal_(\w+)\{model="[^"]*"\} (\S+)$'
_WORDS = " ".join(topics.values()).split()
_MODELS = "smol", "smol", "first", "second", "recurrent"
_PATH = "/v1/chat/completions"


@dataclass
class Observations:
    outcomes: Counter[str] = field(default_factory=Counter)
    answers: list[tuple[dict[str, Any], Any]] = field(default_factory=list)
    slowest: float = 0.0
    health: list[float] = field(default_factory=list)
    memory: list[int] = field(default_factory=list)


def request(rng: random.Random) -> dict[str, Any]:
    def words(start: int, count: int) -> str:
        return " ".join(_WORDS[start : start + count])

    system = [{"role": "system", "content": words(1000 * rng.randrange(3), 120)}] * rng.randrange(2)
    model = rng.choice(_MODELS)
    if rng.random() < 0.1:  # long enough for the disk cache; the tiny model has a token for each byte
        system = [{"role": "system", "content": words(1000 * rng.randrange(2), 110 if model == "recurrent" else 420)}]
    text = words(
        rng.randrange(len(_WORDS) - 500), rng.choice([3, 10, 10, 30, 30, 80, 350][: 6 + (model != "recurrent")])
    )
    body = {"messages": [*system, {"role": "user", "content": text}], "seed": rng.randrange(1 << 30), "logprobs": True}
    body |= {
        "model": model,
        "max_tokens": rng.choice([1, 8, 24, 24, 64, 200]),
        "temperature": rng.choice([0, 0.8]),
        "n": rng.choice([1] * 9 + [2]),
    }
    if rng.random() < 0.25:
        fields = {"label": {"enum": rng.sample(_WORDS, 3)}, "score": {"type": "integer", "minimum": 0, "maximum": 9}}
        body["json_schema"] = {
            "type": "object",
            "properties": fields,
            "required": list(fields),
            "additionalProperties": False,
        }
    return body


async def answer(http: httpx.AsyncClient, body: dict[str, Any], streamed: bool) -> Any:
    """Each choice's text and logprobs, which show any change in the logits' bits."""
    texts, scores = [""] * body["n"], [[] for _ in range(body["n"])]
    async with http.stream("POST", _PATH, json=body | {"stream": streamed}) as response:
        response.raise_for_status()
        lines = (
            [line[6:] async for line in response.aiter_lines() if line.startswith("data:")]
            if streamed
            else [await response.aread(), "[DONE]"]
        )
    assert lines.pop() == "[DONE]", "a stream ended in an error"
    for choice in (choice for line in lines for choice in json.loads(line)["choices"]):
        texts[choice["index"]] += choice["delta" if streamed else "message"].get("content") or ""
        scores[choice["index"]] += [each["logprob"] for each in (choice["logprobs"] or {"content": []})["content"]]
    return texts, scores


async def client(url: str, seed: int, until: float, seen: Observations) -> None:
    rng = random.Random(seed)
    # There is no TLS, and 64 clients that each read the certificates would stall this process for seconds.
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False, verify=False) as http:
        while (began := time.monotonic()) < until:
            body, disconnects = request(rng), rng.random() < 0.2
            try:
                async with asyncio.timeout(
                    rng.choice([0.01, 1, 10, 30]) * rng.random() if disconnects else _STUCK_SECONDS
                ):
                    seen.answers.append((body, await answer(http, body, rng.random() < 0.6)))
                outcome = "answered"
            except TimeoutError:
                outcome = "disconnected" if disconnects else "stuck"
            except (httpx.HTTPError, AssertionError) as error:
                outcome = f"failed: {error!r:.80}"
            seen.outcomes[outcome] += 1
            seen.slowest = max(seen.slowest, time.monotonic() - began)


async def watch(http: httpx.AsyncClient, server: psutil.Process, until: float, seen: Observations) -> None:
    while (began := time.monotonic()) < until:
        if (status := (await http.get("/health")).status_code) != 200:
            seen.outcomes[f"failed: /health gave {status}"] += 1
        seen.health.append(time.monotonic() - began)
        seen.memory.append(server.memory_info().rss)
        await asyncio.sleep(0.1)


async def soak(
    url: str, server: psutil.Process, minutes: float, seeds: range, earlier: list[tuple[dict[str, Any], Any]]
) -> list[tuple[bool, str]]:
    """One server's life. `earlier` has answers from the servers before it, and gains this one's."""
    seen, until = Observations(), time.monotonic() + 60 * minutes
    async with httpx.AsyncClient(base_url=url, timeout=_STUCK_SECONDS, trust_env=False) as http:
        await asyncio.gather(watch(http, server, until, seen), *(client(url, n, until, seen) for n in seeds))
        await asyncio.sleep(2)
        metrics: Counter[str] = Counter()
        for name, value in re.findall(_METRIC, (await http.get("/metrics")).text, re.MULTILINE):
            metrics[name] += int(float(value))
        earlier += seen.answers
        sampled = random.Random(0).sample(earlier, min(_SAMPLED, len(earlier)))
        equal = sum([await answer(http, body | {"cache_prompt": False}, False) == given for body, given in sampled])
    leftovers = [
        metrics[name] for name in ("kv_used_tokens", "requests_running", "requests_waiting", "failed_steps_total")
    ]
    p99, fifth = statistics.quantiles(seen.health, n=100)[-1], len(seen.memory) // 5
    fifths = [statistics.median(seen.memory[n * fifth : (n + 1) * fifth]) / 1e6 for n in range(5)]
    print(f"{metrics['generated_tokens_total']:,} tokens generated, {metrics['preemptions_total']:,} preemptions")
    print(f"{metrics['disk_hit_tokens_total']:,} tokens from the disk cache")
    return [
        (
            seen.outcomes.keys() <= {"answered", "disconnected"},
            f"{dict(seen.outcomes)}; the slowest took {seen.slowest:.0f} s",
        ),
        (not any(leftovers), f"KV in use, running, waiting and failed steps at the end: {leftovers}"),
        (fifths[-1] < 1.02 * fifths[1], f"memory in each fifth: {', '.join(f'{each:.0f}' for each in fifths)} MB"),
        (
            p99 < 0.1,
            f"/health: p99 {p99 * 1e3:.0f} ms, slowest {max(seen.health) * 1e3:.0f} ms, of {len(seen.health):,}",
        ),
        (equal == len(sampled), f"{equal} of {len(sampled)} sampled answers equal their runs alone, logprobs included"),
    ]


def write_models(folder: Path) -> Path:
    """Gives the server's settings file."""
    (folder / "recurrent").mkdir()
    recurrent = write_safetensors(folder / "recurrent", "qwen3_5_moe_text")
    for seed, name in enumerate(["first", "second"]):
        write_adapter(folder / name, locate(SMOL), seed=seed)
    settings = f"""
        ctx-size = 2048
        kv-tokens = 4096
        disk-cache = "200MB"
        [models.smol]
        model = "{SMOL}"
        lora = {{first = "first", second = "second"}}
        [models.recurrent]
        model = {json.dumps(str(recurrent))}
    """
    (path := folder / "shoal.toml").write_text(settings)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--starts", type=int, default=3, help="the minutes are shared among them")
    options = parser.parse_args()
    answers, failed = [], False
    with tempfile.TemporaryDirectory() as name:
        config = write_models(Path(name))
        for start in range(options.starts):
            seeds, minutes = (
                range(start * options.clients, (start + 1) * options.clients),
                options.minutes / options.starts,
            )
            with serve("--config", config, home=Path(name, "home")) as server:
                checks = asyncio.run(soak(server.url, server.process, minutes, seeds, answers))
                checks.append((not server.faults(), f"errors and 5xx in the server's log: {server.faults()[:3]}"))
                if start % 2 == 0:
                    server.process.kill()
            for passed, line in checks:
                print("ok  " if passed else "FAIL", line, flush=True)
                failed |= not passed
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
