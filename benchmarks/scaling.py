"""The speed-up that a decode step's tasks and serial work allow on many threads, for a machine that has few.

An engine plans its steps for 32 threads, and one thread runs and times each kernel call. The result is a bound: it
takes a call's tasks as equal, and knows nothing of memory bandwidth, which limits one request long before this does.
"""

import argparse
import ctypes
import math
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from unittest.mock import patch

import numpy as np

from benchmarks.support.files import gguf_file
from shoal import Engine, Sampling
from shoal.backends.cpu.threads import KernelCall, ThreadPool
from shoal.backends.local import LocalExecutor
from shoal.jit import compiler

FILES = ["1.7B-Q4_0", "Qwen3-30B-A3B-Q4_0", "Qwen3.5-2B-Q4_0"]
PLANNED_THREADS, THREADS, STEPS = 32, (8, 16, 32, 64), 12

_Kernel = ctypes.PYFUNCTYPE(None, *[ctypes.c_int64] * 3)


@dataclass
class TimedCall:
    kernel: int
    claims: int  # tasks, in units of the call's grain
    seconds: float


@dataclass
class TimedStep:
    decodes: int
    began: float
    calls: list[TimedCall] = field(default_factory=list)
    in_pool: float = 0.0


def timed_steps(engine: Engine, batch: int, context: int) -> list[TimedStep]:
    """A step's times are the CPU time of the model's thread, and a call's are the clock's."""
    steps, submit = list[TimedStep](), LocalExecutor.submit

    def timed_submit(executor, spans):
        steps.append(TimedStep(sum(len(span.tokens) == 1 for span in spans), time.thread_time()))
        return submit(executor, spans)

    def timed_run(_, address):
        began = time.thread_time()
        while (call := KernelCall(*(ctypes.c_int64 * len(KernelCall._fields)).from_address(address))).kernel:
            tasks = ctypes.c_int64.from_address(call.count_address).value * call.tasks_per_count
            kernel, times = _Kernel(call.kernel), [time.perf_counter()]
            for count in (tasks, 0):  # an empty call shows what Python adds
                if tasks > 1 or count:  # a call of one task may not look at its range
                    kernel(call.arguments, 0, count)
                times.append(time.perf_counter())
            seconds = max(0.0, 2 * times[1] - times[0] - times[2]) if tasks else 0.0
            steps[-1].calls.append(TimedCall(call.kernel, -(-tasks // call.grain), seconds))
            address += 8 * len(KernelCall._fields)
        steps[-1].in_pool += time.thread_time() - began

    prompts = np.random.default_rng(0).integers(1000, 30000, (batch, context)).tolist()
    tokens = STEPS + (batch - 1) * context // 64  # the first request must outlast the others' prompts
    with patch.object(LocalExecutor, "submit", timed_submit), patch.object(ThreadPool, "run", timed_run):
        engine.generate(prompts, Sampling(max_tokens=tokens, ignore_eos=True, top_k=40, top_p=0.95, seed=0))
    return steps


def report(steps: list[TimedStep], batch: int, handover: float) -> None:
    pairs = [(step, after) for step, after in pairwise(steps) if step.decodes == batch][1:]
    python = statistics.median(after.began - step.began - step.in_pool for step, after in pairs)
    calls = [
        TimedCall(same[0].kernel, statistics.median_low(c.claims for c in same), min(c.seconds for c in same))
        for same in zip(*(step.calls for step, _ in pairs), strict=True)
    ]
    calls = [call for call in calls if call.claims]
    total = python + sum(call.seconds for call in calls)
    names = {address: key[1].split("-")[0] for key, (address, _) in compiler._loaded.items()}
    kinds = defaultdict(list)
    for call in calls:
        kinds[names[call.kernel], call.claims < PLANNED_THREADS].append(call)
    print(f"  {'kernel':20}{'calls':>6}{'tasks':>14}{'µs a call':>11}{'share':>8}")
    for (name, _), same in kinds.items():
        seconds, claims = sum(call.seconds for call in same), sorted({call.claims for call in same})
        tasks = f"{claims[0]} to {claims[-1]}" if len(claims) > 1 else claims[0]
        print(f"  {name:20}{len(same):6}{tasks:>14}{seconds / len(same) * 1e6:11.1f}{seconds / total:8.2%}")
    single = sum(call.seconds for call in calls if call.claims == 1)
    print(
        f"  one thread: {total * 1e3:.1f} ms; serial: {python / total:.2%} in Python, {single / total:.2%} in kernels"
    )
    for cost in (0.0, handover):
        shared = sum(cost for call in calls if call.claims > 1)
        times = {
            threads: python + shared + sum(c.seconds * math.ceil(c.claims / threads) / c.claims for c in calls)
            for threads in THREADS
        }
        bounds = ", ".join(f"{total / seconds:.1f}x on {threads}" for threads, seconds in times.items())
        print(f"  with {cost * 1e6:g} µs to share a call: {bounds}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=FILES, help="paths, or names like 135M-Q8_0")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--context", type=int, default=8, help="tokens in each prompt")
    parser.add_argument("--handover", type=float, default=2.0, help="assumed microseconds to share out a call")
    options = parser.parse_args()
    for name in options.files:
        with Engine(gguf_file(name), backend="cpu", threads=PLANNED_THREADS, drafts=False) as engine:
            for batch in options.batches:
                print(f"{name}, batch {batch}")
                report(timed_steps(engine, batch, options.context), batch, options.handover / 1e6)


if __name__ == "__main__":
    main()
