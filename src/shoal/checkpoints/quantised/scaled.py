"""Small floats with scales: FP8, MXFP4 and NVFP4, in safetensors and in GGUF."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shoal._errors import CheckpointError
from shoal.checkpoints import blocks
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.checkpoints.checkpoint import Checkpoint
from shoal.checkpoints.tensor import DerivedTensor, RowwiseTensor, Tensor, constant, refuse_nan

# Scales for FP8 activations and an FP8 KV cache. Shoal uses neither, so it drops them.
_ACTIVATION_SCALES = ("activation_scale", ".input_scale", ".k_scale", ".v_scale", ".kv_scale", ".input_global_scale")


_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt")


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
        return self._scaled(self.sources[0].read(start, stop), np.arange(start, stop, dtype=np.int32))

    def gather(self, indices: NDArray[np.int32]) -> Bytes:
        return self._scaled(self.sources[0].gather(indices), indices)

    def _scaled(self, codes: Bytes, indices: NDArray[np.int32]) -> Bytes:
        scales, height = self.sources[1], self.shape[-2]
        matrix, row = np.divmod(indices, height)
        scale_rows = matrix * -(-height // self.block[0]) + row // self.block[0]
        first = int(scale_rows[0])
        factors = blocks.dequantise(scales.read(first, int(scale_rows[-1]) + 1), scales.format)
        values = _E4M3.take(codes)
        refuse_nan(values.view(np.uint8), "F32", self.name)
        values *= factors.repeat(self.block[1], axis=1)[scale_rows - first, : self.columns]
        return values.view(np.uint8)

    def source_rows(self, start: int, stop: int) -> list[tuple[Tensor, int, int]]:
        codes, scales = self.sources
        return [(codes, start, stop), (scales, 0, scales.rows)]


@dataclass(frozen=True, eq=False)
class _Mxfp4Tensor(RowwiseTensor):
    """MXFP4, repacked without loss as GGUF's blocks."""

    def read(self, start: int, stop: int) -> Bytes:
        pairs, exponents = (source.read(start, stop) for source in self.sources)
        return np.hstack([exponents.reshape(-1, 1), in_gguf_order(pairs)]).reshape(stop - start, -1)


