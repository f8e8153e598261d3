"""The kernel that rearranges a tensor's rows from GGUF's blocks into the panels that `formats` describes.

A super-block's fields are loaded with one lane for each of a panel's 16 rows. They are `Value`s in NumPy arrays,
so a reshape or a slice only chooses registers, and an operator emits one instruction for each item.
"""

from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shoal.backends.packing.formats import BLOCK, PANEL, PLANES, Format, IntegerFormat, MatrixLayout
from shoal.checkpoints.blocks import FP4, Q14, row_bytes
from shoal.jit.code import I8, I16, I32, Type, Value, concat
from shoal.jit.simd import Simd

T = TypeVar("T")

_Items = NDArray[Any]  # of `Value`s

_LOW_BITS, _NIBBLES = 0x01010101, 0x0F0F0F0F
_PIECE = 16  # bytes of each row that are loaded and transposed at once


def repack(v: Simd, source: Value, stride: Value, matrix: Value, first: Value, pairs: Value, *, format: Format) -> None:
    """Fill `pairs` pairs of panels of a matrix, from pair `first` on. The rows at `source` are `stride` bytes apart."""
    layout = v.load_struct(matrix, MatrixLayout)
    blocks = format.super_block_blocks if isinstance(format, IntegerFormat) else 1
    blocks = max(blocks, PLANES) if format.bits < PLANES else blocks
    size = row_bytes(format.name, blocks * BLOCK)
    run = format.plane_bytes * (PLANES if format.bits < PLANES else 1)  # bytes that go to one plane before the next
    for panel in v.range(0, 2 * pairs):
        pair, half = first + panel // 2, panel % 2
        planes = layout.planes + pair * layout.plane_pair_stride + half * layout.plane_panel_bytes
        metadata = layout.metadata + pair * layout.metadata_pair_stride + half * layout.metadata_panel_bytes
        for index in v.range(0, layout.blocks // blocks):
            # The next panel is fetched in order, since its 16 rows are too many streams for a processor to follow.
            for line in range(0, PANEL * size, 64):
                v.prefetch(source + (panel + 1) * PANEL * stride + index * (PANEL * size) + line, level=2)
            reader = _BlockReader(v, source + panel * PANEL * stride + index * size, stride, size)
            *sections, lines = _SECTIONS[format.name](reader)
            for offset, item in _laid_out(sections):
                v.store(metadata + index * format.metadata_bytes(blocks) + offset, item)
            for offset, item in _laid_out([lines]):
                turn, plane = divmod(offset // run, PLANES)
                start = planes + plane * layout.plane_stride + index * (blocks * format.plane_bytes)
                v.store(start + (turn * run + offset % run), item)


class ArrivalArguments(NamedTuple, Generic[T]):
    repack: T  # the kernel
    matrix: T  # a `MatrixLayout`
    pairs: T  # in each expert
    stride: T  # of an expert's rows
    sources: T  # an int64 for each expert: the address of its rows
    slots: T  # an int64 for each expert: its place in the matrix


def repack_arrivals(v: Simd, address: Value, first: Value, last: Value) -> None:
    """Repack experts that have been read into their slots. A task is one pair of panels."""
    at = v.load_struct(address, ArrivalArguments)
    for task in v.range(first, last):
        entry, pair = task // at.pairs * 8, task % at.pairs
        source = v.load(at.sources + entry) + pair * BLOCK * at.stride
        v.call(at.repack, source, at.stride, at.matrix, v.load(at.slots + entry) * at.pairs + pair, 1)


def _laid_out(sections: list[_Items]) -> Iterator[tuple[int, Value]]:
    """Each item with its offset, when they lie one after another."""
    offset = 0
    for item in (item for section in sections for item in section.flat):
        yield offset, item
        offset += PANEL * item.type.width // 8


class _BlockReader:
    """Reads the fields of 16 rows' super-blocks in order."""

    def __init__(self, v: Simd, first_row: Value, stride: Value, size: int) -> None:
        self._v, self._size, self._offset = v, size, 0
        self._rows = [first_row + row * stride for row in range(PANEL)]
        self._start, self._words = 0, self._load_piece(0)

    def take(self, count: int, kind: Type = I32) -> _Items:
        return np.array([self._next(kind) for _ in range(count)], object)

    def float16(self) -> _Items:
        return self.take(1, I16)

    def _next(self, kind: Type) -> Value:
        size, within = kind.width // 8, self._offset - self._start
        if within + size > _PIECE or within % 4 + size > 4:
            self._start = min(self._offset, self._size - _PIECE)  # it never reads past the super-block
            self._words, within = self._load_piece(self._start), self._offset - self._start
        assert within % 4 + size <= 4
        self._offset += size
        return (self._words[within // 4] >> within % 4 * 8).to(kind)

    def _load_piece(self, start: int) -> list[Value]:
        """Four words of each row. They are transposed within 128 bits, which is quick on every processor."""

        def zipped(a: Value, b: Value, lanes: tuple[int, ...]) -> Value:
            return a.shuffle([group + lane for group in range(0, PANEL, 4) for lane in lanes], b)

        a, b, c, d = (concat([self._v.load(row + start, I32, 4) for row in self._rows[at::4]]) for at in range(4))
        halves = [(zipped(a, b, lanes), zipped(c, d, lanes)) for lanes in ((0, 16, 1, 17), (2, 18, 3, 19))]
        return [zipped(*half, lanes) for half in halves for lanes in ((0, 1, 16, 17), (2, 3, 18, 19))]


# Reads one format. It returns the sections of a super-block's metadata in order, and then the lines for the planes.
_Sections = Callable[[_BlockReader], list[_Items]]


def _to(items: _Items, kind: Type) -> _Items:
    return np.array([item.to(kind, signed=False) for item in items.flat], object).reshape(items.shape)


def _spread(nibbles: _Items) -> _Items:
    """Move each of a word's four lowest bits to the lowest bit of one of its bytes."""
    spread_bits: _Items = (nibbles & 15) * 0x00204081 & _LOW_BITS
    return spread_bits


def _bit_pairs(reader: _BlockReader) -> _Items:
    """The K-quants' 64 bytes of 2-bit fields, as [blocks, 8 quads]."""
    pairs: _Items = reader.take(16).reshape(2, 1, 8) >> np.arange(0, 8, 2)[:, None] & 0x03030303
    return pairs.reshape(8, 8)


def _single_bits(reader: _BlockReader) -> _Items:
    """The K-quants' 32 bytes of 1-bit fields, as [blocks, 8 quads]."""
    bits: _Items = reader.take(8) >> np.arange(8)[:, None] & _LOW_BITS
    return bits


# Formats of 4 bits a weight or more


def _plain(float16s: int, lines: int) -> _Sections:
    """For a format whose codes are already in the order that the planes need."""
    return lambda reader: [reader.take(float16s, I16), reader.take(lines)]


def _q5(float16s: int) -> _Sections:
    def sections(reader: _BlockReader) -> list[_Items]:
        factors, fifth_bits = reader.take(float16s, I16), reader.take(1)
        by_quad = _spread(fifth_bits >> 4 * np.arange(8)) << np.arange(8)  # bit j belongs to column j
        return [factors, np.bitwise_or.reduce(by_quad, keepdims=True), reader.take(4)]

    return sections


def _k_with_minimum(bits: int) -> _Sections:
    """For Q4_K and Q5_K."""

    def sections(reader: _BlockReader) -> list[_Items]:
        scale, minimum = reader.float16(), reader.float16() ^ 0x8000  # the file's minimum is subtracted
        a, b, c = reader.take(12, I8).reshape(3, 4)
        multipliers = [a & 63, c & 15 | a >> 6 << 4, b & 63, c >> 4 | b >> 6 << 4]
        high_lines = [np.bitwise_or.reduce(_single_bits(reader) << np.arange(8), axis=1)] if bits == 5 else []
        # Each 32 bytes hold one block in their low nibbles and the next in their high ones.
        pairs = reader.take(32).reshape(4, 1, 8)
        quads = np.concatenate([pairs & _NIBBLES, pairs >> 4 & _NIBBLES], axis=1).reshape(8, 8)
        return [scale, minimum, *multipliers, *high_lines, quads[:, :4] | quads[:, 4:] << 4]

    return sections


def _q6_k(reader: _BlockReader) -> list[_Items]:
    # Each half of a super-block has four blocks: two in the low nibbles of 64 bytes, two in the high ones.
    low = reader.take(32).reshape(2, 2, 8)
    nibbles = np.concatenate([low & _NIBBLES, low >> 4 & _NIBBLES], axis=1).reshape(8, 8)
    quads = (nibbles | _bit_pairs(reader) << 4).reshape(8, 2, 4)
    lines = quads[..., :3] | quads[..., 3:] << np.array([6, 4, 2]) & 0xC0C0C0C0
    multipliers = reader.take(16, I8)
    return [reader.float16(), multipliers, lines[..., 2], lines[..., :2]]


def _iq4_xs(reader: _BlockReader) -> list[_Items]:
    scale, high, low, block = reader.float16(), _to(reader.float16(), I32), reader.take(1), np.arange(8)
    multipliers = _to(low >> 4 * block & 15 | (high >> 2 * block & 3) << 4, I8) - 32
    return [scale, multipliers, reader.take(32)]


# Formats of under 4 bits a weight


def _two_bit_lines(quads: _Items) -> _Items:
    lines: _Items = quads[:, 0:4:2] | quads[:, 1:4:2] << 4 | quads[:, 4::2] << 2 | quads[:, 5::2] << 6
    return lines


def _q1_0(reader: _BlockReader) -> list[_Items]:
    scale, words = reader.float16(), reader.take(4)[:, None]  # bit j belongs to column j
    return [scale, np.bitwise_or.reduce(_spread(words >> 4 * np.arange(8)) << np.arange(8), axis=1)]


def _q2_0(reader: _BlockReader) -> list[_Items]:
    """Two super-blocks, since each plane takes a block in turn. A byte of the file is a quad."""
    scales, words = zip(*((reader.float16(), reader.take(4)) for _ in range(2)), strict=True)
    quads = _fields(np.concatenate(words), 8).reshape(4, 8)
    return [*scales, _two_bit_lines((quads | quads << 6 | quads << 12 | quads << 18) & 0x03030303)]


def _q2_k(reader: _BlockReader) -> list[_Items]:
    multipliers, quads = reader.take(16, I8), _bit_pairs(reader)
    scale, minimum = reader.float16(), reader.float16() ^ 0x8000  # the file's minimum is subtracted
    return [scale, minimum, multipliers, _two_bit_lines(quads)]


def _q3_k(reader: _BlockReader) -> list[_Items]:
    top, low = _single_bits(reader), _bit_pairs(reader)
    quads = low | top << 2
    lines = quads[:, 0:6:2] | quads[:, 1:6:2] << 3
    lines[:, :2] |= low[:, 6:] << 6
    lines[:, 2] |= top[:, 6] << 6 | top[:, 7] << 7
    nibbles, tops = reader.take(8, I8), reader.take(4, I8)
    high = np.concatenate([tops >> shift & 3 for shift in (0, 2, 4, 6)])
    return [reader.float16(), (np.concatenate([nibbles & 15, nibbles >> 4]) | high << 4) - 32, lines]


def _paired(nibbles: _Items) -> _Items:
    """Pack 4-bit multipliers two to a byte."""
    return _to(nibbles.ravel()[::2] | nibbles.ravel()[1::2] << 4, I8)


def _with_signs(indices: _Items, signs: _Items) -> _Items:
    """Each block's low bytes of indices, and then its line of signs. `signs` has a byte for each octet."""
    octets = _to(signs, I32).reshape(8, 4)
    bits = (_spread(octets) << 3 | _spread(octets >> 4) << 7) >> np.arange(4)
    return np.concatenate([_to(indices, I8).reshape(8, -1), np.bitwise_or.reduce(bits, 1, keepdims=True)], axis=1)


def _made_even(signs: _Items) -> _Items:
    """Where a file stores seven signs, the eighth makes the number of minus signs even."""
    parity = signs
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    even: _Items = signs | (parity & 1) << 7
    return even


def _fields(words: _Items, bits: int) -> _Items:
    """The four lowest fields of each word, as [words, 4]."""
    fields: _Items = words[:, None] >> np.arange(0, 4 * bits, bits) & (1 << bits) - 1
    return fields


def _iq2_xxs(reader: _BlockReader) -> list[_Items]:
    scale, words = reader.float16(), reader.take(16)
    indices, rest = _fields(words[::2], 8), words[1::2]
    return [scale, _paired(rest >> 28), _with_signs(indices, _made_even(_fields(rest, 7)))]


def _iq2_xs(reader: _BlockReader) -> list[_Items]:
    scale, words = reader.float16(), reader.take(32, I16)
    high = np.bitwise_or.reduce((words >> 8 & 1).reshape(8, 4) << np.arange(4), axis=1)
    return [scale, reader.take(8, I8), _to(high, I8), _with_signs(words, _made_even(words >> 9))]


def _iq2_s(reader: _BlockReader) -> list[_Items]:
    scale = reader.float16()
    indices, signs, high, multipliers = (reader.take(count, I8) for count in (32, 32, 8, 8))
    return [scale, multipliers, high, _with_signs(indices, signs)]


def _iq3_xxs(reader: _BlockReader) -> list[_Items]:
    scale, indices, rest = reader.float16(), reader.take(64, I8), reader.take(8)
    return [scale, _paired(rest >> 28), _with_signs(indices, _made_even(_fields(rest, 7)))]


def _iq3_s(reader: _BlockReader) -> list[_Items]:
    scale = reader.float16()
    indices, high, signs, multipliers = (reader.take(count, I8) for count in (64, 8, 32, 4))
    return [scale, multipliers, high, _with_signs(indices, signs)]


def _iq1_s(reader: _BlockReader) -> list[_Items]:
    scale, indices, rest = reader.float16(), reader.take(32, I8), reader.take(8, I16)
    high = _fields(rest, 3) | (rest >> 15 << 3)[:, None]  # one offset's sign serves the whole block
    return [scale, _paired(rest >> 12 & 7), _paired(high), indices]


def _iq1_m(reader: _BlockReader) -> list[_Items]:
    indices, high, words = reader.take(32, I8), reader.take(16, I8), reader.take(4, I16)
    scale = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4), keepdims=True)
    return [scale, _paired(_fields(words, 3)), high, indices]


_SECTIONS: dict[str, _Sections] = {
    "Q4_0": _plain(float16s=1, lines=4),
    "Q4_1": _plain(float16s=2, lines=4),
    "Q5_0": _q5(float16s=1),
    "Q5_1": _q5(float16s=2),
    "Q8_0": _plain(float16s=1, lines=8),
    "Q4_K": _k_with_minimum(bits=4),
    "Q5_K": _k_with_minimum(bits=5),
    "Q6_K": _q6_k,
    "IQ4_NL": _plain(float16s=1, lines=4),
    "IQ4_XS": _iq4_xs,
    "MXFP4": lambda reader: [reader.take(1, I8), reader.take(4)],
    FP4: _plain(float16s=2, lines=4),
    "Q1_0": _q1_0,
    "Q2_0": _q2_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    Q14: lambda reader: [reader.take(1), reader.take(16)],
    "F16": lambda reader: [reader.take(BLOCK, I16)],
    "BF16": lambda reader: [reader.take(BLOCK, I16)],
    "F32": lambda reader: [reader.take(BLOCK)],
}
