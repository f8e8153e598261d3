"""Tiny checkpoints of each family, made from the manifests that tests/expected/record writes. No Shoal code is used.

A manifest has a config, and tensors' names and shapes. Each tensor's values come from a seed and its name.
"""

import itertools
import json
import re
import zlib
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.support.models import END, add_tokenizer, finish_gguf, write_tokenizer

MANIFESTS, PUBLISHED = (Path(__file__).parents[2] / "expected" / name for name in ("recorded", "published"))
TOKENS = np.random.RandomState(0).randint(0, 256, 300).tolist()  # past every window, and two segments of attention

# The first pattern that a name matches gives the range of its values. Decays are slow, so that states last.
_RANGES = {
    r"A_log$": (-4, 0),
    r"ssm_a$": (-0.5, -0.01),
    r"bias$": (-0.5, 0.5),
    r"norm\.weight$|ssm_d$": (0.5, 1.5),
}


_RANDOM = np.random.RandomState()  # seeded anew for each tensor, which is ten times quicker than making another


@cache
def manifest(case):
    return json.loads((MANIFESTS / f"{case}.json").read_text())


CASES = sorted(path.stem for path in MANIFESTS.glob("*.json"))
GGUF_CASES = [(case, layout) for case in CASES for layout in manifest(case)["gguf"]]


def write_safetensors(folder, case, **overrides):
    """`case` is a name or a manifest. `overrides` change its config.json."""
    record, folder = manifest(case) if isinstance(case, str) else case, Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: seeded(record, name, *entry) for name, entry in expand(record["tensors"]).items()}
    tensors |= {name: np.array(values, np.int64) for name, values in record.get("integers", {}).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(record["config"] | overrides))
    write_tokenizer(folder)
    return folder


def write_gguf(path, case, layout="default", tokenizer=None, **overrides):
    """As llama.cpp's converter lays it out, with weights of its own. `overrides` are metadata; None drops a key.

    `tokenizer` is a folder to take the vocabulary from.
    """
    record, path = manifest(case) if isinstance(case, str) else case, Path(path)
    file = record["gguf"][layout]
    out = gguf.GGUFWriter(path, file["architecture"])
    for key, (value, *types) in file["metadata"].items():
        if key not in overrides:
            out.add_key_value(key, value, *(gguf.GGUFValueType[name] for name in types))
    for key, value in overrides.items():
        if value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    add_tokenizer(out, tokenizer or write_tokenizer(path.with_suffix(".tokenizer")), "gpt-2", END)
    for name, (format, shape) in expand(file["tensors"]).items():
        values = np.array(file["values"][name], np.float32) if name in file["values"] else None
        kind = gguf.GGMLQuantizationType[format]
        values = seeded(record, name, "F32", shape) if values is None else values
        out.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    finish_gguf(out)
    return path


def seeded(record, name, format, shape):
    """Uniform values. Unless a range is given for its name, a matrix keeps the size of what it multiplies."""
    bound = 2 / shape[-1] ** 0.5 if len(shape) > 1 else None
    usual = (0, 256) if format == "U8" else (-bound, bound) if bound else (0.5, 1.5)
    ranges = [*record["ranges"].items(), *_RANGES.items()]
    low, high = next((limits for pattern, limits in ranges if re.search(pattern, name)), usual)
    _RANDOM.seed([record["seed"], zlib.crc32(name.encode())])
    return np.asarray(_RANDOM.uniform(low, high, shape), np.uint8 if format == "U8" else np.float32)


def expand(tensors):
    """One entry for each tensor, from names such as layers.{0-2,4}.weight."""

    def numbers(runs):
        ends = [run.split("-") for run in runs.split(",")]
        return [str(number) for run in ends for number in range(int(run[0]), int(run[-1]) + 1)]

    def names(pattern):
        parts = [numbers(part) if index % 2 else [part] for index, part in enumerate(re.split("[{}]", pattern))]
        return map("".join, itertools.product(*parts))

    return {name: entry for pattern, entry in tensors.items() for name in names(pattern)}


def token_logprobs(logits):
    """Of each of `TOKENS` but the first."""
    table = np.asarray(logits, np.float64)[: len(TOKENS) - 1]
    return table[np.arange(len(table)), TOKENS[1:]] - np.logaddexp.reduce(table, axis=1)
