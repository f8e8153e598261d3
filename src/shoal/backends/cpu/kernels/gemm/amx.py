"""The microkernel for many tokens under AMX.

Every block has its own scales, so a tile's sums can't run on from one to the next. They go to the stack, and vector
instructions scale them as in any lowering. A *strip* of blocks goes through each phase in turn, which hides the tiles'
latency.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.backends.cpu.formats import BLOCK, LINE, IntegerFormat
from shoal.backends.cpu.kernels.gemm.totals import TOTALS_BYTES, add_sums, sum_starts
from shoal.backends.cpu.kernels.gemm.unpack import PackedBlock, Panel, packed_block, prefetch
from shoal.backends.jit.code import I32, Value
from shoal.backends.jit.lowerings import Amx

_STRIP = 4  # blocks; twice as many take up to 1.7 times as long
_SUMS_BYTES = Amx.tile_tokens * TOTALS_BYTES  # of one block
_QUADS_BYTES = 8 * LINE  # of one panel's block
_UNPACKED_BYTES = 2 * _QUADS_BYTES + 2 * TOTALS_BYTES


def suits_tiles(format: IntegerFormat) -> bool:
    """VNNI is faster where a block has two scales, or where weights of 8 bits wait on memory."""
    return format.sub_blocks == 1 and format.bits < 8


@dataclass(frozen=True)
class _UnpackedPair:
    """Two panels' blocks on the stack: the quads of each, the scales of both, and the minimums of both."""

    v: Amx
    address: Value

    def fill(self, half: int, packed: PackedBlock, *, has_minimum: bool) -> None:
        for quad in range(8):
            self.v.store(self.quads(half) + quad * LINE, packed.quad(quad))
        for which, read in enumerate((packed.scale, packed.minimum)[: 1 + has_minimum]):
            self.v.store(self.address + (2 * _QUADS_BYTES + which * TOTALS_BYTES + half * LINE), read(0))

    def quads(self, half: int) -> Value:
        return self.address + half * _QUADS_BYTES

    def scale(self, sub_block: int) -> Value:
        return self.v.load_f32(self.address + 2 * _QUADS_BYTES, BLOCK)

    def minimum(self, sub_block: int) -> Value:
        return self.v.load_f32(self.address + (2 * _QUADS_BYTES + TOTALS_BYTES), BLOCK)


def multiply_in_tiles(
    v: Amx,
    format: IntegerFormat,
    panels: Sequence[Panel],
    blocks: Value,
    activations: Value,
    tokens: Value,
    totals: Value,
) -> None:
    """Adds the first two panels' products to `totals`, and prefetches the other two."""
    block_bytes = format.activation_format.block_bytes
    two_strips, sums = v.scratch(2 * _STRIP * _UNPACKED_BYTES), v.scratch(_STRIP * _SUMS_BYTES)

    def unpacked(block: Value) -> _UnpackedPair:
        return _UnpackedPair(v, two_strips + block % (2 * _STRIP) * _UNPACKED_BYTES)

    def activations_at(block: Value, token: Value) -> Value:
        return activations + (block * tokens + token) * block_bytes

    def unpack(first: Value) -> None:
        for block in v.range(first, (first + _STRIP).at_most(blocks)):
            for half in range(2):
                unpacked(block).fill(half, packed_block(v, format, panels[half], block), has_minimum=format.has_minimum)

    def multiply(first: Value, token: Value) -> None:
        """One bank is stored while the other multiplies. A short strip repeats its last block."""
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
        """The totals of `count` tokens stay in registers. The next tile's activations lie `next_tile` bytes on."""
        totals_at = [totals + token * TOTALS_BYTES + each * TOTALS_BYTES for each in range(count)]
        running = [v.variable(v.load_f32(at, BLOCK)) for at in totals_at]
        # LLVM would otherwise multiply out each address in the loop.
        cursors = [v.variable(at) for at in (activations_at(first, token), token_sums, unpacked(first).address)]
        for _ in v.range(first, (first + _STRIP).at_most(blocks)):
            values, stored, factors = (cursor.get() for cursor in cursors)
            for offset in range(0, count * block_bytes, LINE):
                v.prefetch(values + next_tile + offset)
            addresses = [values + each * block_bytes for each in range(count)]
            starts = sum_starts(v, format, 0, addresses, offsets_signed=False)
            whole = [v.load(stored + each * TOTALS_BYTES, I32, BLOCK) + start for each, start in enumerate(starts)]
            before = [total.get() for total in running]
            after = add_sums(v, format, _UnpackedPair(v, factors), 0, addresses, whole, before)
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
                tile_start = end - tile_tokens  # the last tile overlaps the one before, so as to read no further
                multiply(first, tile_start)
                with v.when(tile.equals(0)):
                    unpack(first + _STRIP)
                next_tile = tile_tokens.where(end < tokens, _STRIP * tokens - tile_start) * block_bytes
                for token in v.range(start, end, v.integer_tile):
                    for count in v.switch((end - token).at_most(v.integer_tile), range(1, v.integer_tile + 1)):
                        scale(first, token, count, sums + (token - tile_start) * TOTALS_BYTES, next_tile)
