"""Reads one block of a panel into registers. This is all that a kernel knows of a weight format."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from shoal.backends.cpu.formats import PANEL, WORD, FloatFormat, IntegerFormat
from shoal.backends.cpu.jit.code import F32, I8, I16, I32, Value
from shoal.backends.cpu.jit.simd import Simd


class Block(Protocol):
    def step(self, index: int) -> Value:
        """16 rows x 4 weights, as bytes."""

    def scale(self, part: int) -> Value: ...

    def minimum(self, part: int) -> Value: ...


class PackedBlock:
    def __init__(self, v: Simd, format: IntegerFormat, panel: Value, index: Value) -> None:
        self._v = v
        self._format = format
        self._within = index % format.stretch
        self._header = panel + index // format.stretch * format.panel_bytes(format.stretch)
        self.words = self._header + self._within * (format.bits * WORD) + format.header_bytes

    def step(self, index: int) -> Value:
        v, format = self._v, self._format
        if format.bits == 8:
            return v.load(self.words + index * WORD, I8, WORD)
        codes = self._bits(index % 4, source=index // 4 * 4, target=0, count=4)
        if format.bits == 5:
            codes |= self._bits(4, source=index, target=4, count=1)
        elif format.bits == 6:
            codes |= self._bits(4 + index // 4, source=index % 4 * 2, target=4, count=2)
        return v.look_up(format.table, codes) if format.table else codes

    def scale(self, part: int) -> Value:
        return self._factor(0, part)

    def minimum(self, part: int) -> Value:
        return self._factor(1, part)

    def _bits(self, word: int, *, source: int, target: int, count: int) -> Value:
        """Move a field within each byte and clear the rest. x86 has no byte shift, so this shifts pairs."""
        pairs = self._v.load(self.words + word * WORD, I16, WORD // 2)
        moved = pairs >> source - target if source >= target else pairs << target - source
        return moved.bits(I8) & ((1 << count) - 1) << target

    def _factor(self, which: int, part: int) -> Value:
        v, format = self._v, self._format
        factor = v.halves(self._header + which * 2 * PANEL)
        if format.stretch == 1:
            return factor
        first = 2 * (1 + format.has_minimum) + which * format.stretch * format.parts + part
        return factor * v.load(self._header + (self._within * format.parts + first) * PANEL, I8, PANEL).to(F32)


class KeptBlock:
    """A block unpacked to the stack, so that many tiles of tokens pay for one unpacking."""

    def __init__(self, v: Simd, format: IntegerFormat, packed: PackedBlock) -> None:
        self._v = v
        self._steps = packed.words if format.bits == 8 else self._keep(packed.step, 8)
        self._scales = self._keep(packed.scale, format.parts)
        self._minimums = self._keep(packed.minimum, format.parts) if format.has_minimum else self._scales

    def step(self, index: int) -> Value:
        return self._v.load(self._steps + index * WORD, I8, WORD)

    def scale(self, part: int) -> Value:
        return self._v.floats(self._scales + part * WORD)

    def minimum(self, part: int) -> Value:
        return self._v.floats(self._minimums + part * WORD)

    def _keep(self, read: Callable[[int], Value], count: int) -> Value:
        scratch = self._v.scratch(count * WORD)
        for index in range(count):
            self._v.store(scratch + index * WORD, read(index))
        return scratch


def part_steps(block: Block, format: IntegerFormat, part: int) -> list[Callable[[], Value]]:
    count = format.part // 4
    return [partial(block.step, index) for index in range(part * count, (part + 1) * count)]


def widen(v: Simd, format: FloatFormat, address: Value, lanes: int = PANEL) -> Value:
    """Weights of a float format as float32."""
    if format.name == "F16":
        return v.halves(address, lanes)
    if format.name == "BF16":
        return (v.load(address, I16, lanes).to(I32, signed=False) << 16).bits(F32)
    return v.floats(address, lanes)
