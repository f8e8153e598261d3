"""Converts stored weights to the forms that back ends multiply with.

MLX and OpenVINO take quantised weights in *affine* form: scale x code + bias, in groups of 32 columns.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from shoal.checkpoints.blocks import FLOAT_FORMATS, Bytes, Floats, block_shape
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import LatentAttention
from shoal.models.spec import Model

GROUP = 32

# The formats with an exact affine form: their bits, and the code that stands for 0 if it is the same in every group.
_AFFINE_FORMATS = {"Q4_0": (4, 8), "Q4_1": (4, None), "Q4_K": (4, None), "Q8_0": (8, 128)}


def representable(tensor: Tensor, formats: Container[str]) -> Tensor:
    """The tensor itself if it holds floats or has one of a back end's `formats`, and otherwise the tensor as Q8_0."""
    return tensor if tensor.format in FLOAT_FORMATS or tensor.format in formats else tensor.quantised("Q8_0")


def float_bytes(device: str) -> int:
    """The size of a framework's floats, which have 32 bits on a CPU and 16 on any other device."""
    return 4 if device.lower() == "cpu" else 2


def per_head_matrices(model: Model) -> set[Tensor]:
    """The matrices of `Ops.head_linear`, which MLX and PyTorch always hold as floats."""
    latent = [layer.mixer for layer in model.layers if isinstance(layer.mixer, LatentAttention)]
    return {tensor for mixer in latent for tensor in (mixer.key_up, mixer.value_up)}


@dataclass(frozen=True)
class Affine:
    bits: int
    zero: int | None
    codes: Bytes  # [rows, bytes], the first code in the lowest bits
    scales: Floats  # [rows, groups]
    biases: Floats


def affine_bytes(tensor: Tensor, device: str) -> int:
    """A tensor's size on a device, in affine form unless it holds floats."""
    values, format = tensor.rows * tensor.columns, representable(tensor, _AFFINE_FORMATS).format
    if format in FLOAT_FORMATS:
        return values * float_bytes(device)
    return values * _AFFINE_FORMATS[format][0] // 8 + values // GROUP * 2 * float_bytes(device)


def stack_affine(tensors: Sequence[Tensor]) -> Affine:
    """One affine matrix with the rows of several that have the same quantised format."""
    tensors = [representable(tensor, _AFFINE_FORMATS) for tensor in tensors]
    rows, columns, format = sum(tensor.rows for tensor in tensors), tensors[0].columns, tensors[0].format
    bits, zero = _AFFINE_FORMATS[format]
    scales, biases = np.empty((2, rows, columns // GROUP), np.float32)
    whole, start = Affine(bits, zero, np.empty((rows, columns * bits // 8), np.uint8), scales, biases), 0
    for tensor in tensors:
        for _, run in tensor.row_chunks():
            parts = _split_blocks(run.reshape(-1, block_shape(format)[1]), format)
            place = slice(start, start + len(run))
            whole.codes[place], scales[place], biases[place] = (np.reshape(part, (len(run), -1)) for part in parts)
            start += len(run)
    return whole


def _split_blocks(blocks: Bytes, format: str) -> tuple[Bytes, Floats, Floats]:
    """Split GGUF blocks, given as [blocks, bytes], into codes, scales and biases."""
    factors = blocks[:, : 2 if _AFFINE_FORMATS[format][1] else 4].copy().view(np.float16).astype(np.float32)
    scale = factors[:, :1]
    if format == "Q8_0":
        return blocks[:, 2:] ^ np.uint8(128), scale, -128 * scale
    if format == "Q4_K":
        scales, minimums = q4_k_scales(blocks)
        return nibbles_in_order(blocks[:, 16:].reshape(-1, 32)), scale * scales, -factors[:, 1:] * minimums
    return nibbles_in_order(blocks[:, -16:]), scale, -8 * scale if format == "Q4_0" else factors[:, 1:]


def q4_k_scales(blocks: Bytes) -> tuple[Bytes, Bytes]:
    """Each Q4_K block's eight 6-bit scales and minimums. The last four have their top bits with the first four."""
    low, middle, high = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return np.hstack([low & 63, high & 15 | low >> 6 << 4]), np.hstack([middle & 63, high >> 4 | middle >> 6 << 4])


def nibbles_in_order(runs: Bytes) -> Bytes:
    """Put 4-bit codes in column order. GGUF has a run's first half in the low nibbles, and its second in the high."""
    even, odd = runs[:, ::2], runs[:, 1::2]
    return np.hstack([even & 15 | odd << 4, even >> 4 | odd & 240])
