"""What scheduling, sampling, detokenising and HTTP cost: 16 streamed requests against the bare forward pass."""

import argparse
import json
import socket
import statistics
import time
from contextlib import closing

from benchmarks.support.files import gguf_file
from benchmarks.support.server import serve
from shoal._host import usable_cores
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span
from shoal.backends.cpu.stage import CpuStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model

BATCH, ROUNDS = 16, 9


def forward_seconds(stage: CpuStage, steps: int) -> float:
    """Seconds for the steps that the server will run: one token of prompt, then decodes."""
    readout, began = SampleReadout(SamplingParams()), time.perf_counter()
    for position in range(steps):
        spans = [Span(position, [1000 + row], [range(16 * row, 16 * row + 16)], readout) for row in range(BATCH)]
        stage.logits(stage.forward(spans, None))
    return time.perf_counter() - began


def server_seconds(port: int, steps: int) -> float:
    """The client shares the server's cores, so it parses nothing until the clock has stopped."""
    settings = {"max_tokens": steps, "stream": True, "ignore_eos": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(BATCH)]
    began = time.perf_counter()
    for row, connection in enumerate(connections):
        body = json.dumps(settings | {"prompt": [1000 + row]})
        headers = (
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
        )
        connection.sendall(f"{headers}\r\n\r\n{body}".encode())
    replies = [connection.makefile("rb").read() for connection in connections]
    seconds = time.perf_counter() - began
    for connection, reply in zip(connections, replies, strict=True):
        connection.close()
        assert f'"predicted_n":{steps},'.encode() in reply
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", default=["135M-Q4_0", "1.7B-Q4_0"], help="paths, or names like 135M-Q8_0")
    for name in parser.parse_args().files:
        path, steps = gguf_file(name), 128 if "135M" in name else 32
        model = build_model(open_checkpoint(path))
        stage = CpuStage(
            model, range(model.spec.layers), Capacity(pages=256, context=256, step_tokens=16), threads=usable_cores()
        )
        with closing(stage), serve(path, "--no-drafts") as server:
            port = int(server.url.rpartition(":")[2])
            pairs = [(forward_seconds(stage, steps), server_seconds(port, steps)) for _ in range(ROUNDS + 1)][1:]
            time.sleep(1)
            before = sum(server.process.cpu_times()[:2])
            time.sleep(10)
            idle = (sum(server.process.cpu_times()[:2]) - before) / 10
        shares = sorted(1 - alone / whole for alone, whole in pairs)
        spread = f"{shares[0]:.1%} to {shares[-1]:.1%}"
        print(f"{name}: overhead {statistics.median(shares):.1%} ({spread}); idle CPU {idle:.1%}")


if __name__ == "__main__":
    main()
