"""Unpacks one block of a panel into registers. No other kernel code depends on a weight format's bit layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from shoal.backends.cpu.formats import LINE, PANEL, PLANES, FloatFormat, Format, IntegerFormat
from shoal.backends.jit.code import F32, I8, I16, I32, Value, concat
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class WeightBlock(Protocol):
    """32 columns of a panel. Scales and minimums have a lane for each row."""

    def quad(self, index: int) -> Value:
        """4 columns of each row, as bytes."""

    def scale(self, sub_block: int) -> Value: ...

    def minimum(self, sub_block: int) -> Value: ...


class MatrixLayout(NamedTuple, Generic[T]):
    """Where a repacked matrix lies. Another matrix's panels may be interleaved between its pairs of panels."""

    blocks: T
    planes: T
    plane_stride: T
    plane_panel_bytes: T
    plane_pair_stride: T
    metadata: T
    metadata_panel_bytes: T
    metadata_pair_stride: T


@dataclass(frozen=True)
class Panel:
    """Where a panel's weights start."""

    planes: Value
    plane_stride: Value
    metadata: Value

    @staticmethod
    def at(index: Value, matrix: MatrixLayout[Value]) -> "Panel":
        planes = matrix.planes + index // 2 * matrix.plane_pair_stride + index % 2 * matrix.plane_panel_bytes
        metadata = matrix.metadata + index // 2 * matrix.metadata_pair_stride + index % 2 * matrix.metadata_panel_bytes
        return Panel(planes, matrix.plane_stride, metadata)

    def quarter(self, format: Format, block: Value, plane: Value | int) -> Value:
        """The address of the quarter of a block that lies in `plane`."""
        return self.planes + self.plane_stride * plane + block * format.plane_bytes


class PackedBlock:
    """A block read from the repacked matrix, and unpacked at each use."""

    def __init__(self, v: Simd, format: IntegerFormat, panel: Panel, index: Value) -> None:
        self._v = v
        self._format = format
        self._quarters = [panel.quarter(format, index, plane) for plane in range(PLANES)]
        blocks = format.super_block_blocks
        self._block = index % blocks  # within its super-block
        self._header = panel.metadata + index // blocks * format.metadata_bytes(blocks)
        self._high_bits = self._header + self._block * (format.bits % PLANES * LINE) + format.header_bytes

    def quad(self, index: int) -> Value:
        v, format = self._v, self._format
        if format.bits == 8:
            return v.load(self._quarters[index // 2] + index % 2 * LINE, I8, LINE)
        codes = self._bit_field(self._quarters[index % 4], source=index // 4 * 4, target=0, count=4)
        if format.bits == 5:
            codes |= self._bit_field(self._high_bits, source=index, target=4, count=1)
        elif format.bits == 6:
            codes |= self._bit_field(self._high_bits + index // 4 * LINE, source=index % 4 * 2, target=4, count=2)
        return v.look_up(format.codebook, codes) if format.codebook else codes

    def scale(self, sub_block: int) -> Value:
        return self._factor(0, sub_block)

    def minimum(self, sub_block: int) -> Value:
        return self._factor(1, sub_block)

    def _bit_field(self, line: Value, *, source: int, target: int, count: int) -> Value:
        """Move a field within each byte and clear the rest. x86 has no byte shift, so this shifts int16."""
        pairs = self._v.load(line, I16, LINE // 2)
        moved = pairs >> source - target if source >= target else pairs << target - source
        return moved.bitcast(I8) & ((1 << count) - 1) << target

    def _factor(self, which: int, sub_block: int) -> Value:
        """A sub-block's scale if `which` is 0, or its minimum if it is 1."""
        v, format = self._v, self._format
        if format.exponent_scale:
            exponent = v.load(self._header, I8, PANEL).to(I32, signed=False)
            return (exponent - 1 << 23).where(exponent > 1, exponent + 1 << 21).bitcast(F32)  # 0 and 1 are subnormal
        factor = v.load_f16(self._header + which * 2 * PANEL)
        if format.super_block_blocks == 1:
            return factor
        first = 2 * (1 + format.has_minimum) + which * format.super_block_blocks * format.sub_blocks + sub_block
        return factor * v.load(self._header + (self._block * format.sub_blocks + first) * PANEL, I8, PANEL).to(F32)


class UnpackedBlock:
    """A block unpacked to the stack, so that many tiles of tokens pay for one unpacking."""

    def __init__(self, v: Simd, format: IntegerFormat, packed: PackedBlock) -> None:
        self._v = v
        self._quads = self._to_stack(packed.quad, 8)
        self._scales = self._to_stack(packed.scale, format.sub_blocks)
        self._minimums = self._to_stack(packed.minimum, format.sub_blocks) if format.has_minimum else self._scales

    def quad(self, index: int) -> Value:
        return self._v.load(self._quads + index * LINE, I8, LINE)

    def scale(self, sub_block: int) -> Value:
        return self._v.load_f32(self._scales + sub_block * LINE)

    def minimum(self, sub_block: int) -> Value:
        return self._v.load_f32(self._minimums + sub_block * LINE)

    def _to_stack(self, read: Callable[[int], Value], count: int) -> Value:
        scratch = self._v.scratch(count * LINE)
        for index in range(count):
            self._v.store(scratch + index * LINE, read(index))
        return scratch


class PairedBlock:
    """Two panels' blocks as one of 32 rows, unpacked to registers."""

    def __init__(self, format: IntegerFormat, blocks: Sequence[PackedBlock]) -> None:
        def read(field: Callable[[PackedBlock, int], Value], count: int) -> list[Value]:
            return [concat([field(block, index) for block in blocks]) for index in range(count)]

        self._quads, self._scales = read(PackedBlock.quad, 8), read(PackedBlock.scale, format.sub_blocks)
        self._minimums = read(PackedBlock.minimum, format.sub_blocks * format.has_minimum)

    def quad(self, index: int) -> Value:
        return self._quads[index]

    def scale(self, sub_block: int) -> Value:
        return self._scales[sub_block]

    def minimum(self, sub_block: int) -> Value:
        return self._minimums[sub_block]


def quad_loaders(block: WeightBlock, format: IntegerFormat, sub_block: int) -> list[Callable[[], Value]]:
    count = format.sub_block_columns // 4
    return [partial(block.quad, index) for index in range(sub_block * count, (sub_block + 1) * count)]


def load_float_weights(v: Simd, format: FloatFormat, address: Value, lanes: int = PANEL) -> Value:
    """Weights of a float format as float32."""
    if format.name == "F16":
        return v.load_f16(address, lanes)
    if format.name == "BF16":
        return (v.load(address, I16, lanes).to(I32, signed=False) << 16).bitcast(F32)
    return v.load_f32(address, lanes)
