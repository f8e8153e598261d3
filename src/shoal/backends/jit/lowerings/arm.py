"""The SIMD layer on AArch64."""

from collections.abc import Sequence

from shoal.backends.jit.code import I32, VOID, Value
from shoal.backends.jit.simd import NativeSimd


class Neon(NativeSimd):
    """AArch64 with the dot-product extension."""

    register_bytes = 16
    float_tile, integer_tile = 6, 4

    def dot(self, total: Value, weights: Value, values: Value) -> Value:
        return self.by_register("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, weights, values)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.aarch64.neon.tbl1.v16i8", table, indices)

    def pause(self) -> None:
        self.intrinsic("llvm.aarch64.hint", VOID, self.constant(1, I32))  # yield
