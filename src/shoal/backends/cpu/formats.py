"""How weights and activations lie in memory for the kernels.

A matrix is cut into panels of 16 rows, and a panel into blocks of 32 columns. Within a block, a *word* is 64 bytes:
4 bytes for each row. Step s of a block covers columns 4s to 4s + 3.

    4 bits   words 0-3: step s in the low nibbles of word s, step s + 4 in the high nibbles
    5 bits   and a top word: the fifth bit of step s is bit s of each byte
    6 bits   and two top words: the top two bits of step s are bits 2(s % 4) of word s // 4
    8 bits   words 0-7, one a step
    floats   16 values for each column in turn

Each quarter of a block goes to its own *plane*, far from the others, because a core reads four streams from memory
about a third faster than one. The *rest* is a fifth stream, in *stretches*: blocks that share float16 factors.
A stretch has 16 float16 scales, 16 float16 minimums if the format has them, then if it is 256 columns long 16 int8
multipliers for each part's scale and the same for each part's minimum, and last its blocks' top words.
A weight is scale x (code - zero) + minimum. Repacking loses nothing.

A token's activations are a *record* for each block. For float weights it is 32 float32. For integer weights it is 32
int8, their float32 scale, and for each part a 4-byte correction that depends on the weights' format.
"""

from dataclasses import dataclass

PANEL = 16
BLOCK = 32
WORD = 64
PLANES = 4


@dataclass(frozen=True)
class Encoding:
    """The records that a weight format multiplies with."""

    integer: bool
    part: int = BLOCK  # columns for each correction
    sum_factor: int = 0  # the correction is this x scale x sum as float32; if 0, it is -128 x sum as int32

    @property
    def size(self) -> int:
        return BLOCK + 4 + 4 * (BLOCK // self.part) if self.integer else 4 * BLOCK


@dataclass(frozen=True)
class FloatFormat:
    name: str
    bits: int

    @property
    def encoding(self) -> Encoding:
        return Encoding(integer=False)

    @property
    def plane_bytes(self) -> int:
        """Of one block, in each plane."""
        return self.bits * WORD // PLANES

    def rest_bytes(self, blocks: int) -> int:
        return 0


@dataclass(frozen=True)
class IntegerFormat:
    name: str
    bits: int
    zero: int = 0
    has_minimum: bool = False
    stretch: int = 1  # blocks
    part: int = BLOCK  # columns with one scale
    table: tuple[int, ...] = ()  # what each code stands for

    @property
    def largest(self) -> int | None:
        """The largest unpacked weight, or None if they are signed."""
        return None if self.table or self.bits == 8 else (1 << self.bits) - 1

    @property
    def encoding(self) -> Encoding:
        return Encoding(integer=True, part=self.part, sum_factor=1 if self.has_minimum else -self.zero)

    @property
    def parts(self) -> int:
        """In a block."""
        return BLOCK // self.part

    @property
    def header_bytes(self) -> int:
        multipliers = self.stretch * self.parts if self.stretch > 1 else 0
        return (2 + multipliers) * PANEL * (1 + self.has_minimum)

    @property
    def plane_bytes(self) -> int:
        """Of one block, in each plane."""
        return self.bits // PLANES * WORD

    def rest_bytes(self, blocks: int) -> int:
        return blocks // self.stretch * self.header_bytes + blocks * (self.bits % PLANES) * WORD


Format = FloatFormat | IntegerFormat

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_ALL: tuple[Format, ...] = (
    IntegerFormat("Q4_0", 4, zero=8),
    IntegerFormat("Q4_1", 4, has_minimum=True),
    IntegerFormat("Q5_0", 5, zero=16),
    IntegerFormat("Q5_1", 5, has_minimum=True),
    IntegerFormat("Q8_0", 8),
    IntegerFormat("Q4_K", 4, has_minimum=True, stretch=8),
    IntegerFormat("Q5_K", 5, has_minimum=True, stretch=8),
    IntegerFormat("Q6_K", 6, zero=32, stretch=8, part=16),
    IntegerFormat("IQ4_NL", 4, table=_IQ4),
    IntegerFormat("IQ4_XS", 4, stretch=8, table=_IQ4),
    FloatFormat("F16", 16),
    FloatFormat("BF16", 16),
    FloatFormat("F32", 32),
)
FORMATS = {format.name: format for format in _ALL}


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)
