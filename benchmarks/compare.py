"""Runs Shoal and llama.cpp alternately on the same files, and prints the median of three runs.

python -m benchmarks.compare 1.7B-Q4_0 --plot docs/images/throughput.png
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.limits import measure_limits, roofline
from benchmarks.support.files import gguf_file
from shoal._host import usable_cores
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.bench import measure
from shoal.engine.hosting.loading import LoadOptions
from shoal.engine.hosting.runner import Runner
from shoal.models.build import build_model

if TYPE_CHECKING:
    from benchmarks.support.peer import LlamaCpp

Speeds = dict[str, float]


def measure_both(runner: Runner, peer: "LlamaCpp", pp: int, tg: int, pl: int) -> tuple[Speeds, Speeds]:
    """As in llama-batched-bench: `pl` sequences, each with a prompt of `pp` tokens, generate `tg` tokens each."""
    ours, theirs = [], []
    for _ in range(3):
        ours.append(measure(runner, pp, tg, pl))
        time.sleep(0.1)  # each side's threads spin for a moment
        theirs.append(peer.measure(pp, tg, pl))
        time.sleep(0.1)
    keys = ("speed_pp", "speed_tg")
    first, second = ({key: statistics.median(run[key] for run in runs) for key in keys} for runs in (ours, theirs))
    return first, second


def compare(name: str, options: argparse.Namespace, limits: Speeds | None) -> dict[int, tuple[float, float]]:
    from benchmarks.support.peer import LlamaCpp  # here, so that --help needs no llama.cpp

    path, curve = gguf_file(name), {}
    model = build_model(open_checkpoint(path))
    steps = 24 if model.parameters > 1e9 else 96

    def report(case: str, ours: float, theirs: float, limit: float | None = None) -> None:
        share = f"{ours / limit:.0%}" if limit else ""
        print(f"| {name} | {case} | {ours:,.1f} | {theirs:,.1f} | {ours / theirs:.2f} | {share} |", flush=True)

    load = LoadOptions(threads=options.threads, parallel=max(options.batches, default=1), drafts=False)
    with closing(Runner.local(path, load)) as runner, closing(LlamaCpp(path, options.threads)) as peer:
        measure(runner, 64, 2, 1)
        for batch in options.batches:
            ours, theirs = measure_both(runner, peer, 8, max(6, min(steps, steps * 8 // batch)), batch)
            curve[batch] = ours["speed_tg"], theirs["speed_tg"]
            report(f"batch {batch}", *curve[batch], limits and roofline(model, limits, batch, lm_head=True))
        for length in options.prompts:
            ours, theirs = measure_both(runner, peer, length, 32 if length > 512 else 1, 1)
            limit = limits and length <= 512 and roofline(model, limits, length, lm_head=False)
            report(f"prefill {length:,}", ours["speed_pp"], theirs["speed_pp"], limit)
            if length > 512:
                report(f"decode after {length:,}", ours["speed_tg"], theirs["speed_tg"])
    return curve


def plot(name: str, curve: dict[int, tuple[float, float]], threads: int, target: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for side, (label, colour) in enumerate([("Shoal", "#0b6e99"), ("llama.cpp", "#8a8a8a")]):
        axes.plot(
            list(curve), [speeds[side] for speeds in curve.values()], "o-", color=colour, label=label, markersize=4
        )
    axes.set_xscale("log", base=2)
    ticks = [batch for batch in curve if batch.bit_count() == 1]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(xlabel="concurrent requests", ylabel="tokens a second", ylim=0, title=f"SmolLM2 {name}, {threads} cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right", ncols=2)
    figure.savefig(target)


def main() -> None:
    def numbers(text: str) -> list[int]:
        return [int(part) for part in text.split(",") if part]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=["1.7B-Q4_0"], help="paths, or names such as 135M-Q8_0")
    parser.add_argument("--batches", type=numbers, default=[1, 2, 4, 16])
    parser.add_argument("--prompts", type=numbers, default=[512], help="lengths to prefill")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--plot", type=Path, help="save a plot of the first file's speed against batch size")
    options = parser.parse_args()
    if limits := measure_limits(options.threads):
        print(f"Limits: {limits['bytes'] / 1e9:.1f} GB/s, {limits['products'] / 1e9:.0f} G 8-bit products a second\n")
    print("| File | Case | Shoal | llama.cpp | Ratio | Share of roofline |\n|---|---|--:|--:|--:|--:|")
    curves = [compare(name, options, limits) for name in options.files]
    if options.plot:
        plot(options.files[0], curves[0], options.threads, options.plot)


if __name__ == "__main__":
    main()
