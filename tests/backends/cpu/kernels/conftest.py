import gguf
import numpy as np
import pytest

from shoal.checkpoints.tensor import FileTensor
from shoal.models.primitives import Linear, Mlp
from tests.backends.cpu.support import TARGETS, OperatorRunner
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

    def matrix(self, format, rows, columns):
        if format in ("F32", "F16", "BF16"):
            return self.floats(self.activations(rows, columns) / columns**0.5, format)
        return self._written(format, (rows, columns), random_blocks(self.rng, format, rows, columns))

    def linear(self, format, rows, columns, bias=False):
        return Linear(self.matrix(format, rows, columns), self.vector(rows) if bias else None)

    def mlp(self, format, width, inner, bias=False):
        up, down = self.linear(format, inner, width, bias), self.linear(format, width, inner, bias)
        return Mlp(up, down, self.linear(format, inner, width, bias), "silu")

    def _written(self, format, shape, data):
        path = self.folder / str(len(self.made))
        path.write_bytes(data.tobytes())
        self.made.append(FileTensor(path.name, format, shape, path, 0))
        return self.made[-1]


@pytest.fixture
def make(tmp_path):
    return RandomTensors(tmp_path)


@pytest.fixture(params=TARGETS, ids=lambda target: target.lowering)
def run(request, make):
    """Runs an operator, in each lowering that this processor has."""
    return OperatorRunner(request.param, make)
