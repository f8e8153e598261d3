"""The memory layout of repacked weights and of quantised activations.

A matrix is cut into *panels* of 16 rows, and a panel into *blocks* of 32 columns. A block is eight *quads* of 4
columns, which is what one dot-product instruction takes: quad q is columns 4q to 4q + 3. The unit of storage is a
64-byte *line*, with 4 bytes for each of the 16 rows.

    1 bit    one line: quad q is bit q of each byte
    2 bits   lines 0-1: line l has quads 2l, 2l + 4, 2l + 1 and 2l + 5, from the lowest bits up
    3 bits   lines 0-2: line l has quads 2l and 2l + 1 in its low 6 bits. The top two bits of lines 0 and 1 are the low
             two of quads 6 and 7, and those of line 2 are their third bits.
    4 bits   lines 0-3: quad q in the low nibbles of line q, quad q + 4 in the high nibbles
    5 bits   as 4 bits, and a line of high bits: the fifth bit of quad q is bit q of each byte
    6 bits   for each half h of the block, lines 2h and 2h + 1 and line h of the high bits: each has one quad in its low
             6 bits, and two bits of the half's fourth quad in its top two
    8 bits   lines 0-7, one for each quad
    Q14      lines 0-15, one for each two columns. Its metadata is a line of float32 scales.
    floats   16 values for each column in turn
    grids    for each *octet* of 8 columns (each quad in IQ3), the low bytes of 16 indices into a table of codes. Then,
             except in IQ1, a line of signs: octet o has its signs in bits 3 - o and 7 - o.

Each quarter of a block goes to its own *plane*, far from the others, because a core reads four streams from memory
about a third faster than one. A block of fewer than four lines stays whole, and such blocks go to the planes in turn.

A fifth stream holds the *metadata* of each super-block. A super-block is 8 blocks in the K-quants, the grids and
IQ4_XS, 4 in Q1_0, 2 in Q2_0, and one otherwise. Its metadata has these fields in order, each with a value for each of
the 16 rows:

    float16 scales (in MXFP4, 8-bit exponents; in FP4, two), then float16 minimums if the format has them
    in a super-block of 8, int8 multipliers for each sub-block's scale, then the same for each sub-block's minimum
        (in Q2_K and the grids they have 4 bits, and Q2_K has a sub-block's two in one byte)
    its blocks' high bits, of codes or of indices

A weight is scale x (code - zero point) + minimum. Repacking is lossless.

Activations are also in blocks of 32 columns. For float weights a block is 32 float32. For integer weights it is like
ggml's Q8_1: 32 int8, their float32 scale, that scale x -ROUNDING_MAGIC, and for each sub-block a 4-byte correction that
depends on the weight format. For Q14 it is 32 int16 and their float32 scale.
"""

from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from gguf import quants

from shoal.checkpoints.blocks import FP4, Q14, Q14_LARGEST, Bytes
from shoal.checkpoints.tensor import Tensor

T = TypeVar("T")

PANEL = 16
BLOCK = 32
LINE = 64
PLANES = 4
_SUPER_BLOCK = 8  # blocks
CORRECTIONS = BLOCK + 8  # the offset of the corrections in an activation block