@dataclass(frozen=True, eq=False)
class _Nvfp4Tensor(DerivedTensor):
    """NVFP4 as `blocks.FP4`. The sources are each matrix's scale, and then GGUF's blocks or codes and scales."""

    def read(self, start: int, stop: int) -> Bytes:
        whole, *parts = (source.read(first, last) for source, first, last in self.source_rows(start, stop))
        if len(parts) == 2:
            codes, scales = in_gguf_order(parts[0]), parts[1]
        else:  # each 8 bytes have 16 columns, the first 8 in their low nibbles
            stored = parts[0].reshape(-1, 36)
            scales, (first, second) = (
                stored[:, :4],
                np.moveaxis(stored[:, 4:].copy().view(np.uint64).reshape(-1, 2), 1, 0),
            )
            low = np.uint64(0x0F0F0F0F0F0F0F0F)
            codes = np.stack([first & low | (second & low) << 4, first >> 4 & low | second & ~low], 1).view(np.uint8)
        factors = blocks.dequantise(whole, self.sources[0].format).ravel()
        own = factors[np.arange(start, stop) // self.shape[-2] % len(factors), None]
        halves = (_E4M3.take(scales).reshape(stop - start, -1) * (own / 2)).astype(np.float16).view(np.uint8)
        refuse_nan(halves, "F16", self.name)
        return np.hstack([halves.reshape(-1, 4), codes]).reshape(stop - start, -1)

    def source_rows(self, start: int, stop: int) -> list[tuple[Tensor, int, int]]:
        whole, *parts = self.sources
        return [(whole, 0, whole.rows), *((part, start, stop) for part in parts)]


def in_gguf_order(pairs: Bytes) -> Bytes:
    """Blocks of 32 4-bit codes, as [blocks, 16]. In GGUF a byte holds codes i and i + 16, not two adjacent ones."""
    low, high = np.moveaxis(pairs.reshape(-1, 2, 8), 1, 0)
    packed = np.empty((len(low), 16), np.uint8)
    packed[:, ::2], packed[:, 1::2] = low & 0x0F | high << 4, low >> 4 | high & 0xF0
    return packed


def with_scales_applied(checkpoint: Checkpoint) -> Checkpoint:
    """Join each FP8, MXFP4 or NVFP4 weight of safetensors with its scales. Any other checkpoint is unchanged."""
    settings = checkpoint.metadata.get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") not in _METHODS:
        return checkpoint
    tensors = {name: each for name, each in checkpoint.tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    groups = [each.get("weights") or {} for each in config_groups(settings)]
    block = settings.get("weight_block_size") or next(
        filter(None, (each.get("block_structure") for each in groups)), None
    )
    for name, codes in checkpoint.tensors.items():
        if name.endswith(("_scale", "_scales")):
            continue
        if codes.format == "F8_E4M3":
            scales = tensors.pop(f"{name}_scale_inv", None) or tensors.pop(f"{name}_scale", None)
            if not scales and (table := re.fullmatch(r"(.*)\.shard_\d+\.weight", name)):  # whose shards share a scale
                tensors.pop(f"{table[1]}.weight_scale", None)
                scales = checkpoint.tensors.get(f"{table[1]}.weight_scale")
            joined = scales and _fp8_tensor(codes, scales, block)
        elif name.endswith("_blocks") and len(codes.shape) > 2:
            # The name's ending tells it from unquantised experts, which are stored transposed.
            stem, pairs = name.removesuffix("_blocks"), replace(codes, shape=(*codes.shape[:-2], 16 * codes.shape[-2]))
            scales = tensors.pop(f"{stem}_scales", None) if codes.columns == 16 else None
            joined = scales and mxfp4_tensor(f"{stem}.weight", pairs, scales)
        elif codes.format == "U8" and (stem := name.removesuffix("_packed")).endswith(".weight"):
            # ModelOpt multiplies by a matrix's scale, and compressed-tensors divides.
            scales, divisor = tensors.pop(f"{stem}_scale", None), tensors.pop(f"{stem}_global_scale", None)
            whole = _vector(divisor).computed(np.reciprocal) if divisor else tensors.pop(f"{stem}_scale_2", None)
            joined = scales and (
                nvfp4_tensor(stem, codes, scales, whole) if whole else mxfp4_tensor(stem, codes, scales)
            )
        else:
            continue
        if not joined:
            raise scales_error(checkpoint, name)
        tensors.pop(name, None)
        tensors[joined.name] = joined
    metadata = {key: value for key, value in checkpoint.metadata.items() if key != "quantization_config"}
    return replace(checkpoint, metadata=metadata, tensors=tensors)


def with_gguf_scales_applied(checkpoint: Checkpoint) -> Checkpoint:
    """Join each FP8 or NVFP4 weight of a GGUF file with any scale for its matrices. FP8 becomes Q8_0."""
    tensors = dict(checkpoint.tensors)
    for name, codes in checkpoint.tensors.items():
        if codes.format not in ("F8_E4M3", "NVFP4"):
            continue
        stem, stack = name.removesuffix(".weight"), codes.shape[:-2]
        tensors.pop(f"{stem}.input_scale", None)
        whole = tensors.pop(f"{stem}.scale", None) or constant(1, math.prod(stack))
        if len(codes.shape) < 2 or whole.format != "F32" or whole.shape != (math.prod(stack),):
            raise scales_error(checkpoint, name)
        if codes.format == "NVFP4":
            tensors[name] = _Nvfp4Tensor(name, blocks.FP4, codes.shape, (whole, codes))
        else:
            scales = whole.computed(np.ravel, shape=(*stack, 1, 1))
            floats = _Fp8Tensor(name, "F32", codes.shape, (codes, scales), (codes.shape[-2], codes.columns))
            tensors[name] = floats if codes.columns % 32 else floats.quantised("Q8_0")
    return replace(checkpoint, tensors=tensors)


def config_groups(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The schemes of compressed-tensors or ModelOpt, each for some of the modules."""
    groups = settings.get("config_groups")
    return [each for each in groups.values() if isinstance(each, dict)] if isinstance(groups, dict) else []


def scales_error(checkpoint: Checkpoint, name: str) -> CheckpointError:
    return CheckpointError(
        f"{checkpoint.path} has {name!r:.120} without the scales that its quantization_config describes; "
        "download the model again, or use a GGUF file of it"
    )


def _vector(tensor: Tensor) -> Tensor:
    return replace(tensor, shape=(math.prod(tensor.shape),))


def _fp8_tensor(codes: Tensor, scales: Tensor, block: object) -> Tensor | None:
    """None if the scales don't fit the codes."""
    if len(codes.shape) < 2 or not all(codes.shape) or scales.format not in blocks.FLOAT_FORMATS:
        return None
    *stack, rows, columns = codes.shape
    if math.prod(scales.shape) == math.prod(stack):  # one scale for each matrix
        block, scales = [rows, columns], replace(scales, shape=(*stack, 1, 1))
    elif scales.shape in ((*stack, rows, 1), (*stack, rows)):  # one for each row
        block, scales = [1, columns], replace(scales, shape=(*stack, rows, 1))
    if not isinstance(block, list) or len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
        return None
    if scales.shape != (*stack, -(-rows // block[0]), -(-columns // block[1])):
        return None
    sources = replace(codes, format="I8"), scales
    return _Fp8Tensor(codes.name, "F32", codes.shape, sources, (min(block[0], rows), min(block[1], columns)))


def mxfp4_tensor(name: str, pairs: Tensor, exponents: Tensor) -> Tensor | None:
    """From bytes with two adjacent codes, and an exponent for each 32 codes. None if those don't fit each other."""
    if exponents.format != "U8" or not _fits(pairs, exponents, 32):
        return None
    sources = replace(pairs, format="I8"), replace(exponents, format="I8")
    return _Mxfp4Tensor(name, "MXFP4", (*pairs.shape[:-1], 2 * pairs.columns), sources)


def nvfp4_tensor(name: str, pairs: Tensor, scales: Tensor, whole: Tensor | None) -> Tensor | None:
    """As `mxfp4_tensor`, with an E4M3 scale for each 16 codes, and perhaps a float for the whole matrix."""
    whole = _vector(whole) if whole else constant(1, 1)
    if scales.format not in ("U8", "F8_E4M3") or not _fits(pairs, scales, 16) or scales.columns % 2:
        return None
    if whole.format not in blocks.FLOAT_FORMATS or whole.columns not in (1, math.prod(pairs.shape[:-2])):
        return None
    sources = whole, replace(pairs, format="I8"), replace(scales, format="I8")
    return _Nvfp4Tensor(name, blocks.FP4, (*pairs.shape[:-1], 2 * pairs.columns), sources)


def _fits(pairs: Tensor, scales: Tensor, group: int) -> bool:
    is_matrix = len(scales.shape) > 1 and all(scales.shape)
    return is_matrix and pairs.format == "U8" and pairs.shape == (*scales.shape[:-1], scales.columns * group // 2)
