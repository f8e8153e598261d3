"""Surveys a machine with many cores, from one thread to all, for a dense, a MoE and a recurrent shape.

python -m benchmarks.survey [--llama FOLDER] [--ik FOLDER] [--out survey.jsonl]

It needs no network, since it writes its own random weights. Each figure is saved as soon as it is measured, and all
threads come first, then one, so a run that is cut short is still of use.
"""

import argparse
import json
import platform
from itertools import product
from pathlib import Path

from benchmarks.compare import Case, cells, compare, print_header
from benchmarks.support.arguments import numbers
from benchmarks.support.files import gguf_file
from benchmarks.support.peer_programs import add_peer_flags, chosen_peers
from shoal._host import usable_cores
from shoal.backends.cpu.bandwidth import memory_bandwidth
from shoal.checkpoints.locate import open_checkpoint
from shoal.jit.target import host_targets
from shoal.models.build import build_model

FILES = ["Llama-3.2-1B-Q4_0", "Qwen3-30B-A3B-Q4_0", "Qwen3.5-2B-Q4_0"]


def main() -> None:
    cores = usable_cores()
    counts = dict.fromkeys([cores, 1, *(1 << power for power in reversed(range(cores.bit_length())))])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", default=FILES, help="paths, or names of shapes")
    parser.add_argument("--threads", type=numbers, default=list(counts))
    parser.add_argument("--out", type=Path, default=Path("build/survey.jsonl"))
    add_peer_flags(parser)
    options = parser.parse_args()
    peers, target = chosen_peers(options), host_targets()[0]
    machine = {"system": platform.platform(), "cpu": target.cpu, "lowering": target.lowering, "cores": cores}
    paths, bandwidth = {name: gguf_file(name) for name in options.files}, memory_bandwidth(cores)
    print(f"{', '.join(map(str, machine.values()))} cores, {bandwidth / 1e9:.0f} GB/s\n")
    print_header(["File", "Case", "Threads"], peers, "Share of the bandwidth")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for threads, (name, path) in product(options.threads, paths.items()):
        model, scale = build_model(open_checkpoint(path)), min(threads, 4)  # fewer threads get less work
        read = sum(each.size for layer in model.layers for each in layer.active_tensors()) + model.head.weight.size
        cases = [Case(8, 12 * scale, 1), Case(2, 4 * scale, 16), Case(128 * scale, 1, 1)]
        for case, key, speeds in compare(path, cases, peers, threads, runs=1):
            figure = "Prefill" if key == "speed_pp" else case.figures[key]
            share = f"{speeds['Shoal'] * read / bandwidth:.0%}" if figure == "Batch 1" else ""
            print(f"| {name} | {figure} | {threads} | {cells(speeds)} | {share} |", flush=True)
            rows.append({"file": name, "case": figure, "threads": threads, **speeds, "bandwidth": bandwidth, **machine})
            with options.out.open("a", encoding="utf-8") as file:
                print(json.dumps(rows[-1]), file=file)
    alone = {(row["file"], row["case"]): row["Shoal"] for row in rows if row["threads"] == 1}
    for row in rows:
        if row["threads"] == max(options.threads) and (one := alone.get((row["file"], row["case"]))):
            print(f"{row['file']}, {row['case']}: {row['Shoal'] / one:.1f}x one thread's speed on {row['threads']}")


if __name__ == "__main__":
    main()
