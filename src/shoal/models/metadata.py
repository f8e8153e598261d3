"""Checked access to a checkpoint's settings and tensors, for the families."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import Tensor


class Settings:
    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self._path = path
        self._values = values
        self._prefix = prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(self._prefix + key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value < 1 << 31:
            raise self._invalid(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self._invalid(key, "a positive number")
        return float(value)

    def section(self, key: str) -> "Settings":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self._invalid(key, "an object")
        return Settings(self._path, value)

    def require(self, key: str, *supported: Any) -> Any:
        """Refuse an option that would change the mathematics. The first supported value is the default."""
        value = self.get(key, supported[0])
        if value not in supported:
            raise CheckpointError(
                f"{self._path} sets {self._prefix}{key} to {value!r:.80}, which Shoal can't run; "
                f"it supports {', '.join(map(repr, supported))}"
            )
        return value

    def _invalid(self, key: str, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} has {self._prefix}{key} = {self.get(key)!r:.80} where {wanted} is needed; "
            "download or convert the model again"
        )


class Tensors:
    """Hands out tensors by name and shape, and notices any that the family left unused."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._unused = dict(checkpoint.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def take(self, name: str, *shape: int) -> Tensor:
        path, tensor = self._checkpoint.path, self._unused.pop(name, None)
        if tensor is None:
            raise CheckpointError(f"{path} has no tensor {name}; download or convert the model again")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{path} has {name} in shape {tensor.shape} but its settings need {shape}; "
                "download or convert the model again"
            )
        readable = blocks.can_dequantise if self._checkpoint.kind == "gguf" else blocks.FLOAT_FORMATS.__contains__
        if not readable(tensor.format):
            raise CheckpointError(
                f"{path} stores {name} as {tensor.format}, which Shoal can't read; "
                "use F16, BF16 or F32 safetensors, or a GGUF file such as Q4_K_M"
            )
        return tensor

    def finish(self, *harmless_endings: str) -> None:
        """A tensor that nothing reads means that the model computes something that this family doesn't."""
        for name in self._unused:
            if not name.endswith(harmless_endings):
                raise CheckpointError(
                    f"{self._checkpoint.path} has a tensor, {name!r:.120}, that its architecture as Shoal runs it "
                    "has no place for; use a plain checkpoint of a supported architecture"
                )
