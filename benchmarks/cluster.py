"""Clusters of real processes in network namespaces, with one core for each node.

speed: each split beside one node, at each delay, with the same text; and what --split auto picks there.
predict: what the cost model of --split auto expects of large models on more machines. Nothing is run.
memory: three nodes serve a model that fits on none.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import combinations, product
from pathlib import Path

import httpx
import psutil

from benchmarks.support.files import gguf_file
from shoal._errors import OutOfMemoryError
from shoal._host import format_bytes, format_link
from shoal.backends.common.sizing import Sizing
from shoal.cluster.control.costs import Link, Network, NodeSpeed
from shoal.cluster.control.planner import Offer, Planner
from tests.support.network import Host, Lab, wait_for_stages
from tests.support.outlines import dense_70b, moe_120b
from tests.support.serving import wait_until

_SPLITS, _LOAD = ("replicas", "pipeline", "tensor"), 32
_FLAGS = "--no-drafts", "--disk-cache", 0, "--kv-tokens", 4096, "--parallel", _LOAD
# By split and requests, without delay: the threads of the node that it is compared with, and the ratio to reach.
_TARGETS = {("pipeline", 1): (1, 0.97), ("pipeline", _LOAD): (2, 0.9), ("tensor", 1): (2, 0.85)}


def decode(client: httpx.Client, requests: int, tokens: int, seed: int) -> tuple[float, list[list[int]]]:
    """Tokens a second, and each answer's tokens."""
    rng = random.Random(seed)
    prompts = [rng.choices(range(100, 30000), k=2) for _ in range(requests)]
    body = {"prompt": prompts, "n_predict": tokens, "ignore_eos": True, "seed": seed}
    results = client.post("/completion", json=body).raise_for_status().json()
    results = results if requests > 1 else [results]
    slowest = max(result["timings"]["predicted_ms"] for result in results)
    return requests * (tokens - 1) * 1e3 / slowest, [result["tokens"] for result in results]


def pin(host: Host, core: int) -> None:
    for process in host.processes():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            for thread in process.threads():
                os.sched_setaffinity(thread.id, {core})


class Rig:
    """A head and a worker, beside two servers of one node: with one thread, and with two."""

    def __init__(self, lab: Lab, options: argparse.Namespace) -> None:
        self._lab, self._options, self._path = lab, options, gguf_file(options.model)
        one, two, self._head, self._worker = lab.hosts
        one.shoal("serve", self._path, "--host", one.address, *_FLAGS, "--threads", 1, core=0)
        two.shoal("serve", self._path, "--host", two.address, *_FLAGS, "--threads", 2)
        self._alone, self.client, self._delay = {1: one.client(), 2: two.client()}, self._head.client(), 0.0
        for client in self._alone.values():
            wait_for_stages(client, 1)

    @contextmanager
    def cluster(self, split: str) -> Iterator[None]:
        self._head.serve(self._path, "--min-nodes", 2, "--split", split, *_FLAGS, "--threads", 1, core=0)
        wait_until(lambda: "shoal join" in self._head.process.log(), 120, pause=0.1)
        self._worker.shoal("join", self._head.address, "--threads", 1, core=1)
        wait_until(lambda: self.status().get("placements"), 180, pause=0.2)
        yield
        for host in (self._worker, self._head):
            host.process.terminate()
            host.process.wait(60)

    def status(self) -> dict:
        try:
            return self.client.get("/cluster").json()
        except httpx.TransportError:
            return {}

    def set_delay(self, milliseconds: float) -> None:
        if milliseconds != self._delay:
            self._worker.delay(self._lab.switch, milliseconds / 1e3)
            self._delay = milliseconds

    def compare(self, requests: int, threads: int) -> tuple[float, float, float]:
        """The median speeds of the cluster and of one node, which take turns, and the median of their ratios."""
        tokens = self._options.tokens // (1 if requests == 1 else 3) // (2 if self._delay else 1)
        rounds = []
        for seed in range(self._options.rounds):
            pin(self._head, 1)  # so that its idle processes leave a node of one thread alone
            alone, expected = decode(self._alone[threads], requests, tokens, seed)
            pin(self._head, 0)
            together, answers = decode(self.client, requests, tokens, seed)
            if answers != expected or len(answers[0]) != tokens:
                raise SystemExit(f"the cluster's text differs from one node's, with {requests} requests")
            rounds.append((together, alone, together / alone))
        together, alone, ratio = map(statistics.median, zip(*rounds, strict=True))
        return together, alone, ratio

    def describe(self) -> str:
        """Waits until the model is loaded."""
        nodes = wait_for_stages(self.client, 2, 600)
        for requests in (1, _LOAD):  # the first steps of each size compile kernels
            for client in (self.client, *self._alone.values()):
                decode(client, requests, 3, 0)
        processes = [*self._head.processes(), *self._worker.processes()]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(2)
        idle = (sum(sum(process.cpu_times()[:2]) for process in processes) - before) / 2
        stages = [
            f"{stage['share']:.0%} of layers {stage['layers']} "
            f"({node['speed'] / 1e9:.0f} G/s, {node['memory_bandwidth'] / 1e9:.1f} GB/s)"
            for node in nodes
            for stage in node["stages"]
        ]
        return f"{' and '.join(stages)}; idle, the cluster takes {idle:.0%} of a core"


