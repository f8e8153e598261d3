"""A model as data."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache

import numpy as np

from shoal.checkpoints.blocks import Floats
from shoal.checkpoints.tensor import Tensor


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Dimension i of a head turns with dimension i + head_size / 2."""

    frequencies: tuple[float, ...]  # radians a position, head_size / 2 of them

    def table(self, start: int, stop: int) -> Floats:
        """[positions, (cos, sin), head_size / 2]. Angles are rounded to float32, as in training."""
        angles = np.outer(np.arange(start, stop, dtype=np.float32), np.array(self.frequencies, np.float32))
        angles = angles.astype(np.float64)
        return np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


@dataclass(frozen=True)
class ModelSpec:
    architecture: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_epsilon: float
    rope: Rope


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor

    def tensors(self) -> Iterator[Tensor]:
        return (getattr(self, field.name) for field in fields(Layer))


@dataclass(frozen=True)
class Model:
    """A spec and its tensors. Matrices are [outputs, inputs]; a tied head is the embedding itself."""

    spec: ModelSpec
    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Tensor
    head: Tensor

    def tensors(self, layers: range | None = None) -> Iterator[Tensor]:
        """Each tensor once: all of them, or those that the stage for a range of layers needs."""
        layers = layers or range(self.spec.layers)
        ends = [self.embedding] * (layers.start == 0) + [self.final_norm, self.head] * (layers.stop == self.spec.layers)
        yield from dict.fromkeys(ends)
        for index in layers:
            yield from self.layers[index].tensors()

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors())

    @property
    def parameters(self) -> int:
        return sum(tensor.rows * tensor.columns for tensor in self.tensors())

    def map(self, change: Callable[[Tensor], Tensor]) -> "Model":
        """The model with each tensor changed. Tied tensors stay tied."""
        once = cache(change)
        layers = [Layer(*(once(getattr(layer, field.name)) for field in fields(Layer))) for layer in self.layers]
        return replace(
            self,
            embedding=once(self.embedding),
            layers=tuple(layers),
            final_norm=once(self.final_norm),
            head=once(self.head),
        )
