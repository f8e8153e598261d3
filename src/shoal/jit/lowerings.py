"""The SIMD layer on x86-64 and on AArch64: one subclass of `Simd` for each instruction set."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from shoal.jit.code import I8, I16, I32, I64, VOID, Type, Value, concat, vector
from shoal.jit.simd import LANES, NativeSimd, QuadLoaders


class Avx2(NativeSimd):
    register_bytes = 32
    float_tile, integer_tile, streaming_tile, pair_tile, quad_tile = 6, 4, 4, 6, 4
    wide_tile = 4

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

    def dot_quads(self, total: Value, quads: Value, factors: Value, *, signed: bool) -> Value:
        unsigned, others = factors.splat(LANES).bitcast(I8), quads
        if signed:
            others = self.by_register("llvm.x86.avx2.psign.b", I8, unsigned, quads)
            unsigned = (0 - quads).where(quads < 0, quads)
        pairs = self.by_register("llvm.x86.avx2.pmadd.ub.sw", I16, unsigned, others)
        return total + self.by_register("llvm.x86.avx2.pmadd.wd", I32, pairs, pairs.coerce(1))

    def dot_pairs(self, total: Value, pairs: Value, factors: Value) -> Value:
        return total + self.by_register("llvm.x86.avx2.pmadd.wd", I32, pairs, factors.splat(LANES).bitcast(I16))

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.x86.avx2.pshuf.b", table, indices)

    def gather(self, table: Value, indices: Value, offset: int, kind: Type) -> Value:
        """In assembly, since gather instructions take twice as long, and LLVM's scalar code spills the indices."""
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
    quad_tile = wide_tile = 6

    def dot_products(
        self, quads: QuadLoaders, tokens: Sequence[Value], max_product: int | None, starts: Sequence[Value]
    ) -> list[Value]:
        rows = quads[0]().lanes // 4
        totals = [start.splat(rows) for start in starts]
        for index, load_quad in enumerate(quads):
            weights = load_quad() ^ -128 if max_product is None else load_quad()
            for token, address in enumerate(tokens):
                values = self.broadcast_quad(address + 4 * index, rows)
                totals[token] = self._vnni("vpdpbusd", totals[token], weights, values)
        return totals

    def dot_quads(self, total: Value, quads: Value, factors: Value, *, signed: bool) -> Value:
        values = factors.splat(LANES).bitcast(I8)
        return self._vnni("vpdpbusd", total, *((quads ^ -128, values) if signed else (values, quads)))

    def dot_pairs(self, total: Value, pairs: Value, factors: Value) -> Value:
        return self._vnni("vpdpwssd", total, pairs, factors.splat(LANES).bitcast(I16))

    def _vnni(self, instruction: str, total: Value, a: Value, b: Value) -> Value:
        return self.by_register(f"llvm.x86.avx512.{instruction}.{8 * self.register_bytes}", I32, total, a, b)


class Avx512Vnni(AvxVnni):
    register_bytes = 64
    float_tile, pair_tile, quad_tile = 12, 24, 24
    wide_tile = 6
    integer_tile = 3  # with a pair of panels in registers, a fourth token spills
    takes_panel_pairs = True

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.x86.avx512.pshuf.b.512", table, indices)


class Amx(Avx512Vnni):
    """Adds Intel's eight tile registers. They have no register renaming, so two *banks* are used in turn.

    A bank has a tile of activations, and a tile of int32 sums for each of two panels. The last two tiles hold weights.
    """

    tile_tokens = 16
    integer_tile, streaming_tile = 4, 8

    @contextmanager
    def tiles(self, tokens: Value) -> Iterator[None]:
        """Configure the tiles for dot products over 32 columns. `tokens` is at most `tile_tokens`."""
        row_bytes, weight_rows = [64, 64, 64, 64, 32, 32, 64, 64], [8, 8]
        config = self.scratch(64)
        self.store(config, self.constant(list(struct.pack("<B15x8H16x6x2B8x", 1, *row_bytes, *weight_rows)), I8))
        self.store(config + 48, tokens.to(I8).splat(6))
        self.intrinsic("llvm.x86.ldtilecfg", VOID, config.pointer())
        yield
        self.intrinsic("llvm.x86.tilerelease", VOID)  # or every context switch would save 8 kB more

    def multiply_tiles(self, bank: int, activations: Value, stride: int, panels: Sequence[Value], signed: bool) -> None:
        """Each token's dot products with two panels' rows, whose quads lie in consecutive lines at `panels`."""
        self._on_tiles("tileloadd64", [4 + bank], activations.pointer(), self.constant(stride))
        for half, weights in enumerate(panels):
            self._on_tiles("tileloadd64", [6 + half], weights.pointer(), self.constant(64))
            self._on_tiles("tilezero", [2 * bank + half])
            self._on_tiles("tdpbssd" if signed else "tdpbsud", [2 * bank + half, 4 + bank, 6 + half])

    def store_tiles(self, bank: int, out: Value) -> None:
        """Store a bank's sums as [token][32 rows]."""
        for half in range(2):
            self._on_tiles("tilestored64", [2 * bank + half], (out + 64 * half).pointer(), self.constant(128))

    def _on_tiles(self, name: str, tiles: Sequence[int], *arguments: Value) -> None:
        self.intrinsic(f"llvm.x86.{name}", VOID, *(self.constant(tile, I8) for tile in tiles), *arguments)


class Neon(NativeSimd):
    """AArch64 with the dot-product extension."""

    register_bytes = 16
    float_tile, integer_tile, streaming_tile, pair_tile, quad_tile = 6, 4, 4, 6, 6
    wide_tile = 4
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
                    totals[token] = self.dot(totals[token], weights, quad)
        return totals

    def dot(self, total: Value, weights: Value, values: Value) -> Value:
        return self.by_register("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, weights, values)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        return self.shuffle_table("llvm.aarch64.neon.tbl1.v16i8", table, indices)

    def pause(self) -> None:
        self.intrinsic("llvm.aarch64.hint", VOID, self.constant(1, I32))  # yield


class NeonI8mm(Neon):
    """With smmla, which multiplies two tokens by two rows over 8 columns: twice the products of an sdot.

    Reordering the weights for it costs what it saves on four tokens, so it is used only where tiles share a block.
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
        smmla = "llvm.aarch64.neon.smmla.v4i32.v16i8"
        pairs = [tokens[first : first + 2] for first in range(0, len(tokens), 2)]  # an odd token pairs with itself
        sums = [[self.constant(0, I32, LANES)] * 2 for _ in pairs]  # in each register, [token][row]
        for first in range(0, len(quads), 4):
            activations = [[self.load(pair[each] + 4 * first, I64, 2) for each in (0, -1)] for pair in pairs]
            for index in range(4):
                weights = quads[first + index]()
                for halves, (one, other) in zip(sums, activations, strict=True):
                    octets = concat([one.shuffle([index // 2, index // 2 + 2], other).bitcast(I8)] * 4)
                    halves[index % 2] = self.by_register(smmla, I32, halves[index % 2], octets, weights)
        totals = []
        for token, start in enumerate(starts):
            low, high = (half.bitcast(I64) for half in sums[token // 2])
            lanes = [register + token % 2 + side for register in range(0, 8, 2) for side in (0, 8)]
            totals.append(low.shuffle(lanes, high).bitcast(I32) + start)
        return totals
