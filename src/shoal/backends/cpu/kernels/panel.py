"""The inner product: one panel of 16 rows times a group of tokens.

Integer sums are exact and each token meets the blocks in the same order, so the shape of a tile changes no bit.
"""

from collections.abc import Callable, Sequence
from functools import partial

from shoal.backends.cpu.formats import BLOCK, PANEL, PLANES, WORD, FloatFormat, Format, IntegerFormat
from shoal.backends.cpu.kernels.unpack import Block, KeptBlock, PackedBlock, Panel, part_steps, widen
from shoal.backends.jit.code import F32, Value
from shoal.backends.jit.simd import Simd

_PREFETCH_AHEAD = 512  # bytes, in each stream

# Given the addresses of some tokens' records and their totals so far, gives the totals with one block added.
Adder = Callable[[Sequence[Value], Sequence[Value]], list[Value]]


def panel(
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
    weights, size = Panel(planes, plane_stride, rest), format.encoding.size
    tile = v.token_tile(format.largest) if isinstance(format, IntegerFormat) else v.float_tile

    # A few tokens: totals stay in registers, and weights go straight from memory to the multiplier.
    for count in v.cases(tokens, range(1, tile + 1)):
        running = [v.variable(v.zeros()) for _ in range(count)]
        for index in v.range(0, blocks):
            add = _open_block(v, format, weights, index, keep=False)
            addresses = [records + index * (count * size) + token * size for token in range(count)]
            for total, value in zip(running, add(addresses, [total.get() for total in running]), strict=True):
                total.set(value)
        for token, total in enumerate(running):
            v.store(totals + token * WORD, total.get())

    # Many tokens: each block is unpacked once and meets them a tile at a time.
    def add_tile(add: Adder, block_records: Value, start: Value, count: int) -> None:
        addresses = [block_records + start * size + token * size for token in range(count)]
        places = [totals + start * WORD + token * WORD for token in range(count)]
        for place, value in zip(places, add(addresses, [v.floats(place) for place in places]), strict=True):
            v.store(place, value)

    with v.when(tokens > tile):
        for place in v.range(totals, totals + tokens * WORD, WORD):
            v.store(place, v.zeros())
        whole = tokens // tile * tile
        for index in v.range(0, blocks):
            add, block_records = _open_block(v, format, weights, index, keep=True), records + index * tokens * size
            for start in v.range(0, whole, tile):
                add_tile(add, block_records, start, tile)
            for count in v.cases(tokens - whole, range(1, tile)):
                add_tile(add, block_records, whole, count)


def _open_block(v: Simd, format: Format, weights: Panel, index: Value, *, keep: bool) -> Adder:
    rest_bytes = format.rest_bytes(8) // 8
    for offset in range(_PREFETCH_AHEAD, _PREFETCH_AHEAD + format.plane_bytes, 64):
        for plane in range(PLANES):
            v.prefetch(weights.quarter(format, index, plane) + offset)
    for offset in range(_PREFETCH_AHEAD, _PREFETCH_AHEAD + rest_bytes, 64):
        v.prefetch(weights.rest + index * rest_bytes + offset)
    if isinstance(format, FloatFormat):
        return partial(_add_floats, v, format, weights, index)
    packed = PackedBlock(v, format, weights, index)
    return partial(_add_integers, v, format, KeptBlock(v, format, packed) if keep else packed)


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
    v: Simd, format: FloatFormat, panel: Panel, index: Value, records: Sequence[Value], before: Sequence[Value]
) -> list[Value]:
    totals, columns = [v.variable(total) for total in before], BLOCK // PLANES
    for plane in v.range(0, PLANES):
        for column in range(columns):
            weights = widen(v, format, panel.quarter(format, index, plane) + column * PANEL * format.bits // 8)
            for total, record in zip(totals, records, strict=True):
                total.set(v.fma(weights, v.load(record + plane * (4 * columns) + 4 * column, F32), total.get()))
    return [total.get() for total in totals]
