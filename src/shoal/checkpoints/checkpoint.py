"""An opened checkpoint: its metadata and lazy tensors, with no meaning given to either."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from shoal._errors import CheckpointError, first_line
from shoal.checkpoints.tensor import Tensor


@dataclass(frozen=True)
class Checkpoint:
    kind: Literal["safetensors", "gguf"]
    path: Path  # the folder, or the first GGUF file
    metadata: Mapping[str, Any]  # config.json, or the GGUF keys
    tensors: Mapping[str, Tensor]


def read_json(path: Path, *, required: bool = True) -> dict[str, Any]:
    """A JSON object from one of a checkpoint's files; empty if the file is optional and absent."""
    if not path.is_file():
        if required:
            raise CheckpointError(f"{path.parent} has no {path.name}; give a Hugging Face model folder or a .gguf file")
        return {}
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({first_line(error)}); download or copy it again") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object; download or copy it again")
    return value
