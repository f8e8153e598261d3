"""Products with weights that stay quantised, in Triton: of one matrix, or of each row with its own expert's."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from shoal.backends.torch import formats
from shoal.backends.torch.library import TorchLibrary
from shoal.checkpoints.blocks import FLOAT_FORMATS
from shoal.checkpoints.tensor import Tensor


def tile_rows(rows: int, experts: int = 1) -> int:
    return 16 if rows <= 16 * experts else 32 if rows <= 32 * experts else 64


def constants(format: str, outputs: int, inputs: int, rows: int, *, has_tiles: bool) -> dict[str, int | str]:
    """Few rows wait for memory, so they get narrow tiles, of which there are enough for every multiprocessor."""
    columns, depth = (16, 256) if rows == 16 else (32, 128) if rows == 32 else (64, 64)
    return {
        "FORMAT": format,
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "HAS_TILES": has_tiles,
        "ROWS": rows,
        "COLUMNS": columns,
        "DEPTH": min(depth, max(32, inputs & -inputs)),  # it divides any whole number of blocks
    }


class Weights:
    """Matrices of one format on the device: stacked into one, or one for each of `experts`."""

    def __init__(self, library: TorchLibrary, tensors: Sequence[Tensor], experts: int = 1) -> None:
        tensors = list(map(formats.representable, tensors))
        self._outputs, self._inputs = sum(each.rows for each in tensors) // experts, tensors[0].columns
        self._format, self._experts = tensors[0].format, experts
        if self._format in FLOAT_FORMATS:
            self._format, planes = "floats", {"codes": library.float_matrix(tensors)}
        else:
            on_host = formats.stacked_planes(tensors)
            planes = {name: torch.from_numpy(plane).to(library.device) for name, plane in on_host.items()}
        self._planes = [planes.get(name, planes["codes"]) for name in ("codes", "scales", "extra", "factors")]

    def __call__(self, x: torch.Tensor, tiles: torch.Tensor | None = None) -> torch.Tensor:
        """Each of `tiles` is an expert, its first row of x, and the end of its rows; it takes `tile_rows` of them."""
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
    """[COLUMNS, DEPTH] in float32. They lie within one super-block of 256."""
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
