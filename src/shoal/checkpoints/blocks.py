"""Block formats, named as GGUF names them, and conversions to and from float32."""

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

FLOAT_FORMATS = ("F32", "F16", "BF16")


def block_shape(format: str) -> tuple[int, int]:
    """How many values and how many bytes one block has."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def row_bytes(format: str, columns: int) -> int:
    values, size = block_shape(format)
    return columns // values * size


def dequantise(rows: Bytes, format: str) -> Floats:
    """[rows, bytes] to [rows, columns]."""
    if format == "BF16":  # the upper half of a float32; ml_dtypes would add most of a second to every start
        upper_halves: Floats = np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return upper_halves
    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[format]), np.float32)


def can_dequantise(format: str) -> bool:
    try:
        dequantise(np.zeros((1, block_shape(format)[1]), np.uint8), format)
    except NotImplementedError:
        return False
    return True


def quantise(rows: Floats, format: str) -> Bytes:
    """[rows, columns] to Q8_0 or Q4_0 blocks.

    `gguf.quantize` does the same several times more slowly, and this runs at every load of a safetensors model.
    """
    values = rows.reshape(-1, 32)
    # NumPy reduces along a long axis much faster than along 32 values.
    transposed = np.ascontiguousarray(values.T)
    high, low = transposed.max(axis=0), transposed.min(axis=0)
    peak = np.where(high >= -low, high, low)
    scale = np.abs(peak) / np.float32(127) if format == "Q8_0" else peak / np.float32(-8)
    scaled = values * np.divide(1, scale, out=np.zeros_like(scale), where=np.abs(scale) > 1e-30)[:, None]
    blocks = np.empty((len(values), block_shape(format)[1]), np.uint8)
    blocks[:, :2] = scale.astype(np.float16)[:, None].view(np.uint8)
    if format == "Q8_0":
        blocks[:, 2:] = np.rint(scaled, out=scaled).astype(np.int8).view(np.uint8)
    else:
        codes = np.minimum(scaled + np.float32(8.5), 15).astype(np.uint8).view(np.uint64)
        blocks[:, 2:] = (codes[:, :2] | codes[:, 2:] << np.uint64(4)).view(np.uint8)
    return blocks.reshape(len(rows), -1)
