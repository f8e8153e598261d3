"""Loading a large split model: the time from the disk and from the page cache, and the peak memory.

python -m benchmarks.load [--gb 16] [--format Q4_K] [--folder PATH] [--files NAME...]

It writes a random Llama of that size in four parts, and deletes it afterwards. Linux only.
"""

import argparse
import math
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import psutil

from benchmarks.support.files import gguf_file
from shoal import Engine, Sampling
from tests.support.models import END, add_tokenizer, random_blocks, write_tokenizer

WIDTH, INNER, HEADS, KV_HEADS, VOCABULARY, PARTS = 4096, 14336, 32, 8, 32000, 4  # Mistral 7B's layers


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


def load(path: Path, size: int) -> str:
    began, cpu = time.perf_counter(), time.process_time()
    with Engine(path, backend="cpu", ctx_size=1024, kv_tokens=1024) as engine:
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        assert engine.generate("a", Sampling(max_tokens=2, ignore_eos=True))[0].tokens
        held = psutil.Process().memory_info().rss
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    return (
        f"{seconds:.1f} s, {size / seconds / 1e9:.2f} GB/s, {cpu / seconds:.1f} cores busy; "
        f"peak {peak / 1e9:.3f} GB, and {held / 1e9:.3f} GB at the end"
    )


def load_apart(path: Path, size: int) -> str:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(load, path, size).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gb", type=float, help="default: 85%% of the free memory")
    parser.add_argument("--format", default="Q4_K")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--files", nargs="+", help="load these instead, as in 1.7B-Q2_K")
    arguments = parser.parse_args()
    for path in map(gguf_file, arguments.files or ()):
        print(f"{path.stem}, {path.stat().st_size / 1e9:.3f} GB: {load_apart(path, path.stat().st_size)}", flush=True)
    if arguments.files:
        return
    wanted = arguments.gb * 1e9 if arguments.gb else 0.85 * psutil.virtual_memory().available
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        paths = write_model(Path(folder), wanted, arguments.format)
        size = sum(path.stat().st_size for path in paths)
        print(f"{arguments.format}, {size / 1e9:.2f} GB in {len(paths)} parts")
        evict(paths)
        # The second load finds what the page cache could keep beside the first.
        for label in ("from the disk", "again"):
            print(f"{label}: {load_apart(paths[0], size)}", flush=True)


if __name__ == "__main__":
    main()
