"""Real SmolLM2 in each packed format: its log probabilities against its own dequantised weights, and its memory.

python -m benchmarks.packed_formats [safetensors] [gguf]

The second needs llama-cpp-python.
"""

import json
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics

import ml_dtypes  # noqa: F401  # lets safetensors read bfloat16
import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.support.arguments import selected
from benchmarks.support.files import gguf_file
from shoal import Engine, Sampling, Tokenizer
from shoal.backends.common.sizing import Capacity
from shoal.backends.contract import SampleReadout, SamplingParams, Span
from shoal.backends.reference import ReferenceStage
from shoal.checkpoints.locate import locate, open_checkpoint
from shoal.models.build import build_model
from tests.support.packing import PACKINGS, packed_model

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def _tokens() -> list[int]:
    return Tokenizer.load(MODEL).encode(" ".join(topics["assignment"].split()))[:300]


def _score(path: Path, quant: str | None, tokens: list[int]) -> tuple[list[float], int]:
    with Engine(path, quant=quant, backend="cpu", ctx_size=512) as engine:
        (result,) = engine.generate([tokens], Sampling(max_tokens=0, prompt_logprobs=True))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return [each.logprob for each in result.prompt_logprobs], 1024 * int(peak.split()[1])


def _in_new_process(path: Path, quant: str | None) -> tuple[list[float], int]:
    """The log probabilities, and the process's peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_score, path, quant, _tokens()).result()


def _report(name: str, path: Path, size: int, expected: list[float]) -> None:
    _in_new_process(path, None)  # which compiles the kernels
    found, peak = _in_new_process(path, None)
    errors = np.abs(np.subtract(found, expected))
    sizes = " | ".join(f"{each / 1e6:,.0f}" for each in (size, peak, 1.15 * size + 3e8))
    print(f"| {name} | {np.median(errors):.3f} | {sizes} |", flush=True)


def safetensors() -> None:
    source = locate(MODEL)
    tensors, config = load_file(source / "model.safetensors"), json.loads((source / "config.json").read_text())
    for name, (pack, _) in PACKINGS.items():
        with tempfile.TemporaryDirectory() as root:
            packed, floats, settings = packed_model(tensors, pack)
            folders = Path(root, "packed"), Path(root, "floats")
            for folder, weights, more in zip(
                folders, (packed, floats), ({"quantization_config": settings}, {}), strict=True
            ):
                shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
                (folder / "config.json").write_text(json.dumps(config | more))
                save_file(
                    {key: np.ascontiguousarray(each) for key, each in weights.items()}, folder / "model.safetensors"
                )
            _report(
                name,
                folders[0],
                (folders[0] / "model.safetensors").stat().st_size,
                _in_new_process(folders[1], "none")[0],
            )


def gguf() -> None:
    """llama.cpp quantises SmolLM2-1.7B, whose rows are whole blocks of these formats."""
    for name in ("Q1_0", "Q2_0"):
        path, tokens = gguf_file(f"1.7B-{name}"), _tokens()
        model, layout = build_model(open_checkpoint(path)), Capacity(32, 512, 512)
        with closing(ReferenceStage(model, range(model.spec.layers), layout.layout(model))) as stage:
            span = Span(0, tokens, [range(32)], SampleReadout(SamplingParams(), samples=len(tokens)))
            logits = stage.logits(stage.forward([span], None))[:-1].astype(np.float64)
        expected = logits[np.arange(len(logits)), tokens[1:]] - np.logaddexp.reduce(logits, axis=1)
        _report(name, path, path.stat().st_size, expected.tolist())


if __name__ == "__main__":
    print("| Format | Median error | File, MB | Peak, MB | Limit, MB |\n|---|--:|--:|--:|--:|")
    for benchmark in selected(__doc__, safetensors, gguf):
        benchmark()
