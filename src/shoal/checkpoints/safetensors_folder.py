"""Opens a Hugging Face model folder."""

import json
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import safetensors

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints import quantised_safetensors
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.remote.hub_client import PARALLEL_REQUESTS, HubTensor, file_size, listings, read_range
from shoal.checkpoints.tensor import FileTensor, Tensor

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SHARD = re.compile(r"model-\d{5}-of-(?P<count>\d{5})\.safetensors")


def open_folder(folder: Path, *, partial: bool = False) -> Checkpoint:
    """If `partial`, the folder is in the hub's cache, and the headers of missing shards are read from the hub."""
    config = read_json(folder / "config.json")
    paths = [folder / name for name in weight_files(folder)]
    missing = [path for path in paths if partial and not path.exists()]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        remote = dict(zip(missing, pool.map(_remote_header, missing), strict=True))
    tensors: dict[str, Tensor] = {}
    for path in paths:
        tensors |= remote[path] if path in remote else read_header(path)
    checkpoint = quantised_safetensors.from_mlx_layout(Checkpoint("safetensors", folder, config, tensors))
    return quantised_safetensors.with_scales_applied(checkpoint)


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights, whether or not they are there yet."""
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise CheckpointError(f"{folder / INDEX} does not map tensors to files beside it; download or copy it again")
    named, present = set(shards.values()), listings.get(folder) or [path.name for path in folder.iterdir()]
    # A conversion may carry the index of the model that it was made from, which had another number of shards.
    counts = {match["count"] for name in present if (match := _SHARD.fullmatch(name))}
    if named.isdisjoint(present) and len(counts) == 1:
        (count,) = counts
        return [f"model-{number:05}-of-{count}.safetensors" for number in range(1, int(count) + 1)] or sorted(named)
    return sorted(named)


def read_header(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; Shoal reads safetensors and GGUF weights, never pickles")
    cause = ""
    try:
        # The library checks every offset against the file's size, but doesn't expose the offsets. It maps the whole
        # file, which `ulimit -v` may forbid even if the model fits; then only the last offset is checked.
        with suppress(MemoryError), safetensors.safe_open(path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        cause = f" ({first_line(error)})"
    with path.open("rb") as file:
        tensors = None if cause else _header(FileTensor, path, path.stat().st_size, lambda a, b: file.read(b - a))
    if tensors is None:
        raise CheckpointError(f"{path} is cut off or is not a safetensors file{cause}; download or copy it again")
    return tensors


def _remote_header(path: Path) -> dict[str, Tensor]:
    if (tensors := _header(HubTensor, path, file_size(path), lambda a, b: bytes(read_range(path, a, b)))) is None:
        raise CheckpointError(f"the hub's {path.name} is cut off or is not a safetensors file; use another repository")
    return tensors


def _header(
    kind: type[FileTensor], path: Path, size: int, read: Callable[[int, int], bytes]
) -> dict[str, Tensor] | None:
    """None if it is damaged. `read` is given the start and end of consecutive parts of the file."""
    length = int.from_bytes(read(0, 8), "little")
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        if 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
            header = read(8, 8 + length)
            ends = [entry["data_offsets"][1] for name, entry in json.loads(header).items() if name != "__metadata__"]
            if 8 + length + max(ends, default=0) == size:
                return _tensors(kind, path, header)
    return None


def _tensors(kind: type[FileTensor], path: Path, header: bytes) -> dict[str, Tensor]:
    start = 8 + len(header)
    return {
        name: kind(name, str(entry["dtype"]), tuple(entry["shape"]), path, start + int(entry["data_offsets"][0]))
        for name, entry in json.loads(header).items()
        if name != "__metadata__"
    }
