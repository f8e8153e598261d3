"""What one client's worst requests cost the others: the longest pause in a stream, and the server's growth in memory.

Each row has a new server, whose memory is capped. Linux only. A row passes with a pause under 1 s, and growth under
700 MB, or 1,200 MB for pictures.
"""

import base64
import io
import json
import socket
import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import psutil
from PIL import Image

from benchmarks.support.arguments import selected
from benchmarks.support.server import ServerProcess, serve

TEXT, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
CHAT = "/v1/chat/completions"
CAP_BYTES = 3 << 30  # of writable memory, beyond what the loaded server has mapped


@contextmanager
def other_stream(url: str) -> Iterator[list[float]]:
    """The times at which another client's tokens arrive."""
    arrivals, stop = list[float](), threading.Event()

    def read() -> None:
        body = {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True, "seed": 0}
        while not stop.is_set():
            with httpx.stream("POST", f"{url}/completion", json=body, timeout=120, trust_env=False) as response:
                for line in response.raise_for_status().iter_lines():
                    if stop.is_set():
                        return
                    if line.startswith("data:"):
                        arrivals.append(time.monotonic())

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            while len(arrivals) < 20 and not reader.done():
                time.sleep(0.05)
            del arrivals[:-1]
            yield arrivals
            arrivals.append(time.monotonic())
        finally:
            stop.set()
        reader.result()


def peak_memory(server: ServerProcess) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


@contextmanager
def total_memory(server: ServerProcess) -> Iterator[list[int]]:
    """Samples of what the server and its workers for chat templates hold together."""
    samples, stop = list[int](), threading.Event()

    def sample() -> None:
        while not (samples and stop.wait(0.01)):
            with suppress(psutil.Error):
                samples.append(sum(each.memory_info().rss for each in (server.process, *server.process.children())))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(sample)
        try:
            yield samples
        finally:
            stop.set()


def measure(name: str, model: str, act: Callable[[str], object], *flags: str) -> None:
    with serve(model, "--ctx-size", 8192, *flags) as server:
        server.process.rlimit(psutil.RLIMIT_DATA, (server.process.memory_info().data + CAP_BYTES,) * 2)
        with other_stream(server.url) as arrivals, total_memory(server) as totals:
            Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
            before, began = peak_memory(server), time.monotonic()
            outcome = act(server.url)
            seconds, growth = time.monotonic() - began, max(peak_memory(server) - before, max(totals) - totals[0])
        gaps = [later - earlier for earlier, later in pairwise(sorted(arrivals))]
        pauses = f"pause {max(gaps):5.2f} s (mean {statistics.mean(gaps):.3f})"
        print(f"{name:44} {pauses}, growth {growth / 1e6:5.0f} MB, {seconds:5.1f} s: {outcome}", flush=True)
        for fault in server.faults():
            print(f"  {fault}")


def at_once(*requests: tuple[str, dict[str, object]]) -> Callable[[str], object]:
    """The bodies are encoded beforehand, which would otherwise pause this process's own reader."""
    bodies = [(path, json.dumps(body, separators=(",", ":"), ensure_ascii=False).encode()) for path, body in requests]

    def act(url: str) -> object:
        def post(request: tuple[str, bytes]) -> int:
            return httpx.post(url + request[0], content=request[1], timeout=300, trust_env=False).status_code

        with ThreadPoolExecutor(len(bodies)) as pool:
            return dict(Counter(pool.map(post, bodies)))

    return act


def chat(content: object, times: int = 1) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": content}] * times, "max_tokens": 1}


def pictures() -> None:
    def request(number: int, mode: str, format: str) -> tuple[str, dict[str, object]]:
        options = {"lossless": True, "method": 0, "quality": 0, "compress_level": 1}
        Image.new(mode, (9000, 6666), (number, 90, 200, 128)[: len(mode)]).save(file := io.BytesIO(), format, **options)
        url = "data:image/*;base64," + base64.b64encode(file.getvalue()).decode()
        return CHAT, chat([{"type": "image_url", "image_url": {"url": url, "detail": "low"}}])

    kinds = [("RGBA", "PNG"), ("RGB", "JPEG"), ("RGBA", "WEBP")] * 2
    measure("six pictures of 60 megapixels", VISION, at_once(*(request(i, *kind) for i, kind in enumerate(kinds))))


def prompts() -> None:
    words = "many a word " * 1_666_666
    plain = [("/v1/completions", {"prompt": words}), (CHAT, chat(words)), ("/v1/responses", {"input": words})]
    plain += [("/v1/messages/count_tokens", chat(words))]
    measure("eight prompts of 20 MB", TEXT, at_once(*plain * 2))
    odd = [words + "\N{FISH}", "<|im_end|>" * 2_000_000, "<|" * 10_000_000, " " * 20_000_000]
    measure("the same, of emoji, markers and spaces", TEXT, at_once(*[(CHAT, chat(text)) for text in odd * 2]))
    measure("/tokenize on 30 MB", TEXT, at_once(("/tokenize", {"content": "many a word " * 2_500_000})))


def messages() -> None:
    measure("a chat of 400,000 messages", TEXT, at_once((CHAT, chat("a", 400_000))))
    parts = [chat("a", 16_384), chat("a", 80_000), {"x": [[]] * 10_000_000}, {"x": list(map(str, range(2_000_000)))}]
    measure("eight bodies of many small parts", TEXT, at_once(*[(CHAT, body) for body in parts * 2]))


def grammars() -> None:
    body = {
        "prompt": "Once",
        "grammar": "root ::= s\ns ::= s s | [a-z] | [a-z] s | s [a-z ]",
        "logit_bias": {"2": False},
    }
    measure("an ambiguous grammar", TEXT, at_once(("/completion", body)))
    measure("sixteen of them", TEXT, at_once(*[("/completion", body)] * 16))


def templates() -> None:
    loops = "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}"
    for name, source in (("4 GB", "{{ 'a' * messages[0].content | int }}"), ("two loops", loops)):
        template = "{% if messages[0].content | int %}" + source + "{% endif %}{{ messages[0].content }}"
        requests = at_once(*[(CHAT, chat("4000000000"))] * 4)
        measure(f"four chats with a template of {name}", TEXT, requests, "--chat-template", template)


def connections() -> None:
    def stall(url: str, sent: bytes) -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), timeout=120)
        connection.sendall(sent)
        return connection

    def wait_for_drops(url: str) -> str:
        for connection in [stall(url, sent) for sent in stalls]:
            with connection:
                while connection.recv(4096):
                    pass
        return "dropped"

    stalls = b"", b"POST /tokenize HT", b"POST /tokenize HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"
    measure("connections that stall", TEXT, wait_for_drops)
    with serve(TEXT) as server:
        held = [stall(server.url, sent) for sent in stalls]
        time.sleep(0.5)
        began = time.monotonic()
        server.process.terminate()
        server.process.wait()
        print(f"SIGTERM with {len(held)} such connections: {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    for benchmark in selected(__doc__, pictures, prompts, messages, grammars, templates, connections):
        benchmark()
