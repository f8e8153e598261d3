"""Block formats, named as GGUF names them, and conversions to and from float32."""

from functools import cache

import gguf
import numpy as np
from numpy.typing import NDArray

from shoal.jit.code import F32, I8, I16, I32, Value
from shoal.jit.compiler import host_function
from shoal.jit.simd import Simd

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

FLOAT_FORMATS = ("F32", "F16", "BF16")

# Shoal's own format, which no file has. A block is a float32 scale and 32 int16 of at most this size, so that the dot
# product of two blocks fits in an int32.
Q14, Q14_LARGEST = "Q14", 8191

# Shoal's own form of NVFP4. A block is a float16 scale for each 16 columns, and 32 of MXFP4's codes.
FP4 = "FP4"
JOINED_FORMATS = ("Q4_0", "Q4_1", "Q8_0", FP4)  # what the codes and scales of quantised safetensors become

# The `gguf` package lacks the last two types, and can't convert Q1_0.
GGUF_TYPES = {kind.value: kind.name for kind in gguf.GGML_QUANT_SIZES} | {42: "Q2_0", 43: "F8_E4M3"}
_OTHER_SHAPES = {Q14: (32, 68), FP4: (32, 20), "Q2_0": (64, 18), "F8_E4M3": (1, 1)}

_INFINITY_BITS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}
# The bytes of a block that hold its float16 scale, and any minimum.
_SCALE_BYTES = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS", "IQ1_S", "Q1_0", "Q2_0"), slice(0, 2)),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K", FP4), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}


@cache
def block_shape(format: str) -> tuple[int, int]:
    """The number of values and the number of bytes in one block."""
    return _OTHER_SHAPES.get(format) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def row_bytes(format: str, columns: int) -> int:
    values, size = block_shape(format)
    return columns // values * size


def dequantise(rows: Bytes, format: str) -> Floats:
    """Convert blocks of [rows, bytes] to float32 of [rows, columns]."""
    if format == "BF16":  # the upper half of a float32; ml_dtypes would add most of a second to every start
        upper_halves: Floats = np.left_shift(rows.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
        return upper_halves
    if format == Q14:
        both = np.ascontiguousarray(rows).view([("scale", np.float32, 1), ("codes", np.int16, 32)])
        return np.asarray(both["scale"] * both["codes"], np.float32).reshape(len(rows), -1)
    if format in ("Q1_0", "Q2_0", FP4):
        return _small_codes(np.ascontiguousarray(rows).reshape(-1, block_shape(format)[1]), format).reshape(
            len(rows), -1
        )
    return np.asarray(gguf.dequantize(rows, gguf.GGMLQuantizationType[format]), np.float32)


def _small_codes(blocks: Bytes, format: str) -> Floats:
    scales = blocks[:, :-16].copy().view(np.float16).astype(np.float32)
    if format == FP4:
        codes = np.stack([blocks[:, -16:] & 15, blocks[:, -16:] >> 4], axis=1)
        return np.array(gguf.quants.MXFP4.kvalues, np.float32)[codes] * scales[..., None]
    bits = np.unpackbits(blocks[:, -16:], axis=1, bitorder="little")
    values: Floats = ((2 * bits if format == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2]) - np.float32(1)) * scales
    return values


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
        scales = rows.reshape(-1, block_shape(format)[1])[:, _SCALE_BYTES[format]].view(np.uint16)
        return any((column & 0x7FFF).max(initial=0) > _INFINITY_BITS["F16"] for column in scales.T)
    return False


@cache
def can_dequantise(format: str) -> bool:
    try:
        dequantise(np.zeros((1, block_shape(format)[1]), np.uint8), format)
    except (NotImplementedError, KeyError):
        return False
    return True


def quantise(rows: Bytes, source: str, format: str) -> Bytes:
    """Convert [rows, bytes] in the format `source` to Q14, Q8_0 or Q4_0 blocks."""
    if source not in FLOAT_FORMATS:
        rows, source = dequantise(rows, source).view(np.uint8), "F32"
    rows = np.ascontiguousarray(rows)
    blocks = np.empty((rows.size // row_bytes(source, 32), block_shape(format)[1]), np.uint8)
    host_function(quantise_blocks, source=source, format=format)(rows.ctypes.data, blocks.ctypes.data, len(blocks))
    return blocks.reshape(len(rows), -1)


def quantise_blocks(v: Simd, values: Value, out: Value, count: Value, *, source: str, format: str) -> None:
    for block in v.range(0, count):
        x = _load_floats(v, values + block * row_bytes(source, 32), source)
        # The sign moves to the lowest bit, so that the largest magnitude is found with it, and + wins a tie.
        keys = (x.bitcast(I32) << 1 | x.bitcast(I32) >> 31) ^ (1 - 2**31)
        key = v.reduce(keys, Value.at_least) ^ (1 - 2**31)
        if format == "Q4_0":
            scale = (key >> 1 | key << 31).bitcast(F32) / -8.0
        else:
            scale = (key >> 1).bitcast(F32) / float(Q14_LARGEST if format == Q14 else 127)
        scaled = x * (1.0 / scale).where((scale.bitcast(I32) & 0x7FFFFFFF).bitcast(F32) > 1e-30, 0.0)
        address = out + block * block_shape(format)[1]
        v.store(address, scale if format == Q14 else v.to_half(scale))
        if format == Q14:
            v.store(address + 4, v.round_to_int(scaled).to(I16))
        elif format == "Q8_0":
            v.store(address + 2, v.round_to_int(scaled).to(I8))
        else:
            shifted = (scaled + 8.5).at_most(15.0)
            nearest = v.round_to_int(shifted)
            codes = nearest.where(nearest.to(F32) <= shifted, nearest - 1)
            v.store(address + 2, (codes.shuffle(range(16)) | codes.shuffle(range(16, 32)) << 4).to(I8))


def _load_floats(v: Simd, address: Value, format: str) -> Value:
    """32 values, as float32."""
    if format == "BF16":
        return (v.load(address, I16, 32).to(I32, signed=False) << 16).bitcast(F32)
    return v.load_f16(address, 32) if format == "F16" else v.load_f32(address, 32)