@dataclass(frozen=True)
class ActivationFormat:
    """The layout of the activation blocks that a weight format is multiplied with."""

    integer: bool
    sub_block_columns: int = BLOCK  # columns for each correction
    # A correction is the float32 sum_factor x scale x the codes' sum. If `sum_factor` is 0, it is instead the int32
    # that a dot product starts from: ROUNDING_MAGIC_BITS - zero_point x the codes' sum.
    sum_factor: float = 0
    zero_point: int = 0
    largest: int = 127  # the code of a block's largest activation

    @property
    def is_wide(self) -> bool:
        """Whether the codes are int16. They then have no corrections."""
        return self.largest > 127

    @property
    def block_bytes(self) -> int:
        if self.is_wide:
            return 2 * BLOCK + 4
        return CORRECTIONS + 4 * (BLOCK // self.sub_block_columns) if self.integer else 4 * BLOCK


@dataclass(frozen=True)
class FloatFormat:
    name: str
    bits: int

    @property
    def activation_format(self) -> ActivationFormat:
        return ActivationFormat(integer=False)

    @property
    def plane_bytes(self) -> int:
        """The bytes of one block in each plane."""
        return self.bits * LINE // PLANES

    def metadata_bytes(self, blocks: int) -> int:
        return 0


@dataclass(frozen=True)
class WideFormat:
    """Weights and activations in int16. On x86 it multiplies twice as fast as floats, and is as exact as float16."""

    name: str = Q14
    bits: int = 16
    activation_format: ActivationFormat = ActivationFormat(integer=True, largest=Q14_LARGEST)
    plane_bytes: int = 16 * LINE // PLANES

    def metadata_bytes(self, blocks: int) -> int:
        return blocks * LINE


@dataclass(frozen=True)
class IntegerFormat:
    name: str
    bits: int
    zero_point: float = 0
    has_minimum: bool = False
    super_block_blocks: int = 1  # blocks that share their float16 scale and minimum
    sub_block_columns: int = BLOCK  # columns with one scale
    multiplier_bits: int = 8
    codebook: tuple[int, ...] = ()  # the weight that each code stands for, in the non-linear formats
    exponent_scale: bool = False  # the scale is 2 ** (a byte - 128), not a float16

    @property
    def max_code(self) -> int | None:
        """The largest unpacked weight, or None if they are signed."""
        if self.codebook:
            return max(self.codebook) if min(self.codebook) >= 0 else None
        if self.bits == 1:
            return 2  # codes are doubled, to have a whole zero point
        if self.bits == 2 and self.sub_blocks == 2:
            return 12  # the second sub-block's codes are not shifted down
        return None if self.bits == 8 else (1 << self.bits) - 1

    @property
    def activation_format(self) -> ActivationFormat:
        sum_factor: float = 0
        if self.has_minimum:
            sum_factor = 1
        elif self.zero_point % 1:  # a fractional zero point can't be part of an integer sum
            sum_factor = -self.zero_point
        return ActivationFormat(
            integer=True,
            sub_block_columns=self.sub_block_columns,
            sum_factor=sum_factor,
            zero_point=0 if sum_factor else int(self.zero_point) or 128,  # VNNI adds 128 to signed weights
            largest=self.largest_activation,
        )

    @property
    def largest_activation(self) -> int:
        """IQ2's codes reach 86. With activations up to 95, AVX2 can add four of their products in int16, not two."""
        return 95 if self.max_code == 86 else 127

    @property
    def sub_blocks(self) -> int:
        """The number of sub-blocks in a block."""
        return BLOCK // self.sub_block_columns

    @property
    def factors(self) -> int:
        """How many factors a sub-block has: a scale, and perhaps a minimum."""
        return 2 if self.has_minimum else 1

    @property
    def header_bytes(self) -> int:
        """The bytes of the scales and minimums of one panel's super-block."""
        factors = self.factors * PANEL
        if not self.has_multipliers:
            return factors * self.sub_blocks * (1 if self.exponent_scale else 2)
        return factors * 2 + factors * self.super_block_blocks * self.sub_blocks * self.multiplier_bits // 8

    @property
    def has_multipliers(self) -> bool:
        return self.super_block_blocks == _SUPER_BLOCK

    @property
    def plane_bytes(self) -> int:
        """The bytes of one block in each plane, on average."""
        return self.bits * LINE // PLANES if self.bits < PLANES else self.bits // PLANES * LINE

    @property
    def high_bytes(self) -> int:
        """The bytes of one block's high bits."""
        return self.bits % PLANES * LINE if self.bits > PLANES else 0

    def metadata_bytes(self, blocks: int) -> int:
        return blocks // self.super_block_blocks * self.header_bytes + blocks * self.high_bytes


@dataclass(frozen=True)
class GridFormat(IntegerFormat):
    """Several weights share one index into a table. A scale is `unit` x the float16 x (2 x its multiplier + 1)."""

    super_block_blocks: int = 8
    multiplier_bits: int = 4
    index_bits: int = 8
    index_columns: int = 8
    unit: float = 1

    @property
    def has_signs(self) -> bool:
        return bool(self.codebook)

    @property
    def max_code(self) -> int:
        return int(2 * self.zero_point)

    @property
    def high_bytes(self) -> int:
        return -(-(self.index_bits - 8) * BLOCK // self.index_columns // 8) * PANEL


Format = FloatFormat | WideFormat | IntegerFormat


def _signed_grid(name: str, bits: int, sizes: tuple[int, ...], unit: float, **layout: Any) -> GridFormat:
    """A grid format whose code is an index into the magnitudes `sizes`, plus 8 for a minus sign."""
    codebook = tuple(sizes[-1] + sign * size for sign in (1, -1) for size in sizes + (0,) * (8 - len(sizes)))
    return GridFormat(name, bits, zero_point=sizes[-1], codebook=codebook, unit=unit, **layout)


_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
# Twice the E2M1 values, plus a zero point, since x86 multiplies unsigned weights faster.
_MXFP4 = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))

