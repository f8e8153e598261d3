"""The inner product: one panel of 16 rows times a group of tokens.

Integer sums are exact and each token meets the blocks in the same order, so the shape of a tile changes no bit.
"""

from collections.abc import Sequence

from shoal.backends.cpu.formats import BLOCK, PANEL, WORD, FloatFormat, Format, IntegerFormat
from shoal.backends.cpu.jit.code import F32, Value
from shoal.backends.cpu.jit.simd import Simd
from shoal.backends.cpu.kernels.unpack import Block, KeptBlock, PackedBlock, part_steps, widen

_PREFETCH_AHEAD = 2048  # bytes


def panel(v: Simd, weights: Value, records: Value, totals: Value, tokens: Value, blocks: Value, *, format: Format) -> None:
    """totals[token][row] = weights x records, where records lie as [block][token]."""
    tile = v.token_tile(format.largest) if isinstance(format, IntegerFormat) else v.float_tile
    size = format.encoding.size

    # A few tokens: totals stay in registers, and weights go straight from memory to the multiplier.
    for count in v.cases(tokens, range(1, tile + 1)):
        running = [v.variable(v.zeros()) for _ in range(count)]
        for index in v.range(0, blocks):
            _prefetch(v, format, weights, index)
            addresses = [records + index * (count * size) + token * size for token in range(count)]
            before = [total.get() for total in running]
            if isinstance(format, IntegerFormat):
                after = _add_integers(v, format, PackedBlock(v, format, weights, index), addresses, before)
            else:
                after = _add_floats(v, format, weights + index * format.panel_bytes(1), addresses, before)
            for total, value in zip(running, after, strict=True):
                total.set(value)
        for token, total in enumerate(running):
            v.store(totals + token * WORD, total.get())

    # Many tokens: each block is unpacked once and meets them a tile at a time.
    with v.when(tokens > tile):
        for place in v.range(totals, totals + tokens * WORD, WORD):
            v.store(place, v.zeros())
        whole = tokens // tile * tile
        for index in v.range(0, blocks):
            _prefetch(v, format, weights, index)
            if isinstance(format, IntegerFormat):
                block: Block | Value = KeptBlock(v, format, PackedBlock(v, format, weights, index))
            else:
                block = weights + index * format.panel_bytes(1)
            first_record = records + index * tokens * size
            for start in v.range(0, whole, tile):
                _add_tile(v, format, block, first_record + start * size, totals + start * WORD, tile)
            for count in v.cases(tokens - whole, range(1, tile)):
                _add_tile(v, format, block, first_record + whole * size, totals + whole * WORD, count)


def _prefetch(v: Simd, format: Format, weights: Value, index: Value) -> None:
    step = format.panel_bytes(8) // 8
    ahead = weights + index * step
    for offset in range(0, step, 64):
        v.prefetch(ahead + (_PREFETCH_AHEAD + offset))


def _add_tile(v: Simd, format: Format, block: Block | Value, records: Value, totals: Value, count: int) -> None:
    addresses = [records + token * format.encoding.size for token in range(count)]
    before = [v.floats(totals + token * WORD) for token in range(count)]
    if isinstance(format, IntegerFormat):
        after = _add_integers(v, format, block, addresses, before)
    else:
        after = _add_floats(v, format, block, addresses, before)
    for token, value in enumerate(after):
        v.store(totals + token * WORD, value)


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
    v: Simd, format: FloatFormat, block: Value, records: Sequence[Value], before: Sequence[Value]
) -> list[Value]:
    totals = [v.variable(total) for total in before]
    for first in v.range(0, BLOCK, 4):
        for column in (first + offset for offset in range(4)):
            weights = widen(v, format, block + column * (PANEL * format.bits // 8))
            for total, record in zip(totals, records, strict=True):
                total.set(v.fma(weights, v.load(record + column * 4, F32), total.get()))
    return [total.get() for total in totals]
