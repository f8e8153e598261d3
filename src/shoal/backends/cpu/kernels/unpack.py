"""Unpacks one block of a panel into registers. No other kernel depends on a weight format's bit layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Protocol

from shoal.backends.packing.formats import (
    BLOCK,
    LINE,
    PANEL,
    PLANES,
    FloatFormat,
    Format,
    GridFormat,
    IntegerFormat,
    MatrixLayout,
    grid_codes,
)
from shoal.jit.code import F32, I8, I16, I32, Value, concat
from shoal.jit.simd import Simd


class BlockFactors(Protocol):
    """A block's scales and minimums, with a lane for each weight row."""

    def scale(self, sub_block: int) -> Value: ...

    def minimum(self, sub_block: int) -> Value: ...


class WeightBlock(BlockFactors, Protocol):
    """32 columns of a panel."""

    def quad(self, index: int) -> Value:
        """4 columns of each row, as bytes."""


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
        """The address of the quarter of a block that is in `plane`."""
        return self.planes + self.plane_stride * plane + block * format.plane_bytes

    def lines(self, format: Format, block: Value) -> Value:
        """The address of a block of fewer than four lines."""
        return self.quarter(format, block & -PLANES, block % PLANES)


def prefetch(v: Simd, format: Format, weights: Panel, index: Value, distance: int, *, level: int = 1) -> None:
    """Prefetch a block's worth of each of a panel's streams, `distance` bytes past the block `index`."""
    metadata_bytes = format.metadata_bytes(8) // 8
    if format.bits < PLANES:
        for line in range(format.bits):
            v.prefetch(weights.lines(format, index) + (distance + line * LINE), level=level)
    else:
        for offset in range(distance, distance + format.plane_bytes, 64):
            for plane in range(PLANES):
                v.prefetch(weights.quarter(format, index, plane) + offset, level=level)
    for offset in range(distance, distance + metadata_bytes, 64):
        v.prefetch(weights.metadata + index * metadata_bytes + offset, level=level)


def packed_block(v: Simd, format: IntegerFormat, panel: Panel, index: Value) -> "PackedBlock":
    if isinstance(format, GridFormat):
        return _GridBlock(v, format, panel, index)
    if format.bits < 4:
        return _NarrowBlock(v, format, panel, index)
    if format.bits == 6:
        return _SixBitBlock(v, format, panel, index)
    return PackedBlock(v, format, panel, index)


