"""The formats of 4 bits a weight and more."""

import numpy as np

from shoal.backends.cpu.formats import PANEL
from shoal.backends.cpu.repacking.reader import Array, GgufBlockReader, Sections, bit_pairs, single_bits, spread

_NIBBLES = np.uint32(0x0F0F0F0F)


def _plain(float16s: int, lines: int) -> Sections:
    """For a format whose codes are already in the order that the planes need."""
    return lambda reader: [*(reader.float16() for _ in range(float16s)), reader.take(lines)]


def _q5(float16s: int) -> Sections:
    def sections(reader: GgufBlockReader) -> list[Array]:
        factors, fifth_bits = [reader.float16() for _ in range(float16s)], reader.take(1)
        by_quad = sum(spread(fifth_bits >> 4 * quad) << quad for quad in range(8))  # bit j belongs to column j
        return [*factors, np.asarray(by_quad), reader.take(4)]

    return sections


def _nibble_lines(quads: Array) -> Array:
    """Pack 4-bit codes, as [super-blocks, blocks, 8 quads, rows], into each block's four lines."""
    lines: Array = quads[:, :, :4] | quads[:, :, 4:] << 4
    return lines


def _k_with_minimum(bits: int) -> Sections:
    """For Q4_K and Q5_K."""

    def sections(reader: GgufBlockReader) -> list[Array]:
        scale, minimum = reader.float16(), reader.float16() ^ np.uint16(0x8000)  # the file's minimum is subtracted
        a, b, c = (reader.take(4, np.uint8) for _ in range(3))
        multipliers = [a & 63, c & 15 | a >> 6 << 4, b & 63, c >> 4 | b >> 6 << 4]
        fifth_bits = single_bits(reader) if bits == 5 else None
        # Each 32 bytes hold one block in their low nibbles and the next in their high ones.
        pairs = reader.take(32).reshape(-1, 4, 1, 8, PANEL)
        lines = _nibble_lines(
            np.concatenate([pairs & _NIBBLES, pairs >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL)
        )
        if fifth_bits is None:
            return [scale, minimum, *multipliers, lines]
        high_lines = np.bitwise_or.reduce(fifth_bits << np.arange(8, dtype=np.uint32)[:, None], axis=2)
        return [scale, minimum, *multipliers, high_lines, lines]

    return sections


def _q6_k(reader: GgufBlockReader) -> list[Array]:
    # Each half of a super-block has four blocks: two in the low nibbles of 64 bytes, two in the high ones.
    low = reader.take(32).reshape(-1, 2, 2, 8, PANEL)
    nibbles = np.concatenate([low & _NIBBLES, low >> 4 & _NIBBLES], axis=2).reshape(-1, 8, 8, PANEL)
    quads = (nibbles | bit_pairs(reader) << 4).reshape(-1, 8, 2, 4, PANEL)
    lines = quads[:, :, :, :3] | quads[:, :, :, 3:] << np.array([[6], [4], [2]], np.uint32) & np.uint32(0xC0C0C0C0)
    multipliers = reader.take(16, np.uint8)
    return [reader.float16(), multipliers, lines[:, :, :, 2].copy(), lines[:, :, :, :2].reshape(-1, 8, 4, PANEL)]


def _iq4_xs(reader: GgufBlockReader) -> list[Array]:
    scale, high, low = reader.float16(), reader.float16(), reader.take(1)
    block = np.arange(8, dtype=np.uint32)[:, None]
    multipliers = (low >> 4 * block & 15 | (high >> 2 * block & 3) << 4).astype(np.int8) - 32
    return [scale, multipliers, reader.take(32)]


SECTIONS: dict[str, Sections] = {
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
    "MXFP4": lambda reader: [reader.take(1, np.uint8), reader.take(4)],
}
