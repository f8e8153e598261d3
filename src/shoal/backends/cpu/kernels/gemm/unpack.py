"""Reads one block of a panel into registers. This is all that a kernel knows of a weight format."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from shoal.backends.cpu.formats import PANEL, PLANES, WORD, FloatFormat, Format, IntegerFormat
from shoal.backends.jit.code import F32, I8, I16, I32, Value, joined
from shoal.backends.jit.simd import Simd

T = TypeVar("T")


class Block(Protocol):
    def step(self, index: int) -> Value:
        """4 weights of each row, as bytes."""

    def scale(self, part: int) -> Value: ...

    def minimum(self, part: int) -> Value: ...


class Packed(NamedTuple, Generic[T]):
    """Where a matrix lies. Another's panels may lie between its pairs."""

    blocks: T
    planes: T
    plane_stride: T
    plane_panel_bytes: T
    plane_pair_stride: T
    rest: T
    rest_panel_bytes: T
    rest_pair_stride: T


@dataclass(frozen=True)
class Panel:
    """Where a panel's weights start."""

    planes: Value
    plane_stride: Value
    rest: Value

    @staticmethod
    def number(index: Value, matrix: Packed[Value]) -> "Panel":
        planes = matrix.planes + index // 2 * matrix.plane_pair_stride + index % 2 * matrix.plane_panel_bytes
        rest = matrix.rest + index // 2 * matrix.rest_pair_stride + index % 2 * matrix.rest_panel_bytes
        return Panel(planes, matrix.plane_stride, rest)

    def quarter(self, format: Format, block: Value, plane: Value | int) -> Value:
        return self.planes + self.plane_stride * plane + block * format.plane_bytes


class PackedBlock:
    def __init__(self, v: Simd, format: IntegerFormat, panel: Panel, index: Value) -> None:
        self._v = v
        self._format = format
        self._quarters = [panel.quarter(format, index, plane) for plane in range(PLANES)]
        self._within = index % format.stretch
        self._header = panel.rest + index // format.stretch * format.rest_bytes(format.stretch)
        self._top = self._header + self._within * (format.bits % PLANES * WORD) + format.header_bytes

    def step(self, index: int) -> Value:
        v, format = self._v, self._format
        if format.bits == 8:
            return v.load(self._quarters[index // 2] + index % 2 * WORD, I8, WORD)
        codes = self._bits(self._quarters[index % 4], source=index // 4 * 4, target=0, count=4)
        if format.bits == 5:
            codes |= self._bits(self._top, source=index, target=4, count=1)
        elif format.bits == 6:
            codes |= self._bits(self._top + index // 4 * WORD, source=index % 4 * 2, target=4, count=2)
        return v.look_up(format.table, codes) if format.table else codes

    def scale(self, part: int) -> Value:
        return self._factor(0, part)

    def minimum(self, part: int) -> Value:
        return self._factor(1, part)

    def _bits(self, word: Value, *, source: int, target: int, count: int) -> Value:
        """Move a field within each byte and clear the rest. x86 has no byte shift, so this shifts pairs."""
        pairs = self._v.load(word, I16, WORD // 2)
        moved = pairs >> source - target if source >= target else pairs << target - source
        return moved.bitcast(I8) & ((1 << count) - 1) << target

    def _factor(self, which: int, part: int) -> Value:
        v, format = self._v, self._format
        factor = v.load_f16(self._header + which * 2 * PANEL)
        if format.stretch == 1:
            return factor
        first = 2 * (1 + format.has_minimum) + which * format.stretch * format.parts + part
        return factor * v.load(self._header + (self._within * format.parts + first) * PANEL, I8, PANEL).to(F32)


class KeptBlock:
    """A block unpacked to the stack, so that many tiles of tokens pay for one unpacking."""

    def __init__(self, v: Simd, format: IntegerFormat, packed: PackedBlock) -> None:
        self._v = v
        self._steps = self._keep(packed.step, 8)
        self._scales = self._keep(packed.scale, format.parts)
        self._minimums = self._keep(packed.minimum, format.parts) if format.has_minimum else self._scales

    def step(self, index: int) -> Value:
        return self._v.load(self._steps + index * WORD, I8, WORD)

    def scale(self, part: int) -> Value:
        return self._v.load_f32(self._scales + part * WORD)

    def minimum(self, part: int) -> Value:
        return self._v.load_f32(self._minimums + part * WORD)

    def _keep(self, read: Callable[[int], Value], count: int) -> Value:
        scratch = self._v.scratch(count * WORD)
        for index in range(count):
            self._v.store(scratch + index * WORD, read(index))
        return scratch


class PairedBlock:
    """Two panels' blocks as one of 32 rows, unpacked to registers."""

    def __init__(self, format: IntegerFormat, halves: Sequence[PackedBlock]) -> None:
        def read(field: Callable[[PackedBlock, int], Value], count: int) -> list[Value]:
            return [joined([field(half, index) for half in halves]) for index in range(count)]

        self._steps, self._scales = read(PackedBlock.step, 8), read(PackedBlock.scale, format.parts)
        self._minimums = read(PackedBlock.minimum, format.parts * format.has_minimum)

    def step(self, index: int) -> Value:
        return self._steps[index]

    def scale(self, part: int) -> Value:
        return self._scales[part]

    def minimum(self, part: int) -> Value:
        return self._minimums[part]


def part_steps(block: Block, format: IntegerFormat, part: int) -> list[Callable[[], Value]]:
    count = format.part // 4
    return [partial(block.step, index) for index in range(part * count, (part + 1) * count)]


def widen(v: Simd, format: FloatFormat, address: Value, lanes: int = PANEL) -> Value:
    """Weights of a float format as float32."""
    if format.name == "F16":
        return v.load_f16(address, lanes)
    if format.name == "BF16":
        return (v.load(address, I16, lanes).to(I32, signed=False) << 16).bitcast(F32)
    return v.load_f32(address, lanes)
