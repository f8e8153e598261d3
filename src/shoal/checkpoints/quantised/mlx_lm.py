"""The checkpoints that mlx-lm writes: affine codes, MXFP4 or NVFP4, and stacked experts."""

import re
from dataclasses import dataclass, replace

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.quantised.scaled import mxfp4_tensor, nvfp4_tensor
from shoal.checkpoints.tensor import DerivedTensor, RowwiseTensor, Tensor, selects_rows

_MLX_STACKED_EXPERTS = re.compile(r"(?P<module>.+\.(?P<kind>mlp|block_sparse_moe))\.switch_mlp\.(?P<role>\w+)\.weight")
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True, eq=False)
class _MlxQuantisedTensor(RowwiseTensor):
    """MLX's affine quantisation. Codes of up to four bits are repacked as Q4_1. Wider ones are requantised to Q8_0."""

    bits: int  # in each code; `sources` are the packed codes, the scales and the biases

    def read(self, start: int, stop: int) -> Bytes:
        rows, (words, *factors) = stop - start, self.sources
        scales, biases = (blocks.dequantise(each.read(start, stop), each.format) for each in factors)
        # Eight codes fill `bits` bytes, the first in the lowest bits.
        octets = np.pad(words.read(start, stop).reshape(-1, self.bits), [(0, 0), (0, 8 - self.bits)]).view("<u8")
        codes = (octets >> np.arange(8, dtype=np.uint64) * self.bits).astype(np.uint8) & (1 << self.bits) - 1
        if self.format == "Q8_0":
            values = codes.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
            return blocks.quantise(values.reshape(rows, -1).view(np.uint8), "F32", "Q8_0")
        pairs = np.stack([scales, biases], axis=2).repeat(self.columns // 32 // scales.shape[1], axis=1)
        codes = codes.reshape(rows, -1, 32)
        nibbles = codes[..., :16] | codes[..., 16:] << 4
        return np.dstack([pairs.astype(np.float16).view(np.uint8), nibbles]).reshape(rows, -1)


def mlx_parts(tensor: Tensor) -> tuple[Tensor, ...] | None:
    """The packed codes, the scales and the biases of a tensor, if mlx-lm has quantised its rows."""
    if isinstance(tensor, _MlxQuantisedTensor):
        return tensor.sources
    if not (isinstance(tensor, DerivedTensor) and selects_rows(tensor)):
        return None
    sources = [parts for source in tensor.sources if (parts := mlx_parts(source))]
    if len(sources) < len(tensor.sources) or len({tuple((x.format, x.columns) for x in each) for each in sources}) > 1:
        return None
    return tuple(
        replace(tensor, format=parts[0].format, shape=(tensor.rows, parts[0].columns), sources=parts)
        for parts in zip(*sources, strict=True)
    )


def from_mlx_layout(checkpoint: Checkpoint) -> Checkpoint:
    """Join each of mlx-lm's matrices with its scales and biases, and unstack its experts. Others are unchanged."""
    settings, tensors, metadata = checkpoint.metadata.get("quantization"), dict(checkpoint.tensors), checkpoint.metadata
    if isinstance(settings, dict):
        metadata = {key: value for key, value in metadata.items() if key not in ("quantization", "quantization_config")}
        for module in [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]:
            # A module's own settings have their own default mode.
            own = (
                settings | {"mode": "affine"} | settings[module] if isinstance(settings.get(module), dict) else settings
            )
            if (mode := own.get("mode", "affine")) not in ("affine", "mxfp4", "nvfp4"):
                raise CheckpointError(
                    f"{checkpoint.path} is quantised as {mode!r:.40}; use affine, mxfp4 or nvfp4 weights"
                )
            parts = [tensors.pop(f"{module}.{part}", None) for part in ("weight", "scales", "biases")]
            joined = (
                _mlx_tensor(own.get("bits"), own.get("group_size"), *parts) if mode == "affine" else _fp4(mode, *parts)
            )
            if not joined:
                raise CheckpointError(
                    f"{checkpoint.path} has {module!r:.120} in a form that its quantization settings don't describe; "
                    "download or convert the model again"
                )
            tensors[joined.name] = joined
    for name, stack in list(tensors.items()):
        if (match := _MLX_STACKED_EXPERTS.fullmatch(name)) and len(stack.shape) == 3 and all(stack.shape):
            role = match["role"] if match["kind"] == "mlp" else _MIXTRAL_NAMES.get(match["role"])
            del tensors[name]
            tensors |= {f"{match['module']}.experts.{n}.{role}.weight": each for n, each in enumerate(stack.unstack())}
    return replace(checkpoint, metadata=metadata, tensors=tensors)


def _mlx_tensor(bits: object, group: object, *parts: Tensor | None) -> Tensor | None:
    """From the packed codes, the scales and the biases. None if one is missing or they don't fit the settings."""
    words, scales, biases = parts
    if not (words and scales and biases and type(bits) is int and type(group) is int):
        return None
    if bits not in (2, 3, 4, 5, 6, 8) or group not in (32, 64, 128) or len(scales.shape) < 2 or words.format != "U32":
        return None
    shape = (*scales.shape[:-1], scales.columns * group)
    is_float = scales.format in blocks.FLOAT_FORMATS and biases.format in blocks.FLOAT_FORMATS
    if not is_float or biases.shape != scales.shape or words.shape != (*shape[:-1], shape[-1] * bits // 32):
        return None
    sources = replace(words, format="I32"), scales, biases
    return _MlxQuantisedTensor(words.name, "Q4_1" if bits <= 4 else "Q8_0", shape, sources, bits)


def _fp4(mode: str, *parts: Tensor | None) -> Tensor | None:
    words, scales, biases = parts
    if not (words and scales) or biases or words.format != "U32" or not words.shape:
        return None
    pairs = replace(words, format="U8", shape=(*words.shape[:-1], 4 * words.columns))
    return mxfp4_tensor(words.name, pairs, scales) if mode == "mxfp4" else nvfp4_tensor(words.name, pairs, scales, None)
