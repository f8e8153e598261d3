"""A mixture of experts that doesn't fit in memory, on random weights of Qwen3-30B-A3B's shape. Linux only.

python -m benchmarks.on_disk share [--layers 24] [--share 0.333]   beside the same model all in memory
python -m benchmarks.on_disk peers --llama FOLDER --ik FOLDER [--rows 64]   on a file 1.5 times the machine's memory

The file is dropped from the page cache before each side starts.
"""

import argparse
import itertools
import multiprocessing
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import psutil

from benchmarks.load import evict
from benchmarks.support.files import FOLDER
from benchmarks.support.peer_programs import add_peer_flags, chosen_peers
from benchmarks.support.server import HTTP, serve
from benchmarks.support.shapes import write_unevenly_routed
from benchmarks.whole_jobs import passages, user
from shoal import Engine, Sampling, _host
from shoal.catalog.downloads import ModelFiles
from shoal.checkpoints.direct import disk_rate
from shoal.engine.plan import plan_load
from shoal.options import LoadOptions

LAYER_BYTES, EXPERT_BYTES = 352e6, 3 * 768 * 2048 * 18 // 32
LABELS = ["syntax", "objects", "functions", "errors"]
OPTIONS = {"ctx_size": 4352, "kv_tokens": 16384, "drafts": False}
ALONE_TOKENS, STREAMS, STREAM_TOKENS = 128, 32, 24


def model_file(layers: int) -> Path:
    if not (path := FOLDER / f"unevenly-routed-{layers}.gguf").exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        write_unevenly_routed(partial_path := path.with_suffix(".partial"), layers)
        partial_path.rename(path)
    return path


def texts(count: int, words: int, seed: int) -> list[str]:
    rng, every = random.Random(seed), " ".join(passages(1000)).split()
    return [" ".join(every[at : at + words]) for at in rng.sample(range(len(every) - words), count)]


# Each case returns its seconds, and something that both sides must agree on.
Timing = tuple[float, object]


def job(engine: Engine, seed: int) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        rows = list(engine.batch(texts(500, 20, seed), Path(folder, "out.jsonl"), choices=LABELS, progress=False))
        return time.perf_counter() - began, [(row["output"], row["confidence"]) for row in rows]


def prefill(engine: Engine, seed: int) -> Timing:
    prompt = engine._runner.model.vocabulary.encode(texts(1, 4096, seed)[0])[:4096]
    (result,) = engine.generate(prompt, Sampling(max_tokens=1, temperature=0, logprobs=True))
    return result.usage.prompt_seconds, result.logprobs


def decode(engine: Engine, seed: int, requests: int, tokens: int) -> Timing:
    sampling = Sampling(max_tokens=tokens, temperature=1, seed=seed, n=requests, ignore_eos=True)
    chunks = list(engine.stream(texts(1, 4, seed)[0], sampling))
    return chunks[-1].usage.completion_seconds, sorted((each.index, *each.tokens) for each in chunks)


CASES: dict[str, Callable[[Engine, int], Timing]] = {
    "A labelling job of 500 rows": job,
    "A prefill of 4,096 tokens": prefill,
    f"{STREAMS} streams": partial(decode, requests=STREAMS, tokens=STREAM_TOKENS),
    "One request": partial(decode, requests=1, tokens=ALONE_TOKENS),
}

_engines: list[Engine] = []  # each side's process has one


def _open(path: Path, memory: int | None) -> None:
    _engines.append(Engine(path, memory=memory, **OPTIONS))
    decode(_engines[0], -1, STREAMS, 16)


def _run(case: str, seed: int) -> tuple[float, object, int]:
    """A case's timing, and the bytes of the experts that were chosen and not in memory."""
    streaming = _engines[0]._runner._loop.replicas[0].executor.stage.streaming
    before = streaming.missed_experts if streaming else 0
    return *CASES[case](_engines[0], seed), (streaming.missed_experts - before) * EXPERT_BYTES if streaming else 0


