"""Turns a sub-block's integer sums into float totals. Every lowering does that here, and so gives the same bits.

A sum starts from the bits of 1.5 x 2**23, so it ends as the bits of that float plus the sum, and needs no conversion.
"""

from collections.abc import Sequence

from shoal.backends.cpu.formats import BLOCK, CORRECTIONS, LINE, IntegerFormat
from shoal.backends.cpu.kernels.gemm.unpack import BlockFactors
from shoal.backends.jit.code import F32, I32, Value
from shoal.backends.jit.simd import ROUNDING_MAGIC_BITS, Simd

TOTALS_BYTES = 2 * LINE  # one token's 32 float32 totals


def sum_starts(
    v: Simd, format: IntegerFormat, sub_block: int, activations: Sequence[Value], *, offsets_signed: bool
) -> list[Value]:
    """What each token's sums start from. `offsets_signed` says that signed weights are multiplied plus 128."""
    is_offset = offsets_signed if format.max_code is None else not format.activation_format.sum_factor
    corrections = [activation_block + (CORRECTIONS + 4 * sub_block) for activation_block in activations]
    return [v.load(at, I32) if is_offset else v.constant(ROUNDING_MAGIC_BITS, I32) for at in corrections]


def add_sums(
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
        token_scale, less_magic = (v.load(activation_block + at, F32) for at in (BLOCK, BLOCK + 4))
        product = v.scale_sums(sums[token], token_scale, less_magic)
        if format.zero_point % 1:
            product += v.load(correction, F32)
        totals[token] = v.fma(product, scale, totals[token])
        if minimum is not None:
            totals[token] = v.fma(minimum, v.load(correction, F32), totals[token])
    return totals
