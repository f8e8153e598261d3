"""Runs a vision tower a layer at a time, so that the model's thread can run other steps in between."""

import math
from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import NDArray

from shoal.backends.contract import LOGIT_ROWS, Span, Stage
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.models.spec import Model, PictureSpec, ResizedPositions, tensors_in


class VisionTower:
    """Work that depends on an image's shape is done here, in NumPy without BLAS, so its bits are reproducible."""

    def __init__(self, stages: Sequence[Stage], model: Model, spec: PictureSpec) -> None:
        """There is a stage for each layer, opened from `Model.ending_with`."""
        self._stages, self._spec, self._windows = stages, spec, model.windows
        self._side_layers = [each.layer for each in model.side_heads]
        self._positions = [tensor.dense() for tensor in tensors_in(model.patch_positions)]
        self._resized = model.patch_positions if isinstance(model.patch_positions, ResizedPositions) else None
        standardisation = model.merger.standardisation if model.merger else None
        self._standardisation = [tensor.dense() for tensor in tensors_in(standardisation)]

    def encode(self, pixels: Bytes) -> Generator[None, None, Floats]:
        """Turn an image or a tile, as [y][x][colour], into its embeddings in the prompt. Yields after each layer."""
        spec, windows, sides = self._spec, self._windows, list[Floats]()
        down, across = (side // spec.patch for side in pixels.shape[:2])
        x = self._patches(pixels[: down * spec.patch, : across * spec.patch], down, across)
        if self._positions:
            x = np.hstack([x, self._position_rows(down, across).reshape(len(x), -1)])
        coordinates = np.indices((1, down, across), np.int32).reshape(3, -1).T if spec.is_grid else None
        for index, stage in enumerate(self._stages):
            if windows and index in windows.layers and coordinates is not None:
                x = _in_windows(stage, x, coordinates, windows.side)
            else:
                pages = [range(stage.layout.groups[0].pages)]
                x = stage.forward([Span(0, [0] * len(x), pages, None, coordinates=coordinates)], x)
            if index in self._side_layers:
                sides.append(_through_head(stage, self._merged(x, down, across)))
            yield
        x = self._merged(x[spec.dropped_rows :], down, across)
        if self._standardisation:
            x = (x - self._standardisation[0]) * self._standardisation[1]
        return np.hstack([_through_head(self._stages[-1], x), *sides])

    def close(self) -> None:
        for stage in self._stages:
            stage.close()

    def _patches(self, pixels: Bytes, down: int, across: int) -> Floats:
        """A row for each patch, as [colour][y][x], after a row of zeros for any class token."""
        spec = self._spec
        values = (pixels / 255 - spec.mean) / spec.deviation
        patches = values.reshape(down, spec.patch, across, spec.patch, 3).transpose(0, 2, 4, 1, 3)
        rows: Floats = np.pad(patches.reshape(down * across, -1), [(spec.class_rows, 0), (0, 0)]).astype(np.float32)
        return rows

    def _position_rows(self, down: int, across: int) -> Floats:
        """Each patch's position embedding, in order along the first two of three axes."""
        if not self._resized:
            return self._positions[0][:across] + self._positions[1][:down, None]
        (table,) = self._positions
        side = math.isqrt(len(table))
        resize, counts = (
            (_resized_by_cells, (across, down)) if self._resized.is_transposed else (_resized, (down, across))
        )
        return resize(resize(table.reshape(side, side, -1), counts[0]).swapaxes(0, 1), counts[1]).swapaxes(0, 1)

    def _merged(self, x: Floats, down: int, across: int) -> Floats:
        """Merge each square of `merge` x `merge` patches into one row."""
        merge, width = self._spec.merge, x.shape[1]
        if merge == 1:
            return x
        groups = x.reshape(down // merge, merge, across // merge, merge, width).swapaxes(1, 2)
        groups = groups.reshape(-1, merge**2, width)
        if self._spec.merging == "mean":
            return np.asarray(groups.mean(axis=1))
        return (groups.swapaxes(1, 2) if self._spec.merging == "interleave" else groups).reshape(len(groups), -1)


def _in_windows(stage: Stage, x: Floats, coordinates: NDArray[np.int32], side: int) -> Floats:
    """Run a layer with each square of `side` patches as a sequence of its own."""
    _, squares, counts = np.unique(coordinates // side, axis=0, return_inverse=True, return_counts=True)
    order, spans, first, page = np.argsort(squares.ravel(), kind="stable"), list[Span](), 0, 0
    for count in counts.tolist():
        pages = range(page, page := page + -(-count // stage.layout.page_size))
        spans.append(
            Span(0, [0] * count, [pages], None, coordinates=coordinates[order[first : (first := first + count)]])
        )
    return stage.forward(spans, x[order])[np.argsort(order)]


def _through_head(stage: Stage, x: Floats) -> Floats:
    return np.concatenate(
        [stage.logits(x[start : start + LOGIT_ROWS]).copy() for start in range(0, len(x), LOGIT_ROWS)]
    )


def _resized(table: Floats, count: int) -> Floats:
    """Linear interpolation along the first of three axes. The first and last entries stay where they are."""
    return _interpolated(table, np.linspace(0, len(table) - 1, count, dtype=np.float32))


def _resized_by_cells(table: Floats, count: int) -> Floats:
    """As `_resized`, but each entry is the middle of a cell, the cells' outer edges stay, and zeros lie beyond them."""
    places = (np.arange(count, dtype=np.float32) + 0.5) * len(table) / count + 0.5
    return _interpolated(np.pad(table, [(1, 1), (0, 0), (0, 0)]), places.astype(np.float32))


def _interpolated(table: Floats, places: Floats) -> Floats:
    before = places.astype(np.intp)
    weights = (places - np.floor(places))[:, None, None]
    return np.asarray(table[before] * (1 - weights) + table[np.minimum(before + 1, len(table) - 1)] * weights)
