"""Clusters of real processes in network namespaces: speed against one node, and memory when none holds the model.

python -m benchmarks.cluster [speed] [delay] [memory]
"""

import random
import statistics
import sys
from pathlib import Path

import psutil

from benchmarks.files import gguf_file
from tests.support.network import Lab, wait_for_stages

ROUNDS = 5


def decode_speed(client, batch: int) -> float:
    steps, prompts = 48, [random.choices(range(49152), k=2) for _ in range(batch)]
    results = client.post("/completion", json={"prompt": prompts, "n_predict": steps, "ignore_eos": True}).json()
    timings = [result["timings"] for result in (results if batch > 1 else [results])]
    return batch * (steps - 1) * 1e3 / max(each["predicted_ms"] for each in timings)


def compare(delay: float) -> None:
    """Each node has one core. All three arrangements stay loaded, and take turns."""
    path, flags = gguf_file("1.7B-Q4_0"), ("--no-drafts", "--threads", 1, "--kv-tokens", 4096)
    with Lab(5) as lab:
        alone, *others = lab.hosts
        alone.shoal("serve", path, "--host", alone.address, *flags, core=0)
        clients = {"one node": alone.client()}
        wait_for_stages(clients["one node"], 1)
        for split, head, worker in (("pipeline", *others[:2]), ("replicas", *others[2:])):
            if delay:
                worker.delay(lab.switch, delay)
            head.serve(path, "--min-nodes", 2, "--split", split, *flags, core=0)
            worker.shoal("join", head.address, "--threads", 1, core=1)
            clients[split] = head.client()
            chain = wait_for_stages(clients[split], 2, 900)
            print(split, [(node["stages"][0]["layers"], f"{node['speed'] / 1e9:.0f} G/s") for node in chain])
        for batch in (16, 1):
            rounds = [[decode_speed(client, batch) for client in clients.values()] for _ in range(ROUNDS)]
            for column, name in enumerate(clients):
                speed = statistics.median(row[column] for row in rounds)
                ratio = statistics.median(row[column] / row[0] for row in rounds)
                print(f"{delay * 1e3:.0f} ms, {batch} requests, {name}: {speed:.1f} tokens/s, {ratio:.2f}x", flush=True)


def speed() -> None:
    compare(0)


def delay() -> None:
    compare(0.005)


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
            family = next(host for host in lab.hosts if host.address == node["address"]).family()
            largest = max(family, key=peak)
            others = sum(process.memory_full_info().pss for process in family if process != largest)
            print(
                f"layers {node['stages'][0]['layers']}: peak {peak(largest) / 1e6:.0f} MB in the stage's process, "
                f"{others / 1e6:.0f} MB in Ray's and Shoal's others; fetched {node['fetched_bytes'] / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    for benchmark in (speed, delay, memory):
        if benchmark.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            benchmark()
