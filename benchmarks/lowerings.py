"""Times a model's first layers under each lowering that this processor can run, in turns, in milliseconds a step.

python -m benchmarks.lowerings 1.7B-Q4_0 1.7B-Q4_K_M
"""

import argparse
import statistics
import time
from contextlib import ExitStack, closing

from benchmarks.support.files import gguf_file
from shoal._host import usable_cores
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import Span
from shoal.backends.cpu.stage import CpuStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from tests.backends.cpu.support import TARGETS

LAYERS, ROUNDS = 8, 25


def step_seconds(stage: CpuStage, tokens: int) -> float:
    time.sleep(0.005)  # the last stage's threads spin for a moment
    began = time.perf_counter()
    stage.forward([Span(0, range(1000, 1000 + tokens), [range(8)], None)], None)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=["1.7B-Q4_0"], help="paths, or names such as 135M-Q8_0")
    parser.add_argument("--threads", type=int, default=usable_cores())
    options, targets = parser.parse_args(), [target for target in TARGETS if target.lowering != "portable"]
    print(f"The median of {ROUNDS} steps, and the best.\n")
    print(
        f"| File | Tokens | {' | '.join(target.lowering for target in targets)} |\n|---|{'--:|' * (len(targets) + 1)}"
    )
    for name in options.files:
        model, capacity = build_model(open_checkpoint(gguf_file(name))), Capacity(8, 128, 128)
        with ExitStack() as stack:
            stages = [
                stack.enter_context(
                    closing(CpuStage(model, range(LAYERS), capacity, threads=options.threads, target=target))
                )
                for target in targets
            ]
            for tokens in (1, 16, 128):
                rounds = [[step_seconds(stage, tokens) for stage in stages] for _ in range(ROUNDS)]
                cells = [
                    f"{1e3 * statistics.median(each):.1f}, {1e3 * min(each):.1f}" for each in zip(*rounds, strict=True)
                ]
                print(f"| {name} | {tokens} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
