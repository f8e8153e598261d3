"""The SIMD layer on AArch64."""

from collections.abc import Sequence
from functools import partial

from shoal.backends.jit.code import I8, I32, I64, VOID, Value, concat
from shoal.backends.jit.simd import LANES, NativeSimd, QuadLoaders

_SDOT, _SMMLA = (f"llvm.aarch64.neon.{name}.v4i32.v16i8" for name in ("sdot", "smmla"))


class Neon(NativeSimd):
    """AArch64 with the dot-product extension."""

    register_bytes = 16
    float_tile, integer_tile = 6, 4
    has_byte_shifts = True

    def dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, starts: Sequence[Value]
    ) -> list[Value]:
        # sdot takes its activations from any lane of a register, so one load serves four quads.
        totals = [start.splat(LANES) for start in starts]
        for first in range(0, len(quads), 4):
            activations = [self.load(address + 4 * first, I32, 4) for address in tokens]
            for lane in range(4):
                weights = quads[first + lane]()
                for token, values in enumerate(activations):
                    quad = values.shuffle([lane] * LANES).bitcast(I8)
                    totals[token] = self.by_register(_SDOT, I32, totals[token], weights, quad)
        return totals

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.aarch64.neon.tbl1.v16i8", table, indices)

    def pause(self) -> None:
        self.intrinsic("llvm.aarch64.hint", VOID, self.constant(1, I32))  # yield


class NeonI8mm(Neon):
    """With smmla, which multiplies two tokens by two rows over 8 columns: twice the products of an sdot.

    Putting weights in its order costs what it saves on four tokens, so it serves only blocks that several tiles share.
    """

    def arrange_quads(self, quads: QuadLoaders) -> QuadLoaders:
        # Of each register's four rows, the first two take an even quad's place and the last two the next odd one's.
        def interleaved(index: int) -> Value:
            even, odd = (quads[index // 2 * 2 + each]().bitcast(I32) for each in range(2))
            rows = [first + index % 2 * 2 + row for first in range(0, LANES, 4) for row in range(2)]
            return even.shuffle([row + side for row in rows for side in (0, LANES)], odd).bitcast(I8)

        return [partial(interleaved, index) for index in range(len(quads))]

    def arranged_dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, starts: Sequence[Value]
    ) -> list[Value]:
        pairs = [tokens[first : first + 2] for first in range(0, len(tokens), 2)]  # an odd token pairs with itself
        sums = [[self.constant(0, I32, LANES)] * 2 for _ in pairs]  # in each register, [token][row]
        for first in range(0, len(quads), 4):
            activations = [[self.load(pair[each] + 4 * first, I64, 2) for each in (0, -1)] for pair in pairs]
            for index in range(4):
                weights = quads[first + index]()
                for halves, (one, other) in zip(sums, activations, strict=True):
                    octets = concat([one.shuffle([index // 2, index // 2 + 2], other).bitcast(I8)] * 4)
                    halves[index % 2] = self.by_register(_SMMLA, I32, halves[index % 2], octets, weights)
        totals = []
        for token, start in enumerate(starts):
            low, high = (half.bitcast(I64) for half in sums[token // 2])
            lanes = [register + token % 2 + side for register in range(0, 8, 2) for side in (0, 8)]
            totals.append(low.shuffle(lanes, high).bitcast(I32) + start)
        return totals
