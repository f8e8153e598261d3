"""Block formats, named as GGUF names them, and conversions to and from float32."""

import gguf
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

FLOAT_FORMATS = ("F32", "F16", "BF16")

_INFINITY_BITS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}
# The bytes of a block that hold its float16 scale, and any minimum.
_SCALE_BYTES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ1_S"), slice(0, 2)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}


def block_shape(format: str) -> tuple[int, int]:
    """The number of values and the number of bytes in one block."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def row_bytes(format: str, columns: int) -> int:
    values, size = block_shape(format)
    return columns // values * size


def dequantise(rows: Bytes, format: str) -> Floats:
    """Convert blocks of [rows, bytes] to float32 of [rows, columns]."""
    if format == "BF16":  # the upper half of a float32; ml_dtypes would add most of a second to every start
        upper_halves: Floats = np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return upper_halves
    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[format]), np.float32)


def holds_nan(rows: Bytes, format: str) -> bool:
    """Whether any value or block scale is NaN. Comparing floats as integers is several times faster than converting."""
    if format in _INFINITY_BITS:
        size, infinity = block_shape(format)[1], _INFINITY_BITS[format]
        positive, negative = (int(rows.view(f"{kind}{size}").max(initial=0)) for kind in "iu")
        return positive > infinity or negative > infinity + (1 << 8 * size - 1)
    if format == "IQ1_M":  # its scale is the top four bits of each of its last four uint16
        parts = rows.view(np.uint16).reshape(-1, 28)[:, -4:] >> 12 << np.arange(0, 16, 4, dtype=np.uint16)
        return holds_nan(np.bitwise_or.reduce(parts, axis=1).view(np.uint8), "F16")
    if format in _SCALE_BYTES:
        return holds_nan(rows.reshape(-1, block_shape(format)[1])[:, _SCALE_BYTES[format]], "F16")
    return False


def can_dequantise(format: str) -> bool:
    try:
        dequantise(np.zeros((1, block_shape(format)[1]), np.uint8), format)
    except NotImplementedError:
        return False
    return True


def quantise(rows: Floats, format: str) -> Bytes:
    """Convert float32 of [rows, columns] to Q8_0 or Q4_0 blocks.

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
