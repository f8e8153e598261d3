"""Packs a matrix as AutoAWQ, GPTQModel, compressed-tensors and ModelOpt do.

Each function returns a module's tensors by the ends of their names, the values that those stand for, and the
quantization_config.
"""

from functools import partial

import ml_dtypes
import numpy as np

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def words(codes, bits=4, order=None):
    """Along the last axis."""
    codes = codes.astype(np.uint32).reshape(len(codes), -1, 32 // bits)[..., order or slice(None)]
    return np.bitwise_or.reduce(codes << np.arange(0, 32, bits, dtype=np.uint32), axis=2).view(np.int32)


def _rounded(matrix, bits, size, symmetric, order=slice(None)):
    groups, top = matrix[:, order].reshape(len(matrix), -1, size), (1 << bits) - 1
    high, low = groups.max(2).clip(min=1e-4), groups.min(2).clip(max=-1e-4)
    scales = ((2 * np.maximum(high, -low) if symmetric else high - low) / top).astype(np.float16)
    zeros = np.full(scales.shape, 1 << bits - 1) if symmetric else np.round(-low / scales).clip(0, top).astype(int)
    codes, values = np.empty((2, *matrix.shape), np.float32)
    own = (np.round(groups / scales[..., None]) + zeros[..., None]).clip(0, top)
    codes[:, order] = own.reshape(matrix.shape)
    values[:, order] = ((own - zeros[..., None]) * scales[..., None]).reshape(matrix.shape)
    return codes, scales, zeros, values


def awq(matrix, size=64):
    (codes, scales, zeros, values), order = _rounded(matrix, 4, size, False), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}
    return tensors, values, {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}


def gptq(matrix, size=64, *, bits=4, sym=True, desc_act=False, checkpoint_format="gptq"):
    order = np.random.default_rng(0).permutation(matrix.shape[1]) if desc_act else np.arange(matrix.shape[1])
    codes, scales, zeros, values = _rounded(matrix, bits, size, sym, order)
    stored = zeros.T - (checkpoint_format == "gptq") & (1 << bits) - 1
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(stored, bits), "scales": scales.T}
    tensors["g_idx"] = (np.argsort(order) // size).astype(np.int32)
    settings = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    return tensors, values, settings | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}


def _compressed(format, **weights):
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": {"weights": weights}}}


def compressed(matrix, size=64, *, bits=4, symmetric=True):
    codes, scales, zeros, values = _rounded(matrix, bits, size, symmetric)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": np.array(matrix.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    return tensors, values, _compressed("pack-quantized", num_bits=bits, group_size=size, type="int")


def fp8_by_row(matrix):
    scales = np.abs(matrix).max(1, keepdims=True) / 448
    codes = (matrix / scales).astype(E4M3)
    return {"weight": codes, "weight_scale": scales}, codes * scales, _compressed("float-quantized", num_bits=8)


def nvfp4(matrix, *, is_modelopt=True):
    groups, whole = matrix.reshape(len(matrix), -1, 16), np.abs(matrix).max() / np.float32(448 * 6)
    scales = (np.abs(groups).max(2) / 6 / whole).clip(2**-9, 448).astype(E4M3)
    steps = scales.astype(np.float32)[..., None] * whole
    codes = (groups / steps).clip(-6, 6).astype(E2M1)
    pairs = words(codes.view(np.uint8).reshape(matrix.shape)).view(np.uint8)
    values = (codes.astype(np.float32) * steps).reshape(matrix.shape)
    if is_modelopt:
        return (
            {"weight": pairs, "weight_scale": scales, "weight_scale_2": np.array(whole)},
            values,
            {"quant_method": "modelopt"},
        )
    tensors = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": np.array([1 / whole])}
    return tensors, values, _compressed("nvfp4-pack-quantized", num_bits=4, group_size=16, type="float")


# With the format that each becomes.
PACKINGS = {
    "awq": (awq, "Q4_1"),
    "gptq": (gptq, "Q4_0"),
    "gptq with zero points": (partial(gptq, sym=False), "Q4_1"),
    "gptq_v2": (partial(gptq, sym=False, checkpoint_format="gptq_v2"), "Q4_1"),
    "gptq in activation order": (partial(gptq, desc_act=True), "Q8_0"),
    "gptq of 8 bits": (partial(gptq, bits=8), "Q8_0"),
    "compressed": (compressed, "Q4_0"),
    "compressed with zero points": (partial(compressed, symmetric=False), "Q4_1"),
    "compressed of 8 bits": (partial(compressed, bits=8), "Q8_0"),
    "fp8 by row": (fp8_by_row, "F32"),
    "modelopt's nvfp4": (nvfp4, "FP4"),
    "compressed nvfp4": (partial(nvfp4, is_modelopt=False), "FP4"),
}


def packed_model(tensors, pack):
    """The tensors with each of the layers' projections packed, the floats that they stand for, and the settings."""
    packed, floats = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, floats[name], settings = pack(packed.pop(name).astype(np.float32))
        packed |= {name.removesuffix("weight") + end: np.asarray(each, order="C") for end, each in parts.items()}
    return packed, floats, settings
