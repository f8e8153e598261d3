"""Lays out a stage's matrices in the order that a step reads them, and fills them from the checkpoint."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shoal._progress import run_in_threads
from shoal.backends.common import memory
from shoal.backends.packing.formats import BLOCK, PLANES, Format, MatrixLayout, blocks_in, format_of
from shoal.backends.packing.repacking import repack
from shoal.checkpoints.blocks import Bytes, row_bytes
from shoal.checkpoints.tensor import Tensor
from shoal.jit.compiler import host_function

_PLANE_SKEW = 65536 + 3 * 4096 + 1088
_EXTRA_READERS = 4  # threads, so that some repack while others wait for the disk
_CHUNK_WEIGHTS = 1 << 21  # this many are read and repacked at a time, so that they stay in the cache in between


@dataclass(frozen=True)
class Matrix:
    """A repacked matrix. Its rows are padded to whole pairs of panels; a pair's outputs are one activation block."""

    format: Format
    blocks: int
    planes: Bytes  # [planes, pairs of panels, bytes]
    metadata: Bytes  # [pairs of panels, bytes]
    slots: int = 0  # if it holds only some of a layer's experts, the address of `MatmulOperands.slots`

    @property
    def pairs(self) -> int:
        return len(self.metadata)

    @property
    def pair_bytes(self) -> int:
        return (self.planes.size + self.metadata.size) // self.pairs

    def layout(self) -> MatrixLayout[int]:
        return MatrixLayout(
            blocks=self.blocks,
            planes=memory.address(self.planes),
            plane_stride=self.planes.strides[0],
            plane_panel_bytes=self.planes.shape[2] // 2,
            plane_pair_stride=self.planes.strides[1],
            metadata=memory.address(self.metadata),
            metadata_panel_bytes=self.metadata.shape[1] // 2,
            metadata_pair_stride=self.metadata.strides[0],
        )

    def write(self, first_pair: int, rows: Bytes) -> None:
        """Repack [rows, bytes] in GGUF's blocks into the pairs of panels from `first_pair` on."""
        rows, layout = self.padded(rows), np.array(self.layout(), np.int64)
        assert first_pair + len(rows) // BLOCK <= self.pairs
        kernel = host_function(repack, format=self.format)
        kernel(memory.address(rows), rows.shape[1], memory.address(layout), first_pair, len(rows) // BLOCK)

    def padded(self, rows: Bytes) -> Bytes:
        """The rows as `repack` takes them: contiguous, and with zeros up to whole blocks and pairs of panels."""
        shape = blocks_in(len(rows)) * BLOCK, self.row_bytes
        if rows.shape != shape:
            rows = np.pad(rows, [(0, padded - size) for padded, size in zip(shape, rows.shape, strict=True)])
        return np.ascontiguousarray(rows)

    @cached_property
    def row_bytes(self) -> int:
        return row_bytes(self.format.name, self.blocks * BLOCK)


def _pair_bytes(tensor: Tensor) -> tuple[int, int]:
    """The bytes of a pair of panels in each plane, and in the metadata."""
    format, blocks = format_of(tensor), blocks_in(tensor.columns)
    return 2 * blocks * format.plane_bytes, 2 * format.metadata_bytes(blocks)


class PackedWeights:
    """A stage's matrices. Each gets its address when it is first asked for, and `fill` reads them all afterwards.

    Addresses are reserved for all of `tensors`, but those that are never asked for take no memory.
    """

    def __init__(self, tensors: Iterable[Tensor], shared: "PackedWeights | None" = None) -> None:
        """Reuses matrices that `shared` already holds, such as an MTP head's embeddings."""
        sizes = [[blocks_in(t.rows) * size for size in _pair_bytes(t)] for t in tensors if len(t.shape) > 1]
        self._regions: list[tuple[Bytes, Bytes]] = []  # kernels refer to them by raw address
        self._add_region(sum(plane for plane, _ in sizes), sum(metadata for _, metadata in sizes))
        self._placed: dict[tuple[Tensor, ...], Matrix] = dict(shared._placed) if shared else {}
        self._unfilled: list[tuple[Tensor, Matrix]] = []

    def stacked(self, tensors: Sequence[Tensor]) -> Matrix:
        """One matrix with the rows of several that have the same format and columns."""
        key = tuple(tensors)
        if key not in self._placed:
            (self._placed[key],) = self.interleaved([tensors])
        return self._placed[key]

    def interleaved(self, stacks: Sequence[Sequence[Tensor]]) -> list[Matrix]:
        """Stacked matrices of one shape, whose pairs of panels alternate in memory."""
        matrices = self._reserve(sum(blocks_in(tensor.rows) for tensor in stacks[0]), [stack[0] for stack in stacks])
        for stack, matrix in zip(stacks, matrices, strict=True):
            start = 0
            for tensor in stack:
                remainder = replace(matrix, planes=matrix.planes[:, start:], metadata=matrix.metadata[start:])
                self._unfilled.append((tensor, remainder))
                start += blocks_in(tensor.rows)
        return matrices

    def reserve_apart(self, pairs: int, tensors: Sequence[Tensor]) -> list[Matrix]:
        """Empty interleaved matrices with these tensors' formats and columns, in memory of their own."""
        own = PackedWeights(())
        matrices = own._reserve(pairs, tensors)
        self._regions += own._regions
        return matrices

    def fill(self, threads: int) -> None:
        run_in_threads(lambda chunk: _fill(*chunk), self._chunks(), threads + _EXTRA_READERS, "shoal-repack")
        self._unfilled.clear()

    def _chunks(self) -> Iterator[tuple[Tensor, Matrix, int, int]]:
        """The ranges of rows to repack. They are generated lazily, since a 60 GB model has about 50,000."""
        for tensor, matrix in self._unfilled:
            # Joining codes with their scales takes several temporary arrays on each thread.
            weights = _CHUNK_WEIGHTS // (4 if len(set(islice(tensor.file_tensors(), 2))) > 1 else 1)
            chunk_rows = max(1, weights // (BLOCK * tensor.columns)) * BLOCK
            for start in range(0, tensor.rows, chunk_rows):
                yield tensor, matrix, start, min(start + chunk_rows, tensor.rows)

    def _add_region(self, plane: int, metadata: int) -> None:
        # The odd stride keeps the planes' streams out of each other's cache sets and memory banks.
        self._planes = memory.allocate(PLANES * (plane // 65536 * 65536 + _PLANE_SKEW)).reshape(PLANES, -1)
        self._metadata = memory.allocate(metadata)
        self._plane_used = self._metadata_used = 0
        self._regions.append((self._planes, self._metadata))

    def _reserve(self, pairs: int, tensors: Sequence[Tensor]) -> list[Matrix]:
        plane_bytes, metadata_bytes = map(sum, zip(*map(_pair_bytes, tensors), strict=True))
        plane_room, metadata_room = self._planes.shape[1] - self._plane_used, self._metadata.size - self._metadata_used
        # The first region can be too small when each head of a `head_linear` is padded.
        if pairs * plane_bytes > plane_room or pairs * metadata_bytes > metadata_room:
            self._add_region(pairs * plane_bytes, pairs * metadata_bytes)
        planes = self._planes[:, self._plane_used :][:, : pairs * plane_bytes].reshape(PLANES, pairs, plane_bytes)
        metadata = self._metadata[self._metadata_used :][: pairs * metadata_bytes].reshape(pairs, metadata_bytes)
        self._plane_used, self._metadata_used = self._plane_used + planes[0].size, self._metadata_used + metadata.size
        matrices = []
        for tensor in tensors:
            in_plane, in_metadata = _pair_bytes(tensor)
            matrices.append(
                Matrix(format_of(tensor), blocks_in(tensor.columns), planes[..., :in_plane], metadata[:, :in_metadata])
            )
            planes, metadata = planes[..., in_plane:], metadata[:, in_metadata:]
        return matrices


def _fill(tensor: Tensor, matrix: Matrix, start: int, stop: int) -> None:
    matrix.write(start // BLOCK, tensor.read(start, stop))


def alternating(first: Matrix, second: Matrix) -> Matrix:
    """Two interleaved matrices of one format as a single one, with a pair of panels of each in turn."""

    def doubled(array: Bytes) -> Bytes:
        (*outer, pairs, size), strides = array.shape, array.strides
        return as_strided(array, (*outer, 2 * pairs, size), (*strides[:-2], size, 1))

    assert first.format == second.format and np.shares_memory(doubled(first.planes)[0, 1], second.planes[0, 0])
    return replace(first, planes=doubled(first.planes), metadata=doubled(first.metadata))
