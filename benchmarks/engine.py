"""The engine's features: schemas, fairness, thread oversubscription, start-up time and memory.

python -m benchmarks.engine [kv_type] [schemas] [scores] [fairness] [threads] [start] [memory]
"""

import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pydoc_data.topics import topics

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from benchmarks.support.timing import interleaved_medians
from shoal import Engine, Sampling, Tokenizer
from shoal._host import usable_cores
from shoal.engine.bench import measure

PERSON = {
    "type": "object",
    "properties": {
        "people": {
            "type": "array",
            "minItems": 20,
            "items": {
                "type": "object",
                "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}},
                "required": ["name", "age", "job"],
                "additionalProperties": False,
            },
        }
    },
    "required": ["people"],
}


def decode_speed(engine: Engine, prompts: list[str], sampling: Sampling) -> float:
    results = engine.generate([[{"role": "user", "content": prompt}] for prompt in prompts], sampling)
    return sum(len(result.tokens) - 1 for result in results) / max(r.usage.completion_seconds for r in results)


def kv_type() -> None:
    path, short = gguf_file("1.7B-Q4_0"), Sampling(max_tokens=32, temperature=0, ignore_eos=True)
    prompt = Tokenizer.load(path).encode(" ".join(" ".join(topics.values()).split())[:30000])[:4096]
    with Engine(path, kv_type="q8_0", drafts=False) as small, Engine(path, drafts=False) as plain:

        def speed(engine: Engine) -> float:
            (result,) = engine.generate([prompt], short)
            return 31 / result.usage.completion_seconds

        for engine in (small, plain):
            print(f"prefill: {4096 / engine.generate([prompt], short)[0].usage.prompt_seconds:.1f} tokens/s")
        on, off = interleaved_medians(lambda: speed(small), lambda: speed(plain))
        print(f"q8_0 KV after 4,096 tokens, 1.7B Q4_0: {on:.1f} tokens/s against {off:.1f}, {on / off:.2f}x")


def schemas() -> None:
    plain = Sampling(max_tokens=40, ignore_eos=True, seed=0, n=16)
    with Engine(gguf_file("1.7B-Q4_0"), drafts=False) as engine:
        cases = (replace(plain, json_schema=PERSON), plain)
        schema, free = interleaved_medians(
            *(lambda s=case: decode_speed(engine, ["List people as JSON."], s) for case in cases)
        )
    print(f"a schema on all 16 rows, 1.7B Q4_0: {schema:.1f} tokens/s against {free:.1f}, {schema / free:.0%}")


def scores() -> None:
    scored = Sampling(max_tokens=0, prompt_logprobs=True, top_logprobs=1)

    def seconds(endings: int, *, together: bool = True) -> float:
        context, began = random.choices(range(49152), k=700), time.perf_counter()
        prompts = [context + random.choices(range(49152), k=12) for _ in range(endings)]
        for some in [prompts] if together else prompts:
            engine.generate(some, scored)
        return time.perf_counter() - began

    with Engine(gguf_file("1.7B-Q4_0")) as engine:
        one, *eight = interleaved_medians(lambda: seconds(1), lambda: seconds(8), lambda: seconds(8, together=False))
    together, in_turn = (each / one for each in eight)
    print(f"eight endings of 12 tokens after 700: {together:.2f}x the {one:.1f} s of one, and {in_turn:.2f}x in turn")


def fairness() -> None:
    gaps = []

    def prefill() -> float:
        prompt, began = random.choices(range(49152), k=4000), time.perf_counter()
        engine.generate(prompt, Sampling(max_tokens=1))
        return 4000 / (time.perf_counter() - began)

    def prefill_beside_a_stream() -> float:
        stream = engine.stream("Once upon a time", Sampling(ignore_eos=True))
        next(stream)
        with ThreadPoolExecutor(1) as pool:
            times = pool.submit(lambda: [time.perf_counter() for _ in stream])
            speed = prefill()
            stream.close()
        gaps.extend(after - before for before, after in pairwise(times.result()))
        return speed

    with Engine(gguf_file("135M-Q4_0")) as engine:
        shared, alone = interleaved_medians(prefill_beside_a_stream, prefill)
    print(
        f"a 4,000-token prompt, 135M Q4_0: longest gap {max(gaps):.2f} s; prefill {shared:.0f} of {alone:.0f} tokens/s"
    )


def threads() -> None:
    def speed(count: int, busy: int) -> float:
        spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        try:
            with Engine(gguf_file("135M-Q4_0"), threads=count, drafts=False) as engine:
                return measure(engine._runner, 8, 128, 4)["speed_tg"]
        finally:
            for spinner in spinners:
                spinner.kill()
                spinner.wait()

    cores = usable_cores()
    cases = [(cores, 0), (4 * cores, 0), (cores, cores // 2), (cores, cores)]
    speeds = interleaved_medians(*(lambda case=case: speed(*case) for case in cases))
    for (count, busy), each in zip(cases, speeds, strict=True):
        print(
            f"135M Q4_0, batch 4, {count} threads, {busy} busy processes: {each:.0f} tokens/s, {each / speeds[0]:.0%}"
        )


def start() -> None:
    def first_token() -> float:
        command = [
            sys.executable,
            "-m",
            "shoal",
            "run",
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "Hi",
            "--max-tokens",
            "8",
        ]
        began = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.stdout.read()
        return seconds

    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"SHOAL_HOME": home}
        cold, (warm,) = first_token(), interleaved_medians(first_token)
        print(f"first token from 135M safetensors: {cold:.1f} s at first, then {warm:.1f} s")


def memory() -> None:
    """Reads the process's peak memory, so it must run before the other benchmarks."""
    with Engine(gguf_file("1.7B-Q4_0")) as engine:
        engine.generate([random.choices(range(49152), k=128) for _ in range(16)], Sampling(max_tokens=16))
        model, touched = engine._runner.model, engine._runner.stats.touched
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    weights, kv = model.card.size / 1e6, model.cache_bytes(touched) / 1e6
    print(f"1.7B Q4_0, 16 requests: peak {peak:.0f} MB with {weights:.0f} MB of weights and {kv:.0f} MB of KV")


if __name__ == "__main__":
    for benchmark in selected(__doc__, memory, start, kv_type, schemas, scores, fairness, threads):
        benchmark()