def _peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory_for(path: Path, share: float) -> int:
    """The least `memory` that holds this share of the experts, with those that are being read."""
    for memory in itertools.count(500_000_000, 20_000_000):
        plan = plan_load("it", ModelFiles(path), LoadOptions(memory=memory, **OPTIONS))
        if plan.on_disk and plan.on_disk.expert_share >= share:
            print(f"--memory {memory / 1e9:.2f}GB: {plan.describe_disk()}")
            return memory
    raise AssertionError


def share(options: argparse.Namespace) -> None:
    path = model_file(options.layers)
    memory = memory_for(path, options.share)
    with ExitStack() as stack:
        sides = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in range(2)]
        for side, cap in zip(sides, (None, memory), strict=True):
            side.submit(_open, path, cap).result()
            evict([path])
        for case in (each for each in CASES if options.case in each):
            runs, rate = [], statistics.median(disk_rate([path]) for _ in range(5))
            for seed in range(options.runs):
                (whole, expected, _), (streamed, result, read) = (
                    each.submit(_run, case, seed).result() for each in sides
                )
                if result != expected:
                    raise SystemExit(f"{case}: the answers differ")
                runs.append((whole, streamed, read))
            whole, streamed, read = map(statistics.median, zip(*runs, strict=True))
            print(
                f"{case}: {streamed:.2f} s against {whole:.2f} s in memory, {whole / streamed:.0%}. "
                f"It missed {read / 1e9:.1f} GB, which takes {read / rate:.2f} s at {rate / 1e9:.1f} GB/s",
                flush=True,
            )
        print(f"The peak was {(sides[1].submit(_peak_bytes).result() - memory) / 1e6:+.0f} MB from --memory")


def time_server(start: Callable[[], AbstractContextManager[str]], path: Path, rows: int) -> tuple[float, float]:
    """The seconds of a job whose answers are one token, and then one request's tokens a second."""
    evict([path])
    with start() as url, ThreadPoolExecutor(rows) as pool:

        def chat(text: str, tokens: int) -> float:
            body = {"messages": [user(text)], "max_tokens": tokens, "temperature": 1, "seed": 0, "ignore_eos": True}
            body |= {"top_k": 0, "top_p": 1, "min_p": 0, "cache_prompt": True}
            began = time.perf_counter()
            HTTP.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
            return time.perf_counter() - began

        began, ask = time.perf_counter(), f"Is this about {', '.join(LABELS)}?"
        list(pool.map(lambda text: chat(f"{ask}\n{text}", 1), texts(rows, 20, 0)))
        seconds = time.perf_counter() - began
        chat("Why?", 1)  # so that the next two compute the same of their prompt
        return seconds, 48 / (chat("Why?", 49) - chat("Why?", 1))


def peers(options: argparse.Namespace) -> None:
    path, threads = model_file(round(1.5 * psutil.virtual_memory().total / LAYER_BYTES)), _host.usable_cores()

    @contextmanager
    def ours() -> Iterator[str]:
        with serve(path, "--no-drafts") as server:
            yield server.url
            print(re.search("loaded .*", server.log.read_text())[0])

    # Their weights must stay mapped, so neither can repack them. A large batch reads each expert the fewest times.
    flags = "-m", path, "-t", threads, "-np", 32, "-c", 32 * 256, "-b", 4096, "-ub", 4096, "--jinja", "--cache-ram", 0
    own_flags = {"llama.cpp": ["--no-repack"], "ik_llama.cpp": []}
    sides = {"Shoal": ours} | {
        peer.name: partial(peer.serve, *flags, "--no-warmup", *own_flags[peer.name]) for peer in chosen_peers(options)
    }
    for name, start in sides.items():
        seconds, speed = time_server(start, path, options.rows)
        print(f"{name}: {options.rows} rows in {seconds:.1f} s, and {speed:.2f} tokens/s for one request", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("against", choices=["share", "peers"])
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--share", type=float, default=1 / 3, help="of the experts, in memory")
    parser.add_argument("--case", default="", help="part of a case's name")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--rows", type=int, default=64)
    add_peer_flags(parser)
    options = parser.parse_args()
    (share if options.against == "share" else peers)(options)


if __name__ == "__main__":
    main()
