"""The SIMD layer on x86-64."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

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


class Amx(Avx512Vnni):
    """Adds Intel's eight tile registers. They are not renamed, so there are two *banks*, to be used in turn.

    A bank has a tile of activations, and a tile of int32 sums for each of two panels. The last two tiles hold weights.
    """

    tile_tokens = 16

    @contextmanager
    def tiles(self, tokens: Value) -> Iterator[None]:
        """Shapes the tiles for dot products of so many tokens, at most `tile_tokens`, over 32 columns."""
        row_bytes, weight_rows = [64, 64, 64, 64, 32, 32, 64, 64], [8, 8]
        config = self.scratch(64)
        self.store(config, self.constant(list(struct.pack("<B15x8H16x6x2B8x", 1, *row_bytes, *weight_rows)), I8))
        self.store(config + 48, tokens.to(I8).splat(6))
        self.intrinsic("llvm.x86.ldtilecfg", VOID, self._pointer(config))
        yield
        self.intrinsic("llvm.x86.tilerelease", VOID)  # or every context switch would save 8 kB more

    def multiply_tiles(self, bank: int, activations: Value, stride: int, panels: Sequence[Value], signed: bool) -> None:
        """Each token's dot products with two panels' rows, whose quads lie in consecutive lines at `panels`."""
        self._on_tiles("tileloadd64", [4 + bank], self._pointer(activations), self.constant(stride))
        for half, weights in enumerate(panels):
            self._on_tiles("tileloadd64", [6 + half], self._pointer(weights), self.constant(64))
            self._on_tiles("tilezero", [2 * bank + half])
            self._on_tiles("tdpbssd" if signed else "tdpbsud", [2 * bank + half, 4 + bank, 6 + half])

    def store_tiles(self, bank: int, out: Value) -> None:
        """Stores a bank's sums as [token][32 rows]."""
        for half in range(2):
            self._on_tiles("tilestored64", [2 * bank + half], self._pointer(out + 64 * half), self.constant(128))

    def _on_tiles(self, name: str, tiles: Sequence[int], *arguments: Value) -> None:
        self.intrinsic(f"llvm.x86.{name}", VOID, *(self.constant(tile, I8) for tile in tiles), *arguments)

    def _pointer(self, address: Value) -> Value:
        return Value(self.builder, self.pointer(address))
