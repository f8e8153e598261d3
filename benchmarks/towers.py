"""Vision towers at full size, with random weights, on a 1920 x 1080 picture.

python -m benchmarks.towers [qwen] [ministral] [gemma]

Prints the tower's time, its working memory, and how close its rows are to transformers', which it needs, with torch.
"""

import io
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import torch
import transformers
from PIL import Image

from benchmarks.support.arguments import selected
from shoal.backends.select import choose
from shoal.checkpoints.locate import open_checkpoint
from shoal.models.build import build_model
from shoal.options import ComputeOptions
from shoal.text.picture import Picture
from tests.support.pictures import encoded
from tests.support.tiny_models.grid_towers import manifest, noise
from tests.support.tiny_models.recorded import PUBLISHED

COLOURS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def qwen() -> None:
    size = {"shortest_edge": 256**2, "longest_edge": 1024**2}
    processor = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16, **COLOURS)
    vision = json.loads((PUBLISHED / "Qwen3.5-27B.json").read_text())["config"]["vision_config"]
    _measure("Qwen3.5-27B", "qwen3_5", vision | {"out_hidden_size": 64}, processor)


def ministral() -> None:
    """transformers' default tower. 1,176 pixels is what Shoal's limit on tokens scales this picture to."""
    processor = transformers.PixtralImageProcessorPil(size={"longest_edge": 1176}, patch_size=28, **COLOURS)
    _measure("Ministral 3", "ministral3", transformers.Mistral3Config().vision_config.to_dict(), processor)


def gemma() -> None:
    """transformers' default tower."""
    _measure("Gemma 4", "gemma4_e2b", {"use_clipped_linears": True}, transformers.Gemma4ImageProcessorPil())


def _measure(name: str, case: str, vision: dict, processor) -> None:
    settings, data = manifest(case)["config"] | {"vision_config": vision}, encoded(noise((1920, 1080)))
    kind = getattr(transformers, settings["architectures"][0])
    torch.manual_seed(0)
    peer, process, parts, sizes = kind(kind.config_class.from_dict(settings)).eval(), psutil.Process(), [], []
    with tempfile.TemporaryDirectory() as folder:
        peer.save_pretrained(folder)
        processor.save_pretrained(folder)
        model = build_model(open_checkpoint(Path(folder)))
        tower = choose(ComputeOptions(backend="cpu")).open_tower(model)

    def encode() -> Iterator[None]:
        *_, pixels = Picture.read(data, model.spec.pictures, "picture").tiles()
        parts.append((yield from tower.encode(pixels)))

    with closing(tower):
        before, began = process.memory_info().rss, time.perf_counter()
        sizes += [process.memory_info().rss for _ in encode()]
        own, (rows,) = time.perf_counter() - began, parts
    began, inputs = time.perf_counter(), processor(Image.open(io.BytesIO(data)), return_tensors="pt")
    inputs.pop("num_soft_tokens_per_image", None)
    with torch.inference_mode():
        expected = peer.get_image_features(**inputs, return_dict=True).pooler_output[0].numpy()
    theirs = time.perf_counter() - began
    cosines = (rows * expected).sum(1) / np.linalg.norm(rows, axis=1) / np.linalg.norm(expected, axis=1)
    print(
        f"{name}: {len(rows)} tokens in {own:.1f} s against {theirs:.1f} s, {theirs / own:.2f}x; "
        f"{model.vision.size / 1e6:.0f} MB of weights and {(max(sizes) - before) / 1e6:.0f} MB of working memory; "
        f"lowest cosine {cosines.min():.4f}",
        flush=True,
    )


if __name__ == "__main__":
    for benchmark in selected(__doc__, qwen, ministral, gemma):
        benchmark()
