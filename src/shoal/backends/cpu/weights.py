"""Lays a stage's matrices out in the order that a step reads them, and fills them from the checkpoint."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from shoal.backends.cpu import memory
from shoal.backends.cpu.formats import BLOCK, FORMATS, PANEL, Format, blocks_in
from shoal.backends.cpu.repack import repack
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.tensor import Tensor

_CHUNK_WEIGHTS = 1 << 19  # repacked at a time, so that the temporary arrays stay in the cache


@dataclass(frozen=True)
class Matrix:
    """A packed matrix. Its rows are padded to whole pairs of panels, which make a block of the next product."""

    format: Format
    blocks: int
    pairs: Bytes  # [pairs of panels, bytes]


def _pair_bytes(tensor: Tensor) -> int:
    return 2 * FORMATS[tensor.format].panel_bytes(blocks_in(tensor.columns))


def packed_size(tensor: Tensor) -> int:
    return blocks_in(tensor.rows) * _pair_bytes(tensor)


class Weights:
    """Space is handed out at once, from `capacity` bytes that are committed as they are written; `fill` writes them."""

    def __init__(self, capacity: int) -> None:
        self._memory = memory.allocate(capacity)
        self._used = 0
        self._placed: dict[tuple[Tensor, ...], Matrix] = {}
        self._unfilled: list[tuple[Tensor, Bytes]] = []

    def stacked(self, tensors: Sequence[Tensor]) -> Matrix:
        """One matrix with the rows of several that have the same format and columns."""
        key = tuple(tensors)
        if key not in self._placed:
            space = self._take(sum(blocks_in(tensor.rows) for tensor in tensors), _pair_bytes(tensors[0]))
            start = 0
            for tensor in tensors:
                self._unfilled.append((tensor, space[start:]))
                start += blocks_in(tensor.rows)
            self._placed[key] = Matrix(FORMATS[tensors[0].format], blocks_in(tensors[0].columns), space)
        return self._placed[key]

    def interleaved(self, first: Tensor, second: Tensor) -> list[Matrix]:
        """Two matrices of one shape, whose pairs of panels alternate in memory."""
        split = _pair_bytes(first)
        space = self._take(blocks_in(first.rows), split + _pair_bytes(second))
        halves = [(first, space[:, :split]), (second, space[:, split:])]
        self._unfilled += halves
        return [Matrix(FORMATS[tensor.format], blocks_in(tensor.columns), half) for tensor, half in halves]

    def fill(self, threads: int) -> None:
        chunks = []
        for tensor, space in self._unfilled:
            step = max(1, _CHUNK_WEIGHTS // (BLOCK * tensor.columns)) * BLOCK
            chunks += [(tensor, space, start, min(start + step, tensor.rows)) for start in range(0, tensor.rows, step)]
        with ThreadPoolExecutor(threads, "shoal-repack") as pool:
            list(pool.map(lambda chunk: _fill(*chunk), chunks))
        self._unfilled.clear()

    def _take(self, pairs: int, pair_bytes: int) -> Bytes:
        start, self._used = self._used, self._used + pairs * pair_bytes
        return self._memory[start : self._used].reshape(pairs, pair_bytes)


def _fill(tensor: Tensor, space: Bytes, start: int, stop: int) -> None:
    pairs = blocks_in(stop - start)
    panels = repack(tensor.read(start, stop), FORMATS[tensor.format], pairs * BLOCK // PANEL)
    space[start // BLOCK : start // BLOCK + pairs] = panels.reshape(pairs, -1)
