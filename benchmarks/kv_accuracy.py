"""Mean KL divergence of each KV cache from the NumPy reference's float32 one, with the same float16 weights.

python -m benchmarks.kv_accuracy [--size 1.7B] [--tokens 4096]

The text is the Python documentation's topics. "Outliers" has four channels of each key 100 times as large and the same
channels of each query 100 times as small, which leaves the model's function as it was.
"""

import argparse
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pydoc_data.topics import topics

import numpy as np

import shoal
from benchmarks.accuracy import log_softmax, mean_kl
from benchmarks.support.files import gguf_file
from shoal._host import usable_cores
from shoal.backends.common.sizing import Capacity, pages_for
from shoal.backends.contract import LOGIT_ROWS, SampleReadout, SamplingParams, Span, Stage
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from shoal.models.kv_precision import with_8_bit_kv
from shoal.models.parts import Linear
from shoal.models.spec import Model

_STEP = 512


def with_outliers(model: Model, every: int) -> Model:
    """In one layer of every so many."""

    def scaled(linear: Linear, size: int, factor: float) -> Linear:
        channels = np.isin(np.arange(linear.weight.rows) % (size // 2), [size // 2 - 2, size // 2 - 1])
        return Linear(linear.weight.computed(lambda x: x * np.where(channels, factor, 1).astype(np.float32)[:, None]))

    layers = list(model.layers)
    for index in range(0, len(layers), every):
        mixer, size = layers[index].mixer, layers[index].heads.size
        mixer = replace(mixer, query=scaled(mixer.query, size, 0.01), key=scaled(mixer.key, size, 100))
        layers[index] = replace(layers[index], mixer=mixer)
    return replace(model, layers=tuple(layers))


def logits(stage: Stage, tokens: list[int]) -> Iterator[np.ndarray]:
    with closing(stage):
        for start in range(0, len(tokens), _STEP):
            own = tokens[start : start + _STEP]
            readout = SampleReadout(SamplingParams(), samples=len(own))
            rows = stage.forward([Span(start, own, [range(pages_for(len(tokens)))], readout)], None)
            yield from (stage.logits(rows[at : at + LOGIT_ROWS]).copy() for at in range(0, len(rows), LOGIT_ROWS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", default="1.7B", choices=["135M", "360M", "1.7B"])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    source = gguf_file(f"{options.size}-F16")
    text = " ".join(word for name in ("compound", "specialnames") for word in topics[name].split())
    tokens, model = shoal.Tokenizer.load(source).encode(text)[: options.tokens], build_model(open_checkpoint(source))
    layers, capacity = range(model.spec.layers), Capacity(pages_for(len(tokens)), len(tokens), _STEP, window_limit=0)
    references = [*map(log_softmax, logits(ReferenceStage(model, layers, capacity.layout(model)), tokens))]
    cases = {
        "Default": model,
        "Default, with outliers in every layer": with_outliers(model, 1),
        "q8_0": with_8_bit_kv(model),
        "q8_0, with outliers in every eighth layer": with_8_bit_kv(with_outliers(model, 8)),
    }
    print(f"{len(tokens)} tokens\n\n| Cache | Layers with 8 bits | KL divergence |\n|---|--:|--:|")
    for name, each in cases.items():
        divergence = mean_kl(references, [*logits(CpuStage(each, layers, capacity, threads=options.threads), tokens)])
        print(
            f"| {name} | {sum(layer.heads.kv_type == 'q8_0' for layer in each.layers)} | {divergence:.2g} |", flush=True
        )


if __name__ == "__main__":
    main()
