"""Lays a stage's matrices out in the order that a step reads them, and fills them from the checkpoint."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from shoal.backends.cpu import memory
from shoal.backends.cpu.formats import BLOCK, FORMATS, PANEL, PLANES, Format, blocks_in
from shoal.backends.cpu.kernels.gemm.unpack import Packed
from shoal.backends.cpu.repack import repack
from shoal.checkpoints.blocks import Bytes
from shoal.checkpoints.tensor import Tensor

_SKEW = 65536 + 3 * 4096 + 1088
_CHUNK_WEIGHTS = 1 << 19  # repacked at a time, so that the temporary arrays stay in the cache


@dataclass(frozen=True)
class Matrix:
    """A packed matrix. Its rows are padded to whole pairs of panels, which make a block of the next product."""

    format: Format
    blocks: int
    planes: Bytes  # [planes, pairs of panels, bytes]
    rest: Bytes  # [pairs of panels, bytes]

    @property
    def pairs(self) -> int:
        return len(self.rest)

    @property
    def pair_bytes(self) -> int:
        return (self.planes.size + self.rest.size) // self.pairs

    def packed(self) -> Packed[int]:
        return Packed(
            blocks=self.blocks,
            planes=memory.address(self.planes),
            plane_stride=self.planes.strides[0],
            plane_panel_bytes=self.planes.shape[2] // 2,
            plane_pair_stride=self.planes.strides[1],
            rest=memory.address(self.rest),
            rest_panel_bytes=self.rest.shape[1] // 2,
            rest_pair_stride=self.rest.strides[0],
        )


def _pair_bytes(tensor: Tensor) -> tuple[int, int]:
    """In each plane, and in the rest."""
    format, blocks = FORMATS[tensor.format], blocks_in(tensor.columns)
    return 2 * blocks * format.plane_bytes, 2 * format.rest_bytes(blocks)


class Weights:
    """Space is handed out at once, and `fill` writes it. Space for tensors that no call uses is never committed."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        sizes = [[blocks_in(t.rows) * size for size in _pair_bytes(t)] for t in tensors if len(t.shape) == 2]
        plane, rest = map(sum, zip(*sizes, strict=True))
        # The odd stride keeps the planes' streams out of each other's cache sets and memory banks.
        self._planes = memory.allocate(PLANES * (plane // 65536 * 65536 + _SKEW)).reshape(PLANES, -1)
        self._rest = memory.allocate(rest)
        self._plane_used = self._rest_used = 0
        self._placed: dict[tuple[Tensor, ...], Matrix] = {}
        self._unfilled: list[tuple[Tensor, Matrix]] = []

    def stacked(self, tensors: Sequence[Tensor]) -> Matrix:
        """One matrix with the rows of several that have the same format and columns."""
        key = tuple(tensors)
        if key not in self._placed:
            (self._placed[key],) = self.interleaved([tensors])
        return self._placed[key]

    def interleaved(self, stacks: Sequence[Sequence[Tensor]]) -> list[Matrix]:
        """Stacked matrices of one shape, whose pairs of panels alternate in memory."""
        matrices = self._take(sum(blocks_in(tensor.rows) for tensor in stacks[0]), [stack[0] for stack in stacks])
        for stack, matrix in zip(stacks, matrices, strict=True):
            start = 0
            for tensor in stack:
                own = replace(matrix, planes=matrix.planes[:, start:], rest=matrix.rest[start:])
                self._unfilled.append((tensor, own))
                start += blocks_in(tensor.rows)
        return matrices

    def fill(self, threads: int) -> None:
        chunks = []
        for tensor, matrix in self._unfilled:
            step = max(1, _CHUNK_WEIGHTS // (BLOCK * tensor.columns)) * BLOCK
            chunks += [(tensor, matrix, start, min(start + step, tensor.rows)) for start in range(0, tensor.rows, step)]
        with ThreadPoolExecutor(threads, "shoal-repack") as pool:
            list(pool.map(lambda chunk: _fill(*chunk), chunks))
        self._unfilled.clear()

    def _take(self, pairs: int, tensors: Sequence[Tensor]) -> list[Matrix]:
        plane_bytes, rest_bytes = map(sum, zip(*map(_pair_bytes, tensors), strict=True))
        planes = self._planes[:, self._plane_used :][:, : pairs * plane_bytes].reshape(PLANES, pairs, plane_bytes)
        rest = self._rest[self._rest_used :][: pairs * rest_bytes].reshape(pairs, rest_bytes)
        self._plane_used, self._rest_used = self._plane_used + planes[0].size, self._rest_used + rest.size
        matrices = []
        for tensor in tensors:
            in_plane, in_rest = _pair_bytes(tensor)
            matrices.append(
                Matrix(FORMATS[tensor.format], blocks_in(tensor.columns), planes[..., :in_plane], rest[:, :in_rest])
            )
            planes, rest = planes[..., in_plane:], rest[:, in_rest:]
        return matrices


def _fill(tensor: Tensor, matrix: Matrix, start: int, stop: int) -> None:
    first, pairs = start // BLOCK, blocks_in(stop - start)
    planes, rest = repack(tensor.read(start, stop), matrix.format, pairs * BLOCK // PANEL)
    matrix.planes[:, first : first + pairs] = planes.reshape(PLANES, pairs, -1)
    matrix.rest[first : first + pairs] = rest.reshape(pairs, matrix.rest.shape[1])
