"""Converts stored weights to the forms that back ends multiply with.

MLX and OpenVINO take quantised weights in *affine* form: scale x code + bias, in groups of columns. OpenVINO has codes
of 4 and 8 bits, and MLX has `any_bits`.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.checkpoints.blocks import FLOAT_FORMATS, Bytes, Floats, block_shape, dequantise
from shoal.checkpoints.quantised.mlx_lm import mlx_parts
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import LatentAttention
from shoal.models.spec import Model

GROUP = 32


class AffineKind(NamedTuple):
    bits: int
    zero: int | None = None  # the code that stands for 0, if it is the same in every group
    group: int = GROUP
    is_mlx_own: bool = False


# The formats with an exact affine form. Q2_K, Q3_K and Q6_K have a scale for every 16 columns, which MLX can't take.
_AFFINE_FORMATS = {"Q4_0": AffineKind(4, 8), "Q4_1": AffineKind(4), "Q4_K": AffineKind(4), "Q8_0": AffineKind(8, 128)}
_ANY_BITS_FORMATS = _AFFINE_FORMATS | {"Q5_0": AffineKind(5, 16), "Q5_1": AffineKind(5), "Q5_K": AffineKind(5)}


def representable(tensor: Tensor, formats: Container[str]) -> Tensor:
    """The tensor itself if it holds floats or has one of a back end's `formats`, and otherwise the tensor as Q8_0."""
    return tensor if tensor.format in FLOAT_FORMATS or tensor.format in formats else tensor.quantised("Q8_0")


def float_bytes(device: str) -> int:
    """The size of a framework's floats, which have 32 bits on a CPU and 16 on any other device."""
    return 4 if device.lower() == "cpu" else 2


def per_head_matrices(model: Model) -> set[Tensor]:
    """The matrices of `Ops.head_linear`, which are held as floats except by the CPU's and Triton's kernels."""
    latent = [layer.mixer for layer in model.layers if isinstance(layer.mixer, LatentAttention)]
    return {tensor for mixer in latent for tensor in (mixer.key_up, mixer.value_up)}


@dataclass(frozen=True)
class Affine:
    kind: AffineKind
    codes: Bytes  # [rows, bytes], the first code in the lowest bits
    scales: Floats  # [rows, groups]
    biases: Floats


def affine_kind(tensor: Tensor, *, any_bits: bool = False) -> AffineKind:
    """The form that a quantised tensor takes. It becomes Q8_0 if it has no exact one."""
    if any_bits and (parts := mlx_parts(tensor)):
        return AffineKind(32 * parts[0].columns // tensor.columns, None, tensor.columns // parts[1].columns, True)
    return (_ANY_BITS_FORMATS if any_bits else _AFFINE_FORMATS).get(tensor.format, _AFFINE_FORMATS["Q8_0"])


def affine_bytes(tensor: Tensor, device: str, *, any_bits: bool = False) -> int:
    """A tensor's size on a device, in affine form unless it holds floats."""
    values = tensor.rows * tensor.columns
    if tensor.format in FLOAT_FORMATS:
        return values * float_bytes(device)
    kind = affine_kind(tensor, any_bits=any_bits)
    return values * kind.bits // 8 + values // kind.group * 2 * float_bytes(device)


def stack_affine(tensors: Sequence[Tensor], *, any_bits: bool = False) -> Affine:
    """One affine matrix with the rows of several that have the same `affine_kind`."""
    (kind,) = {affine_kind(tensor, any_bits=any_bits) for tensor in tensors}
    rows, columns = sum(tensor.rows for tensor in tensors), tensors[0].columns
    scales, biases = np.empty((2, rows, columns // kind.group), np.float32)
    whole, start = Affine(kind, np.empty((rows, columns * kind.bits // 8), np.uint8), scales, biases), 0
    for count, parts in (chunk for tensor in tensors for chunk in _affine_chunks(tensor, any_bits)):
        place, start = slice(start, start + count), start + count
        whole.codes[place], scales[place], biases[place] = (np.reshape(part, (count, -1)) for part in parts)
    return whole


def _affine_chunks(tensor: Tensor, any_bits: bool) -> Iterator[tuple[int, tuple[Bytes, Floats, Floats]]]:
    """A few rows at a time: their count, and their codes, scales and biases."""
    if any_bits and (parts := mlx_parts(tensor)):
        for rows, codes in parts[0].row_chunks():
            scales, biases = (dequantise(each.read(rows.start, rows.stop), each.format) for each in parts[1:])
            yield len(codes), (codes, scales, biases)
        return
    tensor = representable(tensor, _ANY_BITS_FORMATS if any_bits else _AFFINE_FORMATS)
    for _, run in tensor.row_chunks():
        yield len(run), _split_blocks(run.reshape(-1, block_shape(tensor.format)[1]), tensor.format)


def _split_blocks(blocks: Bytes, format: str) -> tuple[Bytes, Floats, Floats]:
    """Split GGUF blocks, given as [blocks, bytes], into codes, scales and biases."""
    (bits, zero, *_), is_k = _ANY_BITS_FORMATS[format], format.endswith("_K")
    factors = blocks[:, : 2 if zero else 4].copy().view(np.float16).astype(np.float32)
    scales, biases = factors[:, :1], -zero * factors if zero else factors[:, 1:]
    if is_k:
        multipliers, minimums = _k_scales(blocks)
        scales, biases = scales * multipliers, -biases * minimums
    if bits == 8:
        return blocks[:, 2:] ^ np.uint8(128), scales, biases
    runs = blocks[:, -128:].reshape(-1, 32) if is_k else blocks[:, -16:]
    if bits == 4:
        return nibbles_in_order(runs), scales, biases
    fifth = np.unpackbits(blocks[:, 16:48] if is_k else blocks[:, -20:-16], axis=1, bitorder="little")
    fifth = fifth.reshape(-1, 32, 8).swapaxes(1, 2) if is_k else fifth
    return _five_bits(np.hstack([runs & 15, runs >> 4]).ravel() | fifth.ravel() << 4), scales, biases


def _five_bits(codes: Bytes) -> Bytes:
    """Pack each eight codes into five bytes, by joining neighbours three times."""
    words: NDArray[Any] = codes.view(np.uint64)
    for size, low in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
        words = words & low | (words >> 8 * size & low) << 5 * size
    packed: Bytes = words.view(np.uint8).reshape(-1, 8)
    return packed[:, :5]


def _k_scales(blocks: Bytes) -> tuple[Bytes, Bytes]:
    """A Q4_K or Q5_K block's eight scales and minimums. The last four have their top bits with the first four."""
    low, middle, high = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    return np.hstack([low & 63, high & 15 | low >> 6 << 4]), np.hstack([middle & 63, high >> 4 | middle >> 6 << 4])


def nibbles_in_order(runs: Bytes) -> Bytes:
    """Put 4-bit codes in column order. GGUF has a run's first half in the low nibbles, and its second in the high."""
    even, odd = runs[:, ::2], runs[:, 1::2]
    return np.hstack([even & 15 | odd << 4, even >> 4 | odd & 240])
