"""Opens a Hugging Face model folder, from its config.json and the headers of its safetensors files.

The headers are parsed here because huggingface_hub's parsers don't say where the data starts or notice a file that is
cut off. They also download a whole shard from a mirror that ignores Range, and are slow to import.
"""

import json
import operator
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import safetensors

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints.checkpoint import Checkpoint, read_json
from shoal.checkpoints.quantised.grouped import with_groups_joined
from shoal.checkpoints.quantised.mlx_lm import from_mlx_layout
from shoal.checkpoints.quantised.scaled import with_scales_applied
from shoal.checkpoints.remote.hub_client import PARALLEL_REQUESTS, HubTensor, file_size, listings, read_range
from shoal.checkpoints.tensor import FileTensor, Tensor

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SHARD = re.compile(r"model-\d{5}-of-(?P<count>\d{5})\.safetensors")


def open_folder(folder: Path, *, partial: bool = False) -> Checkpoint:
    """With `partial`, the folder is in the hub's cache, and the headers of missing shards are read from the hub."""
    config = read_json(folder / "config.json")
    paths = [folder / name for name in weight_files(folder)]
    missing = [path for path in paths if partial and not path.exists()]
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        remote = dict(zip(missing, pool.map(_remote_header, missing), strict=True))
    tensors: dict[str, Tensor] = {}
    for path in paths:
        tensors |= remote[path] if path in remote else read_header(path)
    checkpoint = from_mlx_layout(Checkpoint("safetensors", folder, config, tensors))
    return with_scales_applied(with_groups_joined(checkpoint))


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
    """The tensors of a safetensors file on this disk."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; Shoal reads safetensors and GGUF weights, never pickles")
    try:
        # The library checks every offset against the file's size, but doesn't expose the offsets. It maps the whole
        # file, which `ulimit -v` may forbid even if the model fits; then only the last offset is checked.
        with suppress(MemoryError), safetensors.safe_open(path, framework="numpy"):
            pass
        with path.open("rb") as file:
            return _parse_header(FileTensor, path, path.stat().st_size, lambda start, stop: file.read(stop - start))
    except (safetensors.SafetensorError, ValueError) as error:
        raise CheckpointError(
            f"{path} is cut off or is not a safetensors file ({first_line(error)}); download or copy it again"
        ) from None


def _remote_header(path: Path) -> dict[str, Tensor]:
    size = file_size(path)
    try:
        return _parse_header(HubTensor, path, size, lambda start, stop: bytes(read_range(path, start, stop)))
    except ValueError:
        raise CheckpointError(
            f"the hub's {path.name} is cut off or is not a safetensors file; use another repository"
        ) from None


def _parse_header(
    tensor_type: type[FileTensor], path: Path, size: int, read: Callable[[int, int], bytes]
) -> dict[str, Tensor]:
    """Raises ValueError if the header is damaged. `read(start, stop)` is asked for consecutive parts of the file."""
    length = int.from_bytes(read(0, 8), "little")
    if not 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
        raise ValueError("invalid header length")
    data_start = data_end = 8 + length
    tensors: dict[str, Tensor] = {}
    try:
        for name, entry in json.loads(read(8, data_start)).items():
            if name != "__metadata__":
                start, end = (data_start + operator.index(offset) for offset in entry["data_offsets"])
                shape = tuple(map(operator.index, entry["shape"]))
                tensors[name], data_end = tensor_type(name, str(entry["dtype"]), shape, path, start), max(data_end, end)
    except (LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("invalid header") from None
    if data_end != size:
        raise ValueError(f"it has {size:,} bytes, and its header describes {data_end:,}")
    return tensors
