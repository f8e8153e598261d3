"""LoRA adapters as two matmuls for each linear, whichever adapters a step's rows have."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shoal.backends.eager.framework import Array, Framework
from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.lora import LowRank
from shoal.checkpoints.tensor import HeldTensor, Tensor
from shoal.models.adapters import linear_updates, norm_updates
from shoal.models.parts import Linear
from shoal.models.spec import Model


class StageAdapters:
    """What a model's adapters change in a range of layers, by the weight of each linear and norm."""

    def __init__(self, framework: Framework, model: Model, layers: range, earlier: "StageAdapters | None") -> None:
        # Adapters share matrices on the device, so each keeps a copy on the host, for when another comes or goes.
        self._held: dict[Tensor, Tensor] = {}
        known, own = earlier._held if earlier else {}, set(model.tensors(layers) if model.adapters else ())

        def held(tensor: Tensor) -> Tensor:
            self._held[tensor] = known.get(tensor) or HeldTensor.of(tensor)
            return self._held[tensor]

        self.linears = {
            weight: _StackedUpdates(framework, [each and replace(each, a=held(each.a), b=held(each.b)) for each in all])
            for weight, all in linear_updates(model).items()
            if weight in own
        }
        self.norms = {  # [1 + adapters, width]
            weight: framework.to_device(np.array([held(each or weight).dense().ravel() for each in (weight, *all)]))
            for weight, all in norm_updates(model).items()
            if weight in own
        }


class _StackedUpdates:
    """A linear's updates for all adapters. A row keeps only the ranks of its own between the two products."""

    def __init__(self, framework: Framework, by_adapter: Sequence[LowRank | None]) -> None:
        updates, self._xp = [each for each in by_adapter if each], framework.xp
        owners = [number for number, each in enumerate(by_adapter, 1) if each for _ in range(each.a.rows)]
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
