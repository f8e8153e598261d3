"""The matmul microkernel: a pair of panels, of 16 weight rows each, times a group of tokens.

Integer sums are exact and each token takes the blocks in the same order, so the tile shape doesn't affect the result.
An integer sum starts from the bits of the float 1.5 x 2**23. It therefore ends as the bits of that float plus the sum,
and needs no conversion. Every lowering scales its sums in `_add_sums`, and so gives the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from shoal.backends.cpu.kernels.unpack import (
    BlockFactors,
    PackedBlock,
    PairedBlock,
    Panel,
    UnpackedBlock,
    WeightBlock,
    load_float_weights,
    packed_block,
    prefetch,
    quad_loaders,
)
from shoal.backends.packing.formats import (
    BLOCK,
    CORRECTIONS,
    LINE,
    PANEL,
    PLANES,
    FloatFormat,
    Format,
    IntegerFormat,
    WideFormat,
)
from shoal.jit.code import F32, I16, I32, Value, concat
from shoal.jit.lowerings import Amx
from shoal.jit.simd import ROUNDING_MAGIC_BITS, Simd

# Takes the addresses of some tokens' activation blocks and their totals so far, and adds one weight block's products.
BlockAccumulator = Callable[[Sequence[Value], Sequence[Value]], list[Value]]

TOTALS_BYTES = 2 * LINE  # one token's 32 float32 totals

# For AMX
_STRIP = 4  # blocks; a strip of 8 takes up to 1.7 times as long
_SUMS_BYTES = Amx.tile_tokens * TOTALS_BYTES  # of one block
_QUADS_BYTES = 8 * LINE  # of one panel's block
_UNPACKED_BYTES = 2 * _QUADS_BYTES + 2 * TOTALS_BYTES


def multiply_panel_pair(
    v: Simd,
    planes: Value,
    plane_stride: Value,
    metadata: Value,
    blocks: Value,
    activations: Value,
    tokens: Value,
    totals: Value,
    *,
    format: Format,
) -> None:
    """totals[token][row] = weights x activations, where the activations are laid out as [block][token]."""
    tile = v.integer_tile if isinstance(format, IntegerFormat) else v.float_tile
    tile = v.wide_tile if isinstance(format, WideFormat) else tile
    block_bytes = format.activation_format.block_bytes
    max_in_registers = v.streaming_tile if isinstance(format, IntegerFormat) else tile

    def panel(half: Value | int) -> Panel:
        unit = format.super_block_blocks if isinstance(format, IntegerFormat) else 1
        metadata_bytes = blocks // unit * format.metadata_bytes(unit)
        return Panel(planes + blocks * format.plane_bytes * half, plane_stride, metadata + metadata_bytes * half)

    def both_panels() -> Iterator[tuple[Panel, Value]]:
        return ((panel(half), totals + half * LINE) for half in v.range(0, 2))

    # A few tokens: totals stay in registers, and weights go straight from memory to the multiplier.
    for weights, out in both_panels():
        for count in v.switch(tokens, range(1, max_in_registers + 1)):
            running = [v.variable(v.zeros()) for _ in range(count)]
            for index in v.range(0, blocks):
                prefetch(v, format, weights, index, v.prefetch_distance)
                accumulate = _block_accumulator(v, format, [weights], index, unpack_once=False)
                addresses = [
                    activations + index * (count * block_bytes) + token * block_bytes for token in range(count)
                ]
                updated = accumulate(addresses, [total.get() for total in running])
                for total, value in zip(running, updated, strict=True):
                    total.set(value)
            for token, total in enumerate(running):
                v.store(out + token * TOTALS_BYTES, total.get())

    # Many tokens: each block is unpacked once, and multiplied with one tile of tokens after another.
    def accumulate_tile(
        accumulate: BlockAccumulator, block_activations: Value, out: Value, start: Value, count: int
    ) -> None:
        addresses = [block_activations + start * block_bytes + token * block_bytes for token in range(count)]
        totals_at = [out + start * TOTALS_BYTES + token * TOTALS_BYTES for token in range(count)]
        before = [v.load_f32(total_at, 2 * PANEL if v.takes_panel_pairs else PANEL) for total_at in totals_at]
        for total_at, value in zip(totals_at, accumulate(addresses, before), strict=True):
            v.store(total_at, value)

    def sweep(panels: Sequence[Panel], out: Value, prefetched: Sequence[Panel], distance: int) -> None:
        tiled_tokens = tokens // tile * tile
        for index in v.range(0, blocks):
            for weights in prefetched:
                prefetch(v, format, weights, index, distance)
            accumulate = _block_accumulator(v, format, panels, index, unpack_once=True)
            block_activations = activations + index * tokens * block_bytes
            for start in v.range(0, tiled_tokens, tile):
                accumulate_tile(accumulate, block_activations, out, start, tile)
            for count in v.switch(tokens - tiled_tokens, range(1, tile)):
                accumulate_tile(accumulate, block_activations, out, tiled_tokens, count)

    with v.when(tokens > max_in_registers):
        for total_at in v.range(totals, totals + tokens * TOTALS_BYTES, LINE):
            v.store(total_at, v.zeros())
        if isinstance(v, Amx) and isinstance(format, IntegerFormat) and _suits_tiles(format):
            _multiply_in_tiles(v, format, [panel(half) for half in range(4)], blocks, activations, tokens, totals)
        elif v.takes_panel_pairs:
            sweep([panel(0), panel(1)], totals, [panel(2), panel(3)], 0)
        else:
            for weights, out in both_panels():
                sweep([weights], out, [weights], v.prefetch_distance)


def _block_accumulator(
    v: Simd, format: Format, panels: Sequence[Panel], index: Value, *, unpack_once: bool
) -> BlockAccumulator:
    if isinstance(format, FloatFormat):
        return partial(_accumulate_floats, v, format, panels, index)
    if isinstance(format, WideFormat):
        return partial(_accumulate_wide, v, format, panels, index)
    packed = [packed_block(v, format, weights, index) for weights in panels]
    if len(packed) > 1:
        return partial(_accumulate_integers, v, format, PairedBlock(format, packed))
    return partial(_accumulate_integers, v, format, UnpackedBlock(v, format, packed[0]) if unpack_once else packed[0])


def _accumulate_integers(
    v: Simd, format: IntegerFormat, block: WeightBlock, activations: Sequence[Value], before: Sequence[Value]
) -> list[Value]:
    totals, max_product = list(before), format.max_code and format.max_code * format.largest_activation
    dot_products = v.arranged_dot_products if isinstance(block, UnpackedBlock) else v.dot_products
    for sub_block in range(format.sub_blocks):
        values = [activation_block + sub_block * format.sub_block_columns for activation_block in activations]
        starts = _sum_starts(v, format, sub_block, activations, offsets_signed=v.offsets_signed_weights)
        sums = dot_products(quad_loaders(block, format, sub_block), values, max_product, starts)
        totals = _add_sums(v, format, block, sub_block, activations, sums, totals)
    return totals


def _accumulate_floats(
    v: Simd,
    format: FloatFormat,
    panels: Sequence[Panel],
    index: Value,
    activations: Sequence[Value],
    before: Sequence[Value],
) -> list[Value]:
    totals, columns = [v.variable(total) for total in before], BLOCK // PLANES
    for plane in v.range(0, PLANES):
        for column in range(columns):
            offset = column * PANEL * format.bits // 8
            weights = concat(
                [load_float_weights(v, format, panel.quarter(format, index, plane) + offset) for panel in panels]
            )
            for total, activation_block in zip(totals, activations, strict=True):
                x = v.load(activation_block + plane * (4 * columns) + 4 * column, F32)
                total.set(v.fma(weights, x, total.get()))
    return [total.get() for total in totals]


def _accumulate_wide(
    v: Simd,
    format: WideFormat,
    panels: Sequence[Panel],
    index: Value,
    activations: Sequence[Value],
    before: Sequence[Value],
) -> list[Value]:
    sums = [[v.constant(0, I32, PANEL)] * len(panels) for _ in activations]
    for line in range(BLOCK // 2):
        plane, within = divmod(line * LINE, format.plane_bytes)
        weights = [v.load(panel.quarter(format, index, plane) + within, I16, 2 * PANEL) for panel in panels]
        for own, activation_block in zip(sums, activations, strict=True):
            factors = v.load(activation_block + 4 * line, I32)
            own[:] = [v.dot_pairs(total, pairs, factors) for total, pairs in zip(own, weights, strict=True)]
    scales = concat([v.load_f32(panel.metadata + index * LINE) for panel in panels])
    return [
        v.fma(concat(own).to(F32) * scales, v.load(activation_block + 2 * BLOCK, F32), total)
        for own, activation_block, total in zip(sums, activations, before, strict=True)
    ]


def _sum_starts(
    v: Simd, format: IntegerFormat, sub_block: int, activations: Sequence[Value], *, offsets_signed: bool
) -> list[Value]:
    """What each token's integer sums start from. `offsets_signed` says that 128 is added to signed weights."""
    is_offset = offsets_signed if format.max_code is None else not format.activation_format.sum_factor
    corrections = [activation_block + (CORRECTIONS + 4 * sub_block) for activation_block in activations]
    return [v.load(at, I32) if is_offset else v.constant(ROUNDING_MAGIC_BITS, I32) for at in corrections]


