"""Mean KL divergence from F16, for Shoal and for llama.cpp on the same file.

Both are measured against the NumPy reference on the F16 file, which rounds no activation. The text is about 2,000
tokens of the Python documentation's topics, in four passages.
"""

import argparse
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np

import shoal
from benchmarks.support.files import gguf_file
from shoal._host import usable_cores
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import LOGIT_ROWS, SampleReadout, SamplingParams, Span, Stage
from shoal.backends.cpu.requirements import with_cpu_formats
from shoal.backends.cpu.stage import CpuStage
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model

FORMATS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL", "IQ4_XS", "F16", "BF16"]
CAPACITY = Capacity(pages=32, context=512, step_tokens=512, window_limit=0)


def shoal_logits(stage: Stage, tokens: list[int]) -> np.ndarray:
    rows = stage.forward([Span(0, tokens, [range(32)], SampleReadout(SamplingParams(), samples=len(tokens)))], None)
    return np.concatenate([stage.logits(rows[at : at + LOGIT_ROWS]).copy() for at in range(0, len(rows), LOGIT_ROWS)])


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def mean_kl(references: list[np.ndarray], candidates: list[np.ndarray]) -> float:
    by_token = [(np.exp(p) * (p - log_softmax(q))).sum(axis=1) for p, q in zip(references, candidates, strict=True)]
    return float(np.concatenate(by_token).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=FORMATS)
    parser.add_argument("--size", default="135M", choices=["135M", "1.7B"])
    parser.add_argument("--passages", type=int, default=4, choices=range(1, 5))
    options = parser.parse_args()
    from benchmarks.support.peer import LlamaCpp  # after --help, which needs no llama.cpp

    source = gguf_file(f"{options.size}-F16")
    encode = shoal.Tokenizer.load(source).encode
    texts = [encode(" ".join(topics[name].split()))[:512] for name in ("objects", "execmodel", "exceptions", "import")]
    texts = texts[: options.passages]
    model = build_model(open_checkpoint(source))
    layers = range(model.spec.layers)
    with closing(ReferenceStage(model, layers, CAPACITY.layout(model))) as reference:
        references = [log_softmax(shoal_logits(reference, text)) for text in texts]
    print(f"{sum(map(len, texts))} tokens\n\n| File | Shoal | llama.cpp | Ratio |\n|---|--:|--:|--:|")
    for format in options.formats:
        path = gguf_file(f"{options.size}-{format}")
        model = with_cpu_formats(build_model(open_checkpoint(path)))
        with closing(CpuStage(model, layers, CAPACITY, threads=usable_cores())) as stage:
            ours = mean_kl(references, [shoal_logits(stage, text) for text in texts])
        with closing(LlamaCpp(path, usable_cores())) as peer:
            theirs = mean_kl(references, [peer.logits(text) for text in texts])
        print(f"| {options.size} {format} | {ours:.3g} | {theirs:.3g} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
