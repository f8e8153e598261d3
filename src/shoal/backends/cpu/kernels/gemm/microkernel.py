"""The matmul microkernel: a pair of panels, of 16 weight rows each, times a group of tokens.

Integer sums are exact and each token takes the blocks in the same order, so the tile shape doesn't affect the result.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from shoal.backends.cpu.formats import BLOCK, LINE, PANEL, PLANES, FloatFormat, Format, IntegerFormat
from shoal.backends.cpu.kernels.gemm.amx import multiply_in_tiles, suits_tiles
from shoal.backends.cpu.kernels.gemm.totals import TOTALS_BYTES, add_sums, sum_starts
from shoal.backends.cpu.kernels.gemm.unpack import (
    PairedBlock,
    Panel,
    UnpackedBlock,
    WeightBlock,
    load_float_weights,
    packed_block,
    prefetch,
    quad_loaders,
)
from shoal.backends.jit.code import F32, Value, concat
from shoal.backends.jit.lowerings import Amx
from shoal.backends.jit.simd import Simd

# Takes the addresses of some tokens' activation blocks and their totals so far, and adds one weight block's products.
BlockAccumulator = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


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
    """totals[token][row] = weights x activations, where the activations lie as [block][token]."""
    tile = v.integer_tile if isinstance(format, IntegerFormat) else v.float_tile
    block_bytes = format.activation_format.block_bytes
    most_in_registers = 2 * tile if v.takes_panel_pairs and isinstance(format, IntegerFormat) else tile

    def panel(half: Value | int) -> Panel:
        metadata_bytes = blocks // 8 * format.metadata_bytes(8) + blocks % 8 * format.metadata_bytes(1)
        return Panel(planes + blocks * format.plane_bytes * half, plane_stride, metadata + metadata_bytes * half)

    def both_panels() -> Iterator[tuple[Panel, Value]]:
        return ((panel(half), totals + half * LINE) for half in v.range(0, 2))

    # A few tokens: totals stay in registers, and weights go straight from memory to the multiplier.
    for weights, out in both_panels():
        for count in v.switch(tokens, range(1, most_in_registers + 1)):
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
        before = [v.load_f32(total_at, PANEL * (1 + v.takes_panel_pairs)) for total_at in totals_at]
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

    with v.when(tokens > most_in_registers):
        for total_at in v.range(totals, totals + tokens * TOTALS_BYTES, LINE):
            v.store(total_at, v.zeros())
        if isinstance(v, Amx) and isinstance(format, IntegerFormat) and suits_tiles(format):
            multiply_in_tiles(v, format, [panel(half) for half in range(4)], blocks, activations, tokens, totals)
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
        starts = sum_starts(v, format, sub_block, activations, offsets_signed=v.offsets_signed_weights)
        sums = dot_products(quad_loaders(block, format, sub_block), values, max_product, starts)
        totals = add_sums(v, format, block, sub_block, activations, sums, totals)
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
