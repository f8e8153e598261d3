"""Kernels that work on each row alone: norms, activations, and the sum of a row's parts."""

import torch
import triton
import triton.language as tl

from shoal.backends.torch.kernels import UNFUSED
from shoal.models.parts import Activation

_TILE = 1024  # values


def strided(x: torch.Tensor | None) -> tuple[torch.Tensor | None, int]:
    """A matrix with contiguous rows, and their stride."""
    if x is None:
        return None, 0
    x = x if x.stride(1) == 1 else x.contiguous()
    return x, x.stride(0)


def padded(size: int) -> int:
    """A tile's side is a power of two, and `tl.dot` needs at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, epsilon: float) -> torch.Tensor:
    width, result = x.shape[-1], x.new_empty(x.shape)
    rows, tile = x.numel() // width, max(1, _TILE // padded(width))
    shape = {"WIDTH": width, "PADDED": padded(width), "ROWS": tile, "num_warps": 4 if width <= 4096 else 8}
    normalise[-(-rows // tile),](*strided(x.reshape(rows, width)), weight, result, rows, epsilon, **shape, **UNFUSED)
    return result


def gated(
    x: torch.Tensor | None, gate: torch.Tensor, activation: Activation | None, clamp: float | None
) -> torch.Tensor:
    """See `Framework.gated`."""
    result = gate.new_empty(gate.shape if x is None else x.shape)
    shape = result.shape[1], gate.shape[1] == 1, activation, clamp, _TILE
    gate_values[-(-result.numel() // _TILE),](*strided(x), *strided(gate), result, len(result), *shape, **UNFUSED)
    return result


def sum_parts(
    parts: torch.Tensor,
    weights: torch.Tensor | None,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    precision: torch.dtype,
) -> torch.Tensor:
    """Add up [rows, parts, width] in order, each part times its weight in [rows, parts]."""
    rows, count, width = parts.shape
    result, weights = parts.new_empty(rows, width, dtype=precision), None if weights is None else weights.contiguous()
    add_parts[-(-result.numel() // _TILE),](
        parts, weights, bias, *strided(residual), result, rows, width, count, _TILE, **UNFUSED
    )
    return result


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # 1 + small would lose the digits of a very small one
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "softplus":
        x = softplus(x)
    return x


@triton.jit(do_not_specialize=["rows"])
def normalise(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    is_inside = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * x_stride + column, is_inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    if weight is not None:
        values *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(result + row * WIDTH + column, values, is_inside)


@triton.jit(do_not_specialize=["rows"])
def gate_values(
    x: tl.tensor,
    x_stride: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    ONE_COLUMN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CLAMP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, column = index // WIDTH, index % WIDTH
    values = tl.load(gate + row * gate_stride + (0 if ONE_COLUMN else column), row < rows, 0.0).to(tl.float32)
    if CLAMP is not None:
        values = tl.where(values > CLAMP, CLAMP, values)
    values = activated(values, ACTIVATION)
    if x is not None:
        other = tl.load(x + row * x_stride + column, row < rows, 0.0).to(tl.float32)
        if CLAMP is not None:
            other = tl.where(other > CLAMP, CLAMP, tl.where(other < -CLAMP, -CLAMP, other)) + 1
        values *= other
    tl.store(result + index, values, row < rows)


@triton.jit(do_not_specialize=["rows"])
def add_parts(
    parts: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * TILE + tl.arange(0, TILE)
    row, column, total = index // WIDTH, index % WIDTH, tl.zeros([TILE], tl.float32)
    for part in tl.range(PARTS, loop_unroll_factor=8):
        values = tl.load(parts + (row * PARTS + part) * WIDTH + column, row < rows, 0.0).to(tl.float32)
        if weights is None:
            total += values
        else:
            total = tl.fma(values, tl.load(weights + row * PARTS + part, row < rows, 0.0), total)
    if bias is not None:
        total += tl.load(bias + column)
    if residual is not None:
        total += tl.load(residual + row * residual_stride + column, row < rows, 0.0)
    tl.store(result + index, total, row < rows)
