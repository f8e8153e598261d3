"""Tiny draft heads and their targets, made from what tests/expected/make_heads.py records. No Shoal code is used."""

import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import finish_gguf, write_folder
from tests.support.tiny_models import recorded

RECORD = Path(__file__).parents[2] / "expected" / "heads.json"
SUBSET = np.array([token for token in range(256) if token % 8 in (1, 2, 3)])  # what the EAGLE-3 heads score
# (the prompt's length, the token that is generated and then drafted). The longer ones pass the windows.
CHAINS = (1, 97), (20, 203), (70, 10), (168, 99)
DRAFTS = 3


@cache
def records():
    return json.loads(RECORD.read_text())


def write_target(folder, name):
    return write_folder(folder, num_hidden_layers=8) if name == "llama" else recorded.write_safetensors(folder, name)


def head_tensors(record):
    special = {
        "d2t": SUBSET - np.arange(len(SUBSET)),
        "t2d": np.isin(np.arange(260), SUBSET),
        "masked_embedding.token_ordering": np.random.RandomState(0).permutation(260),
    }
    return {
        name: special[name] if name in special else recorded.seeded({"seed": 7, "ranges": {}}, name, "F32", shape)
        for name, shape in record["tensors"].items()
    }


def write_head(folder, record, tensors=None, **overrides):
    """As heads are published, with no tokenizer. `tensors` replace its own, and None drops one."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: each for name, each in (head_tensors(record) | (tensors or {})).items() if each is not None}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(record["config"] | overrides))
    return folder


def write_head_gguf(path, record):
    """What llama.cpp's converter makes of `write_head`'s folder, without the vocabulary."""
    file, source = record["gguf"], head_tensors(record)
    tensors = {name: source[own][rows or slice(None)] for name, (own, rows) in file["tensors"].items()}
    tensors |= {name: np.array(values, kind) for name, (kind, values) in file["values"].items()}
    return _write_gguf(path, file, tensors)


def write_mtp_file(path, model, case):
    """The head of a recorded GGUF file, as the converter's --mtp writes it: with every key, and no other layer."""
    file = recorded.manifest(case)["gguf"]["default"]
    own = f"blk.{file['metadata'][file['architecture'] + '.block_count'][0] - 1}."
    stored = gguf.GGUFReader(model).tensors
    tensors = {each.name: each.data for each in stored if each.name.startswith((own, "token_embd.", "output"))}
    return _write_gguf(path, file, tensors)


def _write_gguf(path, file, tensors):
    out = gguf.GGUFWriter(path, file["architecture"])
    for key, (value, *types) in file["metadata"].items():
        out.add_key_value(key, value, *(gguf.GGUFValueType[name] for name in types))
    for name, values in tensors.items():
        out.add_tensor(name, np.ascontiguousarray(values))
    finish_gguf(out)
    return path


def without_branches(folder):
    """Make a model's next token depend on its last one alone. Returns its tensors."""
    file = folder / "model.safetensors"
    tensors = {
        name: each * (".o_proj." not in name and ".down_proj." not in name) for name, each in load_file(file).items()
    }
    save_file(tensors, file, {"format": "pt"})
    return tensors
