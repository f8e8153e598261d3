"""Clusters of real processes in network namespaces: speed against one node, and memory when no node fits the model.

python -m benchmarks.cluster [speed] [ceiling] [delay] [memory]
"""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from benchmarks.support.timing import interleaved_medians
from tests.support.network import Host, Lab, wait_for_stages

_ONE_CORE = "--no-drafts", "--threads", 1, "--kv-tokens", 4096


def decode_speed(client, batch: int) -> float:
    steps, prompts = 32 if batch > 1 else 96, [random.choices(range(49152), k=2) for _ in range(batch)]
    results = client.post("/completion", json={"prompt": prompts, "n_predict": steps, "ignore_eos": True}).json()
    timings = [result["timings"] for result in (results if batch > 1 else [results])]
    return batch * (steps - 1) * 1e3 / max(each["predicted_ms"] for each in timings)


def pin(host: Host, core: int) -> None:
    for process in host.processes():
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})


def compare(split: str, delay: float) -> None:
    """Each node has one core. While the single node is measured, the idle head is moved to the other core."""
    path = gguf_file("1.7B-Q4_0")
    with Lab(3) as lab:
        single, head, worker = lab.hosts
        single.shoal("serve", path, "--host", single.address, *_ONE_CORE, core=0)
        wait_for_stages(single_client := single.client(), 1)
        if delay:
            worker.delay(lab.switch, delay)
        head.serve(path, "--min-nodes", 2, "--split", split, *_ONE_CORE, core=0)
        worker.shoal("join", head.address, "--threads", 1, core=1)
        chain = wait_for_stages(cluster_client := head.client(), 2, 900)
        print([(node["stages"][0]["layers"], f"{node['speed'] / 1e9:.0f} G/s") for node in chain])

        def pinned_speed(client, core: int, batch: int) -> float:
            pin(head, core)
            return decode_speed(client, batch)

        for batch in (16, 1):
            one, two = interleaved_medians(
                partial(pinned_speed, single_client, 1, batch), partial(pinned_speed, cluster_client, 0, batch)
            )
            print(
                f"{split}, {delay * 1e3:.0f} ms, batch {batch}: {two:.1f} against {one:.1f}, {two / one:.2f}x",
                flush=True,
            )


def speed() -> None:
    compare("pipeline", 0)
    compare("replicas", 0)


def ceiling() -> None:
    """The upper bound for two nodes on this machine: two independent servers, with 8 requests each."""
    with Lab(2) as lab, ThreadPoolExecutor(2) as pool:
        for core, host in enumerate(lab.hosts):
            host.shoal("serve", gguf_file("1.7B-Q4_0"), "--host", host.address, *_ONE_CORE, core=core)
        clients = [host.client() for host in lab.hosts]
        for client in clients:
            wait_for_stages(client, 1)
        one, two = interleaved_medians(
            lambda: decode_speed(clients[0], 16), lambda: 2 * min(pool.map(decode_speed, clients, (8, 8)))
        )
        print(f"two separate servers: {two:.1f} against {one:.1f}, {two / one:.2f}x", flush=True)


def delay() -> None:
    compare("pipeline", 0.005)
    compare("replicas", 0.005)


def memory() -> None:
    def peak(process: psutil.Process) -> int:
        return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])

    path, flags = gguf_file("1.7B-Q8_0"), ("--memory", "1.2GB", "--threads", 1)
    with Lab(3) as lab:
        head, *workers = lab.hosts
        head.serve(path, "--min-nodes", 3, *flags)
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


if __name__ == "__main__":
    for benchmark in selected(__doc__, speed, ceiling, delay, memory):
        benchmark()
