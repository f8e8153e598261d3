"""The SIMD layer, with its portable lowering.

Kernels work on vectors of 16 lanes whatever the register width, and each lane is one output. A *lowering* is a
subclass for one instruction set. It changes only how exact integer work and conversions are done, so all lowerings
with a fused multiply-add give the same bits.
"""

from collections.abc import Callable, Iterator, Sequence

from shoal.jit.code import F16, F32, I8, I16, I32, I64, Code, Type, Value, concat

LANES = 16

QuadLoaders = Sequence[Callable[[], Value]]  # each loads 16 rows x 4 columns of weights, as 64 bytes

ROUNDING_MAGIC = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
ROUNDING_MAGIC_BITS = 0x4B400000
# 2**x on [-0.5, 0.5], highest power first; relative error under 3e-7.
_EXP2 = (1.3266971800e-3, 9.6754599363e-3, 5.5507425219e-2, 2.4022121727e-1, 6.9314694405e-1, 1.0)
_ROUGH_EXP2 = (5.5171668530e-2, 2.4261112511e-1, 6.9326096773e-1, 9.9992805719e-1)  # under 8e-5


def vector_slices(count: int) -> Iterator[tuple[int, int]]:
    """(start, lanes) of each vector in a run of `count` values. The last may be short."""
    return ((start, min(LANES, count - start)) for start in range(0, count, LANES))


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, whose side is a power of two."""
    side, result = len(rows), list(rows)
    for bit in (1 << level for level in range(side.bit_length() - 1)):
        for row in (row for row in range(side) if not row & bit):
            a, b = result[row], result[row | bit]
            result[row] = a.shuffle([side + (lane ^ bit) if lane & bit else lane for lane in range(side)], b)
            result[row | bit] = a.shuffle([side + lane if lane & bit else lane | bit for lane in range(side)], b)
    return result


class Simd(Code):
    float_tile = 2  # float32 vectors that can accumulate in registers
    integer_tile = 2  # tokens that `dot_products` should take at once
    streaming_tile = 2  # the most that it should take with weights that come straight from memory
    pair_tile = quad_tile = 2  # sums of `dot_pairs`, and of `dot_quads`, that can accumulate in registers
    wide_tile = 2  # tokens that a matmul in 16-bit integers should take at once
    has_byte_shifts = False
    offsets_signed_weights = False  # `dot_products` adds 128 to signed weights
    takes_panel_pairs = False  # `dot_products` also takes 32 rows, so that each activation load serves two panels

    def __init__(self, name: str, arguments: int, *, fused: bool, prefetch_distance: int) -> None:
        super().__init__(name, arguments)
        self._fused = fused
        self.prefetch_distance = prefetch_distance

    def dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, starts: Sequence[Value]
    ) -> list[Value]:
        """For each token, its int32 start plus the dot products of 16 weight rows with 4 x len(quads) activations.

        `tokens` holds the activations' addresses. Weights are unsigned, and no product exceeds `max_product`. If that
        is None, the weights are signed.
        """
        totals = [start.splat(LANES) for start in starts]
        for index, load_quad in enumerate(quads):
            weights = load_quad()
            for token, address in enumerate(tokens):
                totals[token] = self.dot(totals[token], weights, self.broadcast_quad(address + 4 * index))
        return totals

    def arrange_quads(self, quads: QuadLoaders) -> QuadLoaders:
        """A block's quads in the order that `arranged_dot_products` takes. Bytes move only within a pair of quads."""
        return quads

    def arranged_dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, starts: Sequence[Value]
    ) -> list[Value]:
        """Like `dot_products`, for weights that `arrange_quads` has reordered once for many tokens."""
        return self.dot_products(quads, tokens, max_product, starts)

    def dot(self, total: Value, weights: Value, values: Value) -> Value:
        """Add the products of four signed bytes to each lane."""
        products = (weights.to(I16) * values.to(I16)).to(I32)
        a, b, c, d = (products.shuffle(range(first, 4 * LANES, 4)) for first in range(4))
        return total + (a + b) + (c + d)

    def dot_quads(self, total: Value, quads: Value, factors: Value, *, signed: bool) -> Value:
        """Add to each lane the products of its four signed bytes in `quads` with those of the int32 `factors`.

        Unless `signed`, the factors are from 0 to 127. If it is, `offsets_signed_weights` applies to `quads`.
        """
        return self.dot(total, quads, factors.splat(LANES).bitcast(I8))

    def dot_pairs(self, total: Value, pairs: Value, factors: Value) -> Value:
        """Add to each lane the products of its two int16 in `pairs` with those of the int32 `factors`."""
        both = factors.splat(2).bitcast(I16)
        for which in range(2):
            total += pairs.shuffle(range(which, 2 * LANES, 2)).to(I32) * both.shuffle([which] * LANES).to(I32)
        return total

    def broadcast_quad(self, address: Value, rows: int = LANES) -> Value:
        """Four int8 activations, repeated for each weight row."""
        return self.load(address, I32).splat(rows).bitcast(I8)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """table[index] for each byte, from 16 entries."""
        choices = [indices.coerce(entry) for entry in table]
        for bit in (1, 2, 4, 8):
            is_set = (indices & bit).differs(0)
            choices = [odd.where(is_set, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]

    def gather(self, table: Value, indices: Value, offset: int, kind: Type) -> Value:
        """table[index] for the 16 unsigned indices at indices + offset, from int32 entries."""
        entries = self.constant(0, I32, LANES)
        for lane in range(LANES):
            index = self.load(indices + (offset + lane * kind.width // 8), kind).to(I64, signed=False)
            entries = entries.with_lane(lane, self.load(table + index * 4, I32))
        return entries

    def from_half(self, bits: Value) -> Value:
        """Convert float16 bits to float32. LLVM's own conversion may call a helper, which nothing links."""
        wide = bits.to(I32, signed=False)
        magnitude = wide & 0x7FFF
        normal = (magnitude << 13) + (112 << 23)
        finite = normal.where(magnitude >= 0x400, (magnitude.to(F32) * 2.0**-24).bitcast(I32))
        return (finite.where(magnitude < 0x7C00, normal | 0x7F800000) | (wide & 0x8000) << 16).bitcast(F32)

    def to_half(self, x: Value) -> Value:
        """The bits of the nearest float16. As in `from_half`, LLVM's own conversion may call a helper."""
        magnitude = x.bitcast(I32) & 0x7FFFFFFF
        normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
        subnormal = (magnitude.bitcast(F32) + 0.5).bitcast(I32) - 0x3F000000  # the sum rounds to a multiple of 2**-24
        number = normal.at_most(0x7C00).where(magnitude >= 113 << 23, subnormal)
        return (number.where(magnitude <= 0x7F800000, 0x7E00) | x.bitcast(I32) >> 16 & 0x8000).to(I16)

    def pause(self) -> None:
        """Tell the processor that this thread is spinning."""

    def zeros(self, lanes: int = LANES) -> Value:
        return self.constant(0.0, F32, lanes)

    def load_f32(self, address: Value, lanes: int = LANES) -> Value:
        return self.load(address, F32, lanes)

    def load_f16(self, address: Value, lanes: int = LANES) -> Value:
        return self.from_half(self.load(address, I16, lanes))

    def slices(self, count: int) -> Iterator[tuple[Value, int]]:
        """Like `vector_slices`, but emits one run-time loop for the full vectors."""
        whole = count // LANES * LANES
        if whole:
            yield from ((start, LANES) for start in self.range(0, whole, LANES))
        if count > whole:
            yield self.constant(whole), count - whole

    def lane_numbers(self) -> Value:
        return self.constant(range(LANES), I32)

    def fma(self, a: Value, b: Value | float, c: Value | float) -> Value:
        """a x b + c"""
        if not self._fused:
            return a * b + c
        return self.intrinsic(f"llvm.fma.v{a.lanes}f32", a.type, a, a.coerce(b), a.coerce(c))

    def scale_sums(self, sums: Value, scale: Value, magic_offset: Value) -> Value:
        """Scale int32 sums that started from ROUNDING_MAGIC_BITS. `magic_offset` is scale x -ROUNDING_MAGIC."""
        floats = sums.bitcast(F32)
        return self.fma(floats, scale, magic_offset) if self._fused else (floats - ROUNDING_MAGIC) * scale

    def sqrt(self, x: Value) -> Value:
        return self.intrinsic("llvm.sqrt.f32", F32, x)

    def round_to_int(self, x: Value) -> Value:
        """The nearest int32 to a float below 2**22."""
        return (x + ROUNDING_MAGIC).bitcast(I32) - ROUNDING_MAGIC_BITS

    def exp2(self, x: Value, *, rough: bool = False) -> Value:
        """2**x for x in [-125, 126]. It is exactly 1 at 0. With `rough`, it is quicker, and right to 13 bits."""
        highest, *others = _ROUGH_EXP2 if rough else _EXP2
        shifted = x + ROUNDING_MAGIC
        fraction = x - (shifted - ROUNDING_MAGIC)
        power = x.coerce(highest)
        for coefficient in others:
            power = self.fma(power, fraction, coefficient)
        return power * self.power_of_two(shifted)

    def power_of_two(self, shifted: Value) -> Value:
        """2**n, given ROUNDING_MAGIC + n for a whole number n in [-126, 127]."""
        return ((shifted.bitcast(I32) << 23) + (127 << 23)).bitcast(F32)

    def sum_of_integers(self, x: Value) -> Value:
        return self.intrinsic(f"llvm.vector.reduce.add.v{x.lanes}i32", I32, x)

    def reduce(self, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Reduce the lanes to a scalar, always by the same tree."""
        while x.lanes > 1:
            x = combine(x.shuffle(range(x.lanes // 2)), x.shuffle(range(x.lanes // 2, x.lanes)))
        return x.lane(0)


class NativeSimd(Simd):
    """What the lowerings for particular instruction sets share."""

    register_bytes: int

    def from_half(self, bits: Value) -> Value:
        return bits.bitcast(F16).to(F32)

    def by_register(self, name: str, result: Type, *arguments: Value) -> Value:
        """Apply an intrinsic to vectors one register at a time, and join the results, whose elements are `result`."""
        count = arguments[0].bitcast(I8).lanes // self.register_bytes
        parts = []
        for index in range(count):
            registers = [x.shuffle(range(index * x.lanes // count, (index + 1) * x.lanes // count)) for x in arguments]
            parts.append(self.intrinsic(name, registers[0].bitcast(result).type, *registers))
        return concat(parts)

    def shuffle_table(self, name: str, table: Sequence[int], indices: Value) -> Value:
        return self.by_register(name, I8, self.constant([*table] * 4, I8), indices)
