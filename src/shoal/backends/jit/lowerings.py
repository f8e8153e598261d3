"""The SIMD layer on x86-64 and on Arm."""

from collections.abc import Sequence

from shoal.backends.jit.code import I8, I16, I32, VOID, Value
from shoal.backends.jit.simd import LANES, Native, Steps


class Avx2(Native):
    register_bytes = 32
    float_tile, integer_tile = 6, 4

    def dots(self, steps: Steps, tokens: Sequence[Value], largest: int | None, biases: Sequence[Value]) -> list[Value]:
        # A product of pairs is at most 2 x largest x 127, so several add up in int16 before one widening multiply.
        chain = 1 if largest is None else 32767 // (2 * largest * 127)
        ones = self.constant(1, I16, 2 * LANES)
        totals = [self.constant(0, I32, LANES)] * len(tokens)
        for first in range(0, len(steps), chain):
            sums = [ones.like(0)] * len(tokens)
            for index in range(first, min(first + chain, len(steps))):
                weights = steps[index]()
                # pmaddubsw wants one side unsigned, so signed weights hand their signs to the values.
                unsigned = (0 - weights).where(weights < 0, weights) if largest is None else weights
                for token, address in enumerate(tokens):
                    values = self.four_values(address + 4 * index)
                    if largest is None:
                        values = self.by_register("llvm.x86.avx2.psign.b", I8, values, weights)
                    sums[token] += self.by_register("llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, values)
            for token, pairs in enumerate(sums):
                totals[token] += self.by_register("llvm.x86.avx2.pmadd.wd", I32, pairs, ones)
        return totals

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.x86.avx2.pshuf.b", table, indices)

    def pause(self) -> None:
        self.intrinsic("llvm.x86.sse2.pause", VOID)


class AvxVnni(Avx2):
    def dots(self, steps: Steps, tokens: Sequence[Value], largest: int | None, biases: Sequence[Value]) -> list[Value]:
        # vpdpbusd wants unsigned weights, so signed ones gain 128, and each total starts from the correction.
        rows = steps[0]().lanes // 4
        totals = [self.constant(0, I32, rows)] * len(tokens)
        if largest is None:
            totals = [self.load(bias, I32).splat(rows) for bias in biases]
        name = f"llvm.x86.avx512.vpdpbusd.{8 * self.register_bytes}"
        for index, step in enumerate(steps):
            weights = step() ^ -128 if largest is None else step()
            for token, address in enumerate(tokens):
                values = self.four_values(address + 4 * index, rows)
                totals[token] = self.by_register(name, I32, totals[token], weights, values)
        return totals


class Avx512Vnni(AvxVnni):
    register_bytes = 64
    float_tile = 12
    pairs_panels = True

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.x86.avx512.pshuf.b.512", table, indices)


class Neon(Native):
    """AArch64 with the dot-product extension."""

    register_bytes = 16
    float_tile, integer_tile = 6, 4

    def dot(self, total: Value, weights: Value, values: Value) -> Value:
        return self.by_register("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, weights, values)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.aarch64.neon.tbl1.v16i8", table, indices)

    def pause(self) -> None:
        self.intrinsic("llvm.aarch64.hint", VOID, self.constant(1, I32))  # yield
