"""Runs Shoal, llama.cpp and with --ik ik_llama.cpp in turns on the same files, and prints the median of three runs.

python -m benchmarks.compare 1.7B-Q4_0 --plot docs/images/throughput.png
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.limits import measure_limits, roofline
from benchmarks.support.files import gguf_file
from benchmarks.support.ik import IkLlamaCpp
from shoal._host import usable_cores
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.bench import measure
from shoal.engine.runner import Runner
from shoal.models.build import build_model
from shoal.options import LoadOptions

Speeds = dict[str, float]
Side = Callable[[int, int, int], Speeds]  # as in llama-batched-bench: `pl` sequences read `pp` tokens and generate `tg`


def measure_in_turns(sides: dict[str, Side], pp: int, tg: int, pl: int) -> dict[str, Speeds]:
    """Medians of three."""
    runs: dict[str, list[Speeds]] = {name: [] for name in sides}
    keys = ("speed_pp", "speed_tg")
    for _ in range(3):
        for name in runs:
            runs[name].append(sides[name](pp, tg, pl))
            time.sleep(0.1)  # each side's threads spin for a moment
    return {name: {key: statistics.median(run[key] for run in each) for key in keys} for name, each in runs.items()}


def compare(name: str, options: argparse.Namespace, limits: Speeds | None) -> dict[int, Speeds]:
    from benchmarks.support.peer import LlamaCpp  # here, so that --help needs no llama.cpp

    path, curve = gguf_file(name), {}
    model = build_model(open_checkpoint(path))
    steps = 24 if model.active_parameters > 1e9 else 96

    def report(case: str, results: dict[str, Speeds], key: str, limit: float | None = None) -> Speeds:
        speeds = {side: each[key] for side, each in results.items()}
        if options.ik:
            speeds["ik_llama.cpp"] = max(speeds["ik_llama.cpp"], speeds.pop("repacked"))
        ours, *theirs = speeds.values()
        cells = [f"{speed:,.1f}" for speed in speeds.values()]
        cells += [f"{ours / max(theirs):.2f}", f"{ours / limit:.0%}" if limit else ""]
        print(f"| {name} | {case} | {' | '.join(cells)} |", flush=True)
        return speeds

    load = LoadOptions(threads=options.threads, parallel=max(options.batches, default=1), drafts=False)
    with closing(Runner.local(path, load)) as runner, closing(LlamaCpp(path, options.threads)) as peer:
        sides: dict[str, Side] = {"Shoal": partial(measure, runner), "llama.cpp": peer.measure}
        for side, repack in [("ik_llama.cpp", False), ("repacked", True)] if options.ik else []:
            sides[side] = IkLlamaCpp(options.ik, path, options.threads, repack).measure
        measure(runner, 64, 2, 1)
        for batch in options.batches:
            results = measure_in_turns(sides, 8, max(6, min(steps, steps * 8 // batch)), batch)
            limit = limits and roofline(model, limits, batch, lm_head=True)
            curve[batch] = report(f"batch {batch}", results, "speed_tg", limit)
        for length in options.prompts:
            results = measure_in_turns(sides, length, 32 if length > 512 else 1, 1)
            limit = limits and length <= 512 and roofline(model, limits, length, lm_head=False)
            report(f"prefill {length:,}", results, "speed_pp", limit)
            if length > 512:
                report(f"decode after {length:,}", results, "speed_tg")
    return curve


def plot(name: str, curve: dict[int, Speeds], threads: int, target: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for side, colour in zip(next(iter(curve.values())), ["#0b6e99", "#8a8a8a", "#b07a2a"], strict=False):
        axes.plot(
            list(curve), [speeds[side] for speeds in curve.values()], "o-", color=colour, label=side, markersize=4
        )
    axes.set_xscale("log", base=2)
    ticks = [batch for batch in curve if batch.bit_count() == 1]
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.set(xlabel="concurrent requests", ylabel="tokens a second", ylim=0, title=f"SmolLM2 {name}, {threads} cores")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right", ncols=3)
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
    parser.add_argument("--ik", type=Path, help="ik_llama.cpp's llama-batched-bench, run with repacking and without")
    options = parser.parse_args()
    if limits := measure_limits(options.threads):
        print(f"Limits: {limits['bytes'] / 1e9:.1f} GB/s, {limits['products'] / 1e9:.0f} G 8-bit products a second\n")
    columns = ["Shoal", "llama.cpp", *["ik_llama.cpp"] * bool(options.ik), "Ratio to the faster", "Share of roofline"]
    print(f"| File | Case | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    curves = [compare(name, options, limits) for name in options.files]
    if options.plot:
        plot(options.files[0], curves[0], options.threads, options.plot)


if __name__ == "__main__":
    main()