def _add_sums(
    v: Simd,
    format: IntegerFormat,
    block: BlockFactors,
    sub_block: int,
    activations: Sequence[Value],
    sums: Sequence[Value],
    before: Sequence[Value],
) -> list[Value]:
    """Each token's totals, with its sums scaled and added."""
    totals, scale = list(before), block.scale(sub_block)
    minimum = block.minimum(sub_block) if format.has_minimum else None
    for token, activation_block in enumerate(activations):
        correction = activation_block + (CORRECTIONS + 4 * sub_block)
        token_scale, magic_offset = (v.load(activation_block + at, F32) for at in (BLOCK, BLOCK + 4))
        product = v.scale_sums(sums[token], token_scale, magic_offset)
        if format.zero_point % 1:
            product += v.load(correction, F32)
        totals[token] = v.fma(product, scale, totals[token])
        if minimum is not None:
            totals[token] = v.fma(minimum, v.load(correction, F32), totals[token])
    return totals


def _suits_tiles(format: IntegerFormat) -> bool:
    """Whether AMX beats VNNI. It doesn't if a block has two scales, or with 8-bit weights, which wait on memory."""
    return format.sub_blocks == 1 and format.bits < 8


@dataclass(frozen=True)
class _UnpackedPair:
    """Two panels' blocks on the stack: the quads of each, the scales of both, and the minimums of both."""

    v: Amx
    address: Value

    def fill(self, half: int, packed: PackedBlock, factors: int) -> None:
        for quad in range(8):
            self.v.store(self.quads(half) + quad * LINE, packed.quad(quad))
        for which, read in enumerate((packed.scale, packed.minimum)[:factors]):
            self.v.store(self.address + (2 * _QUADS_BYTES + which * TOTALS_BYTES + half * LINE), read(0))

    def quads(self, half: int) -> Value:
        return self.address + half * _QUADS_BYTES

    def scale(self, sub_block: int) -> Value:
        return self.v.load_f32(self.address + 2 * _QUADS_BYTES, BLOCK)

    def minimum(self, sub_block: int) -> Value:
        return self.v.load_f32(self.address + (2 * _QUADS_BYTES + TOTALS_BYTES), BLOCK)