_ALL: tuple[Format, ...] = (
    IntegerFormat("Q4_0", 4, zero_point=8),
    IntegerFormat("Q4_1", 4, has_minimum=True),
    IntegerFormat("Q5_0", 5, zero_point=16),
    IntegerFormat("Q5_1", 5, has_minimum=True),
    IntegerFormat("Q8_0", 8),
    IntegerFormat("Q2_K", 2, has_minimum=True, super_block_blocks=8, sub_block_columns=16, multiplier_bits=4),
    IntegerFormat("Q3_K", 3, zero_point=4, super_block_blocks=8, sub_block_columns=16),
    IntegerFormat("Q4_K", 4, has_minimum=True, super_block_blocks=8),
    IntegerFormat("Q5_K", 5, has_minimum=True, super_block_blocks=8),
    IntegerFormat("Q6_K", 6, zero_point=32, super_block_blocks=8, sub_block_columns=16),
    GridFormat("IQ1_S", 1, zero_point=4.5, index_bits=12, unit=1 / 4),
    GridFormat("IQ1_M", 1, zero_point=4.5, index_bits=12, unit=1 / 4, sub_block_columns=16),
    _signed_grid("IQ2_XXS", 2, (8, 25, 43), 1 / 8),
    _signed_grid("IQ2_XS", 2, (8, 25, 43), 1 / 8, index_bits=9, sub_block_columns=16),
    _signed_grid("IQ2_S", 2, (8, 25, 43), 1 / 8, index_bits=10, sub_block_columns=16),
    _signed_grid("IQ3_XXS", 3, (2, 6, 10, 14, 18, 22, 26, 31), 1 / 2, index_columns=4),
    _signed_grid("IQ3_S", 3, (1, 3, 5, 7, 9, 11, 13, 15), 1, index_bits=9, index_columns=4),
    IntegerFormat("IQ4_NL", 4, codebook=_IQ4),
    IntegerFormat("IQ4_XS", 4, super_block_blocks=8, codebook=_IQ4),
    IntegerFormat("MXFP4", 4, zero_point=12, codebook=_MXFP4, exponent_scale=True),
    IntegerFormat(FP4, 4, zero_point=12, codebook=_MXFP4, sub_block_columns=16),
    IntegerFormat("Q1_0", 1, zero_point=1, super_block_blocks=4),
    IntegerFormat("Q2_0", 2, zero_point=1, super_block_blocks=2),
    FloatFormat("F16", 16),
    FloatFormat("BF16", 16),
    FloatFormat("F32", 32),
)
FORMATS = {format.name: format for format in _ALL}  # those that a file may have


def is_packable(tensor: Tensor) -> bool:
    """Blocks of fewer than four lines go to the planes in turn, so a row must have as many for each."""
    return tensor.format in FORMATS and (
        FORMATS[tensor.format].bits >= PLANES or tensor.columns % (PLANES * BLOCK) == 0
    )


def packable(tensor: Tensor) -> Tensor:
    """A matrix as it is, or as Q8_0 if it can't be repacked."""
    return tensor if len(tensor.shape) == 1 or is_packable(tensor) else tensor.quantised("Q8_0")


def format_of(tensor: Tensor) -> Format:
    return WideFormat() if tensor.format == Q14 else FORMATS[tensor.format]


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)


class MatrixLayout(NamedTuple, Generic[T]):
    """The addresses and strides of a repacked matrix. Its pairs of panels may alternate with another matrix's."""

    blocks: T
    planes: T
    plane_stride: T
    plane_panel_bytes: T
    plane_pair_stride: T
    metadata: T
    metadata_panel_bytes: T
    metadata_pair_stride: T


def held_bytes(tensor: Tensor) -> int:
    """A tensor's size once it is repacked."""
    if len(tensor.shape) == 1 or not is_packable(tensor):
        return tensor.size
    format = FORMATS[tensor.format]
    size = _SUPER_BLOCK * PLANES * format.plane_bytes + format.metadata_bytes(_SUPER_BLOCK)
    return tensor.rows * tensor.columns * size // (_SUPER_BLOCK * BLOCK * PANEL)


def grid_codes(format: GridFormat) -> Bytes:
    """The codes that each index stands for, without their signs, from the values in the `gguf` package."""
    kind = getattr(quants, format.name)
    kind.init_grid()
    codes = np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)
    # IQ1's weights are -1, 0 or 1, plus an eighth, or minus an eighth if the index's top bit is set.
    return codes if format.has_signs else np.concatenate([4 * codes + 1, 4 * codes])
