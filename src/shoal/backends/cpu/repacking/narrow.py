"""The formats of under 4 bits a weight."""

import numpy as np

from shoal.backends.cpu.formats import PANEL
from shoal.backends.cpu.repacking.reader import Array, GgufBlockReader, Sections, bit_pairs, single_bits, spread

_BYTES = np.arange(256, dtype=np.uint32)
_SIGN_BITS = spread(_BYTES) << 3 | spread(_BYTES >> 4) << 7  # a byte of signs, where a block's first octet has them
# Where a file stores seven signs, the eighth makes the number of minus signs even.
_EVEN_SIGN_BITS = _SIGN_BITS[_BYTES[:128] | (np.bitwise_count(_BYTES[:128]) & 1) << 7]


def _q2_k(reader: GgufBlockReader) -> list[Array]:
    multipliers, quads = reader.take(16, np.uint8), bit_pairs(reader)
    scale, minimum = reader.float16(), reader.float16() ^ np.uint16(0x8000)  # the file's minimum is subtracted
    lines = quads[:, :, 0:4:2] | quads[:, :, 1:4:2] << 4 | quads[:, :, 4::2] << 2 | quads[:, :, 5::2] << 6
    return [scale, minimum, multipliers, lines]


def _q3_k(reader: GgufBlockReader) -> list[Array]:
    top, low = single_bits(reader), bit_pairs(reader)
    quads = low | top << 2
    lines = quads[:, :, 0:6:2] | quads[:, :, 1:6:2] << 3
    lines[:, :, :2] |= low[:, :, 6:] << 6
    lines[:, :, 2] |= top[:, :, 6] << 6 | top[:, :, 7] << 7
    nibbles, tops = reader.take(8, np.uint8), reader.take(4, np.uint8)
    high = np.concatenate([tops >> shift & 3 for shift in (0, 2, 4, 6)], axis=1)
    multipliers = (np.concatenate([nibbles & 15, nibbles >> 4], axis=1) | high << 4).view(np.int8) - 32
    return [reader.float16(), multipliers, lines]


def _paired(nibbles: Array) -> Array:
    """Two multipliers to a byte."""
    paired: Array = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).astype(np.uint8)
    return paired


def _with_signs(indices: Array, octets: Array) -> Array:
    """Each block's low bytes of indices, and then its line of signs. `octets` are entries of `_SIGN_BITS`."""
    octets = octets.reshape(-1, 4, PANEL)
    signs = octets[:, 0] | octets[:, 1] >> 1 | octets[:, 2] >> 2 | octets[:, 3] >> 3
    return np.concatenate([indices.astype(np.uint8, copy=False).reshape(len(signs), -1), signs.view(np.uint8)], axis=1)


def _fields(words: Array, bits: int) -> Array:
    """The four lowest fields of each word, as [super-blocks, words, 4, rows]."""
    fields: Array = words[:, :, None] >> np.arange(0, 4 * bits, bits, dtype=words.dtype)[:, None] & (1 << bits) - 1
    return fields


def _iq2_xxs(reader: GgufBlockReader) -> list[Array]:
    scale, words = reader.float16(), reader.take(16)
    indices, rest = _fields(words[:, ::2], 8), words[:, 1::2]
    return [scale, _paired(rest >> 28), _with_signs(indices, _EVEN_SIGN_BITS[_fields(rest, 7)])]


def _iq2_xs(reader: GgufBlockReader) -> list[Array]:
    scale, words = reader.float16(), reader.take(32, np.uint16)
    ninth = words >> 8 & 1
    high = (ninth[:, ::4] | ninth[:, 1::4] << 1 | ninth[:, 2::4] << 2 | ninth[:, 3::4] << 3).astype(np.uint8)
    return [scale, reader.take(8, np.uint8), high, _with_signs(words, _EVEN_SIGN_BITS[words >> 9])]


def _iq2_s(reader: GgufBlockReader) -> list[Array]:
    scale = reader.float16()
    indices, signs, high, multipliers = (reader.take(count, np.uint8) for count in (32, 32, 8, 8))
    return [scale, multipliers, high, _with_signs(indices, _SIGN_BITS[signs])]


def _iq3_xxs(reader: GgufBlockReader) -> list[Array]:
    scale, indices, rest = reader.float16(), reader.take(64, np.uint8), reader.take(8)
    return [scale, _paired(rest >> 28), _with_signs(indices, _EVEN_SIGN_BITS[_fields(rest, 7)])]


def _iq3_s(reader: GgufBlockReader) -> list[Array]:
    scale = reader.float16()
    indices, high, signs, multipliers = (reader.take(count, np.uint8) for count in (64, 8, 32, 4))
    return [scale, multipliers, high, _with_signs(indices, _SIGN_BITS[signs])]


def _iq1_s(reader: GgufBlockReader) -> list[Array]:
    scale, indices, rest = reader.float16(), reader.take(32, np.uint8), reader.take(8, np.uint16)
    high = _fields(rest, 3) | (rest >> 15 << 3)[:, :, None]  # one offset's sign serves the whole block
    return [scale, _paired(rest >> 12 & 7), _paired(high.reshape(-1, 32, PANEL)), indices]


def _iq1_m(reader: GgufBlockReader) -> list[Array]:
    indices, high, words = reader.take(32, np.uint8), reader.take(16, np.uint8), reader.take(4, np.uint16)
    scale = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)[:, None], axis=1)
    return [scale, _paired(_fields(words, 3).reshape(-1, 16, PANEL)), high, indices]


SECTIONS: dict[str, Sections] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
