"""Decode speed of 16 requests over four LoRA adapters of rank 16, against the same model with none.

python -m benchmarks.adapters [MODEL]
"""

import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

import shoal
from shoal.checkpoints.locate import locate
from tests.support.adapters import write_adapter

STEPS, ROUNDS = 16, 11


def speed(engine, names):
    sampling = shoal.Sampling(max_tokens=STEPS, ignore_eos=True, temperature=0)
    streams = [engine.stream([100 + row], sampling, adapter=names[row % len(names)]) for row in range(16)]
    return 16 * (STEPS - 1) / median(list(stream)[-1].usage.completion_seconds for stream in streams)


def main(model="HuggingFaceTB/SmolLM2-1.7B-Instruct"):
    base, options = locate(model), {"quant": "q4_0", "ctx_size": 256, "drafts": False}
    with tempfile.TemporaryDirectory() as folder:
        adapters = {str(seed): write_adapter(Path(folder, str(seed)), base, seed=seed, rank=16) for seed in range(4)}
        with shoal.Engine(base, **options) as plain, shoal.Engine(base, adapters=adapters, **options) as adapted:
            rounds = [(speed(plain, [None]), speed(adapted, list(adapters))) for _ in range(ROUNDS)]
    without, mixed = map(median, zip(*rounds, strict=True))
    low, share, high = quantiles([second / first for first, second in rounds], method="inclusive")
    print(f"plain {without:.1f}, four adapters {mixed:.1f} tokens a second")
    print(f"they keep {share:.0%}; the middle half of {ROUNDS} pairs is from {low:.0%} to {high:.0%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
