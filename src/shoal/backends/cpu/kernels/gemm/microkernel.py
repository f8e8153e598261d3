"""The inner product: a pair of panels, of 16 rows each, times a group of tokens.

Integer sums are exact and each token meets the blocks in the same order, so the shape of a tile changes no bit.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from shoal.backends.cpu.formats import BLOCK, PANEL, PLANES, WORD, FloatFormat, Format, IntegerFormat
from shoal.backends.cpu.kernels.gemm.unpack import Block, KeptBlock, PackedBlock, PairedBlock, Panel, part_steps, widen
from shoal.backends.jit.code import F32, Value, joined
from shoal.backends.jit.simd import Simd

TOTAL = 2 * WORD  # bytes of one token's totals

# Given the addresses of some tokens' records and their totals so far, gives the totals with one block added.
Adder = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


def pair(
    v: Simd,
    planes: Value,
    plane_stride: Value,
    rest: Value,
    blocks: Value,
    records: Value,
    tokens: Value,
    totals: Value,
    *,
    format: Format,
) -> None:
    """totals[token][row] = weights x records, where records lie as [block][token]."""
    tile, size = v.integer_tile if isinstance(format, IntegerFormat) else v.float_tile, format.encoding.size
    few = 2 * tile if v.pairs_panels and isinstance(format, IntegerFormat) else tile

    def panel(half: Value | int) -> Panel:
        rest_bytes = blocks // 8 * format.rest_bytes(8) + blocks % 8 * format.rest_bytes(1)
        return Panel(planes + blocks * format.plane_bytes * half, plane_stride, rest + rest_bytes * half)

    def halves() -> Iterator[tuple[Panel, Value]]:
        return ((panel(half), totals + half * WORD) for half in v.range(0, 2))

    # A few tokens: totals stay in registers, and weights go straight from memory to the multiplier.
    for weights, out in halves():
        for count in v.cases(tokens, range(1, few + 1)):
            running = [v.variable(v.zeros()) for _ in range(count)]
            for index in v.range(0, blocks):
                _prefetch(v, format, weights, index, v.prefetch_ahead)
                add = _open_block(v, format, [weights], index, keep=False)
                addresses = [records + index * (count * size) + token * size for token in range(count)]
                for total, value in zip(running, add(addresses, [total.get() for total in running]), strict=True):
                    total.set(value)
            for token, total in enumerate(running):
                v.store(out + token * TOTAL, total.get())

    # Many tokens: each block is unpacked once and meets them a tile at a time.
    def add_tile(add: Adder, block_records: Value, out: Value, start: Value, count: int) -> None:
        addresses = [block_records + start * size + token * size for token in range(count)]
        places = [out + start * TOTAL + token * TOTAL for token in range(count)]
        before = [v.load_f32(place, PANEL * (1 + v.pairs_panels)) for place in places]
        for place, value in zip(places, add(addresses, before), strict=True):
            v.store(place, value)

    def sweep(panels: Sequence[Panel], out: Value, coming: Sequence[Panel], ahead: int) -> None:
        whole = tokens // tile * tile
        for index in v.range(0, blocks):
            for weights in coming:
                _prefetch(v, format, weights, index, ahead)
            add, block_records = _open_block(v, format, panels, index, keep=True), records + index * tokens * size
            for start in v.range(0, whole, tile):
                add_tile(add, block_records, out, start, tile)
            for count in v.cases(tokens - whole, range(1, tile)):
                add_tile(add, block_records, out, whole, count)

    with v.when(tokens > few):
        for place in v.range(totals, totals + tokens * TOTAL, WORD):
            v.store(place, v.zeros())
        if v.pairs_panels:
            sweep([panel(0), panel(1)], totals, [panel(2), panel(3)], 0)
        else:
            for weights, out in halves():
                sweep([weights], out, [weights], v.prefetch_ahead)


def _prefetch(v: Simd, format: Format, weights: Panel, index: Value, ahead: int) -> None:
    rest_bytes = format.rest_bytes(8) // 8
    for offset in range(ahead, ahead + format.plane_bytes, 64):
        for plane in range(PLANES):
            v.prefetch(weights.quarter(format, index, plane) + offset)
    for offset in range(ahead, ahead + rest_bytes, 64):
        v.prefetch(weights.rest + index * rest_bytes + offset)


def _open_block(v: Simd, format: Format, panels: Sequence[Panel], index: Value, *, keep: bool) -> Adder:
    if isinstance(format, FloatFormat):
        return partial(_add_floats, v, format, panels, index)
    packed = [PackedBlock(v, format, weights, index) for weights in panels]
    if len(packed) > 1:
        return partial(_add_integers, v, format, PairedBlock(format, packed))
    return partial(_add_integers, v, format, KeptBlock(v, format, packed[0]) if keep else packed[0])


def _add_integers(
    v: Simd, format: IntegerFormat, block: Block, records: Sequence[Value], before: Sequence[Value]
) -> list[Value]:
    totals = list(before)
    for part in range(format.parts):
        corrections = [record + (BLOCK + 4 + 4 * part) for record in records]
        values = [record + part * format.part for record in records]
        sums = v.dots(part_steps(block, format, part), values, format.largest, corrections)
        scale = block.scale(part)
        minimum = block.minimum(part) if format.has_minimum else None
        for token, (record, correction) in enumerate(zip(records, corrections, strict=True)):
            product, token_scale = sums[token].to(F32), v.load(record + BLOCK, F32)
            product = v.fma(product, token_scale, v.load(correction, F32)) if format.zero else product * token_scale
            totals[token] = v.fma(product, scale, totals[token])
            if minimum is not None:
                totals[token] = v.fma(minimum, v.load(correction, F32), totals[token])
    return totals


def _add_floats(
    v: Simd,
    format: FloatFormat,
    panels: Sequence[Panel],
    index: Value,
    records: Sequence[Value],
    before: Sequence[Value],
) -> list[Value]:
    totals, columns = [v.variable(total) for total in before], BLOCK // PLANES
    for plane in v.range(0, PLANES):
        for column in range(columns):
            offset = column * PANEL * format.bits // 8
            weights = joined([widen(v, format, panel.quarter(format, index, plane) + offset) for panel in panels])
            for total, record in zip(totals, records, strict=True):
                total.set(v.fma(weights, v.load(record + plane * (4 * columns) + 4 * column, F32), total.get()))
    return [total.get() for total in totals]
