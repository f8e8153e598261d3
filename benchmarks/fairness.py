"""One key's first token while another fills the server, and what sharing costs in throughput.

The first key sends requests of 100 prompt tokens and 64 generated, to a batch of 32. The second sends one at a time.
"""

import asyncio
import random
import statistics
import time

import httpx

from benchmarks.support.server import serve

MODEL, PARALLEL, QUEUED = "HuggingFaceTB/SmolLM2-135M-Instruct", 32, 200
ROUNDS = 3


async def ask(http: httpx.AsyncClient, key: str, tokens: int) -> float:
    body = {"prompt": random.choices(range(100, 40_000), k=100), "max_tokens": tokens, "ignore_eos": True}
    began = time.perf_counter()
    (await http.post("/v1/completions", json=body, headers={"x-api-key": key})).raise_for_status()
    return time.perf_counter() - began


async def first_token(http: httpx.AsyncClient, in_flight: int) -> float:
    async def keep_sending(first: int) -> None:
        await ask(http, "ann", first)  # so that they don't all end together
        while True:
            await ask(http, "ann", 64)

    crowd = [asyncio.create_task(keep_sending(1 + 2 * number % 64)) for number in range(in_flight)]
    await asyncio.sleep(5)
    seconds = [await asyncio.sleep(random.random() / 2) or await ask(http, "bob", 1) for _ in range(20)]
    for task in crowd:
        task.cancel()
    return statistics.median(seconds)


async def throughput(http: httpx.AsyncClient, second_key: str) -> float:
    """Requests a second, for the same work from one key or from two."""

    async def one_at_a_time() -> None:
        for _ in range(16):
            await ask(http, second_key, 8)

    began = time.perf_counter()
    await asyncio.gather(one_at_a_time(), *(ask(http, "ann", 64) for _ in range(PARALLEL + QUEUED)))
    return (PARALLEL + QUEUED + 16) / (time.perf_counter() - began)


async def main(url: str) -> None:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, limits=limits, timeout=600, trust_env=False) as http:
        for label, in_flight in (("idle", 0), ("full", PARALLEL), (f"with {QUEUED} queued", PARALLEL + QUEUED)):
            print(f"first token, {label}: {await first_token(http, in_flight):.3f} s", flush=True)
        for _ in range(ROUNDS):
            one, two = await throughput(http, "ann"), await throughput(http, "bob")
            print(f"requests a second: {one:.2f} with one key, {two:.2f} with two, {two / one:.3f}", flush=True)


if __name__ == "__main__":
    with serve(MODEL, "--parallel", PARALLEL, "--api-keys", "ann=ann", "--api-keys", "bob=bob") as server:
        asyncio.run(main(server.url))
