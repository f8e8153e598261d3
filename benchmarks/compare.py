"""Runs Shoal, llama.cpp and ik_llama.cpp in turns on the same files, and prints the medians.

python -m benchmarks.compare 1.7B-Q4_K_M --llama FOLDER --ik FOLDER
"""

import argparse
import statistics
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.limits import measure_limits, roofline
from benchmarks.support.arguments import numbers
from benchmarks.support.files import gguf_file
from benchmarks.support.peer_programs import Peer, add_peer_flags, chosen_peers
from shoal._host import usable_cores
from shoal.checkpoints.locate import open_checkpoint
from shoal.engine.bench import measure
from shoal.engine.runner import Runner
from shoal.models.build import build_model
from shoal.options import LoadOptions

Speeds = dict[str, float]  # tokens a second, by side

_LONGEST_TRIAL = 2048  # tokens; a peer's settings for a longer prompt are chosen at this length


class Case(NamedTuple):
    """As in llama-batched-bench: `pl` sequences read `pp` tokens, together if `shared`, and then generate `tg`."""

    pp: int
    tg: int
    pl: int
    shared: bool = False

    @property
    def figures(self) -> dict[str, str]:
        """The name of each speed that it reports."""
        if self.shared:
            return {"speed_tg": f"{self.pl} on a shared {self.pp:,}"}
        if self.pp <= 8:
            return {"speed_tg": f"Batch {self.pl}"}
        return {"speed_pp": f"Prefill {self.pp:,}"} | ({"speed_tg": f"Decode after {self.pp:,}"} if self.tg > 1 else {})


def compare(
    path: Path, cases: Sequence[Case], peers: Sequence[Peer], threads: int, runs: int
) -> Iterator[tuple[Case, str, Speeds]]:
    """Each case's figures, as they are measured. A peer runs with the setting that is best for each."""
    longest = max(case.pp + case.tg for case in cases) + 64
    options = LoadOptions(threads=threads, parallel=max(case.pl for case in cases), ctx_size=longest, drafts=False)
    with closing(Runner.local(path, options.replace(backend="cpu", disk_cache=0))) as runner:
        measure(runner, 64, 2, 1)
        for case in cases:
            sides, trial = [("Shoal", partial(measure, runner), [])], case._replace(pp=min(case.pp, _LONGEST_TRIAL))
            for peer in peers:
                settings = [partial(peer.measure, path, threads, setting) for setting in peer.settings]
                tried = {run: run(*trial) for run in settings}
                best = {max(tried, key=lambda run, key=key: tried[run][key]) for key in case.figures}
                sides += [(peer.name, run, [tried[run]] if trial == case else []) for run in best]
            for count in range(1, runs + 1):
                for _, run, results in sides:
                    results += [run(*case)] if len(results) < count else []
            for key in case.figures:
                medians = sorted((statistics.median(each[key] for each in results), name) for name, _, results in sides)
                fastest = {name: speed for speed, name in medians}
                yield case, key, {name: fastest[name] for name, _, _ in sides}


def cells(speeds: Speeds) -> str:
    ours, *theirs = speeds.values()
    return " | ".join([*(f"{speed:,.1f}" for speed in speeds.values()), f"{ours / max(theirs):.2f}" if theirs else ""])


def print_header(first: Sequence[str], peers: Sequence[Peer], *last: str) -> None:
    figures = ["Shoal", *(peer.name for peer in peers), "Ratio to the faster", *last]
    print(f"| {' | '.join([*first, *figures])} |\n|{'---|' * len(first)}{'--:|' * len(figures)}", flush=True)


def at_depth(depth: int, shallow: tuple[int, Speeds], deep: tuple[int, Speeds]) -> Speeds:
    """The speeds of a model with `depth` layers, from those at two depths. Each added layer takes the same time."""
    share = (depth - deep[0]) / (deep[0] - shallow[0])
    return {side: 1 / ((1 + share) / deep[1][side] - share / shallow[1][side]) for side in deep[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", default=["1.7B-Q4_0"], help="paths, or names such as 135M-Q8_0")
    parser.add_argument("--batches", type=numbers, default=[1, 2, 4, 16])
    parser.add_argument("--prompts", type=numbers, default=[512], help="lengths to prefill")
    parser.add_argument("--shared", type=numbers, default=[], help="lengths of a prefix that 16 requests share")
    parser.add_argument("--depth", type=int, help="given two files of one shape, work out the speeds at this depth")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--runs", type=int, default=3)
    add_peer_flags(parser)
    options = parser.parse_args()
    peers, results = chosen_peers(options), dict[str, list[tuple[int, Speeds]]]()
    if limits := measure_limits(options.threads):
        print(f"Limits: {limits['bytes'] / 1e9:.1f} GB/s, {limits['products'] / 1e9:.0f} G 8-bit products a second\n")
    print_header(["File", "Case"], peers, "Share of roofline")
    for name in options.files:
        model = build_model(open_checkpoint(path := gguf_file(name)))
        steps = 32 if model.active_parameters > 1e9 else 96
        cases = [Case(8, max(12, min(steps, steps * 8 // batch)), batch) for batch in options.batches]
        cases += [Case(length, 32 if length > 512 else 1, 1) for length in options.prompts]
        cases += [Case(length, steps // 2, 16, shared=True) for length in options.shared]
        for case, key, speeds in compare(path, cases, peers, options.threads, options.runs):
            is_decode, share = key == "speed_tg", ""
            if limits and case.pp <= 512:
                limit = roofline(model, limits, case.pl if is_decode else case.pp, lm_head=is_decode)
                share = f"{speeds['Shoal'] / limit:.0%}"
            print(f"| {name} | {case.figures[key]} | {cells(speeds)} | {share} |", flush=True)
            results.setdefault(case.figures[key], []).append((model.spec.layers, speeds))
    for figure, depths in results.items() if options.depth else ():
        print(f"| {options.depth} layers | {figure} | {cells(at_depth(options.depth, *depths))} | |")


if __name__ == "__main__":
    main()
