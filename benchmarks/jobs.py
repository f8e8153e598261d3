"""Batch jobs: speed against a loop over llama-cpp-python, scaling with rows, Parquet's memory, and a chat's latency.

python -m benchmarks.jobs [speed] [scale] [parquet] [chat]
"""

import csv
import json
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from shoal import Tokenizer
from shoal._host import usable_cores
from shoal.jobs.job import open_file_job
from shoal.jobs.run import send_rows
from shoal.jobs.store import PendingRow, RowResult
from shoal.options import JobOptions
from tests.support.models import SMOL, write_folder
from tests.support.serving import serving, wait_until

_THINGS = ["kettle", "lamp", "backpack", "keyboard", "jacket", "blender", "tent", "radio", "chair", "watch"]
_VERDICTS = [
    "broke in a week",
    "works perfectly",
    "is just about fine",
    "arrived late",
    "is superb value",
    "smells odd",
]


def reviews(count: int) -> list[str]:
    rng = random.Random(0)
    return [f"Order {n}: the {rng.choice(_THINGS)} {rng.choice(_VERDICTS)}." for n in range(count)]


def instruction(tokenizer: Tokenizer) -> str:
    background = tokenizer.decode(tokenizer.encode(" ".join(topics["objects"].split()))[:280])
    return f"{background}\n\nSay in one sentence whether the review that follows is positive, negative or neutral."


def job(model: Path, folder: Path, texts: list[str], *flags: object) -> tuple[float, int, list[str]]:
    """The whole command's seconds, its peak memory, and its answers."""
    source, output = folder / f"{len(texts)}.csv", folder / f"{len(texts)}-out.csv"
    with source.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "prompt"), *enumerate(texts)])
    command = [sys.executable, "-m", "shoal", "batch", model, source, "-o", output, "--temperature", 0, *flags]
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, command))).pid, 0)
    assert status == 0
    with output.open(newline="") as file:
        return time.perf_counter() - began, usage.ru_maxrss << 10, [row["output"] for row in csv.DictReader(file)]


def speed(folder: Path) -> None:
    """Both sides load the model inside their time. `Llama` reuses the prefix that a prompt shares with the last."""
    from llama_cpp import Llama

    path, texts = gguf_file("1.7B-Q4_0"), reviews(200)
    tokenizer = Tokenizer.load(path)
    system = instruction(tokenizer)
    own, _, answers = job(path, folder, texts, "--system", system, "--max-tokens", 16)
    began, cores, written = time.perf_counter(), usable_cores(), 0
    peer = Llama(str(path), n_ctx=1024, n_threads=cores, n_threads_batch=cores, verbose=False)
    for text in texts:
        chat = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        written += peer.create_chat_completion(chat, temperature=0, max_tokens=16)["usage"]["completion_tokens"]
    theirs, ours = time.perf_counter() - began, sum(len(tokenizer.encode(each)) for each in answers)
    print(
        f"200 rows, instruction of {len(tokenizer.encode(system))} tokens: {own:.0f} s for {ours:,} tokens of answers "
        f"against {theirs:.0f} s for {written:,}, {theirs / own:.2f}x"
    )


def scale(folder: Path) -> None:
    model = write_folder(folder / "tiny")
    job(model, folder, ["warm"], "--max-tokens", 2)  # compiling would raise the first peak
    for count in (10_000, 100_000):
        seconds, peak, _ = job(model, folder, [f"{n}" for n in range(count)], "--max-tokens", 2, "--kv-tokens", 4096)
        print(f"{count:,} rows: {seconds:.0f} s, peak memory {peak / 1e6:.0f} MB", flush=True)


def echo(row: PendingRow) -> Future:
    """Stands in for the model, and answers at once with the prompt."""
    choice = {"message": json.loads(row.body)["messages"][0], "finish_reason": "stop"}
    (future := Future()).set_result(RowResult(row.line, row.source, 200, {"choices": [choice]}))
    return future


def parquet_job(source: Path, output: Path) -> int:
    """This process's peak memory. `ru_maxrss` would start from the parent's, which has held the whole table."""
    with open_file_job(source, output, JobOptions(template="Classify: {review}")) as job:
        for group in send_rows(job.store, echo, lambda: 64):
            job.add_results(group)
        job.write()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def parquet(folder: Path) -> None:
    """The job's own reading, store, runner and writing, from a file of one row group.

    The engine and the API's routes are left out, since a million rows through them take hours. `scale` has them.
    """
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    for count in (10_000, 1_000_000):
        source, output, rng = folder / f"{count}.parquet", folder / f"{count}-out.parquet", np.random.default_rng(0)
        table = pa.table(
            {
                "id": np.arange(count),
                "review": [f"{text} {rng.bytes(64).hex()}" for text in reviews(count)],  # so that it can't compress
                "at": pa.array(rng.integers(1 << 60, size=count), pa.timestamp("ns", "UTC")),
                "scores": pa.FixedSizeListArray.from_arrays(rng.random(4 * count, np.float32), 4),
            }
        )
        pq.write_table(table, source, row_group_size=count)
        began = time.perf_counter()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(parquet_job, source, output).result()
        seconds, written = time.perf_counter() - began, pq.read_table(output)
        assert written.select(table.schema.names).equals(table)
        assert written["output"].to_pylist() == [f"Classify: {text}" for text in table["review"].to_pylist()]
        size = source.stat().st_size / 1e6
        print(f"{count:,} rows of Parquet, {size:.0f} MB: {seconds:.0f} s, peak memory {peak / 1e6:.0f} MB", flush=True)


def chat(folder: Path) -> None:
    os.environ["SHOAL_HOME"] = str(folder)
    system = {"role": "system", "content": instruction(Tokenizer.load(SMOL))}
    bodies = [{"messages": [system, {"role": "user", "content": text}], "max_tokens": 32} for text in reviews(5000)]
    lines = "\n".join(json.dumps({"custom_id": str(n), "body": body}) for n, body in enumerate(bodies))
    with serving(SMOL) as served:
        client, waits = served.openai, []
        file = client.files.create(file=("in.jsonl", lines.encode()), purpose="batch")
        client.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
        wait_until(lambda: served.stats.running)
        for text in reviews(40):
            began, messages = time.perf_counter(), [{"role": "user", "content": f"What should I do about this? {text}"}]
            with client.chat.completions.create(model="default", messages=messages, stream=True) as stream:
                next(chunk for chunk in stream if chunk.choices[0].delta.content)
            waits.append(time.perf_counter() - began)
            time.sleep(random.random() / 2)
        assert served.stats.running
    print(f"first token during a job: median {statistics.median(waits):.2f} s, slowest of 40 {max(waits):.2f} s")


if __name__ == "__main__":
    for benchmark in selected(__doc__, speed, scale, parquet, chat):
        with tempfile.TemporaryDirectory() as root:
            benchmark(Path(root))
