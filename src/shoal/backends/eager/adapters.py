"""LoRA adapters as two matmuls for each linear, whichever adapters a step's rows have."""

from functools import partial

import numpy as np

from shoal.backends.eager.framework import Array, Framework
from shoal.checkpoints.blocks import Floats
from shoal.models.parts import Linear


class StackedUpdates:
    """A linear's updates for all adapters. A row keeps only the ranks of its own between the two products."""

    def __init__(self, framework: Framework, linear: Linear) -> None:
        updates, self._xp = [each for each in linear.updates if each], framework.xp
        owners = [number for number, each in enumerate(linear.updates, 1) if each for _ in range(each.a.rows)]
        (first, *others), scales = updates, tuple(each.scale for each in updates)
        a = first.a.computed(_stacked, *(each.a for each in others), shape=(len(owners), first.a.columns))
        b = first.b.computed(partial(_joined, scales), *(each.b for each in others), shape=(first.b.rows, len(owners)))
        self._a, self._b = (framework.load_linears([Linear(each)]) for each in (a, b))
        self._owners = framework.to_device(np.array(owners, np.int32))

    def __call__(self, x: Array, numbers: Array) -> Array:
        """What to add to the linear's result. `numbers` is [rows, 1], with an adapter's index plus one, or 0."""
        return self._b(self._xp.where(numbers == self._owners, self._a(x)[0], 0.0))[0]


def _stacked(*matrices: Floats) -> Floats:
    return np.vstack(matrices)


def _joined(scales: tuple[float, ...], *matrices: Floats) -> Floats:
    return np.hstack([scale * each for scale, each in zip(scales, matrices, strict=True)])
