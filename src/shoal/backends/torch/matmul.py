"""Matmuls with weights that stay quantised, in Triton: with one matrix, or each row with its own expert's.

GGUF's blocks of 17, 18, 34 or 210 bytes are unaligned, so a GPU could only read them a byte at a time. Here each field
of the blocks has an array of its own, called a *plane*, and codes are in column order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from shoal.backends.common.weight_formats import nibbles_in_order, q4_k_scales, representable
from shoal.backends.torch.framework import TorchFramework
from shoal.backends.torch.requirements import TRITON_BITS
from shoal.checkpoints.blocks import FLOAT_FORMATS, Bytes, block_shape
from shoal.checkpoints.tensor import Tensor
from shoal.models.parts import Linear

Planes = dict[str, NDArray[Any]]


def tile_rows(rows: int, experts: int = 1) -> int:
    """The height of the kernel's tiles, for `rows` rows that are spread over `experts` matrices."""
    if rows <= 16 * experts:
        return 16
    return 32 if rows <= 32 * experts else 64


def constants(format: str, outputs: int, inputs: int, rows: int, *, has_tiles: bool) -> dict[str, int | str]:
    """The kernel's constants. A few rows are bound by memory, so their tiles are narrow, to occupy all of the GPU."""
    columns, depth = {16: (16, 256), 32: (32, 128), 64: (64, 64)}[rows]
    return {
        "FORMAT": format,
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "HAS_TILES": has_tiles,
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": min(depth, max(32, inputs & -inputs)),  # a power of two that divides a quantised row
    }


