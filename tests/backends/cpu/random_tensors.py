"""Seeded weights for hand-built operators and models."""

from dataclasses import replace

import gguf
import numpy as np

from shoal.checkpoints.tensor import FileTensor
from shoal.models.parts import Linear, Mlp, Norm
from tests.support.models import random_blocks


class RandomTensors:
    """Makes seeded activations and weights, and lists the weights in `made`."""

    def __init__(self, folder):
        self.folder, self.rng, self.made = folder, np.random.default_rng(0), []

    def activations(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def floats(self, values, format="F32"):
        return self._written(format, values.shape, gguf.quantize(values, gguf.GGMLQuantizationType[format]))

    def vector(self, size):
        return self.floats(self.activations(size))

    def norm(self, size, **options):
        return Norm(self.floats(1 + self.activations(size) / 4), 1e-5, **options)

    def matrix(self, format, rows, columns):
        if format == "Q14":
            self.made.append(self.matrix("F32", rows, columns).quantised(format))
            return self.made[-1]
        if format in ("F32", "F16", "BF16"):
            return self.floats(self.activations(rows, columns) / columns**0.5, format)
        return self._written(format, (rows, columns), random_blocks(self.rng, format, rows, columns))

    def linear(self, format, rows, columns, bias=False):
        return Linear(self.matrix(format, rows, columns), self.vector(rows) if bias else None)

    def mlp(self, format, width, inner, bias=False, **changes):
        up, down = self.linear(format, inner, width, bias), self.linear(format, width, inner, bias)
        return replace(Mlp(up, down, self.linear(format, inner, width, bias), "silu"), **changes)

    def _written(self, format, shape, data):
        path = self.folder / str(len(self.made))
        path.write_bytes(data.tobytes())
        self.made.append(FileTensor(path.name, format, shape, path, 0))
        return self.made[-1]
