"""Counts what one decode step asks of MLX, beside mlx-lm's. It needs mlx-lm and a C++ compiler, and no Mac.

python -m benchmarks.mlx_counts

Both sides run tiny 4-bit models on MLX's CPU device, with its compiled functions on, and sample greedily. *Operations*
are the nodes of the graphs that a step evaluates, and *kernels* those that are not only a view. *Bytes* is the most
memory that the step holds beyond what it began with, so it shows any copy of the context. Each is a median of 15 steps.
"""

import io
import json
import re
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import mlx.nn
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import _get_classes

from shoal.backends.common.sizing import Capacity, pages_for
from shoal.backends.contract import SampleReadout, SamplingParams, Span, StateUse
from shoal.backends.eager.stage import EagerStage
from shoal.backends.mlx.framework import MlxFramework
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from tests.support.tiny_models import recorded
from tests.support.tiny_models.families import write_family

CHUNK, STEPS = 512, 15
VIEWS = {"Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unflatten"}
SIZES = {"intermediate_size": 128, "max_position_embeddings": 16384}
MODELS: dict[str, Callable[[Path], Path]] = {
    "Dense": lambda folder: write_family(folder, "qwen3", **SIZES),
    "8 experts": lambda folder: write_family(folder, "qwen3 moe", moe_intermediate_size=64, num_experts=8, **SIZES),
    "64 experts": lambda folder: write_family(folder, "qwen3 moe", moe_intermediate_size=64, num_experts=64, **SIZES),
    "Recurrent": lambda folder: recorded.write_safetensors(folder, "qwen3_next", max_position_embeddings=16384),
}

Step = Callable[[int, int], object]  # runs the tokens from a start to a stop, and samples


def ours(folder: Path, context: int) -> Step:
    model, pages = build_model(open_checkpoint(folder), "q4_0"), 2 * pages_for(context + CHUNK)
    capacity, framework = Capacity(pages, 16384, CHUNK), MlxFramework(mx.Device(mx.cpu), mx.float32, fuses=True)
    sample = EagerStage(model, range(model.spec.layers), capacity, framework).device_sampler

    def step(start: int, stop: int) -> object:
        state, readout = StateUse(0 if start else None, [(stop - start, 0)]), SampleReadout(SamplingParams())
        return sample([Span(start, [1] * (stop - start), [range(pages)], readout, state=state)], None)

    return step


def theirs(folder: Path, context: int) -> Step:
    """The step of `mlx_lm.generate_step`."""
    config = json.loads((folder / "config.json").read_bytes())
    kind, arguments = _get_classes(config)
    model = kind(arguments.from_dict({"rope_theta": 1e4, "decoder_sparse_step": 1, "mlp_only_layers": []} | config))
    mlx.nn.quantize(
        model, 32, 4, class_predicate=lambda _, each: hasattr(each, "to_quantized") and each.weight.shape[-1] % 32 == 0
    )
    mx.eval(model.eval().parameters())
    cache = make_prompt_cache(model)

    def step(start: int, stop: int) -> object:
        logits = model(mx.array([[1] * (stop - start)]), cache=cache)[:, -1]
        logprobs = logits - mx.logsumexp(logits, keepdims=True)
        mx.eval(token := mx.argmax(logprobs, -1), logprobs)
        return token.item()

    return step


def counts(step: Step, context: int) -> list[float]:
    def counted(*arrays: object) -> None:
        graph = io.StringIO()
        mx.export_to_dot(graph, *arrays)
        graphs.append(re.findall(r'label ="(\w+)', graph.getvalue()))
        evaluate(*arrays)

    evaluate, rows = mx.eval, []
    for start in range(0, context, CHUNK):
        step(start, min(start + CHUNK, context))
    for position in range(context, context + STEPS):
        graphs, before = [], mx.get_active_memory()
        mx.reset_peak_memory()
        with patch.object(mx, "eval", counted):
            step(position, position + 1)
        mx.synchronize()
        names = [name for graph in graphs for name in graph]
        rows.append((len(graphs), len(names), sum(name not in VIEWS for name in names), mx.get_peak_memory() - before))
    return list(map(statistics.median, zip(*rows, strict=True)))


def main() -> None:
    mx.set_default_device(mx.cpu)
    print("| Shoal / mlx-lm | Context | Waits | Operations | Kernels | Bytes |\n|---|--:|--:|--:|--:|--:|")
    for name, write in MODELS.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = write(Path(temporary))
            for context in (64, 8192):
                pairs = zip(*(counts(side(folder, context), context) for side in (ours, theirs)), strict=True)
                print(f"| {name} | {context:,} | {' | '.join(f'{a:,} / {b:,}' for a, b in pairs)} |", flush=True)


if __name__ == "__main__":
    main()
