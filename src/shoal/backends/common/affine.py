"""Block formats as scale x code + bias in groups of 32, which is what MLX and OpenVINO multiply with."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shoal.checkpoints.blocks import FLOAT_FORMATS, Bytes, Floats, block_shape
from shoal.checkpoints.tensor import Tensor

GROUP = 32

# format: (bits, the code that stands for 0 if it is the same in every group)
_AFFINE_FORMATS = {"Q4_0": (4, 8), "Q4_1": (4, None), "Q4_K": (4, None), "Q8_0": (8, 128)}


@dataclass(frozen=True)
class Affine:
    bits: int
    zero: int | None
    codes: Bytes  # [rows, bytes], the first code in the lowest bits
    scales: Floats  # [rows, groups]
    biases: Floats


def representable(tensor: Tensor) -> Tensor:
    """The tensor as it is, if it is of floats or has an exact affine form; else as Q8_0."""
    return tensor if tensor.format in FLOAT_FORMATS or tensor.format in _AFFINE_FORMATS else tensor.quantised("Q8_0")


def held_bytes(tensor: Tensor, float_bytes: int) -> int:
    """Its size in a runtime whose floats, scales and biases have so many bytes."""
    values, format = tensor.rows * tensor.columns, representable(tensor).format
    if format in FLOAT_FORMATS:
        return values * float_bytes
    return values * _AFFINE_FORMATS[format][0] // 8 + values // GROUP * 2 * float_bytes


def stacked(tensors: Sequence[Tensor]) -> Affine:
    """One matrix with the rows of several that `representable` has left in one block format."""
    rows, columns, format = sum(tensor.rows for tensor in tensors), tensors[0].columns, tensors[0].format
    bits, zero = _AFFINE_FORMATS[format]
    scales, biases = np.empty((2, rows, columns // GROUP), np.float32)
    whole, start = Affine(bits, zero, np.empty((rows, columns * bits // 8), np.uint8), scales, biases), 0
    for tensor in tensors:
        for _, run in tensor.row_chunks():
            parts = _split(run.reshape(-1, block_shape(format)[1]), format)
            place = slice(start, start + len(run))
            whole.codes[place], scales[place], biases[place] = (np.reshape(part, (len(run), -1)) for part in parts)
            start += len(run)
    return whole


def _split(blocks: Bytes, format: str) -> tuple[Bytes, Floats, Floats]:
    """[blocks, bytes] to codes, scales and biases."""
    factors = blocks[:, : 2 if _AFFINE_FORMATS[format][1] else 4].copy().view(np.float16).astype(np.float32)
    scale = factors[:, :1]
    if format == "Q8_0":
        return blocks[:, 2:] ^ np.uint8(128), scale, -128 * scale
    if format == "Q4_K":
        scales, minimums = q4_k_scales(blocks)
        return in_order(blocks[:, 16:].reshape(-1, 32)), scale * scales, -factors[:, 1:] * minimums
    return in_order(blocks[:, -16:]), scale, -8 * scale if format == "Q4_0" else factors[:, 1:]


def q4_k_scales(blocks: Bytes) -> tuple[Bytes, Bytes]:
    """Eight scales and eight minimums of six bits. The last four of each keep their top bits in the first four's."""
    low, middle, high = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return np.hstack([low & 63, high & 15 | low >> 6 << 4]), np.hstack([middle & 63, high >> 4 | middle >> 6 << 4])


def in_order(runs: Bytes) -> Bytes:
    """GGUF has the first half of a run's codes in the low halves of its bytes."""
    even, odd = runs[:, ::2], runs[:, 1::2]
    return np.hstack([even & 15 | odd << 4, even >> 4 | odd & 240])