class DeviceWeights:
    """Matrices of one format on the device: stacked into one, or one for each of `experts`."""

    def __init__(self, framework: TorchFramework, tensors: Sequence[Tensor], experts: int = 1) -> None:
        tensors = [representable(tensor, TRITON_BITS) for tensor in tensors]
        self._outputs, self._inputs = sum(each.rows for each in tensors) // experts, tensors[0].columns
        self._format, self._experts = tensors[0].format, experts
        if self._format in FLOAT_FORMATS:
            self._format, planes = "floats", {"codes": framework.float_matrix(tensors)}
        else:
            on_host = stacked_planes(tensors)
            planes = {name: torch.from_numpy(plane).to(framework.device) for name, plane in on_host.items()}
        self._planes = [planes.get(name, planes["codes"]) for name in ("codes", "scales", "extra", "factors")]

    def __call__(self, x: torch.Tensor, tiles: torch.Tensor | None = None) -> torch.Tensor:
        """x times the weights. With experts, each of `tiles` is (expert, first row, end of the expert's rows)."""
        rows = tile_rows(len(x), self._experts)
        shape = constants(self._format, self._outputs, self._inputs, rows, has_tiles=tiles is not None)
        grid = -(-len(x) // rows) if tiles is None else len(tiles), -(-self._outputs // int(shape["COLUMNS"]))
        result = x.new_empty(len(x), self._outputs)
        kernel[grid](x.contiguous(), result, *self._planes, result if tiles is None else tiles, len(x), **shape)
        return result


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def kernel(
    x: tl.tensor,
    result: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    factors: tl.tensor,
    tiles: tl.tensor,
    count: tl.int32,
    FORMAT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HAS_TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    output = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    line = tl.minimum(output, OUTPUTS - 1).to(tl.int64)[:, None]
    if HAS_TILES:
        tile = tiles + 3 * tl.program_id(0)
        line, first, stop = line + tl.load(tile) * OUTPUTS, tl.load(tile + 1), tl.load(tile + 2)
    else:
        first, stop = tl.program_id(0) * ROWS, count
    if first < stop:
        row, total = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None], tl.zeros([ROWS, COLUMNS], tl.float32)
        for start in range(0, INPUTS, DEPTH):
            column = start + tl.arange(0, DEPTH)[None, :]
            inputs = tl.load(x + row * INPUTS + column, (row < stop) & (column < INPUTS), 0.0)
            if FORMAT == "floats":
                weights = tl.load(codes + line * INPUTS + column, column < INPUTS, 0.0)
            else:
                weights = _dequantised(codes, scales, extra, factors, line, start, FORMAT, INPUTS, COLUMNS, DEPTH)
            total = tl.dot(inputs, tl.trans(weights.to(inputs.dtype)), total, input_precision="ieee")
        is_inside = (row < stop) & (output < OUTPUTS)[None, :]
        tl.store(result + row * OUTPUTS + output[None, :], total.to(result.dtype.element_ty), is_inside)


@triton.jit  # type: ignore[untyped-decorator]
def _dequantised(
    codes: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    factors: tl.tensor,
    line: tl.tensor,
    start: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """A tile of [COLUMNS, DEPTH] weights in float32. Each row's are within one super-block of 256."""
    GROUP: tl.constexpr = 16 if FORMAT == "Q6_K" else 32
    scale, block = _fields(scales, line, start, INPUTS, DEPTH, GROUP), line * (INPUTS // 256) + start // 256
    if FORMAT == "Q8_0":
        code = _fields(codes, line, start, INPUTS, DEPTH, 1)
    else:
        pairs = _fields(codes, line, start, INPUTS, DEPTH, 2).to(tl.int32)
        code = tl.interleave(pairs & 15, pairs >> 4)
    if FORMAT == "Q4_0":
        code -= 8
    elif FORMAT == "Q4_K":
        scale = scale.to(tl.float32) * tl.load(factors + 2 * block).to(tl.float32)
    elif FORMAT == "Q6_K":
        tops = _fields(extra, line, start, INPUTS, DEPTH, 4).to(tl.int32)
        top = tl.interleave(tl.interleave(tops & 3, tops >> 4 & 3), tl.interleave(tops >> 2 & 3, tops >> 6))
        code, scale = (code | top << 4) - 32, scale.to(tl.float32) * tl.load(factors + block).to(tl.float32)
    elif FORMAT == "MXFP4":  # twice E2M1's values are 0, 1, 2, 3, 4, 6, 8 and 12, and the scale is an exponent
        size = tl.where((code & 7) == 0, 0, (2 + (code & 1)) << (code >> 1 & 3) >> 1)
        code, scale = tl.where(code < 8, size, -size), (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 0.5
    values = tl.reshape(code.to(tl.float32), [COLUMNS, DEPTH // GROUP, GROUP]) * scale.to(tl.float32)[:, :, None]
    if FORMAT == "Q4_K":
        minimum = _fields(extra, line, start, INPUTS, DEPTH, GROUP).to(tl.float32)
        values -= (minimum * tl.load(factors + 2 * block + 1).to(tl.float32))[:, :, None]
    return tl.reshape(values, [COLUMNS, DEPTH])


@triton.jit  # type: ignore[untyped-decorator]
def _fields(
    plane: tl.tensor, line: tl.tensor, start: tl.tensor, INPUTS: tl.constexpr, DEPTH: tl.constexpr, EACH: tl.constexpr
) -> tl.tensor:
    """A tile's part of a plane that has one value for `EACH` weights."""
    first = tl.multiple_of(start // EACH, DEPTH // EACH)
    return tl.load(plane + line * (INPUTS // EACH) + first + tl.arange(0, DEPTH // EACH)[None, :])


def stacked_planes(tensors: Sequence[Tensor]) -> Planes:
    """The planes of several matrices, stacked. They must have the same format, one of `TRITON_BITS`."""
    format = tensors[0].format
    runs = (run.reshape(-1, block_shape(format)[1]) for tensor in tensors for _, run in tensor.row_chunks())
    parts = [_planes(blocks, format) for blocks in runs]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _planes(blocks: Bytes, format: str) -> Planes:
    def halves(fields: Bytes) -> NDArray[np.float16]:
        return fields.copy().view(np.float16)

    if format == "Q4_0":
        return {"codes": nibbles_in_order(blocks[:, 2:]), "scales": halves(blocks[:, :2])}
    if format == "Q8_0":
        return {"codes": blocks[:, 2:].view(np.int8), "scales": halves(blocks[:, :2])}
    if format == "MXFP4":
        return {"codes": nibbles_in_order(blocks[:, 1:]), "scales": blocks[:, :1]}
    if format == "Q4_K":
        codes, (scales, minimums) = nibbles_in_order(blocks[:, 16:].reshape(-1, 32)), q4_k_scales(blocks)
        return {"codes": codes, "scales": scales, "extra": minimums, "factors": halves(blocks[:, :4])}
    # In Q6_K, byte i of 32 has the top two bits of weights i, i + 32, i + 64 and i + 96.
    shifts = np.arange(0, 8, 2, dtype=np.uint8)
    tops = (blocks[:, 128:192].reshape(-1, 1, 32) >> shifts[:, None] & 3).reshape(-1, 4)
    return {
        "codes": nibbles_in_order(blocks[:, :128].reshape(-1, 64)),
        "scales": blocks[:, 192:208].view(np.int8),
        "extra": tops[:, 0] | tops[:, 1] << 2 | tops[:, 2] << 4 | tops[:, 3] << 6,
        "factors": halves(blocks[:, 208:]),
    }


class Dispatch:
    """A row for each chosen expert of each token, sorted by expert and cut into the matmul's tiles.

    It is computed on the device. Nothing is read back, and no shape depends on the choice.
    """

    def __init__(self, chosen: torch.Tensor, count: int) -> None:
        self.experts, order = chosen.flatten().sort(stable=True)
        self.tokens, self.rows = order // chosen.shape[1], order.argsort().reshape(chosen.shape)
        size = tile_rows(len(order), count)
        bounds = torch.searchsorted(self.experts, torch.arange(count + 1, device=chosen.device))
        tiles = (bounds.diff() + size - 1) // size
        # Make as many tiles as any choice could need. Spare ones start past the last expert's rows, and do nothing.
        tile, ends = torch.arange(min(len(order), count + len(order) // size), device=chosen.device), tiles.cumsum(0)
        expert = torch.searchsorted(ends, tile, right=True).clamp(max=count - 1)
        first = bounds[expert] + (tile - (ends - tiles)[expert]) * size
        self.tiles = torch.stack([expert, first, bounds[1:][expert]], 1)


class ExpertLinears:
    """One projection of all a layer's experts."""

    def __init__(self, framework: TorchFramework, linears: Sequence[Linear]) -> None:
        self._weights = DeviceWeights(framework, [linear.weight for linear in linears], len(linears))
        biases = [linear.bias.dense().ravel() for linear in linears if linear.bias]
        self._biases = framework.to_device(np.stack(biases)) if biases else None

    def __call__(self, x: torch.Tensor, dispatch: Dispatch) -> torch.Tensor:
        result = self._weights(x, dispatch.tiles)
        return result if self._biases is None else result + self._biases[dispatch.experts]
