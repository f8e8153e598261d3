"""Runs a vision tower a layer at a time, so that its thread can take other steps in between."""

from collections.abc import Generator, Sequence

import numpy as np

from shoal.backends.contract import LOGIT_ROWS, Span, Stage
from shoal.checkpoints.blocks import Bytes, Floats
from shoal.models.spec import PictureSpec


class VisionTower:
    def __init__(self, stages: Sequence[Stage], spec: PictureSpec) -> None:
        self.spec = spec
        self._stages = stages
        self._side = spec.tile // spec.patch

    def encode(self, tile: Bytes) -> Generator[None, None, Floats]:
        """[side, side, RGB] to the tile's rows in the prompt. Yields after each layer."""
        spec, side, x = self.spec, self._side, self._patches(tile)
        for stage in self._stages:
            x = stage.forward([Span(0, [0] * len(x), [range(stage.layout.groups[0].pages)], None)], x)
            yield
        x = x[spec.dropped_rows :]
        if spec.merge > 1:
            x = (
                x.reshape(side // spec.merge, spec.merge, side // spec.merge, -1)
                .swapaxes(1, 2)
                .reshape(spec.tile_rows, -1)
            )
        project = self._stages[-1].logits
        return np.concatenate([project(x[start : start + LOGIT_ROWS]).copy() for start in range(0, len(x), LOGIT_ROWS)])

    def close(self) -> None:
        for stage in self._stages:
            stage.close()

    def _patches(self, tile: Bytes) -> Floats:
        """A row for each patch, as [colour][y][x], after a row of zeros for any class token."""
        spec, side = self.spec, self._side
        pixels = (tile[: side * spec.patch, : side * spec.patch] / 255 - spec.mean) / spec.deviation
        patches = pixels.reshape(side, spec.patch, side, spec.patch, 3).transpose(0, 2, 4, 1, 3).reshape(side**2, -1)
        rows: Floats = np.pad(patches, [(spec.class_rows, 0), (0, 0)]).astype(np.float32)
        return rows
