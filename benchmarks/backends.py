"""Each back end against its runtime's own generation library, on this CPU.

python -m benchmarks.backends [openvino] [mlx] [torch]

They need openvino-genai, mlx-lm and transformers. Both sides get the same random prompts of 8 tokens and generate
greedily; the figure is generated tokens over the whole time.
"""

import random
from collections.abc import Callable

import numpy as np

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from benchmarks.support.timing import interleaved_medians, timed
from shoal import Engine, Sampling
from shoal._host import usable_cores
from shoal.checkpoints.locate import locate
from tests.support.models import SMOL

Generate = Callable[[list[list[int]], int], object]


def compare(label: str, engine: Engine, theirs: Generate, tokens: int) -> None:
    def ours(prompts: list[list[int]], count: int) -> None:
        engine.generate(prompts, Sampling(max_tokens=count, temperature=0, ignore_eos=True))

    def run(side: Generate, batch: int, count: int) -> Callable[[], float]:
        return timed(lambda: side([random.choices(range(100, 49152), k=8) for _ in range(batch)], count))

    with engine:
        for batch in (1, 4, 16):
            count = int(tokens / batch**0.5)
            interleaved_medians(run(ours, batch, 2), run(theirs, batch, 2), rounds=1)
            own, peer = (
                batch * count / each for each in interleaved_medians(run(ours, batch, count), run(theirs, batch, count))
            )
            print(f"| {label} | {batch} | {own:.1f} | {peer:.1f} | {own / peer:.2f} |", flush=True)


def openvino() -> None:
    path = gguf_file("1.7B-Q4_0")
    engine = Engine(path, backend="openvino", device="CPU", drafts=False)  # first, as it turns the telemetry off
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1
    pipeline = genai.ContinuousBatchingPipeline(str(path), scheduler, "CPU", {"INFERENCE_NUM_THREADS": usable_cores()})

    def theirs(prompts: list[list[int]], count: int) -> None:
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        results = pipeline.generate(
            [ov.Tensor(np.array([each], np.int64)) for each in prompts], [config] * len(prompts)
        )
        assert all(len(result.m_generation_ids[0]) == count for result in results)

    compare("openvino, 1.7B Q4_0 | OpenVINO GenAI", engine, theirs, 32)


def mlx() -> None:
    import mlx.core as mx
    import mlx_lm

    model, tokenizer = mlx_lm.load(str(locate(SMOL)))
    model.set_dtype(mx.float32)  # as Shoal has it on a CPU, where bfloat16 is several times slower
    tokenizer.eos_token_ids = set()

    def theirs(prompts: list[list[int]], count: int) -> None:
        mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=count)

    compare("mlx, 135M F32 | mlx-lm", Engine(SMOL, backend="mlx", quant="none", drafts=False), theirs, 12)


def torch() -> None:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)

    def theirs(prompts: list[list[int]], count: int) -> None:
        ids = torch.tensor(prompts)
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=count, max_new_tokens=count)

    compare("torch, 135M F32 | transformers", Engine(SMOL, backend="torch", device="cpu", drafts=False), theirs, 48)


if __name__ == "__main__":
    benchmarks = selected(__doc__, openvino, mlx, torch)
    print("| Back end | Peer | Batch | Shoal | Peer | Ratio |\n|---|---|--:|--:|--:|--:|")
    for benchmark in benchmarks:
        benchmark()
