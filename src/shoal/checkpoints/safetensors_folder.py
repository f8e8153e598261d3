"""Opens a Hugging Face model folder."""

import json
from pathlib import Path

import safetensors

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.tensor import FileTensor, Tensor

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def open_folder(folder: Path) -> Checkpoint:
    config = read_json(folder / "config.json")
    tensors: dict[str, Tensor] = {}
    for name in weight_files(folder):
        tensors |= _read_header(folder / name)
    return Checkpoint("safetensors", folder, config, tensors)


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights, whether or not they are there yet."""
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise CheckpointError(f"{folder / INDEX} does not map tensors to files beside it; download or copy it again")
    return sorted(set(shards.values()))


def _read_header(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; Shoal reads safetensors and GGUF weights, never pickles")
    try:
        # The library checks every offset against the file's size, but tells nobody the offsets.
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or is not a safetensors file ({first_line(error)}); download or copy it again"
        ) from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return {
        name: FileTensor(name, entry["dtype"], tuple(entry["shape"]), path, 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
    }