def speed(options: argparse.Namespace) -> None:
    ratios: dict[tuple[float, int], dict[str, float]] = {}  # to one node of two threads, by delay and requests
    with Lab(4) as lab:
        rig = Rig(lab, options)
        for split in options.splits:
            rig.set_delay(0)  # the weights cross the link too
            with rig.cluster(split):
                print(f"{split}: {rig.describe()}", flush=True)
                for delay, requests in product(options.delays, (1, _LOAD)):
                    rig.set_delay(delay)
                    target = None if delay else _TARGETS.get((split, requests))
                    for threads in sorted({2, target[0] if target else 2}):
                        together, alone, ratio = rig.compare(requests, threads)
                        print(
                            f"  {delay:3g} ms, {requests:2} at once: {together:6.1f} tokens a second against "
                            f"{alone:6.1f} with {threads} thread{'s' * (threads > 1)}, {ratio:.2f}x, same text"
                            + (f"; the target is {target[1]}" if target and target[0] == threads else ""),
                            flush=True,
                        )
                    ratios.setdefault((delay, requests), {})[split] = ratio
        for delay in options.delays if options.auto else ():
            rig.set_delay(delay)
            with rig.cluster("auto"):
                status = rig.status()
            (placement,), (link,) = status["placements"], status["links"]
            print(
                f"auto at {delay:g} ms measures {format_link(link['delay'], link['bandwidth'])}: {placement['reason']}"
            )
            for requests in (1, _LOAD):
                if placement["split"] in (measured := ratios.get((delay, requests), {})):
                    best = max(measured, key=measured.get)
                    share = measured[placement["split"]] / measured[best]
                    print(f"  {requests:2} at once: that split ran at {share:.2f} of the best, {best}", flush=True)


def predict() -> None:
    machine = Offer("cpu", "cpu", 60 * 10**9, NodeSpeed(1200e9, 60e9))
    links = {"1 Gbit": Link(100e-6, 0.94e9 / 8), "10 Gbit": Link(30e-6, 9.4e9 / 8)}
    described = ", and ".join(format_link(link.delay, link.bandwidth) for link in links.values())
    print(
        f"A PREDICTION, not a measurement. Each machine has {format_bytes(machine.memory)} free, reads "
        f"{machine.speed.bandwidth / 1e9:.0f} GB/s and does {machine.speed.multiply / 1e9:,.0f} G multiply-adds "
        f"a second. The links have {described}.\n"
        f"A cell is tokens a second for one request / with {_LOAD} on each replica. A dash doesn't fit.\n\n"
        "| Model | Link | Machines | Replicas | Pipeline | Tensor | `auto` |\n|---|---|--:|--:|--:|--:|---|"
    )
    for name, model in (("70B dense", dense_70b()), ("120B MoE", moe_120b())):
        sizing = Sizing(model.spec.context, ctx_size=8192, kv_tokens=None, parallel=_LOAD, step_tokens=512)
        for (kind, link), count in product(links.items(), (2, 4, 8)):
            offers = {str(node): [machine] for node in range(count)}
            network = Network("0", dict.fromkeys(map(frozenset, combinations(offers, 2)), link))
            cells = []
            for split in _SPLITS:
                try:
                    rates = Planner(model, sizing, split).plan(offers, network).chosen.rates
                    cells.append(f"{rates.one_request:.1f} / {rates.under_load:.0f}")
                except OutOfMemoryError:
                    cells.append("-")
            choice = Planner(model, sizing, "auto").plan(offers, network).chosen.describe()
            print(f"| {name}, {format_bytes(model.size)} | {kind} | {count} | {' | '.join(cells)} | {choice} |")


def memory() -> None:
    def peak(process: psutil.Process) -> int:
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])

    path, flags = gguf_file("1.7B-Q8_0"), ("--memory", "1.2GB", "--threads", 1)
    with Lab(3) as lab:
        head, *workers = lab.hosts
        head.serve(path, "--min-nodes", 3, "--split", "pipeline", *flags)
        for worker in workers:
            worker.shoal("join", *flags)
        client = head.client()
        wait_for_stages(client, 3, 900)
        prompts = [random.choices(range(49152), k=100) for _ in range(16)]
        client.post("/completion", json={"prompt": prompts, "n_predict": 16}).raise_for_status()
        print(
            client.post(
                "/completion", json={"prompt": "The capital of France is", "n_predict": 4, "temperature": 0}
            ).json()["content"]
        )
        print(f"the file has {path.stat().st_size / 1e6:.0f} MB, and each node --memory 1.2GB")
        for node in wait_for_stages(client, 3):
            processes = next(host for host in lab.hosts if host.address == node["address"]).processes()
            largest = max(processes, key=peak)
            others = sum(process.memory_full_info().pss for process in processes if process != largest)
            print(
                f"layers {node['stages'][0]['layers']}: peak {peak(largest) / 1e6:.0f} MB in the stage's process, "
                f"{others / 1e6:.0f} MB in Ray's and Shoal's others; fetched {node['fetched_bytes'] / 1e6:.0f} MB"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="speed|predict|memory", help="by default, speed and predict")
    parser.add_argument("--model", default="1.7B-Q4_0")
    parser.add_argument("--splits", nargs="*", choices=_SPLITS, default=_SPLITS)
    parser.add_argument("--delays", nargs="+", type=float, default=[0, 0.2, 1, 5], help="milliseconds, each way")
    parser.add_argument("--no-auto", dest="auto", action="store_false")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=48, help="for one request; fewer under load and with a delay")
    options = parser.parse_args()
    parts = {"speed": lambda: speed(options), "predict": predict, "memory": memory}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in options.parts or ("speed", "predict"):
        parts[name]()


if __name__ == "__main__":
    main()