def _multiply_in_tiles(
    v: Amx,
    format: IntegerFormat,
    panels: Sequence[Panel],
    blocks: Value,
    activations: Value,
    tokens: Value,
    totals: Value,
) -> None:
    """The path for many tokens under AMX. It adds the first two panels' products to `totals`, and prefetches the rest.

    Every block has its own scales, so a tile's sums can't carry over to the next block. They go to the stack, and
    vector instructions scale them as in any lowering. A *strip* of blocks goes through each phase in turn, which hides
    the tiles' latency.
    """
    block_bytes = format.activation_format.block_bytes
    two_strips, sums = v.scratch(2 * _STRIP * _UNPACKED_BYTES), v.scratch(_STRIP * _SUMS_BYTES)

    def unpacked(block: Value) -> _UnpackedPair:
        return _UnpackedPair(v, two_strips + block % (2 * _STRIP) * _UNPACKED_BYTES)

    def activations_at(block: Value, token: Value) -> Value:
        return activations + (block * tokens + token) * block_bytes

    def unpack(first: Value) -> None:
        for block in v.range(first, (first + _STRIP).at_most(blocks)):
            for half in range(2):
                unpacked(block).fill(half, packed_block(v, format, panels[half], block), format.factors)

    def multiply(first: Value, token: Value) -> None:
        """Multiply a strip, storing one bank while the other multiplies. A short strip repeats its last block."""
        for index in range(_STRIP + 1):
            if index < _STRIP:
                block = (first + index).at_most(blocks - 1)
                for panel in panels[2:]:
                    prefetch(v, format, panel, block, 0, level=2)
                weights, is_signed = [unpacked(block).quads(half) for half in range(2)], format.max_code is None
                v.multiply_tiles(index % 2, activations_at(block, token), block_bytes, weights, signed=is_signed)
            if index:
                v.store_tiles((index - 1) % 2, sums + (index - 1) * _SUMS_BYTES)

    def scale(first: Value, token: Value, count: int, token_sums: Value, next_tile: Value) -> None:
        """Scale a strip's sums for `count` tokens, and prefetch the activations that are `next_tile` bytes ahead."""
        totals_at = [totals + token * TOTALS_BYTES + each * TOTALS_BYTES for each in range(count)]
        running = [v.variable(v.load_f32(at, BLOCK)) for at in totals_at]
        # LLVM would otherwise multiply out each address in the loop.
        cursors = [v.variable(at) for at in (activations_at(first, token), token_sums, unpacked(first).address)]
        for _ in v.range(first, (first + _STRIP).at_most(blocks)):
            values, stored, factors = (cursor.get() for cursor in cursors)
            for offset in range(0, count * block_bytes, LINE):
                v.prefetch(values + next_tile + offset)
            addresses = [values + each * block_bytes for each in range(count)]
            starts = _sum_starts(v, format, 0, addresses, offsets_signed=False)
            whole = [v.load(stored + each * TOTALS_BYTES, I32, BLOCK) + start for each, start in enumerate(starts)]
            before = [total.get() for total in running]
            after = _add_sums(v, format, _UnpackedPair(v, factors), 0, addresses, whole, before)
            moved = [values + tokens * block_bytes, stored + _SUMS_BYTES, factors + _UNPACKED_BYTES]
            for variable, value in zip([*running, *cursors], [*after, *moved], strict=True):
                variable.set(value)
        for at, total in zip(totals_at, running, strict=True):
            v.store(at, total.get())

    tile_count = (tokens + (v.tile_tokens - 1)) // v.tile_tokens
    tile_tokens = (tokens + tile_count - 1) // tile_count
    with v.tiles(tile_tokens):
        unpack(v.integer(0))
        for first in v.range(0, blocks, _STRIP):
            for tile in v.range(0, tile_count):
                start, end = tile * tile_tokens, ((tile + 1) * tile_tokens).at_most(tokens)
                tile_start = end - tile_tokens  # the last tile overlaps the one before, to stay within the tokens
                multiply(first, tile_start)
                with v.when(tile.equals(0)):
                    unpack(first + _STRIP)
                next_tile = tile_tokens.where(end < tokens, _STRIP * tokens - tile_start) * block_bytes
                for token in v.range(start, end, v.integer_tile):
                    for count in v.switch((end - token).at_most(v.integer_tile), range(1, v.integer_tile + 1)):
                        scale(first, token, count, sums + (token - tile_start) * TOTALS_BYTES, next_tile)
