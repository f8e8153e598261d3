"""Matmuls with packed weights: with one matrix, or each row with its own expert's.

The weights are the tall operand of a tile, so one token is padded to only 16 columns, and a card has a thread block for
each 64 of their rows. Where that gives too few blocks, the columns are divided into *parts* as well.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from shoal.backends.packing.formats import BLOCK, GridFormat, blocks_in
from shoal.backends.packing.weights import Matrix
from shoal.backends.torch.kernels import UNFUSED, is_amd, pointwise
from shoal.backends.torch.kernels.unpack import Packing, grid_quads, unpacked

_STEP_BLOCKS = 2  # the blocks of columns that a tile takes at once
_WANTED_THREAD_BLOCKS = 512
_LEAST_PART_STEPS = 8
_SORTED_AT_ONCE = 1024


def tile_shape(tokens: int) -> dict[str, int]:
    """The tile for this many tokens on one matrix. AMD's cards have fewer registers to spare."""
    size = min(pointwise.padded(tokens), 128)
    is_wide = size >= (64 if is_amd() else 128)
    return {"TOKENS": size, "ROWS": 64, "num_warps": 8 if is_wide else 4, "num_stages": 2 - is_wide if is_amd() else 3}


class Dispatch:
    """Sorts *pairs* of a token and a chosen expert by expert, on the device. No shape depends on the choice."""

    def __init__(self, chosen: torch.Tensor, experts: int) -> None:
        self.chosen, self.experts, self.pairs = chosen.contiguous(), experts, chosen.numel()
        self.order, self.bounds = (chosen.new_empty(size, dtype=torch.int32) for size in (self.pairs, 2 * experts))
        sort_pairs[experts,](self.chosen, self.order, self.bounds, self.pairs, _SORTED_AT_ONCE, **UNFUSED)


