"""The SIMD layer on AArch64."""

from collections.abc import Sequence

from shoal.backends.jit.code import I8, I32, VOID, Value
from shoal.backends.jit.simd import LANES, NativeSimd, QuadLoaders


class Neon(NativeSimd):
    """AArch64 with the dot-product extension."""

    register_bytes = 16
    float_tile, integer_tile = 6, 4

    def dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, biases: Sequence[Value]
    ) -> list[Value]:
        # sdot takes its activations from any lane of a register, so one load serves four quads.
        totals = [self.constant(0, I32, LANES)] * len(tokens)
        for first in range(0, len(quads), 4):
            activations = [self.load(address + 4 * first, I32, 4) for address in tokens]
            for lane in range(4):
                weights = quads[first + lane]()
                for token, values in enumerate(activations):
                    quad = values.shuffle([lane] * LANES).bitcast(I8)
                    totals[token] = self.by_register(
                        "llvm.aarch64.neon.sdot.v4i32.v16i8", I32, totals[token], weights, quad
                    )
        return totals

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.aarch64.neon.tbl1.v16i8", table, indices)

    def pause(self) -> None:
        self.intrinsic("llvm.aarch64.hint", VOID, self.constant(1, I32))  # yield
