"""64 clients against a real server with a small KV pool: mixed lengths, schemas, streams and disconnects.

python -m benchmarks.soak [--minutes 20]

It prints each check with its figure, and exits with 1 if any fails.
"""

import argparse
import asyncio
import json
import random
import re
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from pydoc_data.topics import topics
from typing import Any

import httpx
import psutil

from benchmarks.support.server import serve
from tests.support.models import SMOL

_STUCK_SECONDS = 300
_SAMPLED = 60
_WORDS = " ".join(topics.values()).split()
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
    text = words(rng.randrange(len(_WORDS) - 500), rng.choice([3, 10, 10, 30, 30, 80, 350]))
    body = {"messages": [*system, {"role": "user", "content": text}], "seed": rng.randrange(1 << 30), "logprobs": True}
    body |= {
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


async def soak(url: str, server: psutil.Process, minutes: float, clients: int) -> list[tuple[bool, str]]:
    seen, until = Observations(), time.monotonic() + 60 * minutes
    async with httpx.AsyncClient(base_url=url, timeout=_STUCK_SECONDS, trust_env=False) as http:
        await asyncio.gather(watch(http, server, until, seen), *(client(url, n, until, seen) for n in range(clients)))
        await asyncio.sleep(2)
        found = re.findall(r"^shoal_(\w+)\{model=\"[^\"]*\"\} (\S+)$", (await http.get("/metrics")).text, re.MULTILINE)
        metrics = {name: int(float(value)) for name, value in found}
        sampled = random.Random(0).sample(seen.answers, min(_SAMPLED, len(seen.answers)))
        equal = sum([await answer(http, body | {"cache_prompt": False}, False) == given for body, given in sampled])
    leftovers = [
        metrics[name] for name in ("kv_used_tokens", "requests_running", "requests_waiting", "failed_steps_total")
    ]
    p99, fifth = statistics.quantiles(seen.health, n=100)[-1], len(seen.memory) // 5
    fifths = [statistics.median(seen.memory[n * fifth : (n + 1) * fifth]) / 1e6 for n in range(5)]
    print(f"{metrics['generated_tokens_total']:,} tokens generated, {metrics['preemptions_total']:,} preemptions")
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with serve(SMOL, "--ctx-size", 2048, "--kv-tokens", 2048) as server:
        checks = asyncio.run(soak(server.url, server.process, options.minutes, options.clients))
        faults = server.faults()
    checks.append((not faults, f"errors and 5xx in the server's log: {faults[:3]}"))
    for passed, line in checks:
        print("ok  " if passed else "FAIL", line)
    raise SystemExit(not all(passed for passed, _ in checks))


if __name__ == "__main__":
    main()
