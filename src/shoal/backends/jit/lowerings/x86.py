"""The SIMD layer on x86-64."""

from collections.abc import Sequence

from shoal.backends.jit.code import I8, I16, I32, I64, VOID, Type, Value, concat, vector
from shoal.backends.jit.simd import LANES, NativeSimd, QuadLoaders


class Avx2(NativeSimd):
    register_bytes = 32
    float_tile, integer_tile = 6, 4

    def dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, starts: Sequence[Value]
    ) -> list[Value]:
        # Each lane of pmaddubsw is at most 2 x max_product, so several fit in int16 before they are widened.
        int16_terms = 1 if max_product is None else 32767 // (2 * max_product)
        ones = self.constant(1, I16, 2 * LANES)
        totals = [start.splat(LANES) for start in starts]
        for first in range(0, len(quads), int16_terms):
            sums = [ones.coerce(0)] * len(tokens)
            for index in range(first, min(first + int16_terms, len(quads))):
                weights = quads[index]()
                # pmaddubsw needs one unsigned operand, so the weights' signs move to the activations.
                unsigned = (0 - weights).where(weights < 0, weights) if max_product is None else weights
                for token, address in enumerate(tokens):
                    values = self.broadcast_quad(address + 4 * index)
                    if max_product is None:
                        values = self.by_register("llvm.x86.avx2.psign.b", I8, values, weights)
                    sums[token] += self.by_register("llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, values)
            for token, pairs in enumerate(sums):
                totals[token] += self.by_register("llvm.x86.avx2.pmadd.wd", I32, pairs, ones)
        return totals

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.x86.avx2.pshuf.b", table, indices)

    def gather(self, table: Value, indices: Value, offset: int, kind: Type) -> Value:
        """Gather instructions take twice as long. Left to itself, LLVM loads all the indices first, and spills them."""
        size, halves = kind.width // 8, []
        for first in (0, 8):
            lines = []
            for lane in (0, 4, 1, 5, 2, 6, 3, 7):
                register = f"${{{lane // 4}:x}}"
                insert = f"vpinsrd $${lane % 4}, ($3,$2,4), {register}," if lane % 4 else "vmovd ($3,$2,4),"
                load = f"movz{'bw'[size - 1]}l {offset + (first + lane) * size}($4), ${{2:k}}"
                lines += [load, f"{insert} {register}"]
            text = "\n".join([*lines, "vinserti128 $$1, $1, $0, $0"])
            results = [vector(I32, 8), vector(I32, 4), I64]
            halves.append(self.assembly(text, "=&x,=&x,=&r,r,r", results, table, indices))
        return concat(halves)

    def pause(self) -> None:
        self.intrinsic("llvm.x86.sse2.pause", VOID)


class AvxVnni(Avx2):
    offsets_signed_weights = True  # vpdpbusd needs unsigned ones

    def dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, starts: Sequence[Value]
    ) -> list[Value]:
        rows = quads[0]().lanes // 4
        totals = [start.splat(rows) for start in starts]
        name = f"llvm.x86.avx512.vpdpbusd.{8 * self.register_bytes}"
        for index, load_quad in enumerate(quads):
            weights = load_quad() ^ -128 if max_product is None else load_quad()
            for token, address in enumerate(tokens):
                values = self.broadcast_quad(address + 4 * index, rows)
                totals[token] = self.by_register(name, I32, totals[token], weights, values)
        return totals


class Avx512Vnni(AvxVnni):
    register_bytes = 64
    float_tile = 12
    takes_panel_pairs = True

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.x86.avx512.pshuf.b.512", table, indices)
