"""Checked access to a checkpoint's settings and tensors. Anything missing or malformed raises a CheckpointError."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.checkpoint import Checkpoint, reading_files
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Activation, Linear, Norm

_MAX_HEAD_SIZE = 512
_SAFETENSORS_FORMATS = (*blocks.FLOAT_FORMATS, *blocks.JOINED_FORMATS, "MXFP4")
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu2": "relu2",
}


class CheckpointConfig:
    """The values of a config.json or of GGUF metadata, or those whose keys start with a prefix. Null means absent."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self._path = path
        self._values = values
        self._prefix = prefix

    @staticmethod
    def of(checkpoint: Checkpoint, prefix: str = "") -> "CheckpointConfig":
        return CheckpointConfig(checkpoint.path, checkpoint.metadata, prefix)

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(self._prefix + key)
        return default if value is None else value

    def either(self, key: str, other_key: str) -> str:
        """For a setting with two names: `key` if it has a value, and otherwise `other_key`."""
        return key if self.get(key) else other_key

    def names(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._values if key.startswith(self._prefix)]

    def without(self, key: str) -> "CheckpointConfig":
        """A copy that lacks a key. A family that handles a setting itself hides it from code that would refuse it."""
        return CheckpointConfig(self._path, {**self._values, self._prefix + key: None}, self._prefix)

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value < 1 << 31:
            raise self.invalid(key, "a positive integer")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 1e-30 < value < 1e30:
            raise self.invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int, *, least: float = 0) -> list[float]:
        values = self.items(key)
        if len(values) != count or not all(type(each) in (int, float) and least < each < 1e30 for each in values):
            raise self.invalid(key, f"a list of {count} numbers")
        return [float(value) for value in values]

    def items(self, key: str) -> list[Any]:
        values = self.get(key, [])
        if not isinstance(values, list):
            raise self.invalid(key, "a list")
        return values

    def activation(self, key: str, default: str = "silu") -> Activation:
        return _ACTIVATIONS[self.require(key, *dict.fromkeys([default, *_ACTIVATIONS]))]

    def merged(self, *sources: "CheckpointConfig | Mapping[str, Any]") -> "CheckpointConfig":
        """A new config for the same checkpoint, with only the values of `sources`. Later ones override earlier ones."""
        values: dict[str, Any] = {}
        for source in sources:
            values |= source._values if isinstance(source, CheckpointConfig) else source
        return CheckpointConfig(self._path, values)

    def check_heads(self, heads: int, kv_heads: int, size: int, width: int | None = None) -> None:
        if heads % kv_heads or size % 2 or not 0 < size <= _MAX_HEAD_SIZE or width not in (None, heads * size):
            raise CheckpointError(
                f"{self._path} has {heads} heads of size {size} over {kv_heads} key heads; Shoal needs an even "
                f"size up to {_MAX_HEAD_SIZE} and the same number of heads for each key head"
            )

    def section(self, key: str) -> "CheckpointConfig":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return CheckpointConfig(self._path, value)

    def require(self, key: str, *supported: Any) -> Any:
        """A setting's value, which must be one of `supported`. The first of those is the default."""
        value = self.get(key, supported[0])
        if value not in supported:
            raise CheckpointError(
                f"{self._path} sets {self._prefix}{key} to {value!r:.80}, which Shoal can't run; "
                f"it supports {', '.join(map(repr, supported))}"
            )
        return value

    def invalid(self, key: str, wanted: str) -> CheckpointError:
        return CheckpointError(
            f"{self._path} has {self._prefix}{key} = {self.get(key)!r:.80} where {wanted} is needed; "
            "download or convert the model again"
        )


def gguf_keys(checkpoint: Checkpoint) -> CheckpointConfig:
    """A GGUF file's keys under its architecture's prefix."""
    return CheckpointConfig.of(checkpoint, f"{checkpoint.metadata.get('general.architecture')}.")


class TensorLoader:
    """Hands out each tensor once, checking its shape, and notices any that the family left unused."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._unused = dict(checkpoint.tensors)
        self._skipped: tuple[str, ...] = ()
        self.is_gguf = checkpoint.kind == "gguf"

    def __contains__(self, name: str) -> bool:
        return name in self._unused

    def restarted(self) -> "TensorLoader":
        """A new loader with every tensor, including those that this one has handed out or skipped."""
        return TensorLoader(self._checkpoint)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._unused[name].shape if name in self._unused else None

    def prefix(self, ending: str, default: str) -> str:
        """What precedes `ending` in a tensor's name. The shortest wins, since an MTP head may have its own copy."""
        names = (name for name in self._checkpoint.tensors if not name.startswith(self._skipped))
        prefixes = (name.removesuffix(ending) for name in names if name.endswith(ending))
        return min(prefixes, key=len, default=default)

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """A linear, with its bias if the checkpoint has one."""
        bias = self.take(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Linear(self.take(f"{name}.weight", outputs, inputs), bias)

    def layer_norm(self, name: str, size: int, epsilon: float) -> Norm:
        return Norm(self.take(f"{name}.weight", size), epsilon, self.take(f"{name}.bias", size))

    def integers(self, name: str, count: int) -> list[int]:
        """The values of a small tensor of int64, which is read at once."""
        tensor = self._unused.pop(name, None)
        if tensor is None or (tensor.format, tensor.shape) != ("I64", (count,)):
            raise CheckpointError(f"{self._checkpoint.path} has no {name} of {count} int64; download the model again")
        with reading_files(self._checkpoint.path):
            return list(tensor.read_all().view("<i8").ravel().tolist())

    def skip(self, *prefixes: str) -> None:
        """Leave out the tensors whose names start with any of these, so that `finish` accepts them."""
        self._skipped += prefixes
        self._unused = {name: tensor for name, tensor in self._unused.items() if not name.startswith(prefixes)}

    def take(self, name: str, *shape: int) -> Tensor:
        path, tensor = self._checkpoint.path, self._unused.pop(name, None)
        if tensor is None:
            raise CheckpointError(f"{path} has no tensor {name}; download or convert the model again")
        if tensor.shape != shape:
            raise CheckpointError(
                f"{path} has {name} in shape {tensor.shape} but its settings need {shape}; "
                "download or convert the model again"
            )
        is_readable = blocks.can_dequantise(tensor.format) if self.is_gguf else tensor.format in _SAFETENSORS_FORMATS
        if not is_readable:
            raise CheckpointError(
                f"{path} stores {name} as {tensor.format}, which Shoal can't read; "
                "use F16, BF16 or F32 safetensors, or a GGUF file such as Q4_K_M"
            )
        return tensor

    def finish(self, *harmless_endings: str) -> None:
        """Refuse a checkpoint with an unused tensor, since that means it computes something that the family doesn't."""
        for name in self._unused:
            if not name.endswith(harmless_endings):
                raise CheckpointError(
                    f"{self._checkpoint.path} has an unexpected tensor, {name!r:.120}, which Shoal doesn't use in "
                    "this architecture; use a plain checkpoint of a supported architecture"
                )
