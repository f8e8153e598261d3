"""Tiny embedders and rerankers, from what tests/expected/make_retrieval.py records. No Shoal code is used."""

import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.support.models import finish_gguf
from tests.support.tiny_models.recorded import expand, seeded

RECORDS = Path(__file__).parents[2] / "expected" / "retrieval"

QUERY = "Where do fish swim?"
# The last is longer than a segment of attention, and than EmbeddingGemma's window.
TEXTS = ["a", "Fish swim in a shoal.", "  Déjà  vu, ﬁsh 北!", "one fish, two fish, red fish, blue fish; " * 5]


@cache
def record(case):
    return json.loads((RECORDS / f"{case}.json").read_text(encoding="utf-8"))


def weights(shapes, file):
    """A position bias is large enough to matter."""
    ranges = {"relative_attention": (-3, 3)}
    if any("ple_block" in name for name in shapes):  # its scores have no scale but that of these norms
        ranges[r"[qk]_norm"] = (0.3, 0.7)
    elif any("pre_feedforward_layernorm" in name for name in shapes):
        ranges[r"norm\.weight$"] = (-0.5, 0.5)  # Gemma adds 1
    return {
        name: seeded({"seed": sum(file.encode()), "ranges": ranges}, name, "F32", shape)
        for name, shape in expand(shapes).items()
    }


def write_retriever(root, case, **changes):
    """`case` is a name or a record. `changes` update the JSON files whose stems they name."""
    stored = record(case) if isinstance(case, str) else case
    folder = Path(root) / stored["folder"]
    files = stored["files"] | record(f"tokenizers/{stored['tokenizer']}")["files"]
    for name, value in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(weights(value, name), path, {"format": "pt"})
        else:
            change = changes.get(name.removesuffix(".json"))
            path.write_text(json.dumps(value | change if isinstance(change, dict) else change or value))
    return folder


def write_retriever_gguf(root, case, **changes):
    """The tensors and metadata that llama.cpp's converter makes of that folder. A change to None drops a key."""
    stored, path = record(case), Path(root) / f"{case}.gguf"
    sources = {file: weights(shapes, file) for file, shapes in stored["files"].items() if file.endswith("tensors")}
    out = gguf.GGUFWriter(path, stored["gguf"]["architecture"])
    for key, (value, *types) in (
        record(f"tokenizers/{stored['tokenizer']}")["gguf"] | stored["gguf"]["metadata"]
    ).items():
        if (value := changes.get(key, value)) is not None:
            out.add_key_value(key, value, *(gguf.GGUFValueType[name] for name in types))
    for name, (file, source, rows, added, shape) in stored["gguf"]["tensors"].items():
        values = sources[file][source][slice(rows, None) if isinstance(rows, int) else rows]
        out.add_tensor(name, np.float32(values + added).reshape(shape))
    finish_gguf(out)
    return path
