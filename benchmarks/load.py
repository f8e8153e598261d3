"""Loading a model.

python -m benchmarks.load first-token [--files NAME...]   from the command to the first token, beside llama-cpp-python
python -m benchmarks.load large [--gb 10] [--format Q4_K] [--folder PATH]   from the disk, beside reading the files

`large` writes a random Llama of that size in four parts, and deletes it afterwards. Linux only.
"""

import argparse
import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np

from benchmarks.support.files import gguf_file
from benchmarks.support.timing import interleaved_medians
from shoal import Engine, Sampling, _host
from shoal.backends.common import memory
from tests.support.models import END, add_tokenizer, random_blocks, write_tokenizer

WIDTH, INNER, HEADS, KV_HEADS, VOCABULARY, PARTS = 4096, 14336, 32, 8, 32000, 4  # Mistral 7B's layers
PROMPT = "Why is the sky blue?"
PEER = """
import sys, llama_cpp
threads = int(sys.argv[3])
model = llama_cpp.Llama(sys.argv[1], n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False)
for chunk in model.create_chat_completion([{"role": "user", "content": sys.argv[2]}], max_tokens=1, stream=True):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""


def write_model(folder: Path, size: float, format: str) -> list[Path]:
    """Every layer has the same weights, so it is written at the disk's speed."""
    keys = WIDTH // HEADS * KV_HEADS
    shapes = {"attn_q": (WIDTH, WIDTH), "attn_k": (keys, WIDTH), "attn_v": (keys, WIDTH), "attn_output": (WIDTH, WIDTH)}
    shapes |= {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
    matrix = cache(lambda *shape: random_blocks(np.random.default_rng(0), format, *shape))
    layer, norm = {name: matrix(*shape) for name, shape in shapes.items()}, np.ones(WIDTH, np.float32)
    tensors = {"token_embd": matrix(VOCABULARY, WIDTH), "output_norm": norm}
    layers = max(1, int((size - tensors["token_embd"].nbytes) // sum(each.nbytes for each in layer.values())))
    layer |= {"attn_norm": norm, "ffn_norm": norm}
    tensors |= {f"blk.{index}.{name}": data for index in range(layers) for name, data in layer.items()}
    out = gguf.GGUFWriter(folder / "large.gguf", "llama", split_max_tensors=math.ceil(len(tensors) / PARTS))
    out.add_block_count(layers)
    out.add_context_length(4096)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(INNER)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    add_tokenizer(out, write_tokenizer(folder / "tokenizer"), "gpt-2", END)
    for name, data in tensors.items():
        out.add_tensor(f"{name}.weight", data, raw_dtype=gguf.GGMLQuantizationType[format if data.ndim > 1 else "F32"])
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    return sorted(folder.glob("*.gguf"))


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load(paths: list[Path]) -> float:
    began = time.perf_counter()
    with Engine(paths[0], backend="cpu", ctx_size=1024, kv_tokens=1024) as engine:
        seconds = time.perf_counter() - began
        assert engine.generate("a", Sampling(max_tokens=2, ignore_eos=True))[0].tokens
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(f"loaded in {seconds:.1f} s, with a peak of {peak / 1e9:.2f} GB", flush=True)
    return seconds


def read(paths: list[Path]) -> float:
    """Read the files into fresh huge pages, each on a thread of its own."""

    def read_one(path: Path) -> object:
        data = memory.allocate(path.stat().st_size)
        with path.open("rb") as file:
            assert file.readinto(data.data) == data.size
        return data

    began = time.perf_counter()
    with ThreadPoolExecutor(len(paths)) as pool:
        held = list(pool.map(read_one, paths))
    seconds = time.perf_counter() - began
    print(f"read {len(held)} files in {seconds:.1f} s", flush=True)
    return seconds


def from_the_disk(function: Callable[[list[Path]], float], paths: list[Path]) -> float:
    evict(paths)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, paths).result()


def large(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        paths = write_model(Path(folder), arguments.gb * 1e9, arguments.format)
        size = sum(path.stat().st_size for path in paths) / 1e9
        sides = (partial(from_the_disk, function, paths) for function in (load, read))
        ours, plain = interleaved_medians(*sides, rounds=arguments.runs)
    print(f"{size:.1f} GB of {arguments.format}: {ours:.1f} s against {plain:.1f} s, {ours / plain:.2f} times as long")


def until_output(command: list[str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.read(1), f"{command[:3]} printed nothing"
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


def first_token(arguments: argparse.Namespace) -> None:
    for path in map(gguf_file, arguments.files):
        commands = (
            [sys.executable, "-m", "shoal", "run", str(path), PROMPT, "--max-tokens", "1"],
            [sys.executable, "-c", PEER, str(path), PROMPT, str(_host.usable_cores())],
        )
        sides = [partial(until_output, command) for command in commands]
        interleaved_medians(*sides, rounds=1)  # fills the page cache, and compiles the kernels
        ours, theirs = interleaved_medians(*sides, rounds=arguments.runs)
        print(f"{path.stem}: {ours:.2f} s against {theirs:.2f} s, ratio {theirs / ours:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["first-token", "large"])
    parser.add_argument("--files", nargs="+", default=["1.7B-Q4_K_M"])
    parser.add_argument("--gb", type=float, default=10.2)
    parser.add_argument("--format", default="Q4_K")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    (large if arguments.case == "large" else first_token)(arguments)


if __name__ == "__main__":
    main()
