"""Times the smaller things that people wait for, at a usual size and ten times that, and prints one table.

python -m benchmarks.waits --llama FOLDER [--ik FOLDER] [--python PYTHON] [--runs 3] [CASE ...]

HTTP and Python are timed with the model loaded and warm. A command is timed from its start to its end, beside a
llama-server that is started for the same work. Each peer has the settings that were fastest on the smaller size. Each
round has a new input, which the sides take in turns, and every result is checked. No side drafts.
"""

import argparse
import itertools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.support.arguments import numbers
from benchmarks.support.peer_programs import add_peer_flags, chosen_peers
from benchmarks.waits import inputs, jobs, sampling
from benchmarks.waits.sides import Case, Rig, Side
from shoal._host import usable_cores

CASES: dict[str, type[Case]] = {
    "reranking": inputs.Reranking,
    "picture": inputs.PictureReading,
    "tokenising": inputs.Tokenising,
    "grammar": sampling.NewGrammar,
    "logprobs": sampling.TopLogprobs,
    "penalties": sampling.PenalisedText,
    "job": jobs.ShortRows,
    "disk": jobs.DiskWriting,
}


def rows(case: Case, scales: list[int], runs: int) -> Iterator[str]:
    contests = case.contests()
    sides = list(dict.fromkeys(side for ours, peers in contests for side in (ours, *peers)))
    for scale in scales:
        size, seconds = case.size * scale, {side: list[float]() for side in sides}
        if scale == scales[0] or case.warms_each_size:
            case.round([side for side in sides if not (side.is_cold or side.is_warm)], size)
        for number in range(math.ceil(runs * case.repeats)):
            # Commands are slow and steady, so they aren't repeated.
            playing = [side for side in sides if number < runs or not side.is_cold]
            for side, taken in case.round(playing[:: -1 if number % 2 else 1], size).items():
                seconds[side].append(taken)
        median = {side: statistics.median(each) for side, each in seconds.items()}
        for ours, peers in contests:
            yield _row(case.title.format(size), ours, min(peers, key=median.__getitem__), median)
        for side, each in seconds.items():
            print(f"  {side.name}: {min(each) * 1e3:,.1f} to {max(each) * 1e3:,.1f} ms", file=sys.stderr)


def _row(title: str, ours: Side, peer: Side, seconds: dict[Side, float]) -> str:
    own, theirs = (f"{each * 1e3:,.{int(each < 0.1)}f}" for each in (seconds[ours], seconds[peer]))
    return f"| {title} | {ours.name} | {own} | {peer.name} | {theirs} | {seconds[peer] / seconds[ours]:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--python", default=sys.executable, help="one with torch, sentence-transformers and Pillow")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scales", type=numbers, default=[1, 10], help="multiples of each case's usual size")
    add_peer_flags(parser)
    options = parser.parse_args()
    if not options.llama:
        parser.error("give --llama, within llama.cpp's source, which also converts the models")
    if unknown := [name for name in options.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}; choose from {', '.join(CASES)}")
    table = ["| Case | Through | Shoal, ms | Fastest peer | Its ms | Ratio |", "|---|---|--:|---|--:|--:|"]
    for name in options.cases or CASES:
        began = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            rig = Rig(chosen_peers(options), options.python, options.threads, Path(folder), stack, itertools.count())
            for row in rows(CASES[name](rig, max(options.scales)), options.scales, options.runs):
                table.append(row)
                print(row, file=sys.stderr)
        print(f"{name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
    print(*table, sep="\n")


if __name__ == "__main__":
    main()
