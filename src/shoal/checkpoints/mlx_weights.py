"""Reads the checkpoints that mlx-lm quantises, where a matrix is packed codes and a scale and bias for each group."""

import re
from dataclasses import dataclass, replace

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import RowwiseTensor, Tensor

_STACKED_EXPERTS = re.compile(r"(?P<module>.+\.(?P<kind>mlp|block_sparse_moe))\.switch_mlp\.(?P<role>\w+)\.weight")
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True, eq=False)
class _MlxQuantisedTensor(RowwiseTensor):
    """Codes of up to four bits are repacked as Q4_1. Wider ones are requantised to Q8_0."""

    bits: int  # in each code; `sources` are the packed codes, the scales and the biases

    def read(self, start: int, stop: int) -> Bytes:
        rows, (words, *factors) = stop - start, self.sources
        scales, biases = (blocks.dequantise(each.read(start, stop), each.format) for each in factors)
        # Eight codes fill `bits` bytes, the first in the lowest bits.
        octets = np.pad(words.read(start, stop).reshape(-1, self.bits), [(0, 0), (0, 8 - self.bits)]).view("<u8")
        codes = (octets >> np.arange(8, dtype=np.uint64) * self.bits).astype(np.uint8) & (1 << self.bits) - 1
        if self.format == "Q8_0":
            values = codes.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
            return blocks.quantise(values.reshape(rows, -1), "Q8_0")
        pairs = np.stack([scales, biases], axis=2).repeat(self.columns // 32 // scales.shape[1], axis=1)
        codes = codes.reshape(rows, -1, 32)
        return np.dstack([pairs.astype(np.float16).view(np.uint8), codes[..., :16] | codes[..., 16:] << 4]).reshape(
            rows, -1
        )


def from_mlx_layout(checkpoint: Checkpoint) -> Checkpoint:
    """Join each matrix's codes, scales and biases, and unstack the experts. Other checkpoints are unchanged."""
    settings, tensors, metadata = checkpoint.metadata.get("quantization"), dict(checkpoint.tensors), checkpoint.metadata
    if isinstance(settings, dict):
        metadata = {key: value for key, value in metadata.items() if key not in ("quantization", "quantization_config")}
        for stem in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
            module_settings = settings | settings[stem] if isinstance(settings.get(stem), dict) else settings
            parts = [tensors.pop(f"{stem}.{part}", None) for part in ("weight", "scales", "biases")]
            if (mode := module_settings.get("mode", "affine")) != "affine":
                raise CheckpointError(f"{checkpoint.path} is quantised as {mode!r:.40}; Shoal reads MLX's affine mode")
            if not (
                packed := _quantised_tensor(module_settings.get("bits"), module_settings.get("group_size"), *parts)
            ):
                raise CheckpointError(
                    f"{checkpoint.path} has {stem!r:.120} in a form that its quantization settings don't describe; "
                    "download or convert the model again"
                )
            tensors[packed.name] = packed
    for match in filter(None, map(_STACKED_EXPERTS.fullmatch, list(tensors))):
        if len((stack := tensors[match[0]]).shape) == 3 and all(stack.shape):
            role = match["role"] if match["kind"] == "mlp" else _MIXTRAL_NAMES.get(match["role"])
            count, rows, _ = tensors.pop(match[0]).shape
            tensors |= {
                f"{match['module']}.experts.{n}.{role}.weight": stack.row_slice(n * rows, rows) for n in range(count)
            }
    return replace(checkpoint, metadata=metadata, tensors=tensors)


def _quantised_tensor(bits: object, group: object, *parts: Tensor | None) -> Tensor | None:
    words, scales, biases = parts
    if not (words and scales and biases and type(bits) is int and type(group) is int):
        return None
    if bits not in (2, 3, 4, 5, 6, 8) or group not in (32, 64, 128) or len(scales.shape) < 2 or words.format != "U32":
        return None
    shape = (*scales.shape[:-1], scales.columns * group)
    is_float = scales.format in blocks.FLOAT_FORMATS and biases.format in blocks.FLOAT_FORMATS
    if not is_float or biases.shape != scales.shape or words.shape != (*shape[:-1], shape[-1] * bits // 32):
        return None
    return _MlxQuantisedTensor(
        words.name, "Q4_1" if bits <= 4 else "Q8_0", shape, (replace(words, format="I32"), scales, biases), bits
    )
