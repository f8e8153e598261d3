"""Quantised safetensors, which store a weight's codes and scales apart: FP8, gpt-oss's MXFP4, and mlx-lm's formats.

Each such group of tensors is joined into one lazy tensor, in float32 or in one of GGUF's block formats.
"""

import math
import re
from dataclasses import dataclass, replace

import numpy as np

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import DerivedTensor, RowwiseTensor, Tensor, refuse_nan, selects_rows

# Scales for FP8 activations and an FP8 KV cache. Shoal uses neither, so it drops them.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale")
_MLX_STACKED_EXPERTS = re.compile(r"(?P<module>.+\.(?P<kind>mlp|block_sparse_moe))\.switch_mlp\.(?P<role>\w+)\.weight")
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def _e4m3_values() -> Floats:
    """The value of each E4M3 code: a sign, four bits of exponent and three of mantissa. E4M3 has no infinity."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    values = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    values[-1] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


_E4M3 = _e4m3_values()


@dataclass(frozen=True, eq=False)
class _Fp8Tensor(DerivedTensor):
    """Float32, from E4M3 codes and a scale for each block of a matrix."""

    block: tuple[int, int]  # rows and columns

    def read(self, start: int, stop: int) -> Bytes:
        (codes, scales), height = self.sources, self.shape[-2]
        matrix, row = np.divmod(np.arange(start, stop), height)
        scale_rows = matrix * -(-height // self.block[0]) + row // self.block[0]
        first = int(scale_rows[0])
        factors = blocks.dequantise(scales.read(first, int(scale_rows[-1]) + 1), scales.format)
        values = _E4M3.take(codes.read(start, stop))
        refuse_nan(values.view(np.uint8), "F32", self.name)
        values *= factors.repeat(self.block[1], axis=1)[scale_rows - first, : self.columns]
        return values.view(np.uint8)

    def source_rows(self, start: int, stop: int) -> list[tuple[Tensor, int, int]]:
        codes, scales = self.sources
        return [(codes, start, stop), (scales, 0, scales.rows)]


@dataclass(frozen=True, eq=False)
class _Mxfp4Tensor(RowwiseTensor):
    """MXFP4, repacked without loss as GGUF's blocks. There a byte holds codes i and i + 16, not two adjacent ones."""

    def read(self, start: int, stop: int) -> Bytes:
        pairs, exponents = (source.read(start, stop) for source in self.sources)
        low, high = np.moveaxis(pairs.reshape(-1, 2, 8), 1, 0)
        packed = np.empty((exponents.size, 17), np.uint8)
        packed[:, 0] = exponents.ravel()
        packed[:, 1::2], packed[:, 2::2] = low & 0x0F | high << 4, low >> 4 | high & 0xF0
        return packed.reshape(stop - start, -1)


def with_scales_applied(checkpoint: Checkpoint) -> Checkpoint:
    """Join each FP8 or MXFP4 weight with its scales. Any other checkpoint is returned unchanged."""
    settings = checkpoint.metadata.get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") not in ("fp8", "mxfp4"):
        return checkpoint
    tensors = {name: each for name, each in checkpoint.tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, codes in checkpoint.tensors.items():
        if codes.format == "F8_E4M3":
            scales = tensors.pop(f"{name}_scale_inv", None) or tensors.pop(f"{name}_scale", None)
            joined = scales and _fp8_tensor(codes, scales, settings.get("weight_block_size"))
        elif name.endswith("_blocks"):
            scales = tensors.pop(name.removesuffix("_blocks") + "_scales", None)
            joined = scales and _mxfp4_tensor(codes, scales)
        else:
            continue
        if not joined:
            raise CheckpointError(
                f"{checkpoint.path} has {name!r:.120} without the scales that its quantization_config describes; "
                "download the model again, or use a GGUF file of it"
            )
        tensors.pop(name, None)
        tensors[joined.name] = joined
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != "quantization_config"}
    return replace(checkpoint, metadata=metadata, tensors=tensors)


def _fp8_tensor(codes: Tensor, scales: Tensor, block: object) -> Tensor | None:
    """None if the scales don't fit the codes."""
    if len(codes.shape) < 2 or not all(codes.shape) or scales.format not in blocks.FLOAT_FORMATS:
        return None
    *stack, rows, columns = codes.shape
    if math.prod(scales.shape) == math.prod(stack):  # one scale for each matrix
        block, scales = [rows, columns], replace(scales, shape=(*stack, 1, 1))
    if not isinstance(block, list) or len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        return None
    if scales.shape != (*stack, -(-rows // block[0]), -(-columns // block[1])):
        return None
    sources = replace(codes, format="I8"), scales
    return _Fp8Tensor(codes.name, "F32", codes.shape, sources, (min(block[0], rows), min(block[1], columns)))


def _mxfp4_tensor(codes: Tensor, exponents: Tensor) -> Tensor | None:
    """None if the exponents don't fit the codes.

    The result's name ends in ".weight", which tells it from unquantised experts: those are stored transposed.
    """
    if {codes.format, exponents.format} != {"U8"} or not exponents.shape or codes.shape != (*exponents.shape, 16):
        return None
    *rows, count = exponents.shape
    sources = replace(codes, format="I8", shape=(*rows, 16 * count)), replace(exponents, format="I8")
    return _Mxfp4Tensor(codes.name.removesuffix("_blocks") + ".weight", "MXFP4", (*rows, 32 * count), sources)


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
            own = settings | settings[module] if isinstance(settings.get(module), dict) else settings
            if (mode := own.get("mode", "affine")) != "affine":
                raise CheckpointError(f"{checkpoint.path} is quantised as {mode!r:.40}; Shoal reads MLX's affine mode")
            parts = [tensors.pop(f"{module}.{part}", None) for part in ("weight", "scales", "biases")]
            if not (joined := _mlx_tensor(own.get("bits"), own.get("group_size"), *parts)):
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
