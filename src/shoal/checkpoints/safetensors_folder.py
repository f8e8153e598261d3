"""Opens a Hugging Face model folder."""

import json
from collections.abc import Callable
from pathlib import Path

import safetensors

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints import mlx_weights, scaled_floats
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.tensor import FileTensor, Tensor

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def open_folder(folder: Path, read_remote: Callable[[Path, int], bytes] | None = None) -> Checkpoint:
    """`read_remote` gives the first bytes of a shard that isn't downloaded. Its tensors can't be read until it is."""
    config = read_json(folder / "config.json")
    tensors: dict[str, Tensor] = {}
    for name in weight_files(folder):
        path = folder / name
        tensors |= _remote_header(path, read_remote) if read_remote and not path.exists() else _read_header(path)
    checkpoint = mlx_weights.from_mlx_layout(Checkpoint("safetensors", folder, config, tensors))
    return scaled_floats.with_scales_applied(checkpoint)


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
        # The library checks every offset against the file's size, but doesn't expose the offsets.
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is cut off or is not a safetensors file ({first_line(error)}); download or copy it again"
        ) from None
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return _tensors(path, file.read(length))


def _remote_header(path: Path, read: Callable[[Path, int], bytes]) -> dict[str, Tensor]:
    length = min(int.from_bytes(read(path, 8), "little"), _MAX_HEADER_BYTES)
    try:
        return _tensors(path, read(path, 8 + length)[8:])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CheckpointError(f"the hub's {path.name} is not a safetensors file; use another repository") from None


def _tensors(path: Path, header: bytes) -> dict[str, Tensor]:
    start = 8 + len(header)
    return {
        name: FileTensor(name, str(entry["dtype"]), tuple(entry["shape"]), path, start + int(entry["data_offsets"][0]))
        for name, entry in json.loads(header).items()
        if name != "__metadata__"
    }
