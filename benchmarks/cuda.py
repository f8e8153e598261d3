"""Decode on an NVIDIA GPU: 32 requests against transformers' batched generation, and one against the card's bandwidth.

python -m benchmarks.cuda [--model HuggingFaceTB/SmolLM2-1.7B-Instruct] [--quant q4_0] [--tokens 128]

Both sides get random prompts of 8 tokens and generate greedily. transformers holds bfloat16, as it has no Q4_0,
and uses PyTorch's kernels and none from the hub. `--device cpu --quant none` tries the script itself.
"""

import argparse
import random
from collections.abc import Callable

import torch
import transformers

from benchmarks.support.timing import interleaved_medians, timed
from shoal import Engine, Sampling
from shoal.checkpoints.locate import locate

_BATCH = 32


def bandwidth(device: str) -> float:
    """Bytes a second that the device reads, in the best of ten sums over 1 GiB."""
    values = torch.ones(1 << 28, device=device)
    return values.nbytes / min(timed(lambda: values.sum().item())() for _ in range(10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quant", default="q4_0")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    folder, device, tokens = locate(options.model), options.device, options.tokens
    limit, precision = bandwidth(device), torch.float32 if device == "cpu" else torch.bfloat16
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=precision, use_kernels=False).to(device)
    engine = Engine(folder, backend="torch", device=device, quant=options.quant, drafts=False, kv_tokens=8192)

    def prompts(batch: int) -> list[list[int]]:
        return [random.choices(range(100, peer.config.vocab_size), k=8) for _ in range(batch)]

    def ours(batch: int) -> Callable[[], float]:
        return timed(
            lambda: engine.generate(prompts(batch), Sampling(max_tokens=tokens, temperature=0, ignore_eos=True))
        )

    def theirs() -> None:
        ids, lengths = (
            torch.tensor(prompts(_BATCH), device=device),
            {"min_new_tokens": tokens, "max_new_tokens": tokens},
        )
        peer.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths).tolist()

    with engine:
        runs = ours(_BATCH), timed(theirs), ours(1)
        interleaved_medians(*runs, rounds=1)  # compiles the kernels, and captures the graphs
        own, other, alone = interleaved_medians(*runs)
        weights = engine._runner.model.weight_bytes
    count = _BATCH * tokens
    print(f"batch {_BATCH}: {count / own:,.0f} tokens/s against transformers' {count / other:,.0f}: {other / own:.2f}x")
    print(f"batch 1: {tokens / alone:,.1f} tokens/s, {weights * tokens / alone / limit:.0%} of {limit / 1e9:,.0f} GB/s")


if __name__ == "__main__":
    main()