@dataclass(frozen=True)
class CardMatrix:
    """A packed matrix on a card, or one for each of `experts`."""

    packing: Packing
    planes: torch.Tensor  # int32 of [planes, pairs of panels, words]
    metadata: torch.Tensor | None
    grid: torch.Tensor | None
    inputs: int
    experts: int

    @staticmethod
    def copy_of(matrix: Matrix, inputs: int, device: torch.device, experts: int = 1) -> "CardMatrix":
        planes = torch.empty(matrix.planes.shape, dtype=torch.uint8, device=device)
        for plane, source in zip(planes, matrix.planes, strict=True):  # each is contiguous, and the whole is not
            plane.copy_(torch.from_numpy(source))
        metadata = None
        if matrix.metadata.size:
            metadata = torch.from_numpy(matrix.metadata).to(device, copy=True).contiguous().view(torch.int32)
        grid = torch.from_numpy(grid_quads(matrix.format)).to(device) if isinstance(matrix.format, GridFormat) else None
        return CardMatrix(Packing.of(matrix.format), planes.view(torch.int32), metadata, grid, inputs, experts)

    @property
    def rows(self) -> int:
        """Of one expert, with the padding."""
        return self.planes.shape[1] * BLOCK // self.experts

    def multiply(
        self,
        x: torch.Tensor,
        outputs: int,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        precision: torch.dtype,
    ) -> torch.Tensor:
        """The first `outputs` columns of x times the weights. `bias` has a value for each padded row."""
        shape = tile_shape(min(len(x), 64) if self.packing.bits == 32 else len(x))  # those take more registers
        steps = -(-blocks_in(self.inputs) // _STEP_BLOCKS)
        part_steps = max(_LEAST_PART_STEPS, -(-steps // -(-_WANTED_THREAD_BLOCKS * 64 // self.rows)))
        parts, tiles = -(-steps // part_steps), (-(-len(x) // shape["TOKENS"]), -(-outputs // shape["ROWS"]))
        constants = shape | {"PART_STEPS": min(part_steps, steps), "SHARING": 1, "BY_PAIR": False}
        if parts == 1 or 2 * tiles[0] * tiles[1] >= _WANTED_THREAD_BLOCKS:
            result = x.new_empty(len(x), outputs, dtype=precision)
            self._launch(tiles, x, result, bias, residual, None, constants | {"IS_SPLIT": False})
            return result
        partial = x.new_empty(len(x), parts, outputs, dtype=torch.float32)
        self._launch((*tiles, parts), x, partial, None, None, None, constants | {"IS_SPLIT": True})
        return pointwise.sum_parts(partial, None, bias, residual, precision)

    def multiply_pairs(
        self, x: torch.Tensor, outputs: int, bias: torch.Tensor | None, dispatch: Dispatch
    ) -> torch.Tensor:
        """A row for each pair. `x` has a row for each token or for each pair."""
        shape, by_pair = tile_shape(min(64, -(-dispatch.pairs // self.experts))), dispatch.pairs < self.experts
        result, steps = x.new_empty(dispatch.pairs, outputs), -(-blocks_in(self.inputs) // _STEP_BLOCKS)
        constants = {"PART_STEPS": steps, "IS_SPLIT": False, "SHARING": dispatch.pairs // len(x), "BY_PAIR": by_pair}
        tiles = min(dispatch.pairs, self.experts), -(-outputs // shape["ROWS"])
        self._launch(tiles, x, result, bias, None, dispatch, shape | constants)
        return result

    def take(self, indices: torch.Tensor, precision: torch.dtype) -> torch.Tensor:
        result = torch.empty(len(indices), self.inputs, dtype=precision, device=indices.device)
        tiles = -(-len(indices) // 16), -(-self.inputs // 128)
        take_rows[tiles](*self._arrays(), indices, result, len(indices), self.packing, self.inputs, **UNFUSED)
        return result

    def _arrays(self) -> tuple[torch.Tensor, int, torch.Tensor | None, torch.Tensor | None]:
        return self.planes, self.planes.stride(0), self.metadata, self.grid

    def _launch(
        self,
        tiles: tuple[int, ...],
        x: torch.Tensor,
        result: torch.Tensor,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        dispatch: Dispatch | None,
        constants: dict[str, int],
    ) -> None:
        pairs = (dispatch.chosen, dispatch.order, dispatch.bounds) if dispatch else (None,) * 3
        rows = *pointwise.strided(x), *pointwise.strided(residual), result, len(result), result.shape[-1]
        sizes = {"P": self.packing, "INPUTS": self.inputs, "STEP_BLOCKS": _STEP_BLOCKS}
        multiply_tiles[tiles](*self._arrays(), self.rows, bias, *rows, *pairs, **sizes, **constants, **UNFUSED)


@triton.jit(do_not_specialize=["count"])
def multiply_tiles(
    planes: tl.tensor,
    plane_stride: tl.tensor,
    metadata: tl.tensor,
    grid: tl.tensor,
    rows: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    residual: tl.tensor,
    residual_stride: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    P: tl.constexpr,
    INPUTS: tl.constexpr,
    STEP_BLOCKS: tl.constexpr,
    PART_STEPS: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    SHARING: tl.constexpr,  # the pairs that have one row of x
    BY_PAIR: tl.constexpr,  # each pair has a thread block, and that of an expert's first pair does all its work
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (INPUTS + 31) // 32
    STEPS: tl.constexpr = (BLOCKS + STEP_BLOCKS - 1) // STEP_BLOCKS
    output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    panel, lane = tl.minimum(output // 16, rows // 16 - 1), tl.arange(0, ROWS) % 16
    if order is None:
        start = tl.program_id(0) * TOKENS
        stop = tl.minimum(start + TOKENS, count)
    else:
        expert = tl.load(chosen + tl.program_id(0)).to(tl.int32) if BY_PAIR else tl.program_id(0)
        start, stop = tl.load(bounds + 2 * expert), tl.load(bounds + 2 * expert + 1)
        if BY_PAIR:
            stop = tl.where(tl.load(order + start) == tl.program_id(0), stop, start)
        panels = (expert * rows // 16).to(tl.int64)  # a layer's experts may take more than 2 GB
        planes += panels * (BLOCKS * P.plane_bytes // 4)
        if metadata is not None:
            metadata += panels * ((BLOCKS // P.super_block_blocks * P.header_bytes + BLOCKS * P.high_bytes) // 4)
        if bias is not None:
            bias += expert * rows
    if IS_SPLIT:
        first_step = tl.program_id(2) * PART_STEPS
        last_step = tl.minimum(first_step + PART_STEPS, STEPS)
    else:
        first_step, last_step = 0, STEPS
    for first in range(start, stop, TOKENS):
        token = first + tl.arange(0, TOKENS)
        is_token = token < stop
        if order is not None:
            token = tl.load(order + token, is_token, 0)
        total, part = tl.zeros([ROWS, TOKENS], tl.float32), tl.zeros([ROWS, TOKENS], tl.float32)
        for step in range(first_step, last_step):
            column, block = tl.arange(0, 32 * STEP_BLOCKS)[:, None] + 32 * STEP_BLOCKS * step, tl.arange(0, STEP_BLOCKS)
            block += STEP_BLOCKS * step
            is_input = is_token[None, :]
            if INPUTS % (32 * STEP_BLOCKS):
                is_input, block = is_input & (column < INPUTS), tl.minimum(block, BLOCKS - 1)
            inputs = tl.load(x + (token // SHARING * x_stride)[None, :] + column, is_input, 0.0)
            weights = unpacked(planes, plane_stride, metadata, grid, panel, lane, block, P, BLOCKS)
            part = tl.dot(weights.to(inputs.dtype), inputs, part, input_precision="ieee")
            if PART_STEPS < STEPS and not IS_SPLIT:  # noqa: SIM102 - only the outer test is constant
                if (step + 1) % PART_STEPS == 0:
                    total, part = total + part, tl.zeros_like(part)
        total += part
        is_inside = (output < outputs)[:, None] & is_token[None, :]
        if bias is not None:
            total += tl.load(bias + output, output < outputs, 0.0)[:, None]
        if residual is not None:
            total += tl.load(residual + (token * residual_stride)[None, :] + output[:, None], is_inside, 0.0)
        if IS_SPLIT:
            token = token * tl.num_programs(2) + tl.program_id(2)
        tl.store(result + (token.to(tl.int64) * outputs)[None, :] + output[:, None], total, is_inside)


@triton.jit(do_not_specialize=["count"])
def sort_pairs(chosen: tl.tensor, order: tl.tensor, bounds: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    """Each thread block writes one expert's part of `order`, and its start and stop in `bounds`."""
    expert, at = tl.program_id(0), tl.full([], 0, tl.int32)
    for first in range(0, count, TILE):
        pair = first + tl.arange(0, TILE)
        at += tl.sum((tl.load(chosen + pair, pair < count, expert) < expert).to(tl.int32))
    tl.store(bounds + 2 * expert, at)
    for first in range(0, count, TILE):
        pair = first + tl.arange(0, TILE)
        is_own = tl.load(chosen + pair, pair < count, -1) == expert
        tl.store(order + at + tl.cumsum(is_own.to(tl.int32), 0) - 1, pair, is_own)
        at += tl.sum(is_own.to(tl.int32))
    tl.store(bounds + 2 * expert + 1, at)


@triton.jit(do_not_specialize=["count"])
def take_rows(
    planes: tl.tensor,
    plane_stride: tl.tensor,
    metadata: tl.tensor,
    grid: tl.tensor,
    indices: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    P: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (INPUTS + 31) // 32
    token, column = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    row, block = tl.load(indices + token, token < count, 0), tl.program_id(1) * 4 + tl.arange(0, 4)
    values = unpacked(
        planes, plane_stride, metadata, grid, row // 16, row % 16, tl.minimum(block, BLOCKS - 1), P, BLOCKS
    )
    tl.store(result + token[:, None] * INPUTS + column, values, (token < count)[:, None] & (column < INPUTS))