class PackedBlock:
    """A block read from the repacked matrix, and unpacked at each use."""

    def __init__(self, v: Simd, format: IntegerFormat, panel: Panel, index: Value) -> None:
        self._v = v
        self._format = format
        if format.bits < PLANES:
            self._lines = panel.lines(format, index)
        else:
            self._quarters = [panel.quarter(format, index, plane) for plane in range(PLANES)]
        blocks = format.super_block_blocks
        self._block = index % blocks  # within its super-block
        self._header = panel.metadata + index // blocks * format.metadata_bytes(blocks)
        self._high_bits = self._header + self._block * format.high_bytes + format.header_bytes

    def quad(self, index: int) -> Value:
        v, format = self._v, self._format
        if format.bits == 8:
            return v.load(self._quarters[index // 2] + index % 2 * LINE, I8, LINE)
        codes = self._bit_field(self._quarters[index % 4], source=index // 4 * 4, target=0, count=4)
        if format.bits == 5:
            codes |= self._bit_field(self._high_bits, source=index, target=4, count=1)
        return v.look_up(format.codebook, codes) if format.codebook else codes

    def scale(self, sub_block: int) -> Value:
        return self._factor(0, sub_block)

    def minimum(self, sub_block: int) -> Value:
        return self._factor(1, sub_block)

    def _bit_field(self, line: Value, *, source: int, target: int, count: int) -> Value:
        codes = self._v.load(line, I8, LINE) if self._v.has_byte_shifts else self._v.load(line, I16, LINE // 2)
        return _moved(codes, source, target) & ((1 << count) - 1) << target

    def _factor(self, which: int, sub_block: int) -> Value:
        """A sub-block's scale if `which` is 0, or its minimum if it is 1."""
        v, format = self._v, self._format
        if format.exponent_scale:
            exponent = v.load(self._header, I8, PANEL).to(I32, signed=False)
            return (exponent - 1 << 23).where(exponent > 1, exponent + 1 << 21).bitcast(F32)  # 0 and 1 are subnormal
        if not format.has_multipliers:
            return v.load_f16(self._header + (which * format.sub_blocks + sub_block) * 2 * PANEL)
        return v.load_f16(self._header + which * 2 * PANEL) * self._multiplier(which, sub_block).to(F32)

    def _multiplier(self, which: int, sub_block: int) -> Value:
        v, format, factors = self._v, self._format, self._format.factors
        start = self._header + 2 * factors * PANEL
        if format.multiplier_bits == 8:
            block = which * format.super_block_blocks + self._block
            return v.load(start + (block * format.sub_blocks + sub_block) * PANEL, I8, PANEL)
        in_block, number = factors * format.sub_blocks, factors * sub_block + which
        pairs = v.load(start + (self._block * in_block + number) // 2 * PANEL, I8, PANEL).to(I32, signed=False)
        if in_block % 2:
            return pairs >> (self._block % 2 * 4).to(I32) & 15
        return pairs >> 4 if number % 2 else pairs & 15


class _SixBitBlock(PackedBlock):
    def quad(self, index: int) -> Value:
        half, quad = divmod(index, 4)
        lines = [*self._quarters[2 * half : 2 * half + 2], self._high_bits + half * LINE]
        if quad < 3:
            return self._bit_field(lines[quad], source=0, target=0, count=6)
        low, middle, high = (self._bit_field(line, source=6, target=2 * at, count=2) for at, line in enumerate(lines))
        return low | middle | high


class _NarrowBlock(PackedBlock):
    """A format of 1 to 3 bits, with no table."""

    def quad(self, index: int) -> Value:
        if self._format.bits == 1:
            return self._bit_field(self._lines, source=index, target=1, count=1)
        if self._format.bits == 2:
            line, raised = self._lines + index % 4 // 2 * LINE, index // 4 * 2
            kept = raised if self._format.sub_blocks == 2 else 0  # a second sub-block stays up, which saves its shifts
            return self._bit_field(line, source=index % 2 * 4 + raised, target=kept, count=2)
        if index < 6:
            return self._bit_field(self._lines + index // 2 * LINE, source=index % 2 * 3, target=0, count=3)
        low = self._bit_field(self._lines + (index - 6) * LINE, source=6, target=0, count=2)
        return low | self._bit_field(self._lines + 2 * LINE, source=index, target=2, count=1)

    def scale(self, sub_block: int) -> Value:
        scale = super().scale(sub_block)
        return scale * 0.25 if self._format.bits == 2 and sub_block else scale


class _GridBlock(PackedBlock):
    def __init__(self, v: Simd, format: GridFormat, panel: Panel, index: Value) -> None:
        super().__init__(v, format, panel, index)
        self._grid = format
        self._table = v.table(format.name, _grid_table(format))
        self._indices = self._whole_indices() if format.high_bytes else self._lines
        self._octets: dict[int, Value] = {}

    def quad(self, index: int) -> Value:
        v, grid, signs = self._v, self._grid, self._lines + (self._grid.bits - 1) * LINE
        octet, half = divmod(index, 2)
        if grid.index_columns == 4:
            codes = self._entries(index) | self._bit_field(signs, source=3 - octet + 4 * half, target=3, count=1)
            return v.look_up(grid.codebook, codes)
        if octet not in self._octets:
            self._octets[octet] = self._entries(octet)
            if grid.has_signs:
                self._octets[octet] |= _moved(v.load(signs, I16, LINE // 2), 0, octet) & -0x78  # bits 3 and 7
        codes = _moved(self._octets[octet].bitcast(I16), 4 * half, 0) & 15
        return v.look_up(grid.codebook, codes) if grid.has_signs else codes

    def scale(self, sub_block: int) -> Value:
        return self._v.load_f16(self._header) * (2.0 * self._grid.unit) * (self._multiplier(0, sub_block).to(F32) + 0.5)

    def _entries(self, number: int) -> Value:
        """The table's entries for each row's `number`th index."""
        kind = I16 if self._grid.high_bytes else I8
        return self._v.gather(self._table, self._indices, number * PANEL * kind.width // 8, kind).bitcast(I8)

    def _whole_indices(self) -> Value:
        """Join each index's low byte with its high bits, on the stack."""
        v, high_bits, count = self._v, self._grid.index_bits - 8, BLOCK // self._grid.index_columns
        indices = v.scratch(2 * count * PANEL)
        for number in range(count):
            byte, shift = divmod(number * high_bits, 8)
            low = v.load(self._lines + number * PANEL, I8, PANEL).to(I16, signed=False)
            high = v.load(self._high_bits + byte * PANEL, I8, PANEL).to(I16, signed=False) << 8 - shift
            v.store(indices + 2 * number * PANEL, low | high & (1 << high_bits) - 1 << 8)
        return indices


def _moved(pairs: Value, source: int, target: int) -> Value:
    """Shift each byte's bit `source` to `target`. x86 can only shift int16, so the caller must mask the result."""
    return (pairs >> source - target if source >= target else pairs << target - source).bitcast(I8)


class UnpackedBlock:
    """A block unpacked to the stack, so that many tiles of tokens pay for one unpacking."""

    def __init__(self, v: Simd, format: IntegerFormat, packed: PackedBlock) -> None:
        self._v = v
        quads = v.arrange_quads([partial(packed.quad, index) for index in range(8)])
        self._quads = self._to_stack(lambda index: quads[index](), 8)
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
        def read(fields: Sequence[Callable[[int], Value]], count: int) -> list[Value]:
            return [concat([field(index) for field in fields]) for index in range(count)]

        self._quads = read([block.quad for block in blocks], 8)
        self._scales = read([block.scale for block in blocks], format.sub_blocks)
        self._minimums = read([block.minimum for block in blocks], format.sub_blocks) if format.has_minimum else []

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


@cache
def _grid_table(format: GridFormat) -> bytes:
    """4 bytes for each index. An octet has its first quad's codes in the low nibbles, and its second's in the high."""
    codes = grid_codes(format)
    return bytes((codes[:, :4] | codes[:, 4:] << 4 if format.index_columns == 8 else codes).tobytes())
